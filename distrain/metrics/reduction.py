"""Reduce results over the ranks, over successive calls, and over training and validation."""

from collections.abc import Sequence
from typing import Any

from distrain.constants import BATCH_COUNT, NUM_SAMPLES
from distrain.metrics.meters import Series, Summary, to_plain

Result = dict[str, Any]

_COUNTS = (NUM_SAMPLES, BATCH_COUNT)
_DENOMINATORS = "*denominators"  # of a result's means, until it has been joined with the others


def reduce_ranks(results: Sequence[Result]) -> Result:
    """What one process would have reported, from the ranks' results in rank order.

    It is for ``join_calls``, which takes out what each mean is over.
    """
    counted = [result for result in results if result[NUM_SAMPLES]] or list(results)
    joined = _joined({name: _join(name, counted) for result in counted for name in result})
    joined[NUM_SAMPLES] = sum(result[NUM_SAMPLES] for result in results)
    joined[BATCH_COUNT] = max(result[BATCH_COUNT] for result in results)
    return joined


def join_calls(results: Sequence[Result], is_final: bool = True) -> Result:
    """One result for several calls of ``train`` in a row. Unless final, it can be joined again."""
    joined = {name: value for result in results for name, value in result.items()}
    if len(results) > 1:
        means = {}
        for name, value in joined.items():
            if name in (NUM_SAMPLES, BATCH_COUNT, "num_updates", "skipped_steps"):
                joined[name] = sum(result.get(name, 0) for result in results)
            elif isinstance(value, float) and name != "lr" and not name.startswith("last_"):
                means[name] = _join(name, results)
        joined |= _joined(means)
    return {name: value for name, value in joined.items() if name != _DENOMINATORS or not is_final}


def join_validation(training: Result, validation: Result) -> Result:
    """One flat result. A name that both use gets the prefix ``val_`` for validation."""
    return training | {
        f"val_{name}" if name in training or str(name).partition("/")[0] in _COUNTS else name: value
        for name, value in validation.items()
    }


def _joined(means: dict[str, tuple[Any, float | None]]) -> Result:
    denominators = {name: count for name, (_, count) in means.items() if count is not None}
    return {name: value for name, (value, _) in means.items()} | {_DENOMINATORS: denominators}


def _join(name: str, results: Sequence[Result]) -> tuple[Any, float | None]:
    """The joined value, and its denominator if the parts have theirs."""
    holders = [result for result in results if name in result]
    values = [result[name] for result in holders]
    if all(isinstance(value, Summary) for value in values):
        mean, last, count = Series.join([value.series for value in values])
        return (last, None) if values[0].is_last else (mean, count)
    values = [to_plain(value) for value in values]
    weights = [result.get(_DENOMINATORS, {}).get(name) for result in holders]
    total = None if None in weights else sum(weights)
    weights = [result[NUM_SAMPLES] for result in holders] if total is None else weights
    numeric = all(type(value) in (int, float) for value in values)
    if not numeric or not any(weights) or len(set(values)) == 1:
        return values[0], total
    weighted = (value * weight for value, weight in zip(values, weights, strict=True) if weight)
    return sum(weighted) / sum(weights), total
