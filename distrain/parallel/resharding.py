"""Cut a saved state to one worker's shards, however it was cut when it was saved."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from distrain.checkpoint.format import RANK_STATES, State
from distrain.checkpoint.outline import Path, map_with_paths
from distrain.checkpoint.shard_file import StoredTensor
from distrain.distributed.shards import is_cut_by_rows, is_sharded, rows_of, sharded_like

SHARDED = "sharded"  # in a state: the paths of the shards that belong to no one parameter

Take = Callable[[Any], Any]  # gives a load what it may keep of a state: a copy, or else a view
Owners = Iterable[tuple[Any, Any]]  # saved values, each with the parameter that it belongs to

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


def for_this_worker(state: State, take: Take, like: Tensor | None, owners: Owners) -> State:
    """With shards on the mesh of ``like``, if there is one. Of a folder, only those rows are read.

    What a load will keep has been through ``take`` or has just been read, and needs no copy.
    """
    to_cut = {id(saved) for saved, own in owners if is_sharded(own) and _fits(saved, own)}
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
