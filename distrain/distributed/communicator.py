"""A worker's place among the others, and torch's default process group that joins them."""

import contextlib
import os
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from distrain.errors import RunError

T = TypeVar("T")

_LEFT = "distrain/left"
# All who join are up and idle, so this bounds only the wait for one that has just died.
_JOIN_TIMEOUT = timedelta(seconds=15)


class PeerError(RunError):
    """Another worker left or did not answer. The cause lies with that worker."""


@dataclass(frozen=True)
class Rendezvous:
    host: str
    port: int
    backend: str
    timeout_s: float


class Communicator:
    """A group of one by default. A failed call leaves the group, and the next joins a new one."""

    def __init__(
        self, rank: int = 0, size: int = 1, local_rank: int = 0, share_a_host: bool = True
    ) -> None:
        self.rank, self.size, self.local_rank = rank, size, local_rank
        self.share_a_host = share_a_host
        self._server: dist.TCPStore | None = None
        self._store: dist.TCPStore | None = None
        self._cpu_group: Any = None  # beside an NCCL group, which takes no CPU tensors
        self.group: Any = None  # for gradients. None is the default group.
        self._is_aborted = False
        self._gloo_listeners: set[tuple[str, int]] = set()

    def open_store(self, host: str) -> int:
        """Serve the next rendezvous on a free port of ``host``, and return the port."""
        # Left to itself, TCPStore listens on every interface.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        port: int = listener.getsockname()[1]
        self._server = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return port

    def join(self, rendezvous: Rendezvous) -> None:
        timeout = timedelta(seconds=rendezvous.timeout_s)
        self._is_aborted = False
        is_gloo = rendezvous.backend == "gloo"
        store = self._store = dist.TCPStore(rendezvous.host, rendezvous.port, timeout=_JOIN_TIMEOUT)
        listeners_before = _listeners()
        # On an error NCCL is to give up the group, and not, as by default, the whole process.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
        with blame_peers():
            dist.init_process_group(
                rendezvous.backend,
                store=store,
                rank=self.rank,
                world_size=self.size,
                timeout=_JOIN_TIMEOUT if is_gloo else timeout,
            )
            gloo: Any = (
                dist.group.WORLD
                if is_gloo
                else dist.new_group(backend="gloo", timeout=_JOIN_TIMEOUT)
            )
        gloo.set_timeout(timeout)
        store.set_timeout(timeout)
        if not is_gloo:
            self._cpu_group = gloo
            arguments = (rendezvous, dist.group.WORLD)
            threading.Thread(target=_abort_when_one_leaves, args=arguments, daemon=True).start()
        self._gloo_listeners = set().union(*self.gather(_listeners() - listeners_before))

    def join_beside_default(self, backend: str, timeout: timedelta) -> None:
        """A launcher's default group must last, so a failure breaks only groups of one's own."""
        listeners_before, self._is_aborted = _listeners(), False
        with blame_peers():
            self._cpu_group = dist.new_group(backend="gloo", timeout=timeout)
            is_gloo = backend == "gloo"
            self.group = (
                self._cpu_group if is_gloo else dist.new_group(backend=backend, timeout=timeout)
            )
        self._gloo_listeners = set().union(*self.gather(_listeners() - listeners_before))

    def abort_waits(self) -> None:
        """For another thread to call when a worker is gone, and cannot say so itself."""
        self._is_aborted = True
        self._server = None  # which ends the wait of those who are joining
        self._abort_nccl()

    def check_not_aborted(self) -> None:
        if self._is_aborted:
            raise PeerError("The call has been given up.")

    def _abort_nccl(self) -> None:
        group: Any = dist.group.WORLD if self.group is None else self.group
        if self._cpu_group is not None and group not in (None, self._cpu_group):
            group.abort()

    def leave(self) -> bool:
        """Free all who wait for this worker. Return whether it is the first to leave."""
        if self.group is not None:
            _cut_connections(self._gloo_listeners)
            self._abort_nccl()
            for group in {self.group, self._cpu_group} if dist.is_initialized() else ():
                dist.destroy_process_group(group)
            self.group = self._cpu_group = None
        if self._store is None:
            return True
        store, self._store = self._store, None
        try:
            is_first = store.add(_LEFT, 1) == 1
        except dist.DistError:  # rank 0 is gone, and its store with it
            is_first = False
        _cut_connections(self._gloo_listeners)
        self._abort_nccl()
        self._cpu_group = None
        if dist.is_initialized():
            dist.destroy_process_group()
        return is_first

    def gather(self, value: T) -> list[T]:
        """Every worker's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            with blame_peers():
                dist.all_gather_object(values, value, group=self._cpu_group)
        return values

    def send_to_all(self, value: Any, source: int) -> Any:
        values = [value]
        if self.size > 1:
            with blame_peers():
                dist.broadcast_object_list(values, source, group=self._cpu_group)
        return value if self.rank == source else values[0]

    def exchange(self, message: bytes) -> list[bytes]:
        """A quicker ``gather``, for messages that have the same length on every worker."""
        if self.size == 1:
            return [message]
        mine = torch.frombuffer(bytearray(message), dtype=torch.uint8)
        messages = [torch.empty_like(mine) for _ in range(self.size)]
        with blame_peers():
            dist.all_gather(messages, mine, group=self._cpu_group)
        return [tensor.numpy().tobytes() for tensor in messages]

    def barrier(self) -> None:
        self.exchange(b".")

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        if self.size == 1:
            return
        dense = tensor.detach().contiguous()
        with blame_peers():
            dist.broadcast(dense, source, group=self.group if tensor.is_cuda else self._cpu_group)
        tensor.detach().copy_(dense)


@contextlib.contextmanager
def blame_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_link_failure(error):
            raise PeerError(f"Lost contact with the other workers: {error}") from error
        raise


def is_link_failure(error: BaseException) -> bool:
    # gloo raises a bare RuntimeError that names its source file.
    return isinstance(error, PeerError | dist.DistError) or (
        isinstance(error, RuntimeError)
        and ("gloo/transport" in str(error) or "Gloo connect" in str(error))
    )


def _listeners() -> set[tuple[str, int]]:
    connections = psutil.Process().net_connections("tcp")
    return {tuple(c.laddr) for c in connections if c.status == psutil.CONN_LISTEN}


def _cut_connections(listeners: set[tuple[str, int]]) -> None:
    # Destroying a gloo group leaves its sockets open, and the peers waiting, for as long as a
    # DDP wrapper, a traceback or a forked loader process refers to them.
    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr and listeners & {tuple(connection.laddr), tuple(connection.raddr)}:
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as link:
                link.shutdown(socket.SHUT_RDWR)


def _abort_when_one_leaves(rendezvous: Rendezvous, group: Any) -> None:
    """NCCL does not notice that a peer has left, so a thread watches the store for it."""
    with contextlib.suppress(dist.DistError):
        dist.TCPStore(rendezvous.host, rendezvous.port).wait([_LEFT], timedelta(days=3650))
    group.abort()
