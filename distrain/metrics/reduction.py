"""Reduce results over the ranks, over successive calls, and over training and validation."""

from collections.abc import Sequence
from typing import Any

from distrain.constants import BATCH_COUNT, NUM_SAMPLES
from distrain.metrics.meters import Series, Summary, to_plain

Result = dict[str, Any]

_COUNTS = (NUM_SAMPLES, BATCH_COUNT)


def reduce_ranks(results: Sequence[Result]) -> Result:
    """What one process would have reported, from the ranks' results in rank order."""
    counted = [result for result in results if result[NUM_SAMPLES]] or list(results)
    joined = {name: _join(name, counted) for result in counted for name in result}
    joined[NUM_SAMPLES] = sum(result[NUM_SAMPLES] for result in results)
    joined[BATCH_COUNT] = max(result[BATCH_COUNT] for result in results)
    return joined


def join_calls(results: Sequence[Result]) -> Result:
    """One result for several calls of ``train`` in a row."""
    if len(results) == 1:
        return results[0]
    joined = {name: value for result in results for name, value in result.items()}
    for name in joined:
        if name in (NUM_SAMPLES, BATCH_COUNT, "num_updates", "skipped_steps"):
            joined[name] = sum(result.get(name, 0) for result in results)
        elif isinstance(joined[name], float) and name != "lr" and not name.startswith("last_"):
            joined[name] = _join(name, results)
    return joined


def join_validation(training: Result, validation: Result) -> Result:
    """One flat result. A name that both use gets the prefix ``val_`` for validation."""
    return training | {
        f"val_{name}" if name in training or str(name).partition("/")[0] in _COUNTS else name: value
        for name, value in validation.items()
    }


def _join(name: str, results: Sequence[Result]) -> Any:
    holders = [result for result in results if name in result]
    values = [result[name] for result in holders]
    if all(isinstance(value, Summary) for value in values):
        mean, last = Series.join([value.series for value in values])
        return last if values[0].is_last else mean
    values = [to_plain(value) for value in values]
    weights = [result[NUM_SAMPLES] for result in holders]
    numeric = all(type(value) in (int, float) for value in values)
    if not numeric or not any(weights) or len(set(values)) == 1:
        return values[0]
    return sum(value * weight for value, weight in zip(values, weights, strict=True)) / sum(weights)
