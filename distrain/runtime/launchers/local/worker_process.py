"""The life of a forked worker: take on the driver's environment, then serve its requests."""

import os
import signal
import socket
import sys
import threading
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from distrain.runtime.agent import Probe, WorkerAgent, WorkerServer
from distrain.runtime.environment import DriverEnvironment
from distrain.runtime.launchers.local.messages import SERIALIZER, SharedFile, receive, send
from distrain.runtime.serialization import unpack

NUM_DESCRIPTORS = 4  # requests, probes, stdout, stderr
NODE_ID = "local"
EXIT_NEEDS_RAY = 97


class Startup(NamedTuple):
    """The first message."""

    slot: int
    variables: dict[str, str]
    environment: DriverEnvironment


class _RayDetector:
    """An import hook that ends the worker before the user's code can start a Ray of its own."""

    is_on = False

    def find_spec(self, name: str, *_: Any) -> None:
        # Not for "ray" itself, which libraries look up only to see whether it is installed.
        if self.is_on and name.startswith("ray."):
            os._exit(EXIT_NEEDS_RAY)


def main(descriptors: list[int]) -> NoReturn:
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
    os.environ.clear()
    os.environ.update(variables)
    environment.enter()
    np.random.seed()  # or all workers would share the server's streams
    torch.default_generator.seed()
    server = WorkerServer(WorkerAgent(NODE_ID, "127.0.0.1", slot), SERIALIZER)
    threading.Thread(target=_answer_probes, args=(server, probes), daemon=True).start()
    sys.meta_path.insert(0, detector := _RayDetector())
    while (message := receive(requests)) is not None and message.content is not None:
        detector.is_on = bool(message.code)
        send(requests, content=SharedFile(server.serve(message.content)))
        del message  # it may map a whole state
    _exit()


def _answer_probes(server: WorkerServer, probes: socket.socket) -> None:
    try:
        while (message := receive(probes)) is not None:
            send(probes, content=SharedFile(SERIALIZER.dumps(server.probe(Probe(message.code)))))
    finally:
        _exit()


def _exit() -> NoReturn:
    """The driver has closed its end or has died. Loader processes go too."""
    os.killpg(0, signal.SIGKILL)
    raise AssertionError
