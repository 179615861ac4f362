"""Find the attributes of an operator, a loss or a model that differ from what it was built with."""

import io
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from distrain.checkpoint import values
from distrain.checkpoint.snapshot import device_view, snapshot
from distrain.compat.raysgd import AverageMeter
from distrain.containers import leaves
from distrain.distributed.shards import is_sharded
from distrain.state.carried import CarriedTensors
from distrain.state.digest import encoded_digest
from distrain.state.holders import (
    MAX_DEPTH,
    attributes_of,
    contents_of,
    equipment_of,
    has_arrays,
    has_key,
    has_state,
    is_dict_of_settings,
    is_library,
    keys_of,
    overwritten,
    unsaved_tensors,
)
from distrain.state.inventory import Inventory
from distrain.state.lazy_values import LazyValues
from distrain.state.weights import plain_name

Path = tuple[Any, ...]

_CONTAINERS = (dict, list, tuple, deque)
_NOT_DATA = object()


class Place(NamedTuple):
    """``owner[key]`` holds ``encoded``."""

    owner: Any
    key: Any
    encoded: Any


@dataclass
class Built:
    """The attributes of one object, before training."""

    encoded: dict[Path, Any] = field(default_factory=dict)  # copies, on the host
    checksums: dict[Path, int] = field(default_factory=dict)
    saved_at: int = 0  # the count of batches when it was last captured
    # Of an operator or a loss:
    arrays: dict[Path, weakref.ref[Any]] = field(default_factory=dict)
    empty_lists: dict[Path, list[Any]] = field(default_factory=dict)
    opened: set[Path] = field(default_factory=set)  # the objects and dicts within it
    not_data: set[Path] = field(default_factory=set)
    unsaveable: list[Path] = field(default_factory=list)  # such as iterators
    # Of a model, by module:
    unsaved_tensors: dict[str, list[weakref.ref[Tensor]]] = field(default_factory=dict)
    equipment: dict[str, int] = field(default_factory=dict)
    carried: CarriedTensors | None = None


# By id, for as long as the object lives: a later session may take it over, trained.
_BUILT: dict[int, Built] = {}


class Watched(ABC):
    """Owns the comparison of one object's attributes with what they were built with."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.built = _BUILT.get(id(root)) or Built()
        if id(root) not in _BUILT:
            self._note_as_built()
            _BUILT[id(root)] = self.built
            weakref.finalize(root, _BUILT.pop, id(root), None)

    def reset_all_but(self, kept: Container[Path]) -> None:
        """The others return to what they were built with, and those that training has added go."""
        for path, (owner, key, _) in self.changed().items():
            if path in kept:
                continue
            if path in self.built.encoded:
                self.put(path, self.built.encoded[path], is_in_place=True)
            elif isinstance(owner, dict):
                del owner[key]

    @abstractmethod
    def changed(self, lost: list[Path] | None = None) -> dict[Path, Place]:
        """Adds to ``lost`` the objects that training has made, which a load would lack."""

    @abstractmethod
    def find(self, path: Path) -> Any:
        """None if there is no such thing."""

    @abstractmethod
    def put(self, path: Path, encoded: Any, is_in_place: bool) -> None:
        """Does nothing if there is no object to hold it."""

    @abstractmethod
    def _note_as_built(self) -> None: ...


class WatchedModel(Watched):
    """Its modules' numbers and flags. A path is a module's name and the attribute's."""

    def changed(self, lost: list[Path] | None = None) -> dict[Path, Place]:
        return {
            path: place
            for path, place in self._places()
            if encoded_digest(place.encoded) != self.built.checksums.get(path)
            and not self._has_cache(path[0])
            and not (type(place.encoded) is bool and self._is_newly_equipped(path[0]))
        }

    def find(self, path: Path) -> Any:
        return {plain_name(name): module for name, module in self.root.named_modules()}.get(path[0])

    def put(self, path: Path, encoded: Any, is_in_place: bool) -> None:
        if (module := self.find(path)) is not None:
            vars(module)[path[-1]] = encoded

    def _note_as_built(self) -> None:
        built = self.built
        built.carried = CarriedTensors(self.root)
        for path, place in self._places():
            built.encoded[path] = place.encoded
            built.checksums[path] = encoded_digest(place.encoded)
        for name, module in self.root.named_modules():
            built.equipment[plain_name(name)] = equipment_of(module)
            if tensors := unsaved_tensors(module):
                built.unsaved_tensors[plain_name(name)] = list(map(weakref.ref, tensors))

    def _places(self) -> Iterator[tuple[Path, Place]]:
        for name, module in self.root.named_modules():
            for key, value in attributes_of(module).items():
                if type(value) in (int, float, bool):
                    yield (plain_name(name), key), Place(vars(module), key, value)

    def _has_cache(self, name: str) -> bool:
        """A module's numbers then describe tensors that are not saved, as a cached length does."""
        built = {id(reference()) for reference in self.built.unsaved_tensors.get(name, ())}
        return any(id(tensor) not in built for tensor in unsaved_tensors(self.find((name,))))

    def _is_newly_equipped(self, name: str) -> bool:
        """A module's flags may then say that a hook or a cache exists, which a load would lack."""
        return any(
            equipment_of(part) > self.built.equipment.get(plain_name(prefix), 0)
            for prefix, part in self.find((name,)).named_modules(prefix=name)
        )


class WatchedObject(Watched):
    """An operator or a loss, with the containers and the user's own objects within it."""

    def __init__(
        self, root: Any, inventory: Inventory, lazy: LazyValues, device: torch.device
    ) -> None:
        self._inventory, self._operator = inventory, inventory.operator
        self._lazy, self._device = lazy, device
        super().__init__(root)

    def changed(self, lost: list[Path] | None = None) -> dict[Path, Place]:
        if self.root is self._operator and not self._inventory.saves_held:
            return {}
        built, found, set_up_later = self.built, {}, set[Path]()
        for path, place in self._places([] if lost is None else lost):
            value = place.owner[place.key]
            if place.encoded is _NOT_DATA:
                set_up_later |= set() if path in built.not_data else {path[:-1]}
                continue
            was_empty = path in built.empty_lists and value is built.empty_lists[path]
            if was_empty and self._is_record_of_samples(value):
                continue
            has_shards = any(map(is_sharded, leaves(place.encoded)))
            if has_shards or encoded_digest(place.encoded) != built.checksums.get(path):
                found[path] = place
        # A flag beside a file or a hook says that those exist, which they will not after a load.
        return {
            path: place
            for path, place in found.items()
            if not (type(place.encoded) is bool and path[:-1] in set_up_later)
        }

    def find(self, path: Path) -> Any:
        found = self.root
        for key in path:
            if not self._can_open(found) or not has_key(found, key):
                return None
            found = contents_of(found)[key]
        return found

    def put(self, path: Path, encoded: Any, is_in_place: bool) -> None:
        holder, key = self.find(path[:-1]), path[-1]
        if not (self._can_open(holder) or isinstance(holder, nn.Module)):
            return  # an object that training makes anew, such as a meter
        owner = contents_of(holder)
        if not isinstance(owner, dict) and not (isinstance(owner, list) and key <= len(owner)):
            return
        live: Any = owner[key] if has_key(holder, key) else None
        if values.kind_of(encoded) == "state_dict":
            if has_state(live):
                live.load_state_dict(values.decode(encoded[1], self._device))
            return
        value = values.decode(encoded, self._device, live)
        reference = self.built.arrays.get(path) if is_in_place else None
        array = None if reference is None else reference()
        if array is not None and array.shape == value.shape:
            value = overwritten(array, value)  # a hook or a view may refer to it
        if isinstance(owner, list):
            owner[key : key + 1] = [value]
        else:
            owner[key] = value

    def owners(self) -> list[dict[Any, Any]]:
        """The dicts that hold its attributes, and those of what it was built with."""
        holders = [self.root, *filter(self._can_open, map(self.find, self.built.opened))]
        return [owner for owner in map(contents_of, holders) if isinstance(owner, dict)]

    def _note_as_built(self) -> None:
        built = self.built
        for path, (owner, key, encoded) in self._places(None):
            if encoded is _NOT_DATA:
                built.not_data.add(path)
                continue
            built.encoded[path], built.checksums[path] = snapshot(encoded), encoded_digest(encoded)
            if isinstance(value := owner[key], Tensor | np.ndarray):
                built.arrays[path] = weakref.ref(value)
            elif type(value) is list and not value:
                built.empty_lists[path] = value

    def _places(self, lost: list[Path] | None) -> Iterator[tuple[Path, Place]]:
        """Without ``lost`` this is the first look, which fills in ``built``."""
        seen = self._inventory.ids_of_parts() | {id(self.root), id(self._operator)}
        seen |= set(map(id, self._inventory.names()))
        return self._walk(self.root, (), seen, lost)

    def _walk(
        self, holder: Any, above: Path, seen: set[int], lost: list[Path] | None
    ) -> Iterator[tuple[Path, Place]]:
        built, owner = self.built, contents_of(holder)
        for key in keys_of(holder):
            path, value = (*above, key), owner[key]
            if id(value) in seen:
                continue
            if lost is None and is_dict_of_settings(value):
                built.opened.add(path)
            if not (isinstance(value, dict) and path in built.opened):
                yield path, Place(owner, key, encoded := _encode(value))
                if encoded is not _NOT_DATA:
                    continue
            is_object = is_users(value, self._operator) and not isinstance(value, nn.Module)
            if lost is None and not is_object and _is_unsaveable(value):
                built.unsaveable.append(path)
            if len(path) < MAX_DEPTH and (is_object or type(value) in _CONTAINERS):
                seen.add(id(value))
                if lost is None:
                    built.opened.add(path)
                elif is_object and self._is_made_in_training(path, value):
                    lost.append(path)
                yield from self._walk(value, path, seen, lost)

    def _is_made_in_training(self, path: Path, value: Any) -> bool:
        """And is kept since, with arrays in it."""
        is_new = path not in self.built.opened and has_arrays(value)
        return is_new and self._lazy.is_kept((id(self.root), *path), value)

    def _can_open(self, value: Any) -> bool:
        operator = self._operator
        return type(value) in _CONTAINERS or value is operator or is_users(value, operator)

    def _is_record_of_samples(self, items: list[Any]) -> bool:
        """It would make each checkpoint grow with the data."""
        num_batches = self._operator._distrain_step.position.global_batch
        return len(items) > num_batches and set(map(type, items)) <= {int, float, str}


def is_users(value: Any, operator: Any) -> bool:
    """Whether its attributes are state. Those of a library's writer or client are not."""
    kind = type(value)
    if kind in (SimpleNamespace, AverageMeter):
        return True
    if not hasattr(value, "__dict__") or not hasattr(value, "__weakref__"):
        return False
    if isinstance(value, Dataset | DataLoader | Enum | type | dict | Tensor):
        return False
    package = kind.__module__.partition(".")[0]
    own = type(operator).__module__.partition(".")[0]
    return package != "distrain" and (package == own or not is_library(kind.__module__))


def _is_unsaveable(value: Any) -> bool:
    """For one that is not data: whether it has a position or a state all the same."""
    return not isinstance(value, io.IOBase) and (isinstance(value, Iterator) or has_state(value))


def _encode(value: Any) -> Any:
    with suppress(values.NotData):
        if not has_state(value):
            return values.encode(value)
        with suppress(AttributeError, NotImplementedError, TypeError):  # it has no state yet
            return "state_dict", values.encode(device_view(value.state_dict()))
    return _NOT_DATA
