"""Run data_creator, check what it returns, and all-gather what each rank found."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from distrain.compat.raysgd import Registration
from distrain.config import (
    Config,
    Key,
    changed_keys,
    copy_config,
    merge,
    overlapping,
    same,
    to_storable,
)
from distrain.config_reads import ConfigTracker
from distrain.constants import BATCH_SIZE
from distrain.context import WorkerContext
from distrain.data import ray_data
from distrain.data.loader import (
    DistributedLoader,
    batch_size_of,
    in_plain_order,
    is_presplit,
    state_of,
)
from distrain.data.reader import divide
from distrain.data.samplers import SamplerState
from distrain.data.stateful import StatefulStream
from distrain.distributed.rng import derive, global_state, seed_globals
from distrain.errors import ArgumentError
from distrain.session.creators import Creators, check_signature, describe
from distrain.session.preload import preload_optimizers
from distrain.session.reuse import existing_parameters

_WHAT_A_LOADER_IS = (
    "A loader is a DataLoader, or any iterable of batches that can be read again each epoch, "
    "which a generator cannot."
)


@dataclass(frozen=True)
class LoaderInfo:
    """What the ranks agreed about data_creator. It stays valid when the world size changes."""

    reads: set[Key]
    common_writes: Config  # rank 0's plain writes to the config, which all ranks adopt
    is_random: bool  # whether the creator draws from the global generators
    is_unevenly_sized: bool  # whether it sees a different BATCH_SIZE on some ranks
    is_presplit: bool
    global_batch_sizes: tuple[int | None, ...]  # for training, then for each validation set


@dataclass(frozen=True)
class Loaders:
    """What data_creator returned, and what that depended on."""

    train: Any
    validation: dict[str | None, Any]  # by name, which is None for a plain one
    tracker: ConfigTracker
    written: Config  # what the creator wrote into the config
    seed: int
    info: LoaderInfo
    state: StatefulStream | SamplerState  # of the training loader
    registration: Registration | None  # the other parts, if one `setup` has built them all

    def are_valid_for(self, changed: set[Key], seed: int) -> bool:
        is_same_draw = seed == self.seed or not self.info.is_random
        return is_same_draw and not overlapping(changed, self.tracker.reads)

    def with_info(self, info: LoaderInfo) -> "Loaders":
        self.tracker.reads |= info.reads
        return replace(self, written=self.written | info.common_writes, info=info)

    def distribute(
        self, context: WorkerContext
    ) -> tuple[DistributedLoader, dict[str | None, DistributedLoader]]:
        """The training and validation loaders, split among the current ranks. Collective."""
        sizes, is_uneven = self.info.global_batch_sizes, self.info.is_unevenly_sized
        train = DistributedLoader(context, self.train, sizes[0], is_uneven, True, self.state)
        return train, {
            name: DistributedLoader(context, loader, size, is_uneven, for_training=False)
            for (name, loader), size in zip(self.validation.items(), sizes[1:], strict=True)
        }

    @property
    def may_read_unseen(self) -> bool:
        """Whether loader processes, whose reads cannot be tracked, hold the config."""
        loaders = (self.train, *self.validation.values())
        return self.tracker.is_held and any(getattr(item, "num_workers", 0) for item in loaders)


def create_loaders(context: WorkerContext, config: Config, seed: int) -> Loaders:
    """Run data_creator on every rank, and agree on its ``LoaderInfo``. Collective."""
    # A setup may use collectives, so the ranks cannot take turns in it.
    with nullcontext() if context.settings.is_registered else _local_rank_0_first(context):
        loaders = create_own_loaders(context, config, seed)
    preload_optimizers()
    # Ranks may read different keys, but all must rerun the creator at the same time.
    found = context.comm.all_gather_object(loaders.info)
    if len({len(own.global_batch_sizes) for own in found}) > 1:
        raise ArgumentError("data_creator must return the same validation sets on every worker.")
    by_loader = zip(*(own.global_batch_sizes for own in found), strict=True)
    info = replace(
        found[0],
        reads=set().union(*(own.reads for own in found)),
        is_random=any(own.is_random for own in found),
        global_batch_sizes=tuple(_global_size(context, config, list(s)) for s in by_loader),
    )
    return loaders.with_info(info)


def create_own_loaders(context: WorkerContext, config: Config, seed: int) -> Loaders:
    """Run data_creator with no collective. The ``info`` describes only this rank."""
    seen = as_seen_by_data(context, config)
    registration = Registration(context) if context.settings.is_registered else None
    creators = Creators(context.settings, seen, registration)
    # The same seed on every rank, so that a random_split in the creator agrees.
    seed_globals(seed if registration else derive(seed, "data"), context.device)
    random_before = global_state()
    if registration is not None:
        registration.earlier_parameters = existing_parameters()
    train, validation = _checked_pair(creators.data())
    tracker = creators.trackers["data"]
    train = _wrap_ray_dataset(train, creators.config, tracker)
    validation = {k: _wrap_ray_dataset(v, creators.config, tracker) for k, v in validation.items()}
    everything = (train, *validation.values())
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
        is_presplit=any(is_presplit(context, loader) for loader in everything),
        global_batch_sizes=tuple(map(batch_size_of, everything)),
    )
    return Loaders(train, validation, tracker, written, seed, draft, state_of(train), registration)


class GivenData(NamedTuple):
    """The ``data`` of ``validate`` or ``predict``."""

    source: Any  # a loader, or a function of the config that returns one
    is_copied: bool  # whether all ranks get it from one process

    def check(self) -> None:
        if self.is_function:
            check_signature("data", self.source, ["config"])
        else:
            _check_given(self.source)

    @property
    def is_function(self) -> bool:
        return callable(self.source) and not isinstance(self.source, Iterable)

    def distribute(
        self, context: WorkerContext, config: Config, seed: int, is_ordered: bool
    ) -> DistributedLoader:
        """Split it as a validation loader. If ``is_ordered``, in the data's order. Collective."""
        loader, comm, seen = self.source, context.comm, as_seen_by_data(context, config)
        if self.is_function:
            seed_globals(derive(seed, "data"), context.device)
            with _local_rank_0_first(context):
                loader = _check_given(loader(copy_config(seen)))
        loader = _wrap_ray_dataset(loader, seen, ConfigTracker())
        if self.is_copied and not self.is_function:  # so it cannot have been split by rank
            context = replace(context, settings=replace(context.settings, add_dist_sampler=True))
        if is_ordered and comm.size > 1 and is_presplit(context, loader):
            raise ArgumentError(
                "predict cannot put data in order that is already split among the workers. Pass a "
                "loader over all of it, with no DistributedSampler, or use one worker."
            )
        loader = in_plain_order(loader) if is_ordered else loader
        size = _global_size(context, config, comm.all_gather_object(batch_size_of(loader)))
        is_uneven = self.is_function and config.get(BATCH_SIZE, 0) % context.settings.max_workers
        return DistributedLoader(context, loader, size, bool(is_uneven), False, is_given=True)


@contextmanager
def _local_rank_0_first(context: WorkerContext) -> Iterator[None]:
    comm, is_serial = context.comm, context.settings.serialize_data_creation
    if is_serial and comm.local_rank > 0:
        preload_optimizers()  # in the meantime
        comm.barrier()
    yield
    if is_serial and comm.local_rank == 0:
        comm.barrier()


def _check_given(loader: Any) -> Any:
    if not (_is_loader(loader) or ray_data.is_dataset(loader)) or (
        isinstance(loader, list | tuple) and any(isinstance(item, DataLoader) for item in loader)
    ):
        raise ArgumentError(
            "data must be one loader, or a function of the config that returns one, not "
            f"{describe(loader)}. {_WHAT_A_LOADER_IS}"
        )
    return loader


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


def _checked_pair(returned: Any) -> tuple[Any, dict[str | None, Any]]:
    loaders = list(returned) if _is_pair(returned) else [returned]
    train, validation = (*loaders, None)[:2]
    sets: dict[Any, Any] = {} if validation is None else {None: validation}
    if isinstance(validation, Mapping) and all(k and isinstance(k, str) for k in validation):
        sets = dict(validation)
    if len(loaders) > 2 or not all(map(_is_loader, (train, *sets.values()))):
        raise ArgumentError(
            "data_creator must return a training loader or (training, validation), where "
            f"validation may be a dict of loaders by name, but returned {describe(returned)}. "
            f"{_WHAT_A_LOADER_IS}"
        )
    return train, sets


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
