"""A clean process that imports torch once, and forks a worker whenever the driver asks.

The driver itself cannot be forked, since it may have started OpenMP, CUDA or threads.
``multiprocessing``'s own server would run the user's script again, and needs a ``__main__`` guard.
"""

import atexit
import contextlib
import gc
import os
import resource
import selectors
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import NoReturn

from distrain.constants import STOP_SIGNALS
from distrain.runtime.launchers.local import messages, worker_process
from distrain.session.preload import preload_optimizers

_START = f"""
import gc, sys
gc.disable()
sys.path[:] = sys.argv[3:]
from {__name__} import serve
serve(int(sys.argv[1]), int(sys.argv[2]))
"""
# Libraries read these once, when they are loaded. A change needs another server.
_READ_AT_IMPORT = (
    *("OMP_", "MKL_", "OPENBLAS_", "KMP_", "ONEDNN_", "DNNL_", "ATEN_"),
    *("TORCH", "PYTORCH_", "PYTHON", "MALLOC_", "GLIBC_", "LD_"),
)
_SET_MEANWHILE = {"TORCHINDUCTOR_CACHE_DIR"}  # by torch, when the driver builds an optimizer
_MAX_OPEN_FILES = 65536
_DRIVER_POLL_S = 0.5


class ForkServer:
    """The driver's end. The server lasts as long as the driver, so later trainers start at once."""

    def __init__(self, variables: dict[str, str]) -> None:
        self._link, theirs = socket.socketpair()
        self._owner = os.getpid()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _START, str(theirs.fileno()), str(self._owner)]
                + [os.path.abspath(path) for path in sys.path],
                env=variables,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the driver, which ends the step first
            )

    @property
    def is_running(self) -> bool:
        return os.getpid() == self._owner and self._process.poll() is None

    def fork(self, descriptors: Sequence[int]) -> None:
        """Ask for a worker that gets these descriptors. This does not wait for it."""
        with contextlib.suppress(ConnectionError):  # its closed sockets will tell the same
            socket.send_fds(self._link, [b"."], descriptors)

    def stop(self) -> None:
        self._link.close()
        if self.is_running:
            self._process.kill()  # its workers end when their sockets close
            self._process.wait()


_servers: dict[frozenset[tuple[str, str]], ForkServer] = {}
_lock = threading.Lock()


def running_server(variables: dict[str, str]) -> ForkServer:
    names = {name for name in variables if name.startswith(_READ_AT_IMPORT)} - _SET_MEANWHILE
    key = frozenset((name, variables[name]) for name in names)
    with _lock:
        if key not in _servers or not _servers[key].is_running:
            _servers[key] = ForkServer(variables)
        return _servers[key]


@atexit.register  # on import, so that it runs after the trainers' own exit handlers
def _stop_servers() -> None:
    for server in _servers.values():
        server.stop()


def worker_variables() -> dict[str, str]:
    # One thread, as under Ray and torchrun. It also keeps thread pools out of the server.
    return {"OMP_NUM_THREADS": "1"} | dict(os.environ)


def serve(descriptor: int, driver: int) -> None:
    """The server's main loop. It kills all workers once the driver is gone."""
    # As under Ray. Each tensor that comes from a loader process holds a file open.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_OPEN_FILES)), hard))
    _leave_signals_to_the_driver()
    preload()
    link = socket.socket(fileno=descriptor)
    wakeups, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    workers: dict[int, socket.socket] = {}  # by pid, the socket on which to announce its exit
    selector = selectors.PollSelector()
    for source in (link, wakeups):
        selector.register(source, selectors.EVENT_READ)
    # A process that the driver has forked may hold the link open after the driver's death.
    while os.getppid() == driver:
        ready = [key.fileobj for key, _ in selector.select(_DRIVER_POLL_S)]
        if wakeups in ready:
            wakeups.recv(4096)
        _reap(workers)
        if link in ready:
            descriptors = socket.recv_fds(link, 1, worker_process.NUM_DESCRIPTORS)[1]
            if not descriptors:
                break
            if (pid := os.fork()) == 0:
                _become_worker(descriptors, [link, wakeups, wake, *workers.values()])
            os.setpgid(pid, pid)
            workers[pid] = socket.socket(fileno=descriptors[0])
            for other in descriptors[1:]:
                os.close(other)
    for pid in workers:
        _kill_with_children(pid)
    os._exit(0)


def _leave_signals_to_the_driver() -> None:
    """It ends the step and saves, and this server and its workers end with it."""
    server = os.getpid()

    def ignore(number: int, _: object) -> None:
        if server not in (os.getpid(), os.getppid()):  # a process that the user's code has forked
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    for number in STOP_SIGNALS:
        signal.signal(number, ignore)  # SIG_IGN would pass on to the programs that a worker starts


def preload() -> None:
    """Import what a worker needs for its first step, without touching CUDA or OpenMP."""
    # With this, torch counts GPUs without starting CUDA, which a forked process could not use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    preload_optimizers()
    gc.freeze()  # or the collector would copy each page of the server into each worker
    gc.enable()


def _become_worker(descriptors: list[int], servers_own: list[socket.socket]) -> NoReturn:
    try:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for link in servers_own:
            link.close()
        worker_process.main(descriptors)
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
