"""Turn what an attribute holds into plain data that a checkpoint can hold, and back."""

import random
import zlib
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distrain.distributed.shards import is_cut_by_rows, is_partial, is_sharded

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

_SCALARS = (type(None), bool, int, float, str, torch.dtype)
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)}
_FACTORIES = {kind.__name__: kind for kind in (dict, list, set, int, float)}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_MAX_DEPTH = 16
_MAX_LISTED = 64  # more numbers are stored as an array, which is far quicker to copy


class NotData(Exception):
    """It holds a function, a module, a file or the like, which only code can make."""


def encode(value: Any, keep: Callable[[Any], Any] = lambda x: x, depth: int = _MAX_DEPTH) -> Any:
    """A scalar, or a tuple that begins with its kind. Only tensors are not copied.

    Each tensor and array goes through ``keep``, which may copy it or raise ``NotData``.
    """
    kind = type(value)
    if kind in _SCALARS:
        return value
    if not depth:
        raise NotData
    if isinstance(value, Tensor):
        is_plain = kind is Tensor and value.layout == torch.strided
        is_plain = is_plain and not (value.is_meta or value.is_quantized or value.is_nested)
        is_shard = is_sharded(value) and (is_cut_by_rows(value) or not is_partial(value))
        if isinstance(value, nn.Parameter) or not (is_plain or is_shard):
            raise NotData
        return "tensor", keep(value.detach()), value.is_cpu
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        return (
            ("array", np.array(keep(value))) if kind is np.ndarray else ("number", np.array(value))
        )
    if isinstance(value, GENERATORS):
        return _encode_generator(value)
    if kind in _MAPPINGS.values():
        items = [[encode(part, keep, depth - 1) for part in item] for item in value.items()]
        return kind.__name__, items, getattr(getattr(value, "default_factory", 0), "__name__", "")
    if kind is list and len(value) > _MAX_LISTED and set(map(type, value)) in ({int}, {float}):
        with suppress(OverflowError):
            return "numbers", np.array(value, type(value[0]))
    if kind is deque or kind in _SEQUENCES.values():
        items = [encode(item, keep, depth - 1) for item in value]
        return kind.__name__, items, getattr(value, "maxlen", None)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", encode(tuple(value), keep, depth - 1), [kind.__name__, *value._fields]
    if isinstance(value, float):
        return float(value)
    raise NotData


def decode(encoded: Any, device: torch.device, live: Any = None) -> Any:
    """A container or generator that is ``live`` takes the value, since others may refer to it."""
    match encoded:
        case ("tensor", tensor, is_on_host):
            return tensor.to("cpu" if is_on_host else device, copy=True)
        case ("array", array):
            return array.copy()
        case ("number", array):
            return array[()]
        case ("numbers", array):
            return _filled(live, array.tolist())
        case ("generator", name, state):
            return _decode_generator(name, decode(state, device), device, live)
        case ("namedtuple", items, [name, *fields]):
            return namedtuple(name, fields, rename=True)(*decode(items, device))
        case (kind, items, factory) if kind in _MAPPINGS:
            mapping: Any = _MAPPINGS[kind]()
            if kind == "defaultdict":
                mapping.default_factory = _FACTORIES.get(factory)
            for key, item in items:
                mapping[decode(key, device)] = decode(item, device)
            return _filled(live, mapping)
        case (kind, items, limit):
            values = [decode(item, device) for item in items]
            made = deque(values, limit) if kind == "deque" else _SEQUENCES[kind](values)
            return _filled(live, made)
    return encoded


def kind_of(encoded: Any) -> str | None:
    """None for a scalar."""
    return encoded[0] if isinstance(encoded, tuple) else None


def checksum(encoded: Any, of_tensor: Callable[[Tensor], int], start: int = 0) -> int:
    if isinstance(encoded, list | tuple):
        for item in encoded:
            start = checksum(item, of_tensor, start)
        return zlib.crc32(b")", start)
    if isinstance(encoded, np.ndarray):
        return zlib.crc32(encoded.tobytes(), start)
    text = repr(of_tensor(encoded) if isinstance(encoded, Tensor) else encoded)
    return zlib.crc32(f"{text},".encode(errors="replace"), start)


def _filled(live: Any, made: Any) -> Any:
    if type(live) is not type(made) or isinstance(made, tuple | frozenset):
        return made
    live.clear()
    (live.extend if isinstance(live, list | deque) else live.update)(made)
    return live


def _encode_generator(generator: Any) -> Any:
    state: Any
    if isinstance(generator, torch.Generator):
        name, state = generator.device.type, generator.get_state().numpy()
    elif isinstance(generator, np.random.Generator):
        name, state = type(generator.bit_generator).__name__, generator.bit_generator.state
    elif isinstance(generator, np.random.RandomState):
        name, state = "RandomState", generator.get_state(legacy=False)
    elif isinstance(generator, random.SystemRandom):
        raise NotData
    else:
        version, words, gauss = generator.getstate()
        name, state = "Random", (version, list(words), gauss)
    return "generator", name, encode(state)


def _decode_generator(name: str, state: Any, device: torch.device, live: Any) -> Any:
    if name == "Random":
        made: Any = live if isinstance(live, random.Random) else random.Random()
        made.setstate((state[0], tuple(state[1]), state[2]))
    elif name == "RandomState":
        made = live if isinstance(live, np.random.RandomState) else np.random.RandomState()
        made.set_state(state)
    elif name in _BIT_GENERATORS:
        fits = type(getattr(live, "bit_generator", None)).__name__ == name
        made = live if fits else np.random.Generator(getattr(np.random, name)())
        made.bit_generator.state = state
    else:
        place = "cpu" if name == "cpu" else device
        made = live if isinstance(live, torch.Generator) else torch.Generator(place)
        if made.device.type == name:  # a GPU's state means nothing to a CPU
            made.set_state(torch.from_numpy(state))
    return made
