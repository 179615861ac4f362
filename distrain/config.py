"""Copy, merge, compare and store nested config dicts."""

import argparse
import copy
import dataclasses
import types
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from distrain.containers import is_dict_or_list, map_leaves
from distrain.redaction import SECRET, is_secret, is_secret_name, redacted

Config = dict[str, Any]
Key = tuple[Any, ...]  # a path into a nested config

_UNSAVED = "<not saved> "
MISSING = object()


def copy_config(value: Any) -> Any:
    """Copy the containers and share the leaves, which may be whole data sets."""
    if is_dict_or_list(type(value)):
        return map_leaves(copy_config, value, is_dict_or_list)
    return copy.deepcopy(value) if isinstance(value, dict) else value


def as_dict(value: Any) -> Config | None:
    """The entries of a mapping such as OmegaConf's, of a Namespace or of a dataclass."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return dict(vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def merge(base: Config, changes: Mapping[str, Any]) -> Config:
    """Return ``base`` updated with ``changes``, recursively."""
    merged = copy_config(base)
    for key, value in changes.items():
        section = merged.get(key)
        if isinstance(value, Mapping) and isinstance(section, dict):
            merged[key] = merge(section, value)
        elif isinstance(value, Mapping) and (entries := as_dict(section)) is not None:
            merged[key] = _with_entries(section, merge(entries, value), value.keys())
        else:
            merged[key] = copy_config(value)
    return merged


def _with_entries(section: Any, entries: Config, names: Iterable[str]) -> Any:
    """A changed copy of a section that is no dict. Creators may rely on its type."""
    if isinstance(section, Mapping) and not isinstance(section, MutableMapping):
        return entries
    result = copy.deepcopy(section) if isinstance(section, Mapping) else copy.copy(section)
    for name in names:
        if isinstance(result, MutableMapping):
            result[name] = entries[name]
        else:
            object.__setattr__(result, name, entries[name])  # even in a frozen dataclass
    return result


def value_at(config: Any, key: Key, default: Any = None) -> Any:
    for name in key:
        if not isinstance(config, dict) or name not in config:
            return default
        config = config[name]
    return config


def with_values(config: Config, values: Mapping[Key, Any]) -> Config:
    """A copy with these values at these paths. Unlike a merge, it replaces a dict."""
    config = copy_config(config)
    for (*parents, name), value in values.items():
        section = config
        for parent in parents:
            if section.get(parent) is None:
                section[parent] = {}
            section = section[parent]
        section[name] = copy_config(value)
        if value is MISSING:
            del section[name]
    return config


def nested(values: Mapping[Key, Any]) -> Config:
    return with_values({}, values)


def changed_keys(old: Any, new: Any, path: Key = ()) -> set[Key]:
    """The paths at which two configs differ. What a file has for a secret equals any secret."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {
            changed
            for key in old.keys() | new.keys()
            for changed in changed_keys(old.get(key, MISSING), new.get(key, MISSING), (*path, key))
        }
    return set() if same(old, new) else {path}


def same(a: Any, b: Any) -> bool:
    """Equality that also works for tensors, arrays and NaN, at any depth."""
    if a is b:
        return True
    if _is_redacted(a) or _is_redacted(b):
        return not any(value is None or value is MISSING for value in (a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return torch.equal(a.cpu(), b.cpu())
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.array_equal(a, b)
    try:
        return bool(a == b or (a != a and b != b))
    except (ValueError, RuntimeError, TypeError):  # an elementwise comparison has no single answer
        return False


def overlapping(keys: Iterable[Key], others: Iterable[Key]) -> set[Key]:
    """Those of ``keys`` that equal, contain or lie inside one of ``others``."""
    others = set(others)
    around = {other[:depth] for other in others for depth in range(len(other) + 1)}
    return {
        key
        for key in keys
        if key in around or any(key[:depth] in others for depth in range(len(key)))
    }


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def name_keys(keys: Iterable[Key]) -> str:
    return ", ".join(sorted(f"`{dotted(key)}`" for key in keys))


def keys_in(config: Any, path: Key = ()) -> Iterator[Key]:
    """The path of each value and each section."""
    for name, value in config.items() if isinstance(config, dict) else ():
        yield (*path, name)
        yield from keys_in(value, (*path, name))


def to_storable(value: Any, name: Any = "") -> Any:
    """A config as plain data, for files and loggers. ``name`` is the key that holds the value.

    A secret becomes ``SECRET``, and a value that a checkpoint cannot hold a description.
    """
    if isinstance(value, np.number | np.bool_ | np.str_):
        value = value.item()
    if type(value) is dict:
        return {
            to_storable(key): to_storable(item, name if is_secret_name(name) else key)
            for key, item in value.items()
        }
    if type(value) in (list, tuple):
        return type(value)(to_storable(item, name) for item in value)
    if type(value) is str:
        return SECRET if is_secret(name, value) else value
    if value is None or type(value) in (bool, int, float):
        return value
    return SECRET if is_secret_name(name) else _UNSAVED + _describe(value)


def from_storable(stored: Any, live: Any) -> Any:
    """Undo ``to_storable`` with the help of a live config. A secret that it lacks is left out.

    Raises ``LookupError`` if that config does not hold any other value that was left out.
    """
    if _is_redacted(stored):
        return live
    if isinstance(stored, str) and stored.startswith(_UNSAVED):
        if to_storable(live) != redacted(stored):
            raise LookupError(stored)
        return live
    if isinstance(stored, dict):
        known = live if isinstance(live, dict) else {}
        return {
            key: from_storable(item, known.get(key))
            for key, item in stored.items()
            if key in known or not _is_redacted(item)
        }
    if isinstance(stored, list | tuple):
        by_index = dict(enumerate(live)) if isinstance(live, list | tuple) else {}
        return type(stored)(from_storable(item, by_index.get(i)) for i, item in enumerate(stored))
    return stored


def _is_redacted(value: Any) -> bool:
    return isinstance(value, str) and value == SECRET


def _describe(value: Any) -> str:
    """Text that is the same for the same value in any process."""
    if hasattr(value, "__qualname__"):
        return str(value.__qualname__)
    text = repr(value)
    unstable = " at 0x" in text or isinstance(value, set | frozenset)
    return type(value).__qualname__ if unstable else redacted(text[:4000])[:2000]
