"""Save a session's state as plain data on the CPU, and restore it. See docs/state.md."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from distrain.checkpoint.format import FORMAT_VERSION, State
from distrain.config import same, to_storable
from distrain.containers import map_leaves
from distrain.data.reader import Position
from distrain.engine.accumulation import Accumulation, merge_ranks
from distrain.engine.config_tracker import TrackedConfig, untracked
from distrain.engine.session import TrainingSession
from distrain.errors import CheckpointError


def origin_of(session: TrainingSession) -> dict[str, Any]:
    """The config and classes that the optimizers' and schedulers' hyperparameters came from."""
    components = session.components
    return {
        "config": to_storable(session.config),
        "written": to_storable(session.loaders.written),
        "optimizers": _class_names(components.optimizers),
        "schedulers": _class_names(components.schedulers),
    }


def capture(session: TrainingSession, origin: dict[str, Any]) -> State:
    """The state, in which CPU tensors alias the live ones. ``snapshot`` copies it."""
    loop, components = session.loop, session.components
    position = asdict(loop.position) | {
        "global_batch_size": session.training.reader.global_batch_size,
        "batches_per_epoch": session.training.reader.num_batches_left(Position()),
    }
    state = {
        "format_version": FORMAT_VERSION,
        "epoch": position.pop("epoch"),
        "models": [loop.strategy.model_state(model) for model in components.models],
        "optimizers": list(map(loop.strategy.optimizer_state, components.optimizers)),
        "schedulers": [scheduler_state(scheduler) for scheduler in components.schedulers],
        "extras": session.extras.state_dict(),
        "operator": session.operator.state_dict(),
        "operators": None,
        "amp": loop.optimizer_step.precision.state_dict(),
        "seed": loop.seed,
        "position": position,
        "accumulation": accumulation_of(session),
        "scheduler_history": loop.schedulers.history,
        "origin": origin,
        "keys_read": sorted((to_storable(key) for key in session.keys_read), key=repr),
    }
    captured: State = snapshot(state, copy_cpu_tensors=False)
    return captured


def restore(session: TrainingSession, state: State) -> None:
    """Load ``state`` without modifying it. A failure may leave the session half loaded."""
    loop, components = session.loop, session.components
    for name in ("models", "optimizers", "schedulers"):
        if len(state[name]) != len(getattr(components, name)):
            raise CheckpointError(
                f"It holds {len(state[name])} {name}, and this trainer has "
                f"{len(getattr(components, name))}."
            )
    for name in ("optimizers", "schedulers"):  # torch loads any class's state, and fails later
        found, kinds = state["origin"].get(name), _class_names(getattr(components, name))
        if found != kinds:
            raise CheckpointError(f"Its {name} are {found}, and this trainer's are {kinds}.")
    for model, saved in zip(components.models, state["models"], strict=True):
        with _loading("model"):
            loop.strategy.load_model_state(model, saved)
    with _loading("loss or added parameter"):
        session.extras.load_state_dict(state["extras"])
    # Optimizers and schedulers keep the tensors and lists that they load, so they get copies.
    for optimizer, saved in zip(components.optimizers, snapshot(state["optimizers"]), strict=True):
        with _loading("optimizer"):
            loop.strategy.load_optimizer_state(optimizer, saved)
    for scheduler, saved in zip(components.schedulers, snapshot(state["schedulers"]), strict=True):
        with _loading("scheduler"):
            _load_scheduler(scheduler, saved)
    with _loading("loss scale, position or accumulation"):
        loop.optimizer_step.precision.load_state_dict(state["amp"])
        loop.seek(state["seed"], _position_in(session, state))
        accumulation = Accumulation.from_state(
            state["accumulation"], *_parameters_and_rank(session)
        )
        loop.optimizer_step.set_accumulation(accumulation)
    loop.schedulers.load_history(snapshot(state["scheduler_history"]))
    session.add_keys_read(set(map(tuple, state["keys_read"])))
    operators, comm = state.get("operators") or (), session.context.comm
    own = operators[comm.rank] if len(operators) == comm.size else None
    if (own := state["operator"] if own is None else own) is not None:
        session.operator.load_state_dict(snapshot(own))


def accumulation_of(session: TrainingSession) -> dict[str, Any] | None:
    return session.loop.optimizer_step.accumulation.state_dict(*_parameters_and_rank(session))


def scheduler_state(scheduler: Any) -> dict[str, Any]:
    # A warm-up wrapper's state often holds the scheduler that it wraps, optimizer and all.
    return {
        name: scheduler_state(value) if _has_state(value) else value
        for name, value in scheduler.state_dict().items()
    }


def with_rank_states(state: State, by_rank: Sequence[tuple[Any, Any]]) -> State:
    """Add each rank's accumulated gradients, and its operator's state where that differs."""
    accumulations, operators = zip(*by_rank, strict=True)
    own = [None if same(operator, state["operator"]) else operator for operator in operators]
    state = state | {"operators": own if any(entry is not None for entry in own) else None}
    if state["accumulation"] is not None:
        state["accumulation"] = state["accumulation"] | {"workers": merge_ranks(accumulations)}
    return state


def snapshot(value: Any, copy_cpu_tensors: bool = True) -> Any:
    """A deep copy with its tensors on the CPU. Tied weights stay tied."""
    return map_leaves(partial(_copy_leaf, {}, copy_cpu_tensors), value, _is_state_container)


def _is_state_container(kind: type) -> bool:
    return kind in (list, tuple) or (issubclass(kind, dict) and kind is not TrackedConfig)


def _copy_leaf(seen: dict[Any, torch.Tensor], copy_cpu_tensors: bool, value: Any) -> Any:
    if isinstance(value, TrackedConfig):  # copying it directly would count as reading every key
        copy_leaf = partial(_copy_leaf, seen, copy_cpu_tensors)
        return map_leaves(copy_leaf, untracked(value), _is_state_container)
    if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(value):
        return copy.deepcopy(value)
    if value.layout != torch.strided:
        return value.detach().to("cpu", copy=True)
    key = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
    if key not in seen:
        seen[key] = value.detach().to("cpu", copy=copy_cpu_tensors)
    return seen[key]


def _class_names(items: list[Any]) -> list[str]:
    return [type(item).__name__ for item in items]


def _parameters_and_rank(session: TrainingSession) -> tuple[list[torch.Tensor], int, int]:
    parameters = [
        *nn.ModuleList(session.components.models).parameters(),
        *session.extras.parameters,
    ]
    return parameters, session.context.comm.rank, session.context.comm.size


def _position_in(session: TrainingSession, state: State) -> Position:
    saved = state["position"]
    position = Position(state["epoch"], saved["batch"], saved["sample"], saved["global_step"])
    size = session.training.reader.global_batch_size
    if size is None or size == saved["global_batch_size"]:
        return position
    return replace(position, batch=position.sample // size)


def _load_scheduler(scheduler: Any, saved: dict[str, Any]) -> None:
    for name, value in scheduler.state_dict().items():
        if _has_state(value):
            _load_scheduler(value, saved[name])
            saved[name] = value
    scheduler.load_state_dict(saved)


def _has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


@contextmanager
def _loading(part: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"The saved {part} does not fit this trainer's: {error}") from error
