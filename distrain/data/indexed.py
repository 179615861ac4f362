"""Read a DataLoader over a map-style data set. Each rank loads only its own samples."""

import functools
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, get_worker_info

from distrain.data import order
from distrain.data.batches import fingerprint
from distrain.data.collate import CollatingReader, CountingCollate
from distrain.data.counting import count_ready_made
from distrain.data.generators import generators_in, generators_of_samplers, seed_generators
from distrain.data.reader import (
    EpochStream,
    LocalBatch,
    Position,
    Split,
    clone_loader,
    count_batches,
    length_of,
    marking_last,
)
from distrain.data.streams import groups_of, skipping
from distrain.distributed.rng import derive, seed_globals
from distrain.fast_paths import whole_batches

_NUM_COMPARED = 16  # global batches whose indices the ranks compare


class _Fetch(NamedTuple):
    """What one rank loads for one global batch."""

    index: Any
    is_own: bool
    num_consumed: int
    global_index: list[Any]


class _SeededIndex:
    """An index that seeds the loader process which unpickles it, just before the fetch."""

    def __init__(self, index: Any, seed: int) -> None:
        self._index, self._seed = index, seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_process_and_return, (self._index, self._seed)


def _seed_process_and_return(index: Any, seed: int) -> Any:
    _seed_fetch(_generators_of_process(), seed)
    return index


@functools.cache
def _generators_of_process() -> list[Any]:
    info = get_worker_info()
    return generators_in(info and info.dataset)


def _seed_fetch(generators: list[Any], seed: int) -> None:
    seed_globals(seed)
    seed_generators(generators, seed, "data set")


class _ReplaceableSampler:
    """The cloned loader's sampler. One object serves all epochs, so persistent workers survive."""

    def __init__(self) -> None:
        self.indices: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.indices


def index_source(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


class IndexedReader(CollatingReader):
    """Forms global batches in the sampler's order, and splits them.

    A custom batch sampler may have reasons for its batches, so those stay whole and go to the
    ranks round-robin.
    """

    def __init__(self, loader: DataLoader[Any], split: Split, rank: int, is_fast: bool) -> None:
        self._loader, self._split, self._rank = loader, split, rank
        self._source = index_source(loader)
        self._is_rebatched = type(self._source) is BatchSampler
        self._is_collated = loader.batch_sampler is not None
        self.global_batch_size = split.size if self._is_rebatched else None
        self._sampler = _ReplaceableSampler()
        self._collate = CountingCollate(loader, is_split=len(split.sizes) > 1)
        collating = {"batch_sampler": self._sampler, "collate_fn": self._collate}
        self._clone = clone_loader(
            loader, **collating if self._is_collated else {"sampler": self._sampler}
        )
        self._epoch: int | None = None
        self.takes_whole_batches = is_fast and whole_batches.can_take_whole_batches(loader)

    def num_batches_left(self, position: Position) -> int | None:
        if self._is_rebatched:
            total = length_of(self._source.sampler)
            return count_batches(total, self._split.size, self._source.drop_last, position.sample)
        total = count_batches(length_of(self._source), len(self._split.sizes), False)
        return count_batches(total, 1, False, position.batch)

    def read(self, seed: int, position: Position) -> EpochStream:
        order.start_epoch(self._loader, seed, position.epoch)
        if position.epoch != self._epoch and order.data_by_epoch(self._loader):
            self.close()  # persistent processes have their copy from another epoch
        self._epoch = position.epoch
        fetches = (
            self._rebatch(seed, position)
            if self._is_rebatched
            else self._round_robin(seed, position)
        )
        first = list(islice(fetches, _NUM_COMPARED))
        seen = [length_of(self._loader.dataset), [item.global_index for item in first]]
        return EpochStream(self._load(chain(first, fetches), seed, position), fingerprint(seen))

    def batch_sizes(self, position: Position) -> tuple[int, int, int] | None:
        total = length_of(self._source.sampler) if self._is_rebatched else None
        if total is None:
            return None
        full, rest = divmod(max(total - position.sample, 0), self._split.size)
        return full, self._split.size, 0 if self._source.drop_last else rest

    def _rebatch(self, seed: int, position: Position) -> Iterator[_Fetch]:
        indices = order.indices(self._source.sampler, seed, position.epoch, position.sample)
        for batch in groups_of(indices, self._split.size, self._source.drop_last):
            yield _Fetch(*self._split.take(batch), len(batch), batch)

    def _round_robin(self, seed: int, position: Position) -> Iterator[_Fetch]:
        def size_of(index: Any) -> int:
            return len(index) if self._is_collated else 1

        # Copied at once, since a sampler may reuse the list that it has yielded.
        source = _CopyingSampler(self._source) if self._is_collated else self._source
        indices = order.indices(source, seed, position.epoch, 0)
        rank = self._split.rank
        left = skipping(indices, position.sample, size_of, lambda index, start: index[start:])
        for group in groups_of(left, len(self._split.sizes)):
            is_own = rank < len(group)
            yield _Fetch(group[rank if is_own else 0], is_own, sum(map(size_of, group)), group)

    def _load(
        self, fetches: Iterator[_Fetch], seed: int, position: Position
    ) -> Iterator[LocalBatch]:
        if self.takes_whole_batches:  # this draws no random numbers, so it needs no seed
            for item, is_last in marking_last(fetches):
                batch = whole_batches.whole_batch(self._loader.dataset, list(item.index))
                yield LocalBatch(batch, len(item.index) * item.is_own, item.num_consumed, is_last)
            return
        sent: deque[tuple[_Fetch, bool]] = deque()
        generators = generators_in(self._loader.dataset, generators_of_samplers(self._loader))

        def send() -> Iterator[Any]:
            sample = position.sample
            for item, is_last in marking_last(fetches):
                sent.append((item, is_last))
                fetch_seed = derive(seed, "fetch", position.epoch, sample, self._rank)
                sample += item.num_consumed
                if self._loader.num_workers:
                    yield _SeededIndex(item.index, fetch_seed)
                else:
                    _seed_fetch(generators, fetch_seed)
                    yield item.index

        self._sampler.indices = send()
        seed_globals(derive(seed, "processes", position.epoch, self._rank))
        sample = position.sample
        for loaded in self._clone:
            item, is_last = sent.popleft()
            batch, size = loaded if self._is_collated else (loaded, count_ready_made(loaded))
            if size == 0 and self._is_collated and len(self._split.sizes) > 1:
                _seed_fetch(generators, derive(seed, "dummy", position.epoch, sample, self._rank))
                batch = self._dummy_batch(item)
            size = len(item.index) if size is None else size
            sample += item.num_consumed
            yield LocalBatch(batch, size if item.is_own else 0, item.num_consumed, is_last)

    def _dummy_batch(self, item: _Fetch) -> Any:
        """For a rank whose samples were all dropped: the first other share of which some stay."""
        size, whole = len(item.index), item.global_index
        shares = groups_of(iter(whole), size) if self._is_rebatched else whole
        seen = []
        for share in shares:
            seen += [self._loader.dataset[index] for index in share]
            if sum(sample is not None for sample in seen) > 1:  # BatchNorm needs two
                batch, num_kept = self._collate(list(seen))
                if num_kept:
                    return batch
        return self._collate.whole(seen)


class _CopyingSampler:
    def __init__(self, batch_sampler: Any) -> None:
        self._batch_sampler = batch_sampler

    def __iter__(self) -> Iterator[Any]:
        return (list(batch) if type(batch) is list else batch for batch in self._batch_sampler)
