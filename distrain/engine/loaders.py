"""Run data_creator, check what it returns, and all-gather what each rank found."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from distrain.config import Config, Key, changed_keys, merge, overlapping, same, to_storable
from distrain.constants import BATCH_SIZE
from distrain.context import WorkerContext
from distrain.data import ray_data
from distrain.data.loader import DistributedLoader, batch_size_of, is_presplit
from distrain.data.reader import divide
from distrain.distributed.rng import derive, global_state, seed_globals
from distrain.engine.config_tracker import ConfigTracker
from distrain.engine.creators import Creators, describe
from distrain.engine.preload import preload_optimizers
from distrain.errors import ArgumentError


@dataclass(frozen=True)
class LoaderInfo:
    """What the ranks agreed about data_creator. It stays valid when the world size changes."""

    reads: set[Key]
    common_writes: Config  # rank 0's plain writes to the config, which all ranks adopt
    is_random: bool  # whether the creator draws from the global generators
    is_unevenly_sized: bool  # whether it sees a different BATCH_SIZE on some ranks
    is_presplit: bool
    global_batch_sizes: tuple[int | None, int | None]  # for training and for validation


@dataclass(frozen=True)
class Loaders:
    """What data_creator returned, and what that depended on."""

    train: Any
    validation: Any
    tracker: ConfigTracker
    written: Config  # what the creator wrote into the config
    seed: int
    info: LoaderInfo

    def are_valid_for(self, changed: set[Key], seed: int) -> bool:
        is_same_draw = seed == self.seed or not self.info.is_random
        return is_same_draw and not overlapping(changed, self.tracker.reads)

    def with_info(self, info: LoaderInfo) -> "Loaders":
        self.tracker.reads |= info.reads
        return replace(self, written=self.written | info.common_writes, info=info)

    def distribute(
        self, context: WorkerContext
    ) -> tuple[DistributedLoader, DistributedLoader | None]:
        """The training and validation loaders, split among the current ranks. Collective."""
        sizes, is_uneven = self.info.global_batch_sizes, self.info.is_unevenly_sized
        train = DistributedLoader(context, self.train, sizes[0], is_uneven, for_training=True)
        if self.validation is None:
            return train, None
        return train, DistributedLoader(context, self.validation, sizes[1], is_uneven, False)

    @property
    def may_read_unseen(self) -> bool:
        """Whether loader processes, whose reads cannot be tracked, hold the config."""
        loaders = (self.train, self.validation)
        return self.tracker.is_held and any(getattr(item, "num_workers", 0) for item in loaders)


def create_loaders(context: WorkerContext, config: Config, seed: int) -> Loaders:
    """Run data_creator on every rank, and agree on its ``LoaderInfo``. Collective."""
    comm, is_serial = context.comm, context.settings.serialize_data_creation
    if is_serial and comm.local_rank > 0:
        preload_optimizers()  # while local rank 0 creates its loaders
        comm.barrier()
    loaders = create_own_loaders(context, config, seed)
    if is_serial and comm.local_rank == 0:
        comm.barrier()
    preload_optimizers()
    # Ranks may read different keys, but all must rerun the creator at the same time.
    found = comm.all_gather_object(loaders.info)
    sizes = [
        _global_size(context, config, [own.global_batch_sizes[index] for own in found])
        for index in range(2)
    ]
    info = replace(
        found[0],
        reads=set().union(*(own.reads for own in found)),
        is_random=any(own.is_random for own in found),
        global_batch_sizes=(sizes[0], sizes[1]),
    )
    return loaders.with_info(info)


def create_own_loaders(context: WorkerContext, config: Config, seed: int) -> Loaders:
    """Run data_creator with no collective. The ``info`` describes only this rank."""
    seen = as_seen_by_data(context, config)
    creators = Creators(context.settings, seen)
    # The same seed on every rank, so that a random_split in the creator agrees.
    seed_globals(derive(seed, "data"), context.device)
    random_before = global_state()
    train, validation = _checked_pair(creators.data())
    tracker = creators.trackers["data"]
    train, validation = (
        _wrap_ray_dataset(loader, creators.config, tracker) for loader in (train, validation)
    )
    names = {key[0] for key in changed_keys(seen, creators.config)} - {BATCH_SIZE}
    written = {name: value for name, value in creators.config.items() if name in names}
    is_uneven = (
        config.get(BATCH_SIZE, 0) % context.settings.max_workers and (BATCH_SIZE,) in tracker.reads
    )
    draft = LoaderInfo(
        reads=tracker.reads,
        # Otherwise a len(loader) that differs by rank would give each its own schedule.
        common_writes={k: v for k, v in written.items() if is_uneven and same(v, to_storable(v))},
        is_random=not same(random_before, global_state()),
        is_unevenly_sized=bool(is_uneven),
        is_presplit=is_presplit(context, train) or is_presplit(context, validation),
        global_batch_sizes=(batch_size_of(train), batch_size_of(validation)),
    )
    return Loaders(train, validation, tracker, written, seed, draft)


def as_seen_by_data(context: WorkerContext, config: Config) -> Config:
    if BATCH_SIZE not in config:
        return config
    sizes = divide(config[BATCH_SIZE], context.settings.max_workers)
    return merge(config, {BATCH_SIZE: sizes[context.comm.rank % len(sizes)]})


def _wrap_ray_dataset(loader: Any, config: Config, tracker: ConfigTracker) -> Any:
    if not ray_data.is_dataset(loader):
        return loader
    if BATCH_SIZE not in config:
        raise ArgumentError("A Ray Dataset has no batch size of its own. Set config[BATCH_SIZE].")
    tracker.reads.add((BATCH_SIZE,))
    return ray_data.Stream(loader, config[BATCH_SIZE])


def _global_size(context: WorkerContext, config: Config, sizes: list[Any]) -> int | None:
    """The global batch size at the maximum world size, whatever the current one is."""
    most = context.settings.max_workers
    if None in sizes:
        return None
    if sizes == divide(config.get(BATCH_SIZE, 0), most)[: len(sizes)]:
        return int(config[BATCH_SIZE])
    return int(sum(sizes) + sizes[-1] * (most - len(sizes)))


def _checked_pair(returned: Any) -> tuple[Any, Any]:
    loaders = list(returned) if _is_pair(returned) else [returned]
    train, validation = (*loaders, None)[:2]
    if (
        len(loaders) > 2
        or not _is_loader(train)
        or not (validation is None or _is_loader(validation))
    ):
        raise ArgumentError(
            "data_creator must return a training loader or (training, validation), but returned "
            f"{describe(returned)}. A loader is a DataLoader, or any iterable of batches that "
            "can be read again each epoch, which a generator cannot."
        )
    return train, validation


def _is_pair(returned: Any) -> bool:
    """Tell ``[train, validation]`` from a list of batches."""
    if not isinstance(returned, list | tuple) or not returned:
        return False
    if isinstance(returned, tuple) and len(returned) <= 2:
        return True
    first = returned[0]
    if isinstance(first, list):
        return len(returned) <= 2 and all(isinstance(b, list | tuple | Mapping) for b in first)
    is_sure = isinstance(first, DataLoader | IterableDataset)
    return is_sure or (len(returned) == 2 and _is_loader(first) and not isinstance(first, tuple))


def _is_loader(value: Any) -> bool:
    # A class of the user's own may start over in __iter__. Generators and their like cannot.
    is_stock = type(value).__module__.partition(".")[0] in ("builtins", "itertools", "torch")
    if isinstance(value, Iterator) and is_stock:
        return False
    not_loaders = Mapping | str | bytes | torch.Tensor | np.ndarray
    return isinstance(value, Iterable) and not isinstance(value, not_loaders)
