"""What training changes in the attributes of the operator, the loss and the models.

Counters, running tensors and generators are in no ``state_dict``. They are found by comparing the
attributes with what they were when they were built. One that has not changed is a setting.

In an operator without a ``state_dict``, or a loss of the user's own class, that covers numbers,
strings, tensors, arrays, generators and objects with a ``state_dict``, also inside containers and
the user's own objects. Each worker gets its own back. In a model it covers numbers, flags and the
tensors of carried.py. These are not saved:

- functions, hooks, files and a library's objects, and the flags beside one that training has made;
- a ``cached_property``, and a value that holds a credential;
- a list that starts empty and gains more numbers or strings than the run has had batches.

A change of config keeps the variables, except one that ``setup`` now starts at another value, or a
float that was copied from a changed key. A value that only the first step has set counts as a
cache, and is made again if a key changes that the operator or the loss reads.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch

from distrain.checkpoint.values import kind_of
from distrain.config import Key, to_storable, value_at
from distrain.config_reads import ConfigTracker, untracked
from distrain.containers import leaves
from distrain.errors import CheckpointError
from distrain.operator import TrainingOperator, has_custom_loop
from distrain.state.digest import digest, encoded_digest
from distrain.state.holders import holds_secret
from distrain.state.inventory import Inventory
from distrain.state.lazy_values import LazyValues
from distrain.state.rollback import Rollback
from distrain.state.watched import Path, Watched, WatchedModel, WatchedObject, is_users

VARIABLES = "variables"  # their name among a state's `attributes`


class _Saved(NamedTuple):
    """A state holds it as a plain tuple."""

    encoded: Any
    built: int | None  # the checksum of what it was built with
    is_in_place: bool  # whether it is still the tensor or array that was built
    is_from_config: bool  # whether training has only copied it from there
    is_cache: bool  # whether the first step has made it, and no later one has changed it


class Variables:
    """Owns which of those attributes a state holds, and which of them a load brings back."""

    def __init__(self, inventory: Inventory, readers: list[ConfigTracker]) -> None:
        """``readers`` have the config keys that the operator and the loss read."""
        self._inventory, self._readers, self._read_earlier = inventory, readers, set[Key]()
        self._operator = operator = inventory.operator
        parts, self._device = inventory.components, operator._distrain_step.context.device
        self._lazy = LazyValues(self._num_batches)
        roots: dict[str, Any] = {}
        if type(operator) is not TrainingOperator:
            roots["operator"] = operator
        if is_users(parts.criterion, operator):
            roots["criterion"] = parts.criterion
        models = {f"models.{i}": WatchedModel(model) for i, model in enumerate(parts.models)}
        self._objects = {
            name: WatchedObject(root, inventory, self._lazy, self._device)
            for name, root in roots.items()
        }
        self._watched: dict[str, Watched] = {**models, **self._objects}
        has_loss = "criterion" in roots
        self.may_differ_by_rank = has_loss or ("operator" in roots and inventory.saves_held)
        self._runs_in_steps = has_loss or has_custom_loop(operator)
        self._step_start: tuple[int, Rollback] | None = None

    def state_dict(self) -> dict[Path, Any]:
        """Empty if training has changed nothing."""
        saved: dict[Path, Any] = {}
        lost: list[Path] = []
        for name, watched in self._watched.items():
            built, own_lost = watched.built, list[Path]()
            built.saved_at = self._num_batches
            for path, (owner, key, encoded) in watched.changed(own_lost).items():
                if holds_secret(key, owner[key]):
                    continue
                is_in_place = path in built.arrays and built.arrays[path]() is owner[key]
                if is_in_place and encoded[0] == "tensor":  # which a load will write into
                    encoded = ("tensor", encoded[1].clone(), encoded[2])
                if kind_of(encoded) == "state_dict" != kind_of(built.encoded.get(path)):
                    own_lost.append(path)
                is_copy = _is_blank(built.encoded.get(path)) and self._is_in_config(encoded)
                is_cache = self._lazy.is_unchanged((name, *path), partial(encoded_digest, encoded))
                facts = (built.checksums.get(path), is_in_place, is_copy, is_cache)
                saved[name, *path] = (encoded, *facts)
            if name == "operator" and self._inventory.saves_held and self._num_batches:
                own_lost += built.unsaveable
            lost += [(name, *path) for path in own_lost]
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
        changed = [watched.changed() for watched in self._watched.values()]
        return encoded_digest([(path, p.encoded) for found in changed for path, p in found.items()])

    def check(self, saved: dict[Path, Any]) -> None:
        """Refuse a state that has something which this session has no place for."""
        num_batches, lost = saved.get(("lost",), (0, ()))
        for name, *path in lost:
            watched, full_name = self._watched.get(name), ".".join(map(str, (name, *path)))
            if watched is None or (name == "operator" and not self._inventory.saves_held):
                continue
            if tuple(path) in watched.built.unsaveable and num_batches != watched.built.saved_at:
                raise CheckpointError(
                    f"`{full_name}` has a position or a state that cannot be saved. Derive it "
                    "from self.global_step, or give the operator a state_dict and a "
                    "load_state_dict."
                )
            if watched.find(tuple(path)) is None and full_name not in self._inventory.held:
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
        for name, watched in self._watched.items():
            own = {path[1:]: _Saved(*entry) for path, entry in saved.items() if path[0] == name}
            if is_reconfigured:  # a value that the new config sets differently takes effect
                own = {
                    path: entry
                    for path, entry in own.items()
                    if entry.built in (None, watched.built.checksums.get(path))
                    and (not entry.is_from_config or self._is_in_config(entry.encoded))
                    and not (entry.is_cache and are_caches_stale)
                }
            watched.reset_all_but(own)
            for path, entry in own.items():
                watched.put(path, entry.encoded, entry.is_in_place)
                loaded[name, *path] = encoded_digest(entry.encoded) if entry.is_cache else None
        self._lazy.restart(loaded)
        # They may have the shape of one worker's batch, or be caches of what the config says.
        worker, carried = saved.get(("carried",), (self._worker, {}))
        if tuple(worker) == self._worker and not is_reconfigured:
            for name, watched in self._watched.items():
                if watched.built.carried is not None:
                    watched.built.carried.load(watched.root, carried.get(name, {}), self._device)

    @property
    def step_hook(self) -> Callable[[], None] | None:
        """To call before each step, if there is an operator or a loss that may have variables."""
        return self._before_step if self._objects else None

    def _before_step(self) -> None:
        if self._lazy.is_due(self._num_batches):
            self._note_lazy_values()
        # A step runs again if a worker is lost in it, or if fit saves after an exception.
        context = self._operator._distrain_step.context
        if self._runs_in_steps and (context.comm.size > 1 or context.step_log.is_kept):
            self._note_step_start()

    def _note_lazy_values(self) -> None:
        checksums = {}
        for name, watched in self._objects.items():
            for path, place in watched.changed().items():
                if _is_blank(watched.built.encoded.get(path)):
                    checksums[name, *path] = encoded_digest(place.encoded)
        self._lazy.note(checksums)

    def _note_step_start(self) -> None:
        owners = [owner for watched in self._objects.values() for owner in watched.owners()]
        self._step_start = self._num_batches, Rollback(owners, self._device)

    def undo_unfinished_step(self) -> None:
        """It is about to run again, since it has failed."""
        start, self._step_start = self._step_start, None
        if start is not None and start[0] == self._num_batches:
            start[1].apply()

    def reset(self, attribute: str) -> None:
        """Take from the operator what it was given after ``setup``."""
        if (watched := self._objects.get("operator")) is None:
            return
        if (path := (attribute.partition(".")[0],)) in watched.built.encoded:
            watched.put(path, watched.built.encoded[path], is_in_place=False)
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
            for name, watched in self._watched.items()
            if watched.built.carried and (changes := watched.built.carried.changes(watched.root))
        }

    def _config(self) -> Any:
        return untracked(getattr(self._operator, "config", None))

    def _digests_of(self, keys: Iterable[Key]) -> dict[Key, int]:
        config = to_storable(self._config())
        return {key: digest(value_at(config, key)) for key in sorted(keys, key=repr)}

    def _config_digest(self) -> int:
        return digest(self._config())

    def _is_in_config(self, encoded: Any) -> bool:
        numbers = [value for _, value in encoded[1]] if kind_of(encoded) == "dict" else [encoded]
        if set(map(type, numbers)) != {float}:
            return False
        return set(numbers) <= {leaf for leaf in leaves(self._config()) if isinstance(leaf, float)}


def _is_blank(encoded: Any) -> bool:
    return encoded is None or kind_of(encoded) == "dict"
