"""A fork of the server that imports what workers import, while they do, for later trainers.

An import cannot be undone. So the server stays clean, and replaces an importer that is spoilt.
"""

import contextlib
import fcntl
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NoReturn

from distrain.runtime.launchers.local import parent
from distrain.runtime.launchers.local.bindings import all_functions, package_of
from distrain.runtime.launchers.local.preimports import Conditions, Preimports

_MAX_IMPORT_S = 60.0
_PIPE_BYTES = 2**20


class Importer:
    """The server's end. It owns the importing process, and the modules that are fit for it."""

    def __init__(self, driver: parent.Driver, close_servers_own: Callable[[], None]) -> None:
        self._driver, self._close_servers_own = driver, close_servers_own
        self.reports, self.reports_writer = os.pipe()
        for descriptor in (self.reports, self.reports_writer):
            os.set_blocking(descriptor, False)
        with contextlib.suppress(OSError):
            fcntl.fcntl(self.reports, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._conditions: Conditions | None = None
        self._accepted: dict[str, None] = {}  # in the order of their imports
        self._refused: set[str] = set()  # packages, of which no further module is tried
        self._pid = 0
        self._link: Connection | None = None

    def catch_up(self) -> None:
        """Import what the workers have reported so far."""
        with contextlib.suppress(BlockingIOError):
            for name in os.fsdecode(os.read(self.reports, _PIPE_BYTES)).split():
                if name not in self._accepted and package_of(name) not in self._refused:
                    self._learn(name)

    def fork_parent(self, conditions: Conditions, descriptor: int) -> bool:
        """Start a trainer's ``parent`` with the imports in it, if there are any that still hold."""
        self.catch_up()
        self._conditions = conditions
        if not self._accepted:
            self._refused.clear()
            return False
        if self._start() and self._ask(conditions) and self._ask(None, descriptor):
            return True
        self._accepted.clear()
        self._refused.clear()
        return False

    def stop(self) -> None:
        if self._link is not None:
            self._link.close()
            self._link = None
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                if not os.waitpid(self._pid, os.WNOHANG)[0]:
                    os.kill(self._pid, signal.SIGKILL)
                    os.waitpid(self._pid, 0)

    def close(self) -> None:
        """In a fork of the server."""
        os.close(self.reports)
        if self._link is not None:
            self._link.close()

    def _learn(self, name: str) -> None:
        if self._start() and self._ask(name):
            self._accepted[name] = None
        else:
            self._refused.add(package_of(name))
            if self._accepted:
                self._start()  # now, and not when the next trainer waits for it

    def _start(self) -> bool:
        if self._link is not None:
            return True
        all_functions()  # once for all importers
        self._link, theirs = (Connection(end.detach()) for end in socket.socketpair())
        if (pid := os.fork()) == 0:
            self._close_servers_own()
            self.close()
            _serve(theirs, self._driver, self.reports_writer)
        self._pid = pid
        theirs.close()
        if all(map(self._ask, (self._conditions, *self._accepted))):
            return True
        self._accepted.clear()
        return False

    def _ask(self, request: str | Conditions | None, descriptor: int | None = None) -> bool:
        """Any answer but yes ends the process."""
        assert self._link is not None
        deadline = time.monotonic() + _MAX_IMPORT_S
        with contextlib.suppress(OSError, EOFError):
            self._link.send(request)
            if descriptor is not None:
                with _as_socket(self._link) as link:
                    socket.send_fds(link, [b"."], [descriptor])
            while not self._link.poll(parent.DRIVER_POLL_S):
                if time.monotonic() > deadline or self._driver.is_gone():
                    raise TimeoutError
            if self._link.recv():
                return True
        self.stop()
        return False


def _serve(link: Connection, driver: parent.Driver, reports: int) -> NoReturn:
    try:
        parent.leave_signals_to_the_driver()
        with open(os.devnull, "w") as nowhere:  # the worker has printed the same
            for stream in (sys.stdout, sys.stderr):
                os.dup2(nowhere.fileno(), stream.fileno())
        preimports = Preimports()
        while True:
            match link.recv():
                case str(name):
                    link.send(preimports.add(name))
                case Conditions() as conditions:
                    link.send(preimports.adopt(conditions))
                case None:
                    with _as_socket(link) as server:
                        (descriptor,) = socket.recv_fds(server, 1, 1)[1]
                    parent.reap_parents()
                    parent.fork(descriptor, driver, preimports, reports, link.close)
                    os.close(descriptor)
                    link.send(True)
    finally:  # also after an import that raises, whose error the worker reports
        os._exit(0)


def _as_socket(link: Connection) -> socket.socket:
    return socket.socket(fileno=os.dup(link.fileno()))
