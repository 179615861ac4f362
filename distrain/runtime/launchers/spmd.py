"""Workers that a launcher such as torchrun, srun or Ray Train has started.

Each process runs the whole script, so each has a trainer of its own with one worker. They make
the same calls and get the same results. A process that dies is the launcher's to replace.
"""

import atexit
import contextlib
import itertools
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from distrain.distributed.communicator import Communicator, PeerError
from distrain.distributed.mailbox import Mailbox
from distrain.distributed.rng import globals_preserved
from distrain.errors import DistrainError, RunError, WorkerError
from distrain.metrics.progress import ProgressCallback
from distrain.operator import TrainingOperator
from distrain.runtime.failures import Failure, Kind, blame
from distrain.runtime.group import RecoveryReport, T, WorkerGroup
from distrain.runtime.hardware import set_up_rank
from distrain.runtime.imports import imports_draw_nothing
from distrain.runtime.launchers.job import Job
from distrain.runtime.recovery import Action, plan_recovery, shard_holders
from distrain.runtime.waits import Waits
from distrain.runtime.watchdog import reporting_stalls, watching
from distrain.runtime.worker_setup import kernels_for, new_worker
from distrain.settings import Settings
from distrain.worker import Worker

_trainer_numbers = itertools.count()  # the same on all ranks, which run the same script


class SpmdGroup(WorkerGroup):
    """Owns this process's worker. Failures reach the other ranks through the launcher's store."""

    runs_the_script = True

    def __init__(self, settings: Settings, job: Job) -> None:
        self._settings, self.waits = settings, Waits()
        self._timeout = timedelta(seconds=settings.stall_timeout_s)
        num_gpus = settings.gpus_per_worker(torch.cuda.is_available())
        self._backend = settings.backend_for(num_gpus)
        with kernels_for(settings):
            _join_launcher(job, self._backend, self._timeout, num_gpus)
        self._comm = Communicator()
        self._join()
        world: Any = dist.group.WORLD
        name = self._comm.broadcast_object(uuid.uuid4().hex, 0)
        self._mailbox = Mailbox(dist.PrefixStore(f"distrain/{name}", world.get_group_store()))
        operator_cls: Any = settings.training_operator_cls or TrainingOperator
        self.may_have_rank_state = operator_cls.state_dict is not TrainingOperator.state_dict
        self._num_calls = self._num_writes = self._generation = 0
        self._is_broken = self._is_lost = False
        try:
            with globals_preserved(torch.device("cpu")):
                self._worker: Worker = new_worker(settings, num_gpus, self._comm, "launched")
        except BaseException:
            self._comm.leave()
            raise

    @property
    def num_workers(self) -> int:
        return self._comm.size

    @property
    def max_workers(self) -> int:
        return self._comm.size

    @property
    def is_leader(self) -> bool:
        return self._comm.rank == 0

    def call_all(
        self, command: Callable[..., T], *args: Any, on_progress: ProgressCallback | None = None
    ) -> list[T]:
        self.recover()
        self._worker.on_progress = on_progress
        name = command.__name__
        return self._together(
            name, lambda: self._comm.all_gather_object(command(self._worker, *args))
        )

    def call_leader(self, command: Callable[..., T], *args: Any) -> T:
        """Each rank knows all that such a command asks for, so one may ask without the others."""
        with self._as_worker():
            return command(self._worker, *args)

    def any_of(self, flag: bool) -> bool:
        self.recover()
        return any(self._together("fit", lambda: self._comm.all_gather_object(flag)))

    def read_once(self, read: Callable[[], T]) -> T:
        self.recover()
        return self._together(
            "load", lambda: self._comm.broadcast_object(read() if self.is_leader else None, 0)
        )

    def write_once(self, write: Callable[[], Any]) -> None:
        """The leader waits for no one, so that it may also do this under ``if rank == 0``."""
        self._num_writes += 1  # and not the path, which may differ by rank
        key = f"written/{self._generation}/{self._num_calls}/{self._num_writes}"
        timeout_s = self._timeout.total_seconds()
        if self.is_leader:
            try:
                with watching(lambda: self._mailbox.beat(key), min(1, timeout_s / 4)):
                    write()
            except Exception as error:
                own = error if isinstance(error, DistrainError) else RunError(str(error))
                self._mailbox.post(key, own)
                raise
            self._mailbox.post(key, None)
            return
        failure_keys = [] if self._is_broken else self._failure_keys()
        for answer in self._mailbox.receive([key, *failure_keys], timeout_s, heartbeat=key):
            if isinstance(answer, Failure):
                raise self._fail(PeerError("Another worker has failed."))
            if answer is None:
                return
            raise answer
        raise RunError("Worker 0 has not written its file. Is it still running?")

    def announce(self, error: Exception) -> None:
        if not self._is_broken:
            self._fail(error)

    def recover(self) -> RecoveryReport:
        """After an exception, bring all ranks to where the furthest one is."""
        if self._is_broken and not self._is_lost:
            failures = self._mailbox.receive(self._failure_keys(), self._timeout.total_seconds())
            self._is_lost = sum(not failure.is_final for failure in failures) < self._comm.size
        if self._is_lost:
            raise RunError("A worker has died or stalled. Start the job again to go on.")
        if self._is_broken:
            self._generation, self._num_calls, self._is_broken = self._generation + 1, 0, False
            self._join()
            report: RecoveryReport = self._together("recover", self._catch_up)
            return report
        return RecoveryReport()

    def report_of_failure(self) -> RecoveryReport:
        with contextlib.suppress(RunError):
            if (report := self.recover()).statuses:
                return report
        return super().report_of_failure()

    @property
    def is_lost(self) -> bool:
        return self._is_lost

    def shutdown(self, force: bool = False) -> None:
        self._worker.close()

    @contextlib.contextmanager
    def _as_worker(self) -> Iterator[None]:
        device = self._worker.context.device
        with globals_preserved(device), kernels_for(self._settings), imports_draw_nothing():
            yield

    def _join(self) -> None:
        with kernels_for(self._settings):
            self._comm.join_beside_default(self._backend, self._timeout, self._settings.num_shards)

    def _catch_up(self) -> RecoveryReport:
        worker, comm, state = self._worker, self._comm, None
        statuses = dict(enumerate(comm.all_gather_object(worker.recovery_status())))
        action, source = plan_recovery(statuses, comm.size)
        report = RecoveryReport(list(statuses.values()), statuses[source].common_result)
        if action is Action.LOAD_CHECKPOINT:
            self._is_lost = True
            raise RunError(
                "A worker has missed an update, and no other has its shards or its optimizer's "
                "state. Start the job again to go on."
            )
        if action is Action.REPLACE:  # of shards alone, since no process is ever replaced
            own = worker.recovery_state() if comm.rank == source else None
            worker.resume(comm.broadcast_object(own, source), shard_holders(statuses, source))
            return report
        if action is Action.CATCH_UP:
            state = comm.broadcast_object(
                worker.state_view() if comm.rank == source else None, source
            )
        worker.reconnect(state, statuses[source].progress)
        return report

    def _together(self, name: str, act: Callable[[], Any]) -> Any:
        self._num_calls, self._num_writes = self._num_calls + 1, 0
        comm, timeout_s = self._comm, self._timeout.total_seconds()
        try:
            with reporting_stalls(comm, timeout_s, self._abort_if_one_has_failed):
                names = comm.all_gather_bytes(name.encode()[:32].ljust(32))
                if len(set(names)) > 1:
                    calls = ", ".join(other.decode().strip() for other in names)
                    raise RunError(
                        f"By rank, the processes are at {calls}. Under a launcher every process "
                        "must make the same calls on its trainer."
                    )
                with self._as_worker():
                    return act()
        except Exception as error:
            blamed = self._fail(error)
        except BaseException:
            self._worker.disconnect()
            self._is_broken = self._is_lost = True
            raise
        raise blamed

    def _abort_if_one_has_failed(self) -> None:
        """NCCL and validation would not notice."""
        if self._mailbox.has(f"any failure/{self._generation}"):
            self._comm.abort_waits()

    def _fail(self, error: Exception) -> DistrainError:
        """Free the other ranks and tell them why. Returns the error to raise."""
        self._is_broken, keys = True, self._failure_keys()
        own = Failure.from_exception(self._comm.rank, error, is_remote=True)
        self._mailbox.post(keys[own.rank], replace(own, cause=None))
        self._mailbox.post(f"any failure/{self._generation}", None)
        if not own.has_lost_gpu:  # leaving would need it, and the others watch the store
            self._worker.disconnect()
        if own.kind is not Kind.LOST_CONTACT:
            return _final_error(own)
        silent = set(range(self._comm.size)) - {own.rank}
        wait_s = min(self.waits.straggler_s, self._timeout.total_seconds() / 2)
        for failure in self._mailbox.receive(keys, wait_s):
            if failure.kind is not Kind.LOST_CONTACT:
                return _final_error(failure)
            silent.discard(failure.rank)
        # Not a WorkerFailure, which would be retried.
        self._is_lost, rank = bool(silent), min(silent, default=own.rank)
        return WorkerError(f"Worker {rank} has died or stalled. {own.error}", rank)

    def _failure_keys(self) -> list[str]:
        return [f"failures/{self._generation}/{rank}" for rank in range(self._comm.size)]


def _final_error(failure: Failure) -> DistrainError:
    """Not a WorkerFailure, which would be retried."""
    error = blame([failure], {}, 0)
    return error if failure.kind is Kind.RAISED else WorkerError(str(error), failure.rank)


def _join_launcher(job: Job, backend: str, timeout: timedelta, num_gpus: float) -> None:
    """Join the default group, unless the script has. It then lasts as long as the process."""
    prefix = f"distrain/ranks/{next(_trainer_numbers)}"
    if dist.is_initialized():
        world: Any = dist.group.WORLD
        views = dist.PrefixStore(prefix, world.get_group_store())
        set_up_rank(views, job.host, dist.get_rank(), dist.get_world_size(), num_gpus)
        return
    store = job.connect(timeout)
    set_up_rank(dist.PrefixStore(prefix, store), job.host, job.rank, job.size, num_gpus)
    dist.init_process_group(
        backend, store=store, rank=job.rank, world_size=job.size, timeout=timeout
    )
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
