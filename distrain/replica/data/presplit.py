"""Feed from loaders that are already split by worker, and may end at different times."""

import struct
import warnings
from collections.abc import Iterator
from itertools import islice

from distrain.errors import ArgumentError
from distrain.replica.data.batches import fingerprint
from distrain.replica.data.feed import Feed, Position, Reading, Share
from distrain.replica.peers import Peers

_STATUS = struct.Struct("<q?")  # samples in this worker's batch, and whether more will follow


class PresplitFeed(Feed):
    """Keeps the workers in step until the longest loader ends."""

    def __init__(self, own: Feed, peers: Peers, for_training: bool) -> None:
        self._own, self._peers, self._for_training = own, peers, for_training
        self._must_compare, self.takes_whole_batches = True, own.takes_whole_batches
        sizes, lengths = zip(
            *peers.gather((own.global_batch_size, own.num_batches_left(Position()))), strict=True
        )
        self.global_batch_size = None if None in sizes else sum(sizes)
        self._length: int | None = None if None in lengths else max(lengths)

    def num_batches_left(self, position: Position) -> int | None:
        return None if self._length is None else max(0, self._length - position.batch)

    def read(self, seed: int, position: Position) -> Reading:
        # The position counts all workers' samples, so each finds its own place by the batches.
        size = self._own.global_batch_size
        start = Position(position.epoch, sample=position.batch * (size or 0))
        shares = islice(self._own.read(seed, start).shares, 0 if size else position.batch, None)
        if not self._for_training:
            return Reading(shares, 0)
        return Reading(self._in_step(shares, seed, position.epoch), 0)

    def close(self) -> None:
        self._own.close()

    def _in_step(self, shares: Iterator[Share], seed: int, epoch: int) -> Iterator[Share]:
        stand_in = None
        while True:
            share = next(shares, None)
            status = _STATUS.pack(
                *((share.num_samples, not share.is_last) if share else (0, False))
            )
            sizes, more = zip(*map(_STATUS.unpack, self._peers.exchange(status)), strict=True)
            if not any(sizes):
                return
            if self._must_compare:
                self._compare(share)
            if share is None:
                share = stand_in = stand_in or self._first(seed, epoch)
            first_rank = next(rank for rank, size in enumerate(sizes) if size)
            yield Share(share.batch, sizes[self._peers.rank], sum(sizes), not any(more), first_rank)

    def _compare(self, share: Share | None) -> None:
        self._must_compare = False
        seen = self._peers.gather(share and fingerprint(share.batch))
        if len(set(seen)) == 1 and seen[0] and self._peers.rank == 0:
            warnings.warn(
                "The training loaders count as already split, but all workers have got the same "
                "first batch. The global generators are seeded alike for them, so a loader that "
                "draws its samples at random must bring in torch.distributed.get_rank().",
                stacklevel=1,
            )

    def _first(self, seed: int, epoch: int) -> Share:
        if (share := self._own.stand_in(seed, epoch)) is not None:
            return share
        raise ArgumentError(
            "data_creator's training loader is empty on this worker. Loaders that are already "
            "split must give every worker at least one batch."
        )
