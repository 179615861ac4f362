"""The slots of a group, and the worker processes that fill them.

A worker is asked for in every slot, all the time, and is ready whenever the launcher has found
room for it. That makes spares, replacements and elastic growth one mechanism.
"""

import concurrent.futures
import contextlib
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future
from dataclasses import dataclass, field
from typing import Any

import psutil

from distrain.config import Config
from distrain.runtime.agent import WorkerAgent, WorkerMetadata
from distrain.runtime.failures import Failure, Kind
from distrain.runtime.launchers.base import Launcher, Request, WorkerHandle
from distrain.runtime.serialization import Packed, unpack
from distrain.settings import Settings
from distrain.worker import Worker

_MAX_FAILED_STARTS = 5


@dataclass(eq=False)
class WorkerSlot:
    index: int
    handle: WorkerHandle | None = None
    agent: WorkerAgent | None = None  # in place of a handle, for rank 0 of a Tune trial
    metadata: WorkerMetadata | None = None
    process: psutil.Process | None = None  # if it is on the driver's node
    starting: list[Future[Packed]] = field(default_factory=list)
    num_failed_starts: int = 0
    _cpu_s: float = 0.0

    @property
    def is_ready(self) -> bool:
        return self.metadata is not None and not self.starting

    def has_used_cpu(self) -> bool:
        """Whether its process is known to have run since this was last asked."""
        before = self._cpu_s
        with contextlib.suppress(psutil.Error):
            self._cpu_s = sum(self.process.cpu_times()[:2]) if self.process else before
        return self._cpu_s != before


class WorkerPool:
    """Owns the worker processes, from their start until they are gone."""

    def __init__(self, settings: Settings, launcher: Launcher, rank_0: WorkerAgent | None) -> None:
        self._launcher = launcher
        self.slots = [WorkerSlot(i) for i in range(settings.max_workers + settings.spare_workers)]
        self.slots[0].agent = rank_0
        self.config_and_seed: tuple[Config, int] | None = (
            None  # the config and seed to warm up with
        )
        # Kept, since the creators may close over a lot of data.
        self._boot = Request(
            WorkerAgent.boot, settings, launcher.gpus_per_worker, names=vars(settings)
        )
        self._exiting: list[psutil.Process] = []

    def fill(self) -> None:
        """Start a worker in each empty slot, without waiting for it."""
        for slot in self.slots:
            if slot.handle is None and slot.agent is None:
                self._boot.stored_by(self._launcher)  # if that fails, nothing has been started
                slot.handle = self._launcher.start(slot.index)
                if slot.handle is not None:
                    slot.starting.append(slot.handle.submit(self._boot))
                    self._warm_up(slot)
        if (first := self.slots[0]).agent is not None and first.metadata is None:
            self._take_answer(first, first.agent.attempt(self._boot.method, *self._boot.args))

    def keep_warm(self, config: Config, seed: int, members: Sequence[WorkerSlot]) -> None:
        """Have workers that start from now on, and the first spares, run ``data_creator``."""
        is_first, self.config_and_seed = self.config_and_seed is None, (config, seed)
        for slot in self.slots:
            if is_first and slot not in members:
                self._warm_up(slot)

    def ready(self, wait_s: float = 0.0) -> list[WorkerSlot]:
        """The slots that could take part now. Raises what a worker has raised while starting."""
        waiting = {slot.starting[0]: slot for slot in self.slots if slot.starting}
        concurrent.futures.wait(waiting, wait_s, FIRST_COMPLETED)
        for slot in waiting.values():
            while slot.starting and slot.starting[0].done():
                self._take_answer(slot, answer_of(slot.index, slot.starting.pop(0)))
        return [slot for slot in self.slots if slot.is_ready]

    def await_ready(self, num_wanted: int, wait_s: float) -> list[WorkerSlot]:
        """The ready slots, once there are enough or time is up."""
        deadline, ready = time.monotonic() + wait_s, self.ready()
        while len(ready) < num_wanted and (left_s := deadline - time.monotonic()) > 0:
            if not any(slot.starting for slot in self.slots):
                break
            ready = self.ready(left_s)
        return ready

    def dismiss(self, slot: WorkerSlot, has_failed: bool = False) -> list[psutil.Process]:
        """Returns the processes that were killed, which may take a moment to end."""
        if slot.handle is None:
            return []
        doomed = []
        if slot.process is not None:
            self._exiting = [*filter(psutil.Process.is_running, self._exiting), slot.process]
            # A loader process takes seconds to notice that it is an orphan. A healthy worker is
            # left to the launcher, since Ray would report any other end as a crash.
            with contextlib.suppress(psutil.Error):
                doomed = slot.process.children(recursive=True)
            if has_failed:
                doomed.append(slot.process)
        slot.handle.kill()
        _kill(doomed)
        slot.handle, slot.metadata, slot.process, slot.starting = None, None, None, []
        return doomed

    def dismiss_all(self, wait_s: float) -> None:
        killed = [process for slot in self.slots for process in self.dismiss(slot)]
        _kill(late := psutil.wait_procs(self._exiting, timeout=wait_s)[1])
        _await_death(killed + late, wait_s)

    def _warm_up(self, slot: WorkerSlot) -> None:
        if self.config_and_seed is not None and slot.handle is not None:
            names = {"config": self.config_and_seed[0]}
            request = Request(WorkerAgent.run, Worker.warm_up, *self.config_and_seed, names=names)
            slot.starting.append(slot.handle.submit(request))

    def _take_answer(self, slot: WorkerSlot, answer: Any) -> None:
        if isinstance(answer, Failure):
            self.dismiss(slot)
            slot.num_failed_starts += 1
            may_retry = (
                self.config_and_seed is not None and slot.num_failed_starts <= _MAX_FAILED_STARTS
            )
            if answer.kind is not Kind.DIED or not may_retry:
                raise answer.error from answer.cause
            self.fill()
        elif isinstance(answer, WorkerMetadata):
            slot.metadata = answer
            if slot.handle is not None and answer.node_id == self._launcher.node_id:
                with contextlib.suppress(psutil.Error):
                    slot.process = psutil.Process(answer.pid)
        if slot.is_ready:
            slot.num_failed_starts = 0


def answer_of(rank: int, future: Future[Packed]) -> Any:
    """The result or the ``Failure`` in a future that is done."""
    if (death := future.exception()) is not None:
        return Failure.from_death(rank, death)
    return unpack(future.result())


def _kill(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _await_death(processes: Sequence[psutil.Process], wait_s: float) -> None:
    """Unlike ``psutil.wait_procs``, this does not wait until an orphan is reaped."""
    deadline = time.monotonic() + wait_s
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)
