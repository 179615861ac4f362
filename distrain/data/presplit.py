"""Read loaders that are already split by rank, and may have different lengths."""

import struct
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any

import torch

from distrain.containers import leaves
from distrain.data.batches import fingerprint
from distrain.data.reader import BatchReader, Cut, EpochStream, LocalBatch, Position
from distrain.distributed.communicator import Communicator
from distrain.errors import ArgumentError

_STATUS = struct.Struct("<q?")  # samples in this rank's batch, and whether more will follow
_NUM_COMPARED = 8  # batches, since a few may be alike by chance


class PresplitReader(BatchReader):
    """Wraps this rank's reader, and pads it with dummy batches until the longest loader ends."""

    def __init__(
        self, own: BatchReader, comm: Communicator, for_training: bool, must_differ: bool
    ) -> None:
        self._own, self._comm, self._for_training = own, comm, for_training
        self._must_compare, self.takes_whole_batches = must_differ, own.takes_whole_batches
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

    def collate_in_parts(self, cut: Cut | None) -> None:
        self._own.collate_in_parts(cut)

    def close(self) -> None:
        self._own.close()

    def _synchronized(
        self, local_batches: Iterator[LocalBatch], plans: list[Any], seed: int, start: Position
    ) -> Iterator[LocalBatch]:
        dummy_batch, stream = None, start.stream
        if self._must_compare:
            local_batches = self._compared(local_batches)
        for index in count():
            local_batch = next(local_batches, None)
            sizes, more = zip(*self._statuses(local_batch, plans, index), strict=True)
            if not any(sizes):
                return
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

    def _compared(self, batches: Iterator[LocalBatch]) -> Iterator[LocalBatch]:
        """Refuse loaders that give all ranks the same samples. Collective."""
        first: list[LocalBatch] = []
        for number in (1, _NUM_COMPARED - 1):
            first += islice(batches, number)
            data = [batch.data for batch in first]
            seen = self._comm.all_gather_object(any(map(_has_samples, data)) and fingerprint(data))
            if len(set(seen)) > 1 or len(seen) == 1 or not seen[0]:
                self._must_compare = False
                return chain(first, batches)
        raise ArgumentError(
            "The training loaders count as already split, but give all workers the same batches. "
            "Leave the splitting to distrain, with no DistributedSampler and no "
            "add_dist_sampler=False, or bring torch.distributed.get_rank() into the loader: the "
            "global generators are seeded alike on all workers."
        )

    def _first(self, seed: int, epoch: int) -> LocalBatch:
        if (local_batch := self._own.dummy_batch(seed, epoch)) is not None:
            return local_batch
        raise ArgumentError(
            "data_creator's training loader is empty on this worker. Loaders that are already "
            "split must give every worker at least one batch."
        )


def _has_samples(batch: Any) -> bool:
    """An operator that makes its own data may get a constant or a count, only to set its pace."""
    found = list(leaves(batch))
    if len(found) != 1:
        return True
    if not isinstance(found[0], torch.Tensor):
        return not isinstance(found[0], int | None)
    steps = found[0].flatten().double().diff()
    return not (steps.eq(0).all() or steps.eq(1).all())
