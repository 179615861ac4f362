"""Go on when nobody reads the output any more, as under ``| head`` or once Ctrl-C ends ``tee``."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

_GONE = (errno.EPIPE, errno.EIO)  # a pipe's reader, or a terminal


@contextlib.contextmanager
def ignoring_closed_pipes() -> Iterator[None]:
    """In the block, what cannot be delivered is dropped, whoever prints it."""
    out: Any = sys.stdout and _Output(sys.stdout)
    err: Any = sys.stderr and _Output(sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            yield
        finally:  # or Python's own last flush would fail, and change the exit status
            for stream in filter(None, (out, err)):
                stream.flush()


class _Output:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._unless_gone():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._unless_gone():
            self._stream.flush()

    @contextlib.contextmanager
    def _unless_gone(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not isinstance(error, BrokenPipeError) and error.errno not in _GONE:
                raise
            # For what is still buffered, and for processes that start later.
            with contextlib.suppress(OSError), open(os.devnull, "w") as nothing:
                os.dup2(nothing.fileno(), self._stream.fileno())
