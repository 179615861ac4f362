"""Watch a call from a second thread, and report one that makes no progress."""

import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from distrain.distributed.communicator import Communicator


class Overdue(BaseException):
    """Not an Exception, so that the stalled code does not swallow it."""


class StallReporter:
    """Warns each time that no worker has taken a batch for ``timeout_s``."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._num_batches: int | None = None
        self._since = self._last_report = time.monotonic()

    def update(self, num_batches: int, stacks: Callable[[], Mapping[int, str]]) -> None:
        now = time.monotonic()
        if num_batches != self._num_batches:
            self._num_batches, self._since, self._last_report = num_batches, now, now
        elif now - self._last_report > self._timeout_s:
            self._last_report = now
            warnings.warn(
                f"No worker has finished a batch or its call for {now - self._since:.0f} s. Still "
                f"waiting; if that is expected, raise timeout_s.{format_stacks(stacks())}",
                stacklevel=1,
            )


@contextmanager
def watching(check: Callable[[], None], interval_s: float) -> Iterator[None]:
    """Call ``check`` from another thread for as long as the block runs, and no longer."""
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(interval_s):
            check()

    thread = threading.Thread(target=watch, name="distrain-watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


@contextmanager
def reporting_stalls(
    comm: Communicator, timeout_s: float, also_check: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """Watch a worker that runs in this thread, and so has no supervisor to do it."""
    thread = threading.get_ident()
    reporter = StallReporter(timeout_s)

    def check() -> None:
        also_check()
        reporter.update(comm.num_batches, lambda: {comm.rank: stack_of(thread)})

    with watching(check, min(1.0, timeout_s / 4)):
        yield


@contextmanager
def interruptible() -> Iterator[Callable[[], None]]:
    """Yield a function by which another thread raises ``Overdue`` in the block.

    It works only in the main thread, and only once that runs Python again.
    """
    if threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return
    thread, is_requested = threading.get_ident(), False

    def interrupt() -> None:
        nonlocal is_requested
        is_requested = True
        signal.pthread_kill(thread, signal.SIGUSR2)

    def raise_overdue(*_: object) -> None:
        if is_requested:
            raise Overdue

    handler = signal.signal(signal.SIGUSR2, raise_overdue)
    try:
        yield interrupt
    finally:
        signal.signal(signal.SIGUSR2, handler or signal.SIG_DFL)


def stack_of(thread: int) -> str:
    # Documented for this very purpose, in spite of its underscore.
    return "".join(traceback.format_stack(sys._current_frames().get(thread), limit=12))


def format_stacks(stacks: Mapping[int, str]) -> str:
    return "".join(f"\nWorker {rank} is at:\n{stack}" for rank, stack in stacks.items() if stack)
