"""Choose the feed that suits a loader, and check that all workers read the same from it."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

from distrain.errors import ArgumentError
from distrain.replica.data.batches import fingerprint_of_contents
from distrain.replica.data.feed import Feed, Position, Share, Split, divide
from distrain.replica.data.indexed import IndexedFeed
from distrain.replica.data.loaders import Loaders, batch_size_of, is_indexed, is_presplit
from distrain.replica.data.presplit import PresplitFeed
from distrain.replica.data.ray_data import ShardFeed, Stream
from distrain.replica.data.streams import DealtFeed, StreamFeed
from distrain.replica.peers import Peers
from distrain.replica.site import Site


class Source:
    """One loader as the trainer reads it."""

    def __init__(self, site: Site, loaders: Loaders, for_training: bool) -> None:
        self.loader = loaders.train if for_training else loaders.validation
        self._site, self._for_training = site, for_training
        self._name = "training" if for_training else "validation"
        peers = site.peers
        own_size = batch_size_of(self.loader)
        is_own = site.settings.max_workers > 1 and is_presplit(site, self.loader)
        self._is_split_here = site.settings.max_workers > 1 and not is_own
        is_elastic = site.settings.min_workers < site.settings.max_workers
        if is_elastic and (is_own or (for_training and own_size is None)):
            raise ArgumentError(
                f"With num_workers=(min, max) the {self._name} batches must be cut afresh when "
                "workers come and go. Use a DataLoader with a batch_size that is not split yet."
            )
        if self._is_split_here:
            size = loaders.agreement.global_batch_sizes[not for_training] or peers.size
            self._split = Split(peers.rank, divide(size, peers.size), for_training)
            self._warn_if_data_sets_differ()
            if own_size is None and loaders.agreement.is_unevenly_sized:
                raise ArgumentError(
                    f"The {self._name} loader makes its own batches, which cannot be shared out "
                    f"in different sizes. Choose a BATCH_SIZE that {site.settings.max_workers} "
                    "workers divide."
                )
        else:
            self._split = Split(0, [own_size or 1], for_training)
        self.feed = self._new_feed()
        if is_own:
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
        own = fingerprint_of_contents(self.loader.dataset) if is_indexed(self.loader) else 0
        if len(set(peers.gather(own))) > 1 and peers.rank == 0:
            warnings.warn(
                f"The {self._name} data set seems to hold other samples, or another order, on "
                "each worker, so splitting it may repeat some and drop others. Sort what comes "
                "from a set or a folder, and give any random generator a fixed seed. If it splits "
                "itself by worker, pass add_dist_sampler=False.",
                stacklevel=1,
            )

    def _new_feed(self) -> Feed:
        if isinstance(self.loader, Stream):
            is_shared = self._site.settings.add_dist_sampler
            return ShardFeed(self.loader, self._site.peers if is_shared else Peers())
        if is_indexed(self.loader):
            return IndexedFeed(
                self.loader, self._split, self._site.peers.rank, self._site.settings.fast_paths
            )
        if batch_size_of(self.loader):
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
