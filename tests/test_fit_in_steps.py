"""``fit`` by steps, with several best checkpoints, and at a URL."""

import itertools
import json
import os

import fsspec
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from distrain import BATCH_SIZE, ArgumentError, TrainingOperator, WorkerError
from distrain.callbacks import Callback, EarlyStopping
from distrain.loggers import Logger
from tests import parts
from tests.parts import PlainLoop, assert_same, assert_trained_like, learned, mean_loss
from tests.test_fitting import RANDOM, Logs, untimed


def batches(count):
    return list(itertools.islice(itertools.cycle(parts.data_creator({})[0]), count))


class ByStep(TrainingOperator):
    def validate(self, val_iterator, info):
        return {"val_accuracy": self.config["scores"][self.global_step // 2 - 1]}


@pytest.mark.parametrize("num_workers", [1, 2])
def test_steps_count_across_epochs_and_calls_and_the_end_is_validated(
    make_trainer, capsys, num_workers
):
    trainer, plain = make_trainer(num_workers=num_workers), PlainLoop()
    history = trainer.fit(max_steps=17, validate_every=7)
    losses = plain.train(batches(17))
    assert [(row["global_step"], row["train_loss"]) for row in history] == [
        (end, pytest.approx(mean_loss(losses[start:end])))
        for start, end in ((0, 7), (7, 14), (14, 17))
    ]
    assert history[-1]["val_loss"] == trainer.validate()["val_loss"]
    assert_trained_like(trainer, plain.model)
    assert trainer.fit(max_steps=17) == []
    out = capsys.readouterr().out
    assert "step 14/17: " in out and "Nothing left to do at step 17" in out
    assert [r["global_step"] for r in trainer.fit(3, max_steps=99, validate_every=7)] == [21, 27]
    assert [r["global_step"] for r in trainer.fit(9, max_steps=40)] == [36, 40]


def test_an_endless_stream_trains_for_its_steps(make_trainer):
    class Endless(IterableDataset):
        def __iter__(self):
            return itertools.cycle(parts.dataset(96))

    trainer = make_trainer(
        data_creator=lambda config: DataLoader(Endless(), config[BATCH_SIZE]), num_workers=2
    )
    assert [r["num_samples"] for r in trainer.fit(max_steps=16, validate_every=10)] == [120, 72]
    plain = PlainLoop({"size": 96})
    plain.train(), plain.train()
    assert_trained_like(trainer, plain.model)


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_a_broken_fit_resumes_between_two_validations(make_trainer, tmp_path, capsys, scheme):
    def read(name):
        with fsspec.open(f"{scheme}{tmp_path}/{name}") as file:
            return list(map(json.loads, file))

    options = {"max_steps": 25, "validate_every": 10, "checkpoint_every": 4}
    whole, broken, resumed = (make_trainer(**RANDOM, training_operator_cls=Logs) for _ in range(3))
    expected = whole.fit(run_dir=f"{scheme}{tmp_path}/a", **options)
    broken.apply_all_operators(lambda operator: setattr(operator, "fails_at", 17))
    with pytest.raises(WorkerError, match="power cut"):
        broken.fit(run_dir=f"{scheme}{tmp_path}/b", **options)
    history = resumed.fit(run_dir=f"{scheme}{tmp_path}/b", **options)
    assert untimed(history) == untimed(expected) == untimed(read("b/metrics.jsonl"))
    twice = [[r for r in read(f"{run}/scalars.jsonl") if r["name"] == "twice"] for run in "ab"]
    assert twice[0] == twice[1] and len(twice[0]) == 25
    assert_same(learned(resumed.state_dict()), learned(whole.state_dict()))
    out = capsys.readouterr().out
    assert (
        "b/last.pt at step 17." in out and f"Saved step 25 in {scheme}{tmp_path}/b/last.pt" in out
    )
    assert bool(os.listdir(tmp_path)) == (not scheme)


def test_the_best_few_are_kept_by_a_mode_that_follows_the_name(make_trainer, tmp_path):
    config = {"scores": [0.5, 0.7, 0.2, 0.9, 0.6, 0.8, 0.1]}
    for max_steps in (6, 14):
        trainer = make_trainer(training_operator_cls=ByStep, config=config)
        trainer.fit(
            max_steps=max_steps,
            validate_every=2,
            run_dir=tmp_path,
            keep_best=2,
            metric="val_accuracy",
        )
    steps = {p.name: torch.load(p)["position"]["global_step"] for p in tmp_path.glob("*.pt")}
    assert steps == {"best.pt": 8, "best-step-8.pt": 8, "best-step-12.pt": 12, "last.pt": 14}


def test_early_stopping_counts_validations_and_each_hook_has_its_moments(make_trainer):
    seen = []

    class Notes(Callback):
        def on_epoch_end(self, trainer, result):
            seen.append(("epoch", result["global_step"], "val_accuracy" in result))

        def on_validation_end(self, trainer, result):
            seen.append(("validation", result["global_step"]))

        def on_fit_end(self, trainer, history):
            seen.append(("end", len(history)))

    trainer = make_trainer(training_operator_cls=ByStep, config={"scores": [0, 0, 5, 0, 0, 4] * 9})
    stopper = EarlyStopping("val_accuracy", patience=2)
    trainer.fit(9, validate_every=6, callbacks=[Notes(), stopper])
    assert seen == [
        ("validation", 6),
        ("epoch", 9, False),
        ("validation", 12),
        ("epoch", 18, True),
        ("validation", 18),
        ("end", 3),
    ]


def test_a_loop_that_takes_no_steps_is_refused_where_steps_count(make_trainer, tmp_path):
    class OwnLoader(TrainingOperator):
        def train_epoch(self, iterator, info):
            return [self.train_batch(batch, {}) for batch in [self.train_loader.dataset[:8]]][-1]

    for name in ("max_steps", "validate_every", "keep_best"):
        trainer = make_trainer(training_operator_cls=OwnLoader)
        with pytest.raises(ArgumentError, match=f"{name} goes by steps.*`iterator`"):
            trainer.fit(3, run_dir=tmp_path / name, **{name: 2})
        assert torch.load(tmp_path / name / "last.pt")["epoch"] == 1
    with pytest.raises(ArgumentError, match="loggers goes by steps"):
        trainer.fit(3, loggers=[Logger()])
    assert len(trainer.fit(3)) == 1


def test_a_mode_that_the_name_does_not_tell_is_not_guessed_in_silence(make_trainer, tmp_path):
    assert EarlyStopping("val_accuracy/label_error").mode == EarlyStopping("val/f1").mode == "max"
    with pytest.raises(ArgumentError, match="`val_iou` does not tell"):
        EarlyStopping("val_iou")
    with pytest.raises(ArgumentError, match="`lr` does not tell"):
        make_trainer().fit(1, run_dir=tmp_path, metric="lr")
