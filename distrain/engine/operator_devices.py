"""Give an operator its saved tensors back on the devices on which it keeps them."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from distrain.engine.outline import Path, map_with_paths

# For each tensor on a GPU, by its path in the state: which of the worker's GPUs that is.
GpuPlaces = dict[str, int]


def gpu_places(state: Any, device: torch.device) -> GpuPlaces | None:
    """None for a worker on the CPU, whose state cannot tell what would be on a GPU."""
    if device.type != "cuda":
        return None
    places = {}

    def note(leaf: Any, path: Path) -> None:
        if isinstance(leaf, Tensor) and leaf.is_cuda:
            places[repr(path)] = leaf.device.index - device.index

    map_with_paths(note, state)
    return places


def placed_for(operator: Any, state: Any, places: GpuPlaces | None, device: torch.device) -> Any:
    """``state`` with its tensors at their ``places``, or else where the operator has them now."""
    if device.type != "cuda":
        return state
    if places is None:
        with suppress(AttributeError):  # for an attribute that only training or a load makes
            places = gpu_places(operator.state_dict(), device)
    moved: dict[int, Tensor] = {}  # so that tied tensors stay tied

    def place(leaf: Any, path: Path) -> Any:
        if not isinstance(leaf, Tensor) or (offset := (places or {}).get(repr(path))) is None:
            return leaf
        if id(leaf) not in moved:
            exists = 0 <= device.index + offset < torch.cuda.device_count()
            moved[id(leaf)] = leaf.to(torch.device("cuda", device.index + offset * exists))
        return moved[id(leaf)]

    return map_with_paths(place, state)
