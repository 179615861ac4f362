"""The best value of a metric so far."""

import math
from collections.abc import Sequence

from distrain.errors import ArgumentError, did_you_mean
from distrain.metrics.reduction import Result


class Record:
    def __init__(
        self, metric: str, mode: str, margin: float = 0.0, history: Sequence[Result] = ()
    ) -> None:
        check_mode(mode)
        self._metric, self._sign, self._margin = metric, 1 if mode == "min" else -1, margin
        self._best = math.inf
        self.num_epochs_since = 0
        for result in history:
            if metric in result:
                self.is_broken_by(result)

    def is_broken_by(self, result: Result) -> bool:
        """Take in the next epoch. NaN breaks no record."""
        if not isinstance(result.get(self._metric), int | float):
            raise unknown_metric(self._metric, result)
        value = self._sign * result[self._metric]
        if value < self._best - self._margin:
            self._best, self.num_epochs_since = value, 0
            return True
        self.num_epochs_since += 1
        return False


def check_mode(mode: str) -> None:
    if mode not in ("min", "max"):
        raise ArgumentError(f'mode must be "min" or "max", not {mode!r}.')


def unknown_metric(metric: str, result: Result) -> ArgumentError:
    known = [name for name, value in result.items() if isinstance(value, int | float)]
    hint = did_you_mean(metric, known)
    return ArgumentError(
        f"The results have no metric `{metric}`. They have {', '.join(known)}.{hint}"
    )
