"""One worker of several: the object that lives in an actor, or in a Tune trial's own process."""

import os
import sys
import threading
import traceback
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import psutil
import ray

from distrain.config import Config
from distrain.distributed.communicator import Communicator, Rendezvous
from distrain.engine.worker import Worker
from distrain.errors import ArgumentError
from distrain.metrics.progress import Progress
from distrain.runtime.environment import DriverEnvironment
from distrain.runtime.failures import Failure
from distrain.runtime.process import new_worker
from distrain.runtime.serialization import Packed, can_pack, dumps, unpack
from distrain.settings import Settings

_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


class WorkerMetadata(NamedTuple):
    node_id: str
    address: str
    pid: int
    name: str  # unique, which a pid in a container is not


class WorkerAgent:
    """Its methods take and return plain objects. ``Actor`` adds the pickling."""

    def __init__(self) -> None:
        self._comm = Communicator()
        self._place: WorkerMetadata | None = None
        self._worker: Worker | None = None

    def attempt(self, method: Callable[..., Any], *args: Any) -> Any:
        """The method's result, or a ``Failure`` once the others have been freed."""
        try:
            return method(self, *args)
        except Exception as error:
            return Failure.from_exception(self._comm.rank, True, error, self.leave())

    @property
    def worker(self) -> Worker:
        assert self._worker is not None, "boot comes first"
        return self._worker

    def boot(self, settings: Settings, num_gpus: float, seat: int) -> WorkerMetadata:
        self._comm.rank = seat  # what errors call this worker until it has a rank
        self._worker = new_worker(settings, num_gpus, self._comm, "actor")
        self._has_own_interface = _GLOO_INTERFACE in os.environ
        node_id = ray.get_runtime_context().get_node_id()
        self._place = WorkerMetadata(
            node_id, ray.util.get_node_ip_address(), os.getpid(), uuid.uuid4().hex
        )
        return self._place

    def warm_up(self, config: Config, seed: int) -> None:
        self.worker.warm_up(config, seed)

    def open_store(self, host: str) -> int:
        return self._comm.open_store(host)

    def join(self, rendezvous: Rendezvous, places: list[WorkerMetadata]) -> None:
        assert self._place is not None, "boot comes first"
        rank, nodes = places.index(self._place), [place.node_id for place in places]
        self._comm.rank, self._comm.size = rank, len(places)
        self._comm.local_rank = nodes[:rank].count(nodes[rank])
        self._comm.share_a_host = len(set(nodes)) == 1
        # gloo's own choice follows the host name, which the others often cannot reach.
        address = rendezvous.host if self._comm.share_a_host else places[rank].address
        for interface, entries in psutil.net_if_addrs().items():
            if not self._has_own_interface and any(entry.address == address for entry in entries):
                os.environ[_GLOO_INTERFACE] = interface
        self._comm.join(rendezvous)

    def obey(self, command: Callable[..., Any], *args: Any) -> Any:
        return command(self.worker, *args)

    def abort_waits(self) -> None:
        self._comm.abort_waits()

    def leave(self) -> bool:
        return self._comm.leave() if self._worker is None else self._worker.disconnect()

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()


class Actor:
    """The methods of the group "status" run in a second thread, while a call is under way."""

    def __init__(self, environment: DriverEnvironment) -> None:
        environment.enter()
        self._member = WorkerAgent()
        self._progress: Progress | None = None
        self._is_stop_requested = False
        self._thread = 0

    def boot(self, settings: Packed, num_gpus: float, seat: int) -> Packed:
        return self._answer(lambda member: dumps(member.boot(unpack(settings), num_gpus, seat)))

    def call(self, request: Packed, is_watched: bool) -> Packed:
        return self._answer(self._serve, request, is_watched)

    @ray.method(concurrency_group="status")
    def progress(self) -> Progress | None:
        return self._progress

    @ray.method(concurrency_group="status")
    def request_stop(self) -> None:
        self._is_stop_requested = True

    @ray.method(concurrency_group="status")
    def abort_waits(self) -> None:
        self._member.abort_waits()

    @ray.method(concurrency_group="status")
    def stack(self) -> str:
        # Documented for this very purpose, in spite of its underscore.
        return "".join(traceback.format_stack(sys._current_frames().get(self._thread), limit=12))

    def _answer(self, method: Callable[..., Packed], *args: Any) -> Packed:
        """Pickled by hand, so that whatever cannot be is a failure like any other."""
        self._thread = threading.get_ident()
        result: Packed | Failure = self._member.attempt(method, *args)
        if isinstance(result, Failure):
            return dumps(replace(result, cause=_portable(result.cause)))
        return result

    def _serve(self, member: WorkerAgent, request: Packed, is_watched: bool) -> Packed:
        method, args = unpack(request)
        self._progress, self._is_stop_requested = None, False
        if method is WorkerAgent.obey:
            member.worker.on_progress = self._note if is_watched else None
        result = method(member, *args)
        try:
            return dumps(result, lend_tensors=carries_state(method, args))
        except Exception as error:
            raise ArgumentError(f"A worker's result cannot be pickled: {error}") from error

    def _note(self, progress: Progress) -> bool:
        self._progress = progress
        return self._is_stop_requested


def carries_state(method: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    """Whether a call's tensors are only ever read, and so need no copy of their own."""
    return method is WorkerAgent.obey and args[0] in (
        Worker.state_view,
        Worker.recovery_state,
        Worker.load,
        Worker.load_under_config,
        Worker.reconnect,
        Worker.restore_recovery_state,
    )


def _portable(error: BaseException | None) -> BaseException | None:
    """Many exceptions can be pickled but not unpickled, for the arguments that they take."""
    try:
        return error if can_pack(error) and unpack(dumps(error)) else None
    except Exception:
        return None
