"""Which of a fit's results earn a checkpoint, and what those files are called."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from distrain.fit.options import FitOptions
from distrain.metrics.best import BestMetric, sort_key
from distrain.metrics.reduction import Result

BEST_STEP = re.compile(r"best-step-(\d+)\.pt")


class SavedBest(NamedTuple):
    """The best checkpoints in a folder. After a kill or a lost save, the history cannot tell."""

    row: Result  # the result that earned best.pt, or an empty one
    steps: frozenset[int] = frozenset()  # those with a file of their own


class BestCheckpoints:
    """Decides which results get a checkpoint: best.pt, and a file for each of the best few."""

    def __init__(self, options: FitOptions, history: Sequence[Result], saved: SavedBest) -> None:
        self._options, self._earlier, self._saved = options, list(history), saved
        self._best: BestMetric | None = None  # made once a result shows which metrics there are
        self._ranking: list[tuple[float, int]] = []  # sort key and step
        self._outranked: list[str] = []
        self.summary = ""

    def update(self, result: Result) -> list[str]:
        """The names of the files that the result has earned."""
        if (goal := self._options.goal(result)) is None:
            return []
        metric, mode = goal
        if self._best is None:
            to_beat = [self._saved.row] if metric in self._saved.row else self._earlier
            self._best = BestMetric(metric, mode, history=to_beat)
            for row in self._earlier:
                if row["global_step"] in self._saved.steps:
                    self._rank(row, metric, mode)
        names = ["best.pt"] if self._best.update(result) else []
        if names:
            self.summary = f"{metric} {result[metric]:.4g} at step {result['global_step']}"
        if self._rank(result, metric, mode) and self._options.keep_best > 1:
            names.append(best_step_name(result["global_step"]))
        return names

    def take_outranked(self) -> list[str]:
        outranked, self._outranked = self._outranked, []
        return outranked

    def _rank(self, row: Result, metric: str, mode: str) -> bool:
        entry = sort_key(row.get(metric), mode), row["global_step"]
        count = self._options.keep_best
        if entry[0] == math.inf or count == 1:
            return False
        ranking = sorted([*self._ranking, entry])
        self._ranking = ranking[:count]
        self._outranked += [best_step_name(step) for _, step in ranking[count:]]
        return entry in self._ranking


def best_step_name(step: int) -> str:
    return f"best-step-{step}.pt"
