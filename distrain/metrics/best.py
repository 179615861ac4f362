"""Which value of a metric is best: for ``best.pt``, early stopping, sweeps and PBT alike."""

import math
import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, TypeVar

from distrain.errors import ArgumentError, did_you_mean
from distrain.metrics.meters import to_plain
from distrain.metrics.reduction import Result

K = TypeVar("K")

# For each mode: the words that tell it, and those that may turn it round, as in `neg_mse`.
_WORDS = {
    "min": (
        {"loss", "error", "perplexity", "mse", "mae", "rmse"},
        {"neg", "negative", "minus", "inv", "inverse", "reduction", "improvement", "gain"},
    ),
    "max": (
        {"accuracy", "acc", "f1", "auc", "auroc", "precision", "recall"},
        {"minus", "drop", "gap", "std"},
    ),
}


def sort_key(value: float | None, mode: str) -> float:
    """Lower is better. A value that is missing or not finite comes last, and is never best."""
    if value is None or not math.isfinite(value):
        return math.inf
    return value if mode == "min" else -value


def best_of(values: Mapping[K, float | None], mode: str) -> K | None:
    """The key of the best value, or None if none is finite. The first wins a tie."""
    finite = [key for key in values if sort_key(values[key], mode) < math.inf]
    return min(finite, key=lambda key: sort_key(values[key], mode), default=None)


class BestMetric:
    """Owns the best value so far in a series of results, which begins with ``history``."""

    def __init__(
        self, metric: str, mode: str, min_delta: float = 0.0, history: Sequence[Result] = ()
    ) -> None:
        check_mode(mode)
        self._metric, self._mode, self._min_delta = metric, mode, min_delta
        self._best_key = math.inf
        self.num_results_since = 0
        for result in history:
            if metric in result:
                self.update(result)

    def update(self, result: Result) -> bool:
        """Take in the next result, and return whether it beats the best by over ``min_delta``."""
        if not isinstance(result.get(self._metric), int | float):
            raise unknown_metric(self._metric, result)
        key = sort_key(result[self._metric], self._mode)
        if key < self._best_key - self._min_delta:
            self._best_key, self.num_results_since = key, 0
            return True
        self.num_results_since += 1
        return False


def numbers_in(result: Mapping[str, Any], prefix: str = "") -> Result:
    """The numbers in a result. A nested one is named ``outer/inner``."""
    found: Result = {}
    for name, value in to_plain(dict(result)).items():
        if isinstance(value, Mapping):
            found |= numbers_in(value, f"{prefix}{name}/")
        elif isinstance(value, Real) and not isinstance(value, bool):
            found[f"{prefix}{name}"] = value
    return found


def mode_of(metric: str) -> str | None:
    """Whether "min" or "max" is better, if the metric's name tells."""
    for part in str(metric).lower().split("/"):  # a validation set's name comes last
        words = set(re.split(r"[^a-z0-9]+", part))
        for mode, (telling, turning) in _WORDS.items():
            if words & telling:
                return None if words & turning else mode
    return None


def required_mode(metric: str) -> str:
    """For a mode that is left out."""
    if (mode := mode_of(metric)) is None:
        raise ArgumentError(
            f"The name `{metric}` does not tell whether more or less is better. "
            'Pass mode="max" or mode="min".'
        )
    return mode


def check_mode(mode: str) -> None:
    if mode not in ("min", "max"):
        raise ArgumentError(f'mode must be "min" or "max", not {mode!r}.')


def unknown_metric(metric: str, result: Result) -> ArgumentError:
    known = [name for name, value in result.items() if isinstance(value, int | float)]
    hint = did_you_mean(metric, known)
    return ArgumentError(
        f"The results have no metric `{metric}`. They have {', '.join(known)}.{hint}"
    )
