"""Start a private Ray while the ``distrain`` command is still importing.

Ray's start mostly waits for other processes, and the imports use one core. This module itself must
import neither torch nor Ray.
"""

import contextlib
import gc
import importlib
import os
import re
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from distrain.sweeps.run import signals

if TYPE_CHECKING:
    from distrain.runtime.launchers.ray.cluster import RayLease

# None imports Ray, so the two threads cannot meet in a cycle of imports.
_LIBRARIES = ("torch", "pyarrow.dataset", "pandas")
# Libraries set these when they are imported, and so again in each worker.
_SET_BY_IMPORTS = re.compile(r"(KMP|TORCHINDUCTOR|PROTOCOL_BUFFERS|RAY_CLIENT_MODE).*")

_early: list[tuple["RayLease", dict[str, str]]] = []  # with the environment that it has inherited


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Imports leave no garbage, and looking for some takes a tenth of their time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def early_ray(address: str | None) -> Iterator[None]:
    """For a process that does nothing else, since it also freezes what has been imported."""
    with signals.ending_cleanly():
        try:
            with collector_paused():
                if not (address or os.environ.get("RAY_ADDRESS")):
                    _start_beside_imports()
                for module in ("commands", "search"):
                    importlib.import_module(f"distrain.sweeps.run.{module}")
                gc.freeze()
            yield
        finally:
            _release()


def drop_unless_it_fits(min_cpus: float) -> None:
    """The file was not read yet. It may need more CPUs, or its creators may have set variables."""
    if _early:
        import ray

        if _early[0][1] != _environment() or ray.cluster_resources().get("CPU", 0) < min_cpus:
            _release()


def _start_beside_imports() -> None:
    """Ray stays in the main thread, to which it ties its signals and its processes' lives."""
    from distrain.runtime.launchers.ray.cluster import RayLease

    thread, environment = threading.Thread(target=_import_libraries), _environment()
    thread.start()
    try:
        with signals.shielding_children():
            _early.append((RayLease(), environment))
    finally:
        thread.join()


def _import_libraries() -> None:
    for name in _LIBRARIES:
        with contextlib.suppress(Exception):  # the main thread meets it again, and reports it
            importlib.import_module(name)


def _environment() -> dict[str, str]:
    return {name: text for name, text in os.environ.items() if not _SET_BY_IMPORTS.fullmatch(name)}


def _release() -> None:
    while _early:
        _early.pop()[0].release()
