"""Keep glibc from returning a step's memory to the system, only to page-fault it in again."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAX_KEPT_BYTES = 2**29
_MAX_HEAP_BLOCK_BYTES = 2**25  # the most that glibc allows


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
