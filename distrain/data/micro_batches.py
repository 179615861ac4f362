"""Cut one rank's share of a batch into micro-batches, which go through the model in turn."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch

from distrain.containers import is_container, map_leaves
from distrain.data.counting import count_ready_made
from distrain.data.reader import Cut, LocalBatch, MicroBatch, divide
from distrain.distributed.communicator import Communicator
from distrain.errors import ArgumentError

_ARRAYS = (torch.Tensor, np.ndarray)
_COST_OF_A_PASS = 0.25  # of a full micro-batch of average samples


class Part(NamedTuple):
    data: Any
    num_samples: int
    offsets: list[int] | None = None  # see `MicroBatch`


class Parts(NamedTuple):
    """A share that has been collated in parts. A DataLoader can pin the tensors of such tuples."""

    parts: list[Part]


@dataclass(frozen=True, kw_only=True)
class BySize(Cut):
    """Micro-batches of at most ``size`` samples, cut where that saves the most padding."""

    size: int

    def groups(self, lengths: Sequence[int]) -> list[list[int]] | None:
        # The longest come first, so that memory runs out early, and later parts reuse theirs.
        rows = longest_first(lengths)
        if len(set(lengths)) > 1:
            ends = self._cheapest_ends(np.array([lengths[row] for row in rows]))
        else:
            ends = list(accumulate(divide(len(rows), -(-len(rows) // self.size)), initial=0))
        return [rows[start:end] for start, end in pairwise(ends)] if len(ends) > 2 else None

    def _cheapest_ends(self, lengths: np.ndarray) -> list[int]:
        """A micro-batch costs its padded length, and a fixed amount for the pass itself."""
        fixed = _COST_OF_A_PASS * self.size * lengths.mean()
        fewest = 2 if self.size > 2 else 1  # since BatchNorm and `squeeze` fail on one sample
        costs, best_starts = np.full(len(lengths) + 1, np.inf), {}
        costs[0] = 0
        for end in range(fewest, len(lengths) + 1):
            starts = np.arange(max(end - self.size, 0), end - fewest + 1)
            totals = costs[starts] + lengths[starts] * (end - starts) + fixed
            best_starts[end], costs[end] = int(starts[totals.argmin()]), totals.min()
        ends = [len(lengths)]
        while ends[0]:
            ends.insert(0, best_starts[ends[0]])
        return ends


def longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda row: -lengths[row])


def length_of_sample(sample: Any) -> int:
    """Its numbers and characters, which grow with what it takes of a padded batch."""
    if isinstance(sample, _ARRAYS):
        return int(np.prod(sample.shape))
    if isinstance(sample, Mapping):
        return sum(map(length_of_sample, sample.values()))
    if isinstance(sample, list | tuple):
        are_ids = set(map(type, sample)) == {int}  # which are too many to visit one by one
        return len(sample) if are_ids else sum(map(length_of_sample, sample))
    return len(sample) if isinstance(sample, str | bytes) else 1


def micro_batches(
    batches: Iterator[LocalBatch], cut: Cut | None, comm: Communicator | None = None
) -> Iterator[LocalBatch]:
    """With ``comm`` it is collective, and dummies give all ranks equally many."""
    if cut is None:
        return batches
    return (part for batch in batches for part in _micro_batches_of(batch, cut, comm))


def parts_of(batch: LocalBatch, cut: Cut) -> list[Part]:
    if isinstance(batch.data, Parts):
        return batch.data.parts
    size = batch.num_samples or count_ready_made(batch.data)
    groups = cut.groups([1] * size)
    if groups is None:
        return [Part(batch.data, size)]
    return [Part(take_rows(batch.data, rows, size), len(rows)) for rows in groups]


def take_rows(batch: Any, rows: list[int], size: int) -> Any:
    """Of a batch that is already collated. What has no dimensions goes to every part."""
    is_run = rows == list(range(rows[0], rows[-1] + 1))

    def are_columns(items: Sequence[Any]) -> bool:
        return all(isinstance(item, _ARRAYS) and item.shape[:1] == (size,) for item in items)

    def taken(value: Any) -> Any:
        if isinstance(value, _ARRAYS) and value.ndim and len(value) == size:
            return value[rows[0] : rows[-1] + 1] if is_run else value[rows]
        if type(value) in (list, tuple):
            is_by_sample = value is not batch and len(value) == size and not are_columns(value)
            return type(value)([value[row] for row in rows] if is_by_sample else map(taken, value))
        if isinstance(value, Number | str | None) or getattr(value, "ndim", None) == 0:
            return value
        if _is_record(type(value)):
            return map_leaves(taken, value, _is_record)
        found = f"shape {tuple(value.shape)}" if isinstance(value, _ARRAYS) else "no rows"
        raise ArgumentError(
            f"A batch of {size} samples cannot be cut into micro-batches, since it holds a "
            f"{type(value).__name__} with {found}. Use a DataLoader with a batch_size and a "
            "collate_fn that pads on the right, or smaller batches with accumulate_batches in "
            "place of micro_batch_size."
        )

    return taken(batch)


def _is_record(kind: type) -> bool:
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return is_container(kind) and (is_named_tuple or not issubclass(kind, list | tuple))


def _micro_batches_of(
    batch: LocalBatch, cut: Cut, comm: Communicator | None
) -> Iterator[LocalBatch]:
    parts = parts_of(batch, cut)
    num_own = len(parts) if batch.num_samples else 0
    by_rank = [num_own]
    if comm is not None:
        by_rank = list(map(int.from_bytes, comm.all_gather_bytes(num_own.to_bytes(4))))
    if (total := max(by_rank)) <= 1:
        yield batch._replace(data=parts[-1].data)
        return
    spare = _new_containers(parts[-1].data)  # since an operator may pop from a batch
    for index in range(total):
        part = parts[index] if index < num_own else Part(_new_containers(spare), 0)
        yield batch._replace(
            data=part.data,
            num_samples=part.num_samples,
            first_rank=next(rank for rank, count in enumerate(by_rank) if count > index),
            micro=MicroBatch(index, index == total - 1, batch.num_samples, part.offsets),
        )


def _new_containers(batch: Any) -> Any:
    return map_leaves(lambda leaf: leaf, batch)
