"""What a worker tells the driver about a call beside its metrics, and what follows from that."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from distrain.constants import BATCH_COUNT
from distrain.metrics.log_buffer import Entry
from distrain.metrics.meters import Series, Summary
from distrain.metrics.reduction import Result
from distrain.metrics.tokens import TOKENS_PER_SAMPLE

NOTES = "*notes"  # their key in a rank's result, until the controller takes them out


class NonFinite(NamedTuple):
    step: int
    is_gradient: bool  # so a loss comes first, since it is the cause of its step's gradients
    rank: int


@dataclass(frozen=True)
class Notes:
    batches: range = range(0)  # the values of global_batch before each of the call's batches
    logged: Mapping[int, range] = field(default_factory=dict)  # the same, for each logged step
    entries: list[Entry] = field(default_factory=list)  # every `log_every` steps
    non_finite: NonFinite | None = None  # the first
    skipped: frozenset[int] = frozenset()  # the batches of the steps that on_nan has left out
    has_communicated: bool = False  # whether a validation has run collectives
    data_seconds: float = 0.0  # for which it has waited for batches
    peak_memory: int | None = None  # in bytes on its GPU, since the process began


def step_logs(results: Sequence[Result], notes: Notes) -> list[Entry]:
    """One rank's entries, with each logged step's metrics over all its batches and all ranks."""
    first = notes.batches.start
    logged = {
        step: range(batches.start - first + 1, batches.stop - first + 1)
        for step, batches in notes.logged.items()
        if batches.start in notes.batches
    }
    entries = [entry for entry in notes.entries if entry.step in logged]
    if any(result[BATCH_COUNT] != len(notes.batches) for result in results):
        return entries  # the operator's meters count something other than batches
    for name in dict.fromkeys(name for result in results for name in result):
        found = (result.get(name) for result in results)
        parts = [
            value.series for value in found if isinstance(value, Summary) and not value.is_last
        ]
        if not parts:
            continue
        if name == TOKENS_PER_SAMPLE:
            entries += _tokens_per_second(parts, logged, entries)
        else:
            values = Series.by_step(parts, logged)
            entries += [Entry(f"step/{name}", step, value) for step, value in values.items()]
    return entries


def _tokens_per_second(
    parts: Sequence[Series], logged: Mapping[int, range], entries: Sequence[Entry]
) -> list[Entry]:
    """Over all steps since the logged one before, as the samples' speed is."""
    starts = [1, *(batches.stop for batches in logged.values())]
    spans = {
        step: range(start, logged[step].stop) for step, start in zip(logged, starts, strict=False)
    }
    lengths = Series.by_step(parts, spans)
    return [
        Entry("step/tokens_per_second", step, speed * lengths[step])
        for name, step, speed in entries
        if name == "step/samples_per_second" and step in lengths
    ]


def leave_out_skipped(results: Sequence[Result], notes: Sequence[Notes]) -> None:
    """Take the batches of skipped steps out of the ranks' means."""
    batches, skipped = notes[0].batches, {batch for own in notes for batch in own.skipped}
    if skipped and all(result[BATCH_COUNT] == len(batches) for result in results):
        for value in (value for result in results for value in result.values()):
            if isinstance(value, Summary) and not value.is_last:
                value.series.leave_out([batch - batches.start + 1 for batch in skipped])


def describe_non_finite(found: Iterable[NonFinite]) -> str:
    first = min(found := list(found))
    if first.is_gradient:
        return f"In step {first.step} the gradients on worker {first.rank} are not finite."
    ranks = sorted({each.rank for each in found if each[:2] == first[:2]})
    workers = f"worker{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
    return f"In step {first.step} the loss on {workers} is not finite."
