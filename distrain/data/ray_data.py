"""Read a Ray Dataset, which runs once an epoch and streams its blocks to the ranks."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from distrain.containers import Columns
from distrain.data.reader import BatchReader, EpochStream, LocalBatch, Position, marking_last
from distrain.distributed.communicator import Communicator
from distrain.errors import ArgumentError


def is_dataset(value: Any) -> bool:
    """Whether it is a Ray Dataset, without importing Ray."""
    return any(kind.__module__ == "ray.data.dataset" for kind in type(value).__mro__)


class Stream:
    """A loader over a whole Dataset."""

    def __init__(self, dataset: Any, batch_size: int) -> None:
        # Ordered blocks go to the same ranks each time, which lets a run resume exactly.
        dataset.context.execution_options.preserve_order = True
        self.source, self.rows_per_batch = dataset, batch_size

    def __iter__(self) -> Iterator[Columns]:
        return self.batches_of(self.source)

    def batches_of(self, shard: Any) -> Iterator[Columns]:
        for batch in shard.iter_batches(batch_size=self.rows_per_batch, batch_format="numpy"):
            yield Columns({name: _as_tensor(column) for name, column in batch.items()})


class RayDataReader(BatchReader):
    """Owns this rank's shard of the stream. Shards differ in length, and may be empty."""

    def __init__(self, stream: Stream, comm: Communicator) -> None:
        self._stream, self._comm = stream, comm
        self._shard: Any = None
        self._is_drained = False
        self._example: Any = None

    def num_batches_left(self, position: Position) -> None:
        return None  # counting could run the whole pipeline

    def read(self, seed: int, position: Position) -> EpochStream:
        # Collective. A streaming_split starts its next epoch only when every shard is drained.
        if not all(self._comm.all_gather_object(self._is_drained)):
            self._shard = self._split()
        self._is_drained = False
        batches = self._draining()
        first = list(islice(batches, 1))
        if not all(self._comm.all_gather_object(bool(first))):
            self._example = next(chain.from_iterable(self._comm.all_gather_object(first)), None)
        self._example = first[0] if first else self._example
        local_batches = (
            LocalBatch(batch, batch.num_rows, batch.num_rows, is_last)
            for batch, is_last in marking_last(chain(first, batches))
        )
        return EpochStream(islice(local_batches, position.batch, None), 0)

    def dummy_batch(self, seed: int, epoch: int) -> LocalBatch | None:
        return None if self._example is None else LocalBatch(self._example, 0, 0, False)

    def close(self) -> None:
        self._shard, self._is_drained = None, False

    def _draining(self) -> Iterator[Columns]:
        yield from self._stream.batches_of(self._shard)
        self._is_drained = True

    def _split(self) -> Any:
        comm = self._comm
        if comm.size == 1:
            return self._stream.source
        import ray  # installed, since the user has made a Dataset

        is_joined = ray.is_initialized()
        if (
            len(set(comm.all_gather_object(is_joined and ray.get_runtime_context().gcs_address)))
            > 1
        ):
            raise ArgumentError("To split a Ray Dataset, all workers must join one Ray cluster.")
        packed = None
        if comm.rank == 0:  # equal=True would drop rows
            self._shards = self._stream.source.streaming_split(comm.size, equal=False)
            packed = ray.cloudpickle.dumps(self._shards)
        return ray.cloudpickle.loads(comm.broadcast_object(packed, 0))[comm.rank]


def _as_tensor(column: np.ndarray) -> Any:
    holds_lists = column.dtype == object and isinstance(column[0], np.ndarray | list)
    if holds_lists and len({np.shape(row) for row in column}) == 1:
        column = np.stack(list(column))
    if column.dtype.kind not in "biufc":
        return column
    tensor = torch.tensor(column)
    # Python's floats arrive as float64, which no ordinary model takes.
    return tensor.to(torch.get_default_dtype()) if tensor.dtype == torch.float64 else tensor
