"""One worker, in the calling process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from distrain.commands import traits_of
from distrain.distributed.communicator import Communicator
from distrain.distributed.rng import globals_preserved
from distrain.errors import DistrainError
from distrain.metrics.progress import ProgressCallback
from distrain.runtime.failures import Failure
from distrain.runtime.group import T, TrialResources, WorkerGroup
from distrain.runtime.imports import imports_draw_nothing
from distrain.runtime.watchdog import reporting_stalls
from distrain.runtime.worker_setup import kernels_for, new_worker
from distrain.settings import Settings
from distrain.worker import Worker


class InProcessGroup(WorkerGroup):
    def __init__(self, settings: Settings, trial: TrialResources | None) -> None:
        has_gpus = torch.cuda.is_available()
        gpus = trial.gpus_per_worker if trial else settings.gpus_per_worker(has_gpus)
        self._comm, self._timeout_s = Communicator(), settings.stall_timeout_s
        with _as_worker(torch.device("cpu")):
            self._worker: Worker | None = new_worker(
                settings, gpus, self._comm, "supervised" if trial else "caller"
            )

    def call_all(
        self, command: Callable[..., T], *args: Any, on_progress: ProgressCallback | None = None
    ) -> list[T]:
        assert self._worker is not None
        self._worker.on_progress = on_progress
        may_hang = traits_of(command).is_collective
        reporting = reporting_stalls(self._comm, self._timeout_s) if may_hang else nullcontext()
        context = self._worker.context
        with (
            reporting,
            _as_worker(context.device),
            kernels_for(context.settings),
            imports_draw_nothing(),
        ):
            return [command(self._worker, *args)]

    def call_leader(self, command: Callable[..., T], *args: Any) -> T:
        return self.call_all(command, *args)[0]

    def shutdown(self, force: bool = False) -> None:
        if self._worker is not None:
            self._worker.close()
        self._worker = None


@contextmanager
def _as_worker(device: torch.device) -> Iterator[None]:
    """Leave the caller's random state alone, and raise what a worker in another process would."""
    try:
        with globals_preserved(device):
            yield
    except DistrainError:
        raise
    except Exception as error:
        raise Failure.from_exception(0, error, is_remote=False).error from error
