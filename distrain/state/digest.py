"""Checksums of values by their content, which are the same in every process."""

import functools
import inspect
import pickle
import random
import zlib
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from distrain.checkpoint import values
from distrain.checkpoint.shard_file import read_if_stored
from distrain.config import Config, Key, to_storable
from distrain.config_reads import untracked
from distrain.distributed.communicator import Communicator
from distrain.distributed.shards import is_sharded, local

K = TypeVar("K")

_CRC_POLYNOMIAL = 0xEDB88320
_MAX_DEPTH = 8
_MAX_ITEMS = 1000  # a longer sequence or a larger array is data, and not a setting


def tensor_digest(tensor: Tensor) -> int:
    """Of a sharded tensor it takes in only the shape. ``tensor_digests`` takes in the values."""
    tensor = read_if_stored(tensor)
    return _checksum(tensor, zlib.crc32(f"{tensor.dtype}{tuple(tensor.shape)}".encode()))


def tensor_digests(tensors: Mapping[K, Tensor], comm: Communicator) -> dict[K, int]:
    """What the whole tensors would have. Collective if any is sharded, and then in one order."""
    digests = {key: tensor_digest(tensor) for key, tensor in tensors.items()}
    if sharded := {key: local(tensor) for key, tensor in tensors.items() if is_sharded(tensor)}:
        own = [(_checksum(rows, 0), rows.nbytes) for rows in sharded.values()]
        for parts in comm.shards.all_gather_object(own):
            for key, (checksum, num_bytes) in zip(sharded, parts, strict=True):
                digests[key] = _multiply(digests[key], _shift_by(8 * num_bytes)) ^ checksum
    return digests


def encoded_digest(encoded: Any) -> int:
    """Of what ``values.encode`` has returned."""
    return values.checksum(encoded, tensor_digest)


def content_digest(value: Any) -> int:
    """Of all that a batch or a state holds. What cannot be pickled gets another each time."""
    pickler = _Digester()
    try:
        pickler.dump(value)
    except Exception:  # an object's own __reduce__ may raise anything
        return random.SystemRandom().getrandbits(32)
    return pickler.checksum


class _Digester(pickle.Pickler):
    """It is its own file, which keeps only a checksum."""

    def __init__(self) -> None:
        super().__init__(self, pickle.HIGHEST_PROTOCOL)
        self.checksum = 0
        self.fast = True  # or it would matter which of the equal values are one object

    def write(self, content: Any) -> None:
        self.checksum = zlib.crc32(content, self.checksum)

    def persistent_id(self, value: Any) -> Any:
        """A tensor's pickle holds its address, and a class may have no name to be imported by."""
        if isinstance(value, type) or inspect.isfunction(value):
            return value.__qualname__
        if type(value) in (set, frozenset):  # whose order differs between processes
            return sorted(map(content_digest, value))
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return f"{value.dtype}{value.shape}{zlib.crc32(value.tobytes())}"
        if isinstance(value, Tensor) and _is_plain(own := local(value)):
            return tensor_digest(own)
        return None


def _is_plain(tensor: Tensor) -> bool:
    is_stock = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_stock and not tensor.is_quantized


def _checksum(tensor: Tensor, start: int) -> int:
    if not _is_plain(tensor) or tensor.is_meta or not tensor.numel():
        return start
    flat = tensor.detach().cpu().resolve_conj().contiguous().as_strided((tensor.numel(),), (1,))
    # `.numpy()` would bar the tensor from ever growing, which an observer's buffers do.
    return zlib.crc32(np.from_dlpack(flat.view(torch.uint8)).data, start)


@functools.cache
def _shift_by(num_bits: int) -> int:
    """x to that power. It joins two checksums, as zlib's ``crc32_combine``, which Python lacks."""
    if num_bits < 2:
        return 1 << (31 - num_bits)
    return _multiply(_shift_by(num_bits // 2), _shift_by(num_bits - num_bits // 2))


def _multiply(first: int, second: int) -> int:
    """Two polynomials modulo CRC-32's, each with its constant term in the highest bit."""
    product = 0
    for bit in reversed(range(32)):
        product ^= second if first >> bit & 1 else 0
        second = second >> 1 ^ (_CRC_POLYNOMIAL if second & 1 else 0)
    return product


def digest(value: Any) -> int:
    """Of a setting. It looks inside objects, partials and closures, but not at bulk data."""
    return zlib.crc32("\0".join(_describe(value, _MAX_DEPTH, set())).encode(errors="replace"))


def integers_in(value: Any, without: Iterable[Any]) -> set[int]:
    """Those above 1 that ``digest`` would see, except in the objects of ``without``."""
    found = _describe(value, _MAX_DEPTH, set(map(id, without)))
    return {int(text) for text in found if text.isdecimal()} - {0, 1}


def config_digests(config: Config, path: Key = ()) -> dict[Key, int]:
    """The digest of each value that a checkpoint can only describe."""
    digests: dict[Key, int] = {}
    for name, value in config.items():
        key, stored = (*path, to_storable(name)), to_storable(value)
        if type(value) is dict:
            digests |= config_digests(value, key)
        elif "<not saved>" in repr(stored):
            digests[key] = digest(value)
    return digests


def _describe(value: Any, depth: int, seen: set[int]) -> Iterator[str]:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float | complex | str | bytes):
        yield repr(value)
    elif isinstance(value, Tensor | np.ndarray):
        yield repr(value.tolist()) if _is_small(value) else type(value).__name__
    elif isinstance(value, type) or inspect.ismodule(value) or inspect.isbuiltin(value):
        yield value.__name__
    elif isinstance(value, set | frozenset):
        yield from sorted("".join(_describe(item, depth - 1, seen)) for item in value)
    elif depth > 0 and id(value) not in seen:
        yield type(value).__name__
        parts = _parts(untracked(value))
        for part in parts if len(parts) <= _MAX_ITEMS else [len(parts)]:
            yield from _describe(part, depth - 1, seen | {id(value)})


def _is_small(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return array.dtype != object and array.size <= _MAX_ITEMS
    if torch.nn.parameter.is_lazy(array) or is_sharded(array):
        return False
    if array.is_meta or array.is_quantized:
        return False
    return bool(array.layout == torch.strided and array.numel() <= _MAX_ITEMS)


def _parts(value: Any) -> Any:
    if isinstance(value, dict):
        return [part for item in value.items() for part in item]
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        cells = inspect.getclosurevars(value).nonlocals if value.__closure__ else {}
        return [value.__code__, value.__defaults__, value.__kwdefaults__, dict(cells)]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    # An object's state is its __dict__ and its slots, unless its class says otherwise.
    state = object.__getstate__(value) if hasattr(value, "__slots__") else None
    state = state or getattr(value, "__dict__", None)
    return [to_storable(value) if state is None or isinstance(value, Mapping) else state]
