"""The iterators that an operator's ``train_epoch`` and ``validate`` are given."""

import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from itertools import chain, islice
from typing import Any

from distrain.meters import settled, standing_in, to_plain
from distrain.progress import Progress, Watcher
from distrain.replica.data.batches import move
from distrain.replica.data.feed import Position, Share
from distrain.replica.data.source import Source
from distrain.replica.randomness import derive, seed_globals
from distrain.replica.stepper import Stepper

_LOSS_READING_INTERVAL_S = 0.5


class Batches(ABC):
    """One call's batches. Iterating again replays them."""

    def __init__(
        self, stepper: Stepper, source: Source, start: Position, limit: int | None
    ) -> None:
        self._stepper, self._source, self._start, self._limit = stepper, source, start, limit
        self._shares: Iterator[Share] = iter(())
        self._current: Generator[Any] | None = None
        self.num_batches = 0
        self.num_samples = 0
        left = source.feed.num_batches_left(start)
        self._length = left if left is None or limit is None else min(left, limit)

    def __iter__(self) -> Iterator[Any]:
        self._current = self._batches(is_replay=self._current is not None)
        return self._current

    def __next__(self) -> Any:
        return next(self._current or iter(self))

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("This iterator has no length, because its loader has none.")
        return self._length

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        """Let go of the loader now: the garbage collector takes 5 s to end its processes."""
        if self._current is not None:
            self._current.close()
        self._current, self._shares = None, iter(())

    @abstractmethod
    def _batches(self, is_replay: bool) -> Generator[Any]: ...

    def _timed(self, shares: Iterator[Share]) -> Iterator[Share]:
        site = self._stepper.site
        shares = islice(shares, self._limit)
        while True:
            site.peers.check_not_aborted()
            with site.timers.record("data"):
                share = next(shares, None)
                if share is None:
                    return
                if site.device.type != "cpu":
                    moved = move(share.batch, site.device, on_side_stream=site.settings.fast_paths)
                    self._stepper.arrival = moved, share.batch
                    share = share._replace(batch=moved)
            yield share


class TrainingBatches(Batches):
    """Asking for the next batch commits the one before, whoever wrote the loop."""

    def __init__(
        self,
        stepper: Stepper,
        source: Source,
        shares: Iterator[Share],
        limit: int | None,
        watcher: Watcher | None,
        is_divisible: bool,
    ) -> None:
        super().__init__(stepper, source, stepper.position, limit)
        self._shares = shares
        self._watcher, self._is_divisible = watcher, is_divisible
        self._num_taken = 0  # in this pass
        self._shown_loss: float | None = None
        self._next_reading = 0.0

    @property
    def has_ended_epoch(self) -> bool:
        """Whether the epoch's last batch is done, as against this call's."""
        return self._stepper.is_at_epoch_end or self._stepper.position.epoch > self._start.epoch

    def finish(self) -> Iterator[Share] | None:
        """End the call. Return the epoch's remaining shares, or None if it has ended."""
        stepper = self._stepper
        stepper.commit()
        is_cut_short = self._num_taken == self._limit and not stepper.is_at_epoch_end
        if stepper.position.epoch == self._start.epoch and not is_cut_short:
            stepper.end_epoch()
        stepper.finish()
        return self._shares if stepper.position.epoch == self._start.epoch else None

    def _batches(self, is_replay: bool) -> Generator[Any]:
        stepper = self._stepper
        if is_replay:
            self._rewind()
        for share in self._timed(self._shares):
            stepper.begin(share)
            self._num_taken += 1
            self.num_batches += 1
            self.num_samples += share.num_samples
            yield share.batch
            stepper.commit()
            ledger = stepper.site.ledger
            if self._watcher is not None and self._watcher(self._progress()):
                ledger.wants_stop = True
            if ledger.must_stop or (ledger.wants_stop and stepper.site.peers.size == 1):
                self._limit = self._num_taken
                break
        if self._num_taken == 0 and self._start.sample == 0:
            raise self._source.empty_error()
        if self._num_taken != self._limit:
            stepper.is_at_epoch_end = True

    def _rewind(self) -> None:
        stepper = self._stepper
        if stepper.has_batch and not (
            stepper.updater.num_updates or stepper.updater.deferred
        ):  # it was only looked at
            self.num_batches -= 1
            self.num_samples -= stepper.num_samples
            stepper.put_back()
        stepper.commit()
        start = self._start
        stepper.position = Position(
            start.epoch, start.batch, start.sample, stepper.position.global_step
        )
        stepper.is_at_epoch_end, self._num_taken = False, 0
        self._shares = self._source.read(stepper.seed, stepper.position)

    def _progress(self) -> Progress:
        # Reading the loss makes the CPU wait for a GPU, so that is done only now and then.
        if self._stepper.site.device.type == "cpu" or time.monotonic() > self._next_reading:
            loss = to_plain(settled(self._stepper.last_loss))
            self._shown_loss = loss if isinstance(loss, float) else None
            self._next_reading = time.monotonic() + _LOSS_READING_INTERVAL_S
        shown = self._shown_loss
        return Progress(
            self._start.epoch + 1, self._num_taken, self._length, shown, self._is_divisible
        )


class ValidationBatches(Batches):
    """Nothing is synced here, so a worker with no share of the last batch just ends early."""

    def __init__(self, stepper: Stepper, source: Source, limit: int | None) -> None:
        super().__init__(stepper, source, Position(), limit)
        shares = source.read(stepper.seed, self._start)
        first = list(islice(shares, 1))
        if not any(stepper.site.peers.gather(bool(first))):
            raise source.empty_error()
        self._shares = chain(first, shares)

    def _batches(self, is_replay: bool) -> Generator[Any]:
        stepper = self._stepper
        if is_replay:
            self._shares = self._source.feed.read(stepper.seed, self._start).shares
        for index, share in enumerate(self._timed(self._shares)):
            # A loop that gets no batch at all tends to divide by zero, so it gets a stand-in.
            if share.num_samples == 0 and index > 0:
                return
            path = ("validate", stepper.position.global_step, index, stepper.site.peers.rank)
            seed_globals(derive(stepper.seed, *path), stepper.site.device)
            stepper.num_samples = share.num_samples
            standing_in.set(share.num_samples == 0)
            self.num_batches += 1
            self.num_samples += share.num_samples
            yield share.batch
