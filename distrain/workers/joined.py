"""Workers that a launcher such as torchrun or Ray Train has started.

Each process runs the whole script, so each has a trainer of its own with one replica. They make
the same calls and get the same results. A process that dies is the launcher's to replace.
"""

import atexit
import contextlib
import os
import pickle
import socket
import uuid
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from distrain.errors import ArgumentError, DistrainError, RunError, WorkerError
from distrain.progress import Watcher
from distrain.replica.peers import Peers
from distrain.replica.randomness import globals_preserved
from distrain.settings import Settings
from distrain.workers.failures import Failure, Kind, blame, furthest
from distrain.workers.group import Group, Recovery, T, trial_slot
from distrain.workers.process import new_replica

_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_STRAGGLER_WAIT_S = 25.0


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


class JoinedGroup(Group):
    def __init__(self, settings: Settings) -> None:
        self._timeout = timedelta(seconds=settings.stall_timeout_s)
        num_gpus = settings.gpus_per_worker(torch.cuda.is_available())
        self._backend = settings.backend_for(num_gpus)
        if not dist.is_initialized():
            _join_launcher(self._backend, num_gpus, self._timeout)
        rank, size = dist.get_rank(), dist.get_world_size()
        self._peers = Peers(rank, size)
        self._peers.join_beside_default(self._backend, self._timeout)
        hosts, names = zip(
            *self._peers.gather((socket.gethostname(), uuid.uuid4().hex)), strict=True
        )
        self._peers.local_rank = hosts[:rank].count(hosts[rank])
        self._peers.share_a_host = len(set(hosts)) == 1
        world: Any = dist.group.WORLD
        self._store: Any = dist.PrefixStore(f"distrain/{names[0]}", world.get_group_store())
        self._num_calls = self._num_writes = self._num_failures = 0
        self._is_broken = False
        self._is_whole = True
        try:
            with globals_preserved(torch.device("cpu")):
                self._replica = new_replica(settings, num_gpus, self._peers, "launched")
        except BaseException:
            self._peers.leave()
            raise

    @property
    def num_workers(self) -> int:
        return self._peers.size

    @property
    def max_workers(self) -> int:
        return self._peers.size

    @property
    def is_leader(self) -> bool:
        return self._peers.rank == 0

    def call_all(
        self, command: Callable[..., T], *args: Any, watcher: Watcher | None = None
    ) -> list[T]:
        self.recover()
        self._replica.watcher = watcher
        name = command.__name__
        return self._together(name, lambda: self._peers.gather(command(self._replica, *args)))

    def call_leader(self, command: Callable[..., T], *args: Any) -> T:
        """Each has its own copy of the state, so one process may ask without the others."""
        with globals_preserved(self._replica.site.device):
            return command(self._replica, *args)

    def any_of(self, flag: bool) -> bool:
        self.recover()
        return any(self._together("fit", lambda: self._peers.gather(flag)))

    def read_once(self, read: Callable[[], T]) -> T:
        self.recover()
        return self._together(
            "load", lambda: self._peers.send_to_all(read() if self.is_leader else None, 0)
        )

    def write_once(self, write: Callable[[], Any]) -> None:
        """The leader waits for no one, so that it may also do this under ``if rank == 0``."""
        self._num_writes += 1
        key = f"written/{self._num_calls}/{self._num_writes}"
        if not self.is_leader:
            if (error := self._read(key, self._timeout)) is not False:
                raise error or RunError("Worker 0 has not written its file. Is it still running?")
            return
        try:
            write()
        except Exception as error:
            self._post(key, error if isinstance(error, DistrainError) else RunError(str(error)))
            raise
        self._post(key, False)

    def recover(self) -> Recovery:
        """After an exception, bring all workers to where the furthest one is."""
        if not self._is_whole:
            raise RunError("A worker has died or stalled. Start the job again to go on.")
        if self._is_broken:
            self._peers.join_beside_default(self._backend, self._timeout)
            self._is_broken = False
            self._together("recover", self._level)
        return Recovery()

    def shutdown(self, force: bool = False) -> None:
        self._replica.close()

    def _level(self) -> None:
        replica, peers = self._replica, self._peers
        standings = dict(enumerate(peers.gather(replica.standing())))
        leader, state = furthest(standings), None
        if len({standing.mark for standing in standings.values()}) > 1:
            state = peers.send_to_all(
                replica.state_view() if peers.rank == leader else None, leader
            )
        replica.reconnect(state, standings[leader].mark)

    def _together(self, name: str, act: Callable[[], Any]) -> Any:
        self._num_calls, self._num_writes = self._num_calls + 1, 0
        try:
            names = self._peers.exchange(name.encode()[:32].ljust(32))
            if len(set(names)) > 1:
                calls = ", ".join(other.decode().strip() for other in names)
                raise RunError(
                    f"By rank, the processes are at {calls}. Under a launcher every process must "
                    "make the same calls on its trainer."
                )
            with globals_preserved(self._replica.site.device):
                return act()
        except Exception as error:
            is_first = self._replica.disconnect()
            failure = Failure.from_exception(self._peers.rank, True, error, is_first)
        except BaseException:
            self._replica.disconnect()
            self._is_whole = False
            raise
        self._is_broken = True
        raise self._cause_among_all(failure)

    def _cause_among_all(self, own: Failure) -> DistrainError:
        self._num_failures += 1
        key, wait = f"failures/{self._num_failures}", timedelta(seconds=_STRAGGLER_WAIT_S)
        self._post(f"{key}/{own.rank}", replace(own, cause=None))
        failures, silent = [own], []
        for rank in set(range(self._peers.size)) - {own.rank}:
            if (failure := self._read(f"{key}/{rank}", wait)) is None:
                silent.append(rank)
                wait = timedelta(seconds=0.1)
            else:
                failures.append(failure)
        self._is_whole = not silent
        if any(failure.kind is Kind.RAISED for failure in failures):
            return blame(failures, {}, 0)
        # Not a LostWorker, which would be retried.
        rank = min(silent, default=own.rank)
        return WorkerError(f"Worker {rank} has died or stalled. {own.error}", rank)

    def _post(self, key: str, value: Any) -> None:
        with contextlib.suppress(dist.DistError):  # the store has gone with rank 0
            self._store.set(key, pickle.dumps(value))

    def _read(self, key: str, wait: timedelta) -> Any:
        try:
            self._store.wait([key], wait)
            return pickle.loads(self._store.get(key))
        except dist.DistError:
            return None


def _join_launcher(backend: str, num_gpus: float, timeout: timedelta) -> None:
    """The default group lasts as long as the process, since a second would meet stale keys."""
    if num_gpus and torch.cuda.is_available():
        index = int(int(os.environ.get("LOCAL_RANK", 0)) * num_gpus)
        torch.cuda.set_device(index % torch.cuda.device_count())
    # A restarted job finds the keys of its earlier attempts in torchrun's store.
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    attempt = dist.PrefixStore(f"attempt/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    dist.init_process_group(backend, store=attempt, rank=rank, world_size=size, timeout=timeout)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
