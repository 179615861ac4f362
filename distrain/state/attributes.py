"""Save what an optimizer or scheduler from another package leaves out of its ``state_dict``.

Many count steps in an attribute or wrap another optimizer, and torch's ``load_state_dict`` casts
every entry to its parameter's dtype. So their attributes are saved too, with parameters by name.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distrain.checkpoint.snapshot import snapshot
from distrain.checkpoint.values import kind_of
from distrain.config import MISSING, dotted, same
from distrain.containers import leaves
from distrain.optimizers import is_from_torch, is_zero_redundancy

Path = tuple[Any, ...]
Encoded = dict[Path, Any]  # each value is a scalar, or a tuple that begins with its kind

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_FACTORIES = {kind.__name__: kind for kind in (dict, list, int, float)}


class Attributes:
    """Owns the values that an object's attributes had when it was built."""

    def __init__(self, root: Any, names: Mapping[Tensor, str], device: torch.device) -> None:
        self._root, self._device = root, device
        found = self._encode_all(names)
        self._built_paths = set(found)
        self.settings: Encoded = snapshot({p: v for p, v in found.items() if not _is_bulk(p, v)})
        self.has_tensors = any(map(_has_tensors, found.values()))

    def state_dict(self, names: Mapping[Tensor, str]) -> Encoded:
        """An attribute that training has not changed is a setting, and is left out."""
        found = self._encode_all(names).items()
        return {p: v for p, v in found if not same(v, self.settings.get(p, MISSING))}

    def reset(self, parameters: Mapping[str, Tensor]) -> None:
        """Undo what training has done to the settings, and drop the attributes that it added."""
        changed = self.state_dict({parameter: name for name, parameter in parameters.items()})
        for path, owner in list(self._places()):
            if path in changed and path not in self._built_paths:
                del owner[path[-1]]
        self.load(snapshot({p: v for p, v in self.settings.items() if p in changed}), parameters)

    def load(self, saved: Encoded, parameters: Mapping[str, Tensor]) -> None:
        """It keeps the tensors in ``saved`` that are on the right device."""
        owners, decoder = dict(_owners(self._root)), _Decoder(parameters)
        for path, encoded in saved.items():
            if path[:-1] not in owners:
                raise ValueError(f"{type(self._root).__name__} has no `{dotted(path[:-1])}`")
            owner = owners[path[:-1]]
            live = owner.get(path[-1])
            if isinstance(live, dict | list) and kind_of(encoded) == _container_kind(live):
                live.clear()  # in place, since a wrapper may share it with the inner optimizer
                fill = live.update if isinstance(live, dict) else live.extend
                fill(decoder.decode(encoded, self._device))
            else:
                owner[path[-1]] = decoder.decode(encoded, self._device)

    def _places(self) -> Iterator[tuple[Path, dict[Any, Any]]]:
        for path, owner in _owners(self._root):
            for name in owner:
                if name not in ("param_groups", "params") and not str(name).endswith("_hooks"):
                    yield (*path, name), owner

    def _encode_all(self, names: Mapping[Tensor, str]) -> Encoded:
        encoded, encoder = {}, _Encoder(names, self._device)
        for path, owner in self._places():
            try:
                encoded[path] = encoder.encode(owner[path[-1]], keeps_objects=path[-1] == "state")
            except _NotData:  # a function, a module or a process group, which a creator makes
                continue
        return encoded


def inner_optimizers(optimizer: Optimizer) -> list[Any]:
    """The optimizer, and those that it wraps at any depth."""
    return [item for _, item in _objects(optimizer, (), set()) if isinstance(item, Optimizer)]


def _owners(root: Any) -> Iterator[tuple[Path, dict[Any, Any]]]:
    """The dicts that hold the attributes, and the parameter groups of inner optimizers."""
    if is_from_torch(root):
        return
    seen = {id(group) for group in getattr(root, "param_groups", ())}
    for path, item in _objects(root, (), set()):
        if is_zero_redundancy(item):
            continue
        yield path, vars(item)
        for index, group in enumerate(item.param_groups if isinstance(item, Optimizer) else ()):
            if id(group) not in seen:
                seen.add(id(group))
                yield (*path, "param_groups", index), group


def _objects(item: Any, path: Path, seen: set[int]) -> Iterator[tuple[Path, Any]]:
    seen.add(id(item))
    yield path, item
    for name, value in list(vars(item).items()):
        members = enumerate(value) if type(value) in (list, tuple) else [(None, value)]
        for index, member in members:
            if id(member) not in seen and _is_part_of(item, member):
                yield from _objects(member, (*path, name, index or 0), seen)


def _is_part_of(owner: Any, value: Any) -> bool:
    if isinstance(value, Optimizer):
        return isinstance(owner, Optimizer)  # and not the optimizer that a scheduler drives
    if isinstance(value, nn.Module | Tensor | Enum | Mapping) or callable(value):
        return False
    packages = (type(item).__module__.partition(".")[0] for item in (owner, value))
    is_related = len(set(packages)) == 1 or is_from_torch(value)
    return is_related and hasattr(value, "__dict__")


def _has_tensors(encoded: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.ndim for leaf in leaves(encoded))


def _is_bulk(path: Path, encoded: Any) -> bool:
    return path[-1] == "state" or _has_tensors(encoded)


def _container_kind(value: Any) -> str:
    return "dict" if isinstance(value, dict) else "list"


class _NotData(Exception):
    pass


class _Encoder:
    def __init__(self, names: Mapping[Tensor, str], device: torch.device) -> None:
        self._names = {id(parameter): name for parameter, name in names.items()}
        self._device = device

    def encode(self, value: Any, keeps_objects: bool) -> Any:
        if id(value) in self._names:
            return "parameter", self._names[id(value)]
        if type(value) is int and value in self._names:
            return "id", self._names[value]
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, Tensor):
            # Step counters stay on the host, even if the state moves from a CPU to a GPU.
            return "tensor", value, value.is_cpu and (self._device.type != "cpu" or not value.ndim)
        if isinstance(value, torch.Generator):
            return "generator", value.get_state(), value.device.type
        if type(value) in (dict, defaultdict, OrderedDict):
            items = [[self.encode(part, keeps_objects) for part in item] for item in value.items()]
            return "dict", items, getattr(getattr(value, "default_factory", None), "__name__", "")
        if type(value) in (deque, *_SEQUENCES.values()):
            items = [self.encode(item, keeps_objects) for item in value]
            return type(value).__name__, items, getattr(value, "maxlen", None)
        if keeps_objects or isinstance(value, np.ndarray | np.number):
            return "object", value
        raise _NotData


class _Decoder:
    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = parameters
        self._moved: dict[int, Tensor] = {}

    def decode(self, encoded: Any, device: torch.device) -> Any:
        match encoded:
            case ("parameter", name):
                return self._parameters[name]
            case ("id", name):
                return id(self._parameters[name])
            case ("object", value):
                return value
            case ("tensor", tensor, is_on_host):
                if id(tensor) not in self._moved:
                    self._moved[id(tensor)] = tensor.to("cpu" if is_on_host else device)
                return self._moved[id(tensor)]
            case ("generator", state, kind):
                return torch.Generator(kind if kind == "cpu" else device).set_state(state)
            case ("dict", items, factory):
                result: Any = defaultdict(_FACTORIES[factory]) if factory in _FACTORIES else {}
                for name, item in items:
                    key = self.decode(name, device)
                    result[key] = self.decode(item, getattr(key, "device", device))
                return result
            case (kind, items, limit):
                values = [self.decode(item, device) for item in items]
                return deque(values, limit) if kind == "deque" else _SEQUENCES[kind](values)
        return encoded
