"""Load a state under another config: settings change, and what was learned is kept.

A state's origin has a digest of each setting as it was built. One that the new session has built
differently takes the new value. The schedulers are replayed only if that can change what they do.
"""

import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from distrain.checkpoint.format import State
from distrain.checkpoint.snapshot import snapshot
from distrain.config import MISSING, Config, Key, from_storable, merge, name_keys, overlapping, same
from distrain.data.reader import Position
from distrain.errors import ArgumentError, CheckpointError, DistrainError
from distrain.session.origin import Origin, built_by_creators, constants_of, origin_of
from distrain.session.session import Session
from distrain.state.digest import digest, tensor_digests
from distrain.state.objects import load_scheduler, scheduler_state, with_objects
from distrain.state.optimizers import options_of
from distrain.state.registry import class_names
from distrain.state.weights import with_plain_names
from distrain.step.scheduler_history import SchedulerHistory, replay, rescale_history

# Options for which optimizers keep more state once they are on.
_SWITCHES = ("momentum", "amsgrad", "centered")

Options = dict[str, list[dict[str, Any]]]  # for each optimizer and group


class SettingsPatch:
    """Owns the patch of settings that takes a state to the config of a newly built session.

    ``changed`` has the keys that differ. ``known`` supplies the old config's values that a state
    cannot hold, such as functions. ``has_new_models`` is false if the session took them over.
    With ``is_resuming`` the creators may have been edited too.
    """

    def __init__(
        self,
        session: Session,
        state: State,
        changed: set[Key],
        known: Config,
        has_new_models: bool,
        is_resuming: bool = False,
    ) -> None:
        self._session, self._changed, self._is_resuming = session, changed, is_resuming
        if is_resuming:  # the load itself says what is wrong with the weights
            with self._blaming_keys("model", "optimizer", "scheduler"):
                session.state.check_kinds(state, classes_of=["optimizers"])
                _check_schedulers(state, session)
        else:
            with self._blaming_keys("model"):
                _check_models(state, session)
        self._old = state["origin"].get("built") or _rebuilt(session, state["origin"], known)
        origin = origin_of(session, None if has_new_models else self._old)
        self._new = origin["built"]
        with self._blaming_keys("optimizer", "operator"):
            self._check_optimizers(state)
        self._state: State = state | {"origin": origin}
        if has_new_models:
            self._take_new_constants(state["origin"], known)
        self._patch = self._changed_options()
        self._replayed: dict[str, Any] = {}  # the schedulers that the operator saves by itself
        if self._is_rescheduled():
            with self._blaming_keys("optimizer", "scheduler", "operator"):
                self._replay()

    def sets(self, value: Any) -> bool:
        """Whether some optimizer's option changes to this value."""
        groups = (group for groups in self._patch.values() for group in groups)
        return any(same(option, value) for group in groups for option in group.values())

    def apply(self, take: Callable[[Any], Any]) -> None:
        """Load the state, and set the new settings in it."""
        inventory = self._session.inventory
        try:
            self._session.state.load_state_dict(self._state, take)
        except CheckpointError as error:
            roles = ["model", "operator"] if self._is_resuming else ["operator"]
            raise self._refusal(str(error), *roles) from error
        self._reload_replayed()
        parameters = inventory.parameters()
        for name, optimizer in inventory.optimizers.items():
            old, attributes = (
                self._old.get("attributes", {}).get(name, {}),
                inventory.attributes[name],
            )
            new = self._new["attributes"][name]
            settings = {
                p: v for p, v in attributes.settings.items() if old.get(p, new[p]) != new[p]
            }
            attributes.load(snapshot(settings), parameters)
            with self._blaming_keys("optimizer"):
                self._set_options(optimizer, self._patch[name])

    def _changed_options(self) -> Options:
        patch: Options = {}
        for name, optimizer in self._session.inventory.optimizers.items():
            known = dict(enumerate(self._old.get("options", {}).get(name, ())))
            patch[name] = []
            for index, new in enumerate(self._new["options"][name]):
                old, group = known.get(index, {}), optimizer.param_groups[index]
                keys = [key for key in old | new if old.get(key) != new.get(key)]
                patch[name].append({key: group.get(key, MISSING) for key in keys})
        return patch

    def _is_rescheduled(self) -> bool:
        session, old, new = self._session, self._old, self._new
        names = session.inventory.schedulers.keys()
        if not names:
            return False
        roles = (
            ["scheduler", "operator"] if names & session.inventory.held.keys() else ["scheduler"]
        )
        if (
            self._changed_and_read_by(*roles)
            or old.get("schedulers") != new["schedulers"]
            or (self._is_resuming and old.get("formulas", new["formulas"]) != new["formulas"])
        ):
            return True
        if any(old.get("attributes", {}).get(n, {}) != new["attributes"][n] for n in names):
            return True
        return any(map(self._has_driven_option, self._patch))

    def _has_driven_option(self, name: str) -> bool:
        """Whether a scheduler may drive one of the optimizer's changed options."""
        saved: Any = self._state["held"].get(name) or {}
        if name not in self._session.inventory.held:
            saved = self._state["optimizers"][int(name.partition(".")[2])]
        built = self._old.get("options", {}).get(name, ())
        groups = zip(self._patch[name], built, saved.get("param_groups", ()), strict=False)
        return any("lr" in patch for patch in self._patch[name]) or any(
            key in old and digest(now.get(key)) != old[key]
            for patch, old, now in groups
            for key in patch
        )

    def _replay(self) -> None:
        """Step the new schedulers to the state's position, and take over what they then hold."""
        session, inventory = self._session, self._session.inventory
        if self._is_resuming and _is_sized_in_epochs(session):
            history = _history_in_epochs(self._state, session, self._old)
        else:
            history = _history(self._state, session, self._changed)
        replay(history, list(inventory.schedulers.values()))
        parts = snapshot(session.state.objects.saved(inventory.schedulers))
        self._state = with_objects(self._state, parts) | {"scheduler_history": history}
        self._replayed = {
            name: snapshot(scheduler_state(scheduler))
            for name, scheduler in inventory.schedulers.items()
            if name not in parts
        }
        driven = [getattr(item, "optimizer", None) for item in inventory.schedulers.values()]
        for name, optimizer in inventory.optimizers.items():
            is_driven = optimizer in driven or None in driven
            groups = zip(optimizer.param_groups, options_of(optimizer), strict=True)
            for index, (group, now) in enumerate(groups):
                built, patch = self._new["options"][name][index], self._patch[name][index]
                for key in now:
                    if key in patch or now[key] != built.get(key) or (is_driven and key == "lr"):
                        patch[key] = copy.deepcopy(group[key])

    def _reload_replayed(self) -> None:
        """The operator's ``load_state_dict`` has given its schedulers their old settings."""
        inventory = self._session.inventory
        for name, replayed in self._replayed.items():
            scheduler = inventory.schedulers[name]
            if scheduler_state(scheduler).get("last_epoch", 0) > replayed.get("last_epoch", 0):
                raise self._refusal(
                    f"`{name}` has taken steps that a checkpoint of format 1 has not recorded. "
                    "Set its rates by hand, with apply_all_operators",
                    *("optimizer", "scheduler", "operator"),
                )
            load_scheduler(scheduler, replayed)

    def _set_options(self, optimizer: Optimizer, patch: list[dict[str, Any]]) -> None:
        groups = optimizer.param_groups
        patch = patch + [self._inherited(groups, patch, i) for i in range(len(patch), len(groups))]
        is_switched_on = False
        for group, changes in zip(groups, patch, strict=False):
            for key, value in changes.items():
                if value is MISSING:
                    group.pop(key, None)
                    continue
                is_switched_on |= key in _SWITCHES and bool(value) and not group.get(key)
                group[key] = value
        if is_switched_on:
            _add_missing_state(optimizer)

    def _inherited(self, groups: list[Any], patch: list[dict[str, Any]], index: int) -> Any:
        """A group that training has added follows the first, in the options that they share."""
        changes = {
            k: v
            for k, v in patch[0].items()
            if k in groups[index] and not same(v, groups[0].get(k))
        }
        own = {key for key in changes if not same(groups[index][key], groups[0].get(key))}
        if own:
            raise ValueError(
                f"parameter group {index} was added during training with its own "
                f"{name_keys((key,) for key in own)}, and what that should become cannot be told. "
                "Add the group in optimizer_creator or in setup, where it may still be frozen"
            )
        return changes

    def _take_new_constants(self, origin: Origin, known: Config) -> None:
        """A buffer or frozen parameter that training has never changed is a setting."""
        old, new = self._old.get("constants", {}), self._new["constants"]
        differs = any(old[name] != new[name] for name in old.keys() & new.keys())
        comm = self._session.context.comm
        if all(comm.all_gather_object(self._session.models.are_new)) and any(
            comm.all_gather_object(differs)
        ):
            # One that the old config does not give again was drawn, or read from a changed file.
            again = _rebuilt(self._session, origin, known).get("constants", {})
            drawn = {name for name in old.keys() & again.keys() if old[name] != again[name]}
            drawn = comm.broadcast_object(drawn, 0)
            old = {name: value for name, value in old.items() if name not in drawn}
        fresh = constants_of(self._session.inventory.modules())
        changed = {name for name in old.keys() & new.keys() if old[name] != new[name]}

        def updated(prefix: str, saved: Any) -> Any:
            weights = copy.copy(with_plain_names(saved))
            found = {key: value for key, value in weights.items() if f"{prefix}.{key}" in changed}
            for key, now in tensor_digests(found, comm).items():
                if now == old[f"{prefix}.{key}"]:
                    weights[key] = fresh[f"{prefix}.{key}"]
            return weights

        state, modules = self._state, self._session.inventory.modules()
        self._state = state | {
            "models": [updated(f"models.{i}", saved) for i, saved in enumerate(state["models"])],
            "held": {k: updated(k, v) if k in modules else v for k, v in state["held"].items()},
        }

    def _check_optimizers(self, state: State) -> None:
        old, new = state["origin"]["optimizers"], class_names(self._session.components.optimizers)
        if old != new:
            raise ValueError(f"what {', '.join(old)} has learned is of no use to {', '.join(new)}")
        before, now = self._old.get("parameters", {}), self._new["parameters"]
        if any(before[name] != now[name] for name in before.keys() & now.keys()):
            raise ValueError("the optimizer would hold other parameters")

    def _changed_and_read_by(self, *roles: str) -> set[Key]:
        return overlapping(self._changed, self._session.keys_read_by(*roles))

    def _refusal(self, reason: str, *roles: str) -> DistrainError:
        read, reason = self._changed_and_read_by(*roles), reason.rstrip(".")
        if self._is_resuming:
            edit = f" So the edit of {name_keys(read)} cannot take effect." if read else ""
            return CheckpointError(f"{reason[:1].upper()}{reason[1:]}.{edit}")
        keys = name_keys(read or self._changed)
        return ArgumentError(f"Cannot change {keys} in a live run: {reason}.")

    @contextmanager
    def _blaming_keys(self, *roles: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, IndexError, TypeError) as error:
            raise self._refusal(str(error), *roles) from error


def _rebuilt(session: Session, origin: Origin, known: Config) -> dict[str, Any]:
    try:
        config = from_storable(merge(origin["config"], origin["written"]), known)
    except LookupError:  # so every setting comes from the new config
        return {}
    return built_by_creators(session, config)


def _check_models(state: State, session: Session) -> None:
    def shapes(weights: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value.shape
            for name, value in weights.items()
            if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)
        }

    models = session.components.models
    if len(models) != len(state["models"]):
        raise ValueError("there would be another number of models")
    for model, saved in zip(models, map(with_plain_names, state["models"]), strict=True):
        weights = with_plain_names(model.state_dict())
        if weights.keys() != saved.keys() or not shapes(weights).items() <= shapes(saved).items():
            raise ValueError("the trained weights would no longer fit the model")


def _check_schedulers(state: State, session: Session) -> None:
    """Plain steps can be replayed on any class. A metric or an epoch may mean something else."""
    old, new = state["origin"]["schedulers"], class_names(session.components.schedulers)
    calls = (call for entry in state["scheduler_history"] for call in entry[0])
    if old != new and any(any(call[1:]) for call in calls):
        raise ValueError(f"its schedulers are {old}, and their steps cannot be replayed on {new}")


def _is_sized_in_epochs(session: Session) -> bool:
    """Whether a scheduler that steps after each update was told how many an epoch has."""
    names = set(session.step.used)
    if (creator := session.context.settings.scheduler_creator) is not None:
        with suppress(ValueError):  # some built-in functions have no signature
            names |= inspect.signature(creator).parameters.keys()
    is_told = bool(names & {"updates_per_epoch", "steps_per_epoch"})
    return is_told and session.step.updater.schedulers.frequency != "epoch"


def _history_in_epochs(state: State, session: Session, built: dict[str, Any]) -> SchedulerHistory:
    """The scheduler steps that a run with today's epochs would have taken to the same sample."""
    saved, reader, history = state["position"], session.training.reader, state["scheduler_history"]
    new_size = session.context.settings.accumulate_batches
    old_size = built.get("accumulate_batches", new_size)
    old_length, new_length = saved["batches_per_epoch"], reader.num_batches_left(Position())
    if not (old_length and new_length) or (old_length, old_size) == (new_length, new_size):
        return rescale_history(history, Fraction(1))
    batch = saved["batch"] * new_length // old_length
    if reader.global_batch_size:
        batch = min(saved["sample"] // reader.global_batch_size, new_length)
    old_steps = state["epoch"] * math.ceil(old_length / old_size) + saved["batch"] // old_size
    new_steps = state["epoch"] * math.ceil(new_length / new_size) + batch // new_size
    return rescale_history(history, Fraction(new_steps, old_steps or 1))


def _history(state: State, session: Session, changed: set[Key]) -> SchedulerHistory:
    """The scheduler steps that a run with the new batch size would have taken by now.

    A schedule that does not depend on the batch size counts steps, and keeps its count.
    """
    saved, reader = state["position"], session.training.reader
    history: SchedulerHistory = state["scheduler_history"]
    data_keys = session.loaders.tracker.reads | {(name,) for name in session.loaders.written}
    depends = overlapping(overlapping(changed, data_keys), session.trackers["scheduler"].reads)
    old_size, new_size = saved["global_batch_size"], reader.global_batch_size
    if (
        not depends
        or session.step.updater.schedulers.frequency == "epoch"
        or not (old_size and new_size)
    ):
        return history
    old_length, new_length = saved["batches_per_epoch"], reader.num_batches_left(Position())
    if not (old_length and new_length):
        return rescale_history(history, Fraction(old_size, new_size))
    old_steps = state["epoch"] * old_length + saved["batch"]
    new_steps = state["epoch"] * new_length + saved["sample"] // new_size
    return rescale_history(history, Fraction(new_steps, old_steps or 1))


def _add_missing_state(optimizer: Optimizer) -> None:
    """Add the entries that a step creates, as a copy with tiny parameters and no gradient shows."""
    tiny = {
        p: torch.zeros([min(size, 2) for size in p.shape], dtype=p.dtype, device=p.device)
        for group in optimizer.param_groups
        for p in group["params"]
    }
    memo: dict[int, Any] = {id(p): small.requires_grad_() for p, small in tiny.items()}
    blank = copy.deepcopy(optimizer, memo | {id(optimizer.state): defaultdict(dict)})
    for small in tiny.values():
        small.grad = torch.zeros_like(small)
    blank.step()
    for parameter, small in tiny.items():
        if not (learned := optimizer.state.get(parameter)):
            continue
        for name, value in blank.state.get(small, {}).items():
            if name not in learned:
                is_moment = isinstance(value, Tensor) and value.shape == small.shape
                learned[name] = torch.zeros_like(parameter) if is_moment else value
