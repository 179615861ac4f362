"""Bring an actor's printed lines to the driver. Ray would merge those that differ in numbers."""

import contextlib
import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from distrain.runtime.launchers.terminal import LineCutter, Printer

Lines = list[tuple[str, list[str]]]  # with the name of their stream

_LAST_LINES_WAIT_S = 2.0


class CapturedOutput:
    """Owns an actor's ``sys.stdout`` and ``sys.stderr``, and the lines that are not yet sent."""

    def __init__(self) -> None:
        self._lines: queue.SimpleQueue[tuple[str, list[str]] | None] = queue.SimpleQueue()
        self._streams = {name: _Stream(name, self._lines.put) for name in ("stdout", "stderr")}
        vars(sys).update(self._streams)

    def take(self) -> tuple[Lines, bool]:
        """Wait for lines. Return them, and whether more may come."""
        taken = [self._lines.get()]
        while not self._lines.empty():
            taken.append(self._lines.get())
        return [item for item in taken if item is not None], None not in taken

    def end(self) -> None:
        for name, stream in self._streams.items():
            self._lines.put((name, stream.cutter.rest()))
        self._lines.put(None)


class _Stream:
    """What loader processes and C code write still goes Ray's way."""

    def __init__(self, name: str, send: Callable[[Any], None]) -> None:
        self._name, self._send, self._original = name, send, getattr(sys, name)
        self._pid, self.cutter = os.getpid(), LineCutter()

    def write(self, text: str) -> int:
        if os.getpid() != self._pid:
            return int(self._original.write(text))
        if lines := self.cutter.feed(text):
            self._send((self._name, lines))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class OutputReader:
    """Owns the driver's thread that asks one actor for its lines."""

    def __init__(self, take: Callable[[], Future[tuple[Lines, bool]]]) -> None:
        self.printer, self._take = Printer(), take
        self._thread = threading.Thread(target=self._run, name="distrain-lines", daemon=True)
        self._thread.start()

    def wait_for_end(self) -> None:
        self._thread.join(_LAST_LINES_WAIT_S)

    def _run(self) -> None:
        has_more = True
        with contextlib.closing(self.printer), contextlib.suppress(Exception):  # the actor is gone
            while has_more:
                found, has_more = self._take().result()
                for stream, lines in found:
                    self.printer.print(stream, lines)
