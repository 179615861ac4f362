"""Gradient sync through shared memory, for CPU workers on one Linux host.

The memory holds a row for each worker and one for the result, and each worker owns a slice of all
rows. It writes the gradients for the others' slices into its row, and then sums its own slice.
"""

import mmap
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distrain.context import WorkerContext
from distrain.parallel.base import DENSE, UNUSED, HookedSync
from distrain.parallel.sockets import MAX_MESSAGE_BYTES, PeerSockets

_ALIGNMENT = 64  # a cache line


class _Place(NamedTuple):
    """Where a parameter's gradient lies in the memory."""

    outbox: list[tuple[slice | None, Tensor]]  # elements that others sum, or all, and their place
    own: slice | None  # those that this worker sums
    own_by_row: list[Tensor]  # empty if there are none
    result: Tensor


class SharedMemorySync(HookedSync):
    name = "shared_memory"

    def __init__(
        self,
        context: WorkerContext,
        parameters: Sequence[Tensor],
        links: PeerSockets,
        memory: mmap.mmap,
    ) -> None:
        super().__init__(context, parameters)
        self._links = links
        rank, size = context.comm.rank, context.comm.size
        rows = torch.frombuffer(memory, dtype=torch.uint8).view(size + 1, -1)
        low, high = (
            rows.shape[1] * edge // size // _ALIGNMENT * _ALIGNMENT for edge in (rank, rank + 1)
        )
        self._places = {
            index: _place(parameters[index], rows[:, offset:], rank, low - offset, high - offset)
            for index, offset in _lay_out(parameters)[0].items()
        }
        self._lent: list[tuple[Tensor, Tensor]] = []

    @classmethod
    def try_connect(
        cls, context: WorkerContext, parameters: Sequence[Tensor]
    ) -> "SharedMemorySync | None":
        """Return None on every worker if the host cannot provide the links or the memory."""
        comm = context.comm
        if sys.platform != "linux" or len(parameters) > MAX_MESSAGE_BYTES // 2:
            return None
        if (links := PeerSockets.try_connect(comm, context.settings.stall_timeout_s)) is None:
            return None
        size = _lay_out(parameters)[1] * (comm.size + 1)
        descriptor = _try_allocate(size) if comm.rank == 0 else None
        if not comm.gather(descriptor is not None)[0]:
            links.close()
            return None
        descriptor = links.share_descriptor(descriptor)
        try:
            return cls(context, parameters, links, mmap.mmap(descriptor, size))
        finally:
            os.close(descriptor)

    def close(self) -> None:
        super().close()
        self._links.close()
        self._places = {}  # the last tensor takes the mapping along

    def take_back(self) -> None:
        """A step clears its gradients, but not those of parameters that no optimizer holds."""
        super().take_back()
        for parameter, lent in self._lent:
            if parameter.grad is lent:
                parameter.grad = lent.clone()
        self._lent = []

    def _exchange(self, message: bytes) -> list[bytes]:
        return self._links.exchange(message)

    def _broadcast(self, tensor: Tensor, source: int) -> None:
        if not 0 < tensor.nbytes <= MAX_MESSAGE_BYTES:
            super()._broadcast(tensor, source)
            return
        raw = tensor.view(torch.uint8).numpy().data
        is_source = self._context.comm.rank == source
        raw[:] = self._links.exchange(bytes(raw) if is_source else b".")[source]

    def _offer(self, kinds: bytes) -> None:
        for index, place in self._places.items():
            for elements, target in place.outbox if kinds[index] == DENSE else ():
                target.copy_(_part(self._parameters[index], elements, place))

    def _reduce(self, used: bytes, weights: list[float], is_offered: bool) -> None:
        if not is_offered:
            self._offer(used)
            self._links.exchange()
        places = {index: place for index, place in self._places.items() if used[index] == DENSE}
        for index, place in places.items():
            if place.own_by_row:
                *parts, result = place.own_by_row
                parts[self._context.comm.rank] = _part(self._parameters[index], place.own, place)
                _weighted_sum(parts, weights, self._is_sum, result)
        self._links.exchange()
        others = bytearray(used)  # sparse, or unfrozen since the memory was laid out
        for index, place in places.items():
            others[index] = UNUSED
            self._receive(self._parameters[index], place.result)
        if any(others):
            super()._reduce(bytes(others), weights, is_offered)

    def _receive(self, parameter: Tensor, result: Tensor) -> None:
        # No worker writes the next result before all have come to the next meeting.
        assert parameter.grad is not None
        if self._is_lending:
            parameter.grad, self.has_lent = result, True
            self._lent.append((parameter, result))
        else:
            parameter.grad.copy_(result)


def _place(parameter: Tensor, rows: Tensor, rank: int, low: int, high: int) -> _Place:
    """``rows`` begin at the parameter. This worker owns their bytes from ``low`` to ``high``."""
    size = parameter.numel()
    rows = rows[:, : parameter.nbytes].view(parameter.dtype)
    start, stop = (min(max(edge // parameter.element_size(), 0), size) for edge in (low, high))
    strides = torch.empty_like(parameter, device="meta").stride()
    shaped = [row.as_strided(parameter.shape, strides) for row in rows]
    if start == stop:
        return _Place([(None, shaped[rank])], None, [], shaped[-1])
    if stop - start == size:
        return _Place([], None, shaped, shaped[-1])
    others = [part for part in (slice(0, start), slice(stop, size)) if part.start < part.stop]
    outbox: Any = [(part, rows[rank, part]) for part in others]
    return _Place(outbox, slice(start, stop), list(rows[:, start:stop]), shaped[-1])


def _part(parameter: Tensor, elements: slice | None, place: _Place) -> Tensor:
    """The gradient, or some of its elements in the order of the result's memory."""
    gradient = parameter.grad
    assert gradient is not None
    if elements is None:
        return gradient
    if gradient.stride() != place.result.stride():
        gradient = torch.empty_like(place.result).copy_(gradient)
    start = int(gradient.storage_offset()) + elements.start
    return gradient.as_strided((elements.stop - elements.start,), (1,), start)


def _weighted_sum(parts: list[Tensor], weights: list[float], is_sum: bool, out: Tensor) -> None:
    """Rank order fixes the rounding, so a resumed run repeats the same bits."""
    # A gradient of weight zero may hold NaN, which a product would keep.
    first, *rest = [(part, weight) for part, weight in zip(parts, weights, strict=True) if weight]
    if rest and first[1] + rest[0][1] == 1 and not is_sum:  # a mean of two, in one pass
        torch.lerp(first[0], *rest.pop(0), out=out)
    else:
        torch.mul(*first, out=out)
    for part, weight in rest:
        out.add_(part, alpha=weight)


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
