"""A step counts on all ranks or on none: ``begin``, then ``commit`` or ``rollback``."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from distrain.context import WorkerContext
from distrain.data.reader import LocalBatch, Position
from distrain.errors import RunError
from distrain.metrics.meters import continues_batch, is_dummy_batch
from distrain.parallel import Strategy
from distrain.parallel.buffers import Buffers, SavedBuffers
from distrain.parallel.strategy import StepInfo


@dataclass(slots=True)
class Batch:
    """Made anew for each batch, and for the time between two, in which an operator may act too."""

    num_samples: int = 0  # on this rank; 0 for a dummy batch
    local: LocalBatch | None = None  # only a training batch that is under way has one
    device_and_host: tuple[Any, Any] = (None, None)  # its data after and before the move
    buffers_before: SavedBuffers = SavedBuffers()  # noqa: RUF009  (it is immutable)
    ends_step: bool = False
    is_from_own_loader: bool = False  # a batch that the operator took from self.train_loader
    weight: tuple[float, bool] | None = None  # count and is_sum of the latest backward pass
    awaits_step: bool = False  # whether those gradients have yet to be accumulated
    plain_weight: tuple[float, bool] | None = None  # that of an operator's `loss.backward()`
    is_accumulated: bool = False
    steps_schedulers: bool = False  # whether they are still to follow its update
    # An operator's own, unless it is out of sight, and its denominator.
    counted_loss: tuple[Tensor | None, Any] | None = None
    has_gathered: bool = False  # whether its loss may cover the samples of all ranks
    shown_loss: Any = None
    index: int = 0  # in validation and prediction: of the global batch
    offsets: list[int] | None = None  # there too: see `MicroBatch`
    num_updates: int = 0
    updated: set[Optimizer] = field(default_factory=set)
    skipped: set[Optimizer] = field(default_factory=set)  # for an overflow, or by on_nan

    @property
    def is_for_training(self) -> bool:
        return self.local is not None or self.is_from_own_loader

    @property
    def is_micro_batch(self) -> bool:
        return self.local is not None and self.local.micro is not None


class StepStart(NamedTuple):
    """What a rollback returns to."""

    position: Position
    buffers: SavedBuffers


class _PendingUpdate(NamedTuple):
    start: StepStart
    settle: Callable[[], None]


class StepTransaction:
    """Owns the position, the step under way, and the one update that is not yet confirmed.

    A GPU skips a queued update if its gradients are bad, and the host learns that a step later.
    """

    def __init__(self, context: WorkerContext, strategy: Strategy) -> None:
        self._context, self.strategy = context, strategy
        self.position, self.is_at_epoch_end = Position(), False
        self.buffers = Buffers([])
        self.batch = Batch()
        self.has_micro_batches = False  # whether this call cuts the batches that are too large
        self.start: StepStart | None = None  # None between two steps
        self._pending: _PendingUpdate | None = None

    @property
    def step_number(self) -> int:
        """From 1. Between two steps, that of the last."""
        return self.position.global_step + (self.start is not None)

    @property
    def accumulates(self) -> bool:
        """Whether the batch at hand may share its step with others."""
        return self._context.settings.accumulate_batches > 1 or self.batch.is_micro_batch

    @property
    def has_pending_update(self) -> bool:
        return self._pending is not None

    def begin(self, local: LocalBatch, data: Any) -> Batch:
        """Begin a batch, and with a step's first batch the step."""
        position, strategy, size = self.position, self.strategy, local.num_samples
        buffers = self.buffers.save(strategy.is_syncing)
        start = self.start = self.start or StepStart(position, buffers)
        number = position.global_batch - start.position.global_batch + 1
        ends_step = local.is_last or number >= self._context.settings.accumulate_batches
        if micro := local.micro:
            ends_step &= micro.is_last
            continues_batch.set(micro.number > 0)
        self.batch = Batch(size, local, (data, local.data), buffers, ends_step)
        if strategy.is_syncing:
            self._context.step_log.record(position.global_batch, micro.share if micro else size, {})
            expected = position.sample - start.position.sample + max(local.num_consumed, 1)
            step, first_rank = position.global_step, local.first_rank
            strategy.set_step(StepInfo(step, size, expected, first_rank, True, micro is not None))
        is_dummy_batch.set(size == 0)
        return self.batch

    def end_batch(self) -> None:
        if (local := self.batch.local) is not None and local.ends_batch:
            self.position, self.is_at_epoch_end = self.position.after(local), local.is_last
        self._clear_batch()

    def undo_batch(self) -> None:
        """For one that the operator has only looked at."""
        self.batch.buffers_before.restore()
        self._clear_batch()
        if self.start is not None and self.start.position == self.position:
            self.start = None

    def commit(self) -> None:
        self.end_batch()
        self.position, self.start = self.position.next_step(), None

    def rollback(self) -> None:
        if self.start is not None:
            (self.position, buffers), self.start = self.start, None
            buffers.restore()
            self.is_at_epoch_end = False
            self._clear_batch(self.batch.num_updates)  # recovery compares the ranks by this count

    def await_confirmation(self, settle: Callable[[], None]) -> None:
        """For a queued update. ``settle`` does what cannot be rolled back, once it is confirmed."""
        assert self.start is not None
        self._pending = _PendingUpdate(self.start, settle)

    def confirm(self) -> None:
        """Learn whether the latest reduction has finished. If not, its step is open again."""
        pending, self._pending = self._pending, None
        try:
            self.strategy.confirm_reduction()
        except RunError:
            if pending is not None:
                self.start = pending.start
                self._clear_batch()
            raise
        if pending is not None:
            pending.settle()

    def _clear_batch(self, num_updates: int = 0) -> None:
        self.batch = Batch(self.batch.num_samples, num_updates=num_updates)
        is_dummy_batch.set(False)
        continues_batch.set(False)
