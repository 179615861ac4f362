"""Choose the reader that suits a loader, and check that all ranks see the same data."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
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
from distrain.data.counting import count_ready_made
from distrain.data.indexed import IndexedReader, index_source
from distrain.data.order import layers_of, unshuffled
from distrain.data.presplit import PresplitReader
from distrain.data.ray_data import RayDataReader, Stream
from distrain.data.reader import BatchReader, Cut, LocalBatch, Position, Split, clone_loader, divide
from distrain.data.samplers import SamplerState
from distrain.data.shield import shield
from distrain.data.stateful import ALL_RANKS, StatefulStream, has_state
from distrain.data.streams import OwnStream, RoundRobinReader, StreamReader
from distrain.distributed.communicator import Communicator
from distrain.errors import ArgumentError

Read = Callable[[], Iterator[Any]]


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
        self._on_own_batch: Callable[[int], None] | None = None
        self._redirect: Callable[[Read], Iterator[Any]] | None = None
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
            if is_default:
                return self.loader
            return _ObservedLoader(self.loader, partial(self._pass, self._whole_batches))

        def batches() -> Iterator[Any]:
            seed, position = current()
            for batch in self._new_reader().read(seed, Position(position.epoch)).batches:
                if batch.num_samples or self._for_training:
                    self._announce(batch.num_samples)
                    yield batch.data

        length = self.reader.num_batches_left(Position())
        return _LocalLoader(self.loader, partial(self._pass, batches), length)

    @contextmanager
    def observed(self, on_batch: Callable[[int], None]) -> Iterator[None]:
        """Report the samples of each batch that an operator takes from its view of the loader."""
        self._on_own_batch = on_batch
        try:
            yield
        finally:
            self._on_own_batch = None

    @contextmanager
    def redirected(self, redirect: Callable[[Read], Iterator[Any]]) -> Iterator[None]:
        """``redirect`` gives each pass over the operator's view. It gets what would start one."""
        self._redirect = redirect
        try:
            yield
        finally:
            self._redirect = None

    @property
    def makes_new_tensors(self) -> bool:
        """Whether nothing here keeps a batch once the next has been read."""
        return isinstance(self.reader, IndexedReader) and self.loader.batch_sampler is not None

    def _pass(self, read: Read) -> Iterator[Any]:
        return read() if self._redirect is None else self._redirect(read)

    def _whole_batches(self) -> Iterator[Any]:
        def announced(batch: Any) -> Any:
            self._announce(count_ready_made(batch))
            return batch

        return map(announced, self.loader)

    def _announce(self, num_samples: int) -> None:
        if self._on_own_batch is not None:
            self._on_own_batch(num_samples)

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


class _LocalLoader:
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
        value = getattr(self._loader, name)
        lacks_set_epoch = name == "sampler" and not hasattr(value, "set_epoch")
        return _SamplerView(value) if lacks_set_epoch else value


class _SamplerView:
    """Accepts a DistributedSampler's ``set_epoch``. The order follows the epoch anyway."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return type(self._sampler)

    def set_epoch(self, epoch: int) -> None:
        pass

    def __iter__(self) -> Any:
        return iter(self._sampler)

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._sampler.__reduce_ex__(protocol)


class _ObservedLoader:
    """The user's loader in every respect, except that its batches are counted."""

    def __init__(self, loader: Any, batches: Callable[[], Iterator[Any]]) -> None:
        vars(self).update(_loader=loader, _batches=batches)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return type(self._loader)

    def __iter__(self) -> Any:
        return self._batches()

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> Any:
        return self._loader[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._loader.__reduce_ex__(protocol)
