"""Fetch batches onto the device, and hand them to an operator."""

from collections.abc import Callable, Generator, Iterator
from itertools import islice
from typing import Any, Self

from distrain.context import WorkerContext
from distrain.data.batches import move
from distrain.data.reader import LocalBatch
from distrain.engine.step import CallState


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
        """Release the loader now: the garbage collector takes 5 s to end its processes."""
        if self._current is not None:
            self._current.close()
        self._current = None


def fetch(context: WorkerContext, call: CallState) -> Iterator[tuple[LocalBatch, Any]]:
    """Yield each of the call's batches, together with its data on the device."""
    batches = islice(call.batches, call.limit)
    while True:
        context.comm.begin_batch()
        with context.timers.record("data"):
            if (batch := next(batches, None)) is None:
                return
            data = batch.data
            if context.device.type != "cpu":
                data = move(data, context.device, on_side_stream=context.settings.fast_paths)
        yield batch, data
