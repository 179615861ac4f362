"""Read loaders that are already split by rank, and may have different lengths."""

import struct
import warnings
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

from distrain.data.batches import fingerprint
from distrain.data.reader import BatchReader, EpochStream, LocalBatch, Position
from distrain.distributed.communicator import Communicator
from distrain.errors import ArgumentError

_STATUS = struct.Struct("<q?")  # samples in this rank's batch, and whether more will follow


class PresplitReader(BatchReader):
    """Wraps this rank's reader, and pads it with dummy batches until the longest loader ends."""

    def __init__(self, own: BatchReader, comm: Communicator, for_training: bool) -> None:
        self._own, self._comm, self._for_training = own, comm, for_training
        self._must_compare, self.takes_whole_batches = True, own.takes_whole_batches
        sizes, lengths = zip(
            *comm.all_gather_object((own.global_batch_size, own.num_batches_left(Position()))),
            strict=True,
        )
        self.global_batch_size = None if None in sizes else sum(sizes)
        self._length: int | None = None if None in lengths else max(lengths)

    def num_batches_left(self, position: Position) -> int | None:
        return None if self._length is None else max(0, self._length - position.batch)

    def read(self, seed: int, position: Position) -> EpochStream:
        # The position counts the samples of all ranks, so each rank seeks by its batch index.
        size = self._own.global_batch_size
        seeks = bool(size) or self._own.seeks_by_batch
        batch = position.batch if seeks else 0
        start = Position(position.epoch, batch, batch * (size or 0), stream=position.stream)
        local_batches = islice(self._own.read(seed, start).batches, position.batch - batch, None)
        if not self._for_training:
            return EpochStream(local_batches, 0)
        plans = self._comm.all_gather_object(self._own.batch_sizes(start))
        return EpochStream(self._synchronized(local_batches, plans, seed, position), 0)

    def close(self) -> None:
        self._own.close()

    def _synchronized(
        self, local_batches: Iterator[LocalBatch], plans: list[Any], seed: int, start: Position
    ) -> Iterator[LocalBatch]:
        dummy_batch, stream = None, start.stream
        for index in count():
            local_batch = next(local_batches, None)
            sizes, more = zip(*self._statuses(local_batch, plans, index), strict=True)
            if not any(sizes):
                return
            if self._must_compare:
                self._compare(local_batch)
            num_samples = local_batch.num_samples if local_batch else 0
            if local_batch is None:
                local_batch = dummy_batch = dummy_batch or self._first(seed, start.epoch)
            else:
                stream = local_batch.stream
            first_rank = next(rank for rank, size in enumerate(sizes) if size)
            yield LocalBatch(
                local_batch.data, num_samples, sum(sizes), not any(more), first_rank, stream
            )

    def _statuses(
        self, own: LocalBatch | None, plans: list[Any], index: int
    ) -> list[tuple[Any, ...]]:
        """Each rank's status. Ranks whose loaders have indices work it out with no collective."""
        if None not in plans:
            return [
                (size if index < full else rest * (index == full), index + 1 < full + bool(rest))
                for full, size, rest in plans
            ]
        status = _STATUS.pack(*((own.num_consumed, not own.is_last) if own else (0, False)))
        return list(map(_STATUS.unpack, self._comm.all_gather_bytes(status)))

    def _compare(self, local_batch: LocalBatch | None) -> None:
        self._must_compare = False
        seen = self._comm.all_gather_object(local_batch and fingerprint(local_batch.data))
        if len(set(seen)) == 1 and seen[0] and self._comm.rank == 0:
            warnings.warn(
                "The training loaders count as already split, but all workers have got the same "
                "first batch. The global generators are seeded alike for them, so a loader that "
                "draws its samples at random must bring in torch.distributed.get_rank().",
                stacklevel=1,
            )

    def _first(self, seed: int, epoch: int) -> LocalBatch:
        if (local_batch := self._own.dummy_batch(seed, epoch)) is not None:
            return local_batch
        raise ArgumentError(
            "data_creator's training loader is empty on this worker. Loaders that are already "
            "split must give every worker at least one batch."
        )
