"""Read iterable-style data. Every rank reads all of it, and keeps its own part."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, repeat
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from distrain.containers import leaves, map_leaves
from distrain.data import order
from distrain.data.batches import clone_batch, count_samples, fingerprint
from distrain.data.collate import CollatingReader, CountingCollate
from distrain.data.counting import count_ready_made
from distrain.data.generators import generators_in, seed_generators
from distrain.data.reader import (
    BatchReader,
    EpochStream,
    LocalBatch,
    Position,
    Split,
    clone_loader,
    count_batches,
    length_of,
    marking_last,
)
from distrain.data.stateful import Open, Resumed, StatefulStream
from distrain.errors import ArgumentError

T = TypeVar("T")


class OwnStream(NamedTuple):
    stream: StatefulStream
    reader: str  # the key of this rank's bookmark


class _Collated(NamedTuple):
    data: Any
    num_samples: int
    num_consumed: int
    first_checksum: int  # of the global batch's first sample, to check a stream's state
    last_checksum: int  # of its last one, to compare the ranks


class _CollateLocal:
    """Collates one rank's part of the samples of a global batch."""

    def __init__(self, collate: CountingCollate, split: Split, rank: int, has_state: bool) -> None:
        self._collate, self._has_state = collate, has_state
        self._split, self._rank, self._num_calls = split, rank, 0

    def __call__(self, samples: list[Any]) -> _Collated:
        first = fingerprint(samples[0]) if self._has_state else 0
        own, is_own = self._split.take(samples)
        last = fingerprint(samples[-1]) if len(self._split.sizes) > 1 else 0
        self._num_calls += get_worker_info() is not None  # a process is seeded only at its start
        batch, size = self._collate(own, self._rank, self._num_calls)
        if size == 0 and len(self._split.sizes) > 1:
            batch = self._collate.whole(samples)
        size = len(own) if size is None else size
        return _Collated(batch, size * is_own, len(samples), first, last)


class _SizeOnlySampler:
    """The batch sampler of a stream, whose lists say only how many samples to take."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.first_size = 0

    def __iter__(self) -> Iterator[list[None]]:
        first = [[None] * self.first_size] if self.first_size else []
        return chain(first, repeat([None] * self._size))


class StreamReader(CollatingReader):
    """Has a DataLoader over an IterableDataset form global batches, and splits them."""

    def __init__(
        self,
        loader: DataLoader[Any],
        split: Split,
        rank: int,
        is_presplit: bool,
        stateful: OwnStream | None,
    ) -> None:
        self._loader, self._size, self._is_presplit = loader, split.size, is_presplit
        self._stateful = stateful
        self.global_batch_size = split.size
        self._sampler = _SizeOnlySampler(split.size)
        self._collate = CountingCollate(loader, is_split=len(split.sizes) > 1)
        collate = _CollateLocal(self._collate, split, rank, has_state=stateful is not None)
        self._clone = clone_loader(loader, batch_sampler=self._sampler, collate_fn=collate)
        # Processes are seeded, and copy the data set, only when they start. A stream that is
        # already split may count on them to carry its own generators into the next epoch.
        if not (is_presplit and generators_in(loader.dataset)) or order.data_by_epoch(loader):
            self._clone = clone_loader(self._clone, persistent_workers=False)

    def num_batches_left(self, position: Position) -> int | None:
        total = length_of(self._loader.dataset)
        return count_batches(total, self._size, self._loader.drop_last, position.sample)

    def read(self, seed: int, position: Position) -> EpochStream:
        def open_at(num_read: int) -> Iterator[Any]:
            # After a change of batch size, one short batch aligns the others with the position.
            is_aligned = self._loader.num_workers <= 1 and not num_read
            self._sampler.first_size = position.sample % self._size if is_aligned else 0
            if not num_read:
                start_epoch()
            return order.seeded(self._clone, seed, position.epoch, 1, num_read)

        def start_epoch() -> None:
            order.start_epoch(self._loader, seed, position.epoch)
            if not self._is_presplit:  # or else its generators may be meant to differ by rank
                seed_generators(generators_in(self._loader.dataset), seed, "stream", position.epoch)

        if self._stateful is not None:
            start_epoch()  # before its state is loaded
        items, is_there = _read(self._stateful, open_at, attrgetter("first_checksum"), position)
        to_skip = 0 if is_there else position.sample
        first, items = _peek(skipping(items, to_skip, lambda item: item[0].num_consumed))
        local_batches = (
            LocalBatch(item.data, item.num_samples, item.num_consumed, is_last, stream=stream)
            for (item, stream), is_last in marking_last(items)
        )
        return EpochStream(local_batches, first[0][0].last_checksum if first else 0)


class RoundRobinReader(BatchReader):
    """Reads any other iterable of batches. They stay whole, and go to the ranks round-robin."""

    def __init__(
        self, loader: Iterable[Any], split: Split, is_presplit: bool, stateful: OwnStream | None
    ) -> None:
        self._stateful, self.seeks_by_batch = stateful, is_presplit
        self._loader, self._rank, self._num_workers = loader, split.rank, len(split.sizes)
        self._drop_last = getattr(loader, "drop_last", False) is True

    def num_batches_left(self, position: Position) -> int | None:
        total = count_batches(length_of(self._loader), self._num_workers, self._drop_last)
        return count_batches(total, 1, False, position.batch)

    def read(self, seed: int, position: Position) -> EpochStream:
        def open_at(num_read: int) -> Iterator[Any]:
            if type(self._loader) in (list, tuple):
                return iter(self._loader)  # which draws no random numbers
            batches = order.seeded(self._loader, seed, position.epoch, 1, num_read)
            # Copies, since batches are read ahead.
            return batches if isinstance(self._loader, DataLoader) else map(clone_batch, batches)

        def rest_of(item: Any, start: int) -> Any:
            return None if (rest := _rest_of(item[0], start)) is None else (rest, item[1])

        if isinstance(self._loader, DataLoader) and self._loader.persistent_workers:
            self._loader = clone_loader(self._loader)  # new processes, with this epoch's data set
        order.start_epoch(self._loader, seed, position.epoch)
        items, is_there = _read(self._stateful, open_at, fingerprint, position)
        if not is_there and self.seeks_by_batch:
            items = islice(items, position.batch, None)
        elif not is_there:
            items = skipping(items, position.sample, lambda item: count_samples(item[0]), rest_of)
        first, items = _peek(items)
        seen = fingerprint([batch for batch, _ in first]) if self._num_workers > 1 else 0
        return EpochStream(self._round_robin(items), seen)

    def _round_robin(self, items: Iterator[Any]) -> Iterator[LocalBatch]:
        latest = None  # the bookmark after the epoch's last group lies behind any dropped batches

        def noted(item: Any) -> Any:
            nonlocal latest
            latest = item[1]
            return item

        groups = groups_of(map(noted, items), self._num_workers, self._drop_last)
        for pairs, is_last in marking_last(groups):
            group, stream = [batch for batch, _ in pairs], latest if is_last else pairs[-1][1]
            sizes = [count_samples(batch) for batch in group]  # what saved positions count
            if self._rank < len(group):
                own = group[self._rank]
                yield LocalBatch(own, count_ready_made(own), sum(sizes), is_last, stream=stream)
            else:
                yield LocalBatch(group[0], 0, sum(sizes), is_last, stream=stream)


def _read(
    stateful: OwnStream | None, open_at: Open, checksum: Callable[[Any], int], position: Position
) -> Resumed:
    if stateful is None:
        return Resumed(zip(open_at(0), repeat(None)), False)
    return stateful.stream.read(open_at, checksum, position, stateful.reader)


def groups_of(items: Iterator[T], size: int, drop_last: bool = False) -> Iterator[list[T]]:
    while group := list(islice(items, size)):
        if len(group) == size or not drop_last:
            yield group


def skipping(
    items: Iterator[T],
    num_samples: int,
    size_of: Callable[[T], int],
    rest_of: Callable[[T, int], T | None] = lambda item, start: None,
) -> Iterator[T]:
    """The batches after the first ``num_samples`` samples. Their size may have changed since."""
    for item in items:
        if num_samples <= 0:
            yield item
            continue
        if size_of(item) > num_samples:
            if (rest := rest_of(item, num_samples)) is None:
                raise ArgumentError(
                    "The loader's batches have changed and cannot be cut at the position, so "
                    f"{num_samples} samples would be used twice. Finish this epoch with the batch "
                    "size that it began with."
                )
            yield rest
        num_samples -= size_of(item)


def _rest_of(batch: Any, start: int) -> Any:
    """The samples from ``start`` on, if all that the batch holds has them first."""
    size, found = count_samples(batch), list(leaves(batch))
    if all(isinstance(x, torch.Tensor | np.ndarray) and x.shape[:1] == (size,) for x in found):
        return map_leaves(lambda leaf: leaf[start:], batch) if found else None
    return None


def _peek(items: Iterator[T]) -> tuple[list[T], Iterator[T]]:
    first = list(islice(items, 1))
    return first, chain(first, items)
