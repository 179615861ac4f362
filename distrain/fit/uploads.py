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

    A later write of one name replaces the earlier, so few states are held however long it takes.
    The store's client retries within a request. This outlasts an outage that its retries do not.
    """

    def __init__(self, location: str, timeout_s: float) -> None:
        self._location, self._timeout_s = location, timeout_s
        self._waiting: dict[str, Write] = {}
        self._changed = threading.Condition()
        self._is_running = self._has_warned = False
        self._error: Exception | None = None  # of the latest attempt

    def submit(self, writes: Mapping[str, Write], dropped: Iterable[str] = ()) -> None:
        with self._changed:
            self._raise_if_final()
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
            while self._waiting:
                self._raise_if_final()
                failing_since = (failing_since or time.monotonic()) if self._error else None
                if failing_since and time.monotonic() - failing_since > self._timeout_s:
                    raise CheckpointError(
                        f"Cannot write to {self._location}, after {self._timeout_s:g} s of trying. "
                        "The trainer still holds the run: call fit again, or trainer.save. "
                        f"The last error: {self._error}"
                    ) from self._error
                self._changed.wait(_FIRST_PAUSE_S)

    def close(self) -> None:
        with self._changed:
            self._waiting.clear()
            self._changed.notify_all()

    def _raise_if_final(self) -> None:
        if self._error is not None and not is_of_the_store(self._error):
            raise self._error

    def _run(self) -> None:
        pause_s = _FIRST_PAUSE_S
        while True:
            with self._changed:
                if not self._waiting or (self._error and not is_of_the_store(self._error)):
                    self._is_running = False
                    return
                name, write = next(iter(self._waiting.items()))
            error = self._attempt(write)
            with self._changed:
                if error is None and self._waiting.get(name) is write:
                    del self._waiting[name]
                self._error, write = error, _nothing  # which held a whole state
                self._changed.notify_all()
                self._changed.wait_for(lambda: not self._waiting, pause_s if error else 0)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S) if error else _FIRST_PAUSE_S

    def _attempt(self, write: Write) -> Exception | None:
        slow = threading.Timer(self._timeout_s, self._warn, [f"has taken {self._timeout_s:g} s"])
        slow.daemon = True
        slow.start()
        try:
            write()
        except Exception as error:  # each store has its own
            if is_of_the_store(error):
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


def is_of_the_store(error: BaseException) -> bool:
    """As against a refusal of distrain's own, such as of a state that no file can hold."""
    return not isinstance(error, DistrainError) or error.__cause__ is not None


def _nothing() -> None:
    pass
