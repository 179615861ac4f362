"""What a worker tells the driver about a call beside its metrics, and what follows from that."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from distrain.constants import BATCH_COUNT
from distrain.metrics.log_buffer import Entry
from distrain.metrics.meters import Series, Summary
from distrain.metrics.reduction import Result

NOTES = "*notes"  # their key in a rank's result, until the controller takes them out


class NonFinite(NamedTuple):
    step: int
    is_gradient: bool  # so a loss comes first, since it is the cause of its step's gradients
    rank: int


@dataclass(frozen=True)
class Notes:
    steps: range = range(0)  # the values of global_step before each of the call's batches
    entries: list[Entry] = field(default_factory=list)  # every `log_every` steps
    non_finite: NonFinite | None = None  # the first
    cut: frozenset[str] = frozenset()  # results of which only the last batch's rows are left


def step_logs(results: Sequence[Result], notes: Notes, log_every: int) -> list[Entry]:
    """One rank's entries, with each logged step's metrics over all ranks."""
    steps = notes.steps
    entries = [entry for entry in notes.entries if entry.step - 1 in steps]
    if any(result[BATCH_COUNT] != len(steps) for result in results):
        return entries  # the operator's meters count something other than steps
    for name in dict.fromkeys(name for result in results for name in result):
        found = (result.get(name) for result in results)
        parts = [
            value.series for value in found if isinstance(value, Summary) and not value.is_last
        ]
        for batch, value in Series.by_batch(parts).items() if parts else ():
            if (step := steps.start + batch) % log_every == 0:
                entries.append(Entry(f"step/{name}", step, value))
    return entries


def describe_non_finite(found: Iterable[NonFinite]) -> str:
    first = min(found := list(found))
    if first.is_gradient:
        return f"In step {first.step} the gradients on worker {first.rank} are not finite."
    ranks = sorted({each.rank for each in found if each[:2] == first[:2]})
    workers = f"worker{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
    return f"In step {first.step} the loss on {workers} is not finite."
