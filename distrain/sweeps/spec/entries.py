"""Check a sweep file's entries, and name the file and key of a mistake."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

from distrain.config import Key, dotted
from distrain.errors import ArgumentError, did_you_mean
from distrain.sweeps.spec.documents import MAX_DEPTH
from distrain.tuning.text import printable

_MAX_SHOWN = 100
_MAX_COMPARED = 300  # a section with more keys is a table, such as a vocabulary


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put a file or a key in front of the errors from this block."""
    try:
        yield
    except ArgumentError as error:
        if isinstance(place, str) and len(place) > _MAX_SHOWN:
            place = f"{place[:_MAX_SHOWN]}..."
        text = f"{place}: {error}" if place else str(error)
        raise ArgumentError(printable(text)) from error.__cause__


def as_mapping(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping | None):
        raise ArgumentError(f"expected keys with values, not {value!r:.60}.")
    return dict(value or {})


def as_whole(value: Any) -> Any:
    """``1e4`` and ``3.0`` are read as floats."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def flattened(entries: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """By dotted key, since a section may be nested like the config."""
    for name, entry in entries.items():
        if isinstance(entry, Mapping) and entry:
            yield from flattened(entry, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", entry


def check_keys(given: Collection[Any], known: Collection[str]) -> None:
    for key in given:
        if key not in known:
            hint = did_you_mean(str(key), known) or f" The keys are {', '.join(known)}."
            raise ArgumentError(f"there is no key `{key!s:.60}`.{hint}")


def one_of(value: Any, choices: Collection[str]) -> str:
    """The choice that matches, ignoring case."""
    for choice in choices:
        if choice.lower() == str(value).strip().lower():
            return choice
    hint = did_you_mean(str(value), choices)
    raise ArgumentError(f"`{value!s:.60}` is not one of {', '.join(choices)}.{hint}")


def named(entry: Any, known: Mapping[str, Collection[str]]) -> dict[str, Any]:
    """A ``name`` with its options, from that mapping or the name alone. ``known`` lists both."""
    options = as_mapping(entry) if isinstance(entry, Mapping) else {"name": entry}
    if "name" not in options or (options["name"] is None and len(options) > 1):
        check_keys(options, ["name", *dict.fromkeys(chain(*known.values()))])
        raise ArgumentError(f"it needs a name, one of {', '.join(known)}.")
    name = one_of(options["name"], known)
    if own := options.keys() & {"metric", "mode"}:
        raise ArgumentError(f"it takes its {min(own)} from the sweep. Move that to the top level.")
    check_keys(options, ["name", *known[name]])
    return options | {"name": name}


def path_in(config: Any, name: Any, path: Key = ()) -> Key:
    """A dotted key's path in the config. It may be new, unless it looks like a misspelling."""
    if not isinstance(config, dict):
        raise ArgumentError(f"`{dotted(path)}` is {config!r:.60} in config, and has no keys.")
    if len(path) >= MAX_DEPTH:
        raise ArgumentError(f"the key has more than {MAX_DEPTH} levels.")
    name = str(name).strip()
    if name in config:
        return (*path, name)
    known = {str(key): key for key in config}
    if name in known:
        return (*path, known[name])
    head, dot, rest = name.partition(".")
    if not head or (dot and not rest):
        raise ArgumentError("a part of the key is empty.")
    if head not in known and (meant := _misspelling_of(head, known)):
        raise ArgumentError(
            f"config has no key `{dotted((*path, head))}`. Did you mean "
            f"`{dotted((*path, meant))}`? If it is a new key, give it a value in config."
        )
    key = known.get(head, head)
    section = config.get(key)
    return path_in({} if section is None else section, rest, (*path, key)) if dot else (*path, key)


def _misspelling_of(name: str, known: Collection[str]) -> str | None:
    """A name that differs only in digits, as ``beta2`` from ``beta1``, is no misspelling."""
    if len(known) > _MAX_COMPARED or len(name) > _MAX_SHOWN:
        return None
    others = {
        key.lower(): key for key in known if re.sub(r"\d", "", key) != re.sub(r"\d", "", name)
    }
    close = difflib.get_close_matches(name.lower(), others, n=1, cutoff=0.8)
    return others[close[0]] if close else None
