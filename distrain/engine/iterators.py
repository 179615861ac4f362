"""The iterators that an operator's ``train_epoch`` and ``validate`` are given."""

import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from itertools import chain, islice
from typing import Any

from distrain.data.batches import move
from distrain.data.reader import LocalBatch, Position
from distrain.data.source import Source
from distrain.distributed.rng import derive, seed_globals
from distrain.engine.loop import TrainLoop
from distrain.metrics.meters import is_dummy_batch, settled, to_plain
from distrain.metrics.progress import Progress, ProgressCallback

_LOSS_READING_INTERVAL_S = 0.5


class Batches(ABC):
    """One call's batches. Iterating again replays them."""

    def __init__(self, loop: TrainLoop, source: Source, start: Position, limit: int | None) -> None:
        self._loop, self._source, self._start, self._limit = loop, source, start, limit
        self._local_batches: Iterator[LocalBatch] = iter(())
        self._current: Generator[Any] | None = None
        self.num_batches = 0
        self.num_samples = 0
        left = source.reader.num_batches_left(start)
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
        self._current, self._local_batches = None, iter(())

    @abstractmethod
    def _batches(self, is_replay: bool) -> Generator[Any]: ...

    def _timed(self, local_batches: Iterator[LocalBatch]) -> Iterator[LocalBatch]:
        context = self._loop.context
        local_batches = islice(local_batches, self._limit)
        while True:
            context.comm.check_not_aborted()
            with context.timers.record("data"):
                local_batch = next(local_batches, None)
                if local_batch is None:
                    return
                if context.device.type != "cpu":
                    moved = move(
                        local_batch.batch,
                        context.device,
                        on_side_stream=context.settings.fast_paths,
                    )
                    self._loop.arrival = moved, local_batch.batch
                    local_batch = local_batch._replace(batch=moved)
            yield local_batch


class TrainingBatches(Batches):
    """Asking for the next batch commits the one before, whoever wrote the loop."""

    def __init__(
        self,
        loop: TrainLoop,
        source: Source,
        local_batches: Iterator[LocalBatch],
        limit: int | None,
        on_progress: ProgressCallback | None,
        is_divisible: bool,
    ) -> None:
        super().__init__(loop, source, loop.position, limit)
        self._local_batches = local_batches
        self._on_progress, self._is_divisible = on_progress, is_divisible
        self._num_taken = 0  # in this pass
        self._shown_loss: float | None = None
        self._next_reading = 0.0

    @property
    def has_ended_epoch(self) -> bool:
        """Whether the epoch's last batch is done, as against this call's."""
        return self._loop.is_at_epoch_end or self._loop.position.epoch > self._start.epoch

    def finish(self) -> Iterator[LocalBatch] | None:
        """End the call. Return the epoch's remaining shares, or None if it has ended."""
        loop = self._loop
        loop.commit()
        is_cut_short = self._num_taken == self._limit and not loop.is_at_epoch_end
        if loop.position.epoch == self._start.epoch and not is_cut_short:
            loop.end_epoch()
        loop.finish()
        return self._local_batches if loop.position.epoch == self._start.epoch else None

    def _batches(self, is_replay: bool) -> Generator[Any]:
        loop = self._loop
        if is_replay:
            self._rewind()
        for local_batch in self._timed(self._local_batches):
            loop.begin(local_batch)
            self._num_taken += 1
            self.num_batches += 1
            self.num_samples += local_batch.num_samples
            yield local_batch.batch
            loop.commit()
            step_log = loop.context.step_log
            if self._on_progress is not None and self._on_progress(self._progress()):
                step_log.wants_stop = True
            if step_log.must_stop or (step_log.wants_stop and loop.context.comm.size == 1):
                self._limit = self._num_taken
                break
        if self._num_taken == 0 and self._start.sample == 0:
            raise self._source.empty_error()
        if self._num_taken != self._limit:
            loop.is_at_epoch_end = True

    def _rewind(self) -> None:
        loop = self._loop
        if loop.has_batch and not (
            loop.optimizer_step.num_updates or loop.optimizer_step.deferred
        ):  # it was only looked at
            self.num_batches -= 1
            self.num_samples -= loop.num_samples
            loop.put_back()
        loop.commit()
        start = self._start
        loop.position = Position(start.epoch, start.batch, start.sample, loop.position.global_step)
        loop.is_at_epoch_end, self._num_taken = False, 0
        self._local_batches = self._source.read(loop.seed, loop.position)

    def _progress(self) -> Progress:
        # Reading the loss makes the CPU wait for a GPU, so that is done only now and then.
        if self._loop.context.device.type == "cpu" or time.monotonic() > self._next_reading:
            loss = to_plain(settled(self._loop.last_loss))
            self._shown_loss = loss if isinstance(loss, float) else None
            self._next_reading = time.monotonic() + _LOSS_READING_INTERVAL_S
        shown = self._shown_loss
        return Progress(
            self._start.epoch + 1, self._num_taken, self._length, shown, self._is_divisible
        )


class ValidationBatches(Batches):
    """Nothing is synced here, so a worker with no share of the last batch just ends early."""

    def __init__(self, loop: TrainLoop, source: Source, limit: int | None) -> None:
        super().__init__(loop, source, Position(), limit)
        local_batches = source.read(loop.seed, self._start)
        first = list(islice(local_batches, 1))
        if not any(loop.context.comm.gather(bool(first))):
            raise source.empty_error()
        self._local_batches = chain(first, local_batches)

    def _batches(self, is_replay: bool) -> Generator[Any]:
        loop = self._loop
        if is_replay:
            self._local_batches = self._source.reader.read(loop.seed, self._start).local_batches
        for index, local_batch in enumerate(self._timed(self._local_batches)):
            # A loop that gets no batch at all tends to divide by zero, so it gets a stand-in.
            if local_batch.num_samples == 0 and index > 0:
                return
            path = ("validate", loop.position.global_step, index, loop.context.comm.rank)
            seed_globals(derive(loop.seed, *path), loop.context.device)
            loop.num_samples = local_batch.num_samples
            is_dummy_batch.set(local_batch.num_samples == 0)
            self.num_batches += 1
            self.num_samples += local_batch.num_samples
            yield local_batch.batch
