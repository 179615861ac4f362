"""Data parallelism through shared memory, for CPU workers on one Linux host.

The memory has one row for each rank and one for the result, and each rank owns a slice of the
columns. A rank stages the other ranks' slices in its row, then sums its own: a reduce-scatter.
"""

import mmap
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from distrain.distributed.anonymous_file import create_anonymous_file
from distrain.parallel.buffers import Buffers
from distrain.parallel.data_parallel import DataStrategy, parameters_to_sync
from distrain.parallel.gradients import DENSE, UNUSED
from distrain.parallel.replicated.ddp import DDPStrategy
from distrain.parallel.replicated.sockets import MAX_MESSAGE_BYTES, PeerSockets
from distrain.parallel.status import Phase
from distrain.parallel.strategy import Strategy

_ALIGNMENT = 64  # a cache line


class _GradientSlot(NamedTuple):
    """Views of one parameter's gradient in the shared memory."""

    outgoing: list[tuple[slice | None, Tensor]]  # what other ranks sum (None: all), and its target
    own: slice | None  # the elements that this rank sums
    own_by_row: list[Tensor]  # those elements in each row; empty if there are none
    result: Tensor


class SharedMemoryStrategy(DataStrategy):
    """Owns the shared memory, and the sockets that serve as its barrier."""

    name = "shared_memory"
    _sockets: PeerSockets

    def connect(
        self, models: Sequence[nn.Module], extra: Sequence[Tensor], buffers: Buffers
    ) -> Strategy:
        parameters = list(parameters_to_sync(models, extra).values())
        if (memory := self._try_map(parameters)) is None:
            return DDPStrategy(self._context).connect(models, extra, buffers)
        rank, size = self._context.comm.rank, self._context.comm.size
        rows = torch.frombuffer(memory, dtype=torch.uint8).view(size + 1, -1)
        low, high = (
            rows.shape[1] * edge // size // _ALIGNMENT * _ALIGNMENT for edge in (rank, rank + 1)
        )
        self._slots = {
            index: _make_slot(
                parameters[index], rows[:, offset:], rank, low - offset, high - offset
            )
            for index, offset in _lay_out(parameters)[0].items()
        }
        self._attach(models, extra, buffers)
        return self

    def disconnect(self) -> None:
        if self.is_syncing:
            self._sockets.close()
        self._slots = {}  # the memory is unmapped with its last view
        super().disconnect()

    def gradient_views(self, only_reads: Callable[[], bool]) -> AbstractContextManager[None]:
        # Safe to alias: no rank overwrites the result before the next barrier.
        settings = self._context.settings
        is_written = settings.clip_grad_norm or settings.precision_name == "fp16"
        return self._aliasing() if not is_written and only_reads() else nullcontext()

    def _try_map(self, parameters: Sequence[Tensor]) -> mmap.mmap | None:
        """Connect the sockets and map the memory. If that is impossible, all ranks get None."""
        comm, timeout_s = self._context.comm, self._context.settings.stall_timeout_s
        on_cpu = all(parameter.device.type == "cpu" for parameter in parameters)
        if not on_cpu or sys.platform != "linux" or len(parameters) > MAX_MESSAGE_BYTES // 2:
            return None
        if (sockets := PeerSockets.try_connect(comm, timeout_s)) is None:
            return None
        size = _lay_out(parameters)[1] * (comm.size + 1)
        descriptor = _try_allocate(size) if comm.rank == 0 else None
        if not comm.all_gather_object(descriptor is not None)[0]:
            sockets.close()
            return None
        descriptor, self._sockets = sockets.broadcast_descriptor(descriptor), sockets
        try:
            return mmap.mmap(descriptor, size)
        finally:
            os.close(descriptor)

    def _all_gather_bytes(self) -> Callable[[bytes], list[bytes]]:
        return self._sockets.all_gather

    def _broadcast(self, tensor: Tensor, source: int) -> None:
        if not 0 < tensor.nbytes <= MAX_MESSAGE_BYTES:
            super()._broadcast(tensor, source)
            return
        raw = tensor.view(torch.uint8).numpy().data
        is_source = self._context.comm.rank == source
        raw[:] = self._sockets.all_gather(bytes(raw) if is_source else b".")[source]

    def _stage(self, kinds: bytes) -> None:
        for index, slot in self._slots.items():
            for elements, target in slot.outgoing if kinds[index] == DENSE else ():
                target.copy_(_part(self._parameters[index], elements, slot))

    def _reduce(self, kinds: bytes, may_alias: bool) -> bytes:
        self._stage(kinds)  # in the hope that all ranks used the same parameters
        statuses = self._exchange_after_backward(self._status(Phase.BACKWARD)._replace(kinds=kinds))
        used, weights = self._agree(kinds, statuses)
        if any(status.kinds != kinds for status in statuses):
            self._stage(used)
            self._sockets.all_gather()  # a barrier
        slots = {index: slot for index, slot in self._slots.items() if used[index] == DENSE}
        for index, slot in slots.items():
            if slot.own_by_row:
                *parts, result = slot.own_by_row
                parts[self._context.comm.rank] = _part(self._parameters[index], slot.own, slot)
                _weighted_sum(parts, weights, self._is_sum, result)
        self._sockets.all_gather()  # a barrier
        others = bytearray(used)  # sparse, or unfrozen since the memory was laid out
        for index, slot in slots.items():
            others[index] = UNUSED
            self._receive(self._parameters[index], slot.result, may_alias)
        if any(others):
            self._reduce_others(bytes(others), weights)
        return used


def _make_slot(parameter: Tensor, rows: Tensor, rank: int, low: int, high: int) -> _GradientSlot:
    """``rows`` begin at the parameter. This rank owns their bytes from ``low`` to ``high``."""
    size = parameter.numel()
    rows = rows[:, : parameter.nbytes].view(parameter.dtype)
    start, stop = (min(max(edge // parameter.element_size(), 0), size) for edge in (low, high))
    strides = torch.empty_like(parameter, device="meta").stride()
    shaped = [row.as_strided(parameter.shape, strides) for row in rows]
    if start == stop:
        return _GradientSlot([(None, shaped[rank])], None, [], shaped[-1])
    if stop - start == size:
        return _GradientSlot([], None, shaped, shaped[-1])
    others = [part for part in (slice(0, start), slice(stop, size)) if part.start < part.stop]
    outgoing: Any = [(part, rows[rank, part]) for part in others]
    return _GradientSlot(outgoing, slice(start, stop), list(rows[:, start:stop]), shaped[-1])


def _part(parameter: Tensor, elements: slice | None, slot: _GradientSlot) -> Tensor:
    """The gradient, or some of its elements in the order of the result's memory."""
    gradient = parameter.grad
    assert gradient is not None
    if elements is None:
        return gradient
    if gradient.stride() != slot.result.stride():
        gradient = torch.empty_like(slot.result).copy_(gradient)
    start = int(gradient.storage_offset()) + elements.start
    return gradient.as_strided((elements.stop - elements.start,), (1,), start)


def _weighted_sum(parts: list[Tensor], weights: list[float], is_sum: bool, out: Tensor) -> None:
    """Summing in rank order fixes the rounding, so a resumed run gives the same bits."""
    # A gradient of weight zero may hold NaN, which multiplying by zero would keep.
    first, *rest = [(part, weight) for part, weight in zip(parts, weights, strict=True) if weight]
    if rest and first[1] + rest[0][1] == 1 and not is_sum:  # a mean of two, in one pass
        torch.lerp(first[0], *rest.pop(0), out=out)
    else:
        torch.mul(*first, out=out)
    for part, weight in rest:
        out.add_(part, alpha=weight)


def _lay_out(parameters: Sequence[Tensor]) -> tuple[dict[int, int], int]:
    """Each trainable parameter's offset in a row, grouped by dtype, and the row's size."""
    trainable = [index for index, parameter in enumerate(parameters) if parameter.requires_grad]
    offsets, size = {}, 0
    for index in sorted(trainable, key=lambda index: str(parameters[index].dtype)):
        offsets[index] = size
        size += -(-parameters[index].nbytes // _ALIGNMENT) * _ALIGNMENT
    return offsets, max(size, _ALIGNMENT)


def _try_allocate(size: int) -> int | None:
    descriptor = None
    try:
        descriptor = create_anonymous_file()
        os.posix_fallocate(descriptor, 0, size)  # fail now, not with SIGBUS during a step
    except OSError:
        if descriptor is not None:
            os.close(descriptor)
        return None
    return descriptor
