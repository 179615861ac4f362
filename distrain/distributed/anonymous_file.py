"""Memory that the processes of one host can share by passing a file descriptor."""

import ctypes
import functools
import os
import tempfile

_CLOSE_ON_EXEC = 1  # Linux's MFD_CLOEXEC


def create_anonymous_file() -> int:
    """The descriptor of an empty file with no name, which is freed with its last user.

    On Linux it lies in memory, and needs no room in /dev/shm, which containers limit.
    """
    if not hasattr(_libc(), "memfd_create"):
        with tempfile.TemporaryFile() as temporary:
            return os.dup(temporary.fileno())
    descriptor: int = _libc().memfd_create(b"distrain", _CLOSE_ON_EXEC)
    if descriptor < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return descriptor


@functools.cache
def _libc() -> ctypes.CDLL:
    """Called directly, since conda's builds of Python have no ``os.memfd_create``."""
    return ctypes.CDLL(None, use_errno=True)
