"""One training step, from the batch's arrival to its commit or its rollback."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from distrain.meters import standing_in
from distrain.replica.buffers import Buffers
from distrain.replica.creators import Parts
from distrain.replica.data.feed import Position, Share
from distrain.replica.precision import Precision
from distrain.replica.randomness import derive, seed_globals
from distrain.replica.schedule import Schedule
from distrain.replica.site import Site
from distrain.replica.sync import GradientSync, connect


class Stepper:
    def __init__(self, site: Site, parts: Parts, seed: int) -> None:
        self.site, self.parts, self.seed = site, parts, seed
        self.position = Position()
        self.precision = Precision(site.settings.precision_name, site.device)
        self.schedule = Schedule(parts.schedulers, site.settings.scheduler_step_freq)
        self.sync = GradientSync()
        self.num_samples = 0  # this worker's share of the batch at hand
        self.is_at_epoch_end = False
        self.num_updates = 0  # optimizer steps since the last commit
        self.num_skipped_steps = 0
        self.last_loss: Any = None
        self.last_lr = self.current_lr()
        self._share: Share | None = None
        self._stepped: set[Optimizer] = set()
        self._skipped: set[Optimizer] = set()
        self._buffers = Buffers([])
        self._buffers_before: list[torch.Tensor] = []
        self._hooks = []
        for optimizer in parts.optimizers:
            self._hooks.append(optimizer.register_step_pre_hook(self.precision.refuse_scaled_step))
            self._hooks.append(optimizer.register_step_post_hook(self._note_update))

    def connect(self) -> None:
        """Start syncing with the other workers, all of which must call this too."""
        self._buffers = Buffers(self.parts.models)
        self.sync = connect(self.site, self.parts.models)

    def reconnect(self) -> None:
        """Like ``connect``, after a failure that may have kept a commit from sharing buffers."""
        self.connect()
        self.num_updates = 0
        self._share_buffers(source=0)

    def disconnect(self) -> None:
        self.sync.close()
        self.sync = GradientSync()

    def close(self) -> None:
        """Break the reference cycles, so that the model's memory is free at once."""
        self.schedule.close()
        for hook in self._hooks:
            hook.remove()

    @property
    def has_batch(self) -> bool:
        return self._share is not None

    def current_lr(self) -> float | None:
        lr = self.parts.optimizers[0].param_groups[0].get("lr")
        return None if lr is None else float(lr)

    def begin(self, share: Share) -> None:
        step = self.position.global_step
        seed_globals(derive(self.seed, "step", step, self.site.peers.rank), self.site.device)
        self._buffers_before = self._buffers.pack()
        self._stepped.clear()
        self._skipped.clear()
        self.num_samples, self.num_updates = share.num_samples, 0
        self.last_lr = self.current_lr()
        self.sync.begin(step, share.num_samples)
        standing_in.set(share.num_samples == 0)
        self._share = share

    def backward(
        self, loss: torch.Tensor, count: float | None = None, is_sum: bool = False
    ) -> None:
        """Back-propagate a mean over ``count`` things, by default over the batch's samples."""
        with self.site.timers.record("backward"):
            self.sync.backward(self.precision.scale(loss), count, is_sum)

    def step(self, optimizer: Optimizer) -> None:
        with self.site.timers.record("optimizer"):
            if not self.precision.step(optimizer):
                self._skipped.add(optimizer)
            optimizer.zero_grad()

    @contextmanager
    def scheduling(self, per_batch: bool) -> Iterator[None]:
        """Step the schedulers after a batch, also after one that failed too late to be undone."""
        finished = False
        try:
            yield
            finished = True
        finally:
            if per_batch and (finished or self._is_past_undoing()):
                self.schedule.step(waiting=self._skipped)

    def commit(self) -> None:
        """Count the batch at hand as done, and give every worker the same buffers."""
        if (share := self._share) is None:
            return
        self._advance(share)
        if self.sync.is_active:
            self._share_buffers(share.first_rank)
        elif share.num_samples == 0:
            self._buffers.unpack(self._buffers_before)
        self.sync.begin(self.position.global_step, 1)

    def abandon(self) -> None:
        """Undo the batch at hand, or count it if the weights have already moved."""
        if (share := self._share) is None:
            return
        if self._is_past_undoing():
            self._advance(share)
            return
        self._buffers.unpack(self._buffers_before)
        for model in self.parts.models:
            model.zero_grad()
        self._end_batch()

    def end_epoch(self, step_schedulers: bool = False) -> None:
        self.position, self.is_at_epoch_end = self.position.next_epoch(), False
        if step_schedulers:
            self.schedule.step()

    def _share_buffers(self, source: int) -> None:
        packed = self._buffers.pack()
        self.sync.share(packed, source)
        if self.site.peers.rank != source:
            self._buffers.unpack(packed)

    def _advance(self, share: Share) -> None:
        self.position = self.position.after(share)
        self.is_at_epoch_end = share.is_last
        self.num_skipped_steps += bool(self._skipped)
        self.num_updates = 0
        self._end_batch()

    def _end_batch(self) -> None:
        self._share = None
        self.precision.end_batch()
        standing_in.set(False)

    def _is_past_undoing(self) -> bool:
        return (self._stepped | self._skipped).issuperset(self.parts.optimizers)

    def _note_update(self, optimizer: Optimizer, *_: Any) -> None:
        self._stepped.add(optimizer)
        self.num_updates += 1
