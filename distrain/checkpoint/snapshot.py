"""Copy a state, with or without the memory of its tensors."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distrain.config_reads import TrackedConfig, untracked
from distrain.containers import map_leaves


def snapshot(value: Any) -> Any:
    """A deep copy with its tensors on the CPU. Tied weights stay tied."""
    return _copied(value, lambda tensor: tensor.detach().to("cpu", copy=True))


def host_view(value: Any) -> Any:
    """Like ``snapshot``, but tensors that are on the CPU already are shared."""
    return _copied(value, lambda tensor: tensor.detach().cpu())


def device_view(value: Any) -> Any:
    """Like ``snapshot``, but all tensors are shared, and stay where they are."""
    return _copied(value, Tensor.detach)


def _copied(value: Any, move: Callable[[Tensor], Tensor]) -> Any:
    return map_leaves(partial(_copied_leaf, move, {}), value, is_state_container)


def _copied_leaf(move: Callable[[Tensor], Tensor], seen: dict[Any, Tensor], leaf: Any) -> Any:
    """Not nested in ``_copied``, where its cycle would keep each tensor until a collection."""
    if isinstance(leaf, TrackedConfig):  # copying it directly would count as reading every key
        return map_leaves(partial(_copied_leaf, move, seen), untracked(leaf), is_state_container)
    if not isinstance(leaf, Tensor) or nn.parameter.is_lazy(leaf):
        return copy.deepcopy(leaf)
    if (key := _identity(leaf)) not in seen:
        seen[key] = move(leaf)
    return seen[key]


def _identity(tensor: Tensor) -> Any:
    # A subclass may keep its values elsewhere: the data_ptr() of every DTensor is 0.
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def is_state_container(kind: type) -> bool:
    return kind in (list, tuple) or (issubclass(kind, dict) and kind is not TrackedConfig)
