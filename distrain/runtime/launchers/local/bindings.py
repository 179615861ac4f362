"""Notice a monkeypatch: a name in a module or a class that has come to mean something else."""

import functools
import operator
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

_Key = tuple[str, int]


class Binding(NamedTuple):
    package: str
    namespace: Mapping[str, Any]
    name: str
    value: Any


class Bindings:
    """Some hundred thousand names, which can be checked in milliseconds."""

    def __init__(self, bindings: Iterable[Binding] = ()) -> None:
        self._columns: tuple[list[Any], ...] = tuple([] for _ in Binding._fields)
        self.extend(bindings)

    def extend(self, bindings: Iterable[Binding]) -> None:
        for column, more in zip(self._columns, zip(*bindings, strict=True), strict=False):
            column += more

    def changed(self) -> list[Binding]:
        """With their new values. Each change is told once."""
        packages, namespaces, names, values = self._columns
        try:
            now = list(map(operator.getitem, namespaces, names))
        except KeyError:
            now = [namespace.get(name) for namespace, name in zip(namespaces, names, strict=True)]
        if all(map(operator.is_, now, values)):
            return []
        rows = [row for row, value in enumerate(values) if now[row] is not value]
        values[:] = now
        return [Binding(packages[row], namespaces[row], names[row], now[row]) for row in rows]


def package_of(module_name: str) -> str:
    return module_name.partition(".")[0]


def members_of(module_name: str) -> dict[str, Any]:
    """Without waking a lazy module, which imports when it is asked for any attribute."""
    module = sys.modules.get(module_name)
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def home_of(value: Any) -> str:
    """The package that has defined it. ``functools.wraps`` falsifies ``__module__``."""
    if type(value) is FunctionType:
        return package_of(value.__globals__.get("__name__") or "")
    return package_of(str((value if _is_code(value) else type(value)).__module__))


@functools.cache
def all_functions() -> Bindings:
    """Those of the modules so far. A fork has its own copy, to which it adds what it imports."""
    return Bindings(functions_and_methods(list(sys.modules)))


def functions_and_methods(module_names: Iterable[str]) -> Iterator[Binding]:
    """Also classes, and settings with names in upper case."""
    for module in module_names:
        package, namespaces = package_of(module), list[Mapping[str, Any]]([members_of(module)])
        namespaces += [vars(v) for v in namespaces[0].values() if _is_class_of(module, v)]
        for namespace in namespaces:
            for name, value in namespace.items():
                if _is_code(value) or _is_constant(name, value):
                    yield Binding(package, namespace, name, value)


def copied_by(importers: Collection[str]) -> Iterator[Binding]:
    """The names that these modules may have copied, by ``from ... import`` or as a base class.

    A patch of such a name reaches a module that is imported after it, and none that was before.
    """
    copies = {module: _copies_in(module) for module in importers}
    wanted = {key for keys in copies.values() for key in keys}
    values = {value for _, value in wanted}
    sources: dict[_Key, list[Binding]] = defaultdict(list)
    for module in list(sys.modules):  # in the order in which their imports have ended
        for key in copies.get(module, ()):
            yield from sources.pop(key, ())
        for name, value in (members := members_of(module)).items():
            if id(value) in values and (key := _key(name, value)) in wanted:
                sources[key].append(Binding(package_of(module), members, name, value))


def _copies_in(module: str) -> list[_Key]:
    keys = []
    for name, value in members_of(module).items():
        is_librarys_code = _is_code(value) and home_of(value) not in sys.stdlib_module_names
        if is_librarys_code or _is_constant(name, value):
            keys.append(_key(name, value))
        if _is_class_of(module, value):
            bases = (b for b in value.__bases__ if home_of(b) not in sys.stdlib_module_names)
            keys += (_key("", base) for base in bases)
    return keys


def _key(name: str, value: Any) -> _Key:
    """Code may have been renamed. Constants that have nothing in common may be the same object."""
    return "" if _is_code(value) else name, id(value)


def _is_code(value: Any) -> bool:
    # Not isinstance, which asks a lazy proxy for its class.
    return issubclass(type(value), (FunctionType, BuiltinFunctionType, type))


def _is_constant(name: Any, value: Any) -> bool:
    return type(name) is str and name.isupper() and name[0] != "_" and not _is_code(value)


def _is_class_of(module: str, value: Any) -> bool:
    return issubclass(type(value), type) and vars(value).get("__module__") == module
