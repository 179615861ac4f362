"""One worker, in the calling process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from distrain.errors import DistrainError
from distrain.progress import Watcher
from distrain.replica.peers import Peers
from distrain.replica.randomness import globals_preserved
from distrain.replica.replica import Replica
from distrain.settings import Settings
from distrain.workers.failures import Failure
from distrain.workers.group import Group, T, TrialSlot
from distrain.workers.process import new_replica


class LocalGroup(Group):
    def __init__(self, settings: Settings, slot: TrialSlot | None) -> None:
        gpus = slot.gpus_per_worker if slot else settings.gpus_per_worker(torch.cuda.is_available())
        with _as_worker(torch.device("cpu")):
            self._replica: Replica | None = new_replica(
                settings, gpus, Peers(), "actor" if slot else "caller"
            )

    def call_all(
        self, command: Callable[..., T], *args: Any, watcher: Watcher | None = None
    ) -> list[T]:
        assert self._replica is not None
        self._replica.watcher = watcher
        with _as_worker(self._replica.site.device):
            return [command(self._replica, *args)]

    def call_leader(self, command: Callable[..., T], *args: Any) -> T:
        return self.call_all(command, *args)[0]

    def shutdown(self, force: bool = False) -> None:
        if self._replica is not None:
            self._replica.close()
        self._replica = None


@contextmanager
def _as_worker(device: torch.device) -> Iterator[None]:
    """Leave the caller's random state alone, and raise what a worker in an actor would."""
    try:
        with globals_preserved(device):
            yield
    except DistrainError:
        raise
    except Exception as error:
        raise Failure.from_exception(0, False, error, is_first=True).error from error
