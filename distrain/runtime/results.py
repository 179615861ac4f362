"""The ranks' results of one call, and the warnings that follow from their notes."""

import itertools
from collections.abc import Mapping

from distrain.config import same
from distrain.constants import BATCH_COUNT, NUM_SAMPLES
from distrain.metrics.log_buffer import Entry
from distrain.metrics.meters import Summary
from distrain.metrics.notes import NOTES, Notes, describe_non_finite, leave_out_skipped, step_logs
from distrain.metrics.reduction import Result, join_calls, reduce_ranks


class RankResults:
    """Each rank's result, for each group of workers that took part in a call."""

    def __init__(self, segments: list[list[Result]]) -> None:
        self._notes: list[list[Notes]] = [[r.pop(NOTES) for r in results] for results in segments]
        self._segments = segments
        pairs = list(zip(segments, self._notes, strict=True))
        self._step_logs = [e for results, notes in pairs for e in step_logs(results, notes[0])]
        for results, notes in pairs:
            leave_out_skipped(results, notes)

    def __bool__(self) -> bool:
        return bool(self._segments)

    def reduced(self, is_final: bool = True) -> Result:
        """Unless it ``is_final``, it is for ``join_calls``."""
        return join_calls([reduce_ranks(results) for results in self._segments], is_final)

    def by_rank(self) -> list[Result]:
        columns = itertools.zip_longest(*self._segments)
        return [join_calls([reduce_ranks([r]) for r in results if r]) for results in columns]

    def step_logs(self) -> list[Entry]:
        return sorted(self._step_logs, key=lambda entry: entry.step)

    def costs(self) -> Result:
        """How long the slowest rank has waited for data, and the most that a GPU has held."""
        waits = (max(notes.data_seconds for notes in by_rank) for by_rank in self._notes)
        peak = max((notes.peak_memory or 0 for notes in itertools.chain(*self._notes)), default=0)
        return {"data_seconds": sum(waits)} | ({"peak_memory_gb": peak / 1e9} if peak else {})

    def non_finite(self) -> str | None:
        found = [notes.non_finite for notes in itertools.chain(*self._notes) if notes.non_finite]
        return describe_non_finite(found) if found else None

    def partial_scores(self) -> list[str]:
        """The results that differ between the ranks and are no means of a meter's."""
        results, partial = self._segments[0], []
        for name in dict.fromkeys(name for result in results for name in result):
            first, *others = values = [result[name] for result in results if name in result]
            if name in (NUM_SAMPLES, BATCH_COUNT, "profile") or isinstance(first, Summary | str):
                continue
            is_missing = len(values) < len(results) and not self.has_communicated
            if is_missing or not all(same(first, other) for other in others):
                partial.append(name)
        return partial

    @property
    def num_local_batches(self) -> int:
        return sum(len(notes.batches) for notes in self._notes[0])

    @property
    def has_communicated(self) -> bool:
        return any(notes.has_communicated for notes in self._notes[0])


def join_sets(by_set: Mapping[str | None, Result]) -> Result:
    """Each named validation set's results as ``val_loss/name``. The first's are also plain."""
    named = {f"{k}/{name}": v for name, own in by_set.items() if name for k, v in own.items()}
    return next(iter(by_set.values())) | named
