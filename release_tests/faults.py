"""Kill, freeze and fail workers at random moments, and compare with an unbroken run.

python -m release_tests.faults --faults 1000 --on-ray 100
"""

import argparse
import contextlib
import faulthandler
import os
import random
import signal
import sys
import threading
import time
import warnings
from collections import Counter
from typing import Any

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from distrain import BATCH_SIZE, TorchTrainer, TrainingOperator, WorkerError
from distrain.containers import leaves

# Spares would change only the waiting.
LOCAL_SETUPS: list[dict[str, Any]] = [
    {"num_workers": 2},
    {"num_workers": 3},
    {"num_workers": 4},
    {"num_workers": 2, "ddp_args": {}},
    {"num_workers": 4, "ddp_args": {}},
    {"num_workers": 2, "accumulate_batches": 2},
    {"num_workers": 4, "strategy": "fsdp", "shard_size": 2},
]
RAY_SETUPS: list[dict[str, Any]] = [{"num_workers": 2}, {"num_workers": 3, "ddp_args": {}}]
WEIGHTS = {"SIGKILL": 4, "SIGSTOP": 1, "exception": 5}  # each freeze takes a whole timeout
HANG_S = 180


class Injected(Exception):
    pass


class Fallible(TrainingOperator):
    """Raises in the forward pass, in the backward pass or after the update, once it is armed."""

    armed: tuple[int, str] | None = None

    def setup(self, config: dict[str, Any]) -> None:
        self.model.register_forward_hook(lambda *_: self.check("forward"))
        self.model[-1].register_full_backward_hook(lambda *_: self.check("backward"))
        self.optimizer.register_step_post_hook(lambda *_: self.check("update"))

    def check(self, moment: str) -> None:
        if self.armed == (self.global_step, moment):
            self.armed = None
            raise Injected


def make_model(config: dict[str, Any]) -> nn.Module:
    layers = nn.Linear(32, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 4)
    return nn.Sequential(*layers)


def make_loader(config: dict[str, Any]) -> DataLoader[Any]:
    inputs = torch.randn(403, 32, generator=torch.Generator().manual_seed(0))
    samples = TensorDataset(inputs, inputs[:, :4].argmax(1))
    return DataLoader(samples, config[BATCH_SIZE], shuffle=True)


PARTS: dict[str, Any] = {
    "model_creator": make_model,
    "data_creator": make_loader,
    "optimizer_creator": torch.optim.Adam,
    "scheduler_creator": torch.optim.lr_scheduler.ExponentialLR,
    "scheduler_step_freq": "batch",
    "training_operator_cls": Fallible,
    "loss_creator": nn.CrossEntropyLoss,
    "config": {BATCH_SIZE: 50, "gamma": 0.999},
    "use_gpu": False,
    "use_tqdm": False,
    "seed": 0,
}


def inject(trainer: TorchTrainer, kind: str, dice: random.Random) -> list[Any]:
    """Train through one fault, to the end of an epoch. A result is None if its call has raised."""
    rank = dice.randrange(trainer.num_workers)
    if kind == "exception":
        share, moment = dice.random(), dice.choice(["forward", "backward", "update"])

        def arm(operator: Fallible) -> None:
            if operator.world_rank == rank:
                ahead = int(share * operator.updates_per_epoch)
                operator.armed = (operator.global_step + ahead, moment)

        trainer.apply_all_operators(arm)
        epoch = trainer.state_dict()["epoch"]
        try:
            trainer.train()
        except WorkerError as error:
            if error.rank != rank or not isinstance(error.__cause__, Injected):
                raise
            if trainer.state_dict()["epoch"] == epoch:  # unless it came after the last update
                trainer.train()
            return [None]
        raise SystemExit("An exception went unnoticed.")
    victim = psutil.Process(trainer.apply_all_workers(os.getpid)[rank])
    timer = threading.Timer(dice.uniform(0, 0.05), victim.send_signal, [getattr(signal, kind)])
    timer.start()
    results = []
    while timer.is_alive() or victim.pid in _pids(trainer):
        results.append(trainer.train())
    return results


def _pids(trainer: TorchTrainer) -> list[int]:
    with contextlib.suppress(WorkerError):  # the fault has come between two calls
        return trainer.apply_all_workers(os.getpid)
    return trainer.apply_all_workers(os.getpid)


def run(keywords: dict[str, Any], num_faults: int, dice: random.Random) -> None:
    kinds, start_time = (
        dice.choices(list(WEIGHTS), list(WEIGHTS.values()), k=num_faults),
        time.time(),
    )
    with TorchTrainer(**PARTS, **keywords) as trainer:
        start, results = trainer.state_dict(), []
        with warnings.catch_warnings(action="ignore"):
            for kind in kinds:
                faulthandler.dump_traceback_later(HANG_S, exit=True, file=sys.stderr)
                results += inject(trainer, kind, dice)
        faulthandler.cancel_dump_traceback_later()
        state = trainer.state_dict()
        open_files = trainer.apply_all_workers(lambda: psutil.Process().num_fds())
        trainer.load_state_dict(start)
        for result in results:
            expected = trainer.train()
            torch.testing.assert_close(result or expected, expected, rtol=1e-12, atol=0)
        for name in ("models", "optimizers", "position"):
            torch.testing.assert_close(
                _tensors(state[name]), _tensors(trainer.state_dict()[name]), rtol=0, atol=0
            )
    counts = ", ".join(f"{count} {kind}" for kind, count in sorted(Counter(kinds).items()))
    print(
        f"{keywords}: {counts}; {state['position']['global_step']} steps with the same bits and "
        f"metrics; open files by worker {open_files}; {time.time() - start_time:.0f} s",
        flush=True,
    )


def _tensors(value: Any) -> list[Any]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor | int | float)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="in all")
    parser.add_argument("--on-ray", type=int, default=100, help="how many of them")
    parser.add_argument("--timeout", type=float, default=1.5, help="timeout_s, for a frozen worker")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    dice, shared_before = random.Random(args.seed), set(os.listdir("/dev/shm"))

    plans = [("local", LOCAL_SETUPS, args.faults - args.on_ray), ("ray", RAY_SETUPS, args.on_ray)]
    for launcher, setups, count in plans:
        for setup in setups if count else ():
            keywords = setup | {"launcher": launcher, "timeout_s": args.timeout}
            run(keywords, -(-count // len(setups)), dice)
    _, left = psutil.wait_procs(psutil.Process().children(recursive=True), timeout=10)
    # The fork server stays until the script ends, and so does its importer.
    servers = [each for each in left if "fork_server" in " ".join(each.cmdline())]
    left = [process for process in left if process not in servers] + servers[2:]
    print(f"{len(left)} processes left; {psutil.Process().num_fds()} open files in the driver")
    if left or set(os.listdir("/dev/shm")) - shared_before:
        raise SystemExit("Something was left behind.")


if __name__ == "__main__":
    main()
