"""Take the shards out of a state, and put others in. A DTensor cannot leave its process."""

import copy
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distrain.checkpoint.snapshot import is_state_container
from distrain.distributed.shards import is_cut_by_rows, is_partial, is_sharded, local
from distrain.errors import CheckpointError

Path = tuple[Any, ...]  # the keys and indices that lead to a leaf


class Gap(NamedTuple):
    """Stands for a sharded tensor. Tied ones have the path of the first."""

    path: Path
    shape: torch.Size
    dtype: torch.dtype


class Part(NamedTuple):
    """One rank's state with gaps, and its rows of each."""

    outline: Any
    rows: dict[Path, Tensor]


def map_with_paths(function: Callable[[Any, Path], Any], value: Any, path: Path = ()) -> Any:
    if not is_state_container(type(value)):
        return function(value, path)
    if not isinstance(value, dict):
        return type(value)(map_with_paths(function, v, (*path, i)) for i, v in enumerate(value))
    mapped = copy.copy(value)  # keeps the type, and the versions on a module's state
    for key, item in value.items():
        mapped[key] = map_with_paths(function, item, (*path, key))
    return mapped


def with_plain_replicas(state: dict[str, Any]) -> dict[str, Any]:
    """Afterwards each DTensor is cut by rows. Arithmetic on shards can yield other kinds."""
    plain: dict[str, Any] = map_with_paths(_unless_replicated, state)
    return plain


def split(value: Any) -> Part:
    gaps: dict[int, Gap] = {}
    rows: dict[Path, Tensor] = {}

    def take_out(leaf: Any, path: Path) -> Any:
        if not is_sharded(leaf := _unless_replicated(leaf, path)):
            return leaf
        if id(leaf) not in gaps:
            gaps[id(leaf)], rows[path] = Gap(path, leaf.shape, leaf.dtype), local(leaf).detach()
        return gaps[id(leaf)]

    return Part(map_with_paths(take_out, value), rows)


def fill(outline: Any, tensor_for: Callable[[Gap], Tensor]) -> Any:
    return map_with_paths(lambda x, _: tensor_for(x) if isinstance(x, Gap) else x, outline)


def join(parts: Sequence[Part]) -> list[Any]:
    """Each rank's state with the whole tensors, which they share."""

    @cache
    def whole(gap: Gap) -> Tensor:
        rows = [part.rows[gap.path] for part in parts if gap.path in part.rows]
        if sum(map(len, rows)) != gap.shape[0]:
            raise CheckpointError(f"Only some workers have their shard of {_name(gap.path)}.")
        return torch.cat([own for own in rows if len(own)] or rows[:1]).view(gap.shape)

    return [fill(part.outline, whole) for part in parts]


def _unless_replicated(leaf: Any, path: Path) -> Any:
    if not is_sharded(leaf) or is_cut_by_rows(leaf):
        return leaf
    if not is_partial(leaf):
        return local(leaf)
    raise CheckpointError(
        f"{_name(path)} is a DTensor with {leaf.placements}, which a checkpoint cannot hold. "
        "Keep its full_tensor()."
    )


def _name(path: Path) -> str:
    return f"`{'.'.join(map(str, path))}`"
