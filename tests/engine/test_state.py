import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, random_split

from distrain import BATCH_SIZE, CheckpointError, TrainingOperator
from tests import parts
from tests.parts import SYNCS, PlainLoop, assert_same, assert_trained_like, dataset, learned


class Noisy(Dataset):
    """Draws from all three global generators."""

    def __init__(self):
        self.data = dataset(50)

    def __len__(self):
        return 50

    def __getitem__(self, index):
        inputs, target = self.data[index]
        return inputs + 0.1 * (torch.randn(8) + np.random.rand() + random.random()), target


EVERYTHING_RANDOM = {
    "data_creator": lambda c: (
        DataLoader(Noisy(), c[BATCH_SIZE], shuffle=True, num_workers=c.get("processes", 0)),
        DataLoader(Noisy(), c[BATCH_SIZE]),
    ),
    "optimizer_creator": torch.optim.Adam,
    "scheduler_creator": torch.optim.lr_scheduler.StepLR,
    "scheduler_step_freq": "batch",
    "config": {BATCH_SIZE: 12, "dropout": 0.3, "batch_norm": True, "step_size": 4, "gamma": 0.5},
}


@pytest.mark.parametrize(
    ("num_workers", "sync"), [(1, "ddp"), (2, "shared_memory"), (3, "shared_memory"), (3, "ddp")]
)
def test_a_resumed_run_repeats_an_unbroken_one_bit_for_bit(
    make_trainer, tmp_path, num_workers, sync
):
    keywords = EVERYTHING_RANDOM | {"num_workers": num_workers} | SYNCS[sync]
    with make_trainer(**keywords) as unbroken:
        for _ in range(3):
            unbroken.train()
        expected = unbroken.state_dict()
    with make_trainer(**keywords) as stopped:
        stopped.train()
        stopped.train(num_steps=2)
        stopped.validate()
        stopped.save(tmp_path / "run.pt")
    resumed = make_trainer(**keywords | {"seed": None})
    resumed.load(tmp_path / "run.pt")
    assert [resumed.train()["epoch"], resumed.train()["epoch"]] == [2, 3]
    assert_same(learned(resumed.state_dict()), learned(expected))
    assert resumed.state_dict()["schedulers"] == expected["schedulers"]


def test_loader_processes_draw_what_the_worker_itself_would(make_trainer):
    inline = make_trainer(**EVERYTHING_RANDOM)
    forked = make_trainer(**EVERYTHING_RANDOM | {"config": inline.config | {"processes": 2}})
    inline.train(num_steps=2)
    forked.load_state_dict(inline.state_dict())
    for trainer in (inline, forked, inline, forked):
        trainer.train()
    assert_trained_like(forked, inline.get_model(), atol=0)


@pytest.mark.parametrize("num_workers", [1, 2])
def test_saved_on_three_workers_goes_on_at_the_same_sample(make_trainer, num_workers):
    with make_trainer(num_workers=3) as source:
        source.train(num_steps=4)
        state = source.state_dict()
    target, plain = make_trainer(num_workers=num_workers), PlainLoop()
    target.load_state_dict(state, blocking=True)
    assert target.train()["num_samples"] == 101 - 48
    plain.train()
    assert_trained_like(target, plain.model)


def test_a_random_split_in_the_creator_follows_the_loaded_seed(make_trainer):
    def split(config):
        return [DataLoader(part, 10) for part in random_split(dataset(60), [40, 20])]

    source, target = (make_trainer(data_creator=split, seed=seed) for seed in (1, 2))
    source.train()
    target.load_state_dict(source.state_dict())
    assert target.validate() == source.validate()


def test_a_state_is_a_snapshot_that_loading_and_training_leave_alone(make_trainer):
    trainer = make_trainer()
    trainer.train()
    state, copy = trainer.state_dict(), trainer.state_dict()
    assert {
        "format_version",
        "epoch",
        "models",
        "optimizers",
        "schedulers",
        "operator",
        "amp",
    } <= state.keys()
    assert (state["format_version"], state["epoch"]) == (3, 1)
    assert state["models"][0].keys() == parts.model_creator({}).state_dict().keys()
    trainer.train()
    trainer.load_state_dict(state)
    trainer.train()
    assert_same(learned(state), learned(copy))


@pytest.mark.parametrize("num_workers", [1, 2])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"config": {"width": 4}}, "saved model does not fit"),
        ({"optimizer_creator": torch.optim.Adam}, "optimizers are .*Adam.*SGD"),
        (EVERYTHING_RANDOM, "holds 1 schedulers"),
    ],
)
def test_a_state_that_does_not_fit_leaves_the_trainer_unchanged(
    make_trainer, num_workers, other, message
):
    source, trainer, plain = (
        make_trainer(**other),
        make_trainer(num_workers=num_workers),
        PlainLoop(),
    )
    source.train()
    trainer.train(num_steps=2)
    with pytest.raises(CheckpointError, match=message):
        trainer.load_state_dict(source.state_dict())
    trainer.train()
    plain.train()
    assert_trained_like(trainer, plain.model)


def test_a_load_that_fails_on_one_worker_is_undone_on_all(make_trainer):
    class Picky(TrainingOperator):
        def state_dict(self):
            return "good"

        def load_state_dict(self, state):
            assert state == "good" or self.world_rank == 0, "refused"

    trainer, plain = make_trainer(training_operator_cls=Picky, num_workers=2), PlainLoop()
    early = trainer.state_dict() | {"operator": "bad"}
    trainer.train()
    plain.train()
    with pytest.raises(RuntimeError, match="Worker 1 raised AssertionError: refused"):
        trainer.load_state_dict(early)
    assert_trained_like(trainer, plain.model)


def test_a_scheduler_that_wraps_another_resumes(make_trainer, tmp_path):
    class Wrapper(torch.optim.lr_scheduler.LRScheduler):
        def __init__(self, optimizer, config):
            self.optimizer, self.shape = optimizer, lambda: None
            self.inner = torch.optim.lr_scheduler.StepLR(optimizer, 3, gamma=0.5)

        def step(self):
            self.inner.step()

    source, target = (
        make_trainer(scheduler_creator=Wrapper, scheduler_step_freq="batch") for _ in range(2)
    )
    source.train(num_steps=2)
    target.load(source.save(tmp_path / "run.pt"))
    assert target.train(num_steps=2)["lr"] == 0.05


def test_a_lazy_model_trains_and_resumes_on_one_worker(make_trainer):
    source, target = (make_trainer(model_creator=lambda _: nn.LazyLinear(3)) for _ in range(2))
    source.train()
    target.load_state_dict(source.state_dict())
    target.reconfigure({"lr": 0.2})
    assert target.validate() == source.validate()


def test_an_optimizer_that_loads_into_its_own_tensors_resumes(make_trainer):
    class InPlace(torch.optim.Adagrad):
        def load_state_dict(self, state):
            for index, parameter in enumerate(self.param_groups[0]["params"]):
                for name, value in state["state"][index].items():
                    self.state[parameter][name].copy_(value)

    trainer = make_trainer(optimizer_creator=lambda model, config: InPlace(model.parameters()))
    trainer.train(num_steps=3)
    saved = trainer.state_dict()
    trainer.train()
    expected = learned(trainer.state_dict())
    trainer.load_state_dict(saved)
    trainer.train()
    assert_same(learned(trainer.state_dict()), expected)
