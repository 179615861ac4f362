"""The user's script. It notes each finished step, and raises where a marker file says so."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from distrain import BATCH_SIZE, TorchTrainer, TrainingOperator

STEPS_PER_EPOCH, NUM_EPOCHS = 10, 3
_STEP_S = 0.02


def make_model(config: dict[str, Any]) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1))


def make_loaders(config: dict[str, Any]) -> tuple[DataLoader[Any], DataLoader[Any]]:
    inputs = torch.randn(8 * STEPS_PER_EPOCH, 4)
    data, size = TensorDataset(inputs, inputs[:, :1].square()), config[BATCH_SIZE]
    processes = config["loader_processes"]
    return DataLoader(data, size, True, num_workers=processes), DataLoader(data, 5 * size)


def raise_if_due(folder: str, place: str, step: int) -> None:
    with contextlib.suppress(FileNotFoundError):
        if step >= int(Path(folder, place).read_text()):
            Path(folder, place).unlink()
            raise RuntimeError(f"A drawn error in {place}.")


class Noting(TrainingOperator):
    def train_batch(self, batch: Any, batch_info: dict[str, Any]) -> Any:
        folder = self.config["folder"]
        if self.world_rank == self.world_size - 1:
            raise_if_due(folder, "training", self.global_step)
        time.sleep(_STEP_S)
        metrics = super().train_batch(batch, batch_info)
        with open(f"{folder}/steps-{self.world_rank}", "a") as steps:
            steps.write(f"{self.global_step} {os.getpid()}\n")
        return metrics

    def validate_batch(self, batch: Any, batch_info: dict[str, Any]) -> Any:
        if self.world_rank == self.world_size - 1:
            raise_if_due(self.config["folder"], "validation", self.global_step)
        time.sleep(_STEP_S)
        return super().validate_batch(batch, batch_info)


def main(folder: str, run_dir: str, launcher: str, strategy: str, loader_processes: str) -> None:
    workers: dict[str, Any] = {"num_workers": 2, "launcher": launcher}
    with TorchTrainer(
        model_creator=make_model,
        data_creator=make_loaders,
        optimizer_creator=torch.optim.AdamW,
        scheduler_creator=lambda optimizer, _: torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.9),
        scheduler_step_freq="batch",
        loss_creator=nn.MSELoss,
        training_operator_cls=Noting,
        config={BATCH_SIZE: 8, "folder": folder, "loader_processes": int(loader_processes)},
        strategy="fsdp" if strategy == "fsdp" else "replicated",
        use_gpu=False,
        seed=0,
        **(workers if launcher in ("local", "ray") else {}),
    ) as trainer:
        rows = trainer.fit(
            NUM_EPOCHS,
            run_dir=run_dir,
            validate_every=7,
            callbacks=[lambda _, row: raise_if_due(folder, "callback", row["global_step"])],
        )
    Path(folder, f"rows-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
