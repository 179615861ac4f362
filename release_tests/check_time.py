"""Seconds that a script takes to check its job, beside those that it takes to its first step.

python -m release_tests.check_time

The jobs are the modules in creators/, none of which may give a finding.
"""

import argparse
import csv
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from creators import NAMES

MAX_RATIO = 10

_SCRIPT = """
import time
from creators import keywords_of
from distrain import TorchTrainer

keywords = keywords_of({name!r}) | {keywords!r}
"""
_FIRST_STEP = """
with TorchTrainer(**keywords) as trainer:
    trainer.train(num_steps=1)
    print(time.time())
"""
_CHECK = """
findings = TorchTrainer.check(**keywords)
assert not findings and findings.not_run.keys() <= {"validation"}, (findings, findings.not_run)
print(time.time())
"""


def jobs(folder: Path) -> dict[str, dict[str, Any]]:
    """The config of each module."""
    text = Path(__file__).parents[1] / "docs/architecture.md"
    lines = [line for line in text.read_text().splitlines() if line]
    with (folder / "texts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *((x, x[0] == "|") for x in lines * 4)])
    return {
        "digits": {"dropout": 0.1},
        "fashion_mnist": {"dropout": 0.1},
        "dcgan": {"num_images": 4000},
        "lora_classifier": {"csv_file": str(folder / "texts.csv")},
        "language_model": {"text_file": str(text)},
    }


def seconds_of(script: str) -> float:
    start = time.time()
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return float(done.stdout.split()[-1]) - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--jobs", nargs="+", default=NAMES)
    parser.add_argument("--workers", nargs="+", type=int, default=[1, 2])
    args, ratios = parser.parse_args(), []
    print("| Job | Workers | First step, s | `check`, s | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        configs = jobs(Path(folder))
        for name, workers in ((name, n) for name in args.jobs for n in args.workers):
            keywords = {"config": configs[name], "num_workers": workers, "use_gpu": False}
            script = _SCRIPT.format(name=name, keywords=keywords)
            first, checked = (
                statistics.median(seconds_of(script + ending) for _ in range(args.rounds))
                for ending in (_FIRST_STEP, _CHECK)
            )
            ratios.append(checked / first)
            print(f"| {name} | {workers} | {first:.1f} | {checked:.1f} | {ratios[-1]:.1f} |")
    if max(ratios) >= MAX_RATIO:
        raise SystemExit(f"check takes {MAX_RATIO} times as long as the first step, or more.")


if __name__ == "__main__":
    main()
