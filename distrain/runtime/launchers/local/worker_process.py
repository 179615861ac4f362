"""The life of a forked worker: take on the driver's environment, then serve its requests."""

import contextlib
import os
import signal
import socket
import sys
import threading
import warnings
from enum import IntFlag
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from distrain.runtime.agent import Probe, WorkerAgent, WorkerServer
from distrain.runtime.environment import DriverEnvironment
from distrain.runtime.launchers.local.messages import SERIALIZER, SharedFile, receive, send
from distrain.runtime.launchers.local.preimports import Preimports, is_installed
from distrain.runtime.launchers.terminal import explain_breakpoints
from distrain.runtime.serialization import unpack

NUM_DESCRIPTORS = 4  # requests, probes, stdout, stderr
NODE_ID = "local"
EXIT_NEEDS_RAY = 97
EXIT_STALE_IMPORTS = 98


class Startup(NamedTuple):
    """The first message."""

    slot: int
    variables: dict[str, str]
    environment: DriverEnvironment


class Phase(IntFlag):
    """What each request says about its trainer."""

    STARTING = 1  # the creators run for the first time, so it can still start over
    MAY_TAKE_RAY = 2  # its launcher is "auto"


class _RayDetector:
    """An import hook. It exits before the user's code can start a Ray of its own, or else warns."""

    def __init__(self) -> None:
        self.phase, self._pid = Phase(0), os.getpid()

    def find_spec(self, name: str, *_: Any) -> None:
        # Not for "ray" itself, which libraries look up only to see whether it is installed.
        is_watching = Phase.MAY_TAKE_RAY in self.phase and os.getpid() == self._pid
        if not name.startswith("ray.") or not is_watching:
            return
        if Phase.STARTING in self.phase:
            os._exit(EXIT_NEEDS_RAY)
        self._pid = 0  # warn once
        warnings.warn(
            'This worker imports Ray, but runs outside it. To use Ray here, pass launcher="ray".',
            stacklevel=1,
        )


class _ImportReporter:
    """An import hook, which names each installed module to the importer as its import begins."""

    def __init__(self, descriptor: int | None) -> None:
        self._descriptor, self._pid = descriptor, os.getpid()
        self._asked_for: list[str] = []
        self.phase = Phase(0)

    def find_spec(self, name: str, *_: Any) -> None:
        self.flush()
        # Later, the user's code may have prepared for the import, and nothing could start over.
        if Phase.STARTING in self.phase or name.startswith(("torch.", "distrain.")):
            self._asked_for.append(name)

    def flush(self) -> None:
        """Only now does it show whether a module was imported, or was only looked up."""
        names, self._asked_for = self._asked_for, []
        if self._descriptor is None or os.getpid() != self._pid:
            return
        for name in filter(is_installed, names):
            with contextlib.suppress(OSError):  # a full pipe must not hold up the worker
                os.write(self._descriptor, os.fsencode(name) + b"\n")


def main(descriptors: list[int], preimports: Preimports, reports: int | None) -> NoReturn:
    requests, probes = (socket.socket(fileno=descriptor) for descriptor in descriptors[:2])
    for link in (requests, probes):
        link.set_inheritable(False)
        os.register_at_fork(after_in_child=link.close)
    for descriptor, standard in zip(descriptors[2:], (1, 2), strict=True):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    if (first := receive(requests)) is None or first.content is None:
        _exit()
    slot, variables, environment = unpack(first.content)
    preimports.hand_over(variables, environment.import_paths)
    environment.enter()
    np.random.seed()  # or all workers would share the server's streams
    torch.default_generator.seed()
    explain_breakpoints()
    server = WorkerServer(WorkerAgent(NODE_ID, "127.0.0.1", slot), SERIALIZER)
    threading.Thread(target=_answer_probes, args=(server, probes), daemon=True).start()
    detector, reporter = _RayDetector(), _ImportReporter(reports if slot == 0 else None)
    sys.meta_path[:0] = detector, reporter
    while (message := receive(requests)) is not None and message.content is not None:
        detector.phase = reporter.phase = phase = Phase(message.argument)
        guard = preimports.guard(lambda: os._exit(EXIT_STALE_IMPORTS))
        with guard if Phase.STARTING in phase else contextlib.nullcontext():
            answer = server.serve(message.content)
        reporter.flush()
        send(requests, message.number, content=SharedFile(answer))
        del message, answer  # each may hold a whole state
    _exit()


def _answer_probes(server: WorkerServer, probes: socket.socket) -> None:
    try:
        while (message := receive(probes)) is not None:
            answer = server.probe(Probe(message.argument))
            send(probes, message.number, content=SharedFile(SERIALIZER.dumps(answer)))
    finally:
        _exit()


def _exit() -> NoReturn:
    """The driver has closed its end or has died. Loader processes go too."""
    os.killpg(0, signal.SIGKILL)
    raise AssertionError
