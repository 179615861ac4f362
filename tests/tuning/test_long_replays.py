"""An exploit late in a run brings new schedulers to its position without taking each step."""

import math

import pytest
import torch
from torch.optim import lr_scheduler as schedules

from distrain.step.scheduler_history import replay

COUNT = 3000


class WarmCosine(schedules.LRScheduler):
    def __init__(self, optimizer):
        self.warmup = 100
        super().__init__(optimizer)

    def factor(self, step):
        return min(step / self.warmup, 1) * (1 + math.cos(step / 2000)) / 2

    def get_lr(self):
        return [base * self.factor(self.last_epoch) for base in self.base_lrs]


class Counting(WarmCosine):
    drops = 0

    def get_lr(self):
        self.drops += self.last_epoch == 1234
        return [base / 10**self.drops for base in self.base_lrs]


class Popping(WarmCosine):
    def __init__(self, optimizer):
        self.milestones = [1234, math.inf]
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch == self.milestones[0]:
            self.milestones.pop(0)
        return [base * len(self.milestones) for base in self.base_lrs]


def count_drop(scheduler):
    scheduler.warmup += scheduler.last_epoch == 1234


class Lending(WarmCosine):
    def get_lr(self):
        count_drop(self)
        return [base / self.warmup for base in self.base_lrs]


class Collecting(WarmCosine):
    def __init__(self, optimizer):
        self.passed = set()
        super().__init__(optimizer)

    def get_lr(self):
        self.passed.add(self.last_epoch // 1000)
        return [base / len(self.passed) for base in self.base_lrs]


class Recursive(WarmCosine):
    def get_lr(self):
        return [group["lr"] * 0.999 for group in self.optimizer.param_groups]


def decayed(optimizer):
    return [group["lr"] * 0.999 for group in optimizer.param_groups]


class Delegating(WarmCosine):
    def get_lr(self):
        return decayed(self.optimizer)


def links(optimizer, eta_min=0.0):
    return [
        schedules.LinearLR(optimizer, 0.1, total_iters=50),
        schedules.MultiStepLR(optimizer, [700, COUNT - 1]),
        schedules.CosineAnnealingLR(optimizer, 4000, eta_min),
    ]


def in_sequence(optimizer):
    phases = [schedules.ConstantLR(optimizer), WarmCosine(optimizer)]
    return [schedules.SequentialLR(optimizer, phases, [20])]


CASES = {
    "own": (lambda o: [WarmCosine(o)], False),
    "own in a sequence": (in_sequence, False),
    "multiplicative": (lambda o: [schedules.MultiplicativeLR(o, lambda n: 1 - 1 / (n + 9))], True),
    "chained": (lambda o: [schedules.ChainedScheduler(links(o))], True),
    "side by side": (links, True),
    "chained with a floor": (lambda o: [schedules.ChainedScheduler(links(o, 1e-3))], False),
    "counting": (lambda o: [Counting(o)], False),
    "popping": (lambda o: [Popping(o)], False),
    "lending": (lambda o: [Lending(o)], False),
    "collecting": (lambda o: [Collecting(o)], False),
    "delegating": (lambda o: [Delegating(o)], False),
    "recursive": (lambda o: [Recursive(o)], False),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CASES)
def test_a_replay_jumps_only_where_it_ends_as_the_steps_would(name):
    create, jumps = CASES[name]

    def build():
        groups = [{"params": [torch.zeros(1)], "lr": lr} for lr in (0.1, 0.03)]
        optimizer = torch.optim.SGD(groups)
        return optimizer, create(optimizer)

    def rates(optimizer, schedulers, count):
        for _ in range(count):
            for scheduler in schedulers:
                scheduler.step()
        return [group["lr"] for group in optimizer.param_groups]

    stepped, replayed, calls = build(), build(), []
    first = replayed[1][0]
    step = first.step
    first.step = lambda *args: calls.append(step(*args))
    replay([[[[index, [], {}] for index in range(len(replayed[1]))], COUNT]], replayed[1])
    assert len(calls) < 10 if jumps else len(calls) == COUNT
    assert rates(*replayed, 0) == pytest.approx(rates(*stepped, COUNT), rel=1e-9)
    assert rates(*replayed, 5) == pytest.approx(rates(*stepped, 5), rel=1e-9)
