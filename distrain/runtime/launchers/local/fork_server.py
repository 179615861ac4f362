"""A clean process that imports torch once, and forks a ``parent`` of workers for each trainer.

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

from distrain.runtime.launchers.local import messages, parent
from distrain.runtime.launchers.local.importer import Importer
from distrain.runtime.launchers.local.preimports import COUNT_GPUS_BY_NVML, Conditions, Preimports
from distrain.runtime.serialization import unpack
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
# By torch when the driver builds an optimizer, and by scikit-learn when the driver imports it.
_SET_MEANWHILE = {"TORCHINDUCTOR_CACHE_DIR", "KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK"}
_MAX_OPEN_FILES = 65536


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

    def fork_parent(self, conditions: Conditions | None) -> socket.socket:
        """The socket on which to ask a new ``parent`` for workers. This does not wait for it.

        Without conditions, those workers import everything themselves.
        """
        ours, theirs = socket.socketpair()
        content = conditions and messages.SharedFile(messages.SERIALIZER.dumps(conditions))
        messages.send(ours, 0, content=content)
        with theirs, contextlib.suppress(ConnectionError):  # its closed socket will tell the same
            socket.send_fds(self._link, [b"."], [theirs.fileno()])
        return ours

    def stop(self) -> None:
        self._link.close()
        if self.is_running:
            os.killpg(self._process.pid, signal.SIGKILL)  # workers end when their sockets close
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


def serve(descriptor: int, driver_pid: int) -> None:
    """The server's main loop. It ends with the driver."""
    # As under Ray. Each tensor that comes from a loader process holds a file open.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_OPEN_FILES)), hard))
    parent.leave_signals_to_the_driver()
    driver = parent.Driver(driver_pid)
    preload()
    link = socket.socket(fileno=descriptor)
    importer = Importer(driver, link.close)

    def close_own() -> None:
        link.close()
        importer.close()

    selector = selectors.PollSelector()
    for source in (link, importer.reports):
        selector.register(source, selectors.EVENT_READ)
    while not driver.is_gone():
        ready = [key.fileobj for key, _ in selector.select(parent.DRIVER_POLL_S)]
        parent.reap_parents()
        if link not in ready:
            importer.catch_up()
            continue
        if not (descriptors := socket.recv_fds(link, 1, 1)[1]):
            break
        with socket.socket(fileno=descriptors[0]) as trainer:
            first = messages.receive(trainer)
            conditions = unpack(first.content) if first and first.content else None
            if conditions is None or not importer.fork_parent(conditions, trainer.fileno()):
                reports = importer.reports_writer if conditions else None
                parent.fork(trainer.fileno(), driver, Preimports(), reports, close_own)
    importer.stop()
    os._exit(0)


def preload() -> None:
    """Import what a worker needs for its first step, without touching CUDA or OpenMP."""
    os.environ.update(COUNT_GPUS_BY_NVML)
    preload_optimizers()
    gc.freeze()  # or the collector would copy each page of the server into each worker
    gc.enable()
