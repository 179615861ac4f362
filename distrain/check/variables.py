"""Find the values that the user's code can reach, wherever they are kept, and set them.

They are only suspects. One is blamed if giving it another run's value makes the runs agree.
"""

import functools
import inspect
import itertools
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from distrain.config_reads import TrackedConfig
from distrain.optimizers import is_scheduler
from distrain.runtime.environment import is_local
from distrain.session.session import Session
from distrain.state.digest import content_digest

GLOBAL = "global"

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_SCALARS = (int, float, complex, str, bytes, type(None), np.generic)
_CONTAINERS = (list, tuple, set, frozenset, deque, dict)
_OPENED = (nn.Module, Optimizer, DataLoader, Dataset, Sampler)  # though a library defines them
_ITERATORS: tuple[type, ...] = (itertools.count, itertools.cycle, type(iter([])), type(iter(())))
_SKIPPED = ("config", "timers", "training", "param_groups", "state", "defaults")
_PACKAGE = str(Path(__file__).parents[1]) + "/"
_MAX_DEPTH, _MAX_PARTS, _MAX_ITEMS, _MAX_BYTES = 8, 64, 10_000, 2**22


class Variable(NamedTuple):
    owner: str  # GLOBAL, or "operator", "model", "loss", "optimizer", "scheduler" or "data"
    is_generator: bool
    checksum: int
    pickled: bytes


Variables = dict[str, Variable]  # by the expression that names it


class _Place(NamedTuple):
    name: str
    owner: str
    value: Any
    assign: Callable[[Any], None] | None


def capture(session: Session) -> Variables:
    found = {}
    for name, owner, value, _ in _values(session):
        with suppress(Exception):  # an object's own __reduce__ may raise anything
            plain = value.get_state() if isinstance(value, torch.Generator) else value
            is_generator = isinstance(value, _GENERATORS)
            found[name] = Variable(owner, is_generator, content_digest(plain), pickle.dumps(plain))
    return found


def assign(session: Session, variables: Variables) -> None:
    """In place where that can be done, since other code may hold the same object."""
    for name, _, old, replace in list(_values(session)):
        if name not in variables:
            continue
        new = pickle.loads(variables[name].pickled)
        if isinstance(old, torch.Generator):
            old.set_state(new)
        elif isinstance(old, np.random.RandomState):
            old.set_state(new.get_state())
        elif isinstance(old, np.random.Generator):
            old.bit_generator.state = new.bit_generator.state
        elif isinstance(old, random.Random):
            old.setstate(new.getstate())
        elif isinstance(old, list | deque | dict | set) and type(old) is type(new):
            old.clear()
            old.extend(new) if isinstance(old, list | deque) else old.update(new)
        elif isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape:
            old.detach().copy_(new.detach())
        elif replace is not None:
            replace(new)


def differing(first: Variables, second: Variables) -> list[str]:
    """Of the first's, those that the second lacks or has another value for."""
    return [k for k, v in first.items() if k not in second or second[k].checksum != v.checksum]


def _values(session: Session) -> Iterator[_Place]:
    """Breadth first, so that each gets its shortest name."""
    level, seen = _roots(session), set[Any]()
    held = []  # so that no id is used twice
    for _ in range(_MAX_DEPTH):
        parts = []
        for place in level:
            is_shared = not isinstance(place.value, (*_SCALARS, tuple))
            key = id(place.value) if is_shared else place.name
            if key in seen or isinstance(place.value, TrackedConfig | nn.Parameter):
                continue
            seen.add(key)
            held.append(place.value)
            if _is_value(place.value):
                yield place
            else:
                parts += _parts(place)
        level = parts


def _roots(session: Session) -> list[_Place]:
    parts, settings = session.components, session.context.settings
    roots = [("operator", "operator", session.operator), ("criterion", "loss", parts.criterion)]
    lists: dict[str, list[Any]] = {"model": parts.models, "optimizer": parts.optimizers}
    lists["scheduler"] = parts.schedulers
    for kind, items in lists.items():
        for index, item in enumerate(items):
            name = kind if len(items) == 1 else f"{kind}s.{index}"
            inner = item.named_modules(prefix=name) if kind == "model" else [(name, item)]
            roots += [(path, kind, each) for path, each in inner]
    roots.append(("train_loader", "data", session.loaders.train))
    roots += [("validation_loader", "data", each) for each in session.loaders.validation.values()]
    roots += [(name, GLOBAL, each) for name, each in vars(settings).items() if callable(each)]
    return [_Place(*root, None) for root in roots]


def _parts(place: _Place) -> list[_Place]:
    name, owner, value, _ = place

    def entries(holder: Any, keys: Any, label: str, owner: str = owner) -> list[_Place]:
        def setter(key: Any) -> Callable[[Any], None]:
            if isinstance(holder, type):
                return functools.partial(setattr, holder, key)
            return lambda new: None if isinstance(holder, tuple) else holder.__setitem__(key, new)

        members = vars(holder) if isinstance(holder, type) else holder
        return [_Place(label.format(name, key), owner, members[key], setter(key)) for key in keys]

    if isinstance(value, FunctionType):
        if not _is_users(value.__code__.co_filename):
            return []
        used = sorted(_names_in(value.__code__) & value.__globals__.keys())
        parts = entries(value.__globals__, used, "{1}", GLOBAL)
        for free, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is not assigned yet
                replace = functools.partial(setattr, cell, "cell_contents")
                parts.append(_Place(free, GLOBAL, cell.cell_contents, replace))
        parts += entries(vars(value), _public(vars(value)), "{}.{}", GLOBAL)
        return [*parts, _Place(f"{value.__name__}.__defaults__", GLOBAL, value.__defaults__, None)]
    if isinstance(value, MethodType | staticmethod | classmethod):
        inner = (value.__func__, getattr(value, "__self__", None))
        return [_Place(name, owner, each, None) for each in inner]
    if isinstance(value, functools.partial):
        bound = (value.func, value.args, value.keywords)
        return [_Place(name, owner, each, None) for each in bound]
    if isinstance(value, ModuleType):
        is_users = type(value) is ModuleType and _is_users(vars(value).get("__file__"))
        return entries(vars(value), _public(vars(value)), "{}.{}", GLOBAL) if is_users else []
    if isinstance(value, type):
        if not _is_users_class(value):
            return []
        members = [k for k, v in vars(value).items() if inspect.isfunction(v) or k[:1] != "_"]
        bases = [_Place(base.__name__, GLOBAL, base, None) for base in value.__bases__]
        return entries(value, members, "{}.{}", GLOBAL) + bases
    if isinstance(value, list | tuple | dict):
        places = value if isinstance(value, dict) else range(len(value))
        return entries(value, places, "{}[{!r}]") if len(value) <= _MAX_PARTS else []
    is_known = isinstance(value, _OPENED) or _is_users_class(type(value)) or is_scheduler(value)
    if not (is_known or (callable(value) and owner == "data")) or not hasattr(value, "__dict__"):
        return []
    own = vars(value)
    keys = [key for key in _public(own) if key not in _SKIPPED and key not in vars(nn.Module())]
    parts = [*entries(own, keys, "{}.{}"), _Place(type(value).__name__, GLOBAL, type(value), None)]
    if isinstance(value, nn.Module):
        for key, each in (*value.named_buffers(recurse=False), *value.named_children()):
            parts.append(
                _Place(f"{name}.{key}", owner, each, functools.partial(setattr, value, key))
            )
    return parts


def _is_value(value: Any, depth: int = 3) -> bool:
    """Whether it is data all the way down, and small enough to copy."""
    if isinstance(value, (*_SCALARS, *_GENERATORS, *_ITERATORS)):
        return True
    if isinstance(value, Tensor | np.ndarray):
        is_dense = type(value) is np.ndarray or (type(value) is Tensor and not value.is_sparse)
        return is_dense and value.nbytes <= _MAX_BYTES
    if not (isinstance(value, _CONTAINERS) and depth and len(value) <= _MAX_ITEMS):
        return False
    items = value.values() if isinstance(value, dict) else value
    is_small = sum(getattr(item, "nbytes", 0) for item in items) <= _MAX_BYTES
    has_generator = any(isinstance(item, _GENERATORS) for item in items)
    return is_small and not has_generator and all(_is_value(item, depth - 1) for item in items)


def _public(members: dict[Any, Any]) -> list[str]:
    return [name for name in members if not str(name).startswith(("__", "_distrain"))]


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _is_users(file: str | None) -> bool:
    if file is None or file.startswith((_PACKAGE, "<frozen")):
        return False
    return is_local(file)


def _is_users_class(kind: type) -> bool:
    """One that came by value has no file of its own, but its functions remember theirs."""
    files = [each.__code__.co_filename for each in vars(kind).values() if inspect.isfunction(each)]
    if kind.__module__ == "__main__":
        return True
    with suppress(TypeError, OSError):
        return _is_users(inspect.getfile(kind))
    return any(map(_is_users, files))
