"""One worker of several: the object that lives in an actor, or in a Tune trial's own process."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import psutil
import ray
from ray import cloudpickle

from distrain.errors import ArgumentError
from distrain.progress import Progress
from distrain.replica.peers import Peers, Rendezvous
from distrain.replica.replica import Replica
from distrain.settings import Settings
from distrain.workers.failures import Failure
from distrain.workers.process import prepare_process
from distrain.workers.shipping import can_pack, unpack


@dataclass(frozen=True)
class Surroundings:
    """What lets a relative path or a local module mean the same on a worker as in the script."""

    directory: str
    import_paths: tuple[str, ...]

    @classmethod
    def here(cls) -> "Surroundings":
        return cls(os.getcwd(), tuple(map(os.path.abspath, sys.path)))

    def enter(self) -> None:
        if os.path.isdir(self.directory):
            os.chdir(self.directory)
        sys.path += [path for path in self.import_paths if path not in sys.path]


class Whereabouts(NamedTuple):
    node_id: str
    address: str
    pid: int


class Member:
    """Its methods take and return plain objects. ``Actor`` adds the pickling."""

    def __init__(self, rank: int, size: int) -> None:
        self._peers = Peers(rank, size)
        self._replica: Replica | None = None

    def attempt(self, method: Callable[..., Any], *args: Any) -> Any:
        """The method's result, or a ``Failure`` once the others have been freed."""
        try:
            return method(self, *args)
        except Exception as error:
            return Failure.from_exception(self._peers.rank, self._peers.size, error, self.leave())

    @property
    def replica(self) -> Replica:
        assert self._replica is not None, "boot comes first"
        return self._replica

    def boot(self, settings: Settings, num_gpus: float) -> Whereabouts:
        device = prepare_process(settings, num_gpus, is_actor=True)
        self._replica = Replica(settings, device, self._peers)
        node_id = ray.get_runtime_context().get_node_id()
        return Whereabouts(node_id, ray.util.get_node_ip_address(), os.getpid())

    def open_store(self, host: str) -> int:
        return self._peers.open_store(host)

    def join(self, rendezvous: Rendezvous, places: list[Whereabouts]) -> None:
        rank, nodes = self._peers.rank, [place.node_id for place in places]
        self._peers.local_rank = nodes[:rank].count(nodes[rank])
        self._peers.share_a_host = len(set(nodes)) == 1
        # gloo's own choice follows the host name, which the others often cannot reach.
        address = rendezvous.host if self._peers.share_a_host else places[rank].address
        for interface, entries in psutil.net_if_addrs().items():
            if any(entry.address == address for entry in entries):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        self._peers.join(rendezvous)

    def obey(self, command: Callable[..., Any], *args: Any) -> Any:
        return command(self.replica, *args)

    def abort_nccl(self) -> None:
        self._peers.abort_nccl()

    def leave(self) -> bool:
        return self._peers.leave() if self._replica is None else self._replica.disconnect()

    def close(self) -> None:
        if self._replica is not None:
            self._replica.close()


class Actor:
    def __init__(self, rank: int, size: int, surroundings: Surroundings) -> None:
        surroundings.enter()
        self._member = Member(rank, size)
        self._progress: Progress | None = None

    def call(self, request: bytes, is_watched: bool) -> bytes:
        """Pickled by hand, so that whatever cannot be is a failure like any other."""
        result = self._member.attempt(self._serve, request, is_watched)
        if not isinstance(result, Failure):
            served: bytes = result
            return served
        packed: bytes = cloudpickle.dumps(replace(result, cause=_portable(result.cause)))
        return packed

    @ray.method(concurrency_group="status")
    def progress(self) -> Progress | None:
        return self._progress

    @ray.method(concurrency_group="status")
    def abort_nccl(self) -> None:
        self._member.abort_nccl()

    def _serve(self, member: Member, request: bytes, is_watched: bool) -> bytes:
        method, args = unpack(request)
        self._progress = None
        if method is Member.obey:
            member.replica.watcher = self._note if is_watched else None
        result = method(member, *args)
        try:
            packed: bytes = cloudpickle.dumps(result)
        except Exception as error:
            raise ArgumentError(f"A worker's result cannot be pickled: {error}") from error
        return packed

    def _note(self, progress: Progress) -> None:
        self._progress = progress


def _portable(error: BaseException | None) -> BaseException | None:
    """Many exceptions can be pickled but not unpickled, for the arguments that they take."""
    try:
        return error if can_pack(error) and unpack(cloudpickle.dumps(error)) else None
    except Exception:
        return None
