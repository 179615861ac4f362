"""Keep loader processes alive when a whole job is signalled, so that its step can end."""

import multiprocessing
import multiprocessing.reduction
import multiprocessing.util
import os
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader

from distrain.constants import STOP_SIGNALS


def shield(loader: Any) -> None:
    has_processes = isinstance(loader, DataLoader) and loader.num_workers > 0
    if has_processes and not isinstance(loader.worker_init_fn, _Shielded):
        loader.worker_init_fn = _Shielded(loader.worker_init_fn)


class _Shielded:
    """A ``worker_init_fn``. Such a process still ends when its parent says so, or is gone."""

    def __init__(self, own: Callable[[int], None] | None) -> None:
        self._own = own

    def __call__(self, worker_id: int) -> None:
        if hasattr(signal, "sigwaitinfo"):  # which alone tells the sender; macOS lacks it
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            subprocess.Popen.__init__ = _unshielded(subprocess.Popen.__init__)  # type: ignore[method-assign]
            threading.Thread(target=_obey_parent, args=[_open_socket()], daemon=True).start()
        if self._own is not None:
            self._own(worker_id)


def _unshielded(start: Callable[..., None]) -> Callable[..., None]:
    """A program that the data set starts, such as ffmpeg, would inherit the blocked signals."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # for one that comes meanwhile

    def start_unshielded(*args: Any, **keywords: Any) -> None:
        before = signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        try:
            start(*args, **keywords)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    return start_unshielded


def _open_socket() -> str | None:
    """Open the socket that passes tensors on, and return its folder if this process has made it.

    Left to itself, the queue's thread opens it for the first tensor. In a process that is ended
    early, that may be after multiprocessing has cleaned up, and the folder would stay.
    """
    # Private API: a process uses its parent's folder, if that had one.
    is_inherited = multiprocessing.current_process()._config.get("tempdir")  # type: ignore[attr-defined]
    # A path may be too long for a socket, which does no harm to batches without tensors.
    with open(os.devnull) as file, suppress(OSError):
        multiprocessing.reduction.DupFd(file.fileno())
    return None if is_inherited else multiprocessing.util.get_temp_dir()


def _obey_parent(own_folder: str | None) -> None:
    parent = multiprocessing.parent_process()
    while signal.sigwaitinfo(STOP_SIGNALS).si_pid != (parent and parent.pid):
        pass
    if own_folder is not None:
        shutil.rmtree(own_folder, ignore_errors=True)
    os._exit(0)
