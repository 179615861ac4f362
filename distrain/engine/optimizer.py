"""From a loss to new weights: loss scaling, accumulation, clipping and the update."""

import warnings
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from distrain.context import WorkerContext
from distrain.data.reader import Position
from distrain.engine.accumulation import Accumulation
from distrain.engine.monitor import StepMonitor
from distrain.engine.precision import Precision
from distrain.engine.step import StepState
from distrain.errors import ArgumentError, RunError
from distrain.fast_paths.fused_optimizer import FusedOptimizers, only_reads_gradients
from distrain.parallel import ParallelStrategy
from distrain.parallel.strategy import UpcomingReduction


class Outcome(Enum):
    UPDATED = auto()
    QUEUED = auto()  # the device will update, unless the reduction has failed
    SKIPPED = auto()  # the gradients overflowed, or on_nan has said so
    DEFERRED = auto()  # the gradients were added to the accumulation


class DoubtfulUpdate(NamedTuple):
    """An update that was ready when contact was lost. Other ranks may or may not have made it."""

    optimizers: Sequence[Optimizer]  # none, if it was to be skipped
    gradients: dict[Tensor, Tensor | None]


class OptimizerStep:
    """Owns the loss scale, the accumulation and the monitor. It only reads a ``StepState``."""

    def __init__(self, context: WorkerContext, optimizers: Sequence[Optimizer]) -> None:
        self._context, self._optimizers = context, optimizers
        self.monitor = StepMonitor(context)
        self.precision = Precision(context.settings.precision_name, context.device)
        self.accumulation = Accumulation()
        self.fused = FusedOptimizers(optimizers if context.settings.fast_paths else [])
        self.is_stepping = self._has_warned = False
        self.in_doubt: DoubtfulUpdate | None = None

    def begin_batch(self, position: Position, is_last: bool) -> tuple[bool, bool]:
        """Return whether the batch's gradients are accumulated, and whether it is the last such."""
        self.accumulation.begin_batch(position)
        size, done = self._context.settings.accumulate_batches, self.accumulation.num_batches
        return size > 1 or done > 0, is_last or done + 1 >= size

    def backward(
        self,
        strategy: ParallelStrategy,
        step: StepState,
        loss: Tensor,
        count: float,
        is_sum: bool,
    ) -> tuple[float, bool] | None:
        """Return the count and ``is_sum`` with which to accumulate, if the gradients await that."""
        with self._context.timers.record("backward"):
            loss, count = strategy.balance(loss, count, is_sum)
            loss = self.precision.scale(loss)
            if not step.accumulates:
                strategy.backward(loss, count, is_sum)
                return None
            if step.awaits_step and step.weight != (count, is_sum):
                raise ArgumentError(
                    "With accumulate_batches, all calls of self.backward before a self.step must "
                    "have the same count."
                )
            if strategy.is_sharded:  # where local gradients would be whole ones
                strategy.backward(loss, count, is_sum)
                return count, is_sum
            is_due = step.ends_accumulation and strategy.is_syncing
            strategy.backward_locally(loss, self._upcoming(count, is_sum) if is_due else None)
            return count, is_sum

    def step(
        self,
        strategy: ParallelStrategy,
        step: StepState,
        optimizers: Sequence[Optimizer],
        steps: range,
        on_update: Callable[[Optimizer], None],
    ) -> Outcome:
        """Unscale, clip, update and clear the gradients, or add them to the accumulation.

        ``steps`` are those that the gradients come from. ``on_update`` stands in for the post-step
        hook where ``optimizer.step()`` is bypassed.
        """
        parameters = parameters_of(optimizers)
        if step.accumulates:
            count, is_sum = step.weight or (step.num_samples, False)
            count = strategy.accumulation_count(count)
            total = self.accumulation.count(parameters) + count
            add_factor, release_factor = self._factors(count, total, is_sum)
            self.accumulation.add(parameters, count, add_factor)
            if not step.ends_accumulation:
                return Outcome.DEFERRED
            self.accumulation.release(parameters, release_factor)
            strategy.all_reduce_gradients(parameters, total, is_sum)
        else:
            strategy.sync_changed_gradients(parameters)
        with self._context.timers.record("optimizer"):
            if self.precision.are_gradients_scaled:  # a failure must not pass for an overflow
                strategy.wait_for_reduction()
            if not (is_allowed := self.precision.unscale(parameters, strategy)):
                self.monitor.on_overflow(strategy)
            is_allowed = is_allowed and self.monitor.allows_update(strategy, parameters, steps)
            if is_allowed and (max_norm := self._context.settings.clip_grad_norm) is not None:
                strategy.clip_grad_norm(parameters, max_norm)
            if strategy.is_sharded:
                self.agree_on_update(strategy, optimizers if is_allowed else [])
            outcome = Outcome.SKIPPED
            if is_allowed:
                outcome = self._update(strategy, optimizers, on_update)
            self.zero_grad(optimizers)
        return outcome

    def agree_on_update(self, strategy: ParallelStrategy, optimizers: Sequence[Optimizer]) -> None:
        """Wait until all ranks have their gradients, so that all shards are updated or none.

        A rank that loses contact here keeps its gradients, in case the others have gone ahead.
        """
        strategy.wait_for_reduction()
        try:
            strategy.agree_on_update()
        except RunError:
            gradients = {parameter: parameter.grad for parameter in parameters_of(optimizers)}
            self.in_doubt = DoubtfulUpdate(optimizers, gradients)
            raise

    def finish_doubtful_update(self, strategy: ParallelStrategy) -> Sequence[Optimizer]:
        """Another rank has made it. Returns the optimizers that have now stepped."""
        assert self.in_doubt is not None
        (optimizers, gradients), self.in_doubt = self.in_doubt, None
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        self._update_shards(strategy, optimizers)
        self.zero_grad(optimizers)
        return optimizers

    def step_with_closure(self, optimizers: Sequence[Optimizer], closure: Any) -> None:
        settings = self._context.settings
        conflicts = {
            "another optimizer": len(optimizers) > 1,
            "fp16": settings.precision_name == "fp16",
            "accumulate_batches": settings.accumulate_batches > 1,
            "clip_grad_norm": settings.clip_grad_norm is not None,
        }
        if any(conflicts.values()):
            raise ArgumentError(
                "An optimizer whose step needs a closure, such as LBFGS, cannot be combined with "
                f"{' or '.join(name for name, is_on in conflicts.items() if is_on)}."
            )
        optimizers[0].step(closure)
        self.zero_grad(optimizers)

    def zero_grad(self, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in optimizers:
            if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
                optimizer.zero_grad()
                continue
            for group in optimizer.param_groups:  # what torch does, without its costly wrappers
                for parameter in group["params"]:
                    parameter.grad = None

    def only_reads(self, optimizers: Sequence[Optimizer]) -> bool:
        """Whether the optimizers are sure neither to write to the gradients nor to keep them."""
        return all(map(only_reads_gradients, optimizers))

    def count_batch(self, step: StepState) -> None:
        is_open = step.deferred or not (step.ends_accumulation or step.num_updates)
        self.accumulation.end_batch(is_open=bool(is_open))

    def end_batch(self) -> None:
        self.precision.end_batch()
        self.fused.switch_off()  # in case optimizer.step() raised

    def set_accumulation(self, accumulation: Accumulation) -> None:
        self.accumulation = accumulation

    def check_direct_step(self, step: StepState) -> None:
        """Raise or warn if the operator calls ``optimizer.step()`` where it needs ``self.step``."""
        if self.precision.are_gradients_scaled or step.awaits_step:
            raise ArgumentError(
                "With fp16 or accumulate_batches, self.backward(loss) leaves gradients that are "
                "not ready for use. Call self.step(optimizer) in place of optimizer.step()."
            )
        settings = self._context.settings
        bypassed = {
            "fp16's loss scaling": settings.precision_name == "fp16",
            "accumulate_batches": settings.accumulate_batches > 1,
            "clip_grad_norm": settings.clip_grad_norm is not None,
        }
        if any(bypassed.values()) and not self._has_warned and self._context.comm.rank == 0:
            self._has_warned = True
            warnings.warn(
                f"The operator calls optimizer.step() itself, which bypasses "
                f"{' and '.join(name for name, is_on in bypassed.items() if is_on)}. "
                "Use self.backward(loss) and self.step(optimizer).",
                stacklevel=1,
            )

    def check_closure(self) -> None:
        if (policy := self._context.settings.on_nan) != "warn":
            raise ArgumentError(
                f'on_nan="{policy}" cannot look at gradients that a closure computes inside '
                "optimizer.step()."
            )

    def close(self) -> None:
        self.fused.close()

    def _factors(self, count: float, total: float, is_sum: bool) -> tuple[float, float]:
        """For a batch's gradients on their way into the accumulation, and for its sum."""
        scale = self.precision.current_scale()
        return (1 if is_sum else count) / scale, scale / (1 if is_sum else total or 1)

    def _upcoming(self, count: float, is_sum: bool) -> UpcomingReduction:
        total = self.accumulation.count(parameters_of(self._optimizers)) + count
        add_factor, release_factor = self._factors(count, total, is_sum)
        preview = partial(
            self.accumulation.preview,
            add_factor=add_factor if count else 0,
            release_factor=release_factor,
        )
        return UpcomingReduction(total, is_sum, preview)

    def _update(
        self,
        strategy: ParallelStrategy,
        optimizers: Sequence[Optimizer],
        on_update: Callable[[Optimizer], None],
    ) -> Outcome:
        if strategy.is_sharded:
            self._update_shards(strategy, optimizers)
            return Outcome.UPDATED
        kernels = [self.fused.prepare(optimizer) for optimizer in optimizers]
        if None in kernels:
            strategy.wait_for_reduction()
        has_failed = strategy.failure_flag()
        self.is_stepping = True
        try:
            for optimizer, kernel in zip(optimizers, kernels, strict=True):
                if kernel is None:
                    optimizer.step()
                else:
                    kernel(has_failed)
                    on_update(optimizer)
        finally:
            self.is_stepping = False
        return Outcome.UPDATED if has_failed is None else Outcome.QUEUED

    def _update_shards(self, strategy: ParallelStrategy, optimizers: Sequence[Optimizer]) -> None:
        self.is_stepping = True
        try:
            for optimizer in optimizers:
                with strategy.updating(optimizer):
                    optimizer.step()
        finally:
            self.is_stepping = False


def parameters_of(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    listed = [p for o in optimizers for group in o.param_groups for p in group["params"]]
    return listed if len(optimizers) == 1 else list({id(p): p for p in listed}.values())
