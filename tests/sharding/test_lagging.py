"""No save and no recovery mixes two steps, where each rank updates only its own share."""

import inspect

import pytest
import torch

from distrain import RunError, TrainingOperator, WorkerError
from tests.runtime.test_recovery import doom, once
from tests.sharding.parts import (
    CONFIG,
    HSDP,
    REPLICATED,
    SHARDED,
    assert_weights,
    needs_fsdp,
    plain_run,
)
from tests.sharding.test_failures import fail

pytestmark = pytest.mark.filterwarnings("ignore:.*(checkpoint|Worker)")


class Stumbles(torch.optim.AdamW):
    """Calls ``check`` when half of its parameters have had their update."""

    check = staticmethod(lambda: None)

    @torch.no_grad()
    def step(self, closure=None):
        parameters = self.param_groups[0]["params"]
        for half in (parameters[::2], parameters[1::2]):
            self.param_groups[0]["params"] = half
            try:
                inspect.unwrap(torch.optim.Adam.step)(self)  # without the hooks of a whole step
            finally:
                self.param_groups[0]["params"] = parameters
            if half[0] is parameters[0]:
                Stumbles.check()


class Unlucky(TrainingOperator):
    """A file named "<rank> <step>" in config["folder"] has that update raise halfway, once."""

    def setup(self, config):
        folder = config["folder"]
        Stumbles.check = lambda: once(folder / f"{self.world_rank} {self.global_step}", fail)


def whole(model, config):
    return Stumbles(model.parameters(), lr=0.01)


def zero(model, config):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(model.parameters(), Stumbles, lr=0.01)


@pytest.fixture
def unlucky(make_trainer, tmp_path):
    (tmp_path / "fates").mkdir()
    own = {"training_operator_cls": Unlucky, "config": CONFIG | {"folder": tmp_path / "fates"}}
    return lambda parts, optimizer: make_trainer(**parts | own | {"optimizer_creator": optimizer})


@pytest.mark.parametrize(
    ("parts", "optimizer"),
    [
        pytest.param(REPLICATED, zero, id="zero"),
        pytest.param(SHARDED, whole, marks=needs_fsdp, id="fsdp"),
    ],
)
def test_with_one_copy_half_an_update_is_neither_saved_nor_trained_on(
    unlucky, tmp_path, parts, optimizer
):
    trainer = unlucky(parts, optimizer)
    trainer.train(1)
    path = trainer.save(tmp_path / "run.pt")
    for fates in (["1 2"], ["0 2", "1 2"]):
        doom(tmp_path / "fates", *fates)
        with pytest.raises(WorkerError, match="ZeroDivisionError"):
            trainer.train()
        for call in (lambda: trainer.save(path), trainer.train):
            with pytest.raises(RunError, match="Load a checkpoint"):
                call()
        trainer.load(path)
    trainer.train()
    assert_weights(trainer, plain_run()[0])


@needs_fsdp
@pytest.mark.slow
def test_a_replica_makes_up_for_a_shard_with_half_an_update(unlucky, tmp_path):
    trainer = unlucky(HSDP, whole)
    doom(tmp_path / "fates", "0 2", "3 2")
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        trainer.train()
    trainer.load(trainer.save(tmp_path / "run.pt"))
    trainer.train()
    assert_weights(trainer, plain_run()[0])
