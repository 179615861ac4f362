"""What DDP and shared memory have in common: gradient hooks, and the status all-gather."""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distrain.context import WorkerContext
from distrain.distributed.communicator import blame_peers
from distrain.errors import ArgumentError, RunError
from distrain.parallel.strategy import ParallelStrategy

_STATUS = struct.Struct("<cqd?I")  # phase, step, count, stop request, size of the metrics
_METRICS_BYTES = 512  # gloo needs messages of equal length; longer metrics take a second round
UNUSED, DENSE, SPARSE = range(3)  # the kinds of gradient


class Phase(Enum):
    """Where in a step a rank is when it all-gathers its status."""

    BACKWARD = b"g"
    DDP_BACKWARD = b"d"
    AFTER_BACKWARD = b"c"
    BUFFERS = b"b"
    END_OF_CALL = b"e"


_DESCRIPTIONS = {
    Phase.BACKWARD: "runs backward in",
    Phase.DDP_BACKWARD: "runs self.backward in",
    Phase.AFTER_BACKWARD: "has finished backward in",
    Phase.BUFFERS: "has finished the batch of",
    Phase.END_OF_CALL: "has ended its call before",
}


class DataParallelStrategy(ParallelStrategy):
    """Owns hooks that all-reduce the gradients after any backward pass, with no model wrapper."""

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        self._parameters: Sequence[Tensor] = ()
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._ready: set[int] = set()  # parameters with a gradient that is not yet reduced
        self._is_paused = self._is_own_backward = self._is_sum = False
        self._step, self._count = 0, 1.0

    def disconnect(self) -> None:
        self.is_syncing, self._ready = False, set()
        while self._hooks:
            self._hooks.pop().remove()

    def set_step(self, step: int, num_samples: int) -> None:
        self._step, self._count = step, num_samples

    def backward(self, loss: Tensor, count: float | None, is_sum: bool) -> None:
        # A dummy batch keeps its weight of zero.
        with self._weighted(self._count if count is None or not self._count else count, is_sum):
            self._backward(loss)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def all_reduce_gradients(
        self, parameters: Sequence[Tensor], count: float, is_sum: bool
    ) -> None:
        chosen = set(parameters)
        self._ready = {i for i, parameter in enumerate(self._parameters) if parameter in chosen}
        with self._weighted(count, is_sum):
            self._reduce_ready()

    def broadcast_buffers(self, packed: Sequence[Tensor], source: int) -> None:
        self._all_gather_status(Phase.BUFFERS)
        for tensor in packed:
            self._broadcast(tensor, source)

    def end_call(self) -> None:
        self._all_gather_status(Phase.END_OF_CALL)

    def _register_hooks(self, parameters: Sequence[Tensor]) -> None:
        self.is_syncing, self._parameters = True, parameters
        self._hooks = [
            _hook_even_if_frozen(parameter, partial(self._on_gradient, index))
            for index, parameter in enumerate(parameters)
            if parameter.is_floating_point() or parameter.is_complex()
        ]

    @contextmanager
    def _weighted(self, count: float, is_sum: bool) -> Iterator[None]:
        default, self._count, self._is_sum = self._count, count, is_sum
        try:
            yield
        finally:
            self._count, self._is_sum = default, False

    def _backward(self, loss: Tensor) -> None:
        """Reduce only once, although reentrant checkpointing nests backward passes in this one."""
        self._is_own_backward = True
        try:
            loss.backward()
        finally:
            self._is_own_backward = False
        self._reduce_ready(after_own_backward=True)

    def _all_gather_bytes(self, message: bytes) -> list[bytes]:
        return self._context.comm.exchange(message)

    def _broadcast(self, tensor: Tensor, source: int) -> None:
        self._context.comm.broadcast(tensor, source)

    def _on_gradient(self, index: int, _: Tensor) -> None:
        if not self._is_paused:
            self._ready.add(index)
            if not self._is_own_backward:
                _call_when_backward_ends(self._reduce_ready)

    def _reduce_ready(self, after_own_backward: bool = False) -> None:
        if not self._ready:
            return
        kinds = bytearray(len(self._parameters))
        for index in self._ready:
            gradient = self._parameters[index].grad
            if gradient is not None:
                kinds[index] = SPARSE if gradient.is_sparse else DENSE
        self._ready = set()
        with self._context.timers.record("sync"), torch.no_grad():
            self._stage(bytes(kinds))
            weights, all_kinds = self._all_gather_status(Phase.BACKWARD, bytes(kinds))
            if len(set(all_kinds)) == 1:
                self._reduce(all_kinds[0], weights, is_staged=True, may_alias=after_own_backward)
                return
            counted = {found for found, weight in zip(all_kinds, weights, strict=True) if weight}
            used = bytes(map(max, zip(*counted, strict=True)))
            for parameter, mine, theirs in zip(self._parameters, kinds, used, strict=True):
                if mine and not theirs:  # only a dummy batch used it
                    parameter.grad = None
                elif theirs and parameter.grad is None:
                    zeros = torch.zeros_like(parameter)
                    parameter.grad = zeros.to_sparse(1) if theirs == SPARSE else zeros
            self._reduce(used, weights, is_staged=False, may_alias=after_own_backward)

    def _stage(self, kinds: bytes) -> None:
        """Prepare the reduction early, in the hope that all ranks used the same parameters."""

    def _reduce(self, used: bytes, weights: list[float], is_staged: bool, may_alias: bool) -> None:
        """All-reduce over the process group, which takes every kind of gradient."""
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

    def _all_gather_status(
        self, phase: Phase, kinds: bytes = b""
    ) -> tuple[list[float], list[bytes]]:
        """A barrier that checks that all ranks are in the same phase of the same step.

        It carries the step log's metrics, and returns each rank's weight and gradient ``kinds``.
        """
        log, num_parameters = self._context.step_log, len(self._parameters)
        metrics = log.serialize_unsent(may_block=phase is not Phase.DDP_BACKWARD)
        header = _STATUS.pack(phase.value, self._step, self._count, log.wants_stop, len(metrics))
        padded = metrics[:_METRICS_BYTES].ljust(_METRICS_BYTES, b"\0")
        messages = self._all_gather_bytes(header + kinds.ljust(num_parameters, b"\0") + padded)
        phases, steps, counts, stops, sizes = zip(*map(_STATUS.unpack_from, messages), strict=True)
        for rank, (other_phase, other_step) in enumerate(zip(phases, steps, strict=True)):
            if (other_phase, other_step) != (phase.value, self._step):
                raise RunError(
                    f"The workers are out of step: worker {self._context.comm.rank} "
                    f"{_DESCRIPTIONS[phase]} step {self._step}, while worker {rank} "
                    f"{_DESCRIPTIONS[Phase(other_phase)]} step {other_step}. Every worker must "
                    "take the same batches, and run backward equally often in each."
                )
        if max(sizes) > _METRICS_BYTES:
            by_rank = self._context.comm.gather(metrics)
        else:
            by_rank = [m[-_METRICS_BYTES:][:size] for m, size in zip(messages, sizes, strict=True)]
        log.receive(by_rank, any(stops))
        all_kinds = [message[_STATUS.size : -_METRICS_BYTES] for message in messages]
        return gradient_weights(counts, self._is_sum), all_kinds


def parameters_to_sync(models: Sequence[nn.Module], extra: Sequence[Tensor]) -> list[Tensor]:
    parameters = [*nn.ModuleList(models).parameters(), *extra]
    if any(map(nn.parameter.is_lazy, parameters)):
        raise ArgumentError(
            "model_creator returned a model with lazy parameters, which several workers cannot "
            "share. Run one forward pass inside the creator."
        )
    return parameters


def gradient_weights(counts: Sequence[float], is_sum: bool) -> list[float]:
    """Each rank's factor in the sum of the gradients."""
    total = sum(counts)
    if not total:
        return [1 / len(counts)] * len(counts)
    return [float(count > 0) if is_sum else count / total for count in counts]


def scale_(tensor: Tensor, weight: float) -> Tensor:
    # A gradient of weight zero may hold NaN, which multiplying by zero would keep.
    return tensor.mul_(weight) if weight else tensor.zero_()


def _sum_over_group(tensor: Tensor, weight: float, group: Any) -> Tensor:
    with blame_peers():
        dist.all_reduce(scale_(tensor, weight), group=group)
    return tensor


def _hook_even_if_frozen(
    parameter: Tensor, hook: Callable[[Tensor], None]
) -> torch.utils.hooks.RemovableHandle:
    """A frozen parameter may be unfrozen later, but torch hooks only trainable ones."""
    was_trainable = parameter.requires_grad
    handle = parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(was_trainable)
    return handle


def _call_when_backward_ends(callback: Callable[[], None]) -> None:
    # Private torch API, with no public equivalent. DDP and FSDP make the same call.
    torch.autograd.Variable._execution_engine.queue_callback(callback)
