"""Keep a library's first import from moving the generators that are seeded for the user's code.

rich draws a number when it is imported, and scikit-learn imports rich. A creator that imports one
and then shuffles would give another order in a process that has imported it before.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

import torch

from distrain.distributed.rng import globals_preserved
from distrain.runtime.environment import is_local

_is_active = ContextVar("is_active", default=False)


@contextmanager
def imports_draw_nothing() -> Iterator[None]:
    if _finder not in sys.meta_path and PathFinder in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _finder)
    token = _is_active.set(True)
    try:
        yield
    finally:
        _is_active.reset(token)


class _Finder:
    """An import hook, which finds what Python's own would."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if _is_active.get() else None
        if spec and type(spec.loader) is SourceFileLoader and not is_local(spec.loader.path):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        token = _is_active.set(False)  # this covers what it imports
        try:
            with globals_preserved(torch.device("cpu")):
                super().exec_module(module)
        finally:
            _is_active.reset(token)


_finder = _Finder()
