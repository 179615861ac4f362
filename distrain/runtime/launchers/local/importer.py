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
from enum import Enum, auto
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from distrain.runtime.launchers.local import parent
from distrain.runtime.launchers.local.bindings import all_functions, package_of
from distrain.runtime.launchers.local.preimports import Conditions, Preimports

_MAX_IMPORT_S = 60.0
_PIPE_BYTES = 2**20


class _Request(Enum):
    IMPORT = auto()  # a module, by name
    ADOPT = auto()  # a trainer's conditions
    FORK = auto()  # a parent, for the socket that follows


class _Spoilt(Exception):
    """No worker may be forked from the importer, and why."""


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
        if self._accepted:
            with contextlib.suppress(_Spoilt):
                self._start()
                self._ask(_Request.ADOPT, conditions)
                self._ask(_Request.FORK, descriptor)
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
        try:
            self._start()
            self._ask(_Request.IMPORT, name)
        except _Spoilt:
            self._refused.add(package_of(name))
            if self._accepted:
                with contextlib.suppress(_Spoilt):
                    self._start()  # now, and not when the next trainer waits for it
        else:
            self._accepted[name] = None

    def _start(self) -> None:
        """Unless it is running. It imports again what has been accepted."""
        if self._link is not None:
            return
        all_functions()  # once for all importers
        self._link, theirs = (Connection(end.detach()) for end in socket.socketpair())
        if (pid := os.fork()) == 0:
            self._close_servers_own()
            self.close()
            _serve(theirs, self._driver, self.reports_writer)
        self._pid = pid
        theirs.close()
        accepted, self._accepted = self._accepted, {}
        self._ask(_Request.ADOPT, self._conditions)
        for name in accepted:
            self._ask(_Request.IMPORT, name)
        self._accepted = accepted

    def _ask(self, request: _Request, argument: Any) -> None:
        """If it objects, dies or hangs, it is ended and this raises ``_Spoilt``."""
        assert self._link is not None
        deadline, objection = time.monotonic() + _MAX_IMPORT_S, "has ended or hangs"
        with contextlib.suppress(OSError, EOFError):
            self._link.send((request, argument))
            if request is _Request.FORK:
                with _as_socket(self._link) as link:
                    socket.send_fds(link, [b"."], [argument])
            while not self._link.poll(parent.DRIVER_POLL_S):
                if time.monotonic() > deadline or self._driver.is_gone():
                    raise TimeoutError
            objection = self._link.recv()
        if objection is not None:
            self.stop()
            raise _Spoilt(objection)


def _serve(link: Connection, driver: parent.Driver, reports: int) -> NoReturn:
    try:
        parent.leave_signals_to_the_driver()
        with open(os.devnull, "w") as nowhere:  # the worker has printed the same
            for stream in (sys.stdout, sys.stderr):
                os.dup2(nowhere.fileno(), stream.fileno())
        preimports = Preimports()
        while True:
            match link.recv():
                case _Request.IMPORT, name:
                    link.send(preimports.add(name))
                case _Request.ADOPT, conditions:
                    link.send(None if preimports.adopt(conditions) else "is out of date")
                case _Request.FORK, _:
                    with _as_socket(link) as server:
                        (descriptor,) = socket.recv_fds(server, 1, 1)[1]
                    parent.reap_parents()
                    parent.fork(descriptor, driver, preimports, reports, link.close)
                    os.close(descriptor)
                    link.send(None)
    finally:  # also after an import that raises, whose error the worker reports
        os._exit(0)


def _as_socket(link: Connection) -> socket.socket:
    return socket.socket(fileno=os.dup(link.fileno()))
