"""Kill a process while it saves, and measure the time and memory of large states.

python -m release_tests.checkpoints kills
python -m release_tests.checkpoints sizes
"""

import argparse
import multiprocessing
import os
import random
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from distrain import TorchTrainer

MB = 10**6


def trainer_of(megabytes: int, num_workers: int = 1) -> TorchTrainer:
    """Its state has that size after one step: the weights, and Adam's two moments."""
    num_layers = round(megabytes * MB / 3 / (4 * 1024 * 1024))
    return TorchTrainer(
        model_creator=lambda _: torch.nn.Sequential(
            *(torch.nn.Linear(1024, 1024) for _ in range(num_layers))
        ),
        data_creator=lambda _: [(torch.ones(1, 1024), torch.ones(1, 1024))] * 2,
        optimizer_creator=torch.optim.Adam,
        loss_creator=torch.nn.MSELoss,
        num_workers=num_workers,
        use_gpu=False,
        use_tqdm=False,
    )


def save_for_ever(trainer: TorchTrainer, path: Path) -> None:
    while True:
        trainer.save(path)


def kills(folder: Path, num_kills: int = 50) -> None:
    torch.set_num_threads(1)  # a thread pool would not survive the fork
    trainer, path, dice = trainer_of(25), folder / "run.pt", random.Random(0)
    trainer.train()
    expected = trainer.state_dict()["models"]
    trainer.save(path)
    for _ in range(num_kills):
        saver = multiprocessing.get_context("fork").Process(
            target=save_for_ever, args=(trainer, path)
        )
        saver.start()
        time.sleep(dice.uniform(0.02, 0.3))
        saver.kill()
        saver.join()
        trainer.load(path)
        torch.testing.assert_close(trainer.state_dict()["models"], expected, rtol=0, atol=0)
    print(f"{num_kills} kills: the file was whole each time; the folder holds {os.listdir(folder)}")


def measured(call: Callable[[], Any], pids: list[int]) -> tuple[float, float, float]:
    """Seconds, and the greatest growth in MB of any process's own memory and of shared memory."""

    def usage() -> list[int]:
        own = [psutil.Process(pid).memory_info() for pid in pids]
        return [info.rss - info.shared for info in own] + [psutil.virtual_memory().shared]

    before, done = usage(), threading.Event()
    peaks = list(before)

    def watch() -> None:
        while not done.wait(0.005):
            peaks[:] = map(max, peaks, usage())

    watcher = threading.Thread(target=watch)
    watcher.start()
    start = time.perf_counter()
    call()
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    *own, shared = ((peak - base) / MB for peak, base in zip(peaks, before, strict=True))
    return seconds, max(own), shared


def sizes(folder: Path) -> None:
    print("| Workers | File, MB | Call | Seconds | Own memory, MB | Shared memory, MB |")
    for num_workers in (1, 2):
        for megabytes in (100, 1000):
            with trainer_of(megabytes, num_workers) as trainer:
                trainer.train()
                pids, path = [os.getpid(), *trainer.apply_all_workers(os.getpid)], folder / "run.pt"
                for method in (trainer.save, trainer.load):
                    seconds, own, shared = measured(partial(method, path), pids)
                    size = path.stat().st_size / MB
                    row = (
                        f"{size:.0f} | {method.__name__} | {seconds:.2f} | {own:.0f} | {shared:.0f}"
                    )
                    print(f"| {num_workers} | {row} |", flush=True)
                    if own > 1.1 * size:
                        raise SystemExit("A process has held more than one extra copy.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["kills", "sizes"])
    run = kills if parser.parse_args().what == "kills" else sizes
    with tempfile.TemporaryDirectory() as folder:
        run(Path(folder))


if __name__ == "__main__":
    main()
