"""The atomic write that every file of distrain's goes through."""

import contextlib
import os
import re
import uuid
from collections.abc import Iterator
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

PathLike = str | os.PathLike[str]

_CACHES = re.compile(r"^((file|simple|block)cache::)+")


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """Yield a file that takes the place of ``path``, a local path or a URL, once it is whole.

    If the block raises or the process is killed, ``path`` keeps what it held.
    """
    location = os.fspath(path)
    if "://" not in location:
        writer = _replacing_local(location)
    else:
        filesystem, location = resolve_url(location)
        is_local = isinstance(filesystem, LocalFileSystem)
        writer = _replacing_local(location) if is_local else _replacing_remote(filesystem, location)
    with writer as file:
        yield file


def resolve_url(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """The store itself, since a cache in front of it could hand out an outdated checkpoint."""
    # An instance of its own, so that a transaction takes in no other thread's files.
    found: tuple[fsspec.AbstractFileSystem, str] = fsspec.core.url_to_fs(
        _CACHES.sub("", url), skip_instance_cache=True
    )
    return found


def opened(location: str) -> Any:
    """A local file or a URL, for reading."""
    if "://" not in location:
        return open(location, "rb")
    filesystem, name = resolve_url(location)
    return filesystem.open(name, "rb")


@contextlib.contextmanager
def _replacing_local(path: str) -> Iterator[IO[bytes]]:
    path = os.path.realpath(path)
    folder, partial = os.path.dirname(path), _partial_name(path)
    os.makedirs(folder, exist_ok=True)
    try:
        with _named_when_closed(partial) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(partial)
    # Without this a power cut could undo the rename. Not every file system can sync a folder.
    with contextlib.suppress(OSError), _descriptor_of(folder) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def _replacing_remote(filesystem: fsspec.AbstractFileSystem, path: str) -> Iterator[IO[bytes]]:
    if type(filesystem).mv is fsspec.AbstractFileSystem.mv:
        # An object store. An upload appears in one piece, while this `mv` would copy, which S3
        # limits to 5 GB, and would read `?` and `[` in the path as a pattern.
        with filesystem.transaction, filesystem.open(path, "wb") as file:
            yield file
        return
    partial = _partial_name(path)
    filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
    try:
        with filesystem.open(partial, "wb") as file:
            yield file
        filesystem.mv(partial, path)
    finally:
        if filesystem.exists(partial):
            filesystem.rm_file(partial)


@contextlib.contextmanager
def _named_when_closed(path: str) -> Iterator[IO[bytes]]:
    """On Linux the file has no name while it is written, so that a kill leaves nothing behind."""
    folder, name = os.path.split(path)
    try:
        os.stat("/proc/self/fd")
        nameless = os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    except (OSError, AttributeError):
        with open(path, "wb") as file:
            yield file
        return
    with open(nameless, "wb") as file, _descriptor_of(folder) as descriptor:
        yield file
        os.link(f"/proc/self/fd/{nameless}", name, dst_dir_fd=descriptor)


@contextlib.contextmanager
def _descriptor_of(folder: str) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _partial_name(path: str) -> str:
    return f"{path}.{uuid.uuid4().hex[:8]}.partial"
