"""What training changes in the attributes of the operator, the loss and the models.

Counters, running tensors and generators are in no ``state_dict``. They are found by comparing the
attributes with what they were when they were built. One that has not changed is a setting.
"""

import io
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from distrain.checkpoint import values
from distrain.checkpoint.snapshot import device_view, snapshot
from distrain.compat.raysgd import AverageMeter
from distrain.config import Key, to_storable, value_at
from distrain.config_reads import ConfigTracker, untracked
from distrain.containers import leaves
from distrain.distributed.shards import is_sharded
from distrain.errors import CheckpointError
from distrain.operator import TrainingOperator, has_custom_loop
from distrain.state.carried import CarriedTensors
from distrain.state.digest import digest, tensor_digest
from distrain.state.holders import (
    MAX_DEPTH,
    OF_EVERY_MODULE,
    contents_of,
    equipment_of,
    has_arrays,
    has_key,
    has_state,
    holds_secret,
    is_dict_of_settings,
    is_library,
    keys_of,
    overwritten,
    unsaved_tensors,
)
from distrain.state.inventory import Inventory
from distrain.state.lazy_values import LazyValues
from distrain.state.rollback import Rollback
from distrain.state.weights import plain_name

VARIABLES = "variables"  # their name among a state's `attributes`

Path = tuple[Any, ...]

_CONTAINERS = (dict, list, tuple, deque)
_NOT_DATA = object()


class _Place(NamedTuple):
    """``owner[key]`` holds ``encoded``."""

    owner: Any
    key: Any
    encoded: Any


class _Saved(NamedTuple):
    """A state holds it as a plain tuple."""

    encoded: Any
    built: int | None  # the checksum of what it was built with
    is_in_place: bool  # whether it is still the tensor or array that was built
    is_from_config: bool  # whether training has only copied it from there
    is_cache: bool  # whether the first step has made it, and no later one has changed it


@dataclass
class _Built:
    """The attributes of one object, before training."""

    encoded: dict[Path, Any] = field(default_factory=dict)  # copies, on the host
    checksums: dict[Path, int] = field(default_factory=dict)
    arrays: dict[Path, weakref.ref[Any]] = field(default_factory=dict)
    empty_lists: dict[Path, list[Any]] = field(default_factory=dict)
    opened: set[Path] = field(default_factory=set)  # the objects and dicts within it
    not_data: set[Path] = field(default_factory=set)
    unsaveable: list[Path] = field(default_factory=list)  # such as iterators
    unsaved_tensors: dict[Path, list[weakref.ref[Tensor]]] = field(
        default_factory=dict
    )  # by module
    equipment: dict[Path, int] = field(default_factory=dict)  # by module
    carried: CarriedTensors | None = None  # of a model
    saved_at: int = 0  # the count of batches when it was last captured


# By id, for as long as the object lives: a later session may take it over, trained.
_BUILT: dict[int, _Built] = {}


class Variables:
    """Owns the comparison of those attributes with what they were built with."""

    def __init__(self, inventory: Inventory, readers: list[ConfigTracker]) -> None:
        """``readers`` have the config keys that the operator and the loss read."""
        self._inventory, self._readers, self._read_earlier = inventory, readers, set[Key]()
        self._operator = operator = inventory.operator
        parts, self._device = inventory.components, operator._distrain_step.context.device
        self._roots: dict[str, Any] = {f"models.{i}": m for i, m in enumerate(parts.models)}
        if type(operator) is not TrainingOperator:
            self._roots["operator"] = operator
        if self._is_users(parts.criterion):
            self._roots["criterion"] = parts.criterion
        self.may_differ_by_rank = "criterion" in self._roots or (
            "operator" in self._roots and inventory.saves_held
        )
        self._built: dict[str, _Built] = {}
        for name, root in self._roots.items():
            if id(root) not in _BUILT:
                _BUILT[id(root)] = self._as_built(name)
                weakref.finalize(root, _BUILT.pop, id(root), None)
            self._built[name] = _BUILT[id(root)]
        self._step_start: tuple[int, Rollback] | None = None
        self._lazy = LazyValues(self._num_batches)
        self._runs_in_steps = has_custom_loop(operator) or "criterion" in self._roots

    def state_dict(self) -> dict[Path, Any]:
        """Empty if training has changed nothing."""
        saved: dict[Path, Any] = {}
        lost: list[Path] = []
        for name, built in self._built.items():
            built.saved_at = self._num_batches
            for path, (owner, key, encoded) in self._changed(name, lost).items():
                if holds_secret(key, owner[key]):
                    continue
                is_in_place = path in built.arrays and built.arrays[path]() is owner[key]
                if is_in_place and encoded[0] == "tensor":  # which a load will write into
                    encoded = ("tensor", encoded[1].clone(), encoded[2])
                if _kind(encoded) == "state_dict" != _kind(built.encoded.get(path)):
                    lost.append((name, *path))
                is_copy = _is_blank(built.encoded.get(path)) and self._is_in_config(encoded)
                is_cache = self._lazy.is_unchanged((name, *path), partial(_checksum, encoded))
                facts = (built.checksums.get(path), is_in_place, is_copy, is_cache)
                saved[name, *path] = (encoded, *facts)
            if name == "operator" and self._inventory.saves_held and self._num_batches:
                lost += [(name, *path) for path in built.unsaveable]
        lost += [("operator", name.partition(".")[2]) for name in self._inventory.made_later]
        if carried := self._carried():
            saved["carried",] = (self._worker, carried)
        if saved or lost:
            saved["config",], saved["lost",] = self._config_digest(), (self._num_batches, lost)
            reads = self._read_earlier.union(*(reader.reads for reader in self._readers))
            saved["reads",] = self._digests_of(reads)
        return saved

    @property
    def carries_tensors(self) -> bool:
        """Whether training has left any in a model's attributes. They are each worker's own."""
        return bool(self._carried())

    def checksum(self) -> int:
        changed = [self._changed(name, []) for name in self._roots]
        return _checksum([(path, p.encoded) for found in changed for path, p in found.items()])

    def check(self, saved: dict[Path, Any]) -> None:
        """Refuse a state that has something which this session has no place for."""
        num_batches, lost = saved.get(("lost",), (0, ()))
        for name, *path in lost:
            built, full_name = self._built.get(name), ".".join(map(str, (name, *path)))
            if built is None or (name == "operator" and not self._inventory.saves_held):
                continue
            if tuple(path) in built.unsaveable and num_batches != built.saved_at:
                raise CheckpointError(
                    f"`{full_name}` has a position or a state that cannot be saved. Derive it "
                    "from self.global_step, or give the operator a state_dict and a "
                    "load_state_dict."
                )
            if self._find(name, tuple(path)) is None and full_name not in self._inventory.held:
                raise CheckpointError(
                    f"`{full_name}` was made during training, so there is no object to load its "
                    "state into. Create it in setup and load again, or give the operator a "
                    "state_dict and a load_state_dict."
                )

    @torch.no_grad()
    def load(self, saved: dict[Path, Any]) -> None:
        """What ``saved`` lacks returns to what it was built with."""
        self._step_start = None
        is_reconfigured = bool(saved) and saved["config",] != self._config_digest()
        reads = saved.get(("reads",), {})
        are_caches_stale, self._read_earlier = reads != self._digests_of(reads), set(reads)
        loaded: dict[Path, int | None] = {}
        for name, built in self._built.items():
            own = {path[1:]: _Saved(*entry) for path, entry in saved.items() if path[0] == name}
            if is_reconfigured:  # a value that the new config sets differently takes effect
                own = {
                    path: entry
                    for path, entry in own.items()
                    if entry.built in (None, built.checksums.get(path))
                    and (not entry.is_from_config or self._is_in_config(entry.encoded))
                    and not (entry.is_cache and are_caches_stale)
                }
            for path, (owner, key, _) in self._changed(name, []).items():
                if path in own:
                    continue
                if path in built.encoded:
                    self._set(name, path, built.encoded[path], is_in_place=True)
                elif isinstance(owner, dict):
                    del owner[key]
            for path, entry in own.items():
                self._set(name, path, entry.encoded, entry.is_in_place)
                loaded[name, *path] = _checksum(entry.encoded) if entry.is_cache else None
        self._lazy.restart(loaded)
        # They may have the shape of one worker's batch, or be caches of what the config says.
        worker, carried = saved.get(("carried",), (self._worker, {}))
        if tuple(worker) == self._worker and not is_reconfigured:
            for name, built in self._built.items():
                if built.carried is not None:
                    built.carried.load(self._roots[name], carried.get(name, {}), self._device)

    @property
    def step_hook(self) -> Callable[[], None] | None:
        """To call before each step, if there is an operator or a loss that may have variables."""
        return self._before_step if self._roots.keys() & {"operator", "criterion"} else None

    def _before_step(self) -> None:
        if self._lazy.is_due(self._num_batches):
            self._note_lazy_values()
        # A step runs again if a worker is lost in it, or if fit saves after an exception.
        context = self._operator._distrain_step.context
        if self._runs_in_steps and (context.comm.size > 1 or context.step_log.is_kept):
            self._note_step_start()

    def _note_lazy_values(self) -> None:
        checksums = {}
        for name in self._built.keys() & {"operator", "criterion"}:
            for path, place in self._changed(name, []).items():
                if _is_blank(self._built[name].encoded.get(path)):
                    checksums[name, *path] = _checksum(place.encoded)
        self._lazy.note(checksums)

    def _note_step_start(self) -> None:
        names = self._roots.keys() & {"operator", "criterion"}
        inner = (self._find(name, path) for name in names for path in self._built[name].opened)
        holders = [*map(self._roots.get, names), *filter(self._can_open, inner)]
        owners = [owner for owner in map(contents_of, holders) if isinstance(owner, dict)]
        self._step_start = self._num_batches, Rollback(owners, self._device)

    def undo_unfinished_step(self) -> None:
        """It is about to run again, since it has failed."""
        start, self._step_start = self._step_start, None
        if start is not None and start[0] == self._num_batches:
            start[1].apply()

    def reset(self, attribute: str) -> None:
        """Take from the operator what it was given after ``setup``."""
        if (built := self._built.get("operator")) is None:
            return
        if (path := (attribute.partition(".")[0],)) in built.encoded:
            self._set("operator", path, built.encoded[path], is_in_place=False)
        else:
            vars(self._operator).pop(attribute, None)

    @property
    def _num_batches(self) -> int:
        return self._operator._distrain_step.position.global_batch

    @property
    def _worker(self) -> tuple[int, int]:
        comm = self._operator._distrain_step.context.comm
        return comm.rank, comm.size

    def _carried(self) -> dict[str, Any]:
        return {
            name: changes
            for name, built in self._built.items()
            if built.carried and (changes := built.carried.changes(self._roots[name]))
        }

    def _as_built(self, name: str) -> _Built:
        built = _Built(carried=CarriedTensors(self._roots[name]) if "." in name else None)
        for path, (owner, key, encoded) in self._places(name, built, None):
            if encoded is _NOT_DATA:
                built.not_data.add(path)
                continue
            built.encoded[path], built.checksums[path] = snapshot(encoded), _checksum(encoded)
            if isinstance(value := owner[key], Tensor | np.ndarray):
                built.arrays[path] = weakref.ref(value)
            elif type(value) is list and not value:
                built.empty_lists[path] = value
        for prefix, module in self._roots[name].named_modules() if "." in name else ():
            built.equipment[plain_name(prefix),] = equipment_of(module)
            if tensors := unsaved_tensors(module):
                built.unsaved_tensors[plain_name(prefix),] = list(map(weakref.ref, tensors))
        return built

    def _has_cache(self, name: str, path: Path) -> bool:
        """A module's numbers then describe tensors that are not saved, as a cached length does."""
        built = {id(ref()) for ref in self._built[name].unsaved_tensors.get(path, ())}
        return any(id(tensor) not in built for tensor in unsaved_tensors(self._find(name, path)))

    def _is_newly_equipped(self, name: str, path: Path) -> bool:
        """A module's flags may then say that a hook or a cache exists, which a load would lack."""
        equipment = self._built[name].equipment
        parts = self._find(name, path).named_modules(prefix=path[0])
        return any(
            equipment_of(part) > equipment.get((plain_name(prefix),), 0) for prefix, part in parts
        )

    def _changed(self, name: str, lost: list[Path]) -> dict[Path, _Place]:
        built, found, set_up_later = self._built[name], {}, set[Path]()
        if name == "operator" and not self._inventory.saves_held:
            return {}
        for path, place in self._places(name, built, lost):
            value: Any = place.owner[place.key]
            if place.encoded is _NOT_DATA:
                set_up_later |= set() if path in built.not_data else {path[:-1]}
                continue
            was_empty = path in built.empty_lists and value is built.empty_lists[path]
            if was_empty and self._is_record_of_samples(value):
                continue
            has_shards = any(map(is_sharded, leaves(place.encoded)))
            if has_shards or _checksum(place.encoded) != built.checksums.get(path):
                found[path] = place
        if name.startswith("models."):
            return {
                path: place
                for path, place in found.items()
                if not self._has_cache(name, path[:1])
                and not (type(place.encoded) is bool and self._is_newly_equipped(name, path[:1]))
            }
        # A flag beside a file or a hook says that those exist, which they will not after a load.
        return {
            path: place
            for path, place in found.items()
            if not (type(place.encoded) is bool and path[:-1] in set_up_later)
        }

    def _places(
        self, name: str, built: _Built, lost: list[Path] | None
    ) -> Iterator[tuple[Path, _Place]]:
        """Without ``lost`` this is the first look, which fills in ``built``."""
        root = self._roots[name]
        if name.startswith("models."):
            for prefix, module in root.named_modules():
                for key, value in vars(module).items():
                    if type(value) in (int, float, bool) and key not in OF_EVERY_MODULE:
                        yield (plain_name(prefix), key), _Place(vars(module), key, value)
            return
        seen = self._inventory.ids_of_parts() | {id(root), id(self._operator)}
        optimized = {id(parameter) for parameter in self._inventory.names()}

        def walk(holder: Any, above: Path) -> Iterator[tuple[Path, _Place]]:
            owner = contents_of(holder)
            for key in keys_of(holder):
                path, value = (*above, key), owner[key]
                if id(value) in seen or id(value) in optimized:
                    continue
                if lost is None and is_dict_of_settings(value):
                    built.opened.add(path)
                if not (isinstance(value, dict) and path in built.opened):
                    try:
                        yield path, _Place(owner, key, _encode(value))
                        continue
                    except values.NotData:
                        yield path, _Place(owner, key, _NOT_DATA)
                is_object = self._is_users(value) and not isinstance(value, nn.Module)
                if lost is None and not is_object and not isinstance(value, io.IOBase):
                    built.unsaveable += [path] * (isinstance(value, Iterator) or has_state(value))
                if len(path) < MAX_DEPTH and (is_object or type(value) in _CONTAINERS):
                    seen.add(id(value))
                    if lost is None:
                        built.opened.add(path)
                    elif is_object and path not in built.opened and has_arrays(value):
                        lost.extend([(name, *path)] * self._lazy.is_kept((name, *path), value))
                    yield from walk(value, path)

        yield from walk(root, ())

    def _find(self, name: str, path: Path) -> Any:
        found = self._roots[name]
        if name.startswith("models.") and path:
            return {plain_name(prefix): m for prefix, m in found.named_modules()}.get(path[0])
        for key in path:
            if not self._can_open(found) or not has_key(found, key):
                return None
            found = contents_of(found)[key]
        return found

    def _set(self, name: str, path: Path, encoded: Any, is_in_place: bool) -> None:
        holder, key = self._find(name, path[:-1]), path[-1]
        if not (
            self._can_open(holder) or isinstance(holder, nn.Module)
        ):  # an object that training makes anew, such as a meter
            return
        owner = contents_of(holder)
        if not isinstance(owner, dict) and not (isinstance(owner, list) and key <= len(owner)):
            return
        live: Any = owner[key] if has_key(holder, key) else None
        if _kind(encoded) == "state_dict":
            if has_state(live):
                live.load_state_dict(values.decode(encoded[1], self._device))
            return
        value = values.decode(encoded, self._device, live)
        reference = self._built[name].arrays.get(path) if is_in_place else None
        array = None if reference is None else reference()
        if array is not None and array.shape == value.shape:
            value = overwritten(array, value)  # a hook or a view may refer to it
        if isinstance(owner, list):
            owner[key : key + 1] = [value]
        else:
            owner[key] = value

    def _can_open(self, value: Any) -> bool:
        return type(value) in _CONTAINERS or value is self._operator or self._is_users(value)

    def _is_users(self, value: Any) -> bool:
        """Whether its attributes are state. Those of a library's writer or client are not."""
        kind = type(value)
        if kind in (SimpleNamespace, AverageMeter):
            return True
        if not hasattr(value, "__dict__") or not hasattr(value, "__weakref__"):
            return False
        if isinstance(value, Dataset | DataLoader | Enum | type | dict | Tensor):
            return False
        package = kind.__module__.partition(".")[0]
        own = type(self._operator).__module__.partition(".")[0]
        return package != "distrain" and (package == own or not is_library(kind.__module__))

    def _is_record_of_samples(self, items: list[Any]) -> bool:
        """It would make each checkpoint grow with the data."""
        return len(items) > self._num_batches and set(map(type, items)) <= {int, float, str}

    def _config(self) -> Any:
        return untracked(getattr(self._operator, "config", None))

    def _digests_of(self, keys: Iterable[Key]) -> dict[Key, int]:
        config = to_storable(self._config())
        return {key: digest(value_at(config, key)) for key in sorted(keys, key=repr)}

    def _config_digest(self) -> int:
        return digest(self._config())

    def _is_in_config(self, encoded: Any) -> bool:
        numbers = [value for _, value in encoded[1]] if _kind(encoded) == "dict" else [encoded]
        if set(map(type, numbers)) != {float}:
            return False
        return set(numbers) <= {leaf for leaf in leaves(self._config()) if isinstance(leaf, float)}


def _encode(value: Any) -> Any:
    if not has_state(value):
        return values.encode(value)
    try:
        return "state_dict", values.encode(device_view(value.state_dict()))
    except (AttributeError, NotImplementedError, TypeError) as error:  # it has no state yet
        raise values.NotData from error


def _checksum(encoded: Any) -> int:
    return values.checksum(encoded, tensor_digest)


def _is_blank(encoded: Any) -> bool:
    return encoded is None or _kind(encoded) == "dict"


def _kind(encoded: Any) -> str | None:
    return encoded[0] if isinstance(encoded, tuple) else None
