"""Take back what one step has done to some attributes, at a cost that every step can bear."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from distrain.checkpoint import values
from distrain.state.holders import OF_EVERY_MODULE

_SKIPPED = OF_EVERY_MODULE | {"config"}
_MAX_ITEMS = 64
_MAX_ELEMENTS = 4096
_MUTABLE = (dict, deque, set, list, *values.GENERATORS)


class Rollback:
    """Owns shallow copies of the ``owners``, and copies of the small, mutable values in them."""

    def __init__(self, owners: Iterable[dict[Any, Any]], device: torch.device) -> None:
        self._device = device
        self._owners = [(owner, dict(owner)) for owner in owners]
        self._arrays: list[tuple[Any, Any]] = []
        self._encoded: list[tuple[Any, Any]] = []
        self._lengths: list[tuple[list[Any], int]] = []
        for _, before in self._owners:
            for key in before.keys() - _SKIPPED:
                self._note(before[key])

    def apply(self) -> None:
        for owner, before in self._owners:
            for key in owner.keys() - before.keys():
                del owner[key]
            owner.update(before)
        for array, before in self._arrays:
            array[...] = before
        for items, length in self._lengths:
            del items[length:]
        for value, encoded in self._encoded:
            values.decode(encoded, self._device, live=value)

    def _note(self, value: Any) -> None:
        if type(value) is Tensor:
            is_dense = value.layout == torch.strided and value.is_contiguous()
            if is_dense and value.numel() <= _MAX_ELEMENTS and not value.requires_grad:
                self._arrays.append((value, value.clone()))
        elif type(value) is np.ndarray:
            if value.size <= _MAX_ELEMENTS and value.flags.writeable:
                self._arrays.append((value, value.copy()))
        elif isinstance(value, _MUTABLE):
            if type(value) is list:
                self._lengths.append((value, len(value)))
            if not hasattr(value, "__len__") or len(value) <= _MAX_ITEMS:
                with suppress(values.NotData):
                    self._encoded.append((value, values.encode(value, _no_arrays)))


def _no_arrays(array: Any) -> NoReturn:
    raise values.NotData
