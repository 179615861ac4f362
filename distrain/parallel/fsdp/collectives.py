"""The all-gather and the reduce-scatter of FSDP, on the communicator's current process groups.

FSDP keeps the group that it was set up with, and a failure ends that. With these in place of its
own, a model outlasts its group.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from distrain.distributed.communicator import Communicator, blame_peers

_meshes: dict[tuple[Any, ...], DeviceMesh] = {}


class Collective:
    """What ``set_custom_all_gather`` and ``set_custom_reduce_scatter`` take."""

    def __init__(self, run: Callable[[Tensor, Tensor], None]) -> None:
        self._run = run

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self._run(output_tensor, input_tensor)


def all_gather(comm: Communicator, output: Tensor, own: Tensor) -> None:
    """``own`` is this rank's part of ``output``."""
    shards = comm.shards
    comm.num_gathers += 1
    with blame_peers():
        if not output.is_cpu:
            dist.all_gather_single(output, own, group=shards.group)
            return
        # gloo's own all-gather goes through a second buffer of the whole size.
        parts = output.view(shards.size, -1)
        _swap(shards, [own] * shards.size, list(parts))


def reduce_scatter(comm: Communicator, output: Tensor, own: Tensor, weights: list[float]) -> None:
    """The ranks' gradients, times their ``weights``, summed over all copies of the model."""
    shards, replicas, weight = comm.shards, comm.replicas, weights[comm.rank]
    # The sum is the smaller tensor to scale, but in fp16 it could overflow first.
    scales_sum = len(set(weights)) == 1 and own.dtype != torch.float16
    if not scales_sum:  # a gradient of weight zero may hold NaN, which a product would keep
        own = own.mul_(weight) if weight else own.zero_()
    with blame_peers():
        if own.is_cpu:
            _reduce_scatter_on_cpu(shards, output, own)
        else:
            dist.reduce_scatter_single(output, own, group=shards.group)
        if replicas.size > 1:
            dist.all_reduce(output, group=replicas.group)
    if scales_sum:
        output.mul_(weight)


def weighted_sum(comm: Communicator, own: Tensor, weights: list[float]) -> Tensor:
    """Of a whole tensor, over all ranks."""
    weight = weights[comm.rank]
    total = (own * weight if weight else torch.zeros_like(own)).contiguous()
    with blame_peers():
        dist.all_reduce(total, group=comm.group_for(total))
    return total


def all_gather_scratch(comm: Communicator, size: int, dtype: torch.dtype, device: Any) -> None:
    output = torch.zeros(size, dtype=dtype, device=device)
    all_gather(comm, output, output.view(comm.shards.size, -1)[comm.shards.rank])


def reduce_scatter_scratch(comm: Communicator, size: int, dtype: torch.dtype, device: Any) -> None:
    own = torch.zeros(size, dtype=dtype, device=device)
    reduce_scatter(comm, own.new_empty(size // comm.shards.size), own, [1.0] * comm.size)


def have_finished(comm: Communicator, device: torch.device) -> Tensor:
    """1.0 on the device, or 0.0 if a collective of the sharded model has been aborted."""
    vote = torch.ones(1, device=device)
    for part in (comm.shards, comm.replicas):
        if part.is_asynchronous:
            vote = part.all_gather_on_device(vote).amin(0)
    return vote[0]


def wait_for_device(comm: Communicator, device: torch.device) -> None:
    """Raise if a collective of the sharded model was aborted."""
    for part in (comm.shards, comm.replicas):
        part.wait_for_collectives(device)


def current_mesh(comm: Communicator, device: torch.device) -> DeviceMesh:
    """The mesh of the ranks that share this one's copy, through which DTensors communicate.

    It stays the same object from group to group. DTensor caches results by the mesh's ranks, and
    would hand out an older mesh, whose group is gone.
    """
    group = comm.shards.group
    key = (device.type, comm.rank, *dist.get_process_group_ranks(group))
    if key not in _meshes:
        _meshes[key] = DeviceMesh.from_group(group, device.type, mesh_dim_names=("shards",))
    # Private torch API, with no public equivalent.
    _meshes[key]._dim_group_names = [group.group_name]
    return _meshes[key]


def _reduce_scatter_on_cpu(shards: Communicator, output: Tensor, own: Tensor) -> None:
    """gloo's own is an all-reduce of a copy, which sends twice as much."""
    parts = list(own.view(shards.size, -1))
    others = [rank for rank in range(shards.size) if rank != shards.rank]
    received = [output if rank in (others[0], shards.rank) else None for rank in range(shards.size)]
    buffers = [torch.empty_like(output) if part is None else part for part in received]
    _swap(shards, parts, buffers)
    for part in (parts[shards.rank], *(buffers[rank] for rank in others[1:])):
        output.add_(part)


def _swap(shards: Communicator, sent: list[Tensor], received: list[Tensor]) -> None:
    """Send each other rank its entry of ``sent``, and receive its entry of ``received``."""
    group, others = shards.group, [rank for rank in range(shards.size) if rank != shards.rank]
    pending = [dist.irecv(received[rank], group=group, group_src=rank) for rank in others]
    pending += [dist.isend(sent[rank], group=group, group_dst=rank) for rank in others]
    for work in filter(None, pending):
        work.wait()
