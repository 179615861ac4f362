"""The interface between the trainer and its workers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from distrain.progress import Watcher

T = TypeVar("T")


@dataclass(frozen=True)
class TrialSlot:
    """The resources that Tune has reserved for the trial in whose actor a trainer is built."""

    placement_group: Any
    gpus_per_worker: float


# Passed beside the constructor and not through it, since subclasses may have their own.
trial_slot: ContextVar[TrialSlot | None] = ContextVar("trial_slot", default=None)


class Group(ABC):
    """Carries out commands, which are methods of ``Replica``, and turns failures into errors."""

    @abstractmethod
    def call_all(
        self, command: Callable[..., T], *args: Any, watcher: Watcher | None = None
    ) -> list[T]:
        """The results of every worker, in rank order."""

    @abstractmethod
    def call_leader(self, command: Callable[..., T], *args: Any) -> T:
        """The result of the worker that has come furthest. This works after a failure too."""

    @abstractmethod
    def shutdown(self, force: bool = False) -> None: ...
