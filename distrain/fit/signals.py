"""Turn Ctrl-C and SIGTERM into a request that is honoured at a step boundary."""

import math
import os
import signal
import threading
import time
from typing import Any, NoReturn, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ECHO_S = 2.0  # SLURM sends SIGTERM to every process, and torchrun at once passes its own on


class Interrupts:
    """Holds back the first signal while the block runs. A second one takes effect at once."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._handlers: dict[int, Any] = {}
        self._received_at = -math.inf
        self._pid = os.getpid()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            # None is a handler that Python has not set, and so could not put back.
            taken = [s for s in _SIGNALS if signal.getsignal(s) not in (signal.SIG_IGN, None)]
            self._handlers = {number: signal.signal(number, self._hold) for number in taken}
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self.received is not None and error_type is None:
            _end(self.received)

    def share(self, number: int) -> None:
        """Act as if the signal had come here too, since another rank has got one."""
        self.received = self.received or number

    def _hold(self, number: int, _: object) -> None:
        if os.getpid() != self._pid:  # a loader process, which must live to the step's end
            return
        is_echo = time.monotonic() - self._received_at < _ECHO_S
        if self.received == number == signal.SIGTERM and is_echo:
            return
        if self.received is not None:
            _end(number)
        self.received, self._received_at = number, time.monotonic()
        os.write(2, _NOTICE)  # print is not safe in a handler


_NOTICE = b"\nStopping after this step. Interrupt again to stop at once.\n"


def _end(number: int) -> NoReturn:
    # An exception, so that `with` blocks and exit handlers end the workers.
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
