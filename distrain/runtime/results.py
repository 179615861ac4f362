"""The ranks' results of one call, and the warnings that follow from their notes."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor

from distrain.config import same
from distrain.constants import NUM_SAMPLES
from distrain.metrics.log_buffer import Entry
from distrain.metrics.notes import NOTES, Notes, describe_non_finite, step_logs
from distrain.metrics.reduction import Result, join_calls, reduce_ranks


class RankResults:
    """Each rank's result, for each group of workers that took part in a call."""

    def __init__(self, segments: list[list[Result]]) -> None:
        self._notes: list[list[Notes]] = [[r.pop(NOTES) for r in results] for results in segments]
        self._segments = segments

    def reduced(self) -> Result:
        return join_calls([reduce_ranks(results) for results in self._segments])

    def by_rank(self) -> list[Result]:
        columns = itertools.zip_longest(*self._segments)
        return [join_calls([reduce_ranks([r]) for r in results if r]) for results in columns]

    def step_logs(self) -> list[Entry]:
        pairs = zip(self._segments, self._notes, strict=True)
        entries = [e for results, notes in pairs for e in step_logs(results, notes[0])]
        return sorted(entries, key=lambda entry: entry.step)

    def non_finite(self) -> str | None:
        found = [notes.non_finite for notes in itertools.chain(*self._notes) if notes.non_finite]
        return describe_non_finite(found) if found else None

    def cut(self, is_reduced: bool) -> set[str]:
        """The names of results that hold rows for only some of the samples."""
        names = {name for notes in itertools.chain(*self._notes) for name in notes.cut}
        return names | set(_differing_sequences(self._segments[0]) if is_reduced else ())


def join_sets(by_set: Mapping[str | None, Result]) -> Result:
    """Each named validation set's results as ``val_loss/name``. The first's are also plain."""
    named = {f"{k}/{name}": v for name, own in by_set.items() if name for k, v in own.items()}
    return next(iter(by_set.values())) | named


def _differing_sequences(results: Sequence[Result]) -> Iterator[str]:
    first, *others = [result for result in results if result[NUM_SAMPLES]] or results
    for name, value in first.items():
        is_sequence = isinstance(value, list | tuple | Tensor | np.ndarray)
        if is_sequence and not all(same(value, other.get(name)) for other in others):
            yield name
