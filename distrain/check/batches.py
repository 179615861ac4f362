"""The same samples in other batches: another size of a loader, and a batch cut by rows."""

import copy
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader

from distrain.check.report import NotRun
from distrain.config import Config
from distrain.containers import map_leaves
from distrain.data import order
from distrain.data.generators import generators_in, generators_of_samplers
from distrain.data.indexed import index_source
from distrain.data.loader import batch_size_of, is_indexed
from distrain.data.reader import clone_loader
from distrain.distributed.rng import global_state
from distrain.session.creators import check_signature
from distrain.settings import Creator
from distrain.state.digest import content_digest


@dataclass(frozen=True)
class Rebatched:
    """A data_creator whose training loader has another batch size, if it can be given one."""

    creator: Creator
    size: int

    def __call__(self, config: Config) -> Any:
        check_signature("data_creator", self.creator, ["config"])
        loaders = self.creator(config)
        if isinstance(loaders, list | tuple) and loaders and isinstance(loaders[0], DataLoader):
            return self._resized(loaders[0]), *loaders[1:]
        return self._resized(loaders)

    def _resized(self, loader: Any) -> Any:
        if batch_size_of(loader) in (None, self.size):
            return loader
        old = loader.batch_sampler
        new = BatchSampler(old.sampler, self.size, old.drop_last)
        return clone_loader(loader, batch_sampler=new, batch_size=self.size)


def first_indices(loader: Any, seed: int, num_batches: int) -> list[list[Any]] | None:
    """None unless the loader collates samples that it takes by index."""
    if not is_indexed(loader) or loader.batch_sampler is None:
        return None
    order.start_epoch(loader, seed, 0)
    batches = order.indices(map(list, index_source(loader)), seed, 0, 0)
    return list(islice(batches, num_batches))


def is_random(loader: Any, seed: int) -> bool:
    """Whether a sample's values are drawn, as by augmentation or masking. Its place may be."""
    if not isinstance(loader, DataLoader):
        return False  # each worker reads all of it, with the same seeds
    try:
        return _draws(loader, seed)
    except Exception:  # it loads only in its own processes, as after a worker_init_fn
        return True


def _draws(loader: DataLoader[Any], seed: int) -> bool:
    indices = first_indices(loader, seed, 1)
    if not is_indexed(loader):
        stream: Any = loader.dataset
        samples = list(islice(stream, loader.batch_size or 1))
    held = generators_in([loader.dataset, loader.collate_fn], generators_of_samplers(loader))

    def states() -> int:
        own = [g.get_state() if isinstance(g, torch.Generator) else g for g in held]
        return content_digest([global_state(), own])

    before = states()
    if is_indexed(loader):
        chosen = indices[0] if indices else [next(iter(loader.sampler))]
        has_bulk = indices and getattr(loader.dataset, "__getitems__", None)
        samples = has_bulk(chosen) if has_bulk else [loader.dataset[index] for index in chosen]
    loader.collate_fn(samples if loader.batch_sampler is not None else samples[0])
    return states() != before


def cut(batch: Any, rows: slice, size: int, is_nested: bool = False) -> Any:
    """Some of a batch's ``size`` samples. All that it holds must have the samples first."""
    if _has_rows(batch, size):
        return batch[rows]
    if batch is None or isinstance(batch, str | bool):
        return batch
    if isinstance(batch, MutableMapping):
        part = copy.copy(batch)
        for key, value in batch.items():
            part[key] = cut(value, rows, size, True)
        return part
    if isinstance(batch, list | tuple):
        if is_nested and len(batch) == size and not all(_has_rows(each, size) for each in batch):
            return batch[rows]
        parts = [cut(each, rows, size, True) for each in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    raise NotRun(
        "Its data is random or comes in whole batches, and those cannot be cut, since not all "
        "that they hold has a row for each sample."
    )


def cropped(batch: Any, shapes: Mapping[str, tuple[int, ...]]) -> Any:
    """With no more padding than ``shapes`` holds. Unchanged if more than padding would go."""
    tensors = {name: part for name, part in named_parts(batch) if isinstance(part, Tensor)}
    for is_left in (False, True):
        kept = {id(t): _cropped(t, shapes.get(name), is_left) for name, t in tensors.items()}
        if all(each is not None for each in kept.values()):
            break
    else:
        return batch
    return map_leaves(lambda leaf: kept.get(id(leaf), leaf), batch)


def _cropped(tensor: Tensor, shape: tuple[int, ...] | None, is_left: bool) -> Tensor | None:
    if shape is None or len(shape) != tensor.ndim - 1:
        return None
    for dim, size in enumerate(shape, 1):
        if (excess := tensor.shape[dim] - size) < 0:
            return None
        padding = tensor.narrow(dim, 0 if is_left else size, excess)
        if padding.numel() and (padding != padding.reshape(-1)[0]).any():
            return None
        tensor = tensor.narrow(dim, excess if is_left else 0, size)
    return tensor.contiguous()


def named_parts(batch: Any, name: str = "batch") -> Iterator[tuple[str, Any]]:
    """Each tensor or other value, with the expression that gives it."""
    if isinstance(batch, Mapping | list | tuple):
        for key, value in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
            yield from named_parts(value, f"{name}[{key!r}]")
    else:
        yield name, batch


def shapes_of(batch: Any) -> dict[str, tuple[int, ...]]:
    """Of one sample's row in each tensor."""
    parts = named_parts(batch)
    return {name: tuple(value.shape[1:]) for name, value in parts if isinstance(value, Tensor)}


def _has_rows(value: Any, size: int) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
    return (is_dense or isinstance(value, np.ndarray)) and value.shape[:1] == (size,)
