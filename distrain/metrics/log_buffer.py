"""What an operator logs, kept until the driver collects it."""

from typing import Any, NamedTuple

import numpy as np
import torch

from distrain.errors import ArgumentError
from distrain.metrics.meters import to_plain


class Entry(NamedTuple):
    name: str
    step: int
    value: float | np.ndarray  # a scalar, or images as bytes in N x 3 x H x W


class LogBuffer:
    """Owns the logged entries. It keeps none unless the driver collects them, so it is bounded."""

    def __init__(self) -> None:
        self._entries: list[Entry] | None = None

    def collect(self, keep_going: bool) -> list[Entry]:
        entries, self._entries = self._entries or [], [] if keep_going else None
        return entries

    def add_scalar(self, name: str, step: int, value: Any) -> None:
        value = to_plain(value)
        if not isinstance(value, int | float):
            raise ArgumentError(f"log_scalar needs one number for `{name}`, not {value!r}.")
        if self._entries is not None:
            self._entries.append(Entry(name, step, float(value)))

    def add_image(self, name: str, step: int, image: Any) -> None:
        images = torch.as_tensor(image).detach()
        shape = (1,) * (4 - images.ndim) + tuple(images.shape)
        if not 2 <= images.ndim <= 4 or shape[1] not in (1, 3):
            raise ArgumentError(
                f"log_image needs H x W, C x H x W or N x C x H x W with 1 or 3 channels for "
                f"`{name}`, not {tuple(images.shape)}."
            )
        if self._entries is not None:
            if images.dtype != torch.uint8:
                images = images.float().nan_to_num().clamp(0, 1).mul(255).round().byte()
            pixels = images.cpu().reshape(shape).expand(-1, 3, -1, -1).numpy().copy()
            self._entries.append(Entry(name, step, pixels))
