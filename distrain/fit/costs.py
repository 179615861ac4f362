"""Where a fit's time and memory have gone, for its rows."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from distrain.constants import NUM_SAMPLES
from distrain.metrics.reduction import Result
from distrain.metrics.tokens import TOKENS_PER_SAMPLE

# The keys of a row that are measured, and so differ between two equal runs.
MEASURED = frozenset(
    {"seconds", "data_seconds", "validation_seconds", "save_seconds"}
    | {"samples_per_second", "tokens_per_second", "peak_memory_gb"}
)


def training_costs(result: Result, calls: list[Result]) -> Result:
    """``result`` joins these calls of ``train``."""
    seconds = sum(call["seconds"] for call in calls)
    costs = {
        "seconds": seconds,
        "data_seconds": sum(call.get("data_seconds", 0.0) for call in calls),
        "samples_per_second": result[NUM_SAMPLES] / seconds,
    }
    if TOKENS_PER_SAMPLE in result:
        costs["tokens_per_second"] = costs["samples_per_second"] * result[TOKENS_PER_SAMPLE]
    if peak := max((call.get("peak_memory_gb", 0) for call in calls), default=0):
        costs["peak_memory_gb"] = peak
    return costs


class Stopwatch:
    """Owns the time for which training has stood still since the last row."""

    def __init__(self) -> None:
        self._seconds = {"validation_seconds": 0.0, "save_seconds": 0.0}

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[name] += time.perf_counter() - start

    def take(self) -> Result:
        seconds, self._seconds = self._seconds, dict.fromkeys(self._seconds, 0.0)
        return seconds
