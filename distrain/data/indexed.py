"""Feed from a DataLoader over a data set with indices. Each worker loads only its own samples."""

from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader

from distrain.data import order
from distrain.data.batches import count_samples, fingerprint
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
from distrain.data.streams import groups_of, skipping
from distrain.distributed.rng import derive, seed_globals
from distrain.fast_paths import whole_batches

_NUM_COMPARED = 16  # global batches whose indices the workers compare


class _Order(NamedTuple):
    """What one worker is to load for one global batch."""

    index: Any
    is_own: bool
    num_consumed: int
    everyone: list[Any]


class _SeedOnArrival:
    """An index that seeds the loader process which unpickles it, just before the fetch."""

    def __init__(self, index: Any, seed: int) -> None:
        self._index, self._seed = index, seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_and_return, (self._index, self._seed)


def _seed_and_return(index: Any, seed: int) -> Any:
    seed_globals(seed)
    return index


class _Slot:
    """The sampler of the altered loader. It stays, so that persistent workers can stay too."""

    def __init__(self) -> None:
        self.indices: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.indices


def index_source(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


class IndexedReader(BatchReader):
    """Cuts global batches from the sampler's order, then splits them.

    A batch sampler of the user's own may have reasons for its batches, so those stay whole and
    are dealt out, one to each worker.
    """

    def __init__(self, loader: DataLoader[Any], split: Split, salt: int, is_fast: bool) -> None:
        self._loader, self._split, self._salt = loader, split, salt
        self._source = index_source(loader)
        self._is_cut = type(self._source) is BatchSampler
        self._is_collated = loader.batch_sampler is not None
        self.global_batch_size = split.size if self._is_cut else None
        self._slot = _Slot()
        self._altered = altered(
            loader, **{"batch_sampler" if self._is_collated else "sampler": self._slot}
        )
        self.takes_whole_batches = is_fast and whole_batches.can_take_whole_batches(loader)

    def num_batches_left(self, position: Position) -> int | None:
        if self._is_cut:
            total = length_of(self._source.sampler)
            return count_batches(total, self._split.size, self._source.drop_last, position.sample)
        total = count_batches(length_of(self._source), len(self._split.sizes), False)
        return count_batches(total, 1, False, position.batch)

    def read(self, seed: int, position: Position) -> Reading:
        order.start_epoch(self._loader, seed, position.epoch)
        orders = self._cut(seed, position) if self._is_cut else self._deal(seed, position)
        first = list(islice(orders, _NUM_COMPARED))
        seen = [length_of(self._loader.dataset), [item.everyone for item in first]]
        return Reading(self._load(chain(first, orders), seed, position), fingerprint(seen))

    def close(self) -> None:
        self._altered = altered(self._altered)

    def _cut(self, seed: int, position: Position) -> Iterator[_Order]:
        indices = order.indices(self._source.sampler, seed, position.epoch, position.sample)
        for batch in groups_of(indices, self._split.size, self._source.drop_last):
            yield _Order(*self._split.take(batch), len(batch), batch)

    def _deal(self, seed: int, position: Position) -> Iterator[_Order]:
        def size_of(index: Any) -> int:
            return len(index) if self._is_collated else 1

        # Copied at once, since a sampler may refill the list that it has yielded.
        source = _Copied(self._source) if self._is_collated else self._source
        indices = order.indices(source, seed, position.epoch, 0)
        rank = self._split.rank
        for group in groups_of(skipping(indices, position.sample, size_of), len(self._split.sizes)):
            is_own = rank < len(group)
            yield _Order(group[rank if is_own else 0], is_own, sum(map(size_of, group)), group)

    def _load(
        self, orders: Iterator[_Order], seed: int, position: Position
    ) -> Iterator[LocalBatch]:
        if self.takes_whole_batches:  # which draws no random numbers
            for item, is_last in marking_last(orders):
                batch = whole_batches.whole_batch(self._loader.dataset, list(item.index))
                yield LocalBatch(batch, len(item.index) * item.is_own, item.num_consumed, is_last)
            return
        sent: deque[tuple[_Order, bool]] = deque()

        def send() -> Iterator[Any]:
            sample = position.sample
            for item, is_last in marking_last(orders):
                sent.append((item, is_last))
                fetch_seed = derive(seed, "fetch", position.epoch, sample, self._salt)
                sample += item.num_consumed
                if self._loader.num_workers:
                    yield _SeedOnArrival(item.index, fetch_seed)
                else:
                    yield _seed_and_return(item.index, fetch_seed)

        self._slot.indices = send()
        seed_globals(derive(seed, "processes", position.epoch, self._salt))
        for batch in self._altered:
            item, is_last = sent.popleft()
            size = len(item.index) if self._is_collated or self._is_cut else count_samples(batch)
            yield LocalBatch(batch, size if item.is_own else 0, item.num_consumed, is_last)


class _Copied:
    def __init__(self, batch_sampler: Any) -> None:
        self._batch_sampler = batch_sampler

    def __iter__(self) -> Iterator[Any]:
        return (list(batch) if type(batch) is list else batch for batch in self._batch_sampler)
