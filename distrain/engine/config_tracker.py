"""Hand out configs that note which of their keys are read."""

import weakref
from collections.abc import Iterator
from typing import Any

from distrain.config import Config, Key, copy_config


class ConfigTracker:
    """The reads of one creator or operator, whenever they happen."""

    def __init__(self) -> None:
        self.reads: set[Key] = set()
        self._views: list[weakref.ref[TrackedConfig]] = []

    def view(self, config: Config, path: Key = ()) -> Config:
        view = TrackedConfig(self.reads, path)
        self._views.append(weakref.ref(view))
        for key, value in config.items():
            view[key] = (
                self.view(value, (*path, key)) if type(value) is dict else copy_config(value)
            )
        return view

    @property
    def is_held(self) -> bool:
        """Whether something has kept the config, and so may read more of it later."""
        return any(view() is not None for view in self._views)

    def refresh(self, config: Config) -> None:
        """Show new values to whatever has kept the config."""
        for view in [reference() for reference in self._views]:
            if view is None:
                continue
            values: Any = config
            for key in view.path:
                values = values.get(key) if isinstance(values, dict) else None
            if isinstance(values, dict):
                dict.update(view, dict.items(self.view(values, view.path)))
        self._views = [view for view in self._views if view() is not None]


def untracked(value: Any) -> Any:
    """A view's present values as a plain dict. This counts as no read."""
    if isinstance(value, TrackedConfig):
        return {key: untracked(item) for key, item in dict.items(value)}
    return value


class TrackedConfig(dict[str, Any]):
    def __init__(self, reads: set[Key], path: Key) -> None:
        self._reads, self.path = reads, path

    def _note(self, key: Any) -> None:
        if not isinstance(dict.get(self, key), TrackedConfig):  # a section notes its own reads
            self._reads.add((*self.path, key))

    def _note_all(self) -> None:
        self._reads.add(self.path)

    def __getitem__(self, key: str) -> Any:
        self._note(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self._note(key)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._note(key)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self._note(key)
        return super().pop(key, *default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        self._note(key)
        return super().setdefault(key, default)

    # With __iter__ overridden, `**config`, `dict(config)` and `config.copy()` go through keys().
    def __iter__(self) -> Iterator[str]:
        self._note_all()
        return super().__iter__()

    def keys(self) -> Any:
        self._note_all()
        return super().keys()

    def values(self) -> Any:
        self._note_all()
        return super().values()

    def items(self) -> Any:
        self._note_all()
        return super().items()

    def __reduce__(self) -> tuple[Any, ...]:
        self._note_all()
        return dict, (untracked(self),)
