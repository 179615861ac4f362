"""Resume a sampler or a stream that changes itself as it is read, and has no ``state_dict``."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from distrain.checkpoint import values
from distrain.config import same
from distrain.data.batches import fingerprint
from distrain.data.order import layers_of
from distrain.data.reader import LocalBatch, Position

Attributes = dict[tuple[int, str], Any]  # encoded, by the holder's number and the name
Mark = dict[str, Any]

_CPU = torch.device("cpu")


class SamplerState:
    """Owns the attributes that the order of an epoch follows from, for as long as the loader lives.

    Those are a generator, a count of passes, or a list that is shuffled in place. The position
    carries what they were at the start of its epoch, or after its last batch what they are then.
    """

    def __init__(self, loader: Any) -> None:
        holders = layers_of(loader)
        if isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset):
            holders.append(loader.dataset)
        self._holders = list(filter(_is_custom, holders))
        self._at_first: list[dict[str, Any]] = []  # each holder's attributes before the first pass
        self._followed: list[set[str]] = []
        self._built: Attributes | None = None
        self._settings = 0  # a checksum
        self._at_end: Mark | None = None  # after the latest whole pass
        self._after_end: Mark | None = None  # with what the user's code has set since

    def prepare(self, position: Position, reader: str) -> Mark | None:
        """Put the holders where the position's epoch began, and return the bookmark for that."""
        if not self._holders:
            return None
        if self._built is None:
            self._at_first = [dict(vars(holder)) for holder in self._holders]
            self._followed = [
                {k for k, v in (vars(type(holder)) | vars(holder)).items() if _may_hold_order(v)}
                for holder in self._holders
            ]
            self._built = self._now()
            settings = [value for value in self._built.values() if not _is_generator(value)]
            self._settings = values.checksum(settings, fingerprint)
        if self._at_end is not None and self._after_end is None:
            self._after_end = self._bookmark(self._at_end["start_of"])
        mark = (position.stream or {}).get(reader)
        mark = self._after_end if same(mark, self._at_end) else mark
        if not position.epoch and not mark:
            self._load({})
        # After an epoch that was left early, the holders go on from where they are.
        elif mark and mark.get("start_of") == position.epoch:
            fits = mark["settings"] == self._settings  # or else it was built for another config
            self._load({k: v for k, v in mark["attributes"].items() if fits or _is_generator(v)})
        return self._bookmark(position.epoch)

    def marking(
        self, batches: Iterator[LocalBatch], start: Mark, reader: str
    ) -> Iterator[LocalBatch]:
        mark = start
        for batch in batches:
            if batch.is_last:
                mark = self._bookmark(start["start_of"] + 1)
                self._at_end, self._after_end = mark, None
            yield batch._replace(stream={reader: mark})

    def _bookmark(self, epoch: int) -> Mark:
        built = self._built or {}
        # A generator that nobody has seeded is another in each process.
        changed = {
            key: value
            for key, value in self._now().items()
            if _is_generator(value) or not same(value, built.get(key, ()))
        }
        return {"start_of": epoch, "settings": self._settings, "attributes": changed}

    def _now(self) -> Attributes:
        found: Attributes = {}
        for number, holder in enumerate(self._holders):
            own = vars(holder)
            # Its counts may then describe a file or a cache, which a new holder does not have.
            has_cache = any(
                name not in self._followed[number]
                and _is_resource(value, self._at_first[number].get(name))
                for name, value in own.items()
            )
            for name, value in own.items():
                is_followed = name in self._followed[number] and not has_cache
                if is_followed or isinstance(value, values.GENERATORS):
                    with suppress(values.NotData):
                        found[number, name] = values.encode(value, _copy_of_indices)
        return found

    def _load(self, changed: Attributes) -> None:
        now, built = self._now(), self._built or {}
        wanted = {key: value for key, value in built.items() if key in now} | changed
        for (number, name), encoded in wanted.items():
            if number < len(self._holders) and not same(encoded, now.get((number, name), ())):
                own = vars(self._holders[number])
                own[name] = values.decode(encoded, _CPU, own.get(name))
        for number, name in now.keys() - wanted.keys():
            own = vars(self._holders[number])
            if name in self._at_first[number]:
                own[name] = self._at_first[number][name]
            else:
                del own[name]


def _may_hold_order(value: Any) -> bool:
    """A flag, or what is empty until the first pass, belongs to a cache."""
    if isinstance(value, list | dict | deque | np.ndarray | torch.Tensor):
        return getattr(value, "ndim", 1) == 1 and len(value) > 0
    return type(value) in (int, float)


def _is_resource(value: Any, at_first: Any) -> bool:
    if value is at_first:
        return False
    try:
        values.encode(value, _copy_of_indices)
    except values.NotData:
        return True
    return False


def _is_custom(holder: Any) -> bool:
    package = type(holder).__module__.partition(".")[0]
    return hasattr(holder, "__dict__") and package not in ("torch", "distrain", "builtins")


def _copy_of_indices(array: Any) -> Any:
    """Other tensors and arrays are samples or weights, which a pass leaves alone."""
    if array.ndim != 1 or "int" not in str(array.dtype) or not getattr(array, "is_cpu", True):
        raise values.NotData
    return array.clone() if isinstance(array, torch.Tensor) else array


def _is_generator(encoded: Any) -> bool:
    return isinstance(encoded, tuple) and encoded[0] == "generator"
