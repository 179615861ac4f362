"""The script that test_failures.py has torchrun start."""

import sys
from pathlib import Path

import pytest

from distrain import TorchTrainer, TrainingOperator, WorkerError
from tests.parts import PARTS
from tests.sharding.parts import SHARDED, assert_weights, plain_run


class FailsOnce(TrainingOperator):
    def train_batch(self, batch, batch_info):
        if (self.world_rank, self.global_step) == (1, batch_info.get("fails_at")):
            raise ZeroDivisionError
        return super().train_batch(batch, batch_info)


folder = Path(sys.argv[1])
parts = PARTS | SHARDED | {"num_workers": 1, "training_operator_cls": FailsOnce}

with TorchTrainer(**parts) as trainer:
    with pytest.raises(WorkerError, match="Worker 1 raised ZeroDivisionError"):
        trainer.train(info={"fails_at": 2})
    trainer.fit(1, run_dir=folder / "run", checkpoint_every=2)
    trainer.save(folder / "file.pt")
    trainer.save(folder / "folder", sharded=True)
    trainer.export(folder / "export")
with TorchTrainer(**parts) as trainer:
    trainer.fit(2, run_dir=folder / "run")
    assert_weights(trainer, plain_run(2)[0])
    for name in ("file.pt", "folder"):
        trainer.load(folder / name)
        trainer.train()
        assert_weights(trainer, plain_run(2)[0])
