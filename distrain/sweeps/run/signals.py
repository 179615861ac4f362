"""How Ctrl-C, SIGTERM, SIGUSR1 and SIGHUP end a sweep."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from distrain.constants import STOP_SIGNALS

Handler = Callable[[int, Any], None]

_WARNINGS = (signal.SIGUSR1, signal.SIGHUP)


def ending_of(number: int) -> BaseException:
    """An exception, so that the results are written and Ray is shut down."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def pass_on(number: int) -> None:
    """To a handler of the user's own for a warning, such as one that requeues the job."""
    handler = signal.getsignal(number)
    if number in _WARNINGS and callable(handler) and handler is not end:
        handler(number, None)


def end(number: int, _: Any = None) -> NoReturn:
    raise ending_of(number)


def ending_cleanly() -> contextlib.AbstractContextManager[Any]:
    """For those signals that would kill the process on the spot."""
    return handled_by(end, tuple(n for n in STOP_SIGNALS if signal.getsignal(n) == signal.SIG_DFL))


@contextlib.contextmanager
def shielding_children() -> Iterator[None]:
    """Processes that start in the block outlive a warning that goes to the whole job."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _WARNINGS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def handled_by(
    handler: Handler, numbers: tuple[int, ...] = STOP_SIGNALS
) -> Iterator[Callable[[], None]]:
    """Yields a function that sets the handler again, after a library has set its own."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in numbers if is_main}
    # None is a handler that Python has not set, and so could not put back.
    before = {number: old for number, old in before.items() if old is not None}

    def install() -> None:
        for number, old in before.items():
            signal.signal(number, old if old == signal.SIG_IGN else handler)

    try:
        install()
        yield install
    finally:
        for number, old in before.items():
            signal.signal(number, old)
