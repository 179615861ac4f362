"""Which checkpoints a Tune experiment writes and keeps. A sweep decides by its journal."""

import math
from collections.abc import Iterable, Mapping

from distrain.metrics.best import best_of, mode_of, sort_key


def needed_checkpoints(
    latest: Iterable[str | None], values: Mapping[str, float | None], mode: str
) -> set[str]:
    """Each trial's latest, to go on from, and the best by the metric's ``values``."""
    return {path for path in (*latest, best_of(values, mode)) if path}


class Records:
    """Owns the best value of each of a trial's scores. A trial is not told Tune's metric."""

    def __init__(self) -> None:
        self._best: dict[tuple[str, str], float] = {}

    def update(self, scores: Mapping[str, float]) -> bool:
        """Whether any is the best so far, in either direction if its name tells none."""
        keys = {
            (name, mode): sort_key(value, mode)
            for name, value in scores.items()
            for mode in ("min", "max")
            if mode_of(name) in (mode, None)
        }
        better = {goal: key for goal, key in keys.items() if key < self._best.get(goal, math.inf)}
        self._best |= better
        return bool(better)
