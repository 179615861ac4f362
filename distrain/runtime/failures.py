"""Describe what went wrong on a worker, and tell the cause from its consequences."""

import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from distrain.distributed.communicator import is_link_failure
from distrain.engine.recovery_state import WorkerStatus
from distrain.errors import DistrainError, RunError, WorkerError


class WorkerFailure(WorkerError):
    """A worker has died or stalled. Unlike an exception in the user's code, this is retried."""


class StateLost(RunError):
    def __init__(self, details: str = "") -> None:
        super().__init__(
            details
            or "All workers have died or stalled, and their state is lost. Load a checkpoint."
        )


class Kind(IntEnum):
    """In the order in which they are blamed."""

    RAISED = 0
    DIED = 1
    LOST_CONTACT = 2


@dataclass(frozen=True)
class Failure:
    rank: int
    kind: Kind
    is_first: bool
    error: DistrainError
    cause: BaseException | None = None

    @classmethod
    def from_exception(
        cls, rank: int, is_remote: bool, cause: Exception, is_first: bool
    ) -> "Failure":
        if is_remote and is_link_failure(cause):
            error: WorkerError = WorkerFailure(f"Worker {rank} cannot go on. {cause}", rank)
            return cls(rank, Kind.LOST_CONTACT, is_first, error)
        if isinstance(cause, DistrainError):
            return cls(rank, Kind.RAISED, is_first, cause)
        headline = " ".join("".join(traceback.format_exception_only(cause)).splitlines())
        details = "".join(traceback.format_exception(cause)) if is_remote else ""
        error = WorkerError(f"Worker {rank} raised {headline}\n\n{details}".rstrip(), rank)
        return cls(rank, Kind.RAISED, is_first, error, cause)

    @classmethod
    def from_death(cls, rank: int, reason: str) -> "Failure":
        # Ray's last line says why, and then goes on about possible causes.
        reason = reason.strip().splitlines()[-1].partition(" Some common causes")[0]
        return cls(rank, Kind.DIED, False, WorkerFailure(f"Worker {rank} died. {reason}", rank))


def furthest(standings: Mapping[int, WorkerStatus]) -> int:
    """The survivor that leads."""
    if not standings:
        raise StateLost()
    return max(standings, key=lambda rank: (standings[rank].mark, -rank))


def blame(
    failures: Sequence[Failure], silent: Mapping[int, str], timeout_s: float
) -> DistrainError:
    """The one error to raise, given who has failed, and the stacks of who has not answered."""
    worst = min(failures, key=lambda f: (f.kind, not f.is_first, f.rank), default=None)
    if silent and (worst is None or worst.kind is Kind.LOST_CONTACT):
        names = " and ".join(map(str, silent))
        stacks = "".join(
            f"\nWorker {rank} is at:\n{stack}" for rank, stack in silent.items() if stack
        )
        return WorkerFailure(
            f"Worker {names} has stalled: the others have waited {timeout_s:g} s for it. "
            f"If it needs longer, raise timeout_s.{stacks}",
            min(silent),
        )
    assert worst is not None
    if worst.cause is not None:
        worst.error.__cause__ = worst.cause
    return worst.error
