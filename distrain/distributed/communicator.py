"""Join and leave process groups, and run the small collectives that are not gradients."""

import contextlib
import os
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ClassVar, TypeVar

import psutil
import torch
import torch.distributed as dist

from distrain.distributed import nccl
from distrain.errors import RunError

T = TypeVar("T")

# All ranks that join are up and idle, so this bounds only the wait for one that has just died.
_JOIN_TIMEOUT = timedelta(seconds=15)
# What gloo, NCCL and pickle all take. Others, such as float8 and int16, travel as integers.
PORTABLE_DTYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool),
    *(torch.complex128, torch.complex64),
}
_LONG = timedelta(days=1)  # a watchdog reports such a wait, and ends it if a rank is dead


class PeerError(RunError):
    """Another worker left or did not answer. The cause lies with that worker."""


@dataclass(frozen=True)
class Rendezvous:
    host: str
    port: int
    backend: str
    timeout_s: float
    shard_size: int | None = None  # under FSDP, how many ranks share one copy


class Communicator:
    """Owns a worker's rank and its process groups. It is a group of one until it joins another.

    A rank whose call has failed leaves the group, and all ranks then join a new one.
    """

    def __init__(self, rank: int = 0) -> None:
        self.rank, self.size, self.local_rank = rank, 1, 0
        self.share_a_host = True
        self.num_batches = 0  # taken so far, which tells a watchdog that there is progress
        self.num_gathers = 0  # of sharded weights, which tells that a model has been run
        self.group: Any = None  # for gradients: NCCL's or gloo's
        self._cpu_group: Any = None  # gloo's, which takes CPU tensors
        self._subgroups: list[Communicator] = []  # with several copies: `shards` and `replicas`
        self._server: dist.TCPStore | None = None
        self._timeout = _JOIN_TIMEOUT
        self._owns_default_group = self._is_aborted = False
        self._gloo_listeners: set[tuple[str, int]] = set()
        self._connected: set[torch.device] = set()  # on which NCCL has started

    @property
    def shards(self) -> "Communicator":
        """Under FSDP, the ranks that hold one copy of the model between them."""
        return self._subgroups[0] if self._subgroups else self

    @property
    def replicas(self) -> "Communicator":
        """Under FSDP, the ranks that hold the same shard as this one."""
        return self._subgroups[1] if self._subgroups else Communicator()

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

    def join(self, rendezvous: Rendezvous, rank: int, hosts: Sequence[str]) -> None:
        """Form torch's default process group. ``hosts`` names each rank's machine.

        The store is not used afterwards, so that nothing waits on rank 0 alone.
        """
        self._take_place(rank, hosts)
        self._timeout, self._is_aborted = timedelta(seconds=rendezvous.timeout_s), False
        is_gloo = rendezvous.backend == "gloo"
        store = dist.TCPStore(rendezvous.host, rendezvous.port, timeout=_JOIN_TIMEOUT)
        listeners_before, self._owns_default_group = _listeners(), True
        with blame_peers(), nccl.own_error_handling():
            dist.init_process_group(
                rendezvous.backend,
                store=store,
                rank=self.rank,
                world_size=self.size,
                timeout=_JOIN_TIMEOUT if is_gloo else self._timeout,
            )
            self.group = dist.group.WORLD
            self._cpu_group = (
                self.group if is_gloo else dist.new_group(backend="gloo", timeout=_JOIN_TIMEOUT)
            )
        self._split(rendezvous.shard_size, rendezvous.backend, _JOIN_TIMEOUT)
        self.set_collective_timeout(True)
        store.set_timeout(self._timeout)
        self._finish_joining(listeners_before)

    def join_beside_default(
        self, backend: str, timeout: timedelta, shard_size: int | None = None
    ) -> None:
        """Form groups of its own, since a launcher's default group must outlast a failure."""
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._timeout, self._is_aborted, listeners_before = timeout, False, _listeners()
        with blame_peers(), nccl.own_error_handling():
            self.group = self._cpu_group = dist.new_group(backend="gloo", timeout=timeout)
            if backend != "gloo":
                self.group = dist.new_group(backend=backend, timeout=timeout)
        self._split(shard_size, backend, timeout)
        self._finish_joining(listeners_before)
        self._take_place(self.rank, self.all_gather_object(socket.gethostname()))

    def set_collective_timeout(self, has_timeout: bool) -> None:
        """Outside training and validation a rank may take long, as when it downloads its data."""
        timeout = self._timeout if has_timeout else max(self._timeout, _LONG)
        for group in self._groups():
            group.set_timeout(timeout)

    def connect(self, device: torch.device) -> None:
        """Start NCCL on this GPU, unless it has been. Collective.

        NCCL starts in its first collective, and that wait cannot be aborted. So it comes here,
        where a barrier has just shown that all ranks are present.
        """
        if self.is_asynchronous and device.type == "cuda" and device not in self._connected:
            self.barrier()
            with blame_peers():
                dist.all_reduce(torch.zeros(1, device=device), group=self.group)
            self._connected.add(device)

    def abort_waits(self) -> None:
        """For another thread to call, when a rank is gone and cannot say so itself."""
        self._is_aborted = True
        self._server = None  # which ends the wait of those that are joining
        self._break_groups()

    def begin_batch(self) -> None:
        """Count it as progress, and raise if the call has been aborted."""
        self.num_batches += 1
        if self._is_aborted:
            raise PeerError("The call has been given up.")

    def leave(self) -> None:
        """Free all ranks that wait for this one."""
        self._break_groups()
        groups = {None} if self._owns_default_group else self._groups()
        self.group = self._cpu_group = None
        self._subgroups, self._connected = [], set()
        self._owns_default_group, self._gloo_listeners = False, set()
        for group in groups if dist.is_initialized() else ():
            dist.destroy_process_group(group)

    def _groups(self) -> set[Any]:
        pairs = [(comm.group, comm._cpu_group) for comm in (self, *self._subgroups)]
        return {group for pair in pairs for group in pair if group is not None}

    def _split(self, shard_size: int | None, backend: str, join_timeout: timedelta) -> None:
        """Neighbouring ranks share a copy, since they tend to share a host."""
        if shard_size is None or not 1 < shard_size < self.size:
            return
        ranks = torch.arange(self.size).view(-1, shard_size)
        for lists in (ranks.tolist(), ranks.T.tolist()):
            own = next(members for members in lists if self.rank in members)
            comm = Communicator(own.index(self.rank))
            with blame_peers(), nccl.own_error_handling():
                comm.group, _ = dist.new_subgroups_by_enumeration(lists, join_timeout, "gloo")
                comm._cpu_group, comm.size = comm.group, len(own)
                if backend != "gloo":
                    comm.group, _ = dist.new_subgroups_by_enumeration(lists, self._timeout, backend)
            self._subgroups.append(comm)

    def _finish_joining(self, listeners_before: set[tuple[str, int]]) -> None:
        self._gloo_listeners = set().union(*self.all_gather_object(_listeners() - listeners_before))
        for comm in (self, *self._subgroups) if self.is_asynchronous else ():
            comm.connect(torch.device("cuda", torch.cuda.current_device()))

    def _break_groups(self) -> None:
        if self._gloo_listeners:
            _cut_connections(self._gloo_listeners)
        # NCCL notices no closed socket. Another thread may be leaving, so each group is read once.
        pairs = [(comm.group, comm._cpu_group) for comm in (self, *self._subgroups)]
        nccl.abort([group for group, on_cpu in pairs if group not in (None, on_cpu)])

    def _take_place(self, rank: int, hosts: Sequence[str]) -> None:
        self.rank, self.size = rank, len(hosts)
        self.local_rank, self.share_a_host = hosts[:rank].count(hosts[rank]), len(set(hosts)) == 1

    def all_gather_object(self, value: T) -> list[T]:
        """Every worker's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            with blame_peers():
                dist.all_gather_object(values, value, group=self._cpu_group)
        return values

    def gather_object(self, value: T) -> list[T]:
        """Every worker's value on rank 0, and nothing on the others."""
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            with blame_peers():
                dist.gather_object(value, values or None, group=self._cpu_group, group_dst=0)
        return values

    def broadcast_object(self, value: Any, source: int) -> Any:
        values = [value]
        if self.size > 1:
            with blame_peers():
                dist.broadcast_object_list(values, group=self._cpu_group, group_src=source)
        return value if self.rank == source else values[0]

    def all_gather_bytes(self, message: bytes) -> list[bytes]:
        """A quicker ``all_gather_object``, for messages of the same length on every rank."""
        if self.size == 1:
            return [message]
        mine = torch.frombuffer(bytearray(message), dtype=torch.uint8)
        messages = [torch.empty_like(mine) for _ in range(self.size)]
        with blame_peers():
            dist.all_gather(messages, mine, group=self._cpu_group)
        return [tensor.numpy().tobytes() for tensor in messages]

    @property
    def is_asynchronous(self) -> bool:
        """Whether collectives on ``group`` are only queued, and fail in silence, as NCCL's do."""
        return self.group is not self._cpu_group

    def group_for(self, tensor: torch.Tensor) -> Any:
        return self.group if tensor.is_cuda else self._cpu_group

    def all_gather_on_device(self, message: torch.Tensor) -> torch.Tensor:
        """A row for each rank. Rows that an aborted all-gather has not delivered are zero."""
        rows = message.new_zeros(self.size, len(message))
        # Not the list form, which gathers into recycled memory: an old status could pass for new.
        all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        with blame_peers():
            all_gather(rows.view(-1), message, group=self.group)
        return rows

    def wait_for_collectives(self, device: torch.device) -> None:
        """Raise unless all that was queued for NCCL has run: an aborted collective says nothing."""
        if not self.is_asynchronous:
            return
        with torch.cuda.device(device):
            rows = self.all_gather_on_device(torch.ones(1, dtype=torch.uint8, device=device))
            if not rows.all():
                raise PeerError("A collective was aborted.")

    def count_collectives(self) -> int:
        """A number that grows with each one on torch's default group, or on any of these."""
        groups: set[Any] = {dist.group.WORLD, *self._groups()} if dist.is_initialized() else set()
        # Private torch API, with no public equivalent.
        return sum(group._get_sequence_number_for_group() for group in groups)

    def barrier(self) -> None:
        self.all_gather_bytes(b".")

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        if self.size == 1:
            return
        self.connect(tensor.device)
        sent = dense = tensor.detach().contiguous()
        if dense.dtype not in PORTABLE_DTYPES:
            sent = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
        with blame_peers():
            dist.broadcast(sent, group=self.group_for(tensor), group_src=source)
        tensor.detach().copy_(dense)


class HostCopy:
    """Owns a copy of a tensor on the host. Waiting for it does not wait for later kernels."""

    _done: Any = None
    _stranded: ClassVar[list[torch.Tensor]] = []

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)  # from a GPU, into pinned memory
        self._done = (
            torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None
        )

    def wait(self) -> torch.Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._copy

    def __del__(self) -> None:
        """Freeing pinned memory after its GPU has failed would abort the process."""
        try:
            if self._done is not None:
                self._done.query()
        except RuntimeError:
            self._stranded.append(self._copy)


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
