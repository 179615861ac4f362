"""How much compute each scheduler needs for a winner as good, on recorded learning curves.

python -m release_tests.tuning.replay [--seeds 200] [--workers 4]

A seed draws the order of a task's configs, and each scheduler sweeps the first so many to its end,
with the defaults of a sweep file. An iteration costs 1 on any worker, and a pause costs nothing.
The winner is the best validation score of any iteration, and its place is the number of recorded
configs that reach a better one. A rival is given more or fewer configs until its winner has the
same mean place as ours. The target is for 27 configs on 4 workers, as a geometric mean over the
tasks: Ray's ASHA needs at least 1.3 times our compute.
"""

import argparse
import json
import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, TrialScheduler

from distrain.sweeps.spec.length import Length
from distrain.sweeps.spec.schedulers import settings_of
from distrain.tuning.asha import Rungs, milestones

CURVES = Path(__file__).with_name("curves.jsonl")
TARGET, TARGET_SIZE = 1.3, 27
OUR_SIZES = (9, 27, 54)
RIVAL_SIZES = (1, 2, 4, 6, 9, 13, 18, 27, 40, 54, 75, 100)
NUM_RESAMPLES = 2000

_DIVERGED = 1e30  # a sweep too gives its scheduler the worst number in place of NaN


@dataclass(frozen=True)
class Curves:
    """One task's, by config and iteration."""

    costs: Any  # validation scores, with lower better
    tests: Any  # test scores, wherever the cost is the config's lowest so far


class Outcome(NamedTuple):
    runs: float  # the compute, in full runs
    place: int
    test: float
    resumes: int


class Scheduler(Protocol):
    def next(self, new: deque[int]) -> int | None:
        """The config for a free worker: a paused one, or the first of ``new``, which it takes."""

    def goes_on(self, config: int, iteration: int, cost: float) -> bool: ...


class Ours:
    """Sweep files and ``distrain.tuning.ASHA`` both leave every decision to ``Rungs``."""

    def __init__(self, max_t: int, grace_period: int, reduction_factor: float) -> None:
        times = milestones(grace_period, reduction_factor, max_t)
        self._rungs, self._end = Rungs[int](times, reduction_factor, "min"), max_t

    def next(self, new: deque[int]) -> int | None:
        config = self._rungs.promote(more_to_come=bool(new))
        if config is None and new:
            self._rungs.add(config := new.popleft())
        return config

    def goes_on(self, config: int, iteration: int, cost: float) -> bool:
        waits = self._rungs.report(config, iteration, cost if cost < _DIVERGED else math.nan)
        if iteration == self._end:
            self._rungs.finish(config)
        self._rungs.cull()
        return not waits


class _Trial(NamedTuple):
    trial_id: int


class Rays:
    """One of Tune's schedulers, which needs no more of a trial than its id."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def next(self, new: deque[int]) -> int | None:
        if not new:
            return None
        self._scheduler.on_trial_add(None, _Trial(new[0]))
        return new.popleft()

    def goes_on(self, config: int, iteration: int, cost: float) -> bool:
        result = {"training_iteration": iteration, "cost": cost}
        decision = self._scheduler.on_trial_result(None, _Trial(config), result)
        return bool(decision == TrialScheduler.CONTINUE)


CONTENDERS: dict[str, Callable[..., Scheduler]] = {
    "ours": Ours,
    "Ray's ASHA": lambda **options: Rays(ASHAScheduler(metric="cost", mode="min", **options)),
    "random search": lambda **_: Rays(FIFOScheduler()),
}


def read(path: Path) -> dict[str, Curves]:
    rows, tasks = list(map(json.loads, path.read_text().splitlines())), {}
    for name in dict.fromkeys(row["task"] for row in rows):
        own = [row for row in rows if row["task"] == name]
        scores = np.array([row["validation"] for row in own], dtype=float)
        costs = np.nan_to_num(scores if own[0]["mode"] == "min" else -scores, nan=_DIVERGED)
        tasks[name] = Curves(costs, np.array([row["test"] for row in own], dtype=float))
    return tasks


def sweep(curves: Curves, order: Iterable[int], contender: str, num_workers: int) -> Outcome:
    end = curves.costs.shape[1]
    options = settings_of({"name": "asha"}, Length((end,)))
    names = ("max_t", "grace_period", "reduction_factor")
    scheduler = CONTENDERS[contender](**{name: options[name] for name in names})
    new, running, done = deque(order), deque[int](), np.zeros(len(curves.costs), int)
    best, resumes = (math.inf, math.nan), 0
    while True:
        while len(running) < num_workers and (config := scheduler.next(new)) is not None:
            running.append(config)
            resumes += bool(done[config])
        if not running:
            place = int((curves.costs.min(axis=1) < best[0]).sum())
            return Outcome(done.sum() / end, place, best[1], resumes)
        config = running.popleft()
        index = int(done[config])
        done[config], cost = index + 1, float(curves.costs[config, index])
        if cost < best[0]:
            best = cost, curves.tests[config, index]
        if scheduler.goes_on(config, index + 1, cost) and index + 1 < end:
            running.append(config)


def outcomes(curves: Curves, contender: str, num_seeds: int, num_workers: int) -> Any:
    """By seed, number of configs, and field of ``Outcome``."""
    sizes = OUR_SIZES if contender == "ours" else RIVAL_SIZES
    generators = map(np.random.default_rng, range(num_seeds))
    orders = [generator.permutation(len(curves.costs)).tolist() for generator in generators]
    return np.array([[sweep(curves, o[:n], contender, num_workers) for n in sizes] for o in orders])


def runs_to_reach(place: float, rival: Any) -> float:
    """Between the two of its sizes whose mean outcomes lie around that place."""
    runs, places = rival[:, 0], rival[:, 1]
    for i in np.flatnonzero(places <= place)[:1]:
        share = (places[i - 1] - place) / (places[i - 1] - places[i]) if i else 1
        return float(runs[i - 1] + share * (runs[i] - runs[i - 1]))
    return math.inf


def ratios(ours: Any, rival: Any, samples: Any) -> Any:
    """The rival's compute over ours, for each sample of the seeds."""
    means = ((ours[seeds].mean(0), rival[seeds].mean(0)) for seeds in samples)
    return np.array([runs_to_reach(own[1], other) / own[0] for own, other in means])


def _with_interval(values: Any, digits: int = 2) -> str:
    """The first is of all seeds, and the others are of the bootstrap's samples."""
    low, high = np.percentile(values[1:], [2.5, 97.5], method="nearest")
    return f"{values[0]:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser("release_tests.tuning.replay", description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--workers", type=int, default=4)
    args = parser.parse_args()
    tasks, seeds = read(CURVES), np.arange(args.seeds)
    found = {
        (task, name): outcomes(curves, name, args.seeds, args.workers)
        for task, curves in tasks.items()
        for name in CONTENDERS
    }
    samples = [seeds, *np.random.default_rng(0).choice(seeds, (NUM_RESAMPLES, args.seeds))]
    print(f"Means over {args.seeds} seeds on {args.workers} workers, with 95% intervals.\n")
    print(f"| {TARGET_SIZE} configs | | Full runs | Place | Test score | Resumes |")
    print("|---" * 6 + "|")
    for (task, name), all_sizes in found.items():
        own = all_sizes[:, (OUR_SIZES if name == "ours" else RIVAL_SIZES).index(TARGET_SIZE)]
        means = np.array([own[sample].mean(0) for sample in samples])
        cells = [_with_interval(means[:, i], digits) for i, digits in enumerate((1, 1, 3))]
        print(f"| {task} | {name} | {' | '.join(cells)} | {means[0, 3]:.0f} |")
    print(f"\n| Its compute over ours | Our configs | {' | '.join(tasks)} | Geometric mean |")
    print("|---" * (len(tasks) + 3) + "|")
    overall = {}
    for name in list(CONTENDERS)[1:]:
        for i, size in enumerate(OUR_SIZES):
            by_task = [ratios(found[t, "ours"][:, i], found[t, name], samples) for t in tasks]
            overall[name, size] = mean = np.exp(np.log(by_task).mean(0))
            print(f"| {name} | {size} | {' | '.join(map(_with_interval, [*by_task, mean]))} |")
    ratio = overall["Ray's ASHA", TARGET_SIZE][0]
    print(f"\nThe target of {TARGET} is {'met' if ratio >= TARGET else 'not met'}: {ratio:.2f}.")
    raise SystemExit(int(ratio < TARGET))


if __name__ == "__main__":
    main()
