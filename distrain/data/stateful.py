"""Resume a stream through its own ``state_dict``, without reading up to its position."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from distrain.checkpoint.file import storable
from distrain.config import same
from distrain.data.reader import Position
from distrain.errors import CheckpointError

ALL_RANKS = "all"  # the reader of a stream that every rank reads in full

Open = Callable[[int], Iterator[Any]]  # iterates the source, given how many items came before


class Bookmark(NamedTuple):
    """Where a stream stands after one of its items. A ``Position`` holds it as a plain dict."""

    epoch: int
    num_read: int
    state: Any
    next_item: int | None  # a checksum that shows whether the state works; None at the epoch's end
    state_at_start: Any  # of the epoch, to read up to the position from if it does not


class Resumed(NamedTuple):
    items: Iterator[tuple[Any, dict[str, Any] | None]]  # each with the position's next `stream`
    is_at_position: bool  # if not, the items begin with the epoch


def has_state(source: Any) -> bool:
    return all(callable(getattr(source, name, None)) for name in ("state_dict", "load_state_dict"))


class StatefulStream:
    """Owns the reading of a loader or data set that has a state, for as long as that lives."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._initial: Any = None
        self._is_usable = True
        self._next_epoch: int | None = 0  # the one that plain iteration would now give, if any
        self._has_loaded = False

    def read(
        self, open_at: Open, checksum: Callable[[Any], int], position: Position, reader: str
    ) -> Resumed:
        """``reader`` tells apart the ranks whose streams differ."""
        if self._initial is None and self._is_usable:
            self._initial = self._first_state()
        if not self._is_usable:
            return Resumed(((item, None) for item in open_at(0)), False)
        epoch, saved = position.epoch, (position.stream or {}).get(reader)
        mark = Bookmark(**saved) if saved and "num_read" in saved else None
        is_in_place, self._next_epoch = self._next_epoch == epoch, None
        start, items, num_read = None, None, 0
        if mark and mark.epoch == epoch:
            start = mark.state_at_start
            if position.sample or position.batch:
                items = self._resume(open_at, checksum, mark)
                num_read = 0 if items is None else mark.num_read
        elif mark and mark.epoch + 1 == epoch and mark.next_item is None:
            start = mark.state
        elif mark and mark.epoch + 1 == epoch:
            items = self._after_unfinished_epoch(open_at, mark)
        if items is None:
            is_in_place &= not self._has_loaded
            items = open_at(0) if is_in_place else self._restart(open_at, start, epoch)
        first = Bookmark(epoch, num_read, None, None, start)
        return Resumed(self._marking(items, checksum, first, reader), num_read > 0)

    def _resume(
        self, open_at: Open, checksum: Callable[[Any], int], mark: Bookmark
    ) -> Iterator[Any] | None:
        if mark.next_item is None:
            return iter(())
        with contextlib.suppress(LookupError, TypeError, ValueError):  # another source's state
            self._load(mark.state)
            first = list(islice(items := open_at(mark.num_read), 1))
            if first and checksum(first[0]) == mark.next_item:
                return chain(first, items)
        warnings.warn(
            f"After load_state_dict, {type(self._source).__name__} does not go on with the batch "
            "that was next, so it is read up to the position instead. Its state may be taken too "
            "early, or lack a random generator.",
            stacklevel=1,
        )
        return None

    def _after_unfinished_epoch(self, open_at: Open, mark: Bookmark) -> Iterator[Any]:
        """Leave a pass at the bookmark again, so that a resumed source is where a live one is."""
        self._load(mark.state)
        list(islice(open_at(0), 1))
        left_at = self._state()
        first = list(islice(items := open_at(0), 1))
        if first and not same(left_at, self._state()):
            return chain(first, items)
        self._load(self._initial)  # each of its passes begins at the state that was last loaded
        return open_at(0)

    def _restart(self, open_at: Open, start: Any, epoch: int) -> Iterator[Any]:
        """Given its state from the end of an epoch, a source may first yield an empty rest."""
        if start is not None:
            self._load(start)
            for _ in range(2):
                if first := list(islice(items := open_at(0), 1)):
                    return chain(first, items)
        if start is not None or epoch == 0 or self._has_loaded:
            self._load(self._initial)
        return open_at(0)

    def _marking(
        self, items: Iterator[Any], checksum: Callable[[Any], int], mark: Bookmark, reader: str
    ) -> Iterator[tuple[Any, dict[str, Any]]]:
        ahead = list(islice(items, 1))
        while ahead:
            item, state = ahead[0], self._state()
            if ahead := list(islice(items, 1)):
                mark = mark._replace(state=state, next_item=checksum(ahead[0]))
            else:
                mark = mark._replace(state=self._state(), next_item=None)
                self._next_epoch = mark.epoch + 1
            mark = mark._replace(num_read=mark.num_read + 1)
            yield item, {reader: mark._asdict()}

    def _first_state(self) -> Any:
        try:
            storable(state := self._state(), "Its state")
        except (CheckpointError, NotImplementedError) as error:
            self._is_usable = False
            name = type(self._source).__name__
            warnings.warn(
                f"{name} will resume by reading up to its position. {error}", stacklevel=1
            )
            return None
        return state

    def _state(self) -> Any:
        return copy.deepcopy(self._source.state_dict())

    def _load(self, state: Any) -> None:
        self._has_loaded = True
        self._source.load_state_dict(copy.deepcopy(state))
