"""Find and seed the random generators that a data set or a collator holds."""

import random
from collections.abc import Iterable, Sequence
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from distrain.data.order import layers_of
from distrain.distributed.rng import derive

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_MAX_DEPTH = 6
_MAX_ITEMS = 64  # a longer list holds samples, and not transforms


def generators_in(holder: Any, excluded: Iterable[Any] = ()) -> list[Any]:
    """Those in its attributes, and in the data sets and transforms within it, in a fixed order."""
    found, seen, level = [], {id(item) for item in excluded}, [holder]
    for _ in range(_MAX_DEPTH):
        fresh = {id(value): value for value in level if id(value) not in seen}
        seen.update(fresh)
        found += [value for value in fresh.values() if isinstance(value, _KINDS)]
        level = [part for value in fresh.values() for part in _parts(value)]
    return found


def generators_of_samplers(loader: Any) -> list[Any]:
    """These must stay the same on all ranks, even if the data set or the collator shares them."""
    held = (v for layer in layers_of(loader) for v in getattr(layer, "__dict__", {}).values())
    return [value for value in held if isinstance(value, _KINDS)]


def seed_generators(generators: Sequence[Any], *path: int | str) -> None:
    for number, generator in enumerate(generators):
        seed = derive(*path, number)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.seed(seed % 2**32)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, (*_KINDS, type, ModuleType)):
        return ()
    if type(value) in (list, tuple, dict):
        items = value.values() if isinstance(value, dict) else value
        return items if len(value) <= _MAX_ITEMS else ()
    if isinstance(value, partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, MethodType):
        return (value.__self__,)
    if isinstance(value, FunctionType):
        return _closed_over(value)
    if not (isinstance(value, Dataset) or callable(value) or hasattr(value, "__getitem__")):
        return ()
    # transformers' collators make their generator in their first call, which is too late.
    is_unmade = getattr(value, "__dict__", {}).get("generator", 0) is None
    if is_unmade and hasattr(type(value), "create_rng") and getattr(value, "seed", None):
        value.create_rng()
    return list(getattr(value, "__dict__", {}).values())


def _closed_over(function: FunctionType) -> list[Any]:
    values = list(function.__defaults__ or ())
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # the variable is not assigned yet
            continue
    return values
