"""The worker's end of the runtime: carry out the supervisor's requests, and answer its probes."""

import os
import threading
import uuid
from collections.abc import Callable
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

from distrain.commands import traits_of
from distrain.distributed.communicator import Communicator, Rendezvous
from distrain.errors import ArgumentError
from distrain.metrics.progress import Progress
from distrain.runtime.failures import Failure
from distrain.runtime.hardware import GLOO_INTERFACE, interface_of
from distrain.runtime.imports import imports_draw_nothing
from distrain.runtime.serialization import Packed, Serializer, unpack
from distrain.runtime.watchdog import stack_of
from distrain.runtime.worker_setup import kernels_for, new_worker
from distrain.settings import Settings
from distrain.worker import Worker


class WorkerMetadata(NamedTuple):
    node_id: str
    address: str
    pid: int
    name: str  # unique, which a pid in a container is not


class Probe(IntEnum):
    HEARTBEAT = 0
    STACK = 1
    REQUEST_STOP = 2
    ABORT_WAITS = 3


class Heartbeat(NamedTuple):
    num_batches: int  # taken by this process so far, in training and validation
    progress: Progress | None


class WorkerAgent:
    """Owns one supervised ``Worker`` and its place in the process group."""

    def __init__(self, node_id: str, address: str, slot: int) -> None:
        self._metadata = WorkerMetadata(node_id, address, os.getpid(), uuid.uuid4().hex)
        self.comm = Communicator(rank=slot)  # errors call it by its slot until it has a rank
        self._worker: Worker | None = None
        self._fatal_errors: list[Exception] = []
        self._has_own_interface = False

    @property
    def worker(self) -> Worker:
        assert self._worker is not None, "boot comes first"
        return self._worker

    def attempt(self, method: Callable[..., Any], *args: Any) -> Any:
        """The method's result, or a ``Failure`` once the other ranks have been freed."""
        try:
            return method(self, *args)
        except Exception as error:
            failure = Failure.from_exception(self.comm.rank, error, is_remote=True)
            # Leaving needs the GPU. Without one, it is the supervisor that frees the others.
            if failure.has_lost_gpu:
                # Its frames hold the batch. To free that needs the GPU too, or torch aborts.
                self._fatal_errors.append(error)
            else:
                self.leave()
            return failure

    def boot(self, settings: Settings, num_gpus: float) -> WorkerMetadata:
        self._worker = new_worker(settings, num_gpus, self.comm, "supervised")
        self._has_own_interface = GLOO_INTERFACE in os.environ
        return self._metadata

    def open_store(self, host: str) -> int:
        return self.comm.open_store(host)

    def join(self, rendezvous: Rendezvous, members: list[WorkerMetadata]) -> None:
        rank, nodes = members.index(self._metadata), [member.node_id for member in members]
        address = rendezvous.host if len(set(nodes)) == 1 else self._metadata.address
        if not self._has_own_interface and (interface := interface_of(address)):
            os.environ[GLOO_INTERFACE] = interface
        with kernels_for(self.worker.context.settings):
            self.comm.join(rendezvous, rank, nodes)

    def run(self, command: Callable[..., Any], *args: Any) -> Any:
        self.comm.set_collective_timeout(traits_of(command).has_timeout)
        with kernels_for(self.worker.context.settings), imports_draw_nothing():
            return command(self.worker, *args)

    def leave(self) -> None:
        if self._worker is None:
            self.comm.leave()
        else:
            self._worker.disconnect()

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()


class WorkerServer:
    """Puts an agent behind pickled requests. ``probe`` runs in a second thread."""

    def __init__(self, agent: WorkerAgent, serializer: Serializer) -> None:
        self._agent, self._serializer = agent, serializer
        self._progress: Progress | None = None
        self._is_stop_requested = False
        self._thread = 0

    def serve(self, request: Packed) -> Packed:
        self._thread = threading.get_ident()
        self._progress, self._is_stop_requested = None, False
        answer: Packed | Failure = self._agent.attempt(self._answer, request)
        if isinstance(answer, Failure):
            return self._serializer.dumps(replace(answer, cause=self._portable(answer.cause)))
        return answer

    def probe(self, probe: Probe) -> Any:
        match probe:
            case Probe.HEARTBEAT:
                return Heartbeat(self._agent.comm.num_batches, self._progress)
            case Probe.STACK:
                return stack_of(self._thread)
            case Probe.REQUEST_STOP:
                self._is_stop_requested = True
            case Probe.ABORT_WAITS:
                self._agent.comm.abort_waits()
        return None

    def _answer(self, agent: WorkerAgent, request: Packed) -> Packed:
        """Pickling is part of the attempt, so that its errors are failures like any other."""
        method, args, carries_state, reports_progress = unpack(request)
        if method is WorkerAgent.run:
            is_reporting = reports_progress and agent.comm.rank == 0
            agent.worker.on_progress = self._note if is_reporting else None
        result = method(agent, *args)
        try:
            return self._serializer.dumps(result, carries_state)
        except Exception as error:
            raise ArgumentError(f"A worker's result cannot be pickled: {error}") from error

    def _note(self, progress: Progress) -> bool:
        self._progress = progress
        return self._is_stop_requested

    def _portable(self, error: BaseException | None) -> BaseException | None:
        """Many exceptions can be pickled but not unpickled, because of their arguments."""
        try:
            unpack(self._serializer.dumps(error))
        except Exception:
            return None
        return error
