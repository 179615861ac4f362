"""Join a model's outputs for several batches, keeping their nesting."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from distrain.errors import ArgumentError

T = TypeVar("T")
_Sized = tuple[Any, int]  # a value, and the number of its samples


class Output(NamedTuple):
    """For one batch or micro-batch."""

    value: Any
    num_samples: int
    offsets: list[int] | None = None  # how far each sample must move to be in the data's order


def to_host(leaf: Any) -> Any:
    """A copy, since a view would take the whole data set along, or be overwritten."""
    return leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf


def in_batch_order(by_rank: Sequence[Mapping[int, list[T]]]) -> list[T]:
    """By global batch, and within that by rank."""
    indices = sorted(set().union(*by_rank))
    return [item for index in indices for own in by_rank for item in own.get(index, ())]


def join_outputs(outputs: Sequence[Output], as_plain_data: bool = False) -> Any:
    """Tensors are concatenated, or become a list of rows if their shapes differ.

    ``as_plain_data`` turns classes into dicts and tuples, and arrays into tensors, for
    ``torch.load``.
    """
    order = None
    if any(output.offsets for output in outputs):
        offsets = np.concatenate([each.offsets or [0] * each.num_samples for each in outputs])
        order = np.argsort(np.arange(len(offsets)) + offsets).tolist()
    return _join([output[:2] for output in outputs], order, as_plain_data, "")


def _join(
    outputs: Sequence[_Sized], order: list[int] | None, as_plain_data: bool, where: str
) -> Any:
    first = outputs[0][0]
    if any(_keys(value) != _keys(first) for value, _ in outputs) and not _are_rows(outputs):
        raise _refusal(where, "has another structure in some batches")
    if all(value is None for value, _ in outputs):
        return None
    if isinstance(first, Tensor | np.ndarray):
        if as_plain_data and isinstance(first, np.ndarray) and first.dtype.kind in "biufc":
            outputs = [(torch.from_numpy(value.copy()), size) for value, size in outputs]
        return _in_order(_join_arrays(outputs, where), order)
    if _are_rows(outputs):
        return _in_order([row for value, _ in outputs for row in value], order)
    if (keys := _keys(first)) is None:
        raise _refusal(where, f"is a {type(first).__name__}")
    joined = {
        key: _join(
            [(_member(value, key), size) for value, size in outputs],
            order,
            as_plain_data,
            f"{where}[{key!r}]",
        )
        for key in keys
    }
    return _like(first, joined, as_plain_data)


def _in_order(rows: Any, order: list[int] | None) -> Any:
    if order is None:
        return rows
    return [rows[place] for place in order] if isinstance(rows, list) else rows[order]


def _join_arrays(outputs: Sequence[_Sized], where: str) -> Any:
    # A model that squeezes its output leaves no dimension for a batch of one sample.
    arrays = [
        value.reshape(1) if not value.ndim and size == 1 else value for value, size in outputs
    ]
    for array, (_, size) in zip(arrays, outputs, strict=True):
        if array.shape[:1] != (size,):
            raise _refusal(where, f"has shape {tuple(array.shape)} for {size} samples")
    if len({array.shape[1:] for array in arrays}) > 1:
        return [row for array in arrays for row in array]
    return torch.cat(arrays) if isinstance(arrays[0], Tensor) else np.concatenate(arrays)


def _are_rows(outputs: Sequence[_Sized]) -> bool:
    """Whether they are sequences with an entry for each sample, and not for each of some heads."""
    if not all(type(value) in (list, tuple) and len(value) == size for value, size in outputs):
        return False
    if type(outputs[0][0]) is tuple:  # as a loader collates strings
        return all(
            isinstance(row, str | bytes | int | float) for value, _ in outputs for row in value
        )
    return len({size for _, size in outputs}) > 1 or not all(
        isinstance(item, Tensor) and item.shape[:1] == (size,)
        for value, size in outputs
        for item in value
    )


def _keys(value: Any) -> list[Any] | None:
    if isinstance(value, Mapping):
        return list(value)
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    return list(range(len(value))) if isinstance(value, list | tuple) else None


def _member(value: Any, key: Any) -> Any:
    return value[key] if isinstance(value, Mapping | list | tuple) else getattr(value, key)


def _like(example: Any, members: dict[Any, Any], as_plain_data: bool) -> Any:
    if isinstance(example, list):
        return list(members.values())
    if isinstance(example, tuple):
        make = tuple if as_plain_data else getattr(example, "_make", tuple)
        return make(members.values())
    if as_plain_data or (isinstance(example, Mapping) and not isinstance(example, dict)):
        return members
    joined = copy.copy(example)
    for key, value in members.items():
        if isinstance(joined, dict):
            joined[key] = value
        else:
            object.__setattr__(joined, key, value)
    return joined


def _refusal(where: str, problem: str) -> ArgumentError:
    return ArgumentError(
        f"Predictions need a row for each sample, but output{where} {problem}. Override "
        "predict_batch, to return tensors with the samples first, or a list with an entry for each."
    )
