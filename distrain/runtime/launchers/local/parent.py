"""The parent of one trainer's workers: it forks each, and tells the driver how each has ended."""

import contextlib
import os
import selectors
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

import psutil

from distrain.constants import STOP_SIGNALS
from distrain.runtime.launchers.local import messages, worker_process
from distrain.runtime.launchers.local.preimports import Preimports

DRIVER_POLL_S = 0.5

_parents: set[int] = set()  # that this process has forked


class Driver:
    """Its sockets do not tell its end, since a process that it has forked may hold them open."""

    def __init__(self, pid: int) -> None:
        self._pid = pid

    def is_gone(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._pid).status() == psutil.STATUS_ZOMBIE
        return not psutil.pid_exists(self._pid)


def fork(
    descriptor: int,
    driver: Driver,
    preimports: Preimports,
    reports: int | None,
    close_inherited: Callable[[], None],
) -> None:
    """Start a parent that takes the driver's requests for workers from this socket."""
    if pid := os.fork():
        _parents.add(pid)
        return
    try:
        close_inherited()
        _serve(socket.socket(fileno=descriptor), driver, preimports, reports)
    finally:
        os._exit(0)


def reap_parents() -> None:
    for pid in list(_parents):
        with contextlib.suppress(ChildProcessError):  # the importer inherits the server's list
            if not os.waitpid(pid, os.WNOHANG)[0]:
                continue
        _parents.remove(pid)


def leave_signals_to_the_driver() -> None:
    """It ends the step and saves, and this process and its children end with it."""
    own = os.getpid()

    def ignore(number: int, _: object) -> None:
        if own not in (os.getpid(), os.getppid()):  # a process that the user's code has forked
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    for number in STOP_SIGNALS:
        signal.signal(number, ignore)  # SIG_IGN would pass on to the programs that a worker starts


def _serve(
    link: socket.socket, driver: Driver, preimports: Preimports, reports: int | None
) -> None:
    """It kills all workers once the trainer or the driver is gone."""
    leave_signals_to_the_driver()
    wakeups, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    workers: dict[int, socket.socket] = {}  # by pid, the socket on which to announce its exit
    selector = selectors.PollSelector()
    for source in (link, wakeups):
        selector.register(source, selectors.EVENT_READ)
    while not driver.is_gone():
        ready = [key.fileobj for key, _ in selector.select(DRIVER_POLL_S)]
        if wakeups in ready:
            wakeups.recv(4096)
        _reap(workers)
        if link in ready:
            descriptors = socket.recv_fds(link, 1, worker_process.NUM_DESCRIPTORS)[1]
            if not descriptors:
                break
            if (pid := os.fork()) == 0:
                for own in (link, wakeups, *workers.values()):
                    own.close()
                _become_worker(wake, descriptors, preimports, reports)
            os.setpgid(pid, pid)
            workers[pid] = socket.socket(fileno=descriptors[0])
            for other in descriptors[1:]:
                os.close(other)
    for pid in workers:
        _kill_with_children(pid)
    for pid in workers:
        os.waitpid(pid, 0)


def _become_worker(
    wake: socket.socket, descriptors: list[int], preimports: Preimports, reports: int | None
) -> NoReturn:
    try:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        wake.close()
        worker_process.main(descriptors, preimports, reports)
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            os._exit(stop.code or 0)
        print(stop.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _reap(workers: dict[int, socket.socket]) -> None:
    while workers and (exited := os.waitpid(-1, os.WNOHANG))[0]:
        pid, status = exited
        _kill_with_children(pid)  # loader processes would keep the worker's sockets open
        with workers.pop(pid) as link, contextlib.suppress(OSError):
            messages.send(link, messages.EXIT_NOTICE, os.waitstatus_to_exitcode(status))


def _kill_with_children(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
