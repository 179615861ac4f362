"""Pass what a worker prints on to the driver's streams, which in a notebook are no files."""

import codecs
import contextlib
import os
import queue
import re
import sys
import threading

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


class OutputPipe:
    """Owns the reading end of a worker's ``stdout`` or ``stderr``, and cuts it into lines."""

    def __init__(self, descriptor: int, stream: str, printer: Printer) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor, self._stream, self._printer = descriptor, stream, printer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""

    def fileno(self) -> int:
        return self._descriptor

    def forward(self) -> bool:
        """Returns whether more may come."""
        try:
            chunk = os.read(self._descriptor, 2**20)
        except BlockingIOError:
            return True
        text = self._unfinished + self._decoder.decode(chunk)
        # A progress bar ends its lines with a carriage return.
        *lines, self._unfinished = re.split(r"(?<=[\r\n])", text)
        self._printer.print(self._stream, lines)
        return bool(chunk)

    def close(self) -> None:
        self.forward()
        self._printer.print(self._stream, [self._unfinished + "\n"] if self._unfinished else [])
        os.close(self._descriptor)
