"""Describe what went wrong on a worker, and tell the cause from its consequences."""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from distrain.errors import DistrainError, WorkerError
from distrain.replica.peers import is_link_failure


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
    def from_exception(cls, rank: int, size: int, cause: Exception, is_first: bool) -> "Failure":
        if size > 1 and is_link_failure(cause):
            error = WorkerError(f"Worker {rank} cannot go on. {cause}", rank)
            return cls(rank, Kind.LOST_CONTACT, is_first, error)
        if isinstance(cause, DistrainError):
            return cls(rank, Kind.RAISED, is_first, cause)
        headline = " ".join("".join(traceback.format_exception_only(cause)).splitlines())
        details = "".join(traceback.format_exception(cause)) if size > 1 else ""
        error = WorkerError(f"Worker {rank} raised {headline}\n\n{details}".rstrip(), rank)
        return cls(rank, Kind.RAISED, is_first, error, cause)

    @classmethod
    def from_death(cls, rank: int, reason: str) -> "Failure":
        return cls(rank, Kind.DIED, False, WorkerError(f"Worker {rank} died. {reason}", rank))


def blame(failures: Sequence[Failure], silent: Sequence[int], timeout_s: float) -> DistrainError:
    """The one error to raise, given who has failed and who has not answered."""
    worst = min(failures, key=lambda f: (f.kind, not f.is_first, f.rank), default=None)
    if silent and (worst is None or worst.kind is Kind.LOST_CONTACT):
        names = " and ".join(map(str, silent))
        return WorkerError(
            f"Worker {names} has stalled: the others have waited {timeout_s:g} s for it. "
            "If it needs longer, raise timeout_s.",
            silent[0],
        )
    assert worst is not None
    if worst.cause is not None:
        worst.error.__cause__ = worst.cause
    return worst.error
