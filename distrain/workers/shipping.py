"""Pickle what goes to the workers, with errors that name what cannot."""

import functools
import inspect
import pickle
from collections.abc import Mapping
from typing import Any

from ray import cloudpickle

from distrain.errors import ArgumentError

_MAX_DEPTH = 5


def pack(value: Any, names: Mapping[str, Any]) -> bytes:
    """Pickle ``value`` in one piece, so that what its parts share is sent once.

    ``names`` are the parts by the names that the user knows, to find the one at fault.
    """
    try:
        packed: bytes = cloudpickle.dumps(value)
    except Exception as error:  # an object's own __reduce__ may raise anything
        name = next((name for name, part in names.items() if not can_pack(part)), "An argument")
        raise ArgumentError(
            f"{name} cannot be sent to the workers: {_culprit(names.get(name, value), error)}. "
            "Create it on the worker, inside a creator or in TrainingOperator.setup."
        ) from error
    return packed


def unpack(packed: bytes) -> Any:
    try:
        return pickle.loads(packed)
    except ImportError as error:
        raise ArgumentError(
            f"A worker cannot import what it was sent: {error}. Install it on every node, or "
            "send it along with Ray's runtime_env."
        ) from error


def can_pack(value: Any) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True


def _culprit(value: Any, error: Exception) -> str:
    found = _find_unpicklable(value, depth=_MAX_DEPTH)
    if found is None:
        return f"it cannot be pickled ({error})"
    name, member = found
    return f"it refers to `{name}` ({type(member).__name__}), which cannot be pickled"


def _find_unpicklable(value: Any, depth: int) -> tuple[str, Any] | None:
    """The variable that the user wrote, and not some lock deep inside its object."""
    for name, member in _members(value).items():
        if member is not value and not can_pack(member):
            is_code = callable(member) or isinstance(member, Mapping)
            deeper = _find_unpicklable(member, depth - 1) if is_code and depth else None
            return deeper or (str(name), member)
    return None


def _members(value: Any) -> Mapping[Any, Any]:
    if inspect.isfunction(value):
        closure = inspect.getclosurevars(value)
        return {**closure.nonlocals, **closure.globals}
    if isinstance(value, functools.partial):
        return {
            "func": value.func,
            **{f"args[{i}]": a for i, a in enumerate(value.args)},
            **value.keywords,
        }
    members = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return {name: item for name, item in members.items() if name not in ("__dict__", "__weakref__")}
