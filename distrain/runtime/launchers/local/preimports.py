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
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from distrain.runtime.environment import is_local
from distrain.runtime.launchers.local import bindings
from distrain.runtime.launchers.local.bindings import Bindings, members_of, package_of
from distrain.runtime.launchers.local.side_effects import (
    SideEffects,
    cuda_forbidden,
    unseeded_generators,
)
from distrain.runtime.torch_flags import Flags, set_flags

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
# With this, torch counts GPUs through NVML, and does not start CUDA, which a fork could not use.
COUNT_GPUS_BY_NVML = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
# distrain and torch set these as a worker starts. They are torch's, which every worker has loaded.
_SET_FOR_TORCH = ("TORCH", "GLOO_", "NCCL_", "CUDA_", "CUBLAS_", "TRITON_", "KMP_")
_Environ: Any = type(os.environ)


class Conditions(NamedTuple):
    """What a trainer's workers would import under."""

    variables: dict[str, str]
    import_paths: tuple[str, ...]
    directory: str
    flags: Flags
    own_imports: frozenset[str]  # modules that the workers must import themselves


class Preimports:
    """Owns the modules that this process has imported for workers, and what they depended on."""

    def __init__(self) -> None:
        self._set_variables: dict[str, str] = {}  # by the imports, as are these paths
        self._added_paths: list[str] = []
        self._unseeded: list[random.Random] = []
        self._conditions = Conditions({}, (), "", {}, frozenset())
        self._modules: set[str] = set()
        self._origins: dict[str, str | None] = {}  # of the top-level ones
        self._stamps: dict[str, tuple[int, int] | None] = {}  # of files and their folders
        self._read_variables: set[str] = set()
        self._has_listed_variables = False
        self._copied: Bindings | None = Bindings()  # None while it is out of date

    def add(self, name: str) -> str | None:
        """Import a module. If that says what it does wrong, no worker may be forked from here."""
        if name in sys.modules:
            return None
        effects, known = SideEffects(package_of(name)), set(sys.modules)
        gc.disable()
        self._import(name)
        objection = effects.first()
        gc.freeze()  # or the collector would copy each page of this process into each worker
        gc.enable()
        self._note(new := [module for module in list(sys.modules) if module not in known])
        own = (f"imports {each}" for each in new if file_of(each) and not is_installed(each))
        return objection or next(own, None)

    def adopt(self, conditions: Conditions) -> bool:
        """Go on under these conditions, unless the imports so far would have gone otherwise."""
        old, new = _comparable(self._conditions.variables), _comparable(conditions.variables)
        changed = {name for name, _ in old.items() ^ new.items()}
        changed -= {name for name, value in self._set_variables.items() if new.get(name) == value}
        before, self._conditions = self._conditions, conditions
        if self._modules and (before.directory, before.flags) != (
            conditions.directory,
            conditions.flags,
        ):
            return False
        self._enter(conditions.variables | COUNT_GPUS_BY_NVML, conditions.import_paths)
        os.chdir(conditions.directory)
        set_flags(conditions.flags)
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

    def hand_over(self, variables: dict[str, str], import_paths: Sequence[str]) -> None:
        """In a new worker: take on its own environment, and its own entropy."""
        self._enter(variables, import_paths)
        for generator in self._unseeded:
            generator.seed()

    @contextlib.contextmanager
    def guard(self, on_stale: Callable[[], Any]) -> Iterator[None]:
        """In a worker: call this if the code inside does what should have come before an import."""
        paths = list(sys.path)

        def comes_too_late(name: str) -> bool:
            is_torchs = name.startswith(_SET_FOR_TORCH)
            return name in self._read_variables if is_torchs else self._has_read(name)

        class Guarded(_Environ):
            def __setitem__(self, name: str, value: str) -> None:
                if self.get(name) != value and comes_too_late(name):
                    on_stale()  # at once, before a download goes to the wrong folder
                super().__setitem__(name, value)

            def __delitem__(self, name: str) -> None:
                if name in self and comes_too_late(name):
                    on_stale()
                super().__delitem__(name)

        with _environ_as(Guarded):
            yield
        if (self._copied and self._copied.changed()) or (sys.path != paths and self._is_shadowed()):
            on_stale()

    def _enter(self, variables: dict[str, str], import_paths: Sequence[str]) -> None:
        os.environ.clear()
        os.environ.update(self._set_variables | variables)
        sys.path[:] = [*(p for p in self._added_paths if p not in import_paths), *import_paths]

    def _note(self, modules: list[str]) -> None:
        bindings.all_functions().extend(bindings.functions_and_methods(modules))
        self._modules.update(modules)
        self._origins |= {module: _origin(module) for module in modules if "." not in module}
        # A folder changes when pip installs a package there, which a library may have looked for.
        folders = [path for path in sys.path if not is_local(path + os.sep)]
        paths = [*filter(None, map(file_of, modules)), *folders]
        self._stamps = {path: _stamp(path) for path in paths} | self._stamps
        self._copied = None

    def _import(self, name: str) -> None:
        variables, paths, owner = dict(os.environ), list(sys.path), self

        class Recorded(_Environ):
            def __getitem__(self, name: str) -> Any:
                owner._read_variables.add(name)
                return super().__getitem__(name)

            def __iter__(self) -> Any:
                owner._has_listed_variables = True
                return super().__iter__()

        with (
            _environ_as(Recorded),
            unseeded_generators(self._unseeded),
            cuda_forbidden(),
            contextlib.suppress(ImportError),  # workers also report optional imports that failed
        ):
            importlib.import_module(name)
        self._set_variables |= dict(os.environ.items() - variables.items())
        self._read_variables.update(self._set_variables)
        self._added_paths += [path for path in sys.path if path not in paths]

    def _has_read(self, variable: str) -> bool:
        if self._has_listed_variables or variable in self._read_variables:
            return True
        # Python does not see a getenv in compiled code, but that code holds the name.
        compiled = [path for path in self._stamps if path.endswith(".so")]
        return bool(compiled) and any(
            _holds(path, variable) for path in _libraries_beside(compiled)
        )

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
