"""Cut a saved state to one worker's shards, however it was cut when it was saved."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from distrain.checkpoint.folder import RANK_STATES
from distrain.checkpoint.format import State
from distrain.checkpoint.shard_file import StoredTensor
from distrain.containers import leaves
from distrain.distributed.shards import is_cut_by_rows, is_sharded, rows_of, sharded_like
from distrain.engine.outline import Path, map_with_paths
from distrain.engine.session import TrainingSession
from distrain.engine.weights import with_plain_names

SHARDED = "sharded"  # in a state: the paths of the shards that belong to no one parameter

_FREE_FORM = ("operator", "attributes")
_KEPT = ("optimizers", "schedulers", "attributes", "held", "ema")  # the rest is copied in a load


def paths_of_shards(state: State) -> list[Path]:
    """Such as an operator's own average of the weights."""
    paths: list[Path] = []

    def note(leaf: Any, path: Path) -> None:
        if is_sharded(leaf) and is_cut_by_rows(leaf):
            paths.append(path)

    map_with_paths(note, {key: state[key] for key in _FREE_FORM})
    return paths


def first_shard(session: TrainingSession) -> Tensor | None:
    """A parameter, from which other shards take their mesh and device."""
    return next(filter(is_sharded, nn.ModuleList(session.components.models).parameters()), None)


def for_this_worker(session: TrainingSession, state: State, take: Callable[[Any], Any]) -> State:
    """With shards wherever the session has them. Of a folder, only those rows are read.

    What the session will keep has been through ``take`` or has just been read, and needs no copy.
    """
    like = first_shard(session)
    pairs = _by_parameter(session, state) if like is not None else ()
    to_cut = {id(saved) for saved, own in pairs if is_sharded(own) and _fits(saved, own)}
    paths = set(map(tuple, state.get(SHARDED) or ())) if like is not None else set()
    done: dict[tuple[int, bool], Tensor] = {}

    def own_part(saved: Tensor, path: Path) -> Tensor:
        is_cut = not is_sharded(saved) and (id(saved) in to_cut or path in paths)
        rows = rows_of(like, saved.shape) if is_cut else None
        if isinstance(saved, StoredTensor):
            own = saved.read(rows)
        else:
            own = saved if rows is None else saved.detach()[rows.start : rows.stop].contiguous()
            own = take(own) if path[0] in _KEPT else own
        return sharded_like(like, own, saved.shape) if is_cut else own

    def resolve(leaf: Any, path: Path) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if (key := (id(leaf), path[0] in _KEPT)) not in done:
            done[key] = own_part(leaf, ("operator", *path[2:]) if path[0] == "operators" else path)
        return done[key]

    unused = (RANK_STATES, "by_rank")
    resolved: State = map_with_paths(resolve, {k: v for k, v in state.items() if k not in unused})
    return resolved


def _fits(saved: Any, parameter: Tensor) -> bool:
    return isinstance(saved, Tensor) and saved.shape == parameter.shape


def _by_parameter(session: TrainingSession, state: State) -> Iterator[tuple[Any, Any]]:
    """Saved values, each with the parameter that it belongs to."""
    models, inventory = session.components.models, session.inventory
    for entries in (state["models"], state.get("ema") or ()):
        for model, saved in zip(models, entries, strict=False):
            own = with_plain_names(model.state_dict(keep_vars=True))
            yield from ((value, own.get(name)) for name, value in with_plain_names(saved).items())
    numbered = dict(enumerate(nn.ModuleList(models).parameters()))
    for worker in (state["accumulation"] or {}).get("workers", ()):
        yield from ((value, numbered.get(index)) for index, value in worker["sums"].items())
    parameters = inventory.parameters()
    optimizers = {f"optimizers.{i}": saved for i, saved in enumerate(state["optimizers"])}
    for name, layout in (inventory.layouts() | state["parameter_names"]).items():
        saved = (optimizers | state["held"]).get(name) or {}
        keys = (key for group in saved.get("param_groups", ()) for key in group["params"])
        for key, owner in zip(keys, (owner for group in layout for owner in group), strict=False):
            found = leaves(saved.get("state", {}).get(key))
            yield from ((value, parameters.get(owner)) for value in found)
    for encoded in state["attributes"].values():
        yield from _in_attribute(list(encoded.values()), parameters)


def _in_attribute(encoded: Any, parameters: dict[str, Tensor]) -> Iterator[tuple[Any, Any]]:
    """The entries of each dict whose keys are parameters, as ``engine.attributes`` has them."""
    match encoded:
        case [("parameter" | "id", str(name)), entry] if isinstance(encoded, list):
            yield from ((value, parameters.get(name)) for value in leaves(entry))
        case list() | tuple():
            for item in encoded:
                yield from _in_attribute(item, parameters)
