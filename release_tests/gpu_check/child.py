"""A process that runs checks, and sends their results through a pipe."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import psutil

_EXIT_WAIT_S = 10


class ChildError(Exception):
    """It has crashed, or hangs."""


class Child:
    """Owns the process, and all that it starts."""

    def __init__(self, arguments: Sequence[str], log: Path) -> None:
        reader, writer = os.pipe()
        self._answers, self._log = Connection(reader, writable=False), log
        command = [
            sys.executable,
            "-u",
            "-c",
            "from release_tests.gpu_check.checks import main; main()",
        ]
        with log.open("a") as output:
            self._process = subprocess.Popen(
                [*command, str(writer), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[writer],
            )
        os.close(writer)
        self._started = psutil.Process(self._process.pid)
        self._descendants: list[psutil.Process] = []

    def receive(self, wait_s: float) -> Any:
        if not self._answers.poll(max(wait_s, 0)):
            self._note_descendants()
            self._process.send_signal(signal.SIGABRT)  # at which it prints its stacks
            raise ChildError(f"no result after {wait_s:.0f} s; see {self._log.name}")
        try:
            return self._answers.recv()
        except EOFError:
            status = self._process.wait()
            raise ChildError(f"it ended with status {status}; see {self._log.name}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._note_descendants()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_WAIT_S)
        for process in (self._started, *self._descendants):
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.wait()
        self._answers.close()

    def _note_descendants(self) -> None:
        """While it lives, since they cannot be found once they are orphans."""
        with contextlib.suppress(psutil.Error):
            self._descendants += self._started.children(recursive=True)
