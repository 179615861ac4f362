"""Pickle what goes to the workers, with errors that name what cannot."""

import functools
import importlib
import inspect
import io
import pickle
import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from distrain.distributed.communicator import PORTABLE_DTYPES
from distrain.errors import ArgumentError

_MAX_DEPTH = 5
_MIN_OUT_OF_BAND_BYTES = 2**16
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size


class Packed(NamedTuple):
    data: bytes
    # The memory of large tensors, which a launcher moves without pickling it.
    arrays: tuple[np.ndarray, ...] = ()


class Serializer:
    """Pickles with the given ``cloudpickle`` module: the package, or Ray's copy for Ray's objects.

    Both ends must use the same one, which knows a class again when it comes back.
    """

    def __init__(self, cloudpickle: ModuleType, reader_has_gpu: bool = True) -> None:
        options = {"reader_has_gpu": reader_has_gpu}
        self._pickler: Any = type("Pickler", (_Pickling, cloudpickle.Pickler), options)
        self._out_of_band_pickler: Any = type("Pickler", (_OutOfBandTensors, self._pickler), {})

    def dumps(self, value: Any, out_of_band: bool = False) -> Packed:
        file = io.BytesIO()
        pickler = (self._out_of_band_pickler if out_of_band else self._pickler)(file)
        pickler.dump(value)
        return Packed(file.getvalue(), tuple(pickler.arrays) if out_of_band else ())

    def pack(self, value: Any, names: Mapping[str, Any], out_of_band: bool = False) -> Packed:
        """Pickle ``value`` in one piece, so that what its parts share is sent once.

        ``names`` are the parts by the names that the user knows, to find the one at fault.
        """
        try:
            return self.dumps(value, out_of_band)
        except Exception as error:  # an object's own __reduce__ may raise anything
            name = next((n for n, part in names.items() if not self._can_dump(part)), "An argument")
            reason = f"it cannot be pickled ({error})"
            if found := self._find_unpicklable(names.get(name, value), _MAX_DEPTH):
                variable, kind = found[0], type(found[1]).__name__
                reason = f"it refers to `{variable}` ({kind}), which cannot be pickled"
            raise ArgumentError(
                f"{name} cannot be sent to the workers: {reason}. "
                "Create it on the worker, inside a creator or in TrainingOperator.setup."
            ) from error

    def _can_dump(self, value: Any) -> bool:
        try:
            self.dumps(value)
        except Exception:
            return False
        return True

    def _find_unpicklable(self, value: Any, depth: int) -> tuple[str, Any] | None:
        """The variable that the user wrote, and not some lock deep inside its object."""
        for name, member in _members(value).items():
            if member is not value and not self._can_dump(member):
                is_code = callable(member) or isinstance(member, Mapping)
                deeper = self._find_unpicklable(member, depth - 1) if is_code and depth else None
                return deeper or (str(name), member)
        return None


def unpack(packed: Packed) -> Any:
    try:
        return _Unpickler(packed).load()
    except ImportError as error:
        raise ArgumentError(
            f"A worker cannot import what it was sent: {error}. Install it on every node, or "
            "send it along with Ray's runtime_env."
        ) from error


class _Pickling:
    reader_has_gpu: bool

    def reducer_override(self, value: Any) -> Any:
        is_tensor = isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter)
        if type(value) is torch.Tensor and _needs_view(value):
            return _viewed_as, (value.detach().view(_INTEGERS[value.element_size()]), value.dtype)
        if is_tensor and value.is_cuda and not self.reader_has_gpu:  # a parameter's data comes next
            return value.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        # cloudpickle knows only plain modules. Code that names both `self.config` and
        # `torch.distributed` takes in `torch.distributed.config`, whose type is a subclass.
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            return importlib.import_module, (value.__name__,)
        return super().reducer_override(value)  # type: ignore[misc]


def _needs_view(tensor: torch.Tensor) -> bool:
    """torch pickles its newer dtypes, such as float8, but cannot unpickle them."""
    is_known = tensor.dtype in PORTABLE_DTYPES or tensor.dtype in _INTEGERS.values()
    return not is_known and not tensor.is_quantized and tensor.layout == torch.strided


def _viewed_as(integers: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return integers.view(dtype)


class _OutOfBandTensors:
    """Leaves the memory of large tensors out of the pickle."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)  # type: ignore[call-arg]
        self.arrays: list[np.ndarray] = []
        self._indices: dict[int, int] = {}

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_quantized:
            return None
        if not value.is_cpu or value.requires_grad or value.nbytes < _MIN_OUT_OF_BAND_BYTES:
            return None
        if id(value) not in self._indices:
            self._indices[id(value)] = len(self.arrays)
            self.arrays.append(value.contiguous().view(-1).view(torch.uint8).numpy())
        # The strides say whether it is channels-last, which a fused optimizer relies on.
        strides = None if value.is_contiguous() else value.stride()
        return self._indices[id(value)], value.dtype, tuple(value.shape), strides


class _Unpickler(pickle.Unpickler):
    """Its large tensors lie in shared memory, and must not be written to."""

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
