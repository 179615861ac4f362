"""Which checkpoints a Tune experiment or a sweep keeps."""

from collections.abc import Iterable, Mapping

from distrain.metrics.best import best_of


def needed_checkpoints(
    latest: Iterable[str | None], values: Mapping[str, float | None], mode: str
) -> set[str]:
    """Each trial's latest, to go on from, and the best by the metric's ``values``."""
    return {path for path in (*latest, best_of(values, mode)) if path}
