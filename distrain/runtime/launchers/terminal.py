"""A worker has no terminal. Its lines go to the driver's streams, in a notebook too."""

import codecs
import contextlib
import os
import queue
import re
import sys
import threading
from typing import Any, NoReturn

from distrain.errors import RunError

_PRINT_WAIT_S = 0.5


class Printer:
    """Owns the thread that writes, so that a blocked terminal holds up no answer."""

    def __init__(self) -> None:
        self.label = ""
        self._queue: queue.SimpleQueue[tuple[str, str, threading.Event] | None]
        self._queue, self._last_printed = queue.SimpleQueue(), threading.Event()
        self._last_printed.set()
        threading.Thread(target=self._run, name="distrain-output", daemon=True).start()

    def print(self, stream: str, lines: list[str]) -> None:
        if lines:
            text = "".join(self.label + line if line.strip() else line for line in lines)
            self._last_printed = threading.Event()
            self._queue.put((stream, text, self._last_printed))

    def catch_up(self) -> None:
        """Wait briefly, so that a call's lines appear before it returns."""
        self._last_printed.wait(_PRINT_WAIT_S)
        self._last_printed.set()

    def close(self) -> None:
        self._queue.put(None)
        self.catch_up()

    def _run(self) -> None:
        for name, text, printed in iter(self._queue.get, None):
            with contextlib.suppress(Exception):  # the stream may be closed, or any user's object
                stream = getattr(sys, name)
                encoding = getattr(stream, "encoding", None) or "utf-8"
                stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
                stream.flush()
            printed.set()


class LineCutter:
    """Owns the start of a line whose end has not come yet."""

    def __init__(self) -> None:
        self._unfinished = ""

    def feed(self, text: str) -> list[str]:
        # A progress bar ends its lines with a carriage return.
        *lines, self._unfinished = re.split(r"(?<=[\r\n])", self._unfinished + text)
        return lines

    def rest(self) -> list[str]:
        return self.feed("\n") if self._unfinished else []


class OutputPipe:
    """Owns the reading end of a worker's ``stdout`` or ``stderr``, and cuts it into lines."""

    def __init__(self, descriptor: int, stream: str, printer: Printer) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor, self._stream, self._printer = descriptor, stream, printer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._cutter = LineCutter()

    def fileno(self) -> int:
        return self._descriptor

    def forward(self) -> bool:
        """Returns whether more may come."""
        try:
            chunk = os.read(self._descriptor, 2**20)
        except BlockingIOError:
            return True
        self._printer.print(self._stream, self._cutter.feed(self._decoder.decode(chunk)))
        return bool(chunk)

    def close(self) -> None:
        self.forward()
        self._printer.print(self._stream, self._cutter.rest())
        os.close(self._descriptor)


def explain_breakpoints() -> None:
    """Unless the user has chosen a debugger. Ray names its own there, whether or not it can run."""
    if os.environ.get("PYTHONBREAKPOINT", "ray.").startswith("ray."):
        sys.breakpointhook = _refuse_breakpoint


def _refuse_breakpoint(*_: Any, **__: Any) -> NoReturn:
    raise RunError(
        "breakpoint() needs a terminal, which a worker process does not have. Debug with "
        "num_workers=1, which runs in your own process on the same batches, or name a remote "
        "debugger in PYTHONBREAKPOINT. On Ray, RAY_DEBUG chooses Ray's own."
    )
