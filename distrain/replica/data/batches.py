"""Look into batches of any shape: move them, count their samples, tell them apart."""

import copy
import dataclasses
import os
import zlib
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

_NUM_PROBES = 16


def move(batch: Any, device: torch.device) -> Any:
    """The batch with its tensors on ``device``, in containers of the same types."""
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=True)
    if isinstance(batch, MutableMapping):
        moved = copy.copy(batch)
        for key, value in batch.items():
            moved[key] = move(value, device)
        return moved
    if isinstance(batch, Mapping):
        kind: Any = type(batch)
        return kind({key: move(value, device) for key, value in batch.items()})
    if isinstance(batch, list | tuple) and not hasattr(batch, "to"):  # as PackedSequence has
        items = [move(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if _is_dataclass_instance(batch):
        moved = copy.copy(batch)
        for field in dataclasses.fields(batch):  # object's own setter, as it may be frozen
            object.__setattr__(moved, field.name, move(getattr(batch, field.name), device))
        return moved
    return batch.to(device) if callable(getattr(batch, "to", None)) else batch


def count_samples(batch: Any) -> int:
    """The length of the batch's first tensor or array, or else of its first list of values."""
    for leaf in _leaves(batch):
        if isinstance(leaf, torch.Tensor | np.ndarray) and leaf.ndim:
            return len(leaf)
    while isinstance(batch, Mapping | list | tuple) and batch:
        first = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
        if not isinstance(first, Mapping | list | tuple):
            return 1 if isinstance(batch, Mapping) else len(batch)
        batch = first
    return 1


def fingerprint(value: Any) -> int:
    """A checksum of the tensors, arrays, numbers and strings in ``value``."""
    checksum = 0
    for leaf in _leaves(value):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
            leaf = leaf.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
        if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype != object:
            checksum = zlib.crc32(leaf.tobytes(), checksum)
        elif isinstance(leaf, int | float | str | bytes):
            checksum = zlib.crc32(repr(leaf).encode(), checksum)
    return checksum


def fingerprint_of_contents(dataset: Any, depth: int = 4) -> int:
    """A checksum of a few entries of what a data set holds, such as labels or file names.

    It loads no sample, which could be slow, random, or open files before the loader forks.
    """
    # Exact types, since indexing a subclass may load.
    if type(dataset) in (torch.Tensor, np.ndarray) and dataset.ndim:
        if getattr(dataset, "layout", torch.strided) != torch.strided:
            return 0
        return fingerprint([dataset[i : i + 1].reshape(-1)[:256] for i in _probes(dataset)])
    if type(dataset) in (list, tuple):
        parts = [dataset[i] for i in _probes(dataset)]
    elif isinstance(dataset, torch.utils.data.Dataset):
        containers = list | tuple | torch.Tensor | np.ndarray | torch.utils.data.Dataset
        parts = [v for v in getattr(dataset, "__dict__", {}).values() if isinstance(v, containers)]
    elif isinstance(dataset, str | PurePath):  # a file may lie in another folder on another node
        return fingerprint(os.path.basename(dataset))
    else:
        return fingerprint(dataset) if isinstance(dataset, int | float) else 0
    return fingerprint([fingerprint_of_contents(part, depth - 1) for part in parts if depth])


def _probes(items: Any) -> range:
    return range(0, len(items), len(items) // _NUM_PROBES + 1)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    elif _is_dataclass_instance(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _is_dataclass_instance(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)
