"""Tell which keys of a trial's config are searched. Tune gives a trial only their values."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from distrain.checkpoint.atomic import replacing
from distrain.config import Config, Key, dotted, keys_in, value_at
from distrain.state.digest import digest

_RECORD = "unread-keys.json"


def value_keys(config: Config) -> set[Key]:
    return {key for key in keys_in(config) if not isinstance(value_at(config, key), dict)}


def idle_keys(config: Config, unread: set[Key], trial_id: str, logdir: Path) -> set[Key]:
    """Those of ``unread`` that are searched, and that no other trial is likely to read.

    Tune's default searcher names the searched keys in the trial's folder. With any other, they
    show only by differing from those of the trials beside it.
    """
    keys = value_keys(config)
    if named := re.search(rf"_{re.escape(trial_id)}(?<=_\d{{5}})_\d+_(.*=.*)", logdir.name):
        names = {pair.partition("=")[0] for pair in named[1].split(",") if "=" in pair}
        keys = {key for key in keys if re.sub(r"[^\w-]+", "_", str(key[-1])).strip("_") in names}
        searched = unread & keys
    else:
        searched = _differing(config, unread, logdir)
    has_switch = any(may_be_switch(value_at(config, key)) for key in keys - unread)
    return set() if has_switch else searched


def may_be_switch(value: Any) -> bool:
    """Whether it may decide if another key is read: a name, a flag, a zero or a layer count."""
    if isinstance(value, float):
        return value == 0
    return not isinstance(value, int) or value < 8


def _differing(config: Config, keys: set[Key], logdir: Path) -> set[Key]:
    own = {dotted(key): digest(value_at(config, key)) for key in keys}
    with replacing(logdir / _RECORD) as file:
        file.write(json.dumps(own).encode())
    names = set()
    for path in logdir.parent.glob(f"*/{_RECORD}"):
        with contextlib.suppress(OSError):
            other = json.loads(path.read_bytes())
            names |= {name for name in own if other.get(name, own[name]) != own[name]}
    return {key for key in keys if dotted(key) in names}
