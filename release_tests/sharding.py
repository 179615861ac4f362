"""The long runs of strategy="fsdp", on local workers: memory, speed, and kills.

python -m release_tests.sharding memory | speed | kills | save-kills
"""

import argparse
import contextlib
import os
import random
import re
import signal
import statistics
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

from distrain import RunError, TorchTrainer

MAX_GROWTH_MIB, MIN_SPEED, NUM_KILLS = 1100, 0.95, 20
BATCH = 32  # on each worker
LARGE = {"layers": 24, "width": 2048}  # 100.7M parameters
MEDIUM = {"layers": 8, "width": 1024}
SMALL = {"layers": 4, "width": 256}

_held: dict[str, Any] = {}  # in a worker


def _mib(name: str) -> float:
    return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _growth() -> float:
    return float(_mib("VmHWM") - _held["resident"])


def model_creator(config: dict[str, Any]) -> nn.Module:
    _held.setdefault("resident", _mib("VmRSS"))
    width = config["width"]
    with torch.device("meta") if config.get("meta") else contextlib.nullcontext():
        return nn.Sequential(
            *(
                nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Dropout(config.get("p", 0)))
                for _ in range(config["layers"])
            )
        )


def data_creator(config: dict[str, Any]) -> DataLoader[Any]:
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(BATCH * config.get("batches", 40), config["width"], generator=generator)
    return DataLoader(TensorDataset(inputs, inputs.tanh()), BATCH, shuffle=True)


def trainer_of(config: dict[str, Any], num_workers: int, **keywords: Any) -> TorchTrainer:
    keywords.setdefault("use_gpu", False)
    return TorchTrainer(
        model_creator=model_creator,
        data_creator=data_creator,
        optimizer_creator=torch.optim.AdamW,
        loss_creator=nn.MSELoss,
        config=config | {"lr": 1e-4},
        num_workers=num_workers,
        launcher="local",
        use_tqdm=False,
        seed=0,
        strategy="fsdp",
        **keywords,
    )


def memory(folder: Path) -> None:
    """From the resident size before the model is built to the kernel's high-water mark."""

    def growth(trainer: TorchTrainer) -> float:
        return max(trainer.apply_all_workers(_growth))

    print("| Workers | Creator's device | Built | Trained | Saved, changed, trained | Loaded |")
    for num_workers, is_meta in ((2, False), (2, True), (4, True)):
        with trainer_of(LARGE | {"meta": is_meta}, num_workers) as trainer:
            row = [growth(trainer)]
            trainer.train(3)
            row.append(growth(trainer))
            trainer.fit(max_steps=5, checkpoint_every=4, run_dir=tempfile.mkdtemp(dir=folder))
            trainer.save(folder / "saved", sharded=True)
            trainer.reconfigure({"lr": 2e-4})
            trainer.train(2)
            row.append(growth(trainer))
            trainer.load(folder / "saved")
            row.append(growth(trainer))
        cells = [num_workers, "meta" if is_meta else "cpu", *(f"{mib:.0f} MiB" for mib in row)]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        if row[2] > MAX_GROWTH_MIB:
            raise SystemExit(f"A worker has grown by more than {MAX_GROWTH_MIB} MiB.")


def _by_hand(operator: Any, num_steps: int) -> None:
    """The loop of torch's FSDP2 tutorial, with the fused AdamW that distrain takes too."""
    config, device = operator.config, operator.device
    if "model" not in _held:
        mesh = init_device_mesh(device.type, (operator.world_size,))
        model: Any = model_creator(config)
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        _held["model"] = model, torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    model, optimizer = _held["model"]
    inputs = torch.randn(BATCH, config["width"], device=device)
    for _ in range(num_steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), inputs)
        loss.backward()
        optimizer.step()
    loss.item()


def speed_ratios(
    config: dict[str, Any], num_workers: int, num_steps: int, num_rounds: int, use_gpu: bool
) -> tuple[list[float], float]:
    """Each round's speed beside the hand-written loop, and that loop's milliseconds a step."""
    config = config | {"batches": num_workers * num_steps}
    with trainer_of(config, num_workers, use_gpu=use_gpu) as trainer:

        def seconds(is_by_hand: bool) -> float:
            start = time.perf_counter()
            if is_by_hand:
                trainer.apply_all_operators(lambda operator: _by_hand(operator, num_steps))
            elif trainer.train()["batch_count"] != num_steps:
                raise SystemExit("The two loops have not taken the same steps.")
            return time.perf_counter() - start

        rounds = [(seconds(True), seconds(False)) for _ in range(num_rounds + 1)][1:]
    by_hand_ms = statistics.median(theirs for theirs, _ in rounds) / num_steps * 1000
    return [theirs / ours for theirs, ours in rounds], by_hand_ms


def speed(folder: Path) -> None:
    print("| Model | By hand, ms a step | distrain's speed: median | least | most |")
    for name, config, steps in (("0.26M", SMALL, 40), ("8.4M", MEDIUM, 10), ("100.7M", LARGE, 2)):
        ratios, by_hand_ms = speed_ratios(config, 2, steps, 7, use_gpu=False)
        median = statistics.median(ratios)
        print(
            f"| {name} | {by_hand_ms:.0f} | {median:.2f} | {min(ratios):.2f} | {max(ratios):.2f} |",
            flush=True,
        )
    if median < MIN_SPEED:
        raise SystemExit(f"The speed is below {MIN_SPEED} of the hand-written loop's.")


@contextlib.contextmanager
def killing(pids: list[int], delay_s: float) -> Iterator[list[bool]]:
    """Kill them if the block lasts that long. The list then has an entry."""
    happened: list[bool] = []

    def kill() -> None:
        happened.append(True)
        for pid in pids:
            os.kill(pid, signal.SIGKILL)

    timer = threading.Timer(delay_s, kill)
    timer.start()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield happened
    finally:
        timer.cancel()
        timer.join()


def learned(trainer: TorchTrainer) -> Any:
    state = trainer.state_dict()
    return state["position"]["global_step"], state["models"], state["optimizers"][0]["state"]


def kills(folder: Path) -> None:
    """SIGKILL one of 2 x 2 workers at a random moment of an epoch. There is no checkpoint."""
    dice, num_kills, losses = random.Random(0), 0, []
    with trainer_of(SMALL | {"p": 0.1}, 4, shard_size=2) as trainer:
        start, began = trainer.state_dict(), time.perf_counter()
        losses.append(trainer.train()["train_loss"])
        epoch_s = time.perf_counter() - began
        while num_kills < NUM_KILLS:
            victim = dice.choice(trainer.apply_all_workers(os.getpid))
            with killing([victim], dice.uniform(0, epoch_s)) as happened:
                losses.append(trainer.train()["train_loss"])
            trainer.reconfigure({})  # which replaces a worker that has died at the very end
            num_kills += len(happened)
        broken = learned(trainer)
        trainer.load_state_dict(start)
        unbroken = [trainer.train()["train_loss"] for _ in losses]
        torch.testing.assert_close(broken, learned(trainer), rtol=0, atol=0)
    gap = max(abs(one - other) for one, other in zip(losses, unbroken, strict=True))
    print(
        f"{num_kills} kills in {broken[0]} steps: the bits of an unbroken run; losses {gap:.0e} off"
    )


def save_kills(folder: Path) -> None:
    """SIGKILL one worker or both, at a random moment of a save over the one before."""
    dice, path, found = random.Random(0), folder / "saved", list[bool]()
    with trainer_of(MEDIUM, 2) as trainer:
        trainer.train(1)
        began = time.perf_counter()
        trainer.save(path, sharded=True)
        save_s = time.perf_counter() - began
        while len(found) < NUM_KILLS:
            old = learned(trainer)
            trainer.train(1)
            new, pids = learned(trainer), trainer.apply_all_workers(os.getpid)
            victims = dice.sample(pids, dice.choice([1, 2]))
            with (
                killing(victims, dice.uniform(0, save_s)) as happened,
                contextlib.suppress(RunError),
            ):
                trainer.save(path, sharded=True)
            with warnings.catch_warnings(action="ignore"):
                trainer.load(path)
            loaded = learned(trainer)
            is_new = loaded[0] == new[0]
            torch.testing.assert_close(loaded, new if is_new else old, rtol=0, atol=0)
            found += [is_new] * len(happened)
    print(f"{len(found)} kills: {found.count(False)} left the old one whole, {sum(found)} the new")


RUNS = {"memory": memory, "speed": speed, "kills": kills, "save-kills": save_kills}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=RUNS)
    what = parser.parse_args().what
    # By its own name, so that a worker imports this module and all its functions share `_held`.
    from release_tests import sharding

    with tempfile.TemporaryDirectory() as folder:
        sharding.RUNS[what](Path(folder))


if __name__ == "__main__":
    main()
