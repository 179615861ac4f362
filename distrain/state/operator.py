"""An operator's own state. It gets its tensors back on the devices on which it keeps them."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from distrain.checkpoint.format import State
from distrain.checkpoint.outline import Path, map_with_paths
from distrain.checkpoint.snapshot import snapshot
from distrain.context import WorkerContext
from distrain.parallel.resharding import Take
from distrain.state.part import Scope, StatePart

# For each tensor on a GPU, by its path in the state: which of the worker's GPUs that is.
GpuPlaces = dict[str, int]


class OperatorState(StatePart):
    name, scope = "operator", Scope.BY_RANK

    def __init__(self, context: WorkerContext, operator: Any) -> None:
        self._context, self._operator = context, operator

    def state_dict(self) -> State:
        own = self._operator.state_dict()
        places = _gpu_places(own, self._context.device)
        return {"operator": own, "operators": None, "operator_gpus": places}

    def load_state_dict(self, state: State, take: Take) -> None:
        by_rank, comm = state.get("operators") or (), self._context.comm
        own = by_rank[comm.rank] if len(by_rank) == comm.size else None
        if (own := state["operator"] if own is None else own) is not None:
            places, device = state.get("operator_gpus"), self._context.device
            self._operator.load_state_dict(
                _placed_for(self._operator, snapshot(own), places, device)
            )


def _gpu_places(state: Any, device: torch.device) -> GpuPlaces | None:
    """None for a worker on the CPU, whose state cannot tell what would be on a GPU."""
    if device.type != "cuda":
        return None
    places = {}

    def note(leaf: Any, path: Path) -> None:
        if isinstance(leaf, Tensor) and leaf.is_cuda:
            places[repr(path)] = leaf.device.index - device.index

    map_with_paths(note, state)
    return places


def _placed_for(operator: Any, state: Any, places: GpuPlaces | None, device: torch.device) -> Any:
    """``state`` with its tensors at their ``places``, or else where the operator has them now."""
    if device.type != "cuda":
        return state
    if places is None:
        with suppress(AttributeError):  # for an attribute that only training or a load makes
            places = _gpu_places(operator.state_dict(), device)
    moved: dict[int, Tensor] = {}  # so that tied tensors stay tied

    def place(leaf: Any, path: Path) -> Any:
        if not isinstance(leaf, Tensor) or (offset := (places or {}).get(repr(path))) is None:
            return leaf
        if id(leaf) not in moved:
            exists = 0 <= device.index + offset < torch.cuda.device_count()
            moved[id(leaf)] = leaf.to(torch.device("cuda", device.index + offset * exists))
        return moved[id(leaf)]

    return map_with_paths(place, state)
