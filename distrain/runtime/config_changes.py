"""What a run has changed in the config that it was given, and what is left of that on resuming.

A state holds both values of each changed key. So a value that is given as before can be told from
one that has been edited since.
"""

from collections.abc import Mapping
from typing import Any

from distrain.checkpoint.format import State
from distrain.config import MISSING, Config, Key, as_dict, dotted, merge, same, to_storable
from distrain.errors import CheckpointError
from distrain.redaction import SECRET
from distrain.session.origin import unmasked
from distrain.state.digest import digest

KEY = "config_changes"
_UNSAVED = "<not saved>"


def stored_changes(given: Config, config: Config) -> State:
    """The entry for a state. Every config value in it passes through here."""
    before, after = _difference(given, config)
    return {KEY: {"given": _stored(before), "reached": _stored(after)}}


def config_to_resume(state: State, given: Config, live: Config, keeps_live: bool) -> Config:
    """``given``, with the values that the state's run had reached where they are not edited.

    With ``keeps_live``, what has been reconfigured since stays, unless that run has changed it too.
    """
    if changes := state.get(KEY):
        reached = _unedited(changes["given"], changes["reached"], given, live, ())
        return merge(live if keeps_live else given, reached)
    # An earlier release has not recorded them, but a trial's files tell what was searched.
    searched: Config = {}
    for stage in state.get("stages", ()):
        searched = merge(searched, stage["config"])
    return merge(live, _restored(searched, live, ()))


def _difference(given: Config, config: Config) -> tuple[Config, Config]:
    before, after = {}, {}
    for name, new in config.items():
        old = given.get(name, MISSING)
        if old is new or not same(name, to_storable(name)):
            continue
        is_alike = type(old) is type(new) or (isinstance(old, Mapping) and isinstance(new, Mapping))
        if is_alike and as_dict(new) is not None:
            if any(inner := _difference(_entries(old), _entries(new))):
                before[name], after[name] = inner
        elif not (same(old, new) or same(_stored(old), _stored(new))):
            after[name] = new
            if old is not MISSING:
                before[name] = old
    return before, after


def _stored(value: Any) -> Any:
    """Plain data, with a checksum in place of any other value."""
    return value if value is MISSING else _with_checksums(to_storable(value), value)


def _with_checksums(stored: Any, value: Any) -> Any:
    if isinstance(stored, dict) and len(stored) == len(value):
        return dict(zip(stored, map(_with_checksums, stored.values(), value.values()), strict=True))
    return f"{_UNSAVED} {digest([stored, value]):08x}" if _UNSAVED in repr(stored) else stored


def _unedited(before: Config, after: Config, given: Config, live: Config, path: Key) -> Config:
    changes = {}
    for name, new in after.items():
        old, now, own = (each.get(name, MISSING) for each in (before, given, live))
        old_section, key = {} if old is MISSING else old, (*path, name)
        if isinstance(new, dict) and isinstance(old_section, dict) and as_dict(now) is not None:
            if inner := _unedited(old_section, new, _entries(now), _entries(own), key):
                changes[name] = inner
        elif same(_stored(now), unmasked(old, _stored(now))):
            changes |= _restored({name: new}, live, path)
    return changes


def _restored(stored: Config, live: Config, path: Key) -> Config:
    """The values themselves. Only the live config can supply those that a file does not hold."""
    values = {}
    for name, value in stored.items():
        own, key = live.get(name, MISSING), (*path, name)
        if isinstance(value, dict):
            values[name] = _restored(value, _entries(own), key)
        elif value == SECRET:
            continue
        elif _UNSAVED not in repr(value):
            values[name] = unmasked(value, own)
        elif value in (_stored(own), to_storable(own)):
            values[name] = own
        else:
            raise CheckpointError(
                f"Its run has set `{dotted(key)}` to a value that a file cannot hold. Put that "
                "value in this trainer's config."
            )
    return values


def _entries(section: Any) -> Config:
    return as_dict(section) or {}
