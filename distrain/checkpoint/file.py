"""Write a state to one file and read it back, without ever running code from the file."""

import contextlib
import copy
import io
import os
import pickle
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import torch

from distrain.checkpoint import storage
from distrain.checkpoint.atomic import PathLike, opened, replacing
from distrain.checkpoint.shard_file import StoredTensor
from distrain.errors import ArgumentError, CheckpointError

_ARRAY = "__ndarray__"
_OLD_MAGIC = bytes.fromhex("6cfc9c46f9206aa85019")
_CHUNK_BYTES = 2**24
_PLAIN = (type(None), bool, int, float, str, torch.Tensor)


def write(state: dict[str, Any], path: PathLike) -> None:
    """Write atomically, so that ``path`` never holds half a checkpoint."""
    location = location_of(path)
    torch_save(storable(state, "state"), location)


def torch_save(value: Any, location: str) -> None:
    """``torch.save``, but atomic, and with the reason if it fails."""
    with storage.explained("Cannot write", location), replacing(location) as file:
        watched: Any = _WatchedFile(file)
        try:
            torch.save(value, watched)
        finally:
            if watched.error is not None:
                raise watched.error from None


class _WatchedFile:
    """Keeps a write's error, which torch's writer replaces with "unexpected pos 64 vs 0"."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.error: BaseException | None = None

    def write(self, content: Any) -> int:
        if self.error is not None:  # torch goes on to write the archive's end
            return len(content)
        try:
            return self._file.write(content)
        except BaseException as error:
            self.error = error
            raise

    def flush(self) -> None:
        pass


def read(path: PathLike, weights_only: bool = True) -> Any:
    """A local file is mapped and not read, so that its tensors take no memory of their own."""
    location = location_of(path)
    try:
        with _fetched(location) as file:
            # torch maps a file only by a name that is valid UTF-8.
            is_mapped = _verify(file) and "://" not in location and location.isprintable()
            source = location if is_mapped else file
            return _decode(torch.load(source, "cpu", weights_only=weights_only, mmap=is_mapped))
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"Cannot read {location}: it holds objects other than tensors and plain data, "
            "and loading those could run code. If you trust the file, pass weights_only=False."
        ) from error
    except zipfile.BadZipFile as error:
        raise CheckpointError(
            f"Cannot read {location}: it is empty, cut short, damaged or not a checkpoint."
        ) from error
    except CheckpointError:
        raise
    except (OSError, RuntimeError, ImportError, ValueError, EOFError) as error:
        raise CheckpointError(f"Cannot read {location}: {error}") from error


def location_of(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"path must be a file's path or URL, not {type(path).__name__}.")
    return os.path.expanduser(os.fspath(path))


@contextlib.contextmanager
def _fetched(location: str) -> Iterator[IO[bytes]]:
    """The file is read twice, to check it and to load it. So a store's is downloaded first."""
    if "://" not in location:
        with open(location, "rb") as local:
            yield local
        return
    with contextlib.ExitStack() as stack:
        with storage.explained("Cannot read", location):
            remote = stack.enter_context(opened(location, cache_type="none"))
            size, scratch = remote.seek(0, os.SEEK_END), tempfile.gettempdir()
            file: IO[bytes] = io.BytesIO()
            if size < shutil.disk_usage(scratch).free // 2:
                file = stack.enter_context(tempfile.TemporaryFile())
            remote.seek(0)
            with storage.naming_full_disk(scratch):
                shutil.copyfileobj(remote, file, _CHUNK_BYTES)
                file.seek(0)
        yield file


def _verify(file: IO[bytes]) -> bool:
    """Return whether the file is an archive, as torch has written them since 1.6."""
    is_archive = _OLD_MAGIC not in file.read(32)
    # torch.load ignores the archive's checksums.
    if is_archive and (damaged := zipfile.ZipFile(file).testzip()):
        raise zipfile.BadZipFile(damaged)
    file.seek(0)
    return is_archive


def storable(value: Any, where: str) -> Any:
    """Refuse now what ``weights_only=True`` would refuse later, when it is too late to mend."""
    if isinstance(value, StoredTensor):
        return value.read()
    if isinstance(value, np.number | np.bool_ | np.str_):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {_ARRAY: torch.from_numpy(value.copy())}
    if isinstance(value, float):
        return float(value)
    if type(value) in (list, tuple):
        return type(value)(storable(item, f"{where}[{i}]") for i, item in enumerate(value))
    if isinstance(value, dict):
        encoded = copy.copy(value)  # keeps the type, and the versions on a module's state
        encoded.clear()
        if type(value) is not dict and not _loads_safely(encoded):
            raise refusal(value, where)
        for key, item in value.items():
            encoded[storable(key, where)] = storable(item, f"{where}[{key!r}]")
        return encoded
    if type(value) in _PLAIN or _loads_safely(value):
        return value
    raise refusal(value, where)


def refusal(value: Any, where: str) -> CheckpointError:
    return CheckpointError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold. "
        "Use tensors, NumPy arrays, numbers, strings, lists, tuples and dicts."
    )


def _loads_safely(value: Any) -> bool:
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        buffer.seek(0)
        torch.load(buffer, weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError):
        return False
    return True


def _decode(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_decode, value))
    if isinstance(value, dict):
        if value.keys() == {_ARRAY}:
            return value[_ARRAY].numpy()
        for key, item in value.items():
            value[key] = _decode(item)
    return value
