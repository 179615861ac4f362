"""The script that test_spmd.py has torchrun start."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch

from distrain import (
    ArgumentError,
    CheckpointError,
    RunError,
    TorchTrainer,
    TrainingOperator,
    WorkerError,
)
from tests.parts import PARTS, SYNCS, PlainLoop, assert_same, assert_trained_like
from tests.runtime.test_failures import Faulty, divide_by_zero

rank = int(os.environ["RANK"])
folder = Path(sys.argv[1], f"host-{rank}")  # as if no disk were shared
folder.mkdir()
os.chdir(folder)
plain = PlainLoop()
plain.train()

for sync in SYNCS.values():
    with TorchTrainer(**PARTS, **sync, training_operator_cls=Faulty) as trainer:
        with pytest.raises(WorkerError, match="Worker 1 raised ZeroDivisionError"):
            trainer.train(info={"fault": divide_by_zero, "when": "before"})
        trainer.train()
        assert_trained_like(trainer, plain.model)
        assert trainer.validate()["num_samples"] == 101

torch.manual_seed(rank)
unseeded = PARTS | {"seed": None, "config": {"shuffle": True, "dropout": 0.1}}
with TorchTrainer(**unseeded, num_workers=2) as first:
    first.fit(1, run_dir="run")
    first.save("saved.pt")
    if rank == 0:
        first.save("alone.pt")
    with pytest.raises(CheckpointError, match=r"missing\.pt"):
        first.load("missing.pt")
    with pytest.raises(RunError, match="the same calls"):
        first.validate() if rank else first.train()
    first.train()
    expected = first.state_dict()["models"]
with TorchTrainer(**unseeded) as second:
    assert len(second.fit(2, run_dir="run")) == 2
    assert_same(second.state_dict()["models"], expected)
    second.load("saved.pt")
    assert second.train()["epoch"] == 2


class RemembersOnRank0(TrainingOperator):
    def state_dict(self):
        return None if self.world_rank else {"kept": 1}


with TorchTrainer(**PARTS, training_operator_cls=RemembersOnRank0) as trainer:
    trainer.save("own.pt" if rank else "saved.pt")
    with pytest.raises((ZeroDivisionError, WorkerError), match="division by zero"):
        trainer.fit(2, callbacks=[lambda trainer, result: 1 / rank])
    with pytest.raises(SystemExit):
        trainer.fit(9, callbacks=[lambda *_: rank and os.kill(os.getpid(), signal.SIGTERM)])
    assert trainer.train()["epoch"] == 3

with pytest.raises(ArgumentError, match="started 2 processes"):
    TorchTrainer(**PARTS, num_workers=3)
assert "ray" not in sys.modules
