"""One call's batches: fetch them onto the device, count them, and hand them to an operator."""

import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from distrain.context import WorkerContext
from distrain.data.batches import move
from distrain.data.reader import Cut, LocalBatch, Position


@dataclass(slots=True)
class Call:
    """One call of ``train`` or ``validate``. An operator may make several passes over it."""

    start: Position
    limit: int | None  # for each pass: in steps if it trains, and otherwise in batches
    length: int | None  # in batches
    batches: Iterator[LocalBatch]
    cut: Cut | None = None  # into micro-batches
    num_steps: int = 0  # in this pass
    num_batches: int = 0
    num_samples: int = 0
    num_own_batches: int = 0  # those that the operator took from its loader, and not its iterator
    num_own_samples: int = 0
    is_whole: bool = False  # whether each rank validates on the batches of all
    data_seconds: float = 0.0  # waited for batches
    began: float = field(default_factory=time.perf_counter)

    @property
    def is_over(self) -> bool:
        return self.num_steps == self.limit

    @property
    def counts(self) -> tuple[int, int]:
        """The batches and samples that the result reports."""
        if self.num_batches:
            return self.num_batches, self.num_samples
        return self.num_own_batches, self.num_own_samples

    def count_batch(self, batch: LocalBatch) -> None:
        self.num_batches += batch.begins_batch
        self.num_samples += batch.num_samples

    def count_own_batch(self, num_samples: int) -> None:
        self.num_own_batches += 1
        self.num_own_samples += num_samples


class BatchIterator:
    """What ``train_epoch`` and ``validate`` receive. Iterating again replays the call's batches."""

    def __init__(
        self,
        start_pass: Callable[[bool], Generator[Any]],
        length: int | None,
        has_ended_epoch: Callable[[], bool] = lambda: False,
    ) -> None:
        self._start_pass, self._length, self._has_ended_epoch = start_pass, length, has_ended_epoch
        self._current: Generator[Any] | None = None

    @property
    def has_ended_epoch(self) -> bool:
        """Whether the epoch's last training batch is done, and not just this call's."""
        return self._has_ended_epoch()

    @property
    def is_open(self) -> bool:
        return self._current is not None

    def __iter__(self) -> Iterator[Any]:
        self._current = self._start_pass(self._current is not None)
        return self._current

    def __next__(self) -> Any:
        return next(self._current or iter(self))

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("This iterator has no length, because its loader has none.")
        return self._length

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the loader now: the garbage collector takes 5 s to end its processes."""
        if self._current is not None:
            self._current.close()
        self._current = None


def fetch(
    context: WorkerContext, call: Call, batches: Iterator[LocalBatch]
) -> Iterator[tuple[LocalBatch, Any]]:
    """Yield each batch together with its data on the device."""
    while True:
        context.comm.begin_batch()
        with context.timers.record("data"):
            start, batch = time.perf_counter(), next(batches, None)
            call.data_seconds += time.perf_counter() - start
            if batch is None:
                return
            data = batch.data
            if context.device.type != "cpu":
                data = move(data, context.device, on_side_stream=context.settings.fast_paths)
        yield batch, data
