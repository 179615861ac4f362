"""Start workers on this machine, share out its GPUs, and pass on what the workers print."""

import codecs
import contextlib
import os
import re
import selectors
import signal
import socket
import sys
import threading
from collections import deque
from concurrent.futures import Future
from typing import Any

import torch

from distrain.errors import ResourceError
from distrain.runtime.agent import Probe
from distrain.runtime.environment import DriverEnvironment
from distrain.runtime.failures import RayNeeded
from distrain.runtime.launchers.base import Launcher, Request, WorkerHandle
from distrain.runtime.launchers.local import fork_server
from distrain.runtime.launchers.local.messages import SERIALIZER, SharedFile, receive, send
from distrain.runtime.launchers.local.worker_process import EXIT_NEEDS_RAY, NODE_ID, Startup
from distrain.runtime.serialization import Packed, unpack
from distrain.settings import Settings

_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


class LocalLauncher(Launcher):
    """Owns the assignment of GPUs. Workers may outnumber the cores."""

    serializer = SERIALIZER
    node_id = NODE_ID

    def __init__(self, settings: Settings) -> None:
        gpus = visible_gpus()
        self.gpus_per_worker = settings.gpus_per_worker(bool(gpus))
        num_slots = settings.max_workers + settings.spare_workers
        self._gpus = share_gpus(gpus, self.gpus_per_worker, num_slots)
        if len(self._gpus) < settings.num_reserved:
            raise ResourceError(
                f"The trainer asks for {settings.num_reserved} worker(s) with "
                f"{self.gpus_per_worker:g} GPU each, but this machine has {len(gpus)} GPU. Ask for "
                "less, pass a fraction as num_gpus_per_worker, or pass use_gpu=False."
            )
        fork_server.running_server()  # it imports torch while the creators are pickled
        self._variables = fork_server.worker_variables()
        self._environment = DriverEnvironment.here()
        self.detects_ray = settings.launcher == "auto"

    def capacity(self) -> int:
        return len(self._gpus)

    def start(self, slot: int) -> WorkerHandle | None:
        if slot >= len(self._gpus):
            return None
        own = {_VISIBLE_GPUS: ",".join(self._gpus[slot])} if self.gpus_per_worker else {}
        return _ProcessHandle(self, Startup(slot, self._variables | own, self._environment))

    def store(self, packed: Packed) -> SharedFile:
        return SharedFile(packed)

    def on_started(self) -> None:
        self.detects_ray = False


def visible_gpus() -> list[str]:
    """Their names for ``CUDA_VISIBLE_DEVICES``. Counting them does not start CUDA."""
    count = torch.cuda.device_count()
    if _VISIBLE_GPUS in os.environ:
        return [name.strip() for name in os.environ[_VISIBLE_GPUS].split(",")][:count]
    return [str(index) for index in range(count)]


def share_gpus(gpus: list[str], per_worker: float, num_slots: int) -> list[list[str]]:
    """Each slot's GPUs, for as many slots as fit. Fractions are spread over all the GPUs."""
    if not per_worker:
        return [[]] * num_slots
    if per_worker < 1:
        return [[gpu] for gpu in gpus * int(1 / per_worker + 1e-9)][:num_slots]
    size = int(per_worker)
    return [gpus[i * size : (i + 1) * size] for i in range(min(len(gpus) // size, num_slots))]


class _ProcessHandle(WorkerHandle):
    """Owns one worker's sockets, and a thread that reads its answers and its output."""

    def __init__(self, launcher: LocalLauncher, startup: Startup) -> None:
        self._launcher = launcher
        ours, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
        readers, writers = zip(os.pipe(), os.pipe(), strict=True)
        self._requests, self._probes = ours
        self._waiting: dict[socket.socket, deque[Future[Any]]] = {link: deque() for link in ours}
        self._outputs = [_Output(readers[0], "stdout"), _Output(readers[1], "stderr")]
        self.label_output(startup.slot)
        self._death: Exception | None = None
        self._lock = threading.Lock()
        send(self._requests, content=SharedFile(SERIALIZER.dumps(startup)))
        fork_server.running_server().fork([*(link.fileno() for link in theirs), *writers])
        for link, writer in zip(theirs, writers, strict=True):
            link.close()
            os.close(writer)
        threading.Thread(target=self._read, name="distrain-worker", daemon=True).start()

    def submit(self, request: Request) -> Future[Packed]:
        content = request.stored_by(self._launcher)
        return self._send(self._requests, self._launcher.detects_ray, content)

    def probe(self, probe: Probe) -> Future[Any]:
        return self._send(self._probes, probe, None)

    def kill(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            for link in self._waiting:
                link.shutdown(socket.SHUT_WR)

    def label_output(self, rank: int) -> None:
        for output in self._outputs:
            output.label = f"[rank {rank}] "

    def _send(self, link: socket.socket, code: int, content: SharedFile | None) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if self._death is not None:
                future.set_exception(self._death)
                return future
            self._waiting[link].append(future)
            with contextlib.suppress(ConnectionError):  # the reader will find out why
                send(link, code, content)
        return future

    def _read(self) -> None:
        death: Exception = ChildProcessError("Its process has ended.")
        try:
            death = self._read_until_exit() or death
        except Exception as error:  # such as too many open files
            death = ChildProcessError(f"Its answer cannot be read: {error}")
        with self._lock:
            self._death = death
            for output in self._outputs:
                output.close()
            for link, futures in self._waiting.items():
                link.close()
                for future in futures:
                    future.set_exception(death)

    def _read_until_exit(self) -> Exception | None:
        with selectors.DefaultSelector() as selector:
            sources: list[Any] = [self._requests, self._probes, *self._outputs]
            for source in sources:
                selector.register(source, selectors.EVENT_READ)
            while True:
                ready = [key.fileobj for key, _ in selector.select()]
                for output in self._outputs:  # first, so that lines come before the call returns
                    if not output.forward() and output in ready:
                        selector.unregister(output)
                if self._probes in ready and not self._deliver_probe():
                    selector.unregister(self._probes)
                if self._requests in ready:
                    if (message := receive(self._requests)) is None:
                        return None
                    if message.content is None:  # from the fork server
                        return _exit_reason(message.code)
                    self._waiting[self._requests].popleft().set_result(message.content)
                    del message  # it may map a whole state

    def _deliver_probe(self) -> bool:
        if (message := receive(self._probes)) is None or message.content is None:
            return False
        self._waiting[self._probes].popleft().set_result(unpack(message.content))
        return True


class _Output:
    """Copies a worker's stream to the driver's, which in a notebook is no file, line by line."""

    def __init__(self, descriptor: int, stream: str) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor, self._stream = descriptor, stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""
        self.label = ""

    def fileno(self) -> int:
        return self._descriptor

    def forward(self) -> bool:
        """Returns whether more may come."""
        try:
            chunk = os.read(self._descriptor, 2**20)
        except BlockingIOError:
            return True
        # A progress bar ends its lines with a carriage return.
        *lines, self._unfinished = re.split(
            r"(?<=[\r\n])", self._unfinished + self._decoder.decode(chunk)
        )
        self._write(lines)
        return bool(chunk)

    def close(self) -> None:
        self.forward()
        self._write([self._unfinished + "\n"] if self._unfinished else [])
        os.close(self._descriptor)

    def _write(self, lines: list[str]) -> None:
        if lines and (stream := getattr(sys, self._stream)) is not None:
            with contextlib.suppress(OSError, ValueError):  # the driver's stream is closed
                stream.write("".join(self.label + line if line.strip() else line for line in lines))
                stream.flush()


def _exit_reason(code: int) -> Exception:
    if code == EXIT_NEEDS_RAY:
        return RayNeeded('A creator imports Ray. Pass launcher="ray".')
    if code >= 0:
        return ChildProcessError(f"Its process exited with status {code}.")
    hint = " The system does that when memory runs out." if code == -signal.SIGKILL else ""
    return ChildProcessError(f"It was ended by signal {-code} ({signal.strsignal(-code)}).{hint}")
