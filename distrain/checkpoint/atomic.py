"""The atomic write that every file of distrain's goes through."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from typing import IO

import fsspec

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
        filesystem, location = fsspec.core.url_to_fs(location)
        is_local = "file" in filesystem.protocol
        writer = _replacing_local(location) if is_local else _replacing_remote(filesystem, location)
    with writer as file:
        yield file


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
    with contextlib.suppress(OSError), _opened(folder) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def _replacing_remote(filesystem: fsspec.AbstractFileSystem, path: str) -> Iterator[IO[bytes]]:
    partial = _partial_name(path)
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
    with open(nameless, "wb") as file, _opened(folder) as descriptor:
        yield file
        os.link(f"/proc/self/fd/{nameless}", name, dst_dir_fd=descriptor)


@contextlib.contextmanager
def _opened(folder: str) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _partial_name(path: str) -> str:
    return f"{path}.{uuid.uuid4().hex[:8]}.partial"
