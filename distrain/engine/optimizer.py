"""From a loss to new weights: precision, gradient sync, accumulation and clipping."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from distrain.context import WorkerContext
from distrain.engine.accumulation import Accumulation
from distrain.engine.precision import Precision
from distrain.errors import ArgumentError
from distrain.fast_paths.fused_optimizer import FusedOptimizers, only_reads_gradients
from distrain.parallel import GradientSync


class OptimizerStep:
    def __init__(self, context: WorkerContext, optimizers: Sequence[Optimizer]) -> None:
        self._context, self._optimizers = context, optimizers
        self.precision = Precision(context.settings.precision_name, context.device)
        self.sync = GradientSync()
        self.accumulation = Accumulation()
        # What has happened in the batch at hand:
        self.num_updates = 0
        self.skipped: set[Optimizer] = set()  # for an overflow
        self.deferred: set[Optimizer] = set()  # until the accumulation is full
        self.counted_loss: tuple[Tensor, float] | None = None
        self._stepped: set[Optimizer] = set()
        self._num_samples = 0
        self._weight: tuple[float, bool] | None = None  # of the latest backward pass
        self._awaits_step = False
        self._accumulates = self._ends_accumulation = self._is_stepping = False
        self._has_warned = False
        self._hooks = []
        for optimizer in optimizers:
            self._hooks.append(optimizer.register_step_pre_hook(self._check_plain_step))
            self._hooks.append(optimizer.register_step_post_hook(self._note_update))
        self.fusing = FusedOptimizers(optimizers if context.settings.fast_paths else [])

    @property
    def is_past_undoing(self) -> bool:
        return (self._stepped | self.skipped).issuperset(self._optimizers)

    def begin(self, step: int, num_samples: int, is_last: bool) -> None:
        self._stepped, self.skipped, self.deferred = set(), set(), set()
        self._num_samples, self.num_updates, self.counted_loss = num_samples, 0, None
        size, done = self._context.settings.accumulate_batches, self.accumulation.num_batches
        self._accumulates = size > 1 or done > 0
        self._ends_accumulation = is_last or done + 1 >= size
        self.sync.begin(step, num_samples)

    @contextmanager
    def lending(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        """For a backward pass and a step with nothing in between.

        If nothing writes to the gradients, they can be the very memory that the workers share.
        """
        settings = self._context.settings
        is_written = settings.clip_grad_norm or settings.precision_name == "fp16"
        is_plain = settings.fast_paths and not is_written and not self._accumulates
        self.sync.may_lend = is_plain and all(map(only_reads_gradients, optimizers))
        try:
            yield
        finally:
            self.sync.take_back()

    def backward(self, loss: Tensor, count: float | None = None, is_sum: bool = False) -> None:
        """Back-propagate a mean over ``count`` things, by default over the batch's samples."""
        if count is not None and not is_sum:
            self.counted_loss = (loss.detach(), count)
        with self._context.timers.record("backward"):
            if not self._accumulates:
                self.sync.backward(self.precision.scale(loss), count, is_sum)
                return
            self._note_weight(count, is_sum)
            with self.sync.paused():
                self.precision.scale(loss).backward()

    def step(self, optimizers: Sequence[Optimizer]) -> None:
        """Update with these optimizers together, if it is time to, and clear their gradients."""
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        parameters = list(dict.fromkeys(p for group in groups for p in group["params"]))
        if self._accumulates and not self._accumulate(parameters):
            self.deferred.update(optimizers)
            return
        with self._context.timers.record("optimizer"):
            if self.precision.unscale(parameters):
                self._clip_and_step(optimizers, parameters)
            else:
                self.skipped.update(optimizers)
            self.clear_gradients(optimizers)

    def clear_gradients(self, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in optimizers:
            if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
                optimizer.zero_grad()
                continue
            for group in optimizer.param_groups:  # the same, without its costly wrappers
                for parameter in group["params"]:
                    parameter.grad = None

    def end_batch(self, is_done: bool) -> None:
        if is_done:
            is_open = self.deferred or not (self._ends_accumulation or self.num_updates)
            self.accumulation.num_batches = self.accumulation.num_batches + 1 if is_open else 0
            self.num_updates = 0
        self._accumulates, self._awaits_step, self._weight = False, False, None
        self.precision.end_batch()
        self.fusing.switch_off()  # if a step has raised

    def close(self) -> None:
        self.fusing.close()
        for hook in self._hooks:
            hook.remove()

    def _note_weight(self, count: float | None, is_sum: bool) -> None:
        weight = (self._num_samples if count is None or not self._num_samples else count, is_sum)
        if self._awaits_step and self._weight != weight:
            raise ArgumentError(
                "With accumulate_batches, all calls of self.backward before a self.step must "
                "have the same count."
            )
        self._weight, self._awaits_step = weight, True

    def _accumulate(self, parameters: list[Tensor]) -> bool:
        """Put the gradients aside. At the end, bring back all workers' mean and return True."""
        (count, is_sum), self._awaits_step = self._weight or (self._num_samples, False), False
        scale = self.precision.current_scale()
        self.accumulation.add(parameters, count, (1 if is_sum else count) / scale)
        if not self._ends_accumulation:
            return False
        total = self.accumulation.count(parameters)
        self.accumulation.release(parameters, scale / (1 if is_sum else total or 1))
        self.sync.reduce(parameters, total, is_sum)
        return True

    def _clip_and_step(self, optimizers: Sequence[Optimizer], parameters: list[Tensor]) -> None:
        if (max_norm := self._context.settings.clip_grad_norm) is not None:
            torch.nn.utils.clip_grad_norm_(parameters, max_norm)
        self._is_stepping = True
        try:
            for optimizer in optimizers:
                optimizer.step()
        finally:
            self._is_stepping = False

    def _check_plain_step(self, *_: Any) -> None:
        if self._is_stepping:
            return
        if self.precision.are_gradients_scaled or self._awaits_step:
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

    def _note_update(self, optimizer: Optimizer, *_: Any) -> None:
        self._stepped.add(optimizer)
        self.num_updates += 1
