"""The numbers in a trial's result, and the one by which a sweep ranks it."""

from distrain.metrics.best import unknown_metric
from distrain.metrics.reduction import Result

SCORE = "sweep_score"  # the metric; for Ray's schedulers, NaN becomes the worst value


def worst(mode: str) -> float:
    """Not infinity, of which Tune's schedulers take means and percentiles."""
    return 1e30 if mode == "min" else -1e30


def number_in(metrics: Result, name: str) -> float | None:
    """The name may be in another letter case."""
    if name in metrics:
        return float(metrics[name])
    return next((float(v) for other, v in metrics.items() if other.lower() == name.lower()), None)


def metric_in(metrics: Result, metric: str) -> float:
    if (value := number_in(metrics, metric)) is None:
        raise unknown_metric(metric, metrics)
    return value
