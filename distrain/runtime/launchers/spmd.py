"""Workers that a launcher such as torchrun or Ray Train has started.

Each process runs the whole script, so each has a trainer of its own with one replica. They make
the same calls and get the same results. A process that dies is the launcher's to replace.
"""

import atexit
import contextlib
import os
import pickle
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from distrain.distributed.communicator import Communicator, PeerError
from distrain.distributed.rng import globals_preserved
from distrain.errors import ArgumentError, DistrainError, ResourceError, RunError, WorkerError
from distrain.metrics.progress import ProgressCallback
from distrain.operator import TrainingOperator
from distrain.runtime.failures import Failure, Kind, blame, furthest
from distrain.runtime.group import Recovery, T, WorkerGroup, trial_slot
from distrain.runtime.process import new_worker
from distrain.settings import Settings

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_STRAGGLER_WAIT_S = 25.0
_POLL_S, _WATCH_INTERVAL_S = 0.005, 1.0


def launched_size() -> int | None:
    """How many processes a launcher has started, if this is one of several."""
    if trial_slot.get() is not None or not all(name in os.environ for name in _VARIABLES):
        return None
    size = int(os.environ["WORLD_SIZE"])
    return size if size > 1 else None


def as_launched(settings: Settings) -> Settings:
    """The launcher decides how many workers there are, unless the script has asked otherwise."""
    size = launched_size()
    if size is None:
        return settings
    if settings.max_workers == 1:
        return replace(settings, num_workers=size)
    if not settings.min_workers <= size <= settings.max_workers:
        raise ArgumentError(
            f"The launcher has started {size} processes, but num_workers is "
            f"{settings.num_workers}. Make them agree, or leave num_workers out."
        )
    return settings


class SpmdGroup(WorkerGroup):
    def __init__(self, settings: Settings) -> None:
        self._timeout = timedelta(seconds=settings.stall_timeout_s)
        num_gpus = settings.gpus_per_worker(torch.cuda.is_available())
        self._backend = settings.backend_for(num_gpus)
        if num_gpus and torch.cuda.is_available():
            _choose_gpu(num_gpus)
        if not dist.is_initialized():
            _join_launcher(self._backend, self._timeout)
        rank, size = dist.get_rank(), dist.get_world_size()
        self._comm = Communicator(rank, size)
        self._comm.join_beside_default(self._backend, self._timeout)
        hosts, names = zip(
            *self._comm.gather((socket.gethostname(), uuid.uuid4().hex)), strict=True
        )
        self._comm.local_rank = hosts[:rank].count(hosts[rank])
        self._comm.share_a_host = len(set(hosts)) == 1
        world: Any = dist.group.WORLD
        self._store: Any = dist.PrefixStore(f"distrain/{names[0]}", world.get_group_store())
        operator_cls: Any = settings.training_operator_cls or TrainingOperator
        self.may_hide_state = operator_cls.state_dict is not TrainingOperator.state_dict
        self._num_calls = self._num_writes = self._generation = 0
        self._is_broken = self._is_lost = False
        self._watch = _Watch(self._store, self._failure_keys(), self._comm)
        try:
            with globals_preserved(torch.device("cpu")):
                self._worker = new_worker(settings, num_gpus, self._comm, "launched")
        except BaseException:
            self._watch.stop()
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
        return self._together(name, lambda: self._comm.gather(command(self._worker, *args)))

    def call_leader(self, command: Callable[..., T], *args: Any) -> T:
        """Each has its own copy of the state, so one process may ask without the others."""
        with globals_preserved(self._worker.context.device):
            return command(self._worker, *args)

    def any_of(self, flag: bool) -> bool:
        self.recover()
        return any(self._together("fit", lambda: self._comm.gather(flag)))

    def read_once(self, read: Callable[[], T]) -> T:
        self.recover()
        return self._together(
            "load", lambda: self._comm.send_to_all(read() if self.is_leader else None, 0)
        )

    def write_once(self, write: Callable[[], Any]) -> None:
        """The leader waits for no one, so that it may also do this under ``if rank == 0``."""
        self._num_writes += 1  # and not the path, which may differ by rank
        key = f"written/{self._generation}/{self._num_calls}/{self._num_writes}"
        if self.is_leader:
            try:
                write()
            except Exception as error:
                self._post(key, error if isinstance(error, DistrainError) else RunError(str(error)))
                raise
            self._post(key, None)
            return
        failure_keys = [] if self._is_broken else self._failure_keys()
        for answer in self._answers([key, *failure_keys], self._timeout.total_seconds()):
            if isinstance(answer, Failure):
                raise self._fail(PeerError("Another worker has failed."))
            if answer is None:
                return
            raise answer
        raise RunError("Worker 0 has not written its file. Is it still running?")

    def announce(self, error: Exception) -> None:
        if not self._is_broken:
            self._fail(error)

    def recover(self) -> Recovery:
        """After an exception, bring all workers to where the furthest one is."""
        if self._is_broken and not self._is_lost:
            try:
                self._store.wait(self._failure_keys(), self._timeout)
            except dist.DistError:
                self._is_lost = True
        if self._is_lost:
            raise RunError("A worker has died or stalled. Start the job again to go on.")
        if self._is_broken:
            self._generation, self._num_calls, self._is_broken = self._generation + 1, 0, False
            self._comm.join_beside_default(self._backend, self._timeout)
            self._watch = _Watch(self._store, self._failure_keys(), self._comm)
            self._together("recover", self._level)
        return Recovery()

    def shutdown(self, force: bool = False) -> None:
        self._watch.stop()
        self._worker.close()

    def _level(self) -> None:
        worker, comm = self._worker, self._comm
        standings = dict(enumerate(comm.gather(worker.recovery_status())))
        leader, state = furthest(standings), None
        if len({recovery_status.mark for recovery_status in standings.values()}) > 1:
            state = comm.send_to_all(worker.state_view() if comm.rank == leader else None, leader)
        worker.reconnect(state, standings[leader].mark)

    def _together(self, name: str, act: Callable[[], Any]) -> Any:
        self._num_calls, self._num_writes = self._num_calls + 1, 0
        try:
            names = self._comm.exchange(name.encode()[:32].ljust(32))
            if len(set(names)) > 1:
                calls = ", ".join(other.decode().strip() for other in names)
                raise RunError(
                    f"By rank, the processes are at {calls}. Under a launcher every process must "
                    "make the same calls on its trainer."
                )
            with globals_preserved(self._worker.context.device):
                return act()
        except Exception as error:
            blamed = self._fail(error)
        except BaseException:
            self._watch.stop()
            self._worker.disconnect()
            self._is_broken = self._is_lost = True
            raise
        raise blamed

    def _fail(self, error: Exception) -> DistrainError:
        """Free the others and tell them why. Returns the error to raise."""
        self._watch.stop()
        self._is_broken, keys = True, self._failure_keys()
        own = Failure.from_exception(self._comm.rank, True, error, is_first=True)
        self._post(keys[own.rank], replace(own, cause=None))
        self._worker.disconnect()
        if own.kind is Kind.RAISED:
            return blame([own], {}, 0)
        silent = set(range(self._comm.size))
        for failure in self._answers(keys, _STRAGGLER_WAIT_S):
            if failure.kind is Kind.RAISED:
                return blame([failure], {}, 0)
            silent.discard(failure.rank)
        # Not a LostWorker, which would be retried.
        self._is_lost, rank = bool(silent), min(silent, default=own.rank)
        return WorkerError(f"Worker {rank} has died or stalled. {own.error}", rank)

    def _failure_keys(self) -> list[str]:
        return [f"failures/{self._generation}/{rank}" for rank in range(self._comm.size)]

    def _post(self, key: str, value: Any) -> None:
        with contextlib.suppress(dist.DistError):  # the store has gone with rank 0
            self._store.set(key, pickle.dumps(value))

    def _answers(self, keys: list[str], wait_s: float) -> Iterator[Any]:
        """The values of these keys as they are posted, until time is up."""
        deadline = time.monotonic() + wait_s
        with contextlib.suppress(dist.DistError):
            while keys and time.monotonic() < deadline:
                posted = [key for key in keys if self._store.check([key])]
                yield from (pickle.loads(self._store.get(key)) for key in posted)
                keys = [key for key in keys if key not in posted]
                time.sleep(_POLL_S)


class _Watch:
    """Ends this worker's call when another has failed. NCCL and validation would not notice."""

    def __init__(self, store: Any, failure_keys: list[str], comm: Communicator) -> None:
        self._is_stopped = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(store, failure_keys, comm), daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._is_stopped.set()
        if threading.current_thread() is not self._thread:  # a finalizer runs in any thread
            self._thread.join()

    def _run(self, store: Any, failure_keys: list[str], comm: Communicator) -> None:
        with contextlib.suppress(dist.DistError):
            while not self._is_stopped.wait(_WATCH_INTERVAL_S):
                if any(store.check([key]) for key in failure_keys):
                    comm.abort_waits()
                    return


def _choose_gpu(num_gpus: float) -> None:
    """Unless the script or Ray Train has chosen one."""
    is_torchrun, num_visible = "TORCHELASTIC_RUN_ID" in os.environ, torch.cuda.device_count()
    if torch.cuda.current_device() or (dist.is_initialized() and not is_torchrun):
        return
    num_local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if is_torchrun and num_local * num_gpus > num_visible:
        raise ResourceError(
            f"torchrun has started {num_local} processes with {num_gpus:g} GPU each, but this host "
            f"has {num_visible}. Start fewer, or pass a fraction as num_gpus_per_worker."
        )
    torch.cuda.set_device(int(int(os.environ.get("LOCAL_RANK", 0)) * num_gpus) % num_visible)


def _join_launcher(backend: str, timeout: timedelta) -> None:
    """The default group lasts as long as the process, since a second would meet stale keys."""
    # A restarted job finds the keys of its earlier attempts in torchrun's store.
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    attempt = dist.PrefixStore(f"attempt/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    dist.init_process_group(backend, store=attempt, rank=rank, world_size=size, timeout=timeout)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
