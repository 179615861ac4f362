"""From a loss to new weights: loss scaling, accumulation, clipping and the update."""

import warnings
from collections.abc import Sequence
from enum import Enum, auto

from torch import Tensor
from torch.optim import Optimizer

from distrain.context import WorkerContext
from distrain.data.reader import Position
from distrain.engine.accumulation import Accumulation
from distrain.engine.precision import Precision
from distrain.engine.step import StepState
from distrain.errors import ArgumentError
from distrain.fast_paths.fused_optimizer import FusedOptimizers, only_reads_gradients
from distrain.parallel import ParallelStrategy


class Outcome(Enum):
    UPDATED = auto()
    SKIPPED = auto()  # the gradients overflowed
    DEFERRED = auto()  # the gradients were added to the accumulation


class OptimizerStep:
    """Owns the loss scale and the accumulated gradients. It only reads a ``StepState``."""

    def __init__(self, context: WorkerContext, optimizers: Sequence[Optimizer]) -> None:
        self._context = context
        self.precision = Precision(context.settings.precision_name, context.device)
        self.accumulation = Accumulation()
        self.fused = FusedOptimizers(optimizers if context.settings.fast_paths else [])
        self._is_stepping = self._has_warned = False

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
        count: float | None,
        is_sum: bool,
    ) -> tuple[float, bool] | None:
        """Return the count and ``is_sum`` with which to accumulate, if the gradients await that."""
        with self._context.timers.record("backward"):
            if not step.accumulates:
                strategy.backward(self.precision.scale(loss), count, is_sum)
                return None
            weight = (step.num_samples if count is None or not step.num_samples else count, is_sum)
            if step.awaits_step and step.weight != weight:
                raise ArgumentError(
                    "With accumulate_batches, all calls of self.backward before a self.step must "
                    "have the same count."
                )
            with strategy.no_sync():
                self.precision.scale(loss).backward()
            return weight

    def step(
        self, strategy: ParallelStrategy, step: StepState, optimizers: Sequence[Optimizer]
    ) -> Outcome:
        """Unscale, clip, update and clear the gradients, or add them to the accumulation."""
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        parameters = list(dict.fromkeys(p for group in groups for p in group["params"]))
        if step.accumulates:
            count, is_sum = step.weight or (step.num_samples, False)
            scale = self.precision.current_scale()
            self.accumulation.add(parameters, count, (1 if is_sum else count) / scale)
            if not step.ends_accumulation:
                return Outcome.DEFERRED
            total = self.accumulation.count(parameters)
            self.accumulation.release(parameters, scale / (1 if is_sum else total or 1))
            strategy.all_reduce_gradients(parameters, total, is_sum)
        with self._context.timers.record("optimizer"):
            if is_finite := self.precision.unscale(parameters):
                if (max_norm := self._context.settings.clip_grad_norm) is not None:
                    strategy.clip_grad_norm(parameters, max_norm)
                self._update(optimizers)
            self.zero_grad(optimizers)
        return Outcome.UPDATED if is_finite else Outcome.SKIPPED

    def zero_grad(self, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in optimizers:
            if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
                optimizer.zero_grad()
                continue
            for group in optimizer.param_groups:  # what torch does, without its costly wrappers
                for parameter in group["params"]:
                    parameter.grad = None

    def only_reads(self, optimizers: Sequence[Optimizer]) -> bool:
        """Whether ``step`` is sure not to write to the gradients."""
        settings = self._context.settings
        is_written = settings.clip_grad_norm or settings.precision_name == "fp16"
        return not is_written and all(map(only_reads_gradients, optimizers))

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
        if self._is_stepping:
            return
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

    def close(self) -> None:
        self.fused.close()

    def _update(self, optimizers: Sequence[Optimizer]) -> None:
        self._is_stepping = True
        try:
            for optimizer in optimizers:
                optimizer.step()
        finally:
            self._is_stepping = False
