"""A step is one update, however many batches it has."""

import json
from itertools import chain, islice, repeat

import pytest
import torch
from torch.utils.data import DataLoader

from distrain import NUM_STEPS, TrainingOperator
from tests.parts import PlainLoop, assert_trained_like, dataset

HALVING = {
    "scheduler_creator": lambda optimizer, _: torch.optim.lr_scheduler.ExponentialLR(
        optimizer, 0.5
    ),
    "scheduler_step_freq": "batch",
}


def joined(num_steps):
    """An epoch's 9 batches of 12 make updates of 48, 48 and 5 samples."""
    return islice(chain.from_iterable(repeat(DataLoader(dataset(101), 48))), num_steps)


def steps_of(trainer):
    return trainer.state_dict()["position"]["global_step"]


class OwnBatch(TrainingOperator):
    def train_batch(self, batch, batch_info):
        loss = self.criterion(self.model(batch[0]), batch[1])
        self.backward(loss)
        self.step(self.optimizer)
        self.log_scalar("step seen", self.global_step)
        return {"train_loss": loss}


@pytest.mark.parametrize("operator", [None, OwnBatch])
@pytest.mark.parametrize("num_workers", [1, 2])
def test_fit_counts_and_logs_updates(make_trainer, tmp_path, num_workers, operator):
    trainer = make_trainer(
        accumulate_batches=4, num_workers=num_workers, training_operator_cls=operator
    )
    rows = trainer.fit(max_steps=9, validate_every=4, log_every=1, run_dir=tmp_path)
    plain = PlainLoop()
    losses = [loss for loss, _ in plain.train(joined(9))]
    assert_trained_like(trainer, plain.model)
    counts = [(row["global_step"], row["num_updates"], row["batch_count"]) for row in rows]
    assert counts == [(4, 4, 13), (8, 4, 13), (9, 1, 1)]
    logged = list(map(json.loads, (tmp_path / "scalars.jsonl").read_text().splitlines()))
    by_step = {row["global_step"]: row["value"] for row in logged if "train_loss" in row["name"]}
    assert by_step == pytest.approx(dict(enumerate(losses, 1)), abs=1e-5)
    seen = {row["global_step"] - row["value"] for row in logged if row["name"] == "step seen"}
    assert seen == ({1} if operator else set())


def test_num_steps_counts_updates_and_batch_idx_batches(make_trainer):
    seen = []

    class Notes(TrainingOperator):
        def train_epoch(self, iterator, info):
            seen.append(len(iterator))
            return super().train_epoch(iterator, info)

        def train_batch(self, batch, batch_info):
            seen.append((batch_info["global_step"], batch_info["batch_idx"]))
            return super().train_batch(batch, batch_info)

    trainer = make_trainer(accumulate_batches=2, training_operator_cls=Notes)
    assert trainer.train(num_steps=2)["batch_count"] == 4
    assert seen == [4, (0, 0), (0, 1), (1, 2), (1, 3)]


@pytest.mark.parametrize("num_workers", [1, 2])
def test_a_loop_that_leaves_in_the_middle_of_a_step_loses_no_gradient(make_trainer, num_workers):
    class SixBatches(TrainingOperator):
        def train_epoch(self, iterator, info):
            return super().train_epoch(islice(iterator, 6), info)

    trainer = make_trainer(
        accumulate_batches=4, training_operator_cls=SixBatches, num_workers=num_workers, **HALVING
    )
    plain = PlainLoop()
    for _ in range(2):
        assert trainer.train()["num_updates"] == 2
        for batch in DataLoader([*dataset(101)][:72], 48):
            plain.train([batch])
            plain.optimizer.param_groups[0]["lr"] /= 2
    assert steps_of(trainer) == 4
    assert_trained_like(trainer, plain.model)


@pytest.mark.parametrize("num_workers", [1, 2])
def test_a_step_whose_last_batch_is_passed_over_still_updates(make_trainer, num_workers):
    class EveryOther(TrainingOperator):
        def train_batch(self, batch, batch_info):
            return None if batch_info["batch_idx"] % 2 else super().train_batch(batch, batch_info)

    trainer = make_trainer(
        accumulate_batches=2, training_operator_cls=EveryOther, num_workers=num_workers, **HALVING
    )
    trainer.train()
    plain = PlainLoop()
    for batch in [*DataLoader(dataset(101), 12)][::2]:
        plain.train([batch])
        plain.optimizer.param_groups[0]["lr"] /= 2
    assert steps_of(trainer) == 5
    assert_trained_like(trainer, plain.model)


@pytest.mark.parametrize("gate", ["global_step", "batch_idx"])
def test_each_schedule_moves_once_a_step_whichever_batches_its_optimizer_has(make_trainer, gate):
    class TakesTurns(TrainingOperator):
        def train_batch(self, batch, batch_info):
            self.backward(self.criterion(self.model(batch[0]), batch[1]))
            self.step(self.optimizers[batch_info[gate] % 2])

    trainer = make_trainer(
        optimizer_creator=lambda m, _: [torch.optim.SGD(m[i].parameters(), 0.1) for i in (0, 4)],
        scheduler_creator=torch.optim.lr_scheduler.ConstantLR,
        scheduler_step_freq="batch",
        accumulate_batches=3,
        training_operator_cls=TakesTurns,
    )
    trainer.train()
    assert [saved["last_epoch"] for saved in trainer.state_dict()["schedulers"]] == [3, 3]


def test_a_loop_that_keeps_to_its_limit_by_itself_does_not_end_the_epoch(make_trainer):
    class Limits(TrainingOperator):
        def train_epoch(self, iterator, info):
            return super().train_epoch(islice(iterator, info[NUM_STEPS]), info)

    trainer, plain = make_trainer(accumulate_batches=4, training_operator_cls=Limits), PlainLoop()
    assert [trainer.train(num_steps=1)["epoch"] for _ in range(4)] == [1, 1, 1, 2]
    plain.train(joined(4))
    assert_trained_like(trainer, plain.model)
