"""A state as JSON, with its tensors by name beside it. docs/formats.md has the notation."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrain.checkpoint.file import refusal
from distrain.checkpoint.shard_file import Piece, StoredTensor
from distrain.distributed.shards import is_sharded

_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, torch.Size)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_BYTES = {kind.__name__: kind for kind in (bytes, bytearray)}


class Encoder:
    """Owns the tensors that it has met, each under the path at which it met it first."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._keys: dict[int, str] = {}

    def forget_whole_tensors(self) -> None:
        """For a rank that leaves them to the first. Each that comes again gets a new key."""
        self.tensors = {key: t for key, t in self.tensors.items() if is_sharded(t)}
        self._keys = {id(t): key for key, t in self.tensors.items()}

    def encode(self, value: Any, path: str) -> Any:
        if isinstance(value, np.number | np.bool_ | np.str_):
            value = value.item()
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else {"float": repr(float(value))}
        if isinstance(value, Tensor):
            return self._encode_tensor(value, path)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return {"array": self.encode(torch.from_numpy(value.copy()), path)}
        if kind is list or kind in _SEQUENCES.values():
            items = [self.encode(item, _below(path, index)) for index, item in enumerate(value)]
            return items if kind is list else {kind.__name__: items}
        if kind in _MAPPINGS.values():
            pairs = [
                [self.encode(key, path), self.encode(item, _below(path, key))]
                for key, item in value.items()
            ]
            versions = getattr(value, "_metadata", None)  # of the modules, in their state
            more = {} if versions is None else {"metadata": self.encode(versions, path)}
            return {kind.__name__: pairs} | more
        if kind in _BYTES.values():
            return {kind.__name__: value.hex()}
        if kind is complex:
            return {"complex": self.encode([value.real, value.imag], path)}
        if kind in (torch.dtype, torch.device):
            return {kind.__name__: str(value).removeprefix("torch.")}
        raise refusal(value, path)

    def _encode_tensor(self, tensor: Tensor, path: str) -> Any:
        if tensor.is_sparse:
            merged = tensor.coalesce()
            return {"sparse": self.encode([merged.indices(), merged.values(), tensor.shape], path)}
        if (
            tensor.layout != torch.strided
            or tensor.is_quantized
            or torch.nn.parameter.is_lazy(tensor)
        ):
            raise refusal(tensor, path)
        if id(tensor) not in self._keys:
            while path in self.tensors:
                path += "'"
            self._keys[id(tensor)], self.tensors[path] = path, tensor
        dtype = str(tensor.dtype).removeprefix("torch.")
        return {"tensor": [self._keys[id(tensor)], dtype, list(tensor.shape)]}


def decoder(pieces: Mapping[str, Sequence[Piece]]) -> Callable[[Any], Any]:
    """What undoes ``Encoder.encode``. Tensors stay in their files, and tied ones stay tied."""
    tensors: dict[str, Tensor] = {}

    def stored(key: str, dtype: str, shape: list[int]) -> Tensor:
        if key not in tensors:
            tensors[key] = found = StoredTensor.of(shape, _dtype(dtype), pieces.get(key, ()))
            if not found.is_complete():
                raise ValueError(f"some rows of `{key}` are missing")
        return tensors[key]

    def decode(encoded: Any) -> Any:
        if not isinstance(encoded, dict):
            return list(map(decode, encoded)) if isinstance(encoded, list) else encoded
        kind, content = next(iter(encoded.items()))
        if kind in _MAPPINGS:
            mapping: Any = _MAPPINGS[kind](dict(decode(content)))
            if "metadata" in encoded:
                mapping._metadata = decode(encoded["metadata"])
            return mapping
        return decoders[kind](decode(content))

    decoders: dict[str, Any] = {
        **_SEQUENCES,
        **{name: kind.fromhex for name, kind in _BYTES.items()},
        "tensor": lambda parts: stored(*parts),
        "array": lambda tensor: tensor.read().numpy(),
        "sparse": _sparse,
        "float": float,
        "complex": lambda parts: complex(*parts),
        "dtype": _dtype,
        "device": torch.device,
    }
    return decode


def _sparse(parts: list[Any]) -> Tensor:
    indices, values, shape = parts
    return torch.sparse_coo_tensor(indices.read(), values.read(), shape, check_invariants=True)


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"this torch has no dtype {name}")
    return dtype


def _below(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)
