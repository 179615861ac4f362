"""One training step, from the batch's arrival to its commit or its rollback."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from distrain.constants import NUM_SAMPLES
from distrain.context import WorkerContext
from distrain.data.reader import LocalBatch, Position
from distrain.distributed.rng import derive, seed_globals
from distrain.engine import losses
from distrain.engine.accumulation import Accumulation
from distrain.engine.creators import Components
from distrain.engine.extras import Extras
from distrain.engine.losses import LossOutput
from distrain.engine.optimizer import OptimizerStep
from distrain.engine.schedulers import Schedule
from distrain.fast_paths.channels_last import ChannelsLast
from distrain.metrics.meters import Deferred, is_dummy_batch
from distrain.parallel import GradientSync, connect
from distrain.parallel.buffers import Buffers


class RollbackPoint(NamedTuple):
    """The last moment at which the workers are known to have been level."""

    position: Position
    buffers: list[torch.Tensor]
    accumulation: Accumulation


class TrainLoop:
    def __init__(self, context: WorkerContext, parts: Components, seed: int) -> None:
        self.context, self.parts, self.seed = context, parts, seed
        self.position = Position()
        self.optimizer_step = OptimizerStep(context, parts.optimizers)
        self.schedule = Schedule(parts.schedulers, context.settings.scheduler_step_freq)
        self.num_samples = 0  # this worker's share of the batch at hand
        self.is_at_epoch_end = False
        self.has_own_loop = False
        self.defers_metrics = False  # only while the default loop is the one to read them
        self.arrival: tuple[Any, Any] = (None, None)  # the batch at hand, moved and as it came
        is_eager_cpu = context.device.type == "cpu" and not context.settings.compile
        may_convert = context.settings.fast_paths and is_eager_cpu
        self.layout = ChannelsLast(
            parts.models if may_convert and context.settings.precision_name == "fp32" else []
        )
        self.num_skipped_steps = 0
        self.last_loss: Any = None
        self.last_lr = self._current_lr()
        self._local_batch: LocalBatch | None = None
        self._buffers = Buffers([])
        self._buffers_before: list[torch.Tensor] = []
        self._level: RollbackPoint | None = None

    @property
    def has_batch(self) -> bool:
        return self._local_batch is not None

    def connect(self, extras: Extras) -> None:
        """Start syncing with the other workers, all of which must call this too."""
        self._buffers = Buffers([*self.parts.models, extras.loss])
        self.optimizer_step.sync = connect(self.context, self.parts.models, extras.parameters)

    def reconnect(self, extras: Extras) -> None:
        """Like ``connect``, after a failure that may have kept a commit from sharing buffers."""
        self.connect(extras)
        self.optimizer_step.num_updates = 0
        self._share_buffers(source=0)

    def disconnect(self) -> None:
        self.optimizer_step.sync.close()
        self.optimizer_step.sync = GradientSync()

    def close(self) -> None:
        """Break the reference cycles, so that the model's memory is free at once."""
        self.schedule.close()
        self.optimizer_step.close()

    def begin(self, local_batch: LocalBatch) -> None:
        step, accumulation = self.position.global_step, self.optimizer_step.accumulation
        seed_globals(derive(self.seed, "step", step, self.context.comm.rank), self.context.device)
        self._buffers_before = self._buffers.pack()
        if not accumulation.num_batches:
            accumulation.start = self.position
        self._level = self._level or RollbackPoint(
            self.position, self._buffers_before, accumulation.copy()
        )
        self.num_samples, self.last_lr = local_batch.num_samples, self._current_lr()
        self.context.step_log.post(step, local_batch.num_samples, {})
        self.optimizer_step.begin(step, local_batch.num_samples, local_batch.is_last)
        is_dummy_batch.set(local_batch.num_samples == 0)
        self._local_batch = local_batch

    def forward(self, model: Any, criterion: Any, batch: Any) -> LossOutput:
        """The default loops' forward pass and loss."""
        moved, on_host = self.arrival
        on_host = on_host if batch is moved and self.defers_metrics else batch
        timer, autocast = (
            self.context.timers.record("forward"),
            self.optimizer_step.precision.autocast(),
        )
        with timer, autocast:
            return losses.forward(model, criterion, batch, on_host, self.num_samples)

    def reported(self, metrics: dict[str, Deferred]) -> dict[str, Any]:
        """What the default ``train_batch`` and ``validate_batch`` return."""
        values = metrics if self.defers_metrics else {k: v.read() for k, v in metrics.items()}
        return {**values, NUM_SAMPLES: self.num_samples}

    def post(self, metrics: dict[str, Any], num_samples: int) -> None:
        if self._local_batch is not None and self.num_samples:
            self.context.step_log.post(self.position.global_step, num_samples, metrics)

    def share_buffers_early(self) -> None:
        """Before the update, so that no finished step is without rank 0's buffers."""
        if (
            self._local_batch is not None
            and self.optimizer_step.sync.is_active
            and self._buffers_before
        ):
            self._share_buffers(self._local_batch.first_rank)

    @contextmanager
    def scheduling(self, per_batch: bool) -> Iterator[None]:
        """Step the schedulers after an update, also in a batch that failed too late to undo."""
        finished, optimizer_step = False, self.optimizer_step
        try:
            yield
            finished = True
        finally:
            if per_batch and (finished or optimizer_step.is_past_undoing):
                self.schedule.step(waiting=optimizer_step.skipped | optimizer_step.deferred)

    def commit(self) -> None:
        """Count the batch at hand as done, and give every worker the same buffers."""
        if (local_batch := self._local_batch) is None:
            return
        self._advance(local_batch)
        if not self.optimizer_step.sync.is_active:
            if local_batch.num_samples == 0:
                self._buffers.unpack(self._buffers_before)
        elif self.has_own_loop and (self._buffers_before or not self.optimizer_step.deferred):
            # It may have run the model again after its update, and has only now told its metrics.
            self._share_buffers(local_batch.first_rank)
        self.optimizer_step.sync.begin(self.position.global_step, 1)

    def finish(self) -> None:
        """End a call, at the same step on all workers."""
        self.optimizer_step.precision.end_batch()  # for a step that came after the last batch
        self.optimizer_step.sync.finish()
        self._level = None

    def put_back(self) -> None:
        """Forget the batch at hand, which has only been looked at."""
        self._buffers.unpack(self._buffers_before)
        self._end_batch(is_done=False)

    def abandon(self) -> None:
        """Go back to where the workers were level, or count the batch if the weights have moved.

        Workers do not wait for each other while they accumulate, so that may be several batches.
        """
        if self._local_batch is not None and self.optimizer_step.is_past_undoing:
            self._advance(self._local_batch)
        elif self._level is not None:
            self.position, buffers, self.optimizer_step.accumulation = self._level
            self._buffers.unpack(buffers)
            for model in self.parts.models:
                model.zero_grad()
            self.is_at_epoch_end = False
            self._end_batch(is_done=False)
        self._level = None

    def end_epoch(self, step_schedulers: bool = False) -> None:
        self.position, self.is_at_epoch_end = self.position.next_epoch(), False
        if step_schedulers:
            self.schedule.step()

    def _current_lr(self) -> float | None:
        lr = self.parts.optimizers[0].param_groups[0].get("lr")
        return None if lr is None else float(lr)

    def _share_buffers(self, source: int) -> None:
        packed = self._buffers.pack()
        self.optimizer_step.sync.share(packed, source)
        if self.context.comm.rank != source:
            self._buffers.unpack(packed)

    def _advance(self, local_batch: LocalBatch) -> None:
        self.position = self.position.after(local_batch)
        self.is_at_epoch_end = local_batch.is_last
        self.num_skipped_steps += bool(self.optimizer_step.skipped)
        self._end_batch(is_done=True)
        if not self.optimizer_step.accumulation.num_batches:
            self._level = None

    def _end_batch(self, is_done: bool) -> None:
        self._local_batch = None
        self.optimizer_step.end_batch(is_done)
        is_dummy_batch.set(False)
