"""The sync interface, and the protocol that both implementations follow."""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distrain.context import WorkerContext
from distrain.distributed.communicator import blame_peers
from distrain.errors import RunError

_HEADER = struct.Struct("<cqd?I")  # what a worker does, its step, count, wish to stop, note size
_NOTE_BYTES = 512  # gloo needs messages of one length; a longer note takes a second round
_DOINGS = {
    b"g": "runs backward in",
    b"d": "runs self.backward in",
    b"c": "has finished backward in",
    b"b": "has finished the batch of",
    b"e": "has ended its call before",
}
UNUSED, DENSE, SPARSE = range(3)


class GradientSync:
    """After ``backward``, each gradient is the workers' mean, weighted by their counts.

    This base class is for a worker on its own, and syncs nothing.
    """

    name = "none"
    is_active = False
    may_lend = False  # whether `.grad` may be memory that others read, until `take_back`
    has_lent = False

    def begin(self, step: int, num_samples: int) -> None:
        """Weigh this worker's next gradients by ``num_samples``."""

    def backward(self, loss: Tensor, count: float | None = None, is_sum: bool = False) -> None:
        """Back-propagate a mean over ``count`` things, or a sum."""
        loss.backward()

    def reduce(self, parameters: Sequence[Tensor], count: float, is_sum: bool) -> None:
        """Sync gradients that were made while paused."""

    def take_back(self) -> None:
        self.may_lend = False

    def share(self, tensors: Sequence[Tensor], source: int) -> None:
        """Overwrite flat tensors with those of the worker ``source``, and exchange the ledger."""

    def finish(self) -> None:
        """Check that all workers end their call at the same step."""

    @contextmanager
    def paused(self) -> Iterator[None]:
        yield

    def close(self) -> None:
        pass


class HookedSync(GradientSync):
    """Reduces the gradients at the end of any backward pass, so that no model needs a wrapper."""

    is_active = True

    def __init__(self, context: WorkerContext, parameters: Sequence[Tensor]) -> None:
        self._context, self._parameters = context, parameters
        self._touched: set[int] = set()
        self._is_paused = self._is_own_backward = self._is_lending = False
        self._is_sum = False
        self._step, self._count = 0, 1.0
        self._hooks = [
            _hook_even_if_frozen(parameter, partial(self._on_gradient, index))
            for index, parameter in enumerate(parameters)
            if parameter.is_floating_point() or parameter.is_complex()
        ]

    def begin(self, step: int, num_samples: int) -> None:
        self._step, self._count = step, num_samples

    def backward(self, loss: Tensor, count: float | None = None, is_sum: bool = False) -> None:
        # A stand-in batch keeps its weight of zero.
        with self._weighing(self._count if count is None or not self._count else count, is_sum):
            self._backward(loss)

    def reduce(self, parameters: Sequence[Tensor], count: float, is_sum: bool) -> None:
        chosen = set(parameters)
        self._touched = {i for i, parameter in enumerate(self._parameters) if parameter in chosen}
        with self._weighing(count, is_sum):
            self._reduce_touched()

    def share(self, tensors: Sequence[Tensor], source: int) -> None:
        self._meet(b"b")
        for tensor in tensors:
            self._broadcast(tensor, source)

    def finish(self) -> None:
        self._meet(b"e")

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @contextmanager
    def _weighing(self, count: float, is_sum: bool) -> Iterator[None]:
        usual, self._count, self._is_sum = self._count, count, is_sum
        try:
            yield
        finally:
            self._count, self._is_sum = usual, False

    def _backward(self, loss: Tensor) -> None:
        """Reduces once, though reentrant checkpointing runs backward passes within this one."""
        self._is_own_backward = True
        try:
            loss.backward()
        finally:
            self._is_own_backward = False
        self._reduce_touched(may_lend=self.may_lend)

    def _exchange(self, message: bytes) -> list[bytes]:
        return self._context.comm.exchange(message)

    def _broadcast(self, tensor: Tensor, source: int) -> None:
        self._context.comm.broadcast(tensor, source)

    def _on_gradient(self, index: int, _: Tensor) -> None:
        if not self._is_paused:
            self._touched.add(index)
            if not self._is_own_backward:
                _call_when_backward_ends(self._reduce_touched)

    def _reduce_touched(self, may_lend: bool = False) -> None:
        if not self._touched:
            return
        self._is_lending = may_lend
        kinds = bytearray(len(self._parameters))
        for index in self._touched:
            gradient = self._parameters[index].grad
            if gradient is not None:
                kinds[index] = SPARSE if gradient.is_sparse else DENSE
        self._touched = set()
        with self._context.timers.record("sync"), torch.no_grad():
            self._offer(bytes(kinds))
            weights, all_kinds = self._meet(b"g", bytes(kinds))
            if len(set(all_kinds)) == 1:
                self._reduce(all_kinds[0], weights, is_offered=True)
                return
            counted = {found for found, weight in zip(all_kinds, weights, strict=True) if weight}
            used = bytes(map(max, zip(*counted, strict=True)))
            for parameter, mine, theirs in zip(self._parameters, kinds, used, strict=True):
                if mine and not theirs:  # only a stand-in batch used it
                    parameter.grad = None
                elif theirs and parameter.grad is None:
                    zeros = torch.zeros_like(parameter)
                    parameter.grad = zeros.to_sparse(1) if theirs == SPARSE else zeros
            self._reduce(used, weights, is_offered=False)

    def _offer(self, kinds: bytes) -> None:
        """Prepare for the usual case, in which all workers have used the same parameters."""

    def _reduce(self, used: bytes, weights: list[float], is_offered: bool) -> None:
        """Reduce over the process group, which can take any gradient."""
        weight, group = weights[self._context.comm.rank], self._context.comm.group
        dense: dict[object, list[Tensor]] = defaultdict(list)
        for parameter, kind in zip(self._parameters, used, strict=True):
            if kind == UNUSED or parameter.grad is None:
                continue
            if kind == SPARSE:
                parameter.grad = _sum_over_group(parameter.grad.coalesce(), weight, group)
            else:
                dense[parameter.dtype, parameter.device].append(parameter.grad)
        for gradients in dense.values():
            flat = _sum_over_group(torch.cat([g.reshape(-1) for g in gradients]), weight, group)
            pieces = flat.split([gradient.numel() for gradient in gradients])
            for gradient, piece in zip(gradients, pieces, strict=True):
                gradient.copy_(piece.view(gradient.shape))

    def _meet(self, doing: bytes, kinds: bytes = b"") -> tuple[list[float], list[bytes]]:
        """Check that all workers do the same, and return their weights and ``kinds``."""
        step_log, num_parameters = self._context.step_log, len(self._parameters)
        note = step_log.outgoing(may_wait=doing != b"d")
        header = _HEADER.pack(doing, self._step, self._count, step_log.wants_stop, len(note))
        body = kinds.ljust(num_parameters, b"\0") + note[:_NOTE_BYTES].ljust(_NOTE_BYTES, b"\0")
        messages = self._exchange(header + body)
        doings, steps, counts, wishes, sizes = zip(*map(_HEADER.unpack_from, messages), strict=True)
        for rank, (other_doing, other_step) in enumerate(zip(doings, steps, strict=True)):
            if (other_doing, other_step) != (doing, self._step):
                raise RunError(
                    f"The workers are out of step: worker {self._context.comm.rank} "
                    f"{_DOINGS[doing]} step {self._step}, while worker {rank} "
                    f"{_DOINGS[other_doing]} step {other_step}. Every worker must take the same "
                    "batches, and run backward equally often in each."
                )
        if max(sizes) > _NOTE_BYTES:
            notes = self._context.comm.gather(note)
        else:
            notes = [m[-_NOTE_BYTES:][:size] for m, size in zip(messages, sizes, strict=True)]
        step_log.receive(notes, any(wishes))
        return weigh(counts, self._is_sum), [m[_HEADER.size : -_NOTE_BYTES] for m in messages]


def weigh(counts: Sequence[float], is_sum: bool) -> list[float]:
    """Each worker's factor in the sum of the gradients."""
    total = sum(counts)
    if not total:
        return [1 / len(counts)] * len(counts)
    return [float(count > 0) if is_sum else count / total for count in counts]


def scale_(tensor: Tensor, weight: float) -> Tensor:
    # A gradient of weight zero may hold NaN, which a product would keep.
    return tensor.mul_(weight) if weight else tensor.zero_()


def _sum_over_group(tensor: Tensor, weight: float, group: Any) -> Tensor:
    with blame_peers():
        dist.all_reduce(scale_(tensor, weight), group=group)
    return tensor


def _hook_even_if_frozen(
    parameter: Tensor, hook: Callable[[Tensor], None]
) -> torch.utils.hooks.RemovableHandle:
    """It may be unfrozen later, but torch takes hooks only while it is trainable."""
    was_trainable = parameter.requires_grad
    handle = parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(was_trainable)
    return handle


def _call_when_backward_ends(callback: Callable[[], None]) -> None:
    # Private in torch, which has no public way. DDP and FSDP rest on the same call.
    torch.autograd.Variable._execution_engine.queue_callback(callback)
