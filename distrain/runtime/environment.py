"""What lets a relative path or a local module mean the same on a worker as in the script."""

import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

from distrain.runtime.torch_flags import Flags, current_flags, set_flags

_MAX_FILE_BYTES = 2**20
_MAX_TOTAL_BYTES = 2**22
_STDLIB = sysconfig.get_path("stdlib") + os.sep


class _Source(NamedTuple):
    path: str  # empty for a package that has no __init__.py
    code: bytes
    is_package: bool


@dataclass(frozen=True)
class DriverEnvironment:
    """The script's working directory, import paths and torch flags, and its own modules."""

    directory: str
    import_paths: tuple[str, ...]
    sources: dict[str, _Source]  # of the local modules, since another node may not have them
    flags: Flags | None = None  # an experiment that an earlier release has stored has none

    @classmethod
    def here(cls) -> "DriverEnvironment":
        paths = tuple(map(os.path.abspath, sys.path))
        return cls(os.getcwd(), paths, _local_sources() | _importer.sources, current_flags())

    def enter(self) -> None:
        set_flags(self.flags or {})
        if os.path.isdir(self.directory):
            os.chdir(self.directory)
        sys.path += [path for path in self.import_paths if path not in sys.path]
        _importer.sources |= self.sources
        if _importer not in sys.meta_path:
            sys.meta_path.insert(0, _importer)


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Takes the script's own file if it is here, else the node's module, else the sent copy."""

    def __init__(self) -> None:
        self.sources: dict[str, _Source] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> Any:
        if (source := self.sources.get(name)) is None:
            return None
        if os.path.isfile(source.path):
            return importlib.util.spec_from_file_location(name, source.path)
        return importlib.machinery.PathFinder.find_spec(name, path) or (
            importlib.util.spec_from_loader(name, self, is_package=source.is_package)
        )

    def exec_module(self, module: ModuleType) -> None:
        source = self.sources[module.__name__]
        module.__file__ = source.path or None
        exec(compile(source.code, source.path, "exec"), vars(module))


_importer = _Importer()


def is_local(path: str) -> bool:
    """Whether a file is the user's own, and neither Python's nor an installed package's."""
    folders = set(path.split(os.sep))
    is_installed = folders & {"site-packages", "dist-packages"}
    return not is_installed and not path.startswith(_STDLIB)


def _local_sources() -> dict[str, _Source]:
    sources: dict[str, _Source] = {}
    room = _MAX_TOTAL_BYTES
    for name, module in list(sys.modules.items()):
        # Not getattr, which a lazy module answers by importing.
        members = vars(module) if type(module) is ModuleType else {}
        path = members.get("__file__")
        if name.partition(".")[0] in ("__main__", "__mp_main__", "distrain"):
            continue
        if not (isinstance(path, str) and path.endswith(".py") and is_local(path)):
            continue
        if os.path.isfile(path) and os.path.getsize(path) <= min(room, _MAX_FILE_BYTES):
            with open(path, "rb") as file:
                sources[name] = _Source(os.path.abspath(path), file.read(), "__path__" in members)
            room -= len(sources[name].code)
    for name in list(sources):
        while name := name.rpartition(".")[0]:
            if getattr(sys.modules.get(name), "__file__", None) is None:
                sources.setdefault(name, _Source("", b"", True))
    return sources
