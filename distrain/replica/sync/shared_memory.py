"""Gradient sync through shared memory, for CPU workers on one Linux host.

The memory holds a row for each worker and one for the result. Each worker writes its gradients
to its row, sums one slice of all the rows, and reads the whole result back.
"""

import mmap
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distrain.replica.site import Site
from distrain.replica.sync.base import DENSE, UNUSED, HookedSync
from distrain.replica.sync.links import MAX_MESSAGE_BYTES, Links

_ALIGNMENT = 64  # a cache line


class _Place(NamedTuple):
    """Where a parameter's gradient lies in a row, in elements of its type."""

    start: int
    stop: int
    mine: Tensor
    result: Tensor


class SharedMemorySync(HookedSync):
    name = "shared_memory"

    def __init__(
        self, site: Site, parameters: Sequence[Tensor], links: Links, memory: mmap.mmap
    ) -> None:
        super().__init__(site, parameters)
        self._links = links
        self._rows = torch.frombuffer(memory, dtype=torch.uint8).view(site.peers.size + 1, -1)
        self._places: dict[int, _Place] = {}
        for index, offset in _lay_out(parameters)[0].items():
            parameter = parameters[index]
            start = offset // parameter.element_size()
            stop = start + parameter.numel()
            rows = self._rows.view(parameter.dtype)[:, start:stop]
            mine, result = (rows[row].view(parameter.shape) for row in (site.peers.rank, -1))
            self._places[index] = _Place(start, stop, mine, result)

    @classmethod
    def try_connect(cls, site: Site, parameters: Sequence[Tensor]) -> "SharedMemorySync | None":
        """Return None on every worker if the host cannot provide the links or the memory."""
        peers = site.peers
        if sys.platform != "linux" or len(parameters) > MAX_MESSAGE_BYTES // 2:
            return None
        if (links := Links.try_connect(peers, site.settings.stall_timeout_s)) is None:
            return None
        size = _lay_out(parameters)[1] * (peers.size + 1)
        descriptor = _try_allocate(size) if peers.rank == 0 else None
        if not peers.gather(descriptor is not None)[0]:
            links.close()
            return None
        descriptor = links.share_descriptor(descriptor)
        try:
            return cls(site, parameters, links, mmap.mmap(descriptor, size))
        finally:
            os.close(descriptor)

    def close(self) -> None:
        super().close()
        self._links.close()
        self._places, self._rows = {}, torch.empty(0)  # the last tensor takes the mapping along

    def _exchange(self, message: bytes) -> list[bytes]:
        return self._links.exchange(message)

    def _broadcast(self, tensor: Tensor, source: int) -> None:
        if not 0 < tensor.nbytes <= MAX_MESSAGE_BYTES:
            super()._broadcast(tensor, source)
            return
        raw = tensor.view(torch.uint8).numpy().data
        is_source = self._site.peers.rank == source
        raw[:] = self._links.exchange(bytes(raw) if is_source else b".")[source]

    def _reduce(self, used: bytes, weights: list[float]) -> None:
        by_dtype: dict[torch.dtype, list[_Place]] = defaultdict(list)
        gradients: list[tuple[Tensor, _Place]] = []
        others = bytearray(used)  # sparse, or unfrozen since the memory was laid out
        for index, place in self._places.items():
            gradient = self._parameters[index].grad
            if used[index] == DENSE and gradient is not None:
                others[index] = UNUSED
                place.mine.copy_(gradient)
                gradients.append((gradient, place))
                by_dtype[gradient.dtype].append(place)
        self._links.exchange()
        for dtype, places in by_dtype.items():
            self._sum_own_slice(dtype, places[0].start, places[-1].stop, weights)
        self._links.exchange()
        for gradient, place in gradients:
            gradient.copy_(place.result)
        if any(others):
            super()._reduce(bytes(others), weights)

    def _sum_own_slice(
        self, dtype: torch.dtype, start: int, stop: int, weights: list[float]
    ) -> None:
        rank, size = self._site.peers.rank, self._site.peers.size
        low, high = (start + (stop - start) * edge // size for edge in (rank, rank + 1))
        *rows, result = self._rows.view(dtype)[:, low:high]
        # Rank order fixes the rounding, so a resumed run repeats the same bits.
        first, *rest = [(row, weight) for row, weight in zip(rows, weights, strict=True) if weight]
        torch.mul(*first, out=result)
        for row, weight in rest:
            result.add_(row, alpha=weight)


def _lay_out(parameters: Sequence[Tensor]) -> tuple[dict[int, int], int]:
    """Each trainable parameter's offset in a row, with types kept together, and the row's size."""
    trainable = [index for index, parameter in enumerate(parameters) if parameter.requires_grad]
    offsets, size = {}, 0
    for index in sorted(trainable, key=lambda index: str(parameters[index].dtype)):
        offsets[index] = size
        size += -(-parameters[index].nbytes // _ALIGNMENT) * _ALIGNMENT
    return offsets, max(size, _ALIGNMENT)


def _try_allocate(size: int) -> int | None:
    """Memory without a name: it needs no room in /dev/shm, and ends with its last user."""
    descriptor = None
    try:
        descriptor = os.memfd_create("distrain")
        os.posix_fallocate(descriptor, 0, size)  # a shortage shows now, not as SIGBUS in a step
    except (OSError, AttributeError):  # some builds of Python lack memfd_create
        if descriptor is not None:
            os.close(descriptor)
        return None
    return descriptor
