"""Reach a disk or a store through fsspec, and explain its failures.

fsspec's ``exists``, ``isfile``, ``isdir`` and ``find`` take a failure for "no". These do not.
Nothing here tries again, since s3fs and gcsfs do.
"""

import contextlib
import errno
import functools
import os
import re
import shutil
import time
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import fsspec
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from distrain.errors import CheckpointError, DistrainError

_CACHES = re.compile(r"^((file|simple|block)cache::)+")
_CLIENT_LIFETIME_S = 60  # a client keeps the credentials that it has read, and those may run out
_FULL = (errno.ENOSPC, errno.EDQUOT)


class StoreError(CheckpointError):
    """The store at a URL has failed. That says nothing about what it holds."""


def resolve_url(url: str) -> tuple[AbstractFileSystem, str]:
    """The store itself, since a cache in front of it could hand out an outdated checkpoint.

    Threads share the client of an asynchronous store, so that must not begin a ``transaction``.
    """
    url = _CACHES.sub("", url)
    protocol, _, rest = url.partition("://")
    if "::" in url or not fsspec.get_filesystem_class(protocol).async_impl:
        return _new_client(url)
    settings = (frozenset(os.environ.items()), repr(fsspec.config.conf))
    valid_for = (os.getpid(), time.monotonic() // _CLIENT_LIFETIME_S, settings)
    bucket = f"{protocol}://{rest.partition('/')[0]}"
    return _shared_client(bucket, valid_for), fsspec.core.strip_protocol(url)


def resolve(location: str) -> tuple[AbstractFileSystem, str]:
    if "://" not in location:
        return LocalFileSystem(), os.path.abspath(location)
    filesystem, path = resolve_url(location)
    return filesystem, path.rstrip("/")


def is_object_store(filesystem: AbstractFileSystem) -> bool:
    """One that cannot rename. There an upload appears in one piece."""
    return type(filesystem).mv is AbstractFileSystem.mv


def kind_of(location: str) -> str | None:
    """It is a "file" or a "directory", or ``None`` if the store says that nothing is there."""
    with explained("Cannot reach", location):
        filesystem, path = resolve(location)
        try:
            return "directory" if filesystem.info(path)["type"] == "directory" else "file"
        except (FileNotFoundError, NotADirectoryError):
            return None


def names_in(folder: str) -> list[str]:
    filesystem, path = resolve(folder)
    try:
        return [os.path.basename(name.rstrip("/")) for name in filesystem.ls(path, detail=False)]
    except FileNotFoundError:
        return []


def read_range(location: str, start: int, size: int) -> bytes:
    """In one request. An open file of a store would read up to 50 MB ahead."""
    if "://" not in location:
        with open(location, "rb") as file:
            file.seek(start)
            return file.read(size)
    filesystem, path = resolve_url(location)
    return bytes(filesystem.cat_file(path, start=start, end=start + size)) if size else b""


def move(filesystem: AbstractFileSystem, old: str, new: str) -> None:
    """One file. The ``mv`` of fsspec and of gcsfs would read `?` and `[` as a pattern."""
    if is_object_store(filesystem):
        filesystem.cp_file(old, new)
        filesystem.rm_file(old)
    elif filesystem.protocol == ("gs", "gcs"):
        filesystem.mv([old], [new])
    else:
        filesystem.mv(old, new)


@contextlib.contextmanager
def explained(failure: str, location: str, advice: str = "") -> Iterator[None]:
    """Raise a ``CheckpointError`` for whatever goes wrong. Each store has classes of its own."""
    try:
        yield
    except DistrainError:
        raise
    except Exception as error:
        is_lasting = isinstance(error, FileNotFoundError | ImportError | ValueError)
        kind = StoreError if "://" in location and not is_lasting else CheckpointError
        reason = str(error) or type(error).__name__
        if isinstance(error, FileNotFoundError) and not error.strerror:
            reason = f"No such file or bucket: {reason}"
        raise kind(f"{failure} {location}: {reason}{advice}") from error


@contextlib.contextmanager
def naming_full_disk(folder: str) -> Iterator[None]:
    """For a block that writes into this local folder."""
    try:
        yield
    except Exception as error:
        # safetensors and torch have only the system's words for it.
        number = next((n for n in _FULL if os.strerror(n) in str(error)), None)
        if number is None:
            raise
        path = Path(folder).resolve()
        disk = next(place for place in (path, *path.parents) if os.path.ismount(place))
        size = shutil.disk_usage(disk).total / 1e9
        message = f"{os.strerror(number)}: the disk at {disk} ({size:.3g} GB) is full"
        raise OSError(number, message) from error


@functools.lru_cache(maxsize=4)
def _shared_client(bucket: str, valid_for: Hashable) -> AbstractFileSystem:
    """A new one costs s3fs a large part of a second."""
    return _new_client(bucket)[0]


def _new_client(url: str) -> tuple[AbstractFileSystem, str]:
    found: tuple[Any, str] = fsspec.core.url_to_fs(url, skip_instance_cache=True)
    # Other processes write there too. As a keyword, some stores would pass this on and fail.
    found[0].dircache.use_listings_cache = False
    return found
