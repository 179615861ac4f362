"""Track which keys of a config the user's code reads."""

import weakref
from collections.abc import Iterator
from typing import Any

import yaml

from distrain.config import MISSING, Config, Key, copy_config


class ConfigTracker:
    """Owns the set of keys that one creator or operator has read, at any time."""

    def __init__(self) -> None:
        self.reads: set[Key] = set()
        self.defaults: dict[Key, Any] = {}  # for the keys that it has asked for in vain
        self._views: list[weakref.ref[TrackedConfig]] = []

    def view(self, config: Config, path: Key = ()) -> Config:
        view = TrackedConfig(self.reads, self.defaults, path)
        self._views.append(weakref.ref(view))
        for key, value in config.items():
            view[key] = (
                self.view(value, (*path, key)) if type(value) is dict else copy_config(value)
            )
        return view

    def plain(self, config: Config) -> Config:
        """An untracked copy, for code that takes only a real dict. Every key counts as read."""
        self.reads.add(())
        copied: Config = copy_config(config)
        return copied

    @property
    def is_held(self) -> bool:
        """Whether the user's code still refers to the config, and so may read more keys later."""
        return any(view() is not None for view in self._views)

    def refresh(self, config: Config) -> None:
        """Update the values in every view that is still referenced."""
        for view in [reference() for reference in self._views]:
            if view is None:
                continue
            values: Any = config
            for key in view._path:
                values = values.get(key) if isinstance(values, dict) else None
            if isinstance(values, dict):
                dict.update(view, dict.items(self.view(values, view._path)))
        self._views = [view for view in self._views if view() is not None]


class NeedsPlainConfig(Exception):
    """``setup`` has failed because its config is a subclass of dict."""


def needs_plain(error: Exception) -> bool:
    """Whether a library that tests exact types, as OmegaConf does, has refused a view."""
    text = str(error)
    return TrackedConfig.__name__ in text and "has no attribute" not in text


def untracked(value: Any) -> Any:
    """A view's current values as a plain dict, without recording a read."""
    if isinstance(value, TrackedConfig):
        return {key: untracked(item) for key, item in dict.items(value)}
    return value


class TrackedConfig(dict[str, Any]):
    """A copy of a config that records each read in its tracker."""

    def __init__(self, reads: set[Key], defaults: dict[Key, Any], path: Key) -> None:
        self._reads, self._defaults, self._path = reads, defaults, path

    def _record(self, key: Any, default: Any = MISSING) -> None:
        value = dict.get(self, key, MISSING)
        if not isinstance(value, TrackedConfig):  # a nested dict records its own reads
            self._reads.add((*self._path, key))
        if value is MISSING:
            self._defaults[(*self._path, key)] = default

    def _record_all(self) -> None:
        self._reads.add(self._path)

    def __getitem__(self, key: str) -> Any:
        self._record(key)
        return super().__getitem__(key)

    def __getattr__(self, name: str) -> Any:
        """For creators that were written for a Namespace, a dataclass or OmegaConf."""
        if not name.startswith("_"):
            if dict.__contains__(self, name):
                return self[name]
            self._defaults[(*self._path, name)] = MISSING
        raise AttributeError(f"The config has no attribute or key {name!r}.")

    def __contains__(self, key: object) -> bool:
        self._record(key)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._record(key, default)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self._record(key, *default)
        return super().pop(key, *default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        self._record(key, default)
        return super().setdefault(key, default)

    # With __iter__ overridden, `**config`, `dict(config)` and `config.copy()` go through keys().
    def __iter__(self) -> Iterator[str]:
        self._record_all()
        return super().__iter__()

    def keys(self) -> Any:
        self._record_all()
        return super().keys()

    def values(self) -> Any:
        self._record_all()
        return super().values()

    def items(self) -> Any:
        self._record_all()
        return super().items()

    def __reduce__(self) -> tuple[Any, ...]:
        self._record_all()
        return dict, (untracked(self),)


for _dumper in (yaml.SafeDumper, yaml.Dumper):  # which look a representer up by exact type
    _dumper.add_representer(TrackedConfig, lambda dumper, view: dumper.represent_dict(view))
