"""Limits on a sweep file as a whole, since entries that are each small can multiply."""

from typing import TYPE_CHECKING, Any

from distrain.errors import ArgumentError
from distrain.sweeps.spec.documents import size_of
from distrain.sweeps.spec.entries import located
from distrain.sweeps.spec.space import options_of

if TYPE_CHECKING:
    from distrain.sweeps.spec.file import Spec

MAX_TRIALS_IN_ALL = 100_000
MAX_DRAWN = 500_000  # searched values over all trials, each of which the journal holds
MAX_READ = 1_000_000  # the file is read once for each of its sweeps
MAX_LENGTH = 10**12
MAX_BRACKETS = 100


class Total:
    """Owns what the sweeps of one file have asked for so far."""

    def __init__(self, num_sweeps: int) -> None:
        self._num_sweeps = num_sweeps
        self._num_trials = self._num_drawn = 0

    def add(self, spec: "Spec") -> None:
        with located(spec.file):
            _check_counts(spec)
            self._add(spec)

    def _add(self, spec: "Spec") -> None:
        options = [options_of(domain) for domain in spec.space.values()]
        # A config from Python may be of any size.
        size = size_of([spec.config, spec.for_each, options]) if spec.file else 0
        if size * self._num_sweeps > MAX_READ:
            raise ArgumentError(
                f"for_each: its {self._num_sweeps} sweeps hold more than {MAX_READ:,} values in "
                "all. Move long lists into files that the creators read."
            )
        self._num_trials += spec.num_trials
        if self._num_trials > MAX_TRIALS_IN_ALL:
            raise ArgumentError(
                f"for_each: its sweeps make more than {MAX_TRIALS_IN_ALL:,} trials in all, the "
                "limit. Lower samples."
            )
        self._num_drawn += spec.num_trials * sum(map(_mean_size, options))
        if self._num_drawn > MAX_DRAWN:
            raise ArgumentError(
                f"space: its keys and trials make more than {MAX_DRAWN:,} values to draw, the "
                "limit. Lower samples, or search fewer keys."
            )


def _mean_size(options: list[Any]) -> int:
    """Of one draw. A range has no options."""
    return sum(map(size_of, options)) // len(options) if options else 1


def _check_counts(spec: "Spec") -> None:
    counts = {
        "epochs": (spec.epochs, MAX_LENGTH),
        "steps": (spec.steps, MAX_LENGTH),
        "scheduler: max_t": (spec.scheduler.get("max_t"), MAX_LENGTH),
        "scheduler: brackets": (spec.scheduler.get("brackets"), MAX_BRACKETS),
    }
    for name, (count, limit) in counts.items():
        if (count or 0) > limit:
            raise ArgumentError(f"{name} may be {limit:,} at most.")
