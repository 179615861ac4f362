"""An own train_epoch may take its batches in its own way, and still makes one worker's updates."""

import os

import pytest
import torch

from distrain import ArgumentError, TorchTrainer, TrainingOperator
from tests.defaults.support import (
    TWO,
    batches_of,
    built,
    by_hand,
    linear,
    mse,
    points,
    regression,
    same_update,
    weights,
)
from tests.parts import assert_same


def taking(batches):
    class OwnEpoch(TrainingOperator):
        def train_epoch(self, iterator, info):
            for batch in batches(self, iterator):
                self.backward(mse(self.model, batch))
                self.step(self.optimizer)

    return OwnEpoch


def own_loader(operator, iterator):
    return operator.train_loader


def after_a_peek(operator, iterator):
    if operator.world_rank == 0:
        next(iter(operator.train_loader))
    return operator.train_loader


def after_a_count(operator, iterator):
    if operator.world_rank == 0:
        assert sum(1 for _ in operator.train_loader) == len(operator.train_loader)
    return iterator


def side_by_side(operator, iterator):
    return (batch for _, batch in zip(operator.train_loader, iterator, strict=False))


@pytest.mark.parametrize("batches", [own_loader, after_a_peek, after_a_count, side_by_side])
@pytest.mark.parametrize("workers", [{}, TWO], ids=["one", "two"])
def test_a_loop_over_train_loader_accumulates_and_counts_steps(batches, workers):
    parts = regression(41, training_operator_cls=taking(batches), accumulate_batches=2)
    with TorchTrainer(**parts, **workers) as trainer:
        assert trainer.train(1)["num_samples"] == 16
        assert trainer.train()["num_samples"] == 25
        assert trainer.state_dict()["position"]["global_step"] == 3
        same_update(linear, by_hand(linear, batches_of(points(41), 16), mse), weights(trainer))


def test_a_loop_over_train_loader_recovers_exactly(tmp_path):
    def dies(operator, iterator):
        for index, batch in enumerate(operator.train_loader):
            if (index, operator.world_rank) == (3, 1) and not any(tmp_path.iterdir()):
                (tmp_path / "died").touch()
                os._exit(1)
            yield batch

    with TorchTrainer(**regression(training_operator_cls=taking(dies)), **TWO) as trainer:
        with pytest.warns(UserWarning, match="died"):
            trainer.train()
        same_update(linear, by_hand(linear, batches_of(points()), mse), weights(trainer))


def test_a_plain_loop_over_train_loader_may_accumulate_by_hand_and_look_again():
    class Plain(TrainingOperator):
        def train_epoch(self, iterator, info):
            for index, batch in enumerate(self.train_loader):
                (mse(self.model, batch) / 2).backward()
                if index % 2:
                    self.optimizer.step(), self.optimizer.zero_grad()
            with torch.no_grad():
                return {"passed": sum(1 for _ in self.train_loader)}

    with TorchTrainer(**regression(training_operator_cls=Plain), **TWO) as trainer:
        assert trainer.train()["passed"] == 4
        same_update(linear, by_hand(linear, batches_of(points(), 16), mse), weights(trainer))


def ahead(batches):
    batches = iter(batches)
    following = next(batches, None)
    while following is not None:
        batch, following = following, next(batches, None)
        yield batch


AHEAD = {
    "prefetch": lambda operator, iterator: ahead(iterator),
    "list": lambda operator, iterator: list(iterator),
    "own loader": lambda operator, iterator: ahead(operator.train_loader),
}


@pytest.mark.parametrize("name", AHEAD)
@pytest.mark.parametrize("keywords", [TWO, {"accumulate_batches": 2}], ids=["two", "accumulating"])
def test_a_loop_that_reads_ahead_is_refused_before_an_update(name, keywords):
    parts = regression(17, training_operator_cls=taking(AHEAD[name]))
    with TorchTrainer(**parts, **keywords) as trainer:
        with pytest.raises(ArgumentError, match="train on each batch before you take the next"):
            trainer.train()
        assert_same(weights(trainer), built(linear).state_dict())


def test_a_loop_that_reads_ahead_into_copies_is_refused_by_its_end():
    def copies(operator, iterator):
        return ahead([tensor.clone() for tensor in batch] for batch in iterator)

    parts = regression(training_operator_cls=taking(copies), accumulate_batches=2)
    with TorchTrainer(**parts) as trainer, pytest.raises(ArgumentError, match="a later one"):
        trainer.train()


@pytest.mark.parametrize("name", AHEAD)
def test_one_worker_may_read_ahead(name):
    with TorchTrainer(**regression(17, training_operator_cls=taking(AHEAD[name]))) as trainer:
        trainer.train()
        same_update(linear, by_hand(linear, batches_of(points(17)), mse), weights(trainer))


def test_a_loop_may_skip_batches():
    def every_other(operator, iterator):
        return (batch for index, batch in enumerate(iterator) if index % 2)

    with TorchTrainer(**regression(29, training_operator_cls=taking(every_other)), **TWO) as run:
        run.train()
        same_update(linear, by_hand(linear, batches_of(points(29))[1::2], mse), weights(run))
