"""Run data_creator, check its loaders, and choose the feed that suits each."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from distrain.config import Config, Key, changed_keys, merge, overlapping, same, to_storable
from distrain.constants import BATCH_SIZE
from distrain.errors import ArgumentError
from distrain.replica.creators import Creators, describe
from distrain.replica.data.batches import fingerprint_of_contents
from distrain.replica.data.feed import Feed, Position, Share, Split, divide
from distrain.replica.data.indexed import IndexedFeed, index_source
from distrain.replica.data.order import layers_of
from distrain.replica.data.presplit import PresplitFeed
from distrain.replica.data.streams import DealtFeed, StreamFeed
from distrain.replica.randomness import derive, global_state, seed_globals
from distrain.replica.site import Site
from distrain.replica.watch import Watch


@dataclass(frozen=True)
class Loaders:
    """What data_creator returned, and what that depended on."""

    train: Any
    validation: Any
    watch: Watch
    written: Config  # what the creator put into the config
    seed: int | None  # None if it drew no random numbers
    is_unevenly_sized: bool  # whether it saw another BATCH_SIZE on other workers

    def are_valid_for(self, changed: set[Key], seed: int) -> bool:
        return self.seed in (None, seed) and not overlapping(changed, self.watch.reads)

    @property
    def may_read_unseen(self) -> bool:
        """Whether loader processes, whose reads cannot be watched, hold the config."""
        loaders = (self.train, self.validation)
        return self.watch.is_held and any(getattr(item, "num_workers", 0) for item in loaders)


def create_loaders(site: Site, config: Config, seed: int) -> Loaders:
    peers = site.peers
    is_serial = site.settings.serialize_data_creation
    seen = as_seen_by_data(site, config)
    creators = Creators(site.settings, seen)
    if is_serial and peers.local_rank > 0:
        peers.barrier()
    # The same on every worker, so that a random_split in the creator is too.
    seed_globals(derive(seed, "data"), site.device)
    random_before = global_state()
    train, validation = _checked_pair(creators.data())
    is_random = not same(random_before, global_state())
    if is_serial and peers.local_rank == 0:
        peers.barrier()
    watch = creators.watches["data"]
    # One worker may take another branch than the next, but all must rerun the creator together.
    for reads, was_random in peers.gather((watch.reads, is_random)):
        watch.reads |= reads
        is_random |= was_random
    names = {key[0] for key in changed_keys(seen, creators.config)} - {BATCH_SIZE}
    written = {name: value for name, value in creators.config.items() if name in names}
    is_uneven = config.get(BATCH_SIZE, 0) % peers.size != 0 and (BATCH_SIZE,) in watch.reads
    if is_uneven:  # or a len(loader) that differs by worker would give each its own schedule
        written |= peers.gather({k: v for k, v in written.items() if same(v, to_storable(v))})[0]
    return Loaders(train, validation, watch, written, seed if is_random else None, is_uneven)


def as_seen_by_data(site: Site, config: Config) -> Config:
    if BATCH_SIZE not in config:
        return config
    return merge(config, {BATCH_SIZE: divide(config[BATCH_SIZE], site.peers.size)[site.peers.rank]})


class Source:
    """One loader as the trainer reads it."""

    def __init__(self, site: Site, loaders: Loaders, for_training: bool) -> None:
        self.loader = loaders.train if for_training else loaders.validation
        self._site, self._for_training = site, for_training
        self._name = "training" if for_training else "validation"
        peers = site.peers
        own_size = _batch_size(self.loader)
        self._is_split_here = peers.size > 1 and not _is_presplit(site, self.loader)
        if self._is_split_here:
            self._split = Split(peers.rank, peers.gather(own_size or 1), for_training)
            self._warn_if_data_sets_differ()
            if own_size is None and loaders.is_unevenly_sized:
                raise ArgumentError(
                    f"The {self._name} loader makes its own batches, which cannot be shared out "
                    f"in different sizes. Choose a BATCH_SIZE that {peers.size} workers divide."
                )
        else:
            self._split = Split(0, [own_size or 1], for_training)
        self.feed = self._new_feed()
        if peers.size > 1 and not self._is_split_here:
            self.feed = PresplitFeed(self.feed, peers, for_training)
        if for_training and self.feed.num_batches_left(Position()) == 0:
            raise self.empty_error()

    def read(self, seed: int, position: Position) -> Iterator[Share]:
        """This worker's shares. All workers must call this together."""
        reading = self.feed.read(seed, position)
        if len(set(self._site.peers.exchange(reading.fingerprint.to_bytes(4)))) > 1:
            raise ArgumentError(
                f"The {self._name} loader gives other data, or another order, on each worker, so "
                "splitting it would repeat some samples and drop others. If it splits itself by "
                "worker, pass add_dist_sampler=False. Otherwise give its random generator a "
                "fixed seed, or draw from the global ones of torch, NumPy or `random`."
            )
        return reading.shares

    def for_operator(self, current: Callable[[], tuple[int, Position]]) -> Any:
        """The loader as an operator sees it: with this worker's batches only."""
        if not self._is_split_here:
            return self.loader

        def batches() -> Iterator[Any]:
            seed, position = current()
            shares = self._new_feed().read(seed, Position(position.epoch)).shares
            return (share.batch for share in shares if share.num_samples or self._for_training)

        return _OwnBatches(self.loader, batches, self.feed.num_batches_left(Position()))

    def empty_error(self) -> ArgumentError:
        hint = ""
        if getattr(self.loader, "drop_last", False) and self.feed.global_batch_size:
            hint = (
                " With drop_last=True it needs at least one global batch of "
                f"{self.feed.global_batch_size} samples."
            )
        return ArgumentError(f"data_creator returned a {self._name} loader that is empty.{hint}")

    def _warn_if_data_sets_differ(self) -> None:
        peers = self._site.peers
        own = fingerprint_of_contents(self.loader.dataset) if _is_indexed(self.loader) else 0
        if len(set(peers.gather(own))) > 1 and peers.rank == 0:
            warnings.warn(
                f"The {self._name} data set seems to hold other samples, or another order, on "
                "each worker, so splitting it may repeat some and drop others. Sort what comes "
                "from a set or a folder, and give any random generator a fixed seed. If it splits "
                "itself by worker, pass add_dist_sampler=False.",
                stacklevel=1,
            )

    def _new_feed(self) -> Feed:
        if _is_indexed(self.loader):
            return IndexedFeed(self.loader, self._split, salt=self._site.peers.rank)
        if _batch_size(self.loader):
            return StreamFeed(self.loader, self._split)
        return DealtFeed(self.loader, self._split)


class _OwnBatches:
    def __init__(
        self, loader: Any, batches: Callable[[], Iterator[Any]], length: int | None
    ) -> None:
        self._loader, self._batches, self._length = loader, batches, length

    def __iter__(self) -> Iterator[Any]:
        return self._batches()

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("This loader has no length.")
        return self._length

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)


def _is_stock(loader: Any) -> bool:
    """Whether its batches come about in DataLoader's own way, which can be steered."""
    return isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__


def _is_indexed(loader: Any) -> bool:
    return _is_stock(loader) and not isinstance(loader.dataset, IterableDataset)


def _batch_size(loader: Any) -> int | None:
    """The loader's batch size, if its batches can be cut afresh."""
    if _is_indexed(loader):
        source = index_source(loader)
        return source.batch_size if type(source) is BatchSampler else None
    return loader.batch_size if _is_stock(loader) else None


def _is_presplit(site: Site, loader: Any) -> bool:
    return not site.settings.add_dist_sampler or any(
        isinstance(layer, DistributedSampler) and layer.num_replicas > 1
        for layer in layers_of(loader)
    )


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
