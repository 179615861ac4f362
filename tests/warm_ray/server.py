"""Imports torch, and then forks a worker of Ray for each connection. It leaves Ray unimported."""

import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import sys
from contextlib import suppress


def serve(listener):
    """Returns only in a fork, with its request. Each side of a connection ends the other."""
    links = {}  # by pid
    while True:
        ready = select.select([sys.stdin, listener, *links.values()], [], [], 0.05)[0]
        for pid, link in list(links.items()):
            if link in ready or sys.stdin in ready:
                os.kill(pid, signal.SIGKILL)
            has_ended, status = os.waitpid(pid, os.WNOHANG)
            if has_ended:
                with links.pop(pid), suppress(OSError):
                    link.send(bytes([os.waitstatus_to_exitcode(status) % 256]))
        if sys.stdin in ready:
            os._exit(0)
        if listener in ready:
            link = listener.accept()[0]
            try:
                streams = socket.recv_fds(link, 1, 2)[1]
                with link.makefile("rb") as file:
                    request = marshal.load(file)
            except (OSError, EOFError):  # Ray has changed its mind
                link.close()
                continue
            if (pid := os.fork()) == 0:
                for own in (listener, link, *links.values()):
                    own.close()
                return streams, *request
            links[pid] = link
            for stream in streams:
                os.close(stream)


def main():
    gc.disable()
    import numpy as np
    import torch

    from distrain.runtime.launchers.local.fork_server import preload

    for name in ("pandas", "pyarrow.dataset", "pytest"):  # for Tune, and for the tests' modules
        importlib.import_module(name)
    preload()
    streams, arguments, paths, variables, folder = serve(socket.socket(fileno=int(sys.argv[1])))
    os.setpgid(0, 0)  # Ray kills a worker's whole group
    for standard, stream in enumerate([os.open(os.devnull, os.O_RDONLY), *streams]):
        os.dup2(stream, standard)
        os.close(stream)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    sys.argv[:], sys.path[:] = arguments, [os.path.dirname(arguments[0]), *paths]
    for name in [name for name in sys.modules if name.partition(".")[0] == "tests"]:
        del sys.modules[name]  # a worker must find these as it would the user's modules
    np.random.seed()
    torch.default_generator.seed()
    runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    main()
