"""A session that takes over another's models trains as one that was built anew would."""

import copy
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
