"""The atomic write that every file of distrain's goes through."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from distrain.checkpoint.storage import is_object_store, move, naming_full_disk, resolve_url

PathLike = str | os.PathLike[str]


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


def opened(location: str, **options: Any) -> Any:
    """A local file or a URL, for reading. The options are for fsspec."""
    if "://" not in location:
        return open(location, "rb")
    filesystem, name = resolve_url(location)
    return filesystem.open(name, "rb", **options)


@contextlib.contextmanager
def _replacing_local(path: str) -> Iterator[IO[bytes]]:
    path = os.path.realpath(path)
    folder, partial = os.path.dirname(path), _partial_name(path)
    try:
        with naming_full_disk(folder):
            os.makedirs(folder, exist_ok=True)
            with _named_when_closed(partial) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            os.remove(partial)
    # Without this a power cut could undo the rename. Not every file system can sync a folder.
    with contextlib.suppress(OSError), _descriptor_of(folder) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def _replacing_remote(filesystem: fsspec.AbstractFileSystem, path: str) -> Iterator[IO[bytes]]:
    if is_object_store(filesystem):
        with _uploading(filesystem, path) as file:
            yield file
        return
    partial = _partial_name(path)
    filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
    try:
        with filesystem.open(partial, "wb") as file:
            yield file
        move(filesystem, partial, path)
    except BaseException:
        with contextlib.suppress(Exception):  # which would hide the first error
            filesystem.rm_file(partial)
        raise


@contextlib.contextmanager
def _uploading(filesystem: fsspec.AbstractFileSystem, path: str) -> Iterator[IO[bytes]]:
    """Closing a plain file of a store would publish it, even after an error."""
    if not filesystem.async_impl:  # its client is not shared
        with filesystem.transaction, filesystem.open(path, "wb") as file:
            yield file
        return
    file = filesystem.open(path, "wb", autocommit=False)
    try:
        yield file
        file.close()
        file.commit()
    except BaseException:
        with contextlib.suppress(Exception):  # which would hide the first error
            file.discard()
        with contextlib.suppress(Exception):  # or it would send its buffer when it is collected
            file.closed = True
        raise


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
