"""A change of config takes effect, whatever holds the value, or it is named."""

import argparse
import dataclasses
import functools
import warnings

import pytest
import torch
import yaml
from omegaconf import OmegaConf
from torch import nn
from torch.optim import lr_scheduler

from distrain import ArgumentError, TrainingOperator
from distrain.session.reuse import on_the_host
from distrain.step import scheduler_history
from distrain.trainer import controller_of
from tests import parts
from tests.engine.test_reconfigure import SCHEDULERS
from tests.parts import PlainLoop, assert_trained_like


class Arguments:
    def __init__(self, lr):
        self.lr = lr

    def __call__(self):
        return self.lr


@pytest.mark.parametrize(
    "hold", [Arguments, lambda lr: lambda: lr, lambda lr: functools.partial(lambda x: x, lr)]
)
def test_an_exploit_applies_a_value_that_an_object_hides(make_trainer, hold):
    donor, recipient = (
        make_trainer(
            optimizer_creator=lambda model, c: torch.optim.SGD(model.parameters(), c["args"]()),
            config={"args": hold(lr)},
        )
        for lr in (0.05, 0.025)
    )
    donor.train()
    mutated = controller_of(recipient).load_under_config(donor.state_dict(), "the donor", None)
    assert (mutated, recipient.train()["lr"]) == ({("args",)}, 0.025)


def test_a_misspelt_key_is_named_though_a_namespace_reads_it(make_trainer):
    def make_optimizer(model, config):
        arguments = argparse.Namespace(**config)
        return torch.optim.SGD(model.parameters(), lr=arguments.rate / 2)

    trainer = make_trainer(optimizer_creator=make_optimizer, config={"rate": 0.1})
    with pytest.raises(ArgumentError, match="Changing `rtae` would have no effect"):
        trainer.reconfigure({"rtae": 0.01, "rate": 0.4})
    trainer.reconfigure({"rate": 0.4})
    assert trainer.train()["lr"] == 0.2


@pytest.mark.parametrize(
    ("changes", "rates"), [({"own": 0.3}, [0.1, 0.3]), ({"lr": 0.4}, [0.4, 0.2])]
)
def test_a_group_that_setup_adds_takes_a_change(make_trainer, changes, rates):
    class Adds(TrainingOperator):
        def setup(self, config):
            lr = config["own"] or self.optimizer.defaults["lr"] / 2
            self.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], "lr": lr})

    trainer = make_trainer(training_operator_cls=Adds, config={"own": None})
    trainer.train()
    trainer.reconfigure(changes)
    assert [g["lr"] for g in trainer.state_dict()["optimizers"][0]["param_groups"]] == rates


def test_a_new_rate_keeps_the_model_its_moments_and_what_setup_made(make_trainer):
    calls = []

    class Hooked(TrainingOperator):
        def setup(self, config):
            calls.append("setup")
            self.model.register_forward_hook(lambda *_: calls.append(self.config["note"]))

    def addresses(operator):
        weight = operator.model[0].weight
        return weight.data_ptr(), operator.optimizer.state[weight]["momentum_buffer"].data_ptr()

    trainer, plain = make_trainer(training_operator_cls=Hooked, config={"note": "a"}), PlainLoop()
    trainer.train(), plain.train()
    before = trainer.apply_all_operators(addresses)
    with pytest.raises(RuntimeError, match="Invalid learning rate"):
        trainer.reconfigure({"lr": -1})
    trainer.reconfigure({"lr": 0.02})
    plain.optimizer.param_groups[0]["lr"] = 0.02
    trainer.train(), plain.train()
    assert trainer.apply_all_operators(addresses) == before
    assert calls == ["setup", *"a" * 18]
    assert_trained_like(trainer, plain.model)


def test_a_scheduler_that_an_operator_saves_by_itself_takes_a_change(make_trainer):
    class Schedules(TrainingOperator):
        def setup(self, config):
            self.decay = lr_scheduler.LambdaLR(self.optimizer, lambda step: 1 / (1 + step))

        def train_batch(self, batch, batch_info):
            super().train_batch(batch, batch_info)
            self.decay.step()

        def state_dict(self):
            return self.decay.state_dict()

        def load_state_dict(self, state):
            self.decay.load_state_dict(state)

    trainer = make_trainer(training_operator_cls=Schedules)
    trainer.train(num_steps=3)
    trainer.reconfigure({"lr": 1.0})
    assert [trainer.train(num_steps=1)["lr"] for _ in range(2)] == [1 / 4, 1 / 5]
    trainer.load_state_dict(trainer.state_dict() | {"scheduler_history": []})
    with pytest.raises(ArgumentError, match=r"`lr`.*`operator\.decay`.*has not recorded"):
        trainer.reconfigure({"lr": 0.5})
    assert trainer.train(num_steps=1)["lr"] == 1 / 6


def test_tensors_leave_their_device_and_return_if_a_change_fails():
    class OnDevice:
        """What ``on_the_host`` uses of a tensor. It needs no GPU."""

        def __init__(self, device):
            self.device = device

        is_cpu = property(lambda self: self.device == "cpu")
        data = property(lambda self: self, lambda self, new: vars(self).update(vars(new)))
        to = staticmethod(lambda device: OnDevice(device))
        cpu = staticmethod(lambda: OnDevice("cpu"))

    devices = ["cuda:0", "cpu", "cuda:1"]
    tensors = list(map(OnDevice, devices))
    with pytest.raises(ValueError, match="refused"), on_the_host(tensors):
        assert all(tensor.is_cpu for tensor in tensors)
        raise ValueError("refused")
    assert [tensor.device for tensor in tensors] == devices


class Lookahead(torch.optim.Optimizer):
    """It calls no __init__, counts in an attribute, and offers only the inner one's state."""

    def __init__(self, inner):
        self.inner, self.defaults, self.count, self.slow = inner, inner.defaults, 0, {}
        self.zero_grad, self.state_dict = inner.zero_grad, inner.state_dict
        self.load_state_dict = inner.load_state_dict

    param_groups = property(lambda self: self.inner.param_groups)
    state = property(lambda self: self.inner.state)

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for p in self.param_groups[0]["params"] if self.count % 2 == 0 else ():
            p.copy_(self.slow.setdefault(p, p.clone()).lerp_(p, 0.5))


class ToldTheEpoch:
    """Like timm's schedulers. It has no state_dict either."""

    def __init__(self, optimizer, config):
        self.optimizer, self.base = optimizer, optimizer.param_groups[0]["lr"]

    def step(self, epoch, metric=None):
        self.optimizer.param_groups[0]["lr"] = self.base / (1 + epoch)


def test_a_wrapper_and_a_foreign_scheduler_train_resume_and_change(make_trainer, tmp_path):
    source, target = (
        make_trainer(
            optimizer_creator=lambda model, c: Lookahead(parts.optimizer_creator(model, c)),
            scheduler_creator=ToldTheEpoch,
            scheduler_step_freq="epoch",
        )
        for _ in range(2)
    )
    source.train()
    target.load(source.save(tmp_path / "run.pt"))
    target.train()
    target.reconfigure({"lr": 0.6})
    target.train()
    plain = PlainLoop()
    plain.optimizer = Lookahead(plain.optimizer)
    for lr in (0.1, 0.05, 0.2):
        plain.optimizer.param_groups[0]["lr"] = lr
        plain.train()
    assert_trained_like(target, plain.model)


@dataclasses.dataclass(frozen=True)
class Section:
    lr: float
    momentum: float


@dataclasses.dataclass
class Top:
    sgd: Section


@pytest.mark.parametrize(
    "config",
    [
        OmegaConf.create({"sgd": {"lr": 0.1, "momentum": 0.5}}),
        argparse.Namespace(sgd=argparse.Namespace(lr=0.1, momentum=0.5)),
        Top(Section(0.1, 0.5)),
    ],
)
def test_other_kinds_of_config_work_as_a_dict_does(make_trainer, config):
    trainer = make_trainer(
        optimizer_creator=lambda m, c: torch.optim.SGD(m.parameters(), c.sgd.lr, c["sgd"].momentum),
        config=config,
    )
    trainer.reconfigure(OmegaConf.create({"sgd": {"lr": 0.2}}))
    group = trainer.state_dict()["optimizers"][0]["param_groups"][0]
    assert (group["lr"], group["momentum"], config.sgd.lr) == (0.2, 0.5, 0.1)


@pytest.mark.parametrize("convert", [OmegaConf.create, lambda c: yaml.safe_load(yaml.safe_dump(c))])
def test_a_config_can_be_handed_to_other_libraries(make_trainer, convert):
    class Converts(TrainingOperator):
        def setup(self, config):
            self.lr = convert(config)["sgd"]["lr"]

    trainer = make_trainer(
        optimizer_creator=lambda m, c: torch.optim.SGD(m.parameters(), convert(c)["sgd"]["lr"]),
        training_operator_cls=Converts,
        config={"sgd": {"lr": 0.1}},
    )
    trainer.reconfigure({"sgd": {"lr": 0.2}})
    assert [trainer.train()["lr"], *trainer.apply_all_operators(lambda o: o.lr)] == [0.2, 0.2]


def test_a_change_can_add_and_remove_the_validation_loader(make_trainer):
    trainer = make_trainer(data_creator=lambda c: parts.data_creator(c)[: c["n"]], config={"n": 1})
    for epochs, n in enumerate([2, 1], 1):
        trainer.reconfigure({"n": n})
        assert ("val_loss" in trainer.fit(epochs)[-1]) == (n == 2)


def test_a_change_that_regroups_the_parameters_is_refused(make_trainer):
    trainer = make_trainer(
        optimizer_creator=lambda m, c: parts.optimizer_creator(m[c["layer"]], c),
        config={"layer": 0},
    )
    with pytest.raises(ArgumentError, match=r"`layer`.*other parameters"):
        trainer.reconfigure({"layer": 4})


@pytest.mark.parametrize(
    "name",
    sorted(SCHEDULERS.keys() - {"MultiplicativeLR", "ChainedScheduler", "ReduceLROnPlateau"}),
)
def test_a_long_replay_jumps_to_where_single_steps_lead(name):
    config = {"lr": 0.1, "gamma": 0.999, "period": 500}
    slow, fast = (
        SCHEDULERS[name](parts.optimizer_creator(nn.Linear(1, 1), config), config) for _ in range(2)
    )
    steps, step = [], fast.step
    fast.step = lambda *args: steps.append(step(*args))
    scheduler_history.replay([[[[0, [], {}]], 1500]], [fast])
    assert len(steps) <= 3
    with warnings.catch_warnings(action="ignore"):
        for count in range(1, 1600):
            slow.step()
            if count >= 1500:
                assert fast.get_last_lr() == pytest.approx(slow.get_last_lr(), rel=1e-9)
                fast.step()


def test_fractional_epochs_leave_a_small_history(make_trainer):
    def advance(scheduler):
        for step in range(5000):
            scheduler.step(step // 391 + step % 391 / 391)

    def make(optimizer, config):
        return lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 5)

    trainer = make_trainer(scheduler_creator=make, scheduler_step_freq="manual")
    trainer.apply_all_operators(lambda operator: advance(operator.scheduler))
    assert len(trainer.state_dict()["scheduler_history"]) <= 2
    trainer.reconfigure({"lr": 0.3})
    advance(plain := make(parts.optimizer_creator(nn.Linear(1, 1), {"lr": 0.3}), {}))
    assert [trainer.train(num_steps=1)["lr"]] == plain.get_last_lr()
