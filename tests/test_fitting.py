import io
import json
import math
import re

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from distrain import BATCH_SIZE, ArgumentError, TrainingOperator, WorkerError
from distrain.callbacks import EarlyStopping
from tests.parts import PlainLoop, assert_same, assert_trained_like, learned, mean_loss

RANDOM = {"config": {BATCH_SIZE: 12, "dropout": 0.2, "shuffle": True}}


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def board_of(run_dir):
    return EventAccumulator(str(run_dir / "tensorboard"), {"scalars": 0, "images": 0}).Reload()


def untimed(history):
    return [{k: v for k, v in result.items() if "second" not in k} for result in history]


class Scripted(TrainingOperator):
    """Its validation loss follows config["losses"]."""

    def validate(self, val_iterator, info):
        return {
            "val_loss": self.config["losses"][self.global_step // 9 - 1],
            "steps": self.global_step,
        }


class Logs(TrainingOperator):
    fails_at = None

    def state_dict(self):
        return None  # or `fails_at` would be saved, and the resumed run would fail too

    def train_batch(self, batch, batch_info):
        assert self.global_step != self.fails_at, "power cut"
        self.log_scalar("twice", torch.tensor(2 * (self.global_step + 1) + self.world_rank))
        return super().train_batch(batch, batch_info)

    def validate_batch(self, batch, batch_info):
        if batch_info["batch_idx"] == 0:
            self.log_image("picture", torch.tensor([[0.0, 1.0, 0.2]]))
        return super().validate_batch(batch, batch_info)


@pytest.mark.parametrize("num_workers", [1, 2])
def test_fit_trains_validates_and_prints_a_plain_line_an_epoch(make_trainer, capsys, num_workers):
    trainer, plain = make_trainer(num_workers=num_workers), PlainLoop()
    history = trainer.fit(2)
    assert [r["train_loss"] for r in history] == pytest.approx(
        [mean_loss(plain.train()) for _ in range(2)]
    )
    assert [(r["epoch"], r["global_step"], r["val_num_samples"]) for r in history] == [
        (1, 9, 101),
        (2, 18, 101),
    ]
    assert history[-1]["val_loss"] == trainer.validate()["val_loss"]
    assert_trained_like(trainer, plain.model)
    printed = capsys.readouterr()
    line = r"epoch \d/2: lr 0\.1, train_loss \S+, val_loss \S+, val_accuracy \S+, \S+ samples/s"
    assert len(re.findall(f"^{line}$", printed.out, re.MULTILINE)) == 2 and "\r" not in printed.err
    assert trainer.fit(2) == [] and [r["epoch"] for r in trainer.fit(3)] == [3]


def test_the_bar_covers_the_whole_fit_with_loss_speed_and_time_left(make_trainer, capsys):
    make_trainer(use_tqdm=True, num_workers=2).fit(3)
    assert re.search(
        r"epoch 3: 100%.* 27/27 \[[\d:]+<00:00, +[\d.]+step/s, loss=", capsys.readouterr().err
    )


def test_a_run_folder_gets_logs_that_tensorboard_reads(make_trainer, tmp_path):
    trainer = make_trainer(training_operator_cls=Logs, num_workers=2)
    history = trainer.fit(2, run_dir=tmp_path)
    assert lines_of(tmp_path / "metrics.jsonl") == history
    board = board_of(tmp_path)
    assert [(e.step, e.value) for e in board.Scalars("val_loss")] == [
        (r["global_step"], pytest.approx(r["val_loss"])) for r in history
    ]
    expected = [(step, 2 * step) for step in range(1, 19)]
    assert [(e.step, e.value) for e in board.Scalars("twice")] == expected
    assert [
        (r["global_step"], r["value"]) for r in lines_of(tmp_path / "scalars.jsonl")
    ] == expected
    images = board.Images("picture")
    picture = Image.open(io.BytesIO(images[0].encoded_image_string))
    assert [image.step for image in images] == [9, 18]
    assert [picture.getpixel((x, 0))[0] for x in range(3)] == [0, 255, 51]


@pytest.mark.parametrize(("checkpoint_every", "resumed_step"), [(None, 9), (4, 12)])
@pytest.mark.usefixtures("as_a_power_cut")
def test_a_broken_fit_resumes_to_the_same_weights_history_and_logs(
    make_trainer, tmp_path, checkpoint_every, resumed_step
):
    keywords = RANDOM | {"training_operator_cls": Logs, "num_workers": 2}
    with make_trainer(**keywords) as unbroken:
        expected = unbroken.fit(3, run_dir=tmp_path / "a", checkpoint_every=checkpoint_every)
        state = unbroken.state_dict()
    with make_trainer(**keywords) as broken, pytest.raises(WorkerError, match="power cut"):
        broken.apply_all_operators(lambda operator: setattr(operator, "fails_at", 14))
        broken.fit(3, run_dir=tmp_path / "b", checkpoint_every=checkpoint_every)
    assert torch.load(tmp_path / "b/last.pt")["position"]["global_step"] == resumed_step
    with (tmp_path / "b/scalars.jsonl").open("a") as file:
        file.write('{"name": "cut sho')

    resumed = make_trainer(**keywords | {"seed": None})
    history = resumed.fit(3, run_dir=tmp_path / "b", checkpoint_every=checkpoint_every)
    assert untimed(history) == untimed(expected) == untimed(lines_of(tmp_path / "b/metrics.jsonl"))
    assert lines_of(tmp_path / "b/scalars.jsonl") == lines_of(tmp_path / "a/scalars.jsonl")
    assert_same(learned(resumed.state_dict()), learned(state))


def test_checkpoints_within_an_epoch_do_not_change_its_result(make_trainer, tmp_path):
    (whole,), (pieces,) = (
        make_trainer().fit(1),
        make_trainer().fit(1, run_dir=tmp_path, checkpoint_every=2),
    )
    assert untimed([pieces])[0] == pytest.approx(untimed([whole])[0])


def test_early_stopping_ends_the_fit_for_good_and_best_holds_the_best_epoch(make_trainer, tmp_path):
    def fit():
        config = {"losses": [math.nan, 3, 2, 2.5, 1.95, 1, 1, 1]}
        trainer = make_trainer(training_operator_cls=Scripted, config=config)
        stopper = EarlyStopping(patience=2, min_delta=0.1)
        return trainer.fit(8, run_dir=tmp_path, callbacks=[stopper])

    assert len(fit()) == len(fit()) == 5
    assert (
        torch.load(tmp_path / "last.pt")["epoch"] == torch.load(tmp_path / "best.pt")["epoch"] == 5
    )
    assert lines_of(tmp_path / "metrics.jsonl")[0]["val_loss"] is None


@pytest.mark.parametrize(
    ("goal", "best_epoch"),
    [
        ({}, 2),
        ({"metric": "steps", "mode": "max"}, 4),
        ({"callbacks": [EarlyStopping("steps", "min", patience=9)]}, 1),
    ],
)
def test_the_best_checkpoint_follows_the_metric_across_a_resume(
    make_trainer, tmp_path, goal, best_epoch
):
    for epochs in (2, 4):
        trainer = make_trainer(
            training_operator_cls=Scripted, config={"losses": [3, 1, 2, math.nan]}
        )
        trainer.fit(epochs, run_dir=tmp_path, **goal)
    trainer.load(tmp_path / "best.pt")
    plain = PlainLoop(is_fused=True)
    for _ in range(best_epoch):
        plain.train()
    assert_trained_like(trainer, plain.model, atol=0)


def test_a_plateau_scheduler_follows_a_callback_that_steps_it(make_trainer):
    keywords = {
        "scheduler_creator": torch.optim.lr_scheduler.ReduceLROnPlateau,
        "config": {"patience": 0},
    }
    history = make_trainer(**keywords).fit(
        3, callbacks=[lambda t, r: t.update_scheduler(r["epoch"])]
    )
    assert [result["lr"] for result in history] == pytest.approx([0.1, 0.1, 0.01])


def test_a_function_is_a_callback_that_may_change_or_end_the_run(make_trainer):
    def halve(trainer, result):
        trainer.reconfigure({"lr": result["lr"] / 2})
        return torch.tensor(result["epoch"]) == 3

    assert [r["lr"] for r in make_trainer().fit(9, callbacks=[halve])] == [0.1, 0.05, 0.025]


@pytest.mark.parametrize("keywords", [{"metric": "f1"}, {"callbacks": [EarlyStopping("f1")]}])
def test_an_unknown_metric_lists_the_known_ones_and_costs_no_epoch(
    make_trainer, tmp_path, keywords
):
    trainer = make_trainer()
    with pytest.raises(ArgumentError, match=r"no metric `f1`.*val_accuracy"):
        trainer.fit(3, run_dir=tmp_path, **keywords)
    assert trainer.state_dict()["position"]["global_step"] == 0
    for name in trainer.fit(1)[0]:  # and whatever a row has is known
        trainer.fit(1, metric=name, mode="min")

    class Own(TrainingOperator):
        """Its metrics are known only from its first result."""

    with pytest.raises(ArgumentError, match=r"no metric `f1`.*val_accuracy"):
        make_trainer(training_operator_cls=Own).fit(3, run_dir=tmp_path, **keywords)
    assert torch.load(tmp_path / "last.pt")["epoch"] == 1


def test_resuming_never_discards_what_a_trainer_or_a_folder_holds(make_trainer, tmp_path):
    trainer, other = make_trainer(), make_trainer()
    trainer.fit(1, run_dir=tmp_path)
    trainer.train()
    assert [r["epoch"] for r in trainer.fit(3, run_dir=tmp_path)] == [1, 3]
    other.train()
    with pytest.raises(ArgumentError, match="from another run"):
        other.fit(5, run_dir=tmp_path)
    earlier = torch.load(tmp_path / "last.pt")
    trainer.fit(4, run_dir=tmp_path)
    trainer.load_state_dict(earlier)
    with pytest.raises(ArgumentError, match="at step 27, behind"):
        trainer.fit(5, run_dir=tmp_path)
    assert len(make_trainer(config={BATCH_SIZE: 12, "lr": 0.5}).fit(3, run_dir=tmp_path)) == 3
    (tmp_path / "last.pt").unlink()
    (tmp_path / "best.pt").unlink()
    with pytest.raises(ArgumentError, match="logs of an earlier run"):
        make_trainer().fit(5, run_dir=tmp_path)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"epochs": 0}, "epochs"),
        ({"checkpoint_every": 5}, "needs a run_dir"),
        ({"epochs": None}, "how long to train"),
        ({"max_steps": 0}, "max_steps"),
        ({"validate_every": 0.5}, "validate_every"),
        ({"keep_best": 2}, "keep_best needs a run_dir"),
        ({"loggers": ["mlflow"]}, "instance of distrain.loggers.Logger"),
        ({"run_dir": "nowhere://run"}, "Cannot use run_dir"),
        ({"run_dir": __file__}, "cannot be made a folder"),
        ({"callbacks": EarlyStopping()}, "must be a list"),
        ({"callbacks": [EarlyStopping]}, "instance of Callback"),
        ({"callbacks": [lambda result: None]}, r"\(trainer, result\)"),
        ({"metric": "val_loss", "mode": "lowest"}, "mode must be"),
    ],
)
def test_a_bad_argument_is_named_before_any_training(make_trainer, keywords, message):
    trainer = make_trainer()
    with pytest.raises(ArgumentError, match=message):
        trainer.fit(**{"epochs": 1} | keywords)
    assert trainer.state_dict()["position"]["global_step"] == 0


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (lambda o: o.log_scalar("x", torch.ones(2)), "one number for `x`"),
        (lambda o: o.log_image("x", torch.ones(5, 5, 3)), "1 or 3 channels"),
    ],
)
def test_what_cannot_be_logged_is_named(make_trainer, log, message):
    with pytest.raises(ArgumentError, match=message):
        make_trainer().apply_all_operators(log)


@pytest.mark.parametrize("is_new_trainer", [False, True])
def test_an_epoch_whose_validation_failed_is_validated_by_the_next_fit(
    make_trainer, tmp_path, is_new_trainer
):
    faults = [18]

    class FailsOnce(TrainingOperator):
        def validate(self, val_iterator, info):
            assert not (self.global_step in faults and faults.pop()), "out of memory"
            return super().validate(val_iterator, info)

    trainer = make_trainer(training_operator_cls=FailsOnce)
    with pytest.raises(WorkerError, match="out of memory"):
        trainer.fit(2, run_dir=tmp_path)
    assert torch.load(tmp_path / "last.pt")["epoch"] == 2
    history = (make_trainer() if is_new_trainer else trainer).fit(2, run_dir=tmp_path)
    assert untimed(history) == untimed(make_trainer().fit(2))


def test_an_own_train_epoch_can_tell_the_epochs_end_from_a_checkpoint(make_trainer, tmp_path):
    class OwnLoop(TrainingOperator):
        def train_epoch(self, iterator, info):
            losses = [
                (self.train_batch(batch, {})["train_loss"], len(batch[0])) for batch in iterator
            ]
            if iterator.has_ended_epoch:
                self.scheduler.step()
            return {"train_loss": mean_loss(losses)}

    trainer = make_trainer(
        training_operator_cls=OwnLoop,
        scheduler_creator=torch.optim.lr_scheduler.ExponentialLR,
        scheduler_step_freq="epoch",
        config={"gamma": 0.5},
    )
    first, second = trainer.fit(2, run_dir=tmp_path, checkpoint_every=3)
    assert (first["train_loss"], second["lr"]) == (
        pytest.approx(mean_loss(PlainLoop().train())),
        0.05,
    )
