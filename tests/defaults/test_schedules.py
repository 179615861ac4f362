"""A schedule runs at the pace that was asked for, whoever steps it."""

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from distrain import ArgumentError, TorchTrainer, TrainingOperator
from tests.defaults.support import TWO, lr_of, mse, points, regression

pytestmark = pytest.mark.filterwarnings("error::UserWarning:distrain")


def halving(optimizer, config):
    return lr_scheduler.ExponentialLR(optimizer, 0.5)


def halvings(trainer):
    return round(torch.tensor(0.05 / lr_of(trainer)).log2().item())


def with_operator(operator, frequency, **more):
    parts = regression(training_operator_cls=operator, scheduler_creator=halving) | more
    return TorchTrainer(**parts, scheduler_step_freq=frequency)


class ToldTheEpoch:
    """Like timm's schedulers."""

    def __init__(self, optimizer, config):
        self.optimizer = optimizer

    def step(self, epoch):
        self.optimizer.param_groups[0]["lr"] = 0.05 / 2**epoch


@pytest.mark.parametrize(
    "creator",
    [
        lambda optimizer, config: lr_scheduler.StepLR(optimizer, 30),
        lambda o, config: [lr_scheduler.ReduceLROnPlateau(o), lr_scheduler.LinearLR(o)],
        ToldTheEpoch,
    ],
)
def test_a_frequency_that_is_not_clear_is_required(creator):
    with pytest.raises(ArgumentError, match="scheduler_step_freq"):
        TorchTrainer(**regression(scheduler_creator=creator))


@pytest.mark.parametrize(
    "creator",
    [
        lambda o, updates_per_epoch: lr_scheduler.CosineAnnealingLR(o, updates_per_epoch),
        lambda o, config: lr_scheduler.OneCycleLR(o, 0.1, 10),
        lambda o, config: lr_scheduler.CyclicLR(o, 0.01, 0.1),
    ],
)
def test_one_that_counts_updates_needs_none(creator):
    with TorchTrainer(**regression(scheduler_creator=creator)) as trainer:
        trainer.train()
        assert trainer.state_dict()["schedulers"][0]["last_epoch"] == 4


def noting_lengths(config):
    loader = DataLoader(TensorDataset(*points(64)), 4)
    config.update(length=len(loader), total=2 * len(loader), num_samples=64)
    return loader


@pytest.mark.parametrize(
    ("creator", "more"),
    [
        (lambda o, config: lr_scheduler.CosineAnnealingLR(o, config["total"]), TWO),
        (lambda o, config: lr_scheduler.StepLR(o, config["length"]), {"accumulate_batches": 2}),
        (lambda o, config: lr_scheduler.LinearLR(o, 1, 0, 3 * 16), {"accumulate_batches": 2}),
    ],
)
def test_a_schedule_sized_from_len_loader_is_refused_before_training(creator, more):
    parts = regression(data_creator=noting_lengths, scheduler_creator=creator, **more)
    with (
        pytest.raises(ArgumentError, match=r"len\(loader\).*updates_per_epoch"),
        TorchTrainer(**parts, scheduler_step_freq="batch") as trainer,
    ):
        trainer.fit(3, callbacks=[lambda *_: pytest.fail("it has trained")])


@pytest.mark.parametrize(
    "creator",
    [
        lambda o, config: lr_scheduler.CosineAnnealingLR(o, config["total"] // 2),
        lambda o, config: lr_scheduler.CosineAnnealingLR(o, 2 * config["num_samples"] // 8),
        lambda o, updates_per_epoch: lr_scheduler.CosineAnnealingLR(o, 2 * updates_per_epoch),
    ],
)
def test_a_schedule_that_allows_for_accumulation_finishes(creator):
    parts = regression(data_creator=noting_lengths, scheduler_creator=creator, accumulate_batches=2)
    with TorchTrainer(**parts, scheduler_step_freq="batch") as trainer:
        trainer.fit(1), trainer.fit(2)
        assert lr_of(trainer) == pytest.approx(0, abs=1e-12)


def test_a_schedule_of_max_steps_finishes_under_accumulation():
    parts = regression(
        scheduler_creator=lambda o, config: lr_scheduler.CosineAnnealingLR(o, 16),
        accumulate_batches=4,
    )
    with TorchTrainer(**parts, scheduler_step_freq="batch") as trainer:
        trainer.fit(max_steps=16)
        assert lr_of(trainer) == pytest.approx(0, abs=1e-12)


def plateau(mode="min"):
    """With this threshold no validation after the first counts as better."""
    return lambda o, config: lr_scheduler.ReduceLROnPlateau(
        o, mode, factor=0.5, patience=0, threshold=1e3, threshold_mode="abs"
    )


def by_callback(trainer, result):
    trainer.update_scheduler(result["val_loss"])


class StepsInValidation(TrainingOperator):
    def validate(self, val_iterator, info):
        result = super().validate(val_iterator, info)
        self.scheduler.step(1.0)
        return result


@pytest.mark.parametrize(
    ("keywords", "options", "expected"),
    [
        ({}, {}, 2),
        ({}, {"validate_every": 2}, 5),
        ({}, {"callbacks": [by_callback]}, 2),
        ({"training_operator_cls": StepsInValidation}, {}, 2),
        ({"scheduler_step_freq": "manual"}, {}, 0),
        (TWO, {}, 2),
    ],
)
def test_a_plateau_scheduler_steps_once_for_each_validation(keywords, options, expected):
    with TorchTrainer(**regression(scheduler_creator=plateau()), **keywords) as trainer:
        trainer.fit(3, **options)
        assert halvings(trainer) == expected


def test_a_resumed_fit_has_stepped_its_plateau_scheduler(tmp_path):
    for epochs in (1, 2, 3):
        with TorchTrainer(**regression(scheduler_creator=plateau())) as trainer:
            trainer.fit(epochs, run_dir=tmp_path)
            assert halvings(trainer) == epochs - 1


def add_score(trainer, result):
    result["score"] = -result["val_loss"]


@pytest.mark.parametrize(("mode", "followed"), [("max", "score"), ("min", "val_loss")])
def test_a_plateau_scheduler_follows_a_metric_of_its_own_direction(mode, followed):
    with TorchTrainer(**regression(scheduler_creator=plateau(mode))) as trainer:
        (row,) = trainer.fit(1, callbacks=[add_score], metric="score", mode="max")
        assert trainer.state_dict()["schedulers"][0]["best"] == row[followed]


def test_a_plateau_scheduler_without_such_a_metric_is_refused():
    with (
        TorchTrainer(**regression(scheduler_creator=plateau("max"))) as trainer,
        pytest.raises(ArgumentError, match='mode="max"'),
    ):
        trainer.fit(2)


class StepsAfterBatch(TrainingOperator):
    def train_batch(self, batch, batch_info):
        result = super().train_batch(batch, batch_info)
        self.scheduler.step()
        return result


class StepsAfterEpoch(TrainingOperator):
    def train_epoch(self, iterator, info):
        result = super().train_epoch(iterator, info)
        self.scheduler.step()
        return result


class NeverSteps(TrainingOperator):
    def train_epoch(self, iterator, info):
        for batch in self.batches(iterator):
            self.backward(mse(self.model, batch))
            self.step(self.optimizer)
            self.after_batch(info)
        self.after_loop(info)

    def batches(self, iterator):
        return iterator

    def after_batch(self, info):
        pass

    def after_loop(self, info):
        pass


class StepsInOwnLoop(NeverSteps):
    def after_batch(self, info):
        self.scheduler.step()


class StepsAfterOwnLoop(NeverSteps):
    def after_loop(self, info):
        self.scheduler.step()


class StepsInOwnValidation(NeverSteps):
    def validate(self, val_iterator, info):
        self.scheduler.step()
        return super().validate(val_iterator, info)


class ReadsItsLoader(NeverSteps):
    def batches(self, iterator):
        return self.train_loader


@pytest.mark.parametrize("accumulate_batches", [1, 2])
@pytest.mark.parametrize("operator", [StepsAfterBatch, NeverSteps, StepsInOwnLoop])
def test_under_batch_it_moves_once_for_each_update(operator, accumulate_batches):
    with with_operator(operator, "batch", accumulate_batches=accumulate_batches) as trainer:
        trainer.train(num_steps=1), trainer.train()
        assert halvings(trainer) == 4 // accumulate_batches


@pytest.mark.parametrize("options", [{}, {"checkpoint_every": 3}, {"validate_every": 1}])
@pytest.mark.parametrize(
    "operator", [StepsAfterEpoch, NeverSteps, StepsAfterOwnLoop, StepsInOwnValidation]
)
def test_under_epoch_it_moves_once_for_each_epoch(operator, options, tmp_path):
    with with_operator(operator, "epoch") as trainer:
        trainer.fit(3, run_dir=tmp_path, **options)
        assert halvings(trainer) == 3


@pytest.mark.parametrize("creator", [halving, ToldTheEpoch])
@pytest.mark.parametrize(("frequency", "expected"), [("batch", 8), ("epoch", 2)])
def test_so_it_does_for_a_loop_over_the_operators_loader(creator, frequency, expected):
    with with_operator(ReadsItsLoader, frequency, scheduler_creator=creator) as trainer:
        trainer.fit(2)
        assert halvings(trainer) == expected


def test_an_own_epoch_that_steps_it_keeps_that_job_after_a_resume():
    class OnlyAtFirst(NeverSteps):
        def after_batch(self, info):
            if self.global_step < 2:
                self.scheduler.step()

    with with_operator(OnlyAtFirst, "batch") as first, with_operator(OnlyAtFirst, "batch") as again:
        first.train(num_steps=3)
        again.load_state_dict(first.state_dict())
        first.fit(2), again.fit(2)
        assert (halvings(first), halvings(again)) == (2, 2)


class StartsLate(NeverSteps):
    def after_loop(self, info):
        if info["epoch_idx"]:
            self.scheduler.step()


@pytest.mark.parametrize(
    ("operator", "frequency"),
    [
        (StepsAfterBatch, "epoch"),
        (StepsInOwnLoop, "epoch"),
        (StartsLate, "epoch"),
        (StepsAfterEpoch, "batch"),
        (StepsAfterOwnLoop, "batch"),
        (StepsInOwnValidation, "batch"),
    ],
)
def test_steps_at_another_pace_are_refused(operator, frequency):
    with (
        with_operator(operator, frequency) as trainer,
        pytest.raises(ArgumentError, match=r'ExponentialLR.*another pace.*"manual"'),
    ):
        trainer.fit(2)


def test_a_manual_step_that_fit_would_repeat_within_an_epoch_is_refused(tmp_path):
    with with_operator(StepsAfterOwnLoop, "manual") as trainer:
        trainer.fit(2)
        assert halvings(trainer) == 2
        with pytest.raises(ArgumentError, match="has_ended_epoch"):
            trainer.fit(3, run_dir=tmp_path, checkpoint_every=3)


def test_a_metric_is_not_taken_for_an_epoch():
    with with_operator(None, "manual", scheduler_creator=ToldTheEpoch) as trainer:
        with pytest.raises(ArgumentError, match="as its epoch"):
            trainer.update_scheduler(0.7)
        trainer.update_scheduler(), trainer.update_scheduler()
        assert halvings(trainer) == 2
