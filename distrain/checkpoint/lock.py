"""Keep two runs from writing to one folder."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from distrain.errors import ArgumentError


@contextlib.contextmanager
def locked(folder: Path, kind: str) -> Iterator[None]:
    """Make the folder and hold it for the block. ``kind`` is what the error calls the other run."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ArgumentError(f"{folder} cannot be made a folder: {error.strerror}.") from None
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b".")  # a full or read-only disk shows now, before any training
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise ArgumentError(f"Cannot write to {folder}: {error.strerror}.") from None
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ArgumentError(f"Another {kind} is running in {folder}.") from None
        except OSError:  # some network file systems have no locks
            pass
        _held.add(descriptor)
        yield
    finally:
        _held.discard(descriptor)
        os.close(descriptor)


_held: set[int] = set()


def _drop_inherited_locks() -> None:
    """A loader process would hold the lock after the run has ended, or has been killed."""
    for descriptor in _held:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), descriptor, inheritable=False)


os.register_at_fork(after_in_child=_drop_inherited_locks)
