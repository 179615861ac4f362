"""Write a fit's files to a URL behind training, which goes on while the store is slow or away."""

import contextlib
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Mapping

from distrain.errors import CheckpointError, DistrainError

Write = Callable[[], None]

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 15.0


class Uploads:
    """Owns the writes that wait, by name, and the thread that makes them in order.

    The thread takes all that wait and finishes those, so that the last of them has its turn too.
    Among those that wait, a later one replaces an earlier of its name, so few states are held.
    The store's client retries within a request. This outlasts an outage that its retries do not.
    """

    def __init__(self, location: str, timeout_s: float, before_each: Write) -> None:
        self._location, self._timeout_s, self._before_each = location, timeout_s, before_each
        self._waiting: dict[str, Write] = {}
        self._taken: dict[str, Write] = {}
        self._changed = threading.Condition()
        self._is_running = self._has_warned = False
        self._error: Exception | None = None  # of the latest attempt
        self._final_error: Exception | None = None

    def submit(self, writes: Mapping[str, Write], dropped: Iterable[str] = ()) -> None:
        with self._changed:
            if self._final_error is not None:
                raise self._final_error
            for name in (*writes, *dropped):
                self._waiting.pop(name, None)
            self._waiting |= writes
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="distrain-uploads", daemon=True).start()

    def wait(self) -> None:
        """Raise once attempts have failed for the timeout. One that is only slow is waited for."""
        failing_since = None
        with self._changed:
            while self._is_running and self._final_error is None:
                failing_since = (failing_since or time.monotonic()) if self._error else None
                if failing_since and time.monotonic() - failing_since > self._timeout_s:
                    self._final_error = CheckpointError(
                        f"Cannot write to {self._location}, after {self._timeout_s:g} s of trying. "
                        "The trainer still holds the run: call fit again, or trainer.save. "
                        f"The last error: {self._error}"
                    )
                else:
                    self._changed.wait(_FIRST_PAUSE_S)
            if self._final_error is not None:
                raise self._final_error

    def close(self) -> dict[str, Write]:
        """Give up the writes that are left, and return them."""
        with self._changed:
            left, self._waiting, self._taken = self._taken | self._waiting, {}, {}
            self._changed.notify_all()
        return left

    def _run(self) -> None:
        pause_s = _FIRST_PAUSE_S
        while (name := self._next()) is not None:
            error = self._attempt(self._taken.get(name, _nothing))
            with self._changed:
                self._error = error
                if error is None:
                    self._taken.pop(name, None)
                    pause_s = _FIRST_PAUSE_S
                    continue
                older = {k: write for k, write in self._taken.items() if k not in self._waiting}
                self._waiting, self._taken = older | self._waiting, {}
                if _is_of_the_store(error):
                    self._changed.wait_for(lambda: not self._waiting, pause_s)
                else:
                    self._final_error = error
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def _next(self) -> str | None:
        with self._changed:
            if not self._taken and self._final_error is None:
                self._taken, self._waiting = self._waiting, {}
            self._is_running = bool(self._taken) and self._final_error is None
            self._changed.notify_all()
            return next(iter(self._taken)) if self._is_running else None

    def _attempt(self, write: Write) -> Exception | None:
        slow = threading.Timer(self._timeout_s, self._warn, [f"has taken {self._timeout_s:g} s"])
        slow.daemon = True
        slow.start()
        try:
            self._before_each()
            write()
        except Exception as error:  # each store has its own
            if _is_of_the_store(error):
                self._warn(f"has failed, and will be tried again. {error}")
            return error
        finally:
            slow.cancel()
        self._has_warned = False
        return None

    def _warn(self, what: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            with contextlib.suppress(Warning):  # a filter may have made warnings errors
                warnings.warn(f"Training goes on. A write to {self._location} {what}", stacklevel=1)


def _is_of_the_store(error: BaseException) -> bool:
    """As against a refusal of distrain's own, such as of a state that no file can hold."""
    return not isinstance(error, DistrainError) or error.__cause__ is not None


def _nothing() -> None:
    pass
