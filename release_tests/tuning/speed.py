"""A PBT sweep from command to end, beside the same sweep written by hand on Ray Tune.

python -m release_tests.tuning.speed [--rounds 3]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

TARGET = 1.1
NUM_CORES = len(os.sched_getaffinity(0))


class Timing(NamedTuple):
    seconds: float
    epochs: list[dict[str, float]]

    def __str__(self) -> str:
        training = sum(epoch["seconds"] for epoch in self.epochs) / min(NUM_CORES, 8)
        best = max(epoch["val_accuracy"] for epoch in self.epochs)
        return (
            f"{self.seconds:.1f} s for {len(self.epochs)} epochs, of which {training:.1f} s "
            f"({training / self.seconds:.0%}) train and validate; best accuracy {best:.4f}"
        )


def _timed(*arguments: object) -> float:
    start = time.monotonic()
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True, capture_output=True)
    return time.monotonic() - start


def by_hand(out: Path) -> Timing:
    seconds = _timed("release_tests.tuning.by_hand", out)
    return Timing(seconds, json.loads((out / "epochs.json").read_text()))


def by_distrain(out: Path) -> Timing:
    seconds = _timed("distrain", "tune", Path(__file__).with_name("mlp.yaml"), "--out", out)
    events = map(json.loads, (out / "journal.jsonl").read_text().splitlines())
    return Timing(seconds, [event["metrics"] for event in events if event["event"] == "epoch"])


def main() -> None:
    parser = argparse.ArgumentParser("release_tests.tuning.speed", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    ratios = []
    for round in range(parser.parse_args().rounds):
        timings = {}
        for run in (by_distrain, by_hand)[:: -1 if round % 2 else 1]:
            with tempfile.TemporaryDirectory() as scratch:
                timings[run] = run(Path(scratch))
            print(f"{run.__name__}: {timings[run]}", flush=True)
        ratios.append(timings[by_hand].seconds / timings[by_distrain].seconds)
    ratio = statistics.median(ratios)
    print(f"distrain is {ratio:.2f} times as fast; the target is {TARGET}.")
    raise SystemExit(ratio < TARGET)


if __name__ == "__main__":
    main()
