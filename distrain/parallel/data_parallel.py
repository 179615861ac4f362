"""What DDP and shared memory have in common: gradient hooks, buffers, and checks of the ranks."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from distrain.context import WorkerContext
from distrain.errors import ArgumentError
from distrain.optimizers import parameters_of
from distrain.parallel import cross_rank, replicas
from distrain.parallel.buffers import Buffers
from distrain.parallel.gradients import (
    UNUSED,
    agree_on_used,
    gradient_weights,
    kinds_of,
    reduce_one_by_one,
)
from distrain.parallel.status import AllGather, Phase, Status, StatusExchange
from distrain.parallel.strategy import StepInfo, Strategy, UpcomingReduction

_CHECKED_STEPS = (1, 4, 16)  # after `connect`


class _AfterBackward(NamedTuple):
    random_state: tuple[Any, ...]
    gradients: dict[int, tuple[int, int]]  # the id and the version of each


class DataStrategy(Strategy):
    """Owns hooks that all-reduce the gradients of any backward pass, with no model wrapper."""

    _max_buffer_bytes = 16 * 1024  # in a status message, which saves the buffers a broadcast

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        self._parameters: Sequence[Tensor] = ()
        self._hooks: list[RemovableHandle] = []
        self._batchnorm_hooks: list[RemovableHandle] = []
        self._batchnorms: list[nn.Module] = []
        self._ready: set[int] = set()  # parameters with a gradient that is not yet reduced
        self._synced: dict[int, tuple[Tensor, int]] = {}  # reduced gradients, and their versions
        self._aliased: list[tuple[Tensor, Tensor]] | None = None  # None: `.grad` may be no view
        self._is_paused = self._is_own_backward = self._is_sum = False
        self._info, self._count, self._num_steps = StepInfo(0), 1.0, 0
        self._latest_weight = (1.0, False)
        self._are_buffers_synced = self._has_gathered = self._is_balanced = False
        self._after_backward: _AfterBackward | None = None
        self._known_sizes: set[int] = set()  # of the lists of parameters that were checked

    def disconnect(self) -> None:
        self.set_step(StepInfo(self._info.step))
        self.is_syncing, self._ready = False, set()
        while self._hooks:
            self._hooks.pop().remove()

    def set_step(self, info: StepInfo) -> None:
        self._info, self._count, self._synced = info, info.num_samples, {}
        self._are_buffers_synced = self._has_gathered = self._is_balanced = self._is_sum = False
        self._after_backward = None
        while self._batchnorm_hooks:
            self._batchnorm_hooks.pop().remove()
        if not info.num_samples:
            self._batchnorm_hooks = cross_rank.hide_batch_from(self._batchnorms)
        elif self._batchnorms and self._can_weigh_batchnorms() and self._share() != 1:
            self._batchnorm_hooks = cross_rank.weigh_backward_of(self._batchnorms, self._share)

    def weigh(self, count: float, is_sum: bool) -> None:
        self._count, self._is_sum = count, is_sum

    def balance(self, loss: Tensor, count: float, is_sum: bool) -> tuple[Tensor, float]:
        if not self._mixes_ranks() or self._is_paused:
            return loss, count
        own = self._status(Phase.BEFORE_BACKWARD, self._info.num_samples)._replace(num_items=count)
        statuses = self._exchange.on_host(own, may_block=False)
        total, num_real = sum(s.num_items for s in statuses), sum(s.value > 0 for s in statuses)
        self._is_balanced = True
        if not self._info.num_samples:
            return loss * 0, 0
        if is_sum or not total:
            return loss, count
        return loss * (count * num_real / total), total / num_real

    def backward(self, loss: Tensor, count: float, is_sum: bool) -> None:
        default, self._count, self._is_sum = self._count, count, is_sum
        try:
            self._run_backward(loss)
            self._reduce_ready(may_alias=True)
        finally:
            self._count, self._is_sum = default, False

    def backward_to_accumulate(
        self, loss: Tensor, count: float, is_sum: bool, upcoming: UpcomingReduction | None
    ) -> None:
        with self.no_sync():
            self._run_backward(loss)
        if self.is_syncing and not self.is_default_step:
            self._note_backward()

    def may_accumulate_in_place(self) -> bool:
        return self.is_default_step and not self._mixes_ranks()

    def accumulation_count(self, count: float) -> float:
        self._refuse_noise(range(len(self._parameters)))
        return count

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
        self._refuse_unknown(parameters)
        chosen = set(parameters)
        self._ready = {i for i, parameter in enumerate(self._parameters) if parameter in chosen}
        with self._weighted(count, is_sum):
            self._reduce_ready(may_alias=True)

    def sync_changed_gradients(self, parameters: Sequence[Tensor]) -> None:
        self._refuse_unknown(parameters)
        if self.is_default_step or self._is_paused or not self.is_syncing:
            return
        indices = [index for p in parameters if (index := self._index_of.get(p)) is not None]
        # One rank alone may have touched them, as when it logs their norm.
        own = self._status(Phase.UPDATE, any(map(self._is_changed, indices)))
        if not any(status.value for status in self._exchange.on_host(own, may_block=False)):
            return
        # Changes such as clipping leave them equal, and then need no second reduction.
        gradients = [self._parameters[index].grad for index in indices]
        self._ready = {indices[i] for i in replicas.differing(self._context.comm, gradients)}
        self._refuse_noise(sorted(self._ready))
        self._reduce_ready()
        self._note_synced(indices)

    def global_closure(self, closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
        def synced() -> Any:
            loss = closure()
            self.sync_changed_gradients(parameters_of([optimizer]))
            if isinstance(loss, Tensor) and loss.numel() == 1:
                return torch.full_like(loss, self._global_loss(loss.item()))
            return self._global_loss(loss) if isinstance(loss, float) else loss

        return synced if self.is_syncing else closure

    def _global_loss(self, loss: float) -> float:
        """The loss whose gradient the latest backward pass has left on all ranks."""
        count, is_sum = self._latest_weight
        statuses = self._exchange.on_host(
            self._status(Phase.CLOSURE, loss)._replace(num_items=count)
        )
        weights = gradient_weights([status.num_items for status in statuses], is_sum)
        return sum(s.value * weight for s, weight in zip(statuses, weights, strict=True) if weight)

    def all_gather(self, tensor: Tensor, is_dummy: bool) -> Tensor:
        if self.is_syncing:
            self._exchange.on_host(self._status(Phase.GATHER), may_block=False)
        self._has_gathered |= tensor.requires_grad and torch.is_grad_enabled()

        def pending_weight() -> float:  # `balance` has made the weights of all real batches equal
            return float(not is_dummy) if self._is_own_backward else self._info.num_samples

        return cross_rank.all_gather_rows(self._context.comm, tensor, is_dummy, pending_weight)

    @contextmanager
    def _aliasing(self) -> Iterator[None]:
        self._aliased = []
        try:
            yield
        finally:
            # An update clears its gradients, but not those of parameters that no optimizer holds.
            for parameter, view in self._aliased:
                if parameter.grad is view:
                    parameter.grad = view.clone()
            self._aliased = None

    def broadcast_buffers(self, source: int) -> None:
        if not self._are_buffers_synced:
            self._exchange_with_buffers(self._status(Phase.BUFFERS), source)

    def end_step(self, next_step: int) -> bool:
        self.set_step(StepInfo(next_step))
        self._num_steps += 1
        return self._num_steps in _CHECKED_STEPS

    def find_drift(self, step: int, ends_call: bool = False) -> str | None:
        if not self.is_syncing:
            return None
        phase = Phase.END_OF_CALL if ends_call else Phase.REPLICAS
        statuses = self._exchange.on_host(self._status(phase, replicas.digest(self._parameters)))
        if len({status.value for status in statuses}) == 1:
            return None
        return replicas.find_drift(self._context.comm, self._named, step, self.replica_ranks)

    def _attach(
        self, models: Sequence[nn.Module], extra: Sequence[Tensor], buffers: Buffers
    ) -> None:
        self._named = parameters_to_sync(models, extra)
        self._parameters = parameters = list(self._named.values())
        self._index_of = {parameter: index for index, parameter in enumerate(parameters)}
        self._buffers, self._batchnorms = buffers, cross_rank.sync_batchnorms(models)
        packed = buffers.pack()
        size = sum(flat.nbytes for flat in packed)
        fits_status = size <= self._max_buffer_bytes and all(flat.is_cpu for flat in packed)
        fits_status &= not (self._context.comm.is_asynchronous or buffers.has_constants)
        self._exchange = StatusExchange(
            self._context, len(parameters), size * fits_status, self._all_gather_bytes()
        )
        self._devices = list(dict.fromkeys(parameter.device for parameter in parameters))
        for device in self._devices:
            self._context.comm.connect(device)
        # Autograd has a thread for each device, and all ranks must start the buckets in one order.
        hook = self._on_gradient if len(self._devices) < 2 else _one_at_a_time(self._on_gradient)
        self._hooks = [
            hook_even_if_frozen(parameter, partial(hook, index))
            for index, parameter in enumerate(parameters)
            if parameter.is_floating_point() or parameter.is_complex()
        ]
        self.is_syncing = True

    def _all_gather_bytes(self) -> AllGather:
        return self._context.comm.all_gather_bytes

    def _broadcast(self, tensor: Tensor, source: int) -> None:
        self._context.comm.broadcast(tensor, source)

    def _reduce(self, kinds: bytes, may_alias: bool) -> bytes:
        """Reduce the gradients of these ``kinds``. Return the kinds that any rank has."""
        raise NotImplementedError

    @contextmanager
    def _weighted(self, count: float, is_sum: bool) -> Iterator[None]:
        default, self._count, self._is_sum = self._count, count, is_sum
        try:
            yield
        finally:
            self._count, self._is_sum = default, False

    def _mixes_ranks(self) -> bool:
        """Whether backward has collectives of its own."""
        return self._has_gathered or any(layer.training for layer in self._batchnorms)

    def _run_backward(self, loss: Tensor) -> None:
        """Its end is known, although reentrant checkpointing nests backward passes in this one."""
        self._is_own_backward = True
        try:
            loss.backward()
        finally:
            self._is_own_backward = False

    def _on_gradient(self, index: int, _: Tensor) -> None:
        if not self._is_paused:
            self._ready.add(index)
            if not self._is_own_backward:
                _call_when_backward_ends(self._reduce_ready)

    def _reduce_ready(self, may_alias: bool = False) -> None:
        if not self._ready:
            return
        kinds, self._ready = kinds_of(self._parameters, self._ready), set()
        with self._context.timers.record("sync"), torch.no_grad():
            used = self._reduce(kinds, may_alias and self._aliased is not None)
        if not self.is_default_step:
            self._latest_weight = (self._count, self._is_sum)
            self._note_synced([index for index, kind in enumerate(used) if kind != UNUSED])
            self._note_backward()

    def _exchange_after_backward(
        self, own: Status, all_gather: AllGather | None = None
    ) -> list[Status]:
        if self.is_default_step and self._buffers:  # no forward pass follows in this step
            return self._exchange_with_buffers(own, self._info.first_rank, all_gather)
        return self._exchange.on_host(own, all_gather=all_gather)

    def _exchange_with_buffers(
        self, own: Status, source: int, all_gather: AllGather | None = None
    ) -> list[Status]:
        is_source, capacity = self._context.comm.rank == source, self._exchange.buffer_bytes
        raw = self._buffers.to_bytes() if is_source and capacity else b""
        if len(raw) == capacity:  # otherwise a buffer has been resized
            own = own._replace(buffers=raw, value=len(raw))
        if written := self._buffers.constants.written():
            own = own._replace(wrote_constant=True)
        statuses = self._exchange.on_host(own, all_gather=all_gather)
        if any(status.wrote_constant for status in statuses):
            self._buffers.track(set().union(*self._context.comm.all_gather_object(written)))
        if not statuses[source].value:
            self._broadcast_packed_buffers(source)
        elif not is_source:
            self._buffers.load_bytes(statuses[source].buffers)
        self._are_buffers_synced = self.is_default_step
        return statuses

    def _broadcast_packed_buffers(self, source: int) -> None:
        packed = self._buffers.pack()
        for tensor in packed:
            self._broadcast(tensor, source)
        if self._context.comm.rank != source:
            self._buffers.unpack(packed)

    def _agree(self, kinds: bytes, statuses: list[Status]) -> tuple[bytes, list[float]]:
        """The kinds of gradient that the ranks have between them, and each rank's weight."""
        weights = gradient_weights([status.num_items for status in statuses], self._is_sum)
        self._refuse_unbalanced(weights)
        all_kinds = [status.kinds for status in statuses]
        return agree_on_used(self._parameters, kinds, all_kinds, weights), weights

    def _reduce_others(self, used: bytes, weights: list[float]) -> None:
        reduce_one_by_one(self._context.comm, self._parameters, used, weights)

    def _receive(self, parameter: Tensor, result: Tensor, may_alias: bool) -> None:
        if may_alias and self._aliased is not None:
            parameter.grad, self.has_used_gradient_views = result, True
            self._aliased.append((parameter, result))
        else:
            assert parameter.grad is not None
            parameter.grad.copy_(result)

    def _status(self, phase: Phase, value: float = 0.0) -> Status:
        return Status(self._info.step, self._count, value, phase.value)

    def _refuse_unknown(self, parameters: Sequence[Tensor]) -> None:
        if self.is_syncing and len(parameters) not in self._known_sizes:
            if any(p.requires_grad and p not in self._index_of for p in parameters):
                raise ArgumentError(
                    "An optimizer holds a parameter that was made after setup, so the workers "
                    "cannot sync its gradient. Make it in a creator or in TrainingOperator.setup, "
                    "and add it to the optimizer there."
                )
            self._known_sizes.add(len(parameters))

    def _is_changed(self, index: int) -> bool:
        if (gradient := self._parameters[index].grad) is None:
            return False
        synced, version = self._synced.get(index, (None, 0))
        return gradient is not synced or _version_of(gradient) != version

    def _note_synced(self, indices: Sequence[int]) -> None:
        for index in indices:
            if (gradient := self._parameters[index].grad) is not None:
                self._synced[index] = (gradient, _version_of(gradient))

    def _note_backward(self) -> None:
        gradients = {i: p.grad for i, p in enumerate(self._parameters) if p.grad is not None}
        marks = {index: (id(g), _version_of(g)) for index, g in gradients.items()}
        self._after_backward = _AfterBackward(_random_state(self._context.device), marks)

    def _refuse_noise(self, indices: Sequence[int]) -> None:
        """These gradients are about to be averaged, which would shrink noise that was added."""
        noted = self._after_backward
        if not (noted and indices) or noted.random_state == _random_state(self._context.device):
            return
        for index in indices:
            gradient, mark = self._parameters[index].grad, noted.gradients.get(index)
            if mark and gradient is not None and mark != (id(gradient), _version_of(gradient)):
                raise ArgumentError(
                    f"After backward, the operator draws random numbers and changes the gradient "
                    f"of `{list(self._named)[index]}`. Each worker draws its own, so averaging "
                    "would shrink that noise. Draw it alike on all, as from "
                    "torch.Generator(self.device).manual_seed(self.global_step). A term from the "
                    "worker's own batch belongs in the loss, or before the backward pass."
                )

    def _share(self) -> float:
        """This rank's weight in a plain backward pass, where equal batches have 1."""
        if self._is_own_backward or self._is_paused:  # `balance` has put it on the loss
            return 1.0
        return self._info.num_samples * self._context.comm.size / self._info.expected_count

    def _can_weigh_batchnorms(self) -> bool:
        settings, is_own_step = self._context.settings, not self.is_default_step
        is_plain = not settings.compile and settings.accumulate_batches == 1
        return is_plain and is_own_step and self._info.is_batch and not self._info.is_micro_batch

    def _refuse_unbalanced(self, weights: list[float]) -> None:
        is_unbalanced = not self._is_balanced and any(layer.training for layer in self._batchnorms)
        if is_unbalanced and len(set(weights) - {0}) > 1 and not self._can_weigh_batchnorms():
            raise ArgumentError(cross_rank.UNBALANCED)


def parameters_to_sync(models: Sequence[nn.Module], extra: Sequence[Tensor]) -> dict[str, Tensor]:
    named: dict[str, Tensor] = dict(nn.ModuleList(models).named_parameters())
    if len(models) == 1:
        named = {name.removeprefix("0."): parameter for name, parameter in named.items()}
    named |= {f"parameter {index} outside the models": p for index, p in enumerate(extra)}
    if any(map(nn.parameter.is_lazy, named.values())):
        raise ArgumentError(
            "model_creator returned a model with lazy parameters, which several workers cannot "
            "share. Run one forward pass inside the creator."
        )
    return named


def hook_even_if_frozen(parameter: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """A frozen parameter may be unfrozen later, but torch hooks only trainable ones."""
    was_trainable = parameter.requires_grad
    handle = parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(was_trainable)
    return handle


def _one_at_a_time(hook: Callable[[int, Tensor], None]) -> Callable[[int, Tensor], None]:
    lock = threading.Lock()

    def locked(index: int, parameter: Tensor) -> None:
        with lock:
            hook(index, parameter)

    return locked


def _random_state(device: torch.device) -> tuple[Any, ...]:
    """Of the global generators that fill tensors. Each rank has its own."""
    on_gpu = (
        torch.cuda.default_generators[device.index].get_offset() if device.type == "cuda" else 0
    )
    numpy: Any = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), on_gpu, numpy[1].tobytes(), numpy[2]


def _call_when_backward_ends(callback: Callable[[], None]) -> None:
    # Private torch API, with no public equivalent. DDP and FSDP make the same call.
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _version_of(tensor: Tensor) -> int:
    return tensor._version  # private torch API: it counts the changes in place
