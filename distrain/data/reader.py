"""The reader interface: a position in the data, a local batch, and how a batch is split."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import DataLoader

T = TypeVar("T")


class MicroBatch(NamedTuple):
    """Where a micro-batch stands in one rank's part of a global batch."""

    number: int  # from 0
    is_last: bool
    share: int  # the samples of all of them together
    offsets: list[int] | None  # how far each sample must move to be in the data's order again


class LocalBatch(NamedTuple):
    """One rank's part of one global batch, or a micro-batch of that."""

    data: Any
    num_samples: int  # 0 for a dummy batch, which joins the collectives with a weight of zero
    num_consumed: int  # how far the global batch moves the position
    is_last: bool
    first_rank: int = 0  # the lowest rank whose batch is not a dummy
    stream: dict[str, Any] | None = None  # the position's, after this batch
    micro: MicroBatch | None = None

    @property
    def begins_batch(self) -> bool:
        return self.micro is None or not self.micro.number

    @property
    def ends_batch(self) -> bool:
        return self.micro is None or self.micro.is_last


@dataclass(frozen=True, kw_only=True)
class Cut(ABC):
    """How a rank's samples are grouped into micro-batches."""

    sorts: bool = True  # by length, where the samples are seen before they are collated
    repeats: bool = False  # whether a sample may be in several

    @abstractmethod
    def groups(self, lengths: Sequence[int]) -> list[list[int]] | None:
        """The places of each micro-batch's samples, or None if they stay together."""


@dataclass(frozen=True)
class Position:
    epoch: int = 0  # epochs finished
    batch: int = 0  # global batches into the epoch
    sample: int = 0  # samples into the epoch, valid for any batch size or world size
    global_step: int = 0  # updates, skipped ones too
    global_batch: int = 0  # batches in all, from which the random streams derive
    # For a stream with a state of its own, the bookmarks of data/stateful.py.
    stream: dict[str, Any] | None = field(default=None, compare=False, repr=False)

    def after(self, local_batch: LocalBatch) -> "Position":
        sample = self.sample + local_batch.num_consumed
        counts = (self.global_step, self.global_batch + 1)
        return Position(self.epoch, self.batch + 1, sample, *counts, local_batch.stream)

    def next_step(self) -> "Position":
        counts = (self.global_step + 1, self.global_batch)
        return Position(self.epoch, self.batch, self.sample, *counts, self.stream)

    def next_epoch(self) -> "Position":
        return replace(self, epoch=self.epoch + 1, batch=0, sample=0)


class EpochStream(NamedTuple):
    batches: Iterator[LocalBatch]
    fingerprint: int  # differs between ranks that do not see the same data in the same order


@dataclass(frozen=True)
class Split:
    """How global batches are divided among the ranks."""

    rank: int
    sizes: Sequence[int]  # each rank's local batch size, in a full batch
    for_training: bool

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def take(self, samples: list[T]) -> tuple[list[T], bool]:
        """Return this rank's samples and True, or those of a dummy batch and False."""
        sizes = self.sizes if len(samples) == self.size else self._shorter(len(samples))
        start = sum(sizes[: self.rank])
        own = samples[start : start + sizes[self.rank]]
        return (own, True) if own else (samples[: sizes[0]], False)

    def _shorter(self, total: int) -> list[int]:
        # BatchNorm cannot train on one sample, so fewer ranks take a very short batch.
        least = min(2, *self.sizes) if self.for_training else 1
        num_busy = max(1, min(len(self.sizes), total // least))
        return divide(total, num_busy) + [0] * (len(self.sizes) - num_busy)


class BatchReader(ABC):
    """Reads a loader as a function of the seed and the position."""

    global_batch_size: int | None = None
    takes_whole_batches = False
    seeks_by_batch = False  # if it has no batch size, and reads one rank's part of the data

    @abstractmethod
    def read(self, seed: int, position: Position) -> EpochStream:
        """This rank's batches from ``position`` to the end of the epoch."""

    @abstractmethod
    def num_batches_left(self, position: Position) -> int | None:
        """The global batches from ``position`` to the end of the epoch, if that is known."""

    def batch_sizes(self, position: Position) -> tuple[int, int, int] | None:
        """If it is known: the number of full batches left, their size, and that of a last one."""
        return None

    def dummy_batch(self, seed: int, epoch: int) -> LocalBatch | None:
        """A batch to run after this rank's own batches have run out."""
        return next(self.read(seed, Position(epoch)).batches, None)

    def collate_in_parts(self, cut: Cut | None) -> None:  # noqa: B027
        """If it collates: from the next ``read`` on, a batch's data may be ``Parts``."""

    def close(self) -> None:  # noqa: B027
        """End the loader's processes. A later ``read`` starts new ones."""


def divide(total: int, num_parts: int) -> list[int]:
    return [total // num_parts + (part < total % num_parts) for part in range(num_parts)]


def count_batches(total: int | None, size: int, drop_last: bool, done: int = 0) -> int | None:
    if total is None:
        return None
    left = max(0, total - done)
    return left // size if drop_last else -(-left // size)


def length_of(iterable: Any) -> int | None:
    try:
        return len(iterable)
    except (TypeError, NotImplementedError):
        return None


def marking_last(items: Iterable[T]) -> Iterator[tuple[T, bool]]:
    held: list[T] = []
    for item in items:
        if held:
            yield held.pop(), False
        held.append(item)
    if held:
        yield held.pop(), True


def clone_loader(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """A copy of the loader that keeps its class and every option except the given ones."""
    clone = copy.copy(loader)
    # Private torch API: DataLoader refuses these assignments, and keeps its persistent workers in
    # `_iterator`. Calling the constructor again would not work for subclasses.
    vars(clone).update(attributes, in_order=True, _iterator=None)
    return clone
