"""A few numbers by which a resumed run recognises its data, and how that was split.

They come from the lists and arrays that data sets and samplers hold. No sample is loaded, since
that could be slow or random. Checkpoints store them, so their meaning must not change.
"""

import math
import os
import zlib
from collections import UserDict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from distrain.config import Config
from distrain.constants import BATCH_SIZE
from distrain.context import WorkerContext
from distrain.data.loader import batch_size_of, is_indexed, is_presplit
from distrain.data.order import layers_of
from distrain.data.reader import length_of
from distrain.session.loaders import Loaders

Summary = dict[str, Any]

TRAINING = "training"
_NUM_ROWS, _NUM_COLUMNS, _MAX_ITEMS, _MAX_DEPTH = 16, 16, 64, 6
_TOLERANCE = 1e-5  # data that is computed rounds otherwise with other threads, or on another CPU


def summary_of(context: WorkerContext, config: Config, loaders: Loaders) -> Summary:
    """Of this rank's loaders. Take it before training, which may fill their caches."""
    workers, sets = context.settings.max_workers, {}
    named = {f"validation {name or ''}".strip(): v for name, v in loaders.validation.items()}
    for name, loader in ({TRAINING: loaders.train} | named).items():
        is_whole = batch_size_of(loader) is not None and not is_presplit(context, loader)
        share = None if is_whole else [context.comm.rank, workers, config.get(BATCH_SIZE)]
        with suppress(Exception):  # data that cannot be looked at is not compared
            sets[name] = _of_loader(loader) | {"share": share}
    return {"workers": workers, "sets": sets}


def sets_that_differ(old: Summary | None, new: Summary) -> list[str]:
    """Of those that both have. One that is cut by workers or batches must be cut alike."""
    known = old["sets"] if old else {}
    return [
        name
        for name, found in new["sets"].items()
        if name in known and known[name]["share"] == found["share"] and _differ(known[name], found)
    ]


def _differ(old: Summary, new: Summary) -> bool:
    return old["length"] != new["length"] or any(
        checksum != new["columns"][path][0]
        or not math.isclose(total, new["columns"][path][1], rel_tol=_TOLERANCE)
        for path, (checksum, total) in old["columns"].items()
        if path in new["columns"] and (checksum or total) and any(new["columns"][path])
    )


def _of_loader(loader: Any) -> Summary:
    dataset = loader.dataset if isinstance(loader, DataLoader) else loader
    length = length_of(dataset)
    found = _columns(dataset, length, "", _MAX_DEPTH)
    columns = {path: _numbers(rows) for path, rows in islice(found, _NUM_COLUMNS)}
    for sampler in layers_of(loader)[1:] if is_indexed(loader) else ():
        # Its order is for each epoch to draw, but its indices may be one side of a split.
        indices = getattr(sampler, "indices", sampler)
        if isinstance(indices, list | tuple | range | np.ndarray | Tensor):
            with suppress(TypeError, ValueError):  # they are keys, or batches
                columns["sampler"] = _numbers([len(indices), int(np.sum(np.asarray(indices)))])
    return {"length": length, "columns": columns}


def _columns(holder: Any, length: int | None, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Some rows of all that has an entry for each sample. Anything shorter is a setting."""
    is_list = type(holder) in (list, tuple, range)
    is_array = type(holder) in (Tensor, np.ndarray, np.memmap) and holder.ndim > 0
    is_table = hasattr(type(holder), "iloc")  # of pandas
    is_arrow = hasattr(type(holder), "column_names") and hasattr(type(holder), "select")
    parts: Any = ()
    if is_arrow:  # Hugging Face's, which a transform would make random
        plain = holder.with_format(None)
        yield path, [plain[row] for row in _spread(len(plain))]
    elif (is_list or is_array or is_table) and len(holder) >= (length or _NUM_ROWS):
        rows = _spread(len(holder))
        yield (
            path,
            holder.iloc[list(rows)].values.tolist() if is_table else [holder[i] for i in rows],
        )
    elif is_list:
        parts = enumerate(holder[:_MAX_ITEMS])
    elif type(holder) is dict or isinstance(holder, UserDict):
        parts = islice(holder.items(), _MAX_ITEMS)
    elif isinstance(holder, Dataset) or not path or path.endswith(".dataset"):
        own, length = getattr(holder, "__dict__", {}).items(), length_of(holder)
        parts = sorted(own, key=lambda item: isinstance(item[1], Dataset))  # a subset's own first
    for name, part in parts if depth else ():
        yield from _columns(part, length, f"{path}.{name}", depth - 1)


def _spread(length: int) -> range:
    return range(0, length, length // _NUM_ROWS + 1)


def _numbers(rows: list[Any]) -> list[float]:
    """A checksum of the integers and strings, and a sum of the floats that minds their order."""
    checksum, total = 0, 0.0
    for place, value in enumerate(_scalars(rows, _MAX_DEPTH)):
        if not isinstance(value, float):
            checksum = zlib.crc32(repr(value).encode(), checksum)
        elif math.isfinite(value):
            total += (1 + place * 0.618 % 1) * math.log1p(abs(value)) * (2 if value < 0 else 1)
    return [checksum, total]


def _scalars(value: Any, depth: int) -> Iterator[Any]:
    if (type(value) is Tensor and value.layout == torch.strided) or isinstance(value, np.ndarray):
        flat = value.reshape(-1)
        value = flat[:: len(flat) // _MAX_ITEMS + 1].tolist()
    elif type(value) is dict or isinstance(value, UserDict):
        value = list(islice(value.values(), _MAX_ITEMS))
    elif is_dataclass(value):
        value = list(getattr(value, "__dict__", {}).values())
    if isinstance(value, str | PurePath):  # files may have moved to another folder
        yield os.path.basename(value)
    elif isinstance(value, int | float | np.number):
        yield value.item() if isinstance(value, np.number) else value
    elif isinstance(value, list | tuple) and depth:
        for item in value[:_MAX_ITEMS]:
            yield from _scalars(item, depth - 1)
