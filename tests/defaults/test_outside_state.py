"""What training changes outside any state_dict is saved too: a resumed run equals a plain loop."""

import copy
import itertools
import os
import random
from collections import Counter, deque, namedtuple
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from distrain import CheckpointError, TorchTrainer, TrainingOperator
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


class Stepping(TrainingOperator):
    """``loss`` works on a bare instance too, which makes the reference."""

    def train_batch(self, batch, batch_info):
        self.backward(self.loss(self.model, batch))
        self.step(self.optimizer)


class WarmUp(Stepping):
    def setup(self, config):
        self.seen, self.center = 0, torch.zeros(1)

    def loss(self, model, batch):
        loss = F.mse_loss(model(batch[0]), batch[1] - self.center) * min(1, (self.seen + 1) / 8)
        self.seen, self.center = self.seen + 1, 0.9 * self.center + 0.1 * batch[1].mean()
        return loss


class Scale:
    def __init__(self):
        self.decay, self.mean, self.count = 0.5, torch.ones(()), np.float32(0)

    def update(self, loss):
        self.count += 1
        return self.mean.lerp_(loss.detach(), 1 - self.decay).clone() + float(self.count) / 9


class Helpers(Stepping):
    def setup(self, config):
        self.scales, self.counts = {"main": Scale()}, Counter()
        mean = self.scales["main"].mean
        self.current = lambda: mean.item()

    def loss(self, model, batch):
        self.counts["batches"] += 1
        loss = mse(model, batch) * self.current() / self.counts["batches"]
        return loss / self.scales["main"].update(loss)


Sample = namedtuple("Sample", "x y")


class Replay(Stepping):
    def setup(self, config):
        self.memory, self.losses = deque(maxlen=5), []
        self.rng, self.dice = np.random.default_rng(0), random.Random(0)
        self.noise = torch.Generator().manual_seed(0)

    def loss(self, model, batch):
        self.memory.append(Sample(*batch))
        old = self.dice.choice(self.memory)
        x = old.x + self.rng.normal() * torch.randn(4, generator=self.noise) / 9
        loss = mse(model, (x, old.y))
        self.losses.append(loss.item())
        return loss / np.median(self.losses)


class Lazy(Stepping):
    calls = 0

    def loss(self, model, batch):
        self.calls += 1
        if not hasattr(self, "first"):
            self.first = mse(model, batch).item()
        return mse(model, batch) / self.first / self.calls


class NewTeacher(Stepping):
    def setup(self, config):
        self.teacher, self.age = copy.deepcopy(self.model), 0

    def loss(self, model, batch):
        self.age += 1
        if self.age % 4 == 0:
            self.teacher = copy.deepcopy(model)
        return mse(model, batch) + mse(model, (batch[0], self.teacher(batch[0]).detach()))


def reference(kind, epochs=3):
    bare = object.__new__(kind)
    bare.model = built(linear)
    bare.setup({})
    return by_hand(linear, batches_of(points()) * epochs, bare.loss)


@pytest.mark.parametrize("kind", [WarmUp, Helpers, Replay, Lazy, NewTeacher])
def test_an_operators_variables_outlive_a_file_a_change_and_a_way_back(tmp_path, kind):
    parts, wanted = regression(training_operator_cls=kind), reference(kind)
    with TorchTrainer(**parts) as first, TorchTrainer(**parts) as resumed:
        start = first.state_dict()
        first.train(), first.train(2)
        resumed.load(first.save(tmp_path / "run.pt"))
        resumed.train()
        resumed.reconfigure({"momentum": 0.0})
        resumed.train()
        same_update(linear, wanted, weights(resumed), 1e-5)
        first.load_state_dict(start)
        first.fit(3)
        assert_same(weights(first), weights(resumed))


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, output, target):
        self.calls += self.training
        return F.mse_loss(output, target) * min(1, self.calls / 10)


class Cooling(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.temperature = 2.0

    def forward(self, x):
        self.temperature *= 0.9 if self.training else 1
        return super().forward(x) / self.temperature


def test_the_numbers_in_a_loss_and_in_a_model_are_state():
    def make_model(config):
        return Cooling()

    loss = Annealed()
    wanted = by_hand(make_model, batches_of(points()) * 2, lambda m, b: loss(m(b[0]), b[1]))
    parts = regression(model_creator=make_model, loss_creator=lambda config: Annealed())
    with TorchTrainer(**parts) as first, TorchTrainer(**parts) as resumed:
        first.train()
        resumed.load_state_dict(first.state_dict())
        resumed.train(2)
        resumed.reconfigure({"momentum": 0.0})
        resumed.train()
        same_update(make_model, wanted, weights(resumed), 1e-5)


def test_a_change_of_config_reaches_the_variables_that_come_from_it():
    class Decays(Stepping):
        def setup(self, config):
            self.values, self.rate = {"weight": config["weight"], "count": 0}, None

        def loss(self, model, batch):
            self.rate = self.rate or self.optimizer.param_groups[0]["lr"]
            self.values["weight"] /= 2
            self.values["count"] += 1
            return mse(model, batch)

    with TorchTrainer(**regression(training_operator_cls=Decays, config={"weight": 1.0})) as run:
        run.train(2)
        run.reconfigure({"weight": 8.0, "lr": 0.01})
        run.train(1)
        found = run.apply_all_operators(lambda operator: (operator.values, operator.rate))
        assert found == [({"weight": 4.0, "count": 3}, 0.01)]


@pytest.mark.parametrize("sharded", [False, True])
def test_each_worker_gets_its_own_variables_back(tmp_path, sharded):
    with TorchTrainer(**regression(training_operator_cls=Replay), **TWO) as trainer:
        trainer.train()
        path = trainer.save(tmp_path / "run", sharded=sharded)
        trainer.train()
        wanted = weights(trainer)
        trainer.load(path)
        trainer.train()
        assert_same(weights(trainer), wanted)


def test_a_step_that_a_lost_worker_breaks_off_is_not_counted_twice(tmp_path):
    class Counts(Stepping):
        def setup(self, config):
            self.seen, self.total, self.steps = 0, torch.zeros(()), []

        def loss(self, model, batch):
            self.seen += 1
            self.total += 1
            self.steps.append(self.seen)
            if vars(self).get("world_rank") and self.seen == 4 and not any(tmp_path.iterdir()):
                (tmp_path / "died").touch()
                os._exit(1)
            return mse(model, batch) * 3 / (self.seen + self.total.item() + len(self.steps))

    bare, pairs = object.__new__(Counts), batches_of(points(), 16)
    bare.setup({})
    halves = [list(zip(*(t.split(8) for t in pair), strict=True)) for pair in pairs]
    wanted = by_hand(linear, halves, lambda m, pair: sum(bare.loss(m, b) for b in pair) / 2)
    parts = regression(training_operator_cls=Counts, accumulate_batches=2)
    with TorchTrainer(**parts, **TWO) as trainer, pytest.warns(UserWarning, match="died"):
        trainer.train()
        same_update(linear, wanted, weights(trainer), 1e-5)


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_value_that_is_made_on_first_use_follows_the_config(is_resumed):
    class Lazy(Stepping):
        def setup(self, config):
            self.weight = self.mean = None

        def loss(self, model, batch):
            if self.weight is None:
                self.weight, self.mean = torch.tensor([self.config["k"]]), 0.0
            self.mean += 1
            return mse(model, batch) * self.weight.sum()

    def values(trainer):
        return trainer.apply_all_operators(lambda op: (op.weight.item(), op.mean))[0]

    parts = regression(training_operator_cls=Lazy, config={"k": 2})
    with TorchTrainer(**parts) as first, TorchTrainer(**parts) as second:
        first.train()
        second.load_state_dict(first.state_dict())
        trainer = second if is_resumed else first
        trainer.reconfigure({"lr": 0.01})
        trainer.train()
        assert values(trainer) == (2, 8)
        trainer.reconfigure({"k": 5})
        trainer.train()
        assert values(trainer)[0] == 5


def test_a_counter_beside_a_constant_tensor_is_state():
    class Annealed(nn.Linear):
        def __init__(self, config):
            super().__init__(4, 1)
            self.calls, self.scale = 0, torch.ones(1)

        def forward(self, x):
            self.calls += self.training
            return super().forward(x) * self.scale / max(self.calls, 1)

    parts = regression(model_creator=Annealed)
    with TorchTrainer(**parts) as first, TorchTrainer(**parts) as second:
        first.train()
        second.load_state_dict(first.state_dict())
        first.train(), second.train()
        assert_same(weights(second), weights(first))


def test_an_object_that_each_validation_makes_anew_is_no_obstacle():
    class Confusion:
        def __init__(self):
            self.counts = np.zeros((2, 2))

    class Scores(TrainingOperator):
        def validate(self, val_iterator, info):
            self.confusion = Confusion()
            return super().validate(val_iterator, info)

    parts = regression(training_operator_cls=Scores)
    with TorchTrainer(**parts) as first, TorchTrainer(**parts) as second:
        first.fit(2)
        second.load_state_dict(first.state_dict())
        assert second.validate() == first.validate()


@pytest.mark.parametrize("is_kept", [False, True])
def test_an_object_that_training_makes_is_an_obstacle_only_if_it_is_kept(is_kept):
    class Bank:
        def __init__(self):
            self.rows = torch.zeros(2)

    class Makes(Stepping):
        bank = None

        def loss(self, model, batch):
            self.bank = (is_kept and self.bank) or Bank()
            return mse(model, batch)

    parts = regression(training_operator_cls=Makes)
    with TorchTrainer(**parts) as first, TorchTrainer(**parts) as second:
        first.train()
        with pytest.raises(CheckpointError, match="bank") if is_kept else nullcontext():
            second.load_state_dict(first.state_dict())
            assert_same(weights(second), weights(first))


def test_a_module_that_training_has_made_is_saved_and_asks_for_a_place():
    class Late(Stepping):
        def loss(self, model, batch):
            if not hasattr(self, "average"):
                self.average = copy.deepcopy(model)
            return mse(model, batch)

    class Mended(Late):
        def setup(self, config):
            self.average = nn.Linear(4, 1)

    with TorchTrainer(**regression(training_operator_cls=Late)) as first:
        first.train()
        state = first.state_dict()
    with TorchTrainer(**regression(training_operator_cls=Late)) as second:
        with pytest.raises(CheckpointError, match=r"operator\.average.*Create it in setup"):
            second.load_state_dict(state)
        assert second.train()["epoch"] == 1
    with TorchTrainer(**regression(training_operator_cls=Mended)) as third:
        third.load_state_dict(state)
        (average,) = third.apply_all_operators(lambda operator: operator.average.state_dict())
        assert_same(average, built(linear).state_dict())


def test_an_iterator_from_setup_is_not_started_over_in_silence():
    class Second(Stepping):
        def setup(self, config):
            self.others = itertools.cycle(batches_of(points(24)))

        def loss(self, model, batch):
            return mse(model, batch) + mse(model, next(self.others))

    parts = regression(training_operator_cls=Second)
    with TorchTrainer(**parts) as first, TorchTrainer(**parts) as resumed:
        first.train()
        with pytest.raises(CheckpointError, match=r"operator\.others.*state_dict"):
            resumed.load_state_dict(first.state_dict())
        first.reconfigure({"momentum": 0.0})  # which keeps the operator
        first.train(), first.train()
        same_update(linear, reference(Second), weights(first), 1e-5)


def test_a_meter_or_a_file_that_each_epoch_makes_anew_is_no_obstacle(tmp_path):
    class Meter:
        def __init__(self):
            self.total = torch.zeros(())

    class Logs(TrainingOperator):
        is_ready = False

        def train_epoch(self, iterator, info):
            if not self.is_ready:
                self.write, self.is_ready = (tmp_path / "notes").write_text, True
            self.write("another epoch")
            self.meter = Meter()
            with open(tmp_path / "log", "w") as self.file:
                return super().train_epoch(iterator, info)

    parts = regression(training_operator_cls=Logs)
    with TorchTrainer(**parts) as first, TorchTrainer(**parts) as resumed:
        first.train()
        resumed.load(first.save(tmp_path / "run.pt"))
        resumed.train()
        same_update(linear, by_hand(linear, batches_of(points()) * 2, mse), weights(resumed))
