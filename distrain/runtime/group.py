"""The interface between the controller and its workers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from distrain.config import Config
from distrain.metrics.progress import ProgressCallback
from distrain.metrics.reduction import Result
from distrain.session.recovery import WorkerStatus
from distrain.worker import Worker

T = TypeVar("T")


@dataclass(frozen=True)
class TrialResources:
    """The resources that Tune has reserved for the trial in whose actor a trainer is built."""

    placement_group: Any
    gpus_per_worker: float


# Passed beside the constructor and not through it, since subclasses may have their own.
trial_resources: ContextVar[TrialResources | None] = ContextVar("trial_resources", default=None)


@dataclass
class RecoveryReport:
    """What the survivors knew of the call that failed."""

    statuses: list[WorkerStatus] = field(default_factory=list)
    common_result: Result = field(default_factory=dict)  # the part that is the same on all ranks
    went_back: bool = False  # to the start of the call, since the last step was half applied


class WorkerGroup(ABC):
    """Carries out commands, which are methods of ``Worker``, and turns failures into errors.

    The defaults are those of a single worker in the calling process.
    """

    may_have_rank_state = (
        False  # whether other workers' operators may have one if the leader's has none
    )

    runs_the_script = False  # whether each worker does, as under torchrun

    @property
    def num_workers(self) -> int:
        return 1

    @property
    def max_workers(self) -> int:
        return 1

    @property
    def awaits_workers(self) -> bool:
        """Whether a recovery is stuck for want of a replacement."""
        return False

    @property
    def is_lost(self) -> bool:
        """Whether a launcher's process is gone, so that the others can do nothing together."""
        return False

    @property
    def is_leader(self) -> bool:
        """Whether this process shows and writes. Under a launcher, many run the same script."""
        return True

    def any_of(self, flag: bool) -> bool:
        """Whether it holds in any process that runs the script."""
        return flag

    def read_once(self, read: Callable[[], T]) -> T:
        """What the leader reads, in every process."""
        return read()

    def write_once(self, write: Callable[[], Any]) -> None:
        """Have the leader write. The others return once it has."""
        write()

    def announce(self, error: Exception) -> None:  # noqa: B027
        """Have the other processes raise it too, rather than wait for this one."""

    def recover(self) -> RecoveryReport:
        """Make the group whole again, if a call has failed."""
        return RecoveryReport()

    def report_of_failure(self) -> RecoveryReport:
        """What the survivors know of the call that has just failed. It starts no new worker."""
        status = self.call_leader(Worker.recovery_status)
        return RecoveryReport([status], status.common_result)

    def keep_warm(self, config: Config, seed: int) -> None:  # noqa: B027
        """Tell spare workers what to prepare for."""

    def can_grow(self) -> bool:
        return False

    def grow(self) -> None:  # noqa: B027
        """Take in the workers that are ready, up to ``max_workers``."""

    @abstractmethod
    def call_all(
        self, command: Callable[..., T], *args: Any, on_progress: ProgressCallback | None = None
    ) -> list[T]:
        """The results of every worker, in rank order."""

    @abstractmethod
    def call_leader(self, command: Callable[..., T], *args: Any) -> T:
        """The result of the worker that has come furthest. This works after a failure too."""

    @abstractmethod
    def shutdown(self, force: bool = False) -> None: ...
