import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from distrain import (
    BATCH_SIZE,
    NUM_SAMPLES,
    NUM_STEPS,
    SCHEDULER_STEP,
    USE_FP16,
    ArgumentError,
    AverageMeterCollection,
    TrainingOperator,
)
from tests.parts import (
    PlainLoop,
    assert_same,
    assert_trained_like,
    data_creator,
    dataset,
    mean_loss,
)

one_and_two = pytest.mark.parametrize("num_workers", [1, 2])


def numbers(config):
    return DataLoader(range(config.get("size", 20)), config.get(BATCH_SIZE, 2))


class OwnLoops(TrainingOperator):
    def train_epoch(self, iterator, info):
        meters = AverageMeterCollection()
        for inputs, target in iterator:
            loss = self.criterion(self.model(inputs), target)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            meters.update({"loss": loss}, n=len(target))
        return meters.summary()

    def validate(self, val_iterator, info):
        losses = [(self.criterion(self.model(x), y).item(), len(y)) for x, y in val_iterator]
        return {"loss": mean_loss(losses), NUM_SAMPLES: sum(size for _, size in losses)}


@pytest.mark.parametrize("val_size", [1, 5, 13])
def test_an_operators_own_loops_count_every_sample_once(make_trainer, val_size):
    config = {"size": 25, "val_size": val_size, BATCH_SIZE: 12}
    trainer = make_trainer(training_operator_cls=OwnLoops, config=config, num_workers=3)
    plain = PlainLoop(config)
    result = trainer.train()
    assert (result["num_samples"], result["loss"]) == (25, pytest.approx(mean_loss(plain.train())))
    assert_trained_like(trainer, plain.model)
    inputs, target = dataset(val_size, seed=1).tensors
    expected = plain.criterion(plain.model(inputs), target).item()
    scores = trainer.validate()
    assert (scores["num_samples"], scores["loss"]) == (val_size, pytest.approx(expected, abs=1e-6))


def test_metrics_are_weighted_by_samples_and_come_out_plain(make_trainer):
    class Reports(TrainingOperator):
        def train_batch(self, batch, batch_info):
            loss, count = [(1.0, 3), (5.0, 1)][self.world_rank]
            return {
                "loss": torch.tensor(loss),
                "numpy": np.float32(loss),
                "nan": math.nan if self.world_rank else 0.0,
                "text": f"from {self.world_rank}",
                NUM_SAMPLES: count,
            }

    result = make_trainer(training_operator_cls=Reports, num_workers=2).train(num_steps=1)
    assert [result[k] for k in ("loss", "last_loss", "numpy", "text", NUM_SAMPLES)] == [
        2,
        2,
        2,
        "from 0",
        4,
    ]
    assert type(result["loss"]) is type(result["numpy"]) is float
    assert math.isnan(result["nan"])


def test_batch_info_holds_the_position_and_the_callers_info(make_trainer):
    seen = []

    class Notes(TrainingOperator):
        def train_batch(self, batch, batch_info):
            seen.append(batch_info)

    trainer = make_trainer(training_operator_cls=Notes, scheduler_step_freq="epoch")
    trainer.train(), trainer.train(num_steps=3), trainer.train(num_steps=1, info={"tag": "a"})
    of_call = {SCHEDULER_STEP: "epoch", NUM_STEPS: 1, USE_FP16: False, "epoch_idx": 1}
    assert seen[-1] == {"batch_idx": 3, "global_step": 12, "tag": "a", **of_call}


@one_and_two
def test_the_iterator_has_a_length_and_replays_the_calls_batches(make_trainer, num_workers):
    class TwoPasses(TrainingOperator):
        def train_epoch(self, iterator, info):
            peeked = next(iter(iterator)).tolist()
            passes = [[batch.tolist() for batch in iterator] for _ in range(2)]
            assert passes[0] == passes[1] and passes[0][0] == peeked
            return {"length": len(iterator), "first": peeked[0] if self.world_rank == 0 else None}

    trainer = make_trainer(
        training_operator_cls=TwoPasses,
        data_creator=numbers,
        config={BATCH_SIZE: 4},
        num_workers=num_workers,
    )
    results = [trainer.train(num_steps=3) for _ in range(3)]
    assert [(r["epoch"], r["length"], r["first"]) for r in results] == [
        (1, 3, 0),
        (1, 2, 12),
        (2, 3, 0),
    ]


def test_an_own_train_epoch_ends_the_epoch_and_its_scheduler_follows(make_trainer):
    class OneBatch(TrainingOperator):
        def train_epoch(self, iterator, info):
            return self.train_batch(next(iterator), {})

    trainer = make_trainer(
        training_operator_cls=OneBatch,
        scheduler_creator=torch.optim.lr_scheduler.ExponentialLR,
        scheduler_step_freq="epoch",
        config={"gamma": 0.5},
    )
    assert [(r["epoch"], r["lr"]) for r in (trainer.train(), trainer.train())] == [
        (1, 0.1),
        (2, 0.05),
    ]


def test_the_operators_loader_holds_only_its_own_batches(make_trainer):
    trainer = make_trainer(
        training_operator_cls=OwnLoops, data_creator=numbers, config={"size": 8}, num_workers=2
    )
    seen = trainer.apply_all_operators(
        lambda o: (
            len(o.train_loader),
            len(o.train_loader.dataset),
            torch.cat(list(o.train_loader)).tolist(),
        )
    )
    assert seen == [(2, 8, [0, 1, 4, 5]), (2, 8, [2, 3, 6, 7])]


def test_a_subclass_may_assign_the_operators_own_names(make_trainer):
    class Old(TrainingOperator):
        def setup(self, config):
            self.device, self.global_step, self.step, self.timers = "cpu", 100, 0, None

        def train_batch(self, batch, batch_info):
            self.global_step += 1
            return super().train_batch(batch, batch_info)

    trainer, plain = make_trainer(training_operator_cls=Old), PlainLoop(is_fused=True)
    trainer.train(), plain.train()
    assert trainer.apply_all_operators(lambda operator: operator.global_step) == [109]
    assert_trained_like(trainer, plain.model, atol=0)


def test_a_mapping_goes_to_a_model_that_returns_its_own_loss(make_trainer):
    class OwnLoss(nn.Linear):
        def forward(self, inputs, target):
            return {"loss": nn.functional.cross_entropy(super().forward(inputs), target)}

    trainer = make_trainer(
        model_creator=lambda _: OwnLoss(8, 3),
        data_creator=lambda c: DataLoader(
            [{"inputs": x, "target": y} for x, y in dataset(101)], c[BATCH_SIZE]
        ),
        loss_creator=None,
        num_workers=2,
    )
    plain = PlainLoop(make_model=lambda _: nn.Linear(8, 3))
    assert trainer.train()["train_loss"] == pytest.approx(mean_loss(plain.train()))
    assert_trained_like(trainer, plain.model)


def test_regression_has_several_inputs_and_no_accuracy(make_trainer):
    batches = [(torch.ones(2, 3), torch.ones(2, 4), torch.zeros(2, 1))]
    trainer = make_trainer(
        model_creator=lambda _: nn.Bilinear(3, 4, 1),
        data_creator=lambda _: (batches, batches),
        loss_creator=nn.MSELoss,
    )
    scores = trainer.validate()
    assert scores["val_loss"] == pytest.approx(trainer.get_model()(*batches[0][:2])[0].item() ** 2)
    assert "val_accuracy" not in scores


def test_validation_may_run_backward_on_uneven_local_batches(make_trainer):
    class Attacks(TrainingOperator):
        def validate_batch(self, batch, batch_info):
            with torch.enable_grad():
                self.criterion(self.model(batch[0]), batch[1]).backward()

    config = {"val_size": 13, BATCH_SIZE: 12}
    trainer, plain = (
        make_trainer(training_operator_cls=Attacks, config=config, num_workers=2),
        PlainLoop(),
    )
    assert trainer.validate()["num_samples"] == 13
    trainer.train(), plain.train(data_creator(config)[0])
    assert_same(trainer.get_model().state_dict(), plain.model.state_dict(), atol=1e-5)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"data_creator": numbers}, r"must be \(\*inputs, target\)"),
        ({"config": {"reduction": "none"}}, r"one number, but got shape \(12,\)"),
        (
            {
                "training_operator_cls": type(
                    "O", (TrainingOperator,), {"train_batch": lambda *_: 1.0}
                )
            },
            "train_batch must return a dict",
        ),
        (
            {
                "training_operator_cls": type(
                    "O", (TrainingOperator,), {"train_epoch": lambda *_: 1.0}
                )
            },
            "train_epoch must return a dict",
        ),
    ],
)
def test_a_batch_loss_or_result_of_the_wrong_kind_is_named(make_trainer, keywords, message):
    with pytest.raises(ArgumentError, match=message):
        make_trainer(**keywords).train()


def test_meters_summarise_by_sample():
    meters = AverageMeterCollection()
    meters.update({"loss": 1.0}, n=3)
    meters.update({"loss": 5.0, "rare": 2})
    assert meters.summary() == {
        "batch_count": 2,
        "num_samples": 4,
        "loss": 2,
        "last_loss": 5,
        "rare": 2,
        "last_rare": 2,
    }


def test_a_frozen_teacher_and_what_setup_has_put_in_eval_mode_stay_there(make_trainer):
    class Distils(TrainingOperator):
        def setup(self, config):
            self.model[1].eval()

        def train_batch(self, batch, batch_info):
            return {"modes": [module.training for module in (*self.model, self.models[1])]}

    def make_models(config):
        student = nn.Sequential(nn.Linear(8, 3), nn.Dropout()).eval()
        return student, nn.Linear(8, 3).requires_grad_(False).eval()

    trainer = make_trainer(
        model_creator=make_models, optimizer_creator=torch.optim.SGD, training_operator_cls=Distils
    )
    trainer.apply_all_operators(lambda operator: operator.model.eval())
    assert trainer.train()["modes"] == [True, False, False]
