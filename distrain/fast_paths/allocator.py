"""Keep glibc from returning a step's memory to the system, only to page-fault it in again."""

import ctypes
import os
import platform

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAX_KEPT_BYTES = 2**29
_MAX_HEAP_BLOCK_BYTES = 2**25  # the most that glibc allows
_MAX_SPARE_BYTES = 2**27


def keep_freed_memory() -> bool:
    """Tune malloc for the whole process, irreversibly. Return whether that was done."""
    chosen = ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "MALLOC_TOP_PAD_")
    is_chosen = any(name in os.environ for name in chosen)
    if is_chosen or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return False
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    is_set = mallopt(_M_MMAP_THRESHOLD, _MAX_HEAP_BLOCK_BYTES)
    return bool(is_set and mallopt(_M_TRIM_THRESHOLD, _MAX_KEPT_BYTES))


class HeapLimit:
    """Owns the most memory that the process has been seen to need, and keeps it near that.

    FSDP's large, short-lived buffers leave holes in glibc's heap, which would take up most of what
    sharding saves. Mapping each buffer anew would take longer than the step itself.
    """

    def __init__(self) -> None:
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        self._process, self._needed = psutil.Process(), 0

    def enforce(self) -> None:
        if self._trim and self._process.memory_info().rss > self._needed + _MAX_SPARE_BYTES:
            self._trim(0)
            self._needed = max(self._needed, self._process.memory_info().rss)
