"""Feed from data without indices. Every worker reads all of it, and keeps its own part."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, repeat
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from distrain.data import order
from distrain.data.batches import count_samples, detached_from_source, fingerprint
from distrain.data.reader import (
    BatchReader,
    LocalBatch,
    Position,
    Reading,
    Split,
    altered,
    count_batches,
    length_of,
    marking_last,
)

T = TypeVar("T")


class _CollateOwn:
    """Collates one worker's part of the samples of a global batch."""

    def __init__(self, collate: Callable[[Any], Any], split: Split) -> None:
        self._collate, self._split = collate, split

    def __call__(self, samples: list[Any]) -> tuple[Any, int, int, int]:
        own, is_own = self._split.take(samples)
        seen = fingerprint(samples[-1]) if len(self._split.sizes) > 1 else 0
        return self._collate(own), len(own) if is_own else 0, len(samples), seen


class _Requests:
    """The batch sampler of a stream, whose lists say only how many samples to take."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.first_size = 0

    def __iter__(self) -> Iterator[list[None]]:
        first = [[None] * self.first_size] if self.first_size else []
        return chain(first, repeat([None] * self._size))


class StreamReader(BatchReader):
    """A DataLoader that batches an IterableDataset: global batches are cut, then split."""

    def __init__(self, loader: DataLoader[Any], split: Split) -> None:
        self._loader, self._size = loader, split.size
        self.global_batch_size = split.size
        self._requests = _Requests(split.size)
        collate = _CollateOwn(loader.collate_fn, split)
        self._altered = altered(loader, batch_sampler=self._requests, collate_fn=collate)

    def num_batches_left(self, position: Position) -> int | None:
        total = length_of(self._loader.dataset)
        return count_batches(total, self._size, self._loader.drop_last, position.sample)

    def read(self, seed: int, position: Position) -> Reading:
        # After a change of batch size, one short batch lines the others up with the position.
        is_one_stream = self._loader.num_workers <= 1
        self._requests.first_size = position.sample % self._size if is_one_stream else 0
        order.start_epoch(self._loader, seed, position.epoch)
        items = order.seeded(self._altered, seed, position.epoch, chunk_size=1)
        first, items = _peek(skipping(items, position.sample, lambda item: item[2]))
        local_batches = (
            LocalBatch(batch, num_own, num_all, is_last)
            for (batch, num_own, num_all, _), is_last in marking_last(items)
        )
        return Reading(local_batches, first[0][3] if first else 0)

    def close(self) -> None:
        self._altered = altered(self._altered)


class RoundRobinReader(BatchReader):
    """Any other iterable of batches. They stay whole, and are dealt out one to each worker."""

    def __init__(self, loader: Iterable[Any], split: Split) -> None:
        self._loader, self._rank, self._num_workers = loader, split.rank, len(split.sizes)
        self._drop_last = getattr(loader, "drop_last", False) is True

    def num_batches_left(self, position: Position) -> int | None:
        total = count_batches(length_of(self._loader), self._num_workers, self._drop_last)
        return count_batches(total, 1, False, position.batch)

    def read(self, seed: int, position: Position) -> Reading:
        order.start_epoch(self._loader, seed, position.epoch)
        batches = order.seeded(self._loader, seed, position.epoch, chunk_size=1)
        batches = skipping(batches, position.sample, count_samples)
        if not isinstance(self._loader, list | tuple | DataLoader):  # since batches are read ahead
            batches = map(detached_from_source, batches)
        first, batches = _peek(batches)
        return Reading(self._deal(batches), fingerprint(first) if self._num_workers > 1 else 0)

    def _deal(self, batches: Iterator[Any]) -> Iterator[LocalBatch]:
        for group, is_last in marking_last(groups_of(batches, self._num_workers, self._drop_last)):
            sizes = [count_samples(batch) for batch in group]
            if self._rank < len(group):
                yield LocalBatch(group[self._rank], sizes[self._rank], sum(sizes), is_last)
            else:
                yield LocalBatch(group[0], 0, sum(sizes), is_last)


def groups_of(items: Iterator[T], size: int, drop_last: bool = False) -> Iterator[list[T]]:
    while group := list(islice(items, size)):
        if len(group) == size or not drop_last:
            yield group


def skipping(items: Iterator[T], num_samples: int, size_of: Callable[[T], int]) -> Iterator[T]:
    """The batches after the first ``num_samples`` samples."""
    for item in items:
        if num_samples > 0:
            if size_of(item) <= num_samples:
                num_samples -= size_of(item)
                continue
            warnings.warn(
                "The loader's batches have changed and cannot be cut at the saved position, so "
                f"{num_samples} samples are used a second time in this epoch.",
                stacklevel=1,
            )
            num_samples = 0
        yield item


def _peek(items: Iterator[T]) -> tuple[list[T], Iterator[T]]:
    first = list(islice(items, 1))
    return first, chain(first, items)
