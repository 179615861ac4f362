"""Bound the wait for a rank 0 that runs in the very thread which would do the waiting."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_POLL_S = 1.0

logger = logging.getLogger(__name__)


class Overdue(BaseException):
    """Not an Exception, so that the stalled code does not swallow it."""


@contextmanager
def interrupting(patience_s: Callable[[], float]) -> Iterator[None]:
    """Raise ``Overdue`` in the block once it has outlasted ``patience_s()``, which may shrink."""
    finished, lock = threading.Event(), threading.Lock()
    is_overdue = False

    def watch() -> None:
        nonlocal is_overdue
        deadline = float("inf")
        while not finished.wait(_POLL_S):
            deadline = min(deadline, time.monotonic() + patience_s())
            if time.monotonic() > deadline:
                # Logged as well, since code that is stuck outside Python takes no signal.
                logger.error("Worker 0 has stalled, and the other workers have given up on it.")
                with lock:
                    is_overdue = is_main and not finished.is_set()
                    if is_overdue:
                        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
                return

    def interrupt(*_: object) -> None:
        if is_overdue and not finished.is_set():
            raise Overdue

    is_main = threading.current_thread() is threading.main_thread()
    handler = signal.signal(signal.SIGUSR2, interrupt) if is_main else None
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        with lock:
            finished.set()
        if is_main:
            signal.signal(signal.SIGUSR2, handler or signal.SIG_DFL)
