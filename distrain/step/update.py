"""From a loss to new weights: backward, accumulation, the checks, clipping and the update."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from distrain.context import Components, WorkerContext
from distrain.distributed.communicator import HostCopy
from distrain.errors import ArgumentError
from distrain.fast_paths.fused_optimizer import FusedOptimizers, FusedUpdate
from distrain.optimizers import parameters_of, zero_grad
from distrain.step.accumulation import Accumulation
from distrain.step.direct_steps import DirectSteps
from distrain.step.ema import WeightAverage
from distrain.step.monitor import StepMonitor
from distrain.step.precision import Precision, rescale
from distrain.step.schedulers import SchedulerStepper
from distrain.step.transaction import StepTransaction


@dataclass(slots=True)
class Update:
    """One update of some optimizers together, on its way from ``check`` to ``apply``."""

    optimizers: Sequence[Optimizer]
    parameters: Sequence[Tensor]
    kernels: list[FusedUpdate | None]
    is_allowed: bool = True
    overflow: Tensor | None = None  # on the device, if the host has not looked: 1.0 forbids it


class Updater:
    """Owns all that an update moves besides the weights: loss scale, average and schedulers."""

    def __init__(
        self, context: WorkerContext, components: Components, transaction: StepTransaction
    ) -> None:
        settings = context.settings
        self._context, self._optimizers = context, components.optimizers
        self._transaction, self._is_on_gpu = transaction, context.device.type == "cuda"
        self.precision = Precision(settings.precision_name, context.device)
        self.monitor = StepMonitor(context)
        decay = settings.ema_decay
        self.ema = None if decay is None else WeightAverage(decay, components.models)
        self.direct_steps = DirectSteps(context, self, transaction, components.optimizers)
        # Its hooks come after those of `direct_steps`.
        self.fused = FusedOptimizers(components.optimizers if settings.fast_paths else [])
        self.schedulers = SchedulerStepper(components.schedulers, settings.scheduler_step_freq)
        self.num_updates = self.num_skipped_steps = 0  # in the latest call of train
        self.last_lr = self.current_lr()
        self.is_half_applied = False  # whether an optimizer's step has begun, and not returned
        self.is_stepping = self.is_evaluating = self.is_in_backward = False
        self._accumulation = Accumulation()
        # With whether the loss is a sum, and whether that is already over all ranks.
        self._accumulated: dict[tuple[Optimizer, ...], tuple[bool, bool]] = {}

    @property
    def is_fully_updated(self) -> bool:
        batch = self._transaction.batch
        return (batch.updated | batch.skipped).issuperset(self._optimizers)

    @property
    def is_step_done(self) -> bool:
        """Whether the batch at hand has finished its step. An operator's own update does, too."""
        batch = self._transaction.batch
        is_last = batch.ends_step or batch.local is None or bool(batch.updated or batch.skipped)
        return is_last and not self._accumulated

    def current_lr(self) -> float | None:
        lr = self._optimizers[0].param_groups[0].get("lr")
        return None if lr is None else float(lr)

    def begin_call(self, log_every: int | None) -> None:
        self.num_updates = self.num_skipped_steps = 0
        self.is_half_applied = False
        self.monitor.begin_call(self._transaction.position, log_every)
        self.schedulers.begin_call()

    def backward(self, loss: Tensor, count: float | Tensor | None, is_sum: bool = False) -> None:
        """Backpropagate a sum, or a mean over ``count`` items: by default the batch's samples.

        A count is left as a tensor only where it has no other to be weighed against.
        """
        self.is_in_backward = True
        try:
            self._backward(loss, None if isinstance(count, Tensor) else count, is_sum)
        finally:
            self.is_in_backward = False

    def _backward(self, loss: Tensor, count: float | None, is_sum: bool) -> None:
        transaction = self._transaction
        transaction.confirm()  # the step before: by now the device has this forward pass to do
        batch, strategy = transaction.batch, transaction.strategy
        default = batch.num_samples if batch.is_for_training else 1
        count = default if count is None or not default else count  # a dummy batch weighs nothing
        if count and not (self.is_evaluating or self.direct_steps.needs_closure):
            loss = self.monitor.check_loss(loss, transaction.step_number)
        with self._context.timers.record("backward"):
            loss, count = strategy.balance(loss, count, is_sum)
            loss = self.precision.scale(loss)
            if not self._accumulates():
                strategy.backward(loss, count, is_sum)
                return
            if batch.awaits_step and batch.weight != (count, is_sum):
                raise ArgumentError(
                    "With accumulate_batches or micro_batch_size, all calls of self.backward "
                    "before a self.step must have the same count."
                )
            if batch.is_accumulated and batch.is_micro_batch:
                raise ArgumentError(
                    "train_batch calls self.backward after self.step, which with micro_batch_size "
                    "has not yet updated the weights. Make all backward passes first, or use "
                    "smaller batches in place of micro_batch_size."
                )
            if count and transaction.has_micro_batches and strategy.may_accumulate_in_place():
                loss = loss * self._accumulation.lend(
                    parameters_of(self._optimizers), count, is_sum
                )
            upcoming = None
            if batch.ends_step and strategy.is_syncing:
                parameters = parameters_of(self._optimizers)
                upcoming = self._accumulation.preview(parameters, count, is_sum)
            strategy.backward_to_accumulate(loss, count, is_sum, upcoming)
            batch.weight, batch.awaits_step = (count, is_sum), True

    def accumulate(self, optimizers: Sequence[Optimizer]) -> bool:
        """In a step of several batches, put this one's gradients aside. Return if more follow."""
        if not self._accumulates():
            return False
        batch, strategy = self._transaction.batch, self._transaction.strategy
        is_unweighed = batch.is_micro_batch and batch.weight is None
        if is_unweighed and any(p.grad is not None for p in parameters_of(optimizers)):
            raise ArgumentError(
                "With micro_batch_size, call self.backward(loss) in place of loss.backward(), so "
                "that each micro-batch gets its weight."
            )
        count, is_sum = batch.weight or batch.plain_weight or (batch.num_samples, False)
        # A plain backward pass has left the sum over all ranks on each, also after a dummy batch.
        is_reduced = is_sum and batch.weight is None and strategy.is_syncing
        count = max(count, 1) if is_reduced else count
        count = strategy.accumulation_count(count)
        self._accumulation.add(parameters_of(optimizers), count, is_sum)
        self._accumulated[tuple(optimizers)] = is_sum, is_reduced
        batch.awaits_step, batch.is_accumulated = False, True
        return not batch.ends_step

    def finish_gradients(self, optimizers: Sequence[Optimizer]) -> Sequence[Tensor]:
        """Leave in ``.grad`` those of the whole step, over all ranks. Return the parameters."""
        parameters, strategy = parameters_of(optimizers), self._transaction.strategy
        if self._accumulated and (key := tuple(optimizers)) in self._accumulated:
            is_sum, is_reduced = self._accumulated.pop(key)
            count = self._accumulation.release(parameters, is_sum)
            strategy.all_reduce_gradients(parameters, count, is_sum and not is_reduced)
        else:
            strategy.sync_changed_gradients(parameters)
        return parameters

    def check(self, optimizers: Sequence[Optimizer], parameters: Sequence[Tensor]) -> Update:
        """Unscale the gradients, and find out whether an overflow or ``on_nan`` forbids them."""
        strategy = self._transaction.strategy
        update = Update(optimizers, parameters, list(map(self.fused.prepare, optimizers)))
        is_scaled = self.precision.are_gradients_scaled and any(
            p.grad is not None for p in parameters
        )
        if is_scaled:
            self._unscale(update)
        step = self._transaction.step_number
        if self._context.settings.on_nan == "skip" and self._may_learn_late(update):
            update.overflow = self.monitor.veto(strategy, parameters, step, update.overflow)
            self._restore_spoilt_buffers(update.overflow)
        elif update.is_allowed:
            update.is_allowed = self.monitor.allows_update(strategy, parameters, step, is_scaled)
        return update

    def clip(self, update: Update) -> None:
        if update.is_allowed and (max_norm := self._context.settings.clip_grad_norm) is not None:
            self._transaction.strategy.clip_grad_norm(update.parameters, max_norm)

    def apply(self, update: Update) -> None:
        """Make or skip the update, and clear the gradients."""
        strategy, optimizers = self._transaction.strategy, update.optimizers
        if self.ema is not None:
            self.ema.prepare(update.parameters)
        strategy.agree_on_update(optimizers if update.is_allowed else [])
        if not update.is_allowed:
            zero_grad(optimizers)
            self.note_skip(optimizers)
            return
        if None in update.kernels:
            strategy.wait_for_reduction()
        veto = strategy.failure_flag()
        if update.overflow is not None:
            veto = update.overflow if veto is None else torch.maximum(veto, update.overflow)
        self._run(optimizers, update.kernels, veto)
        if veto is None:
            self.count_update(optimizers)
        else:
            self._settle_later(update)

    def step(self, optimizers: Sequence[Optimizer]) -> bool:
        """All that follows an operator's own ``backward``. Return whether it has updated."""
        return not self.accumulate(optimizers) and self._update(optimizers)

    def own_step(self, optimizer: Optimizer) -> bool:
        """An operator's ``self.step``."""
        self._rescale([optimizer], is_scaling=True)
        return self.step([optimizer])

    @contextmanager
    def scaled_gradients(self) -> Iterator[None]:
        """Wraps an operator's ``self.backward``. Outside it, the operator sees true gradients."""
        self._rescale(self._optimizers, is_scaling=True)
        yield
        self._rescale(self._optimizers, is_scaling=False)

    def flush(self) -> None:
        """A step is ending: update with the gradients that an operator has left accumulated."""
        for optimizers in list(self._accumulated):
            self._update(optimizers)

    def step_schedulers(self) -> None:
        """If they are due, once the step has made its updates. A skipped optimizer's waits."""
        batch = self._transaction.batch
        if batch.steps_schedulers:
            batch.steps_schedulers = False
            self.schedulers.step(waiting=batch.skipped)

    def end_step(self) -> None:
        if not self._transaction.has_pending_update:
            self.precision.update_scale()
        self.schedulers.end_step(self.num_updates)
        self.fused.switch_off()  # in case optimizer.step() raised

    def discard(self) -> None:
        """Forget the gradients of a step that is rolled back."""
        self._accumulation, self._accumulated = Accumulation(), {}
        self.precision.forget_overflows()
        self.end_step()

    def finish_doubtful_update(self) -> None:
        """Another rank has made it. This one's weights catch up; the rest must come from there."""
        if optimizers := self._transaction.strategy.take_doubtful_update():
            self._run(optimizers, [None] * len(optimizers), None)
            self.count_update(optimizers)

    def note_update(self, optimizer: Optimizer) -> None:
        batch, self.is_half_applied = self._transaction.batch, False
        batch.updated.add(optimizer)
        batch.num_updates += 1

    def count_update(self, optimizers: Sequence[Optimizer]) -> None:
        self.num_updates += 1
        if self.ema is not None:
            self.ema.update(parameters_of(optimizers))

    def count_step(self, is_skipped: bool) -> None:
        self.num_skipped_steps += is_skipped
        self.monitor.count_step(is_skipped)

    def note_skip(self, optimizers: Sequence[Optimizer]) -> None:
        transaction, may_be_spoilt = self._transaction, self._context.settings.on_nan == "skip"
        transaction.batch.skipped.update(optimizers)
        # A batch with NaN may have spoilt BatchNorm's statistics too.
        if may_be_spoilt and transaction.start and not transaction.buffers.are_finite():
            transaction.start.buffers.restore()

    def close(self) -> None:
        self.schedulers.close()
        self.fused.close()
        self.direct_steps.close()

    def _accumulates(self) -> bool:
        return self._transaction.accumulates and self._transaction.batch.local is not None

    def _update(self, optimizers: Sequence[Optimizer]) -> bool:
        parameters = self.finish_gradients(optimizers)
        with self._context.timers.record("optimizer"):
            update = self.check(optimizers, parameters)
            self.clip(update)
            self.apply(update)
        return update.is_allowed

    def _rescale(self, optimizers: Sequence[Optimizer], is_scaling: bool) -> None:
        if self.precision.are_gradients_scaled:
            parameters = self._transaction.strategy.local_parameters(parameters_of(optimizers))
            rescale(parameters, self.precision.factor(is_scaling))

    def _may_learn_late(self, update: Update) -> bool:
        """Whether nothing on the host depends on a skip, and the kernels can make it alone."""
        transaction, device = self._transaction, self._context.device
        if not (self._is_on_gpu and transaction.strategy.is_default_step):
            return False
        policy = self._context.settings.on_nan
        if policy == "raise" or (policy == "skip" and transaction.buffers.has_constants):
            return False
        return None not in update.kernels and all(p.device == device for p in update.parameters)

    def _restore_spoilt_buffers(self, veto: Tensor) -> None:
        """As ``note_skip`` does, but on the device."""
        transaction = self._transaction
        if transaction.buffers and transaction.start is not None:
            transaction.buffers.restore_if_spoilt(transaction.start.buffers, veto)

    def _unscale(self, update: Update) -> None:
        strategy = self._transaction.strategy
        parameters = strategy.local_parameters(update.parameters)
        if self._may_learn_late(update):
            update.overflow = self.precision.unscale(parameters)
            return
        strategy.wait_for_reduction()  # a failure must not pass for an overflow
        has_overflowed = bool(self.precision.unscale(parameters))
        if strategy.any_shard(has_overflowed):
            if not has_overflowed:
                self.precision.note_overflow()
            update.is_allowed = False
            self.monitor.on_overflow(strategy)

    def _run(
        self,
        optimizers: Sequence[Optimizer],
        kernels: Sequence[FusedUpdate | None],
        veto: Tensor | None,
    ) -> None:
        self.is_stepping = True
        try:
            for optimizer, kernel in zip(optimizers, kernels, strict=True):
                self.is_half_applied = True
                if kernel is None:
                    with self._transaction.strategy.updating(optimizer):
                        optimizer.step()
                else:
                    kernel(veto)
                    self.note_update(optimizer)
        finally:
            self.is_stepping = False
        zero_grad(optimizers)

    def _settle_later(self, update: Update) -> None:
        transaction, batch = self._transaction, self._transaction.batch
        steps_schedulers, batch.steps_schedulers = batch.steps_schedulers, False
        overflow = None if update.overflow is None else HostCopy(update.overflow)
        arguments = (update.optimizers, overflow, transaction.step_number, steps_schedulers)
        transaction.await_confirmation(partial(self._settle, *arguments))

    def _settle(
        self,
        optimizers: Sequence[Optimizer],
        overflow: HostCopy | None,
        step: int,
        steps_schedulers: bool,
    ) -> None:
        self.precision.update_scale()
        is_skipped = overflow is not None and bool(overflow.wait().item())
        self.count_step(is_skipped)
        if is_skipped:
            self.monitor.on_late_skip(step, is_overflow=self.precision.are_gradients_scaled)
            return
        self.count_update(optimizers)
        if steps_schedulers:
            self.schedulers.step()
            if self._transaction.step_number > step:
                self.last_lr = self.current_lr()
