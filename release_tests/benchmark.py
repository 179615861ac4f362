"""Samples a second of distrain beside stock DDP, for a 784-512-512-10 MLP on Fashion-MNIST.

python -m release_tests.benchmark
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from creators import fashion_mnist
from distrain import BATCH_SIZE, TorchTrainer

NUM_WORKERS = 2
WORKER_BATCH_SIZE = 64
NUM_IMAGES = 60_000
NUM_EPOCHS = 3  # the first warms up, and is not counted
TARGET_RATIO = 1.3
LOSS_TOLERANCE = 0.05  # the contenders shuffle differently
BASELINE, DEFAULT = "stock DDP under torchrun", "distrain"


class Measurement(NamedTuple):
    seconds: list[float]
    loss: float

    @property
    def samples_per_second(self) -> float:
        return NUM_IMAGES / statistics.mean(self.seconds[1:])


def stock_ddp(data_dir: str) -> Measurement:
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={NUM_WORKERS}"]
    script = ["-m", "release_tests.stock_ddp", data_dir, str(WORKER_BATCH_SIZE), str(NUM_EPOCHS)]
    done = subprocess.run([*launcher, *script], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return Measurement(**json.loads(done.stdout.splitlines()[-1]))


def distrain(data_dir: str, **keywords: Any) -> Measurement:
    with TorchTrainer(
        model_creator=fashion_mnist.model_creator,
        data_creator=fashion_mnist.data_creator,
        optimizer_creator=fashion_mnist.optimizer_creator,
        loss_creator=fashion_mnist.loss_creator,
        config={"data_dir": data_dir, BATCH_SIZE: NUM_WORKERS * WORKER_BATCH_SIZE},
        num_workers=NUM_WORKERS,
        use_gpu=False,
        use_tqdm=False,
        seed=0,
        **keywords,
    ) as trainer:
        seconds = []
        for _ in range(NUM_EPOCHS):
            start = time.perf_counter()
            result = trainer.train()
            seconds.append(time.perf_counter() - start)
    return Measurement(seconds, result["train_loss"])


CONTENDERS: dict[str, Callable[[str], Measurement]] = {
    BASELINE: stock_ddp,
    DEFAULT: distrain,
    "distrain with `ddp_args={}`": lambda data_dir: distrain(data_dir, ddp_args={}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", default=fashion_mnist.DEFAULT_DIR)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    runs: dict[str, list[Measurement]] = {name: [] for name in CONTENDERS}
    for _ in range(args.rounds):  # in turn, so that a slow minute hits all alike
        for name, contender in CONTENDERS.items():
            runs[name].append(contender(args.data_dir))

    speeds = {name: [run.samples_per_second for run in runs[name]] for name in runs}
    medians = {name: statistics.median(speeds[name]) for name in runs}
    print("| | samples/s, median | range | ratio | last epoch's loss |\n|---|---|---|---|---|")
    for name in runs:
        print(
            f"| {name} | {medians[name]:,.0f} | {min(speeds[name]):,.0f} to "
            f"{max(speeds[name]):,.0f} | {medians[name] / medians[BASELINE]:.2f} "
            f"| {runs[name][-1].loss:.3f} |"
        )
    if any(
        abs(runs[name][-1].loss / runs[BASELINE][-1].loss - 1) > LOSS_TOLERANCE for name in runs
    ):
        raise SystemExit("The losses differ, so the contenders did not do the same work.")
    if medians[DEFAULT] < TARGET_RATIO * medians[BASELINE]:
        raise SystemExit(f"distrain is less than {TARGET_RATIO} times as fast as stock DDP.")


if __name__ == "__main__":
    main()
