"""What an import has done beyond defining its modules, and must not pass on to a fork."""

import contextlib
import gc
import os
import random
import re
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from distrain.runtime.launchers.local.bindings import all_functions, home_of
from distrain.runtime.torch_flags import current_flags

_OPENED_BY_NVML = re.compile(r"/dev/nvidia(ctl|\d+|-caps/.*)")  # CUDA also opens nvidia-uvm
_ALLOCATOR_THREAD = "jemalloc_bg_thd"  # pyarrow's, and so pandas's. jemalloc prepares for forks.
_FOR_REPORTS = ("sys", "logging", "warnings", "traceback", "inspect")  # many libraries patch these
_MAX_CHOSEN_SEED = 2**64  # a larger one has probably come from the system


class SideEffects:
    """Made before the import of a package's module, and asked after it."""

    def __init__(self, package: str) -> None:
        self._package, self._state, self._threads = package, _process_state(), _threads()
        self._variables, self._functions = dict(os.environ), all_functions()

    def first(self) -> str | None:
        """Call it before the new objects are frozen."""
        state = _process_state()
        for name in state:
            if state[name] != self._state[name]:
                return f"changes {name}"
        for name, value in self._variables.items():
            if os.environ.get(name) != value:
                return f"overrides {name}"
        for patch in self._functions.changed():
            if patch.package not in (self._package, home_of(patch.value), *_FOR_REPORTS):
                return f"patches {patch.name} of {patch.package}"
        for new in gc.get_objects():
            if issubclass(type(new), torch.nn.Parameter):  # a worker could not find a frozen one
                return "makes weights"
            if issubclass(type(new), np.random.BitGenerator) and _is_unseeded(new):
                return "makes a generator that all workers would share"
        return "starts a thread" if _has_started(self._threads) else None


@contextlib.contextmanager
def unseeded_generators(found: list[random.Random]) -> Iterator[None]:
    """Collect those of ``random`` that are seeded from the system meanwhile."""
    seed = random.Random.seed

    def noting(self: random.Random, a: Any = None, *args: Any, **keywords: Any) -> None:
        found[:] = [other for other in found if other is not self] + [self] * (a is None)
        seed(self, a, *args, **keywords)

    with _replaced(random.Random, "seed", noting):
        yield


@contextlib.contextmanager
def cuda_forbidden() -> Iterator[None]:
    """End this process before it takes memory on a GPU that a worker is training on."""
    start, pid = torch.cuda._lazy_init, os.getpid()

    def exit_here() -> None:  # a module may keep it, and call it later in a worker
        return os._exit(0) if os.getpid() == pid else start()

    with _replaced(torch.cuda, "_lazy_init", exit_here):
        yield


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _is_unseeded(generator: Any) -> bool:
    entropy = getattr(generator.seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy > _MAX_CHOSEN_SEED


def _process_state() -> dict[str, Any]:
    """``random`` is not among it: rich draws a number that is of no matter, and many import it."""
    return {
        "torch's generator": torch.get_rng_state().numpy().tobytes(),
        "NumPy's generator": [np.asarray(part).tobytes() for part in np.random.get_state()],
        "torch's flags": (current_flags(), torch.get_default_device(), torch.is_grad_enabled()),
        "torch's threads": torch.get_num_threads(),
        "torch's methods": (len(vars(torch.Tensor)), len(vars(torch.nn.Module))),
        "NumPy's errors": np.geterr(),
        "the directory": os.getcwd(),
        "signal handlers": [signal.getsignal(number) for number in signal.Signals],
        "the open files": _open_files(),  # all workers would share one
    }


def _open_files() -> list[str]:
    links = (os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.is_symlink())
    return sorted(link for link in links if not _OPENED_BY_NVML.fullmatch(link))


def _threads() -> set[Path]:
    return set(Path("/proc/self/task").iterdir())


def _has_started(earlier: set[Path]) -> bool:
    """A fork has no copy of a thread, so what waits for one hangs, as OpenMP does."""
    if _threads() <= earlier:
        return False
    if (pid := os.fork()) == 0:  # OpenBLAS ends its threads before a fork, and starts them anew
        os._exit(0)
    os.waitpid(pid, 0)
    names = {(thread / "comm").read_text().strip() for thread in _threads() - earlier}
    return bool(names - {_ALLOCATOR_THREAD})
