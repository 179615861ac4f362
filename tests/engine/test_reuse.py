"""A session that takes over another's models trains as one that was built anew would."""

import copy
import functools
import os
import signal

import numpy as np
import pytest
import torch
from torch import nn

from distrain import BATCH_SIZE, TrainingOperator
from tests import parts
from tests.parts import PlainLoop, assert_same, assert_trained_like, learned

RANDOM = {BATCH_SIZE: 12, "dropout": 0.3, "batch_norm": True}


def test_after_a_validation_a_change_leaves_the_model_in_training_mode(make_trainer):
    trainer, plain = make_trainer(config={"batch_norm": True}), PlainLoop({"batch_norm": True})
    trainer.train(), plain.train(), trainer.validate()
    trainer.reconfigure({"lr": 0.05})
    plain.optimizer.param_groups[0]["lr"] = 0.05
    trainer.train(), plain.train()
    assert_trained_like(trainer, plain.model)


def test_a_death_after_a_validation_changes_no_bit(make_trainer):
    whole, broken = (make_trainer(config=RANDOM, num_workers=2) for _ in range(2))
    whole.fit(2), broken.fit(1)
    os.kill(broken.apply_all_workers(os.getpid)[1], signal.SIGKILL)
    with pytest.warns(UserWarning, match="Worker 1 died"):
        broken.train()
    assert_same(learned(broken.state_dict()), learned(whole.state_dict()))


def test_one_rank_alone_may_hold_a_module(make_trainer):
    class AveragesOnRank0(TrainingOperator):
        def setup(self, config):
            if self.world_rank == 0:
                self.average = copy.deepcopy(self.model)

    trainer = make_trainer(training_operator_cls=AveragesOnRank0, num_workers=2, timeout_s=20)
    plain = PlainLoop()
    trainer.train(max_retries=0), plain.train()
    trainer.load_state_dict(trainer.state_dict())
    assert_trained_like(trainer, plain.model)


class HasTeacher(TrainingOperator):
    def setup(self, config):
        self.teacher = nn.Linear(8, config.get("outputs", 3))
        nn.init.constant_(self.teacher.weight, config["teacher"])


def teacher_of(trainer):
    return trainer.apply_all_operators(lambda operator: operator.teacher.weight.detach())[0]


def test_a_teacher_that_was_never_trained_follows_the_config(make_trainer):
    trainer = make_trainer(training_operator_cls=HasTeacher, config={"teacher": 1})
    trainer.train()
    trainer.reconfigure({"teacher": 2})
    assert_same(teacher_of(trainer), torch.full((3, 8), 2.0))
    other = make_trainer(training_operator_cls=HasTeacher, config={"teacher": 5, "outputs": 4})
    other.load_state_dict(trainer.state_dict())
    assert_same(teacher_of(other), torch.full((4, 8), 5.0))


def test_a_buffer_that_the_creator_draws_for_itself_outlives_a_change(make_trainer):
    def make_model(config):
        model = parts.model_creator(config)
        model.register_buffer("projection", torch.tensor(np.random.default_rng().normal(size=4)))
        return model

    trainer = make_trainer(model_creator=make_model)
    before = trainer.get_model().projection
    trainer.train()
    trainer.reconfigure({"dropout": 0.1})
    assert_same(trainer.get_model().projection, before)


def test_an_optimizer_creator_always_sees_the_initial_weights(make_trainer):
    def by_norm(model, config):
        return torch.optim.SGD(model.parameters(), lr=0.1 * model[0].weight.norm().item())

    trainer = make_trainer(optimizer_creator=by_norm)
    first = trainer.train()["lr"]
    trainer.reconfigure({BATCH_SIZE: 16})
    assert trainer.train()["lr"] == first


def count_models(calls):
    def make_model(config):
        calls.append(config)
        return copy.deepcopy(parts.model_creator(config))

    return make_model


def test_a_setup_that_has_read_the_optimizer_runs_again(make_trainer):
    class KeepsTheRate(TrainingOperator):
        def setup(self, config):
            self.base_lr = self.optimizer.param_groups[0]["lr"]

    trainer = make_trainer(training_operator_cls=KeepsTheRate)
    trainer.train()
    trainer.reconfigure({"lr": 0.02})
    assert trainer.apply_all_operators(lambda operator: operator.base_lr) == [0.02]


def test_what_training_has_made_of_the_old_optimizer_does_not_outlive_it(make_trainer):
    class FindsItLate(TrainingOperator):
        def setup(self, config):
            self.step_with = None

        def train_batch(self, batch, batch_info):
            self.step_with = self.step_with or self.optimizer.step
            self.optimizer.zero_grad()
            self.criterion(self.model(batch[0]), batch[1]).backward()
            self.step_with()

    trainer, plain = make_trainer(training_operator_cls=FindsItLate), PlainLoop()
    trainer.train(), plain.train()
    trainer.reconfigure({"lr": 0.02})
    plain.optimizer.param_groups[0]["lr"] = 0.02
    trainer.train(), plain.train()
    assert_trained_like(trainer, plain.model)


class CachesTheRate(TrainingOperator):
    def setup(self, config):
        self.count, self.cache = 0, {}

    @functools.cached_property
    def rate(self):
        return self.optimizer.param_groups[0]["lr"]

    def train_batch(self, batch, batch_info):
        self.count += 1
        group = self.optimizer.param_groups[0]
        group["lr"] = (
            self.cache.setdefault("lr", group["lr"]) if batch_info["in_dict"] else self.rate
        )
        return super().train_batch(batch, batch_info)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.parametrize("in_dict", [False, True])
def test_a_rate_that_training_has_cached_does_not_undo_a_change(make_trainer, in_dict):
    trainer = make_trainer(training_operator_cls=CachesTheRate)
    trainer.train(info={"in_dict": in_dict})
    trainer.reconfigure({"lr": 0.02})
    assert trainer.train(info={"in_dict": in_dict})["lr"] == 0.02


def test_a_new_rate_builds_no_second_model_for_an_operator_with_a_state(make_trainer):
    class Counts(TrainingOperator):
        model = optimizer = None  # as some write it, for their editor's sake

        def setup(self, config):
            self.count = 0
            self.model[0].requires_grad_(False)

        def train_batch(self, batch, batch_info):
            self.count += 1
            return super().train_batch(batch, batch_info) | {"count": self.count}

        def state_dict(self):
            return self.count

        def load_state_dict(self, state):
            self.count = state

    calls = []
    trainer = make_trainer(training_operator_cls=Counts, model_creator=count_models(calls))
    trainer.train()
    trainer.reconfigure({"lr": 0.02})
    result = trainer.train()
    assert (result["lr"], result["last_count"], len(calls)) == (0.02, 18, 1)


def test_an_optimizer_that_keeps_the_initial_weights_in_a_closure_gets_them_again(make_trainer):
    def anchored(model, config):
        anchors = {p: p.detach().clone() for p in model.parameters()}

        class Anchored(torch.optim.SGD):
            def step(self):
                for parameter, anchor in anchors.items():
                    parameter.grad += parameter.detach() - anchor
                super().step()

        return Anchored(model.parameters(), lr=0.1)

    whole, changed = (make_trainer(optimizer_creator=anchored) for _ in range(2))
    whole.train(), changed.train()
    changed.reconfigure({BATCH_SIZE: 12})
    whole.train(), changed.train()
    assert_same(learned(changed.state_dict()), learned(whole.state_dict()))


def test_a_scheduler_that_setup_adds_to_the_list_is_saved(make_trainer):
    class Appends(TrainingOperator):
        def setup(self, config):
            self.schedulers.append(torch.optim.lr_scheduler.StepLR(self.optimizer, 4))

        def train_batch(self, batch, batch_info):
            super().train_batch(batch, batch_info)
            self.schedulers[0].step()

    first, second = (make_trainer(training_operator_cls=Appends) for _ in range(2))
    first.train(3)
    second.load_state_dict(first.state_dict())
    assert second.train(2)["lr"] == pytest.approx(0.01)


def test_a_creators_part_wins_over_a_member_of_the_operators_class(make_trainer):
    class HasDefault(TrainingOperator):
        criterion = nn.CrossEntropyLoss(label_smoothing=0.9)

    trainer, plain = make_trainer(training_operator_cls=HasDefault), PlainLoop()
    trainer.train(), plain.train()
    assert_trained_like(trainer, plain.model)
