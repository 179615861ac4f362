"""Import installed libraries before workers are forked, where no worker could tell.

Three things could show it. The import may do more than define its modules, which ``add`` looks
for. What it has depended on may have changed since, which ``adopt`` looks for. And the user's code
may prepare for an import that it takes to be still ahead, which ``guard`` notices.
"""

import contextlib
import functools
import gc
import importlib
import importlib.machinery
import mmap
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from distrain.runtime.environment import is_local
from distrain.runtime.launchers.local import bindings
from distrain.runtime.launchers.local.bindings import Bindings, home_of, members_of, package_of
from distrain.session.reuse import existing_parameters

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
# With this, torch counts GPUs through NVML, and does not start CUDA, which a fork could not use.
COUNT_GPUS_BY_NVML = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
_OPENED_BY_NVML = re.compile(r"/dev/nvidia(ctl|\d+|-caps/.*)")  # CUDA also opens nvidia-uvm
_ALLOCATOR_THREAD = "jemalloc_bg_thd"  # pyarrow's, and so pandas's. jemalloc prepares for forks.
_FOR_REPORTS = ("sys", "logging", "warnings", "traceback", "inspect")  # many libraries patch these
_Environ: Any = type(os.environ)


class Conditions(NamedTuple):
    """What a trainer's workers would import under."""

    variables: dict[str, str]
    import_paths: tuple[str, ...]
    own_imports: frozenset[str]  # modules that the workers must import themselves


class Preimports:
    """Owns the modules that this process has imported for workers, and what they depended on."""

    def __init__(self) -> None:
        self.set_variables: dict[str, str] = {}  # by the imports, as are these paths
        self.added_paths: list[str] = []
        self._conditions = Conditions({}, (), frozenset())
        self._modules: set[str] = set()
        self._origins: dict[str, str | None] = {}  # of the top-level ones
        self._stamps: dict[str, tuple[int, int] | None] = {}  # of files and their folders
        self._read_variables: set[str] = set()
        self._has_listed_variables = False
        self._copied: Bindings | None = Bindings()  # None while it is out of date

    def add(self, name: str) -> bool:
        """Import a module. After False, no worker may be forked from this process."""
        if name in sys.modules:
            return True
        functions = bindings.all_functions()
        state, threads, known = _process_state(), _threads(), set(sys.modules)
        gc.disable()
        self._import(name)
        has_weights = bool(existing_parameters())  # a worker could not find them after the freeze
        gc.freeze()  # or the collector would copy each page of this process into each worker
        gc.enable()
        new = [module for module in list(sys.modules) if module not in known]
        files = {module: path for module in new if (path := file_of(module))}
        patches = [
            patch
            for patch in functions.changed()
            if patch.package not in (package_of(name), home_of(patch.value), *_FOR_REPORTS)
        ]
        functions.extend(bindings.functions_and_methods(new))
        self._modules.update(new)
        self._origins |= {module: _origin(module) for module in new if "." not in module}
        # A folder changes when pip installs a package there, which a library may have looked for.
        folders = [path for path in sys.path if not is_local(path + os.sep)]
        self._stamps = {path: _stamp(path) for path in (*files.values(), *folders)} | self._stamps
        self._copied = None
        if patches or has_weights or not all(map(is_installed, files)):
            return False
        return not _has_started(threads) and _process_state() == state

    def adopt(self, conditions: Conditions) -> bool:
        """Go on under these conditions, unless the imports so far would have gone otherwise."""
        old, new = _comparable(self._conditions.variables), _comparable(conditions.variables)
        changed = {name for name, _ in old.items() ^ new.items()}
        changed -= {name for name, value in self.set_variables.items() if new.get(name) == value}
        self._conditions = conditions
        os.environ.clear()
        os.environ.update(conditions.variables | self.set_variables | COUNT_GPUS_BY_NVML)
        sys.path[:] = self.import_paths(conditions.import_paths)
        importlib.invalidate_caches()
        if (
            not conditions.own_imports.isdisjoint(self._modules)
            or any(map(self._has_read, changed))
            or any(_stamp(path) != stamp for path, stamp in self._stamps.items())
            or self._is_shadowed()
        ):
            return False
        if self._copied is None:
            self._copied = Bindings(bindings.copied_by(self._modules))
            self._copied.extend(
                bindings.Binding(name, sys.modules, name, sys.modules.get(name))
                for name in self._origins
            )
            gc.freeze()
        return True

    def import_paths(self, given: Iterable[str]) -> list[str]:
        return [*(path for path in self.added_paths if path not in given), *given]

    @contextlib.contextmanager
    def guard(self, on_stale: Callable[[], Any]) -> Iterator[None]:
        """In a worker: call this if the code inside does what should have come before an import."""
        read, paths = self._read_variables, list(sys.path)

        class Guarded(_Environ):
            def __setitem__(self, name: str, value: str) -> None:
                if name in read and self.get(name) != value:
                    on_stale()  # at once, before a download goes to the wrong folder
                super().__setitem__(name, value)

            def __delitem__(self, name: str) -> None:
                if name in read and name in self:
                    on_stale()
                super().__delitem__(name)

        with _environ_as(Guarded):
            yield
        if (self._copied and self._copied.changed()) or (sys.path != paths and self._is_shadowed()):
            on_stale()

    def _import(self, name: str) -> None:
        variables, paths, owner = dict(os.environ), list(sys.path), self

        class Recorded(_Environ):
            def __getitem__(self, name: str) -> Any:
                owner._read_variables.add(name)
                return super().__getitem__(name)

            def __iter__(self) -> Any:
                owner._has_listed_variables = True
                return super().__iter__()

        # A worker also reports the optional imports that a library has tried in vain.
        with _environ_as(Recorded), contextlib.suppress(ImportError):
            importlib.import_module(name)
        self.set_variables |= dict(os.environ.items() - variables.items())
        self.added_paths += [path for path in sys.path if path not in paths]

    def _has_read(self, variable: str) -> bool:
        if self._has_listed_variables or variable in self._read_variables:
            return True
        # Python does not see a getenv in compiled code, but that code holds the name.
        compiled = [path for path in self._stamps if path.endswith(".so")]
        return any(_holds(path, variable) for path in _libraries_beside(compiled))

    def _is_shadowed(self) -> bool:
        """Whether ``import`` would now find another package of the same name, or none."""
        return any(_origin(name) != origin for name, origin in self._origins.items())


def file_of(module: str) -> str | None:
    path = members_of(module).get("__file__")
    return path if isinstance(path, str) else None


def is_installed(module: str) -> bool:
    """Not so for an editable install, whose files are as likely to be edited as the script."""
    path = file_of(module)
    return path is not None and (package_of(module) == "distrain" or not is_local(path))


def _comparable(variables: dict[str, str]) -> dict[str, str]:
    """Without starting CUDA, an import can only count the GPUs. pytest names each test in one."""
    gpus = variables.get(VISIBLE_GPUS)
    count = {VISIBLE_GPUS: str(gpus.count(","))} if gpus else {}
    return variables | count | {"PYTEST_CURRENT_TEST": ""}


@contextlib.contextmanager
def _environ_as(subclass: type) -> Iterator[None]:
    os.environ.__class__ = subclass  # libraries hold the object itself, so it cannot be replaced
    try:
        yield
    finally:
        os.environ.__class__ = _Environ


def _origin(package: str) -> str | None:
    spec = importlib.machinery.PathFinder.find_spec(package)
    return spec.origin if spec else None


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _libraries_beside(extensions: list[str]) -> set[str]:
    """The loaded libraries of their packages, which wheels keep in NAME or in NAME.libs."""
    lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    loaded = {line[line.index("/") :] for line in lines if "/" in line and ".so" in line}
    roots = [os.path.join(folder, "") for folder in sys.path]
    packages = {
        root + path.removeprefix(root).split(os.sep)[0]
        for path in extensions
        for root in roots
        if path.startswith(root)
    }
    prefixes = tuple(map(os.path.realpath, packages))
    return {path for path in loaded if path.startswith(prefixes) and os.path.isfile(path)}


@functools.cache
def _holds(path: str, text: str) -> bool:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(os.fsencode(text) + b"\0") >= 0


def _process_state() -> tuple[Any, ...]:
    """What must not pass to a worker that would not have imported the module, or not yet.

    ``random`` is not among it, since a worker's own imports leave that as it was.
    """
    return (
        torch.get_rng_state().numpy().tobytes(),
        [np.asarray(part).tobytes() for part in np.random.get_state()],
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.get_num_threads(),
        torch.get_float32_matmul_precision(),
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cudnn.benchmark,
        torch.backends.cudnn.deterministic,
        torch.backends.cudnn.allow_tf32,
        torch.cuda.is_initialized(),
        np.geterr(),
        os.getcwd(),
        [signal.getsignal(number) for number in signal.Signals],
        _open_files(),  # all workers would share one
    )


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
