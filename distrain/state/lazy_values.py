"""Tell what code makes on first use, and then only reads, from what training goes on changing."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any


class LazyValues:
    """Owns what the first step after a build or a load has made.

    A value that is still the same is a cache, which a change of config may outdate. An object that
    is still the same one gathers state, and any other is made anew each time.
    """

    def __init__(self, num_batches: int) -> None:
        self._start: int | None = num_batches
        self._checksums: dict[Hashable, int | None] = {}  # None for one that is known to change
        self._objects: dict[Hashable, Callable[[], Any]] = {}
        self._is_noted = False

    def restart(self, loaded: dict[Any, int | None]) -> None:
        self._start, self._checksums, self._objects, self._is_noted = None, loaded, {}, False

    def is_due(self, num_batches: int) -> bool:
        """Call it before each step. It holds once, before the second."""
        if self._start is None:
            self._start = num_batches
        return not self._is_noted and num_batches > self._start

    def note(self, checksums: dict[Any, int]) -> None:
        self._checksums, self._is_noted = checksums | self._checksums, True

    def is_unchanged(self, path: Hashable, checksum: Callable[[], int]) -> bool:
        return (first := self._checksums.get(path)) is not None and first == checksum()

    def is_kept(self, path: Hashable, value: Any) -> bool:
        """Until ``note`` ends the first look, each object counts as kept."""
        if not self._is_noted:
            is_weak = hasattr(value, "__weakref__")
            self._objects[path] = weakref.ref(value) if is_weak else lambda: value
        return path in self._objects and self._objects[path]() is value
