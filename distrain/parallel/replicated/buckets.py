"""Gradients in a few flat tensors, each all-reduced as soon as backward has filled it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from distrain.distributed.communicator import Communicator, blame_peers

_FIRST_BUCKET_BYTES = 2**20  # small, as in DDP, so that the network has work early


class Buckets:
    """Owns the flat tensors for one set of parameters, the last parameters first.

    The layout follows from that set alone. From three ranks up it decides how a sum is rounded,
    so one that depended on earlier steps would make a resumed run differ.

    The last bucket may end in a ``trailer`` of so many numbers, which carries the ranks' statuses.
    """

    def __init__(
        self, parameters: Sequence[Tensor], indices: Sequence[int], cap: int, trailer_size: int
    ) -> None:
        self.members = _assign(parameters, indices, cap)
        self.bucket_of = {i: bucket for bucket, held in enumerate(self.members) for i in held}
        self.flats: list[Tensor] = []
        self.views: dict[int, Tensor] = {}
        self.trailer: Any = None
        for held in self.members:
            sizes, first = [parameters[index].numel() for index in held], parameters[held[0]]
            has_trailer = held is self.members[-1] and first.is_cpu and first.dtype == torch.float32
            extra = trailer_size if has_trailer else 0
            flat = torch.zeros(sum(sizes) + extra, dtype=first.dtype, device=first.device)
            *parts, trailer = flat.split([*sizes, extra])
            self.flats.append(flat)
            self.trailer = trailer.numpy() if extra else None
            for index, part in zip(held, parts, strict=True):
                strides = torch.empty_like(parameters[index], device="meta").stride()
                self.views[index] = part.as_strided(parameters[index].shape, strides)


class Reduction:
    """Owns one weighted sum of the buckets. All ranks start the buckets in the same order."""

    def __init__(self, buckets: Buckets, weight: float, comm: Communicator) -> None:
        self.buckets, self._weight, self._comm = buckets, weight, comm
        self._num_missing = [len(held) for held in buckets.members]
        self._num_early = len(buckets.members) - (buckets.trailer is not None)
        self._ready: set[int] = set()
        self._works: list[Any] = []
        self.is_stale = False  # whether a gradient changed after it was sent
        self.has_overlapped = False

    def on_gradient(self, index: int, gradient_of: Callable[[int], Tensor | None]) -> None:
        """Start the buckets that this gradient completes."""
        if (bucket := self.buckets.bucket_of.get(index)) is None:
            return
        if index in self._ready:  # reentrant checkpointing of a shared weight
            self.is_stale |= bucket < len(self._works)
            return
        self._ready.add(index)
        missing = self._num_missing
        missing[bucket] -= 1
        while len(self._works) < self._num_early and not missing[len(self._works)]:
            self._start_next(gradient_of)
            self.has_overlapped = True

    def start_rest(self, gradient_of: Callable[[int], Tensor | None]) -> None:
        while len(self._works) < len(self._num_missing):
            self._start_next(gradient_of)

    def finish_with(
        self, gradient_of: Callable[[int], Tensor | None], rank: int, message: bytes
    ) -> list[bytes]:
        """All-gather ``message`` in the trailer: a sum of rows that are zero except on one rank."""
        rows = self.buckets.trailer.reshape(-1, len(message))
        rows.fill(0)
        rows[rank] = np.frombuffer(message, np.uint8)
        self.start_rest(gradient_of)
        self.wait()
        return [row.tobytes() for row in rows.astype(np.uint8)]

    def wait(self) -> None:
        """Under NCCL it is the device that waits, and not the host."""
        with blame_peers():
            for work in self._works:
                work.wait()

    def _start_next(self, gradient_of: Callable[[int], Tensor | None]) -> None:
        bucket, views = len(self._works), self.buckets.views
        for index in self.buckets.members[bucket]:
            # A gradient of weight zero may hold NaN, which multiplying by zero would keep.
            gradient = gradient_of(index) if self._weight else None
            if gradient is None or gradient.is_sparse:
                views[index].zero_()
            else:
                gradient = gradient.detach() if gradient.requires_grad else gradient
                torch.mul(gradient, self._weight, out=views[index])
        with blame_peers():
            flat = self.buckets.flats[bucket]
            self._works.append(
                dist.all_reduce(flat, group=self._comm.group_for(flat), async_op=True)
            )


def _assign(parameters: Sequence[Tensor], indices: Sequence[int], cap: int) -> list[list[int]]:
    """The parameters of each bucket. A bucket has one dtype and one device."""
    buckets: list[list[int]] = []
    filling: dict[object, tuple[list[int], int]] = {}
    for index in reversed(indices):
        parameter = parameters[index]
        held, size = filling.pop((parameter.dtype, parameter.device), ([], 0))
        held.append(index)
        if (size := size + parameter.nbytes) >= (cap if buckets else min(cap, _FIRST_BUCKET_BYTES)):
            buckets.append(held)
        else:
            filling[parameter.dtype, parameter.device] = (held, size)
    return buckets + [held for held, _ in filling.values()]
