"""Kill workers at random moments, and compare the weights with those of an unbroken run.

python -m release_tests.kills --kills 100
"""

import argparse
import os
import random
import signal
import threading
import warnings
from typing import Any

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from distrain import BATCH_SIZE, TorchTrainer

# Worker count and keywords. Spares would change only the waiting.
SETUPS: list[tuple[int, dict[str, Any]]] = [
    (2, {}),
    (3, {}),
    (4, {}),
    (2, {"ddp_args": {}}),
    (4, {"ddp_args": {}}),
]


def make_model(config: dict[str, Any]) -> nn.Module:
    layers = nn.Linear(32, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 4)
    return nn.Sequential(*layers)


def make_loader(config: dict[str, Any]) -> DataLoader[Any]:
    inputs = torch.randn(2003, 32, generator=torch.Generator().manual_seed(0))
    samples = TensorDataset(inputs, inputs[:, :4].argmax(1))
    return DataLoader(samples, config[BATCH_SIZE], shuffle=True)


PARTS: dict[str, Any] = {
    "model_creator": make_model,
    "data_creator": make_loader,
    "optimizer_creator": torch.optim.Adam,
    "scheduler_creator": torch.optim.lr_scheduler.ExponentialLR,
    "scheduler_step_freq": "batch",
    "loss_creator": nn.CrossEntropyLoss,
    "config": {BATCH_SIZE: 50, "gamma": 0.999},
    "use_gpu": False,
    "use_tqdm": False,
    "seed": 0,
}


def train_through_kills(trainer: TorchTrainer, num_kills: int, dice: random.Random) -> list[Any]:
    results = []
    for _ in range(num_kills):
        victim = psutil.Process(dice.choice(trainer.apply_all_workers(os.getpid)))
        killer = threading.Timer(dice.uniform(0, 0.3), victim.send_signal, [signal.SIGKILL])
        killer.start()
        while killer.is_alive():
            results.append(trainer.train())
        results.append(trainer.train())  # in case the kill came just after a call
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    dice, shared_before = random.Random(args.seed), set(os.listdir("/dev/shm"))

    for num_workers, keywords in SETUPS:
        num_kills = args.kills // len(SETUPS)
        with TorchTrainer(**PARTS, **keywords, num_workers=num_workers) as trainer:
            start = trainer.state_dict()
            with warnings.catch_warnings(record=True, action="always") as caught:
                results = train_through_kills(trainer, num_kills, dice)
            state = trainer.state_dict()
            trainer.load_state_dict(start)
            for result in results:
                torch.testing.assert_close(result, trainer.train(), rtol=1e-12, atol=0)
            torch.testing.assert_close(
                state["models"], trainer.state_dict()["models"], rtol=0, atol=0
            )
            descriptors = trainer.apply_all_workers(lambda: psutil.Process().num_fds())
            family = psutil.Process().children(recursive=True)
        left = psutil.wait_procs(family, timeout=10)[1]
        num_recoveries = sum("Going on" in str(warning.message) for warning in caught)
        print(
            f"{num_workers} workers, {'DDP' if keywords else 'shared memory'}: {num_kills} kills, "
            f"{num_recoveries} recoveries, {state['position']['global_step']} steps; same weights "
            f"and metrics; open files by worker {descriptors}; {len(left)} processes left",
            flush=True,
        )
        if left or num_recoveries != num_kills or set(os.listdir("/dev/shm")) - shared_before:
            raise SystemExit("A kill went unnoticed, or something was left behind.")


if __name__ == "__main__":
    main()
