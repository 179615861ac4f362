"""Choose the reader that suits a loader, and check that all ranks see the same data."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
)

from distrain.context import WorkerContext
from distrain.data.agreement import have_same_samples, spans_all_ranks, without_padding
from distrain.data.indexed import IndexedReader, index_source
from distrain.data.order import layers_of, unshuffled
from distrain.data.presplit import PresplitReader
from distrain.data.ray_data import RayDataReader, Stream
from distrain.data.reader import BatchReader, Cut, LocalBatch, Position, Split, clone_loader, divide
from distrain.data.samplers import SamplerState
from distrain.data.shield import shield
from distrain.data.stateful import ALL_RANKS, StatefulStream, has_state
from distrain.data.streams import OwnStream, RoundRobinReader, StreamReader
from distrain.data.views import OperatorViews
from distrain.distributed.communicator import Communicator
from distrain.errors import ArgumentError


class DistributedLoader:
    """Owns the reader that splits one of the user's loaders among the ranks."""

    def __init__(
        self,
        context: WorkerContext,
        loader: Any,
        global_batch_size: int | None,
        is_unevenly_sized: bool,
        for_training: bool,
        state: StatefulStream | SamplerState | None = None,
        is_given: bool = False,  # to validate or predict, and not by data_creator
    ) -> None:
        shield(loader)
        self.loader = loader
        self._context, self._for_training = context, for_training
        self._sizing = (global_batch_size, is_unevenly_sized)
        self._name = "training" if for_training else "data" if is_given else "validation"
        self._origin = "`data` is" if is_given else "data_creator returned"
        comm = context.comm
        own_size = batch_size_of(self.loader)
        is_own = context.settings.max_workers > 1 and is_presplit(context, self.loader)
        self._is_presplit = is_own
        self.views = OperatorViews()
        self._is_split_here = context.settings.max_workers > 1 and not is_own
        is_elastic = context.settings.min_workers < context.settings.max_workers
        if is_elastic and (is_own or (for_training and own_size is None)):
            raise ArgumentError(
                f"With num_workers=(min, max) the {self._name} batches must be cut afresh when "
                "workers come and go. Use a DataLoader with a batch_size that is not split yet."
            )
        if context.settings.max_workers > 1 and is_indexed(loader):
            if self._is_split_here or spans_all_ranks(loader, comm):
                self._check_samples()
            if is_own and not for_training:
                self.loader = without_padding(loader, comm)
        if self._is_split_here:
            size = global_batch_size or comm.size
            self._split = Split(comm.rank, divide(size, comm.size), for_training)
            if own_size is None and is_unevenly_sized:
                raise ArgumentError(
                    f"The {self._name} loader makes its own batches, which cannot be shared out "
                    f"in different sizes. Choose a BATCH_SIZE that {context.settings.max_workers} "
                    "workers divide."
                )
        else:
            self._split = Split(0, [own_size or 1], for_training)
        self._key = f"{comm.rank}/{comm.size}" if is_own else ALL_RANKS  # of this rank's bookmark
        self._sampler_state = state if isinstance(state, SamplerState) else None
        stream = OwnStream(state, self._key) if isinstance(state, StatefulStream) else None
        self.reader = self._new_reader(stream)
        if is_own:
            self.reader = PresplitReader(self.reader, comm, for_training, context.settings.wrap_ddp)
        if for_training and self.reader.num_batches_left(Position()) == 0:
            raise self.empty_error()

    def read(self, seed: int, position: Position, cut: Cut | None = None) -> Iterator[LocalBatch]:
        """This rank's batches from ``position`` to the end of the epoch. Collective.

        With a ``cut`` they are for ``micro_batches``.
        """
        self.reader.collate_in_parts(cut)
        samplers = self._sampler_state
        start = samplers and samplers.prepare(position, self._key)
        stream = self.reader.read(seed, position)
        if len(set(self._context.comm.all_gather_bytes(stream.fingerprint.to_bytes(4)))) > 1:
            raise ArgumentError(
                f"The {self._name} loader gives other data, or another order, on each worker, so "
                "splitting it would repeat some samples and drop others. If it splits itself by "
                "worker, pass add_dist_sampler=False. Otherwise give its random generator a "
                "fixed seed, or draw from the global ones of torch, NumPy or `random`."
            )
        return (
            samplers.marking(stream.batches, start, self._key)
            if samplers and start
            else stream.batches
        )

    def read_nonempty(self, seed: int, cut: Cut | None = None) -> Iterator[LocalBatch]:
        """Read from the start, and raise on all ranks if none has a batch. Collective."""
        batches = self.read(seed, Position(), cut)
        first = list(islice(batches, 1))
        if not any(self._context.comm.all_gather_object(bool(first))):
            raise self.empty_error()
        return chain(first, batches)

    @property
    def is_in_plain_order(self) -> bool:
        """Whether it is known to give all samples in the data's order, or cannot be made to."""
        loader = self.loader
        if self._is_presplit or not _is_stock(loader):
            return True
        if not is_indexed(loader):
            return not loader.drop_last
        source = index_source(loader)
        sampler = source.sampler if type(source) is BatchSampler else source
        return type(sampler) is SequentialSampler and not getattr(source, "drop_last", False)

    def in_plain_order(self) -> "DistributedLoader":
        """For validation. With a random sampler of the user's own it is this one. Collective."""
        with suppress(ArgumentError):
            if not self.is_in_plain_order:
                ordered = in_plain_order(self.loader)
                return DistributedLoader(self._context, ordered, *self._sizing, for_training=False)
        return self

    def length(self, start: Position, limit: int | None) -> int | None:
        """The batches from ``start`` to the end of the epoch or to ``limit``, if that is known."""
        left = self.reader.num_batches_left(start)
        return left if left is None or limit is None else min(left, limit)

    def for_operator(self, current: Callable[[], tuple[int, Position]]) -> Any:
        """The loader as an operator sees it: with only this rank's batches."""
        if not self._is_split_here:
            method = "train_epoch" if self._for_training else "validate"
            own_loop = getattr(self._context.settings.training_operator_cls, method, None)
            is_default = own_loop is None or own_loop.__module__ == "distrain.operator"
            return self.loader if is_default else self.views.whole(self.loader)

        def read() -> Iterator[LocalBatch]:
            seed, position = current()
            for batch in self._new_reader().read(seed, Position(position.epoch)).batches:
                if batch.num_samples or self._for_training:
                    yield batch

        return self.views.local(self.loader, read, self.reader.num_batches_left(Position()))

    @property
    def makes_new_tensors(self) -> bool:
        """Whether nothing here keeps a batch once the next has been read."""
        return isinstance(self.reader, IndexedReader) and self.loader.batch_sampler is not None

    def empty_error(self) -> ArgumentError:
        hint = ""
        if getattr(self.loader, "drop_last", False) and self.reader.global_batch_size:
            hint = (
                " With drop_last=True it needs at least one global batch of "
                f"{self.reader.global_batch_size} samples."
            )
        return ArgumentError(f"{self._origin} a {self._name} loader that is empty.{hint}")

    def _check_samples(self) -> None:
        if not have_same_samples(self.loader, self._context.comm):
            raise ArgumentError(
                f"The {self._name} data set holds other samples, or another order, on each worker, "
                "so splitting it would repeat some and drop others, and a validation split would "
                "be trained on. Give its random generator a fixed seed, and sort what comes from a "
                "set or a folder. If it splits itself by worker, pass add_dist_sampler=False."
            )

    def _new_reader(self, stateful: OwnStream | None = None) -> BatchReader:
        if isinstance(self.loader, Stream):
            is_shared = self._context.settings.add_dist_sampler
            return RayDataReader(self.loader, self._context.comm if is_shared else Communicator())
        if is_indexed(self.loader):
            return IndexedReader(
                self.loader, self._split, self._context.comm.rank, self._context.settings.fast_paths
            )
        if batch_size_of(self.loader):
            return StreamReader(
                self.loader, self._split, self._context.comm.rank, self._is_presplit, stateful
            )
        return RoundRobinReader(self.loader, self._split, self._is_presplit, stateful)


def _is_stock(loader: Any) -> bool:
    """Whether it uses DataLoader's own ``__iter__``, so that its sampler can be replaced."""
    return isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__


def is_indexed(loader: Any) -> bool:
    return _is_stock(loader) and not isinstance(loader.dataset, IterableDataset)


def batch_size_of(loader: Any) -> int | None:
    """The loader's batch size, if its samples can be regrouped into other batches."""
    if is_indexed(loader):
        source = index_source(loader)
        return source.batch_size if type(source) is BatchSampler else None
    return loader.batch_size if _is_stock(loader) else None


def state_of(loader: Any) -> StatefulStream | SamplerState:
    """The state of a data set in loader processes is out of reach."""
    if is_indexed(loader) or (_is_stock(loader) and loader.num_workers):
        return SamplerState(loader)
    source = loader.dataset if _is_stock(loader) else loader
    return StatefulStream(source) if has_state(source) else SamplerState(loader)


def in_plain_order(loader: Any) -> Any:
    """A copy of a loader that neither shuffles nor drops a last batch."""
    if not isinstance(loader, DataLoader):
        return loader
    if isinstance(loader.dataset, IterableDataset):
        return clone_loader(loader, drop_last=False)
    source = unshuffled(index_source(loader))
    if loader.batch_sampler is None:
        return clone_loader(loader, sampler=source)
    sampler = getattr(source, "sampler", loader.sampler)
    return clone_loader(loader, sampler=sampler, batch_sampler=source, drop_last=False)


def is_presplit(context: WorkerContext, loader: Any) -> bool:
    is_split = not context.settings.add_dist_sampler or isinstance(loader, Stream)
    return is_split or any(
        isinstance(layer, DistributedSampler) and layer.num_replicas > 1
        for layer in layers_of(loader)
    )
