"""Rewrite a state for another config: hyperparameters change, and what was learned is kept.

Reference optimizers and schedulers are built under the old and the new config, and replayed to the
state's position. A value that differs between the two is a hyperparameter, and takes the new value.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import torch
from torch.optim import Optimizer

from distrain.config import (
    Config,
    Key,
    changed_keys,
    from_storable,
    merge,
    name_keys,
    overlapping,
    same,
)
from distrain.data.reader import Position
from distrain.distributed.rng import seed_globals
from distrain.engine.creators import Creators
from distrain.engine.schedulers import SchedulerHistory, replay, rescale_history
from distrain.engine.session import TrainingSession
from distrain.engine.state import State, origin_of, scheduler_state
from distrain.errors import ArgumentError

# Options for which torch's optimizers keep more state once they are on.
_SWITCHES = ("momentum", "amsgrad", "centered")


class _Reference:
    """The hyperparameters of a run that began with ``config`` and took the steps in ``history``."""

    def __init__(self, session: TrainingSession, config: Config, history: SchedulerHistory) -> None:
        creators = Creators(session.context.settings, config)
        seed_globals(session.loop.seed, session.context.device)
        models = creators.models()
        optimizers = creators.optimizers(models)
        schedulers = creators.schedulers(optimizers)
        replay(history, schedulers)
        self.weights = [model.state_dict(keep_vars=True) for model in models.items]
        self.optimizers: list[Optimizer] = optimizers.items
        self.schedulers = [scheduler_state(scheduler) for scheduler in schedulers]


def reconfigure_state(
    state: State, session: TrainingSession, known: Config, changed: set[Key]
) -> State:
    """``state`` as it would be under the config of the newly built ``session``.

    ``known`` supplies the old config's values that a state cannot hold, such as functions.
    ``changed`` lists keys that are known to differ, beyond those that the state shows.
    """
    origin, new_origin = state["origin"], origin_of(session)
    for name in ("config", "written"):
        changed = changed | changed_keys(origin[name], new_origin[name])
    with _blaming_keys(session, changed, "model"):
        _check_models(state, session)
    with _blaming_keys(session, changed, "optimizer"):
        _check_optimizers(state, session)
    history = _history(state, session, changed)
    with _blaming_keys(session, changed, "optimizer", "scheduler"):
        new = _Reference(session, merge(session.config, session.loaders.written), history)
    try:
        old_config = from_storable(merge(origin["config"], origin["written"]), known)
    except LookupError:  # so every hyperparameter comes from the new config
        old = None
    else:
        old = _Reference(session, old_config, state["scheduler_history"])
    old_schedulers = (
        old.schedulers if old and origin["schedulers"] == new_origin["schedulers"] else None
    )
    return state | {
        "models": [
            _with_new_constants(saved, old.weights[i], new.weights[i]) if old else saved
            for i, saved in enumerate(state["models"])
        ],
        "optimizers": [
            _with_new_hyperparameters(saved, old.optimizers[i] if old else None, new.optimizers[i])
            for i, saved in enumerate(state["optimizers"])
        ],
        "schedulers": three_way(state["schedulers"], old_schedulers, new.schedulers),
        "scheduler_history": history,
        "origin": new_origin,
    }


def three_way(saved: Any, old: Any, new: Any) -> Any:
    """``saved``, but with the value from ``new`` wherever ``old`` and ``new`` differ."""
    if same(old, new):
        return saved
    if all(type(value) is dict for value in (saved, old, new)):
        kept = {key: value for key, value in saved.items() if key in new or key not in old}
        return kept | {
            key: three_way(saved[key], old[key], value) if key in saved and key in old else value
            for key, value in new.items()
        }
    if all(type(value) is list and len(value) == len(new) for value in (new, old, saved)):
        return list(map(three_way, saved, old, new))
    return new


def _check_models(state: State, session: TrainingSession) -> None:
    def shapes(weights: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value.shape
            for name, value in weights.items()
            if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)
        }

    models = session.components.models
    if len(models) != len(state["models"]):
        raise ValueError("there would be another number of models")
    for model, saved in zip(models, state["models"], strict=True):
        weights = model.state_dict()
        if weights.keys() != saved.keys() or not shapes(weights).items() <= shapes(saved).items():
            raise ValueError("the trained weights would no longer fit the model")


def _check_optimizers(state: State, session: TrainingSession) -> None:
    old, new = state["origin"]["optimizers"], origin_of(session)["optimizers"]
    if old != new:
        raise ValueError(f"what {', '.join(old)} has learned is of no use to {', '.join(new)}")
    for optimizer, saved in zip(session.components.optimizers, state["optimizers"], strict=True):
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        if sizes != [len(group["params"]) for group in saved["param_groups"]]:
            raise ValueError("the optimizer would hold other parameters")


def _history(state: State, session: TrainingSession, changed: set[Key]) -> SchedulerHistory:
    """The scheduler steps that a run with the new batch size would have taken by now.

    A schedule that does not depend on the batch size counts steps, and keeps its count.
    """
    saved, reader = state["position"], session.training.reader
    history: SchedulerHistory = state["scheduler_history"]
    data_keys = session.loaders.tracker.reads | {(name,) for name in session.loaders.written}
    depends = overlapping(overlapping(changed, data_keys), session.trackers["scheduler"].reads)
    old_size, new_size = saved["global_batch_size"], reader.global_batch_size
    if not depends or session.loop.schedulers.frequency == "epoch" or not (old_size and new_size):
        return history
    old_length, new_length = saved["batches_per_epoch"], reader.num_batches_left(Position())
    if not (old_length and new_length):
        return rescale_history(history, Fraction(old_size, new_size))
    old_steps = state["epoch"] * old_length + saved["batch"]
    new_steps = state["epoch"] * new_length + saved["sample"] // new_size
    return rescale_history(history, Fraction(new_steps, old_steps or 1))


def _with_new_constants(saved: Any, old: dict[str, Any], new: dict[str, Any]) -> Any:
    """A buffer or frozen parameter that training has never changed is a hyperparameter."""
    weights = copy.copy(saved)
    for name, value in new.items():
        if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
            continue
        if not value.requires_grad and same(saved[name], old.get(name)):
            weights[name] = value
    return weights


def _with_new_hyperparameters(saved: State, old: Optimizer | None, new: Optimizer) -> State:
    new_groups = new.state_dict()["param_groups"]
    # Groups that an operator has added come after the creator's, and stay as they are.
    own, added = saved["param_groups"][: len(new_groups)], saved["param_groups"][len(new_groups) :]
    groups = three_way(own, old and old.state_dict()["param_groups"], new_groups)
    learned = saved["state"]
    pairs = zip(own, groups, strict=True)
    if any(now.get(name) and not was.get(name) for was, now in pairs for name in _SWITCHES):
        blank = _blank_state(new)
        learned = {key: blank.get(key, {}) | values for key, values in learned.items()}
    return saved | {"state": learned, "param_groups": groups + added}


def _blank_state(optimizer: Optimizer) -> dict[Any, Any]:
    """The optimizer's state after one step with zero gradients."""
    optimizer = copy.deepcopy(optimizer)  # its parameters are about to be zeroed
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.zeros_like(parameter.detach().zero_())
    optimizer.step()
    blank: dict[Any, Any] = optimizer.state_dict()["state"]
    return blank


@contextmanager
def _blaming_keys(session: TrainingSession, changed: set[Key], *roles: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError, TypeError) as error:
        reads = set().union(*(session.trackers[role].reads for role in roles))
        keys = name_keys(overlapping(changed, reads) or changed)
        raise ArgumentError(f"Cannot change {keys} in a live run: {error}.") from error
