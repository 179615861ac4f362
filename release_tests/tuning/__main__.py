"""Which search finds the best model on the same number of training steps. No outcome is expected.

python -m release_tests.tuning [--seconds 150]

Each run is stored when it ends, so the command goes on where it has stopped.
"""

import os

# Ray reads these on import, and Tune when it starts.
os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("RAY_worker_niceness", "0")
os.environ.setdefault("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS", "1")
os.environ.setdefault("TUNE_GLOBAL_CHECKPOINT_S", "1e9")

import argparse
import itertools
import json
import logging
import math
import statistics
import time
from pathlib import Path
from typing import Any

import ray

from release_tests.tuning.contenders import BUDGET, CONTENDERS, search
from release_tests.tuning.tasks import STEPS_PER_ITERATION, TASKS

Runs = dict[tuple[str, str, int], dict[str, Any]]  # by task, contender and seed


def read(path: Path) -> Runs:
    rows = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return {(row["task"], row["contender"], row["seed"]): row for row in rows}


def as_table(runs: Runs, tasks: list[str], seeds: list[int]) -> str:
    """Mean and standard deviation over the seeds, and the mean place among the contenders."""
    headings = [f"{name}, test {TASKS[name].score}" for name in tasks]
    lines = ["| | " + " | ".join(headings) + " | mean rank |", "|---" * (len(tasks) + 2) + "|"]
    for contender in CONTENDERS:
        cells = []
        for name in tasks:
            scores = [runs[name, contender, seed]["test"] for seed in seeds]
            spread = statistics.stdev(scores) if len(scores) > 1 else math.nan
            cells.append(f"{statistics.mean(scores):.4f} ± {spread:.4f}")
        ranks = [_rank(runs, name, contender, seed) for name in tasks for seed in seeds]
        lines.append(f"| {contender} | {' | '.join(cells)} | {statistics.mean(ranks):.1f} |")
    fewest = min(row["steps"] for row in runs.values())
    budget = BUDGET * STEPS_PER_ITERATION
    return "\n".join(lines) + f"\n\nOf {budget:,} steps, each run has used {fewest:,} or more.\n"


def _rank(runs: Runs, name: str, contender: str, seed: int) -> float:
    """1 is best. Contenders that tie share their places."""
    sign = 1 if TASKS[name].mode == "min" else -1
    costs = {other: sign * runs[name, other, seed]["test"] for other in CONTENDERS}
    own = costs[contender]
    return 0.5 + sum((cost < own) + (cost == own) / 2 for cost in costs.values())


def main() -> None:
    parser = argparse.ArgumentParser("release_tests.tuning", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(5)))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no run after that")
    parser.add_argument("--out", type=Path, default=Path("runs/tuning"), help="for the results")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    path, start = args.out / "runs.jsonl", time.monotonic()
    for seed, name, contender in itertools.product(args.seeds, args.tasks, args.contenders):
        if (name, contender, seed) in read(path) or time.monotonic() - start > args.seconds:
            continue
        if not ray.is_initialized():
            quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
            ray.init("local", num_cpus=1, include_dashboard=False, **quiet)
        began, row = time.monotonic(), {"task": name, "contender": contender, "seed": seed}
        row |= search(name, contender, seed) | {"seconds": round(time.monotonic() - began)}
        with path.open("a") as file:
            print(json.dumps(row), file=file)
        print(json.dumps(row), flush=True)
    runs = read(path)
    if missing := set(itertools.product(args.tasks, CONTENDERS, args.seeds)) - runs.keys():
        raise SystemExit(f"{len(missing)} runs are left for the table. Run this again.")
    table = as_table(runs, args.tasks, args.seeds)
    (args.out / "results.md").write_text(table)
    print(f"\n{table}")


if __name__ == "__main__":
    main()
