"""Save a session's state as plain data, and restore it. See docs/state.md."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distrain.checkpoint.folder import RANK_STATES
from distrain.checkpoint.format import FORMAT_VERSION, State
from distrain.config import same, to_storable
from distrain.data.reader import Position
from distrain.engine import optimizer_state
from distrain.engine.accumulation import Accumulation, merge_ranks
from distrain.engine.digest import tensor_digest
from distrain.engine.operator_devices import GpuPlaces, gpu_places, placed_for
from distrain.engine.resharding import SHARDED, for_this_worker, paths_of_shards
from distrain.engine.reuse import set_requires_grad
from distrain.engine.schedulers import load_scheduler, scheduler_state
from distrain.engine.session import TrainingSession
from distrain.engine.snapshot import device_view, snapshot
from distrain.engine.weights import load_weights, plain_name, with_plain_names
from distrain.errors import CheckpointError


class RankState(NamedTuple):
    """What a rank holds for itself."""

    accumulation: dict[str, Any] | None
    operator: Any
    parts: dict[str, Any]  # see `parts_of`
    stream: dict[str, Any] | None  # the bookmark in its part of a stream that is already split
    operator_gpus: GpuPlaces | None = None


def capture(session: TrainingSession, origin: dict[str, Any]) -> State:
    """The state with the live tensors in it. ``engine.snapshot`` has the ways to copy it."""
    loop, inventory, comm = session.loop, session.inventory, session.context.comm
    position = asdict(loop.position) | {
        "global_batch_size": session.training.reader.global_batch_size,
        "batches_per_epoch": session.training.reader.num_batches_left(Position()),
    }
    models = session.components.models
    flags = {name: parameter.requires_grad for parameter, name in inventory.names().items()}
    operator = session.operator.state_dict()
    state = {
        "format_version": FORMAT_VERSION,
        "epoch": position.pop("epoch"),
        "models": [with_plain_names(loop.strategy.model_state(model)) for model in models],
        "optimizers": [None] * len(session.components.optimizers),
        "schedulers": [None] * len(session.components.schedulers),
        "ema": loop.ema and loop.ema.state_dict(),
        "held": {},
        "attributes": {},
        "parameter_names": inventory.layouts(),
        "requires_grad": {
            name: flag for name, flag in flags.items() if flag != inventory.requires_grad.get(name)
        },
        "by_rank": {name: [None] * comm.size for name in sorted(session.rank_differences.names)},
        "extras": session.extras.state_dict(),
        "operator": operator,
        "operators": None,
        "operator_gpus": gpu_places(operator, session.context.device),
        "amp": loop.optimizer_step.precision.state_dict(),
        "seed": loop.seed,
        "position": position,
        "accumulation": accumulation_of(session),
        "scheduler_history": loop.schedulers.history,
        "origin": origin,
        "keys_read": sorted((to_storable(key) for key in session.keys_read), key=repr),
    }
    parts = parts_of(session, [*inventory.optimizers, *inventory.schedulers, *inventory.held])
    for name, entries in state["by_rank"].items():
        entries[comm.rank] = parts.get(name)
    state = with_parts(state, parts)
    return state | {SHARDED: paths_of_shards(state)} if loop.strategy.is_sharded else state


def parts_of(session: TrainingSession, names: Sequence[str]) -> dict[str, Any]:
    """The ``state`` and ``attributes`` of optimizers, schedulers and held objects, by name."""
    inventory, parts = session.inventory, {}
    parameter_names = inventory.names()
    for name in filter(inventory.is_saved, names):
        item = (inventory.held | inventory.optimizers | inventory.schedulers)[name]
        if isinstance(item, Optimizer):
            state: Any = optimizer_state.offered_state(item, session.loop.strategy)
        elif isinstance(item, nn.Module):
            state = with_plain_names(inventory.own_state(item))
        else:
            state = item if isinstance(item, Tensor) else scheduler_state(item)
        attributes = inventory.attributes.get(name)
        parts[name] = {
            "state": state,
            "attributes": attributes.state_dict(parameter_names) if attributes else {},
        }
    return parts


def with_parts(state: State, parts: dict[str, Any]) -> State:
    copied = ("optimizers", "schedulers", "held", "attributes")
    state = state | {key: state[key].copy() for key in copied}
    for name, part in parts.items():
        key, _, index = name.partition(".")
        if key == "operator":
            state["held"][name] = part["state"]
        else:
            state[key][int(index)] = part["state"]
        state["attributes"][name] = part["attributes"]
    return state


def rank_state_of(session: TrainingSession) -> RankState:
    parts = parts_of(session, sorted(session.rank_differences.names))
    operator, stream = session.operator.state_dict(), session.loop.position.stream
    gpus = gpu_places(operator, session.context.device)
    return RankState(accumulation_of(session), operator, parts, stream, gpus)


def rank_state_in(state: State, rank: int) -> RankState:
    """From a state that this rank has captured."""
    parts = {name: entries[rank] for name, entries in state["by_rank"].items()}
    stream, gpus = state["position"]["stream"], state["operator_gpus"]
    return RankState(state["accumulation"], state["operator"], parts, stream, gpus)


def with_rank_states(state: State, by_rank: Sequence[RankState]) -> State:
    """Add what each rank holds for itself, where that differs."""
    accumulations, operators, parts, streams, gpus = zip(*by_rank, strict=True)
    own = [None if same(operator, state["operator"]) else operator for operator in operators]
    state = state | {"operators": own if any(entry is not None for entry in own) else None}
    if any(gpus):
        state["operator_gpus"] = {path: gpu for own in gpus for path, gpu in (own or {}).items()}
    state["by_rank"] = {
        name: [known or theirs.get(name) for known, theirs in zip(entries, parts, strict=True)]
        for name, entries in state["by_rank"].items()
    }
    if any(streams):
        # After a load each rank has all bookmarks, until its first batch leaves only its own.
        bookmarks = {key: mark for stream in streams for key, mark in (stream or {}).items()}
        state["position"] = state["position"] | {"stream": bookmarks}
    # Sharded ranks have one accumulation between them.
    if state["accumulation"] is not None and len(state["accumulation"]["workers"]) > 1:
        state["accumulation"] = state["accumulation"] | {"workers": merge_ranks(accumulations)}
    return state


def accumulation_of(session: TrainingSession) -> dict[str, Any] | None:
    return session.loop.optimizer_step.accumulation.state_dict(*_parameters_and_rank(session))


def restore(session: TrainingSession, state: State, take: Callable[[Any], Any] = snapshot) -> None:
    """Load ``state`` without modifying it. A failure may leave the session half loaded.

    Optimizers keep the tensors that they load, so they get ``take(...)`` of theirs: by default a
    copy, or else a view of a state that nothing else will use.
    """
    loop, components = session.loop, session.components
    check_kinds(session, state)
    state = _for_this_rank(session, state)
    if RANK_STATES in state or loop.strategy.is_sharded:
        state, take = for_this_worker(session, state, take), device_view
    for model, saved in zip(components.models, state["models"], strict=True):
        with _loading("model"):
            load_weights(model, saved, loop.strategy.load_model_state)
    parameters = session.inventory.parameters()
    if (changed := state["requires_grad"]) is not None:
        flags = session.inventory.requires_grad | changed
        set_requires_grad({parameters[name]: flags[name] for name in flags.keys() & parameters})
    for name, saved in _saved_parts(state).items():
        kind = name.partition(".")[0]
        with _loading(f"`{name}`" if kind == "operator" else kind.removesuffix("s")):
            _load_part(session, state, name, saved, parameters, take)
    if loop.ema is not None:
        with _loading("average of the weights"):
            loop.ema.load_state_dict(state.get("ema"), take)
    with _loading("loss or added parameter"):
        session.extras.load_state_dict(state["extras"])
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
        places, device = state.get("operator_gpus"), session.context.device
        session.operator.load_state_dict(
            placed_for(session.operator, snapshot(own), places, device)
        )


def check_kinds(session: TrainingSession, state: State) -> None:
    components = session.components
    for name in ("models", "optimizers", "schedulers"):
        if len(state[name]) != len(getattr(components, name)):
            raise CheckpointError(
                f"It holds {len(state[name])} {name}, and this trainer has "
                f"{len(getattr(components, name))}."
            )
    for name in ("optimizers", "schedulers"):  # torch loads any class's state, and fails later
        found, kinds = state["origin"].get(name), class_names(getattr(components, name))
        if found != kinds:
            raise CheckpointError(f"Its {name} are {found}, and this trainer's are {kinds}.")


def class_names(items: list[Any]) -> list[str]:
    return [type(item).__name__ for item in items]


def _for_this_rank(session: TrainingSession, state: State) -> State:
    comm, parts = session.context.comm, {}
    for name, entries in state["by_rank"].items():
        if len(entries) == comm.size and entries[comm.rank] is not None:
            parts[name] = entries[comm.rank]
        elif name not in state["held"]:  # which is the leader's then, like an operator's state
            kind = type(session.inventory.optimizers[name]).__name__
            raise CheckpointError(
                f"{kind} has another state on each of {len(entries)} workers, so it resumes only "
                "on as many, and from a state that has all of them."
            )
    if comm.size > 1:
        session.rank_differences.adopt(state["by_rank"].keys() & _live_parts(session))
    return with_parts(state, parts)


def _live_parts(session: TrainingSession) -> dict[str, Any]:
    inventory = session.inventory
    items = inventory.optimizers | inventory.schedulers | inventory.held
    return {name: item for name, item in items.items() if inventory.is_saved(name)}


def _saved_parts(state: State) -> dict[str, Any]:
    kinds = ("optimizers", "schedulers")
    numbered = {f"{kind}.{i}": saved for kind in kinds for i, saved in enumerate(state[kind])}
    return numbered | dict(state["held"])


def _load_part(
    session: TrainingSession,
    state: State,
    name: str,
    saved: Any,
    parameters: dict[str, Tensor],
    take: Callable[[Any], Any],
) -> None:
    item = _live_parts(session).get(name)
    if item is None:  # saved by another kind of operator
        return
    if isinstance(item, nn.Module | Tensor):
        if not _is_another_constant(session, state, name, item, saved):
            _load_held(session, item, saved)
        return
    attributes = session.inventory.attributes[name]
    saved, saved_attributes = take([saved, state["attributes"].get(name)])
    if saved_attributes is not None:
        attributes.reset(parameters)
    if isinstance(item, Optimizer):
        if (layout := state["parameter_names"].get(name)) is None:
            optimizer_state.check_shapes(item, saved)
        else:
            _check_parameters(session, state, name)
            optimizer_state.arrange(item, layout, parameters)
        has_moments = ("state",) in (saved_attributes or {})
        optimizer_state.load_offered_state(item, saved, session.loop.strategy, has_moments)
    else:
        load_scheduler(item, saved)
    attributes.load(saved_attributes or {}, parameters)


def _check_parameters(session: TrainingSession, state: State, name: str) -> None:
    """Groups may differ through training, but not because the creators build them differently."""
    built = (state["origin"].get("built") or {}).get("parameters", {}).get(name)
    own = session.inventory.built_parameters[name]
    saved = optimizer_state.membership(state["parameter_names"][name])
    if built is not None and own not in (built, saved):
        raise ValueError("it was built for other parameters, or other groups of them")


def _is_another_constant(
    session: TrainingSession, state: State, name: str, item: nn.Module | Tensor, saved: Any
) -> bool:
    """A module of another shape that training never changed, such as a teacher, is a setting."""
    if isinstance(item, Tensor):
        return False
    own = {plain_name(key): value for key, value in session.inventory.own_state(item).items()}
    shapes = [{k: getattr(v, "shape", None) for k, v in each.items()} for each in (own, saved)]
    built = (state["origin"].get("built") or {}).get("constants", {})
    return shapes[0] != shapes[1] and all(
        built.get(f"{name}.{key}") == tensor_digest(value)
        for key, value in saved.items()
        if isinstance(value, Tensor)
    )


@torch.no_grad()
def _load_held(session: TrainingSession, item: nn.Module | Tensor, saved: Any) -> None:
    if isinstance(item, Tensor):
        item.copy_(saved.view(item.shape))
        return
    own = {plain_name(name) for name in session.inventory.own_state(item)}
    if own != saved.keys():
        raise ValueError(f"`{min(own ^ saved.keys())}` is in only one of them")
    if saved:
        load_weights(item, saved, lambda module, weights: module.load_state_dict(weights, False))


def _parameters_and_rank(session: TrainingSession) -> tuple[list[torch.Tensor], int, int]:
    parameters = [
        *nn.ModuleList(session.components.models).parameters(),
        *session.extras.parameters,
    ]
    if session.loop.strategy.is_sharded:  # its sums are of gradients that have been reduced
        return parameters, 0, 1
    return parameters, session.context.comm.rank, session.context.comm.size


def _position_in(session: TrainingSession, state: State) -> Position:
    saved = state["position"]
    position = Position(
        state["epoch"], saved["batch"], saved["sample"], saved["global_step"], saved.get("stream")
    )
    size = session.training.reader.global_batch_size
    if size is None or size == saved["global_batch_size"]:
        return position
    return replace(position, batch=position.sample // size)


@contextmanager
def _loading(part: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"The saved {part} does not fit this trainer's: {error}") from error
