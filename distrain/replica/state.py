"""Take a run's state as plain data on the CPU, and put one back. See docs/state.md."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn

from distrain.config import same, to_storable
from distrain.errors import CheckpointError
from distrain.replica.accumulation import Accumulation, joined
from distrain.replica.data.feed import Position
from distrain.replica.legacy import is_from_raysgd
from distrain.replica.run import Run
from distrain.replica.watch import unwatched

State = dict[str, Any]

FORMAT_VERSION = 1
_KINDS: dict[str, Any] = {
    "epoch": int,
    "models": list,
    "optimizers": list,
    "schedulers": list,
    "extras": dict,
    "operator": object,
    "amp": dict | None,
    "seed": int,
    "position": dict,
    "accumulation": dict | None,
    "scheduler_history": list,
    "origin": dict,
    "keys_read": list,
}


def check_format(state: Any) -> None:
    if is_from_raysgd(state):
        return
    if not isinstance(state, Mapping) or not isinstance(state.get("format_version"), int):
        raise CheckpointError("It is not a state of a TorchTrainer: it has no format_version.")
    if state["format_version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"It has format {state['format_version']}, and this release reads formats up to "
            f"{FORMAT_VERSION}. Upgrade distrain."
        )
    for key, kind in _KINDS.items():
        if key not in state or not isinstance(state[key], kind):
            raise CheckpointError(f"Its entry `{key}` is missing or of the wrong type.")


def origin_of(run: Run) -> dict[str, Any]:
    """What a run's optimizer and scheduler settings were made from."""
    parts = run.stepper.parts
    return {
        "config": to_storable(run.config),
        "written": to_storable(run.loaders.written),
        "optimizers": _class_names(parts.optimizers),
        "schedulers": _class_names(parts.schedulers),
    }


def capture(run: Run, origin: dict[str, Any]) -> State:
    """The state as a view: its tensors on the CPU are the live ones. ``snapshot`` copies it."""
    stepper, parts = run.stepper, run.stepper.parts
    position = asdict(stepper.position) | {
        "global_batch_size": run.training.feed.global_batch_size,
        "batches_per_epoch": run.training.feed.num_batches_left(Position()),
    }
    state = {
        "format_version": FORMAT_VERSION,
        "epoch": position.pop("epoch"),
        "models": [model.state_dict() for model in parts.models],
        "optimizers": [optimizer.state_dict() for optimizer in parts.optimizers],
        "schedulers": [scheduler_state(scheduler) for scheduler in parts.schedulers],
        "extras": run.extras.state_dict(),
        "operator": run.operator.state_dict(),
        "operators": None,
        "amp": stepper.updater.precision.state_dict(),
        "seed": stepper.seed,
        "position": position,
        "accumulation": accumulation_of(run),
        "scheduler_history": stepper.schedule.history,
        "origin": origin,
        "keys_read": sorted((to_storable(key) for key in run.keys_read), key=repr),
    }
    captured: State = snapshot(state, copy_cpu_tensors=False)
    return captured


def restore(run: Run, state: State) -> None:
    """Load ``state``, which stays untouched. A failure may leave the run half loaded."""
    stepper, parts = run.stepper, run.stepper.parts
    for name in ("models", "optimizers", "schedulers"):
        if len(state[name]) != len(getattr(parts, name)):
            raise CheckpointError(
                f"It holds {len(state[name])} {name}, and this trainer has "
                f"{len(getattr(parts, name))}."
            )
    for name in ("optimizers", "schedulers"):  # torch takes any kind's state, and errs later
        found, kinds = state["origin"].get(name), _class_names(getattr(parts, name))
        if found != kinds:
            raise CheckpointError(f"Its {name} are {found}, and this trainer's are {kinds}.")
    for model, saved in zip(parts.models, state["models"], strict=True):
        with _fitting("model"):
            model.load_state_dict(saved)
    with _fitting("loss or added parameter"):
        run.extras.load_state_dict(state["extras"])
    # Copies, since these keep the tensors and lists that they are given.
    for optimizer, saved in zip(parts.optimizers, snapshot(state["optimizers"]), strict=True):
        with _fitting("optimizer"):
            optimizer.load_state_dict(saved)
    for scheduler, saved in zip(parts.schedulers, snapshot(state["schedulers"]), strict=True):
        with _fitting("scheduler"):
            _load_scheduler(scheduler, saved)
    with _fitting("loss scale, position or accumulation"):
        stepper.updater.precision.load_state_dict(state["amp"])
        run.move_to(state["seed"], _position_in(run, state))
        stepper.updater.accumulation = Accumulation.from_state(state["accumulation"], *_holder(run))
    stepper.schedule.history = snapshot(state["scheduler_history"])
    run.keys_read_earlier |= set(map(tuple, state["keys_read"]))
    operators, peers = state.get("operators") or (), run.site.peers
    own = operators[peers.rank] if len(operators) == peers.size else None
    if (own := state["operator"] if own is None else own) is not None:
        run.operator.load_state_dict(snapshot(own))


def accumulation_of(run: Run) -> dict[str, Any] | None:
    return run.stepper.updater.accumulation.state_dict(*_holder(run))


def scheduler_state(scheduler: Any) -> dict[str, Any]:
    # A warm-up wrapper's state often holds the scheduler that it wraps, optimizer and all.
    return {
        name: scheduler_state(value) if _has_state(value) else value
        for name, value in scheduler.state_dict().items()
    }


def with_own_parts(state: State, by_rank: Sequence[tuple[Any, Any]]) -> State:
    """Add each worker's accumulation, and its operator's state where that is not the leader's."""
    accumulations, operators = zip(*by_rank, strict=True)
    own = [None if same(operator, state["operator"]) else operator for operator in operators]
    state = state | {"operators": own if any(entry is not None for entry in own) else None}
    if state["accumulation"] is not None:
        state["accumulation"] = state["accumulation"] | {"workers": joined(accumulations)}
    return state


def snapshot(value: Any, copy_cpu_tensors: bool = True) -> Any:
    """A deep copy with its tensors on the CPU. Tied weights stay tied."""
    seen: dict[Any, torch.Tensor] = {}

    def copied(value: Any) -> Any:
        value = unwatched(value)
        if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value):
            if value.layout != torch.strided:
                return value.detach().to("cpu", copy=True)
            key = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
            if key not in seen:
                seen[key] = value.detach().to("cpu", copy=copy_cpu_tensors)
            return seen[key]
        if isinstance(value, dict):
            result = copy.copy(value)
            for name, item in value.items():
                result[name] = copied(item)
            return result
        if type(value) in (list, tuple):
            return type(value)(map(copied, value))
        return copy.deepcopy(value)

    try:
        return copied(value)
    finally:
        seen.clear()  # the function refers to itself, and would keep the tensors alive


def _class_names(items: list[Any]) -> list[str]:
    return [type(item).__name__ for item in items]


def _holder(run: Run) -> tuple[list[torch.Tensor], int, int]:
    parameters = [*nn.ModuleList(run.stepper.parts.models).parameters(), *run.extras.parameters]
    return parameters, run.site.peers.rank, run.site.peers.size


def _position_in(run: Run, state: State) -> Position:
    saved = state["position"]
    position = Position(state["epoch"], saved["batch"], saved["sample"], saved["global_step"])
    size = run.training.feed.global_batch_size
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
def _fitting(part: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"The saved {part} does not fit this trainer's: {error}") from error
