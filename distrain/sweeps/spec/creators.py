"""Find the creators that a sweep names, in a file or in a module."""

import contextlib
import importlib
import importlib.util
import os
import sys
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from distrain.errors import ArgumentError, did_you_mean
from distrain.runtime.environment import is_local
from distrain.sweeps.spec.documents import missing_file

REQUIRED = ("model_creator", "data_creator", "optimizer_creator")
_NAMES = (
    *REQUIRED,
    "loss_creator",
    "scheduler_creator",
    "metrics_creator",
    "training_operator_cls",
    "initialization_hook",
    "after_epoch",
    "test_creator",
)


@contextlib.contextmanager
def loaded(reference: Any, directory: Path) -> Iterator[dict[str, Any]]:
    """The trainer's keywords, ``after_epoch`` and ``test_creator``, in ``directory``.

    Modules from there are unloaded afterwards, since the next sweep may have its own parts.py.
    """
    paths, modules = list(sys.path), set(sys.modules)
    sys.path.insert(0, str(directory))
    importlib.invalidate_caches()
    try:
        with contextlib.chdir(directory):
            yield _keywords(_members(reference, directory))
    finally:
        added = [Path(path) for path in sys.path if path not in paths] + [directory]
        sys.path[:] = paths
        for name in sys.modules.keys() - modules:
            members = vars(sys.modules[name]) if type(sys.modules[name]) is ModuleType else {}
            file = members.get("__file__") or ""
            is_own = is_local(file) and any(map(Path(file).is_relative_to, added))
            if is_own and name.partition(".")[0] != "distrain":
                del sys.modules[name]


def _members(reference: Any, directory: Path) -> Mapping[str, Any]:
    if isinstance(reference, Mapping):
        return {"trainer_keywords": reference, **reference}
    if isinstance(reference, ModuleType):
        return vars(reference)
    path = directory / os.path.expanduser(reference)
    is_module = all(map(str.isidentifier, str(reference).split("."))) and path.suffix != ".py"
    if not is_module and not path.is_file():
        raise missing_file(path)
    try:
        return vars(importlib.import_module(str(reference)) if is_module else _import_file(path))
    except Exception as error:
        absent = error.name if isinstance(error, ModuleNotFoundError) else None
        if is_module and absent and f"{reference}.".startswith(f"{absent}."):
            hint = did_you_mean(f"{reference}.py", [file.name for file in directory.glob("*.py")])
            raise ArgumentError(f"there is no module `{reference}`.{hint}") from None
        raise ArgumentError(f"{reference} raised {type(error).__name__}: {error}") from error


def _import_file(path: Path) -> ModuleType:
    """Under the name that it has in its package, so that its own imports work."""
    root, names = path.resolve().parent, [path.stem]
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root, names = root.parent, [root.name, *names]
    sys.path[:0] = [str(root)] if len(names) == 1 else [str(root), str(path.resolve().parent)]
    name = ".".join(names)
    with contextlib.suppress(ModuleNotFoundError, ValueError):
        found = importlib.util.find_spec(name) if path.stem.isidentifier() else None
        name = name if found and Path(found.origin or "").resolve() == path.resolve() else ""
    if name and path.stem.isidentifier():
        return importlib.import_module(name)
    # Its name is taken or invalid, so workers cannot import it: it is pickled by value.
    spec = importlib.util.spec_from_file_location(f"creators_{uuid.uuid4().hex}", path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)
    if "ray" in sys.modules:  # it has a cloudpickle of its own
        importlib.import_module("ray.cloudpickle").register_pickle_by_value(module)
    return module


def _keywords(members: Mapping[str, Any]) -> dict[str, Any]:
    keywords = {name: members[name] for name in _NAMES if name in members}
    keywords |= members.get("trainer_keywords", {})
    others = [name for name in members if name not in _NAMES]
    for name in REQUIRED:
        if name not in keywords:
            raise ArgumentError(f"it defines no `{name}`.{did_you_mean(name, others, 'Is it')}")
    for name in others:  # a misspelt scheduler_creator would train without it, in silence
        absent = [known for known in _NAMES if known not in keywords]
        if hint := did_you_mean(name, absent, cutoff=0.93):
            raise ArgumentError(f"it defines `{name}`, which nothing uses.{hint}")
    return keywords
