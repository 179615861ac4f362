"""Make the order of the data a function of the seed and the epoch."""

import copy
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from distrain.config import same
from distrain.distributed.rng import derive, seed_globals
from distrain.errors import ArgumentError

_CHUNK = 4096
# RandomSampler holds its whole order in a list, at some 40 bytes a sample.
_MAX_LISTED = 2**20
_NUM_ROUNDS = 6


def layers_of(loader: Any) -> list[Any]:
    """The loader and the samplers within it, from the outside in."""
    layers = [loader]
    for layer in layers:
        for name in ("batch_sampler", "sampler"):
            inner = getattr(layer, name, None)
            if inner is not None and not any(inner is known for known in layers):
                layers.append(inner)
    return layers


def set_epoch(loader: Any, epoch: int) -> None:
    for layer in (*filter(_takes_epoch, layers_of(loader)), *data_by_epoch(loader)):
        layer.set_epoch(epoch)


def data_by_epoch(loader: Any) -> list[Any]:
    """The data sets that have a ``set_epoch``, even inside torch's wrappers."""

    def within(dataset: Any) -> list[Any]:
        if _takes_epoch(dataset):
            return [dataset]
        if isinstance(dataset, Subset):
            return within(dataset.dataset)
        parts = dataset.datasets if isinstance(dataset, ConcatDataset) else ()
        return [found for part in parts for found in within(part)]

    return within(getattr(loader, "dataset", None))


def _takes_epoch(layer: Any) -> bool:
    return callable(getattr(layer, "set_epoch", None))


def start_epoch(loader: Any, seed: int, epoch: int) -> None:
    """Call every ``set_epoch``, and seed the generators that samplers hold."""
    set_epoch(loader, epoch)
    for depth, layer in enumerate(layers_of(loader)):
        if isinstance(getattr(layer, "generator", None), torch.Generator):
            layer.generator.manual_seed(derive(seed, "generator", epoch, depth))


def seeded(
    items: Iterable[Any], seed: int, epoch: int, chunk_size: int, first_chunk: int = 0
) -> Iterator[Any]:
    """Iterate with the global generators in the same state on every rank.

    Training draws from them between two items, and differently on each rank.
    """
    seed_globals(derive(seed, "order", epoch))
    iterator = (item for item in items)  # islice would call an __iter__ that starts over
    for number in count(first_chunk):
        seed_globals(derive(seed, "order", epoch, number))
        chunk = list(islice(iterator, chunk_size))
        yield from chunk
        if len(chunk) < chunk_size:
            return


def indices(sampler: Any, seed: int, epoch: int, start: int) -> Iterator[Any]:
    """What the sampler yields in this epoch, from its item ``start`` on."""
    if _is_huge_shuffle(sampler):
        return _permutation(len(sampler), derive(seed, "order", epoch), start)
    if type(sampler) is SequentialSampler:
        return iter(range(start, len(sampler)))
    return islice(seeded(sampler, seed, epoch, _CHUNK), start, None)


def unshuffled(sampler: Any) -> Any:
    """A sampler over the same data that draws nothing at random, and drops no last batch."""
    if type(sampler) is BatchSampler:
        return BatchSampler(unshuffled(sampler.sampler), sampler.batch_size, drop_last=False)
    if type(sampler) is RandomSampler:
        return SequentialSampler(sampler.data_source)
    if type(sampler) is WeightedRandomSampler:
        return SequentialSampler(sampler.weights)
    if type(sampler) is SubsetRandomSampler:
        return sampler.indices
    if isinstance(sampler, DistributedSampler):
        sampler = copy.copy(sampler)
        sampler.shuffle = False
    if not isinstance(sampler, Iterator):  # which a look would use up
        first, second = (list(islice(indices(sampler, seed, 0, 0), _CHUNK)) for seed in (0, 1))
        if not same(first, second):
            raise ArgumentError(
                f"predict cannot put data in order that {type(sampler).__name__} draws at random. "
                "Pass a loader without that sampler."
            )
    return sampler


def _is_huge_shuffle(sampler: Any) -> bool:
    if type(sampler) is not RandomSampler or sampler.replacement:
        return False
    return len(sampler) == len(sampler.data_source) > _MAX_LISTED


def _permutation(size: int, seed: int, start: int) -> Iterator[int]:
    """A shuffle of ``range(size)`` in constant memory: a Feistel network with cycle walking."""
    half_bits = np.uint64(((size - 1).bit_length() + 1) // 2)
    keys = [np.uint64(derive(seed, number)) for number in range(_NUM_ROUNDS)]
    for low in range(start, size, _CHUNK):
        values = np.arange(low, min(low + _CHUNK, size), dtype=np.uint64)
        outside = np.ones(len(values), dtype=bool)
        while outside.any():
            values[outside] = _feistel(values[outside], half_bits, keys)
            outside = values >= size
        yield from values.tolist()


def _feistel(values: np.ndarray, half_bits: np.uint64, keys: list[np.uint64]) -> np.ndarray:
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    left, right = values >> half_bits, values & mask
    for key in keys:
        mixed = (right ^ key) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
        left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
    return (left << half_bits) | right
