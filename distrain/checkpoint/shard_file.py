"""One worker's file of a sharded checkpoint: safetensors, with a checksum for each tensor.

The layout is the one that torch.distributed.checkpoint has for sharded safetensors, and its reader
opens these files. Its writer would hold a second copy of the state, and is not atomic.
"""

import contextlib
import json
import math
import os
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from distrain.checkpoint.storage import explained, read_range, resolve
from distrain.containers import map_leaves
from distrain.errors import CheckpointError

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_METADATA, _OFFSETS = "__metadata__", "DCP_SHARDING_INFO"
_OWN, _OWN_CHECKSUM = "distrain", "distrain_crc32"
_KNOWN_UNREAD = ("shape", "dtype", "ndim", "is_cuda")
_CHUNK_BYTES = 2**24
_BLOCK_BYTES = 2**18  # the least that a reader can check, and so must read
_MAX_HEADER_BYTES = 10**8  # safetensors' own limit
_MAX_STAGED_IN_MEMORY = 2**26


class Rows(NamedTuple):
    """Consecutive rows of a tensor, or all of it."""

    values: Tensor
    start: int = 0


class Piece(NamedTuple):
    """Where some rows of a tensor are stored."""

    location: str
    offset: int
    num_bytes: int
    first_row: int
    checksums: Sequence[int]  # of its bytes up to the end of each block
    block_bytes: int


class ShardFile:
    """Owns what one worker is to write: plain data for the header, and tensors by their keys."""

    def __init__(self, contents: dict[str, Any], tensors: Mapping[str, Rows]) -> None:
        self._contents = contents
        # The widest first, so that each tensor is aligned.
        keys = sorted(tensors, key=lambda key: -tensors[key].values.itemsize)
        self._tensors = {key: tensors[key].values for key in keys}
        self._entries: dict[str, Any] = {}
        self._offsets: dict[str, Any] = {}
        self._spool: IO[bytes] | None = None
        self._header = b""
        end = 0
        for key, values in self._tensors.items():
            is_known = values.dtype in _DTYPES  # any other is stored as its bytes
            shape = [*values.shape] if is_known else [*values.shape, values.itemsize]
            start, end = end, end + values.nbytes
            kind = _DTYPES.get(values.dtype, "U8")
            self._entries[key] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
            offsets = [tensors[key].start, *[0] * len(shape)][: len(shape)]
            self._offsets[key] = {"saved_offsets": offsets}

    def stage(self) -> None:
        """Copy the tensors, so that training may go on while the file is written.

        Those of a GPU go to the host. Where the host is the device, they go to a temporary file.
        """
        if sum(t.nbytes for t in self._tensors.values() if t.is_cpu) > _MAX_STAGED_IN_MEMORY:
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # if it has room
                spool = stack.enter_context(tempfile.TemporaryFile())
                for key in self._entries:
                    spool.writelines(self._chunks(key))
                spool.flush()
                self._spool, self._tensors = spool, {}
                stack.pop_all()
        self._tensors = {key: t.to("cpu", copy=True) for key, t in self._tensors.items()}

    def write_to(self, file: IO[bytes], subfolder: str) -> None:
        """``subfolder`` names the save, and must be the same each time."""
        self._header = self._header or self._new_header(subfolder)
        file.write(len(self._header).to_bytes(8, "little") + self._header)
        for key in self._entries:
            for chunk in self._chunks(key):
                file.write(chunk)

    def close(self) -> None:
        self._tensors = {}
        if self._spool is not None:
            self._spool.close()

    def _new_header(self, subfolder: str) -> bytes:
        running = {key: self._running_checksums(key) for key in self._entries}
        own = {
            "subfolder": subfolder,
            "checksums": {key: found[-1] for key, found in running.items()},
            "block_bytes": _BLOCK_BYTES,
            "blocks": {key: found[1:-1] for key, found in running.items() if found[1:-1]},
        }
        metadata = {
            "format": "pt",
            "DCP_VERSION": "1.0",
            _OFFSETS: json.dumps(self._offsets),
            _OWN: json.dumps(self._contents | own),
        }
        header = {_METADATA: metadata, **self._entries}
        metadata[_OWN_CHECKSUM] = _checksum_of(header)
        text = json.dumps(header).encode()
        if len(text) > _MAX_HEADER_BYTES:
            raise ValueError("the state has over 100 MB that is neither tensors nor NumPy arrays")
        return text.ljust(len(text) + -len(text) % 8)

    def _running_checksums(self, key: str) -> list[int]:
        checksums = [0]
        for chunk in self._chunks(key):
            for first in range(0, len(chunk), _BLOCK_BYTES):
                checksums.append(zlib.crc32(chunk[first : first + _BLOCK_BYTES], checksums[-1]))
        return checksums

    def _chunks(self, key: str) -> Iterator[Any]:
        start, end = self._entries[key]["data_offsets"]
        raw = bytes_of(self._tensors[key]) if self._spool is None else None
        for first in range(0, end - start, _CHUNK_BYTES):
            size = min(_CHUNK_BYTES, end - start - first)
            if raw is not None:
                yield raw[first : first + size].cpu().numpy().data
            elif self._spool is not None:
                yield os.pread(self._spool.fileno(), size, start + first)


def read_header(location: str) -> tuple[dict[str, Any], dict[str, Piece]]:
    """The plain data that a ``ShardFile`` was given, and where its tensors are."""
    with explained("Cannot read", location):
        filesystem, path = resolve(location)
        file_size = filesystem.size(path)
        size = int.from_bytes(read_range(location, 0, min(8, file_size)), "little")
        text = read_range(location, 8, size if size <= min(_MAX_HEADER_BYTES, file_size - 8) else 0)
    try:
        header = json.loads(text)
        is_whole = header[_METADATA].pop(_OWN_CHECKSUM) == _checksum_of(header)
    except (ValueError, KeyError, TypeError, AttributeError):
        is_whole = False
    if not is_whole:
        raise _damaged(location)
    metadata, pieces = header.pop(_METADATA), {}
    contents, offsets = json.loads(metadata[_OWN]), json.loads(metadata[_OFFSETS])
    for key, entry in header.items():
        (start, end), (first_row, *_) = entry["data_offsets"], offsets[key]["saved_offsets"] or [0]
        checksums = [*contents.get("blocks", {}).get(key, ()), contents["checksums"][key]]
        block = contents.get("block_bytes", end - start)  # an earlier release's tensor is one block
        pieces[key] = Piece(location, 8 + size + start, end - start, first_row, checksums, block)
        if 8 + size + end > file_size:
            raise _damaged(location)
    return contents, pieces


class StoredTensor(Tensor):
    """A tensor that is still in its files. Any use but a look at its shape or dtype reads it."""

    pieces: Sequence[Piece]

    @classmethod
    def of(
        cls, shape: Sequence[int], dtype: torch.dtype, pieces: Sequence[Piece]
    ) -> "StoredTensor":
        stored = torch.empty(shape, dtype=dtype, device="meta").as_subclass(cls)
        stored.pieces = pieces
        return stored

    def read(self, rows: range | None = None) -> Tensor:
        """Only the blocks that have some of these rows are read, and their checksums checked."""
        shape = self.shape if rows is None else (len(rows), *self.shape[1:])
        values = torch.empty(shape, dtype=self.dtype, device="cpu")
        target, row_bytes = bytes_of(values).numpy().data, self._row_bytes()
        wanted = 0 if rows is None else rows.start * row_bytes
        for piece in self.pieces:
            start = piece.first_row * row_bytes - wanted
            if max(start, 0) < min(start + piece.num_bytes, len(target)):
                _read_piece(piece, target, start)
        return values

    def is_complete(self) -> bool:
        end = 0
        for piece in sorted(self.pieces, key=lambda piece: piece.first_row):
            if piece.first_row * self._row_bytes() != end:
                return False
            end += piece.num_bytes
        return end == math.prod(self.shape) * self.dtype.itemsize

    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def __reduce_ex__(self, protocol: Any) -> Any:
        return StoredTensor.of, (tuple(self.shape), self.dtype, self.pieces)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(getattr(func, "__self__", None), "__name__", "") in _KNOWN_UNREAD:
            return super().__torch_function__(func, types, args, kwargs)
        args, kwargs = map_leaves(read_if_stored, (args, kwargs or {}))
        return func(*args, **kwargs)


def read_if_stored(value: Any) -> Any:
    return value.read() if isinstance(value, StoredTensor) else value


def _read_piece(piece: Piece, target: memoryview, start: int) -> None:
    """``start`` is where the piece begins in ``target``, which may hold only a part of it."""
    size = piece.block_bytes
    first_block = max(-start, 0) // size
    last_block = (min(piece.num_bytes, len(target) - start) - 1) // size
    end = min((last_block + 1) * size, piece.num_bytes)
    checksum = piece.checksums[first_block - 1] if first_block else 0
    for offset in range(first_block * size, end, _CHUNK_BYTES):
        with explained("Cannot read", piece.location, ". Every worker must see that folder."):
            num_bytes = min(_CHUNK_BYTES, end - offset)
            chunk = memoryview(read_range(piece.location, piece.offset + offset, num_bytes))
        checksum, first = zlib.crc32(chunk, checksum), start + offset
        low, high = max(first, 0), min(first + len(chunk), len(target))
        if low < high:
            target[low:high] = chunk[low - first : high - first]
    if checksum != piece.checksums[last_block]:
        raise _damaged(piece.location)


def bytes_of(tensor: Tensor) -> Tensor:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _checksum_of(header: dict[str, Any]) -> str:
    return str(zlib.crc32(json.dumps(header, sort_keys=True).encode()))


def _damaged(location: str) -> CheckpointError:
    return CheckpointError(f"Cannot read {location}: it is cut short or damaged.")
