"""Describe what went wrong on a worker, and tell the cause from its consequences."""

import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from distrain.distributed.communicator import is_link_failure
from distrain.errors import DistrainError, OutOfMemory, RunError, WorkerError
from distrain.runtime.gpu_faults import gpu_fault
from distrain.runtime.watchdog import format_stacks


class WorkerFailure(WorkerError):
    """A worker has died or stalled. Unlike an exception in the user's code, this is retried."""


class StateLost(RunError):
    """No worker is left that holds the state, or some shard of it. The run was at ``step``."""

    def __init__(
        self, details: str = "", why: str = "All workers have died or stalled.", step: int = 0
    ) -> None:
        super().__init__(details or f"{why} The state is lost. Load a checkpoint.")
        self.why, self.step = why, step

    @classmethod
    def of_shard(cls, shard: int, step: int, has_died: bool) -> "StateLost":
        what = "has died or stalled" if has_died else "has missed an update"
        why = f"Worker {shard} {what} at step {step}, and no other has its shard of the model."
        return cls(why=why, step=step)


class RayNeeded(RunError):
    """Code on a local worker has imported Ray, so ``launcher="auto"`` starts over on Ray."""


class StaleImports(RunError):
    """Code on a local worker sets a variable or patches a function for a library, which was
    imported before the worker was forked. The group starts over with workers that import it.
    """


class Kind(IntEnum):
    """In the order in which they are blamed."""

    RAISED = 0
    DIED = 1
    LOST_CONTACT = 2


@dataclass(frozen=True)
class Failure:
    """What a worker gives in place of a result."""

    rank: int
    kind: Kind
    error: DistrainError
    cause: BaseException | None = None
    time: float = field(default_factory=time.time)
    has_lost_gpu: bool = False  # to an error after which its process can never use it again

    @property
    def is_final(self) -> bool:
        """Whether the worker must be replaced."""
        return self.kind is Kind.DIED or self.has_lost_gpu

    @classmethod
    def from_exception(cls, rank: int, cause: Exception, is_remote: bool) -> "Failure":
        """``is_remote`` says that other workers may go on, which run in other processes."""
        # The GPU is asked, since its fault may surface as an error of cuBLAS, NCCL or a rollback.
        if (fault := gpu_fault()) is not None:
            if fault.is_hardware and is_remote:
                error = WorkerFailure(f"Worker {rank} has lost its GPU. {fault.message}", rank)
                return cls(rank, Kind.DIED, error, has_lost_gpu=True)
            raised = _as_worker_error(rank, fault.message, cause, is_remote)
            return cls(rank, Kind.RAISED, raised, cause, has_lost_gpu=True)
        if is_remote and is_link_failure(cause):
            error = WorkerFailure(f"Worker {rank} cannot go on. {cause}", rank)
            return cls(rank, Kind.LOST_CONTACT, error)
        if isinstance(cause, OutOfMemory):
            return cls(rank, Kind.RAISED, cause, cause.__cause__)
        if isinstance(cause, DistrainError):
            return cls(rank, Kind.RAISED, cause)
        headline = " ".join("".join(traceback.format_exception_only(cause)).splitlines())
        return cls(rank, Kind.RAISED, _as_worker_error(rank, headline, cause, is_remote), cause)

    @classmethod
    def from_death(cls, rank: int, reason: BaseException) -> "Failure":
        if isinstance(reason, RayNeeded | StaleImports):
            return cls(rank, Kind.RAISED, reason)
        # Ray's last line says why, and then goes on about possible causes.
        line = (str(reason).strip() or repr(reason)).splitlines()[-1]
        message = f"Worker {rank} died. {line.partition(' Some common causes')[0]}"
        return cls(rank, Kind.DIED, WorkerFailure(message, rank))


def _as_worker_error(rank: int, headline: str, cause: Exception, is_remote: bool) -> WorkerError:
    details = "".join(traceback.format_exception(cause)) if is_remote else ""
    message = f"Worker {rank} raised {headline}\n\n{details}".rstrip()
    # Text that is no UTF-8, such as a file's name, would make printing the error fail.
    return WorkerError(message.encode(errors="backslashreplace").decode(), rank)


def blame(
    failures: Sequence[Failure], stalled: Mapping[int, str], timeout_s: float
) -> DistrainError:
    """The one error to raise, given who has failed, and the stacks of who has stalled."""
    worst = min(failures, key=lambda failure: (failure.kind, failure.time), default=None)
    if stalled and (worst is None or worst.kind is Kind.LOST_CONTACT):
        return WorkerFailure(
            f"Worker {' and '.join(map(str, stalled))} has stalled: the others have waited "
            f"{timeout_s:g} s for it. If it needs longer, raise timeout_s.{format_stacks(stalled)}",
            min(stalled),
        )
    assert worst is not None
    if worst.cause is not None:
        worst.error.__cause__ = worst.cause
    return worst.error
