"""Watch the steps: for ``on_nan``, and for the logs that ``fit`` keeps every few steps."""

import cmath
import math
import time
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
_LOSS, _GRADIENT, _LOGGED = range(3)


class StepMonitor:
    """Owns one call's step logs, and the first value that was not finite."""

    def __init__(self, context: WorkerContext) -> None:
        self._context, self._policy = context, context.settings.on_nan
        self._first: NonFinite | None = None
        self._own_loss: NonFinite | None = None  # among the batches of the update to come
        self.begin_call(Position(), None)

    def begin_call(self, start: Position, log_every: int | None) -> None:
        self._forget_rolled_back(start.global_step)
        self._start, self._log_every = start, log_every
        self._logged: dict[int, range] = {}  # the batches of each logged step
        self._overflowed: set[int] = set()
        self._is_late = self._context.device.type != "cpu"
        self._entries: list[Entry] = []
        self._norms: dict[int, float] = {}  # by step, over all of its optimizers
        self._unread: list[tuple[int, int, Tensor]] = []  # kind, step and value
        self._copies: list[tuple[list[tuple[int, int]], HostCopy]] = []
        self._since, self._num_samples = time.perf_counter(), 0

    def check_loss(self, loss: Tensor, step: int) -> Tensor:
        """Return the loss. Unless it only warns, a bad loss makes all ranks' gradients bad."""
        if self._policy == "warn":
            if self._first is None:
                self._note(_LOSS, step, loss)
        elif not cmath.isfinite(loss.item()):
            self._own_loss = self._own_loss or NonFinite(step, False, self._context.comm.rank)
            return loss * math.nan
        return loss

    def allows_update(self, strategy: Strategy, parameters: Sequence[Tensor], step: int) -> bool:
        """Look at the step's reduced, unscaled gradients, before they are clipped."""
        norm = None
        if self._log_every and step % self._log_every == 0:
            self._note(_LOGGED, step, norm := strategy.gradient_norm(_gradients(parameters)))
        if self._policy == "warn":
            if self._first is None:
                probe = self._probe(strategy, parameters) if norm is None else norm
                self._note(_GRADIENT, step, probe)
            return True
        strategy.wait_for_reduction()
        probe = self._probe(strategy, parameters) if norm is None else norm
        if not strategy.any_shard(not cmath.isfinite(probe)):
            return True
        self._act(strategy, NonFinite(step, True, self._context.comm.rank))
        return False

    def on_overflow(self, strategy: Strategy) -> None:
        """fp16 skips this update anyway. It is no mere overflow if a loss was the cause."""
        if self._policy != "warn":
            self._act(strategy, None)

    def forget_gradients(self, step: int) -> None:
        """They have overflowed, which the host has learnt only after it had noted them."""
        self._overflowed.add(step)

    def end_step(self, start: Position, end: Position, lr: float | None) -> None:
        self._num_samples += end.sample - start.sample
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
        return Notes(batches, self._logged, self._entries + norms, self._first)

    def forget_non_finite(self) -> None:
        """For a load, after which there may be a new first one."""
        self._first = self._own_loss = None

    def _forget_rolled_back(self, step: int) -> None:
        """An aborted reduction leaves garbage in the gradients, but its step runs again."""
        if self._first is not None and self._first.step > step:
            self._first = None

    def _act(self, strategy: Strategy, gradient: NonFinite | None) -> None:
        """All ranks get here together, since they have the same gradients."""
        own, self._own_loss = self._own_loss, None
        losses = self._context.comm.all_gather_object(own) if strategy.is_syncing else [own]
        if found := [each for each in (*losses, gradient) if each is not None]:
            if self._policy == "raise":
                raise RunError(f"{describe_non_finite(found)} The update was not made.")
            self._first = self._first or own or min(found)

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
        elif self._first is None and not cmath.isfinite(value):
            self._first = NonFinite(step, kind == _GRADIENT, self._context.comm.rank)


def _gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    found = [gradient for p in parameters if (gradient := p.grad) is not None]
    dense = [g.coalesce().values() if g.is_sparse else g for g in found]
    return [g.float() if g.dtype is torch.float16 else g for g in dense]  # whose range is small
