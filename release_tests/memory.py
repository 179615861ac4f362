"""A worker's peak memory in a change of config and in a recovery, and an exploit's time.

python -m release_tests.memory
"""

import os
import re
import signal
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from distrain import TorchTrainer

MB = 10**6
NUM_LAYERS, WIDTH = 24, 2048
WEIGHTS_MB = NUM_LAYERS * (WIDTH + 1) * WIDTH * 4 / MB


def peak_growth(pid: int, action: Callable[[], Any]) -> float:
    """In MB, from the resident size before the action to the kernel's high-water mark in it."""

    def size(name: str) -> int:
        return int(re.findall(rf"{name}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])

    Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the mark
    before = size("VmRSS")
    action()
    return (size("VmHWM") - before) * 1024 / MB


def growth() -> dict[str, float]:
    with TorchTrainer(
        model_creator=lambda _: nn.Sequential(
            *(nn.Linear(WIDTH, WIDTH) for _ in range(NUM_LAYERS))
        ),
        data_creator=lambda _: [(torch.ones(1, WIDTH), torch.ones(1, WIDTH))] * 8,
        optimizer_creator=torch.optim.SGD,
        loss_creator=nn.MSELoss,
        config={"lr": 0.01, "momentum": 0.9},
        num_workers=2,
        launcher="local",
        use_gpu=False,
        use_tqdm=False,
    ) as trainer:
        survivor, victim = trainer.apply_all_workers(os.getpid)

        def recover() -> None:
            os.kill(victim, signal.SIGKILL)
            with warnings.catch_warnings(action="ignore"):
                trainer.reconfigure({})

        trainer.train(num_steps=1)
        found = {"lr": peak_growth(survivor, lambda: trainer.reconfigure({"lr": 0.02}))}
        trainer.train(num_steps=1)
        found["recovery"] = peak_growth(survivor, recover)
        if trainer.train(num_steps=1)["lr"] != 0.02:
            raise SystemExit("The learning rate has not changed.")
    return found


def seconds_to_change(num_steps: int) -> float:
    """An exploit is a load and this change. Only the schedule's replay depends on the steps."""

    def advance(operator: Any) -> None:
        for _ in range(num_steps):
            operator.scheduler.step()

    with TorchTrainer(
        model_creator=lambda _: nn.Linear(1, 1),
        data_creator=lambda _: [(torch.ones(1, 1), torch.ones(1, 1))],
        optimizer_creator=torch.optim.SGD,
        scheduler_creator=torch.optim.lr_scheduler.CosineAnnealingLR,
        scheduler_step_freq="batch",
        loss_creator=nn.MSELoss,
        config={"lr": 0.01, "T_max": 10**6},
        use_tqdm=False,
    ) as trainer:
        trainer.train()
        trainer.apply_all_operators(advance)
        start = time.perf_counter()
        trainer.reconfigure({"lr": 0.02})
        return time.perf_counter() - start


def main() -> None:
    found = growth()
    for name, megabytes in found.items():
        print(f"{name}: the peak rises by {megabytes:.0f} MB, for {WEIGHTS_MB:.0f} MB of weights")
    for num_steps in (2_000, 200_000):
        print(f"a change after {num_steps:,} steps: {seconds_to_change(num_steps) * 1000:.1f} ms")
    if max(found.values()) >= WEIGHTS_MB:
        raise SystemExit("A worker has held a second copy of the weights.")


if __name__ == "__main__":
    main()
