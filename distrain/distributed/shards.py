"""Sharded tensors: DTensors that are cut along their first dimension, as ``torch.chunk`` cuts."""

from typing import Any

import torch
from torch import Tensor


def is_sharded(value: Any) -> bool:
    """Whether it is a DTensor, told without importing that class, which is slow."""
    return isinstance(value, Tensor) and hasattr(type(value), "device_mesh")


def is_partial(value: Any) -> bool:
    """Whether it is a DTensor of which a rank has only some rows, or a term of a sum."""
    return is_sharded(value) and not all(place.is_replicate() for place in value.placements)


def local(tensor: Any) -> Tensor:
    """This rank's rows, in the tensor's own memory. A plain tensor is returned as it is."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def rows_of(sharded: Any, shape: torch.Size | None = None) -> range:
    """Which rows this rank has, or would have of ``shape``. The last ranks may have fewer."""
    mesh, num_rows = sharded.device_mesh, (sharded.shape if shape is None else shape)[0]
    size = -(-num_rows // mesh.size())
    start = min(mesh.get_coordinate()[0] * size, num_rows)
    return range(start, min(start + size, num_rows))


def sharded_like(sharded: Any, rows: Tensor, shape: torch.Size | None = None) -> Tensor:
    """A DTensor on the mesh and device of ``sharded``, of which this rank has ``rows``."""
    from torch.distributed.tensor import DTensor, Shard

    shape = sharded.shape if shape is None else shape
    stride = torch.empty(shape, device="meta").stride()
    with torch.no_grad():
        joined = DTensor.from_local(
            rows, sharded.device_mesh, [Shard(0)], shape=shape, stride=stride
        )
    return joined if joined.device == sharded.device else joined.to(sharded.device)


def is_cut_by_rows(sharded: Any) -> bool:
    """An optimizer's arithmetic may also yield a DTensor that is replicated, or a partial sum."""
    return len(sharded.placements) == 1 and bool(sharded.placements[0].is_shard(0))
