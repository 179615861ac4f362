"""Start workers on this machine, and share out its GPUs."""

import contextlib
import itertools
import math
import os
import selectors
import signal
import socket
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import torch

from distrain.errors import ResourceError
from distrain.runtime.agent import Probe
from distrain.runtime.environment import DriverEnvironment
from distrain.runtime.failures import RayNeeded, StaleImports
from distrain.runtime.launchers.base import Launcher, Request, WorkerHandle
from distrain.runtime.launchers.local import fork_server
from distrain.runtime.launchers.local.messages import (
    EXIT_NOTICE,
    SERIALIZER,
    SharedFile,
    receive,
    send,
)
from distrain.runtime.launchers.local.preimports import VISIBLE_GPUS, Conditions
from distrain.runtime.launchers.local.worker_process import (
    EXIT_NEEDS_RAY,
    EXIT_STALE_IMPORTS,
    NODE_ID,
    Phase,
    Startup,
)
from distrain.runtime.launchers.terminal import OutputPipe, Printer
from distrain.runtime.serialization import Packed, unpack
from distrain.settings import Settings

_gpus_taken: dict["LocalLauncher", list[tuple[str, float]]] = {}  # each GPU and the share of it
_gpus_lock = threading.Lock()
_code_that_patches: set[tuple[str, ...]] = set()  # so that only one trainer with it starts twice


class LocalLauncher(Launcher):
    """Owns its workers' GPUs, which other trainers of this process leave alone.

    Workers may outnumber the cores.
    """

    serializer = SERIALIZER
    node_id = NODE_ID

    def __init__(self, settings: Settings) -> None:
        self._variables = fork_server.worker_variables()
        self._environment = DriverEnvironment.here()
        self._is_auto, self._is_starting = settings.launcher == "auto", True
        self._code = _names_of_code(settings)
        self._parent: socket.socket | None = None
        gpus = visible_gpus()
        self.gpus_per_worker = settings.gpus_per_worker(bool(gpus))
        num_slots = settings.max_workers + settings.spare_workers
        with _gpus_lock:
            taken = [entry for entries in list(_gpus_taken.values()) for entry in entries]
            free = {gpu: 1 - sum(share for name, share in taken if name == gpu) for gpu in gpus}
            self._gpus = share_gpus(free, self.gpus_per_worker, num_slots)
            if len(self._gpus) < settings.num_reserved:
                held = ", some of them held by other trainers" if taken else ""
                raise ResourceError(
                    f"The trainer asks for {settings.num_reserved} worker(s) with "
                    f"{self.gpus_per_worker:g} GPU each, but this machine has {len(gpus)} GPU"
                    f"{held}. Ask for less, pass a fraction as num_gpus_per_worker, or pass "
                    "use_gpu=False."
                )
            share = min(self.gpus_per_worker, 1)
            _gpus_taken[self] = [(gpu, share) for own in self._gpus for gpu in own]
        fork_server.running_server(self._variables)  # it imports while the creators are pickled

    def capacity(self) -> int:
        return len(self._gpus)

    def start(self, slot: int) -> WorkerHandle | None:
        if slot >= len(self._gpus):
            return None
        return _ProcessHandle(self, Startup(slot, self._variables_of(slot), self._environment))

    def fork(self, descriptors: list[int]) -> None:
        """Ask for a worker that gets these descriptors. This does not wait for it."""
        for _ in range(2):  # if a new parent is dead as well, the worker's closed sockets tell that
            if self._parent is None:
                server = fork_server.running_server(self._variables)
                self._parent = server.fork_parent(self._conditions())
            try:
                socket.send_fds(self._parent, [b"."], descriptors)
                return
            except ConnectionError:
                self._end_parent()

    @property
    def phase(self) -> Phase:
        starting = Phase.STARTING if self._is_starting else Phase(0)
        return starting | Phase.MAY_TAKE_RAY if self._is_auto else starting

    def store(self, packed: Packed) -> SharedFile:
        return SharedFile(packed)

    def on_started(self) -> None:
        self._is_starting = False

    def forgo_preimports(self) -> None:
        _code_that_patches.add(self._code)
        self._end_parent()

    def close(self) -> None:
        _gpus_taken.pop(self, None)
        self._end_parent()

    def _variables_of(self, slot: int) -> dict[str, str]:
        own = {VISIBLE_GPUS: ",".join(self._gpus[slot])} if self.gpus_per_worker else {}
        return self._variables | own

    def _conditions(self) -> Conditions | None:
        if self._code in _code_that_patches or not self._is_starting:
            return None
        script = self._environment
        own = frozenset(script.sources)
        if self._is_auto:
            own |= {"ray"}  # or the workers could not notice that a creator wants it
        variables, flags = self._variables_of(0), script.flags or {}
        return Conditions(variables, script.import_paths, script.directory, flags, own)

    def _end_parent(self) -> None:
        if (parent := self._parent) is not None:
            self._parent = None
            with parent, contextlib.suppress(OSError):
                parent.shutdown(socket.SHUT_WR)  # a fork of the driver may hold it open


def _names_of_code(settings: Settings) -> tuple[str, ...]:
    given = filter(callable, vars(settings).values())
    return tuple(getattr(code, "__qualname__", type(code).__qualname__) for code in given)


def visible_gpus() -> list[str]:
    """Their names for ``CUDA_VISIBLE_DEVICES``. Counting them does not start CUDA."""
    count = torch.cuda.device_count()
    if VISIBLE_GPUS in os.environ:
        return [name.strip() for name in os.environ[VISIBLE_GPUS].split(",")][:count]
    return [str(index) for index in range(count)]


def share_gpus(free: Mapping[str, float], per_worker: float, num_slots: int) -> list[list[str]]:
    """Each slot's GPUs, for as many slots as fit. Fractions go to the emptiest GPU."""
    free, slots = dict(free), list[list[str]]()
    count, share = math.ceil(per_worker), min(per_worker, 1)
    while len(slots) < num_slots:
        fitting = [gpu for gpu in free if free[gpu] > share - 1e-6]
        if len(fitting) < count:
            break
        slots.append(sorted(fitting, key=lambda gpu: -free[gpu])[:count])
        free |= {gpu: free[gpu] - share for gpu in slots[-1]}
    return slots


class _ProcessHandle(WorkerHandle):
    """Owns one worker's sockets, and a thread that reads its answers and its output."""

    def __init__(self, launcher: LocalLauncher, startup: Startup) -> None:
        self._launcher = launcher
        ours, theirs = zip(socket.socketpair(), socket.socketpair(), strict=True)
        readers, writers = zip(os.pipe(), os.pipe(), strict=True)
        self._requests, self._probes = ours
        self._printer = Printer()
        self._outputs = [
            OutputPipe(reader, stream, self._printer)
            for reader, stream in zip(readers, ("stdout", "stderr"), strict=True)
        ]
        self.label_output(startup.slot)
        self._waiting: dict[int, Future[Any]] = {}  # by the message's number
        self._numbers = itertools.count()
        self._death: Exception | None = None
        self._lock = threading.Lock()
        send(self._requests, next(self._numbers), content=SharedFile(SERIALIZER.dumps(startup)))
        launcher.fork([*(link.fileno() for link in theirs), *writers])
        for link, writer in zip(theirs, writers, strict=True):
            link.close()
            os.close(writer)
        threading.Thread(target=self._read, name="distrain-worker", daemon=True).start()

    def submit(self, request: Request) -> Future[Packed]:
        content = request.stored_by(self._launcher)
        return self._send(self._requests, self._launcher.phase, content)

    def probe(self, probe: Probe) -> Future[Any]:
        return self._send(self._probes, probe, None)

    def kill(self) -> None:
        # Without the lock, since a finalizer may call this in any thread, the reader's too.
        with contextlib.suppress(OSError):
            self._probes.shutdown(socket.SHUT_WR)

    def label_output(self, rank: int) -> None:
        self._printer.label = f"[rank {rank}] "

    def _send(self, link: socket.socket, argument: int, content: SharedFile | None) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if self._death is not None:
                future.set_exception(self._death)
                return future
            self._waiting[number := next(self._numbers)] = future
            with contextlib.suppress(ConnectionError):  # the reader will find out why
                send(link, number, argument, content)
        return future

    def _read(self) -> None:
        death: Exception = ChildProcessError("Its process has ended.")
        try:
            death = self._read_until_exit() or death
        except OSError as error:
            death = ChildProcessError(f"The driver cannot read its answer: {error}")
        for output in self._outputs:
            output.close()
        self._printer.close()
        with self._lock:
            self._death = death
            self._requests.close()
            self._probes.close()
        while self._waiting:
            self._waiting.popitem()[1].set_exception(death)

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
                    if message.number == EXIT_NOTICE:
                        return _exit_reason(message.argument)
                    self._printer.catch_up()
                    self._waiting.pop(message.number).set_result(message.content)
                    del message  # it may map a whole state

    def _deliver_probe(self) -> bool:
        if (message := receive(self._probes)) is None or message.content is None:
            return False
        self._waiting.pop(message.number).set_result(unpack(message.content))
        return True


def _exit_reason(code: int) -> Exception:
    if code == EXIT_NEEDS_RAY:
        return RayNeeded('A creator imports Ray. Pass launcher="ray".')
    if code == EXIT_STALE_IMPORTS:
        return StaleImports("A creator prepares for an import that has already happened.")
    if code >= 0:
        return ChildProcessError(f"Its process exited with status {code}.")
    hint = " The system does that when memory runs out." if code == -signal.SIGKILL else ""
    return ChildProcessError(f"It was ended by signal {-code} ({signal.strsignal(-code)}).{hint}")
