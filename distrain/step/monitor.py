"""Watch the steps: for ``on_nan``, and for the logs that ``fit`` keeps every few steps."""

import cmath
import math
import time
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distrain.context import WorkerContext
from distrain.data.reader import Position
from distrain.distributed.communicator import HostCopy
from distrain.errors import RunError
from distrain.metrics.log_buffer import Entry
from distrain.metrics.notes import NonFinite, Notes, describe_non_finite
from distrain.parallel import Strategy

_READ_EVERY = 128  # values on a device are read this many behind, so that the host never waits
_MAX_SKIPPED_IN_A_ROW = 25
_LOSS, _GRADIENT, _LOGGED = range(3)


class StepMonitor:
    """Owns one call's step logs, and the first value that was not finite."""

    def __init__(self, context: WorkerContext) -> None:
        self._context, self._policy = context, context.settings.on_nan
        self._is_late = context.device.type != "cpu"  # whether values are read some steps behind
        self._first: NonFinite | None = None
        self._own_loss: NonFinite | None = None  # among the batches of the update to come
        self._num_skipped_in_a_row = 0
        self.begin_call(Position(), None)

    def begin_call(self, start: Position, log_every: int | None) -> None:
        self._forget_rolled_back(start.global_step)
        self._start, self._log_every = start, log_every
        self._logged: dict[int, range] = {}  # the batches of each logged step
        self._overflowed: set[int] = set()
        self._bad_steps: set[int] = set()  # skipped, and not for a mere overflow
        self._step_ends = array("q", [start.global_batch])  # the count of batches after each step
        self._entries: list[Entry] = []
        self._norms: dict[int, float] = {}  # by step, over all of its optimizers
        self._unread: list[tuple[int, int, Tensor]] = []  # kind, step and value
        self._copies: list[tuple[list[tuple[int, int]], HostCopy]] = []
        self._since, self._num_samples = time.perf_counter(), 0

    @property
    def keeps_logs(self) -> bool:
        return self._log_every is not None

    def check_loss(self, loss: Tensor, step: int) -> Tensor:
        """Return the loss. Unless it only warns, a bad loss makes all ranks' gradients bad."""
        if self._policy == "warn":
            if self._first is None:
                self._note(_LOSS, step, loss)
        elif self._is_late and self._policy == "skip":
            self._note(_LOSS, step, loss)
            return loss * (loss.detach() * 0 + 1)
        elif not cmath.isfinite(value := loss.item()):
            self._own_loss = self._own_loss or NonFinite(step, False, self._context.comm.rank)
            self._take(_LOSS, step, value)
            return loss * math.nan
        return loss

    def allows_update(
        self, strategy: Strategy, parameters: Sequence[Tensor], step: int, are_finite: bool = False
    ) -> bool:
        """Look at the step's reduced, unscaled gradients, before they are clipped."""
        norm = self._logged_norm(strategy, parameters, step)
        if self._policy == "warn":
            if self._first is None:
                probe = self._probe(strategy, parameters) if norm is None else norm
                self._note(_GRADIENT, step, probe)
            return True
        if are_finite:
            return True
        strategy.wait_for_reduction()
        probe = self._probe(strategy, parameters) if norm is None else norm
        is_bad = ~probe.isfinite() if isinstance(probe, Tensor) else not cmath.isfinite(probe)
        if not strategy.any_shard(is_bad):
            return True
        self.on_bad_update(strategy, step)
        return False

    def veto(
        self, strategy: Strategy, parameters: Sequence[Tensor], step: int, overflow: Tensor | None
    ) -> Tensor:
        """As ``allows_update``, but the answer stays on the device: 1.0 forbids the update."""
        norm = self._logged_norm(strategy, parameters, step)
        if overflow is not None:  # which is set by any gradient that is not finite
            return overflow
        norm = self._probe(strategy, parameters) if norm is None else norm
        return norm.isfinite().logical_not().to(self._context.device, torch.float32)

    def on_bad_update(self, strategy: Strategy, step: int) -> None:
        """All ranks get here together, since they have the same gradients."""
        self._raise_if_asked(strategy, NonFinite(step, True, self._context.comm.rank))
        self._take(_GRADIENT, step, math.nan)

    def on_overflow(self, strategy: Strategy) -> None:
        """fp16 skips this update anyway. It is no mere overflow if a loss was the cause."""
        self._raise_if_asked(strategy, None)

    def on_late_skip(self, step: int, is_overflow: bool) -> None:
        """The host has learnt of it only after it had noted the step's gradients."""
        if is_overflow:
            self._overflowed.add(step)
        else:
            self._take(_GRADIENT, step, math.nan)

    def count_step(self, is_skipped: bool) -> None:
        self._num_skipped_in_a_row = self._num_skipped_in_a_row + 1 if is_skipped else 0

    @property
    def has_diverged(self) -> bool:
        return self._num_skipped_in_a_row >= _MAX_SKIPPED_IN_A_ROW and self._policy == "skip"

    def refuse_divergence(self) -> None:
        """A trial goes on and reports NaN, so that its scheduler can stop it or replace it."""
        if self.has_diverged and not self._context.settings.is_trial:
            self._num_skipped_in_a_row = 0
            raise RunError(
                f"The loss or the gradients have not been finite for {_MAX_SKIPPED_IN_A_ROW} steps "
                "in a row, so the run has diverged. None of those updates was made. Lower the "
                'learning rate, or find the first cause with on_nan="raise".'
            )

    def end_step(self, start: Position, end: Position, lr: float | None) -> None:
        self._num_samples += end.sample - start.sample
        self._step_ends.append(end.global_batch)
        if self._log_every and (step := end.global_step) % self._log_every == 0:
            self._logged[step] = range(start.global_batch, end.global_batch)
            now = time.perf_counter()
            values = {"lr": lr, "samples_per_second": self._num_samples / (now - self._since)}
            self._entries += [
                Entry(f"step/{k}", step, v) for k, v in values.items() if v is not None
            ]
            self._since, self._num_samples = now, 0

    def notes(self, end: Position) -> Notes:
        self._read(leave=0)
        self._forget_rolled_back(end.global_step)
        norms = [Entry("step/grad_norm", step, norm) for step, norm in self._norms.items()]
        batches = range(self._start.global_batch, end.global_batch)
        ends = dict(enumerate(self._step_ends, self._start.global_step)) if self._bad_steps else {}
        bad = [step for step in self._bad_steps if step in ends and step - 1 in ends]
        skipped = frozenset(batch for step in bad for batch in range(ends[step - 1], ends[step]))
        return Notes(batches, self._logged, self._entries + norms, self._first, skipped)

    def forget_non_finite(self) -> None:
        """For a load, after which there may be a new first one."""
        self._first = self._own_loss = None
        self._num_skipped_in_a_row = 0

    def _forget_rolled_back(self, step: int) -> None:
        """An aborted reduction leaves garbage in the gradients, but its step runs again."""
        if self._first is not None and self._first.step > step:
            self._first = None

    def _raise_if_asked(self, strategy: Strategy, gradient: NonFinite | None) -> None:
        own, self._own_loss = self._own_loss, None
        if self._policy == "raise":
            losses = self._context.comm.all_gather_object(own) if strategy.is_syncing else [own]
            if found := [each for each in (*losses, gradient) if each is not None]:
                raise RunError(f"{describe_non_finite(found)} The update was not made.")

    def _logged_norm(
        self, strategy: Strategy, parameters: Sequence[Tensor], step: int
    ) -> Tensor | None:
        if not self._log_every or step % self._log_every:
            return None
        self._note(_LOGGED, step, norm := strategy.gradient_norm(_gradients(parameters)))
        return norm

    def _probe(self, strategy: Strategy, parameters: Sequence[Tensor]) -> Any:
        """A number that is finite if this rank's gradients are. On a CPU, sums are the quickest."""
        gradients = _gradients(strategy.local_parameters(parameters))
        if self._is_late:
            return torch.nn.utils.get_total_norm(gradients)
        return sum(map(Tensor.item, map(Tensor.sum, gradients)))

    def _note(self, kind: int, step: int, value: Any) -> None:
        if not isinstance(value, Tensor):
            self._take(kind, step, value)
        elif not self._is_late:
            self._take(kind, step, value.item())
        else:
            own = value.detach().to(self._context.device, torch.float32, copy=True)
            self._unread.append((kind, step, own.reshape(())))
            if len(self._unread) >= _READ_EVERY:
                self._read(leave=1)

    def _read(self, leave: int) -> None:
        if self._unread:
            copy = HostCopy(torch.stack([value for *_, value in self._unread]))
            self._copies.append(([(kind, step) for kind, step, _ in self._unread], copy))
            self._unread = []
        while len(self._copies) > leave:
            labels, copy = self._copies.pop(0)
            for label, value in zip(labels, copy.wait().tolist(), strict=True):
                self._take(*label, value)

    def _take(self, kind: int, step: int, value: float) -> None:
        if kind != _LOSS and step in self._overflowed:
            return
        if kind == _LOGGED:
            self._norms[step] = math.hypot(self._norms.get(step, 0.0), value)
        elif not cmath.isfinite(value) and self._policy != "raise":
            found = NonFinite(step, kind == _GRADIENT, self._context.comm.rank)
            self._first = min(found, self._first or found)
            if self._policy == "skip":
                self._bad_steps.add(step)


def _gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    found = [gradient for p in parameters if (gradient := p.grad) is not None]
    dense = [g.coalesce().values() if g.is_sparse else g for g in found]
    return [g.float() if g.dtype is torch.float16 else g for g in dense]  # whose range is small
