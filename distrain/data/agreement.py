"""Compare the data sets of the ranks, and the samples that their own samplers take."""

import os
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler

from distrain.data import order
from distrain.data.batches import fingerprint
from distrain.data.generators import generators_in, seed_generators
from distrain.data.reader import clone_loader, length_of
from distrain.distributed.communicator import Communicator
from distrain.distributed.rng import globals_preserved, seed_globals

_NUM_PROBES = 16
_MAX_DEPTH = 6


def have_same_samples(loader: DataLoader[Any], comm: Communicator) -> bool:
    """Whether an index means the same sample on all ranks. Collective.

    Samples are loaded only if what the data sets hold differs, as a temporary name may: loading
    could be slow, or open files before the loader forks.
    """
    dataset = loader.dataset
    if len(set(comm.all_gather_object(_contents(dataset, _MAX_DEPTH)))) == 1:
        return True
    found = comm.all_gather_object(_samples(dataset))
    return None not in found and len(set(found)) == 1


def spans_all_ranks(loader: Any, comm: Communicator) -> bool:
    """Whether it has a DistributedSampler that takes one data set to be on all ranks."""
    samplers = (s for s in order.layers_of(loader) if isinstance(s, DistributedSampler))
    return any(sampler.num_replicas == comm.size for sampler in samplers)


def without_padding(loader: DataLoader[Any], comm: Communicator) -> DataLoader[Any]:
    """A loader that is already split, with each sample on just one rank. Collective."""
    size, batches = length_of(loader.dataset), _batches(loader)
    by_rank = comm.all_gather_object((size, batches))
    if batches is None or any(own is None or length != size for length, own in by_rank):
        return loader
    taken = [list(chain.from_iterable(own or ())) for _, own in by_rank]
    everything = set(range(size or 0))
    excess = sum(map(len, taken)) - len(everything)
    missing = sorted(everything.difference(*taken))
    if 0 < len(missing) == -excess < comm.size and spans_all_ranks(loader, comm):
        if loader.drop_last:
            return loader
        # Its drop_last evens out the ranks by leaving some samples out.
        last = [[index] for index in missing[comm.rank :][:1]]
        return clone_loader(loader, batch_sampler=batches + last)
    # Ranks that each read a whole data set have different ones.
    is_one_set = spans_all_ranks(loader, comm) or any(set(own) != everything for own in taken)
    is_padded = 0 < excess < comm.size * max(map(len, batches), default=1)
    if not (is_one_set and is_padded and not missing and set().union(*taken) <= everything):
        return loader
    # Padding comes last, so a sample belongs to the rank that takes it first.
    places = sorted(
        (i, rank, index) for rank, own in enumerate(taken) for i, index in enumerate(own)
    )
    first = {index: (i, rank) for i, rank, index in reversed(places)}
    counter = iter(range(len(taken[comm.rank])))
    kept = [[i for i in batch if first[i] == (next(counter), comm.rank)] for batch in batches]
    return clone_loader(loader, batch_sampler=[batch for batch in kept if batch])


def _batches(loader: DataLoader[Any]) -> list[list[int]] | None:
    source = loader.batch_sampler
    is_used_up = any(isinstance(layer, Iterator) for layer in order.layers_of(loader))
    if source is None or is_used_up or length_of(source) is None:
        return None
    with globals_preserved(torch.device("cpu")):
        order.start_epoch(loader, 0, 0)
        batches = [list(batch) for batch in order.indices(source, 0, 0, 0)]
    are_numbers = all(isinstance(i, int | np.integer) for batch in batches for i in batch)
    return batches if are_numbers else None


def _samples(dataset: Any) -> tuple[int, ...] | None:
    """Checksums of a few. None if they say nothing, as when each load gives another."""

    def load(index: int) -> int:
        seed_globals(index)
        seed_generators(generators, index)
        return fingerprint(dataset[index])

    generators = generators_in(dataset)
    with globals_preserved(torch.device("cpu")):
        try:
            first, second = (tuple(map(load, _probes(len(dataset)))) for _ in range(2))
        except (LookupError, TypeError, NotImplementedError):  # its indices are not numbers
            return None
    return (len(dataset), *first) if first == second else None


def _contents(value: Any, depth: int) -> int:
    """A checksum of a few entries of each table in a data set, such as labels or file names."""
    kind = type(value)  # exact, since indexing a subclass may load a sample
    if kind in (torch.Tensor, np.ndarray, np.memmap) and value.ndim:
        if getattr(value, "layout", torch.strided) != torch.strided:
            return 0
        rows = [value[i : i + 1].reshape(-1)[:256] for i in _probes(len(value))]
        if rows and rows[0].dtype == object:
            return _contents([row.tolist() for row in rows], depth)
        return fingerprint(rows)
    if isinstance(value, str | PurePath):  # a file may be in a different folder on each node
        return fingerprint(os.path.basename(value))
    if isinstance(value, int | float | np.generic):
        return fingerprint(value)
    if not depth or callable(value):
        return 0
    if kind in (list, tuple, range):
        parts = [value[i] for i in _probes(len(value))]
    elif kind is dict:
        parts = list(islice(value.items(), _NUM_PROBES))
    elif hasattr(kind, "iloc"):  # of pandas
        parts = value.iloc[list(_probes(len(value)))].to_numpy().tolist()
    elif hasattr(kind, "data") and hasattr(kind, "train_test_split"):  # of Hugging Face
        parts = [vars(value).get("_fingerprint")]
    elif isinstance(value, Mapping):
        return 0
    else:
        held = getattr(value, "__dict__", {}).values()
        is_record = not hasattr(kind, "__getitem__")
        parts = [v for v in held if is_record or not isinstance(v, int | float | str | PurePath)]
    return fingerprint([_contents(part, depth - 1) for part in parts[: 4 * _NUM_PROBES]])


def _probes(length: int) -> range:
    return range(0, length, length // _NUM_PROBES + 1)
