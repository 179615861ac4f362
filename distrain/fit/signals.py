"""Turn the signals that end a job into a request that is honoured at a step boundary."""

import contextlib
import math
import os
import signal
import threading
import time
from typing import Any, NoReturn, Self

from distrain.constants import STOP_SIGNALS

_ECHO_S = 2.0  # SLURM sends SIGTERM to every process, and torchrun at once passes its own on
_NOTICE = b"\nStopping after this step. Interrupt again to stop at once.\n"


class Interrupts:
    """Holds back the first signal while the block runs. A second one takes effect at once."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._handlers: dict[int, Any] = {}
        self._received_at: dict[int, float] = {}
        self._pid = os.getpid()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            # None is a handler that Python has not set, and so could not put back.
            taken = [s for s in STOP_SIGNALS if signal.getsignal(s) not in (signal.SIG_IGN, None)]
            self._handlers = {number: signal.signal(number, self._hold) for number in taken}
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self.received is not None and error_type is None:
            own = self._handlers.get(self.received)
            if callable(own) and self.received in (signal.SIGUSR1, signal.SIGHUP):
                own(self.received, None)  # such as one that requeues the job
            _end(self.received)

    def share(self, number: int) -> None:
        """Act as if the signal had come here too, since another rank has got one."""
        self.received = self.received or number

    def _hold(self, number: int, _: object) -> None:
        if os.getpid() != self._pid:  # a loader process, which must live to the step's end
            return
        # A scheduler's SIGTERM may follow its own warning, and must not cut that one's save short.
        since = time.monotonic() - self._received_at.get(number, math.inf)
        if self._received_at and (number == signal.SIGINT or since > _ECHO_S):
            _end(number)
        is_first = not self._received_at
        self._received_at.setdefault(number, time.monotonic())  # now, as the next may come at once
        if is_first:
            self.received = self.received or number
            with contextlib.suppress(OSError):  # the same Ctrl-C may have ended `tee`
                os.write(2, _NOTICE)  # print is not safe in a handler


def _end(number: int) -> NoReturn:
    # An exception, so that `with` blocks and exit handlers end the workers.
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
