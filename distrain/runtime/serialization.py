"""Pickle what goes to the workers, with errors that name what cannot."""

import functools
import inspect
import io
import pickle
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from ray import cloudpickle

from distrain.errors import ArgumentError

_MAX_DEPTH = 5
_MIN_LENT_BYTES = 2**16


class Packed(NamedTuple):
    data: bytes
    arrays: tuple[np.ndarray, ...] = ()  # Ray moves these without pickling or copying them again


class _Lender(cloudpickle.Pickler):
    """Leaves the memory of large tensors out of the pickle."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.arrays: list[np.ndarray] = []
        self._indices: dict[int, int] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_quantized:
            return None
        if not value.is_cpu or value.requires_grad or value.nbytes < _MIN_LENT_BYTES:
            return None
        if id(value) not in self._indices:
            self._indices[id(value)] = len(self.arrays)
            self.arrays.append(value.contiguous().view(-1).view(torch.uint8).numpy())
        # The strides say whether it is channels-last, which a fused optimizer relies on.
        strides = None if value.is_contiguous() else value.stride()
        return self._indices[id(value)], value.dtype, tuple(value.shape), strides


class _Borrower(pickle.Unpickler):
    """Its large tensors lie in Ray's object store, and must not be written to."""

    def __init__(self, packed: Packed) -> None:
        super().__init__(io.BytesIO(packed.data))
        self._arrays = packed.arrays

    def persistent_load(self, reference: Any) -> torch.Tensor:
        index, dtype, shape, strides = reference
        with warnings.catch_warnings(action="ignore"):  # that the array is read-only
            tensor = torch.from_numpy(self._arrays[index]).view(dtype).view(shape)
        if strides is None or 0 in strides:
            return tensor
        return torch.empty_strided(shape, strides, dtype=dtype).copy_(tensor)


def dumps(value: Any, lend_tensors: bool = False) -> Packed:
    if not lend_tensors:
        return Packed(cloudpickle.dumps(value))
    file = io.BytesIO()
    lender = _Lender(file)
    lender.dump(value)
    return Packed(file.getvalue(), tuple(lender.arrays))


def pack(value: Any, names: Mapping[str, Any], lend_tensors: bool = False) -> Packed:
    """Pickle ``value`` in one piece, so that what its parts share is sent once.

    ``names`` are the parts by the names that the user knows, to find the one at fault.
    """
    try:
        packed = dumps(value, lend_tensors)
    except Exception as error:  # an object's own __reduce__ may raise anything
        name = next((name for name, part in names.items() if not can_pack(part)), "An argument")
        raise ArgumentError(
            f"{name} cannot be sent to the workers: {_culprit(names.get(name, value), error)}. "
            "Create it on the worker, inside a creator or in TrainingOperator.setup."
        ) from error
    return packed


def unpack(packed: Packed) -> Any:
    try:
        return _Borrower(packed).load()
    except ImportError as error:
        raise ArgumentError(
            f"A worker cannot import what it was sent: {error}. Install it on every node, or "
            "send it along with Ray's runtime_env."
        ) from error


def can_pack(value: Any) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True


def _culprit(value: Any, error: Exception) -> str:
    found = _find_unpicklable(value, depth=_MAX_DEPTH)
    if found is None:
        return f"it cannot be pickled ({error})"
    name, member = found
    return f"it refers to `{name}` ({type(member).__name__}), which cannot be pickled"


def _find_unpicklable(value: Any, depth: int) -> tuple[str, Any] | None:
    """The variable that the user wrote, and not some lock deep inside its object."""
    for name, member in _members(value).items():
        if member is not value and not can_pack(member):
            is_code = callable(member) or isinstance(member, Mapping)
            deeper = _find_unpicklable(member, depth - 1) if is_code and depth else None
            return deeper or (str(name), member)
    return None


def _members(value: Any) -> Mapping[Any, Any]:
    if inspect.isfunction(value):
        closure = inspect.getclosurevars(value)
        return {**closure.nonlocals, **closure.globals}
    if isinstance(value, functools.partial):
        return {
            "func": value.func,
            **{f"args[{i}]": a for i, a in enumerate(value.args)},
            **value.keywords,
        }
    members = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return {name: item for name, item in members.items() if name not in ("__dict__", "__weakref__")}
