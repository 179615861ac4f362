"""One training step, from the batch's arrival to its commit or its rollback."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from distrain.constants import NUM_SAMPLES
from distrain.meters import Deferred, standing_in
from distrain.replica import losses
from distrain.replica.accumulation import Accumulation
from distrain.replica.buffers import Buffers
from distrain.replica.creators import Parts
from distrain.replica.data.feed import Position, Share
from distrain.replica.extras import Extras
from distrain.replica.layout import ChannelsLast
from distrain.replica.losses import Scored
from distrain.replica.randomness import derive, seed_globals
from distrain.replica.schedule import Schedule
from distrain.replica.site import Site
from distrain.replica.sync import GradientSync, connect
from distrain.replica.updater import Updater


class _Level(NamedTuple):
    """The last moment at which the workers are known to have been level."""

    position: Position
    buffers: list[torch.Tensor]
    accumulation: Accumulation


class Stepper:
    def __init__(self, site: Site, parts: Parts, seed: int) -> None:
        self.site, self.parts, self.seed = site, parts, seed
        self.position = Position()
        self.updater = Updater(site, parts.optimizers)
        self.schedule = Schedule(parts.schedulers, site.settings.scheduler_step_freq)
        self.num_samples = 0  # this worker's share of the batch at hand
        self.is_at_epoch_end = False
        self.has_own_loop = False
        self.defers_metrics = False  # only while the default loop is the one to read them
        self.arrival: tuple[Any, Any] = (None, None)  # the batch at hand, moved and as it came
        is_eager_cpu = site.device.type == "cpu" and not site.settings.compile
        may_convert = site.settings.fast_paths and is_eager_cpu
        self.layout = ChannelsLast(
            parts.models if may_convert and site.settings.precision_name == "fp32" else []
        )
        self.num_skipped_steps = 0
        self.last_loss: Any = None
        self.last_lr = self._current_lr()
        self._share: Share | None = None
        self._buffers = Buffers([])
        self._buffers_before: list[torch.Tensor] = []
        self._level: _Level | None = None

    @property
    def has_batch(self) -> bool:
        return self._share is not None

    def connect(self, extras: Extras) -> None:
        """Start syncing with the other workers, all of which must call this too."""
        self._buffers = Buffers([*self.parts.models, extras.loss])
        self.updater.sync = connect(self.site, self.parts.models, extras.parameters)

    def reconnect(self, extras: Extras) -> None:
        """Like ``connect``, after a failure that may have kept a commit from sharing buffers."""
        self.connect(extras)
        self.updater.num_updates = 0
        self._share_buffers(source=0)

    def disconnect(self) -> None:
        self.updater.sync.close()
        self.updater.sync = GradientSync()

    def close(self) -> None:
        """Break the reference cycles, so that the model's memory is free at once."""
        self.schedule.close()
        self.updater.close()

    def begin(self, share: Share) -> None:
        step, accumulation = self.position.global_step, self.updater.accumulation
        seed_globals(derive(self.seed, "step", step, self.site.peers.rank), self.site.device)
        self._buffers_before = self._buffers.pack()
        if not accumulation.num_batches:
            accumulation.start = self.position
        self._level = self._level or _Level(
            self.position, self._buffers_before, accumulation.copy()
        )
        self.num_samples, self.last_lr = share.num_samples, self._current_lr()
        self.site.ledger.post(step, share.num_samples, {})
        self.updater.begin(step, share.num_samples, share.is_last)
        standing_in.set(share.num_samples == 0)
        self._share = share

    def forward(self, model: Any, criterion: Any, batch: Any) -> Scored:
        """The default loops' forward pass and loss."""
        moved, on_host = self.arrival
        on_host = on_host if batch is moved and self.defers_metrics else batch
        timer, autocast = self.site.timers.record("forward"), self.updater.precision.autocast()
        with timer, autocast:
            return losses.forward(model, criterion, batch, on_host, self.num_samples)

    def reported(self, metrics: dict[str, Deferred]) -> dict[str, Any]:
        """What the default ``train_batch`` and ``validate_batch`` return."""
        values = metrics if self.defers_metrics else {k: v.read() for k, v in metrics.items()}
        return {**values, NUM_SAMPLES: self.num_samples}

    def post(self, metrics: dict[str, Any], num_samples: int) -> None:
        if self._share is not None and self.num_samples:
            self.site.ledger.post(self.position.global_step, num_samples, metrics)

    def share_buffers_early(self) -> None:
        """Before the update, so that no finished step is without rank 0's buffers."""
        if self._share is not None and self.updater.sync.is_active and self._buffers_before:
            self._share_buffers(self._share.first_rank)

    @contextmanager
    def scheduling(self, per_batch: bool) -> Iterator[None]:
        """Step the schedulers after an update, also in a batch that failed too late to undo."""
        finished, updater = False, self.updater
        try:
            yield
            finished = True
        finally:
            if per_batch and (finished or updater.is_past_undoing):
                self.schedule.step(waiting=updater.skipped | updater.deferred)

    def commit(self) -> None:
        """Count the batch at hand as done, and give every worker the same buffers."""
        if (share := self._share) is None:
            return
        self._advance(share)
        if not self.updater.sync.is_active:
            if share.num_samples == 0:
                self._buffers.unpack(self._buffers_before)
        elif self.has_own_loop and (self._buffers_before or not self.updater.deferred):
            # It may have run the model again after its update, and has only now told its metrics.
            self._share_buffers(share.first_rank)
        self.updater.sync.begin(self.position.global_step, 1)

    def finish(self) -> None:
        """End a call, at the same step on all workers."""
        self.updater.precision.end_batch()  # for a step that came after the last batch
        self.updater.sync.finish()
        self._level = None

    def put_back(self) -> None:
        """Forget the batch at hand, which has only been looked at."""
        self._buffers.unpack(self._buffers_before)
        self._end_batch(is_done=False)

    def abandon(self) -> None:
        """Go back to where the workers were level, or count the batch if the weights have moved.

        Workers do not wait for each other while they accumulate, so that may be several batches.
        """
        if self._share is not None and self.updater.is_past_undoing:
            self._advance(self._share)
        elif self._level is not None:
            self.position, buffers, self.updater.accumulation = self._level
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
        self.updater.sync.share(packed, source)
        if self.site.peers.rank != source:
            self._buffers.unpack(packed)

    def _advance(self, share: Share) -> None:
        self.position = self.position.after(share)
        self.is_at_epoch_end = share.is_last
        self.num_skipped_steps += bool(self.updater.skipped)
        self._end_batch(is_done=True)
        if not self.updater.accumulation.num_batches:
            self._level = None

    def _end_batch(self, is_done: bool) -> None:
        self._share = None
        self.updater.end_batch(is_done)
        standing_in.set(False)
