"""The models' persistent buffers, such as BatchNorm's statistics, as a few flat tensors."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


class Buffers:
    """Owns the list of buffers, grouped by dtype and device."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        # A module may assign a new tensor to a buffer, so keep the module and the name.
        slots: dict[object, list[tuple[nn.Module, str]]] = defaultdict(list)
        for model in models:
            saved = model.state_dict(keep_vars=True)
            for name, buffer in model.named_buffers():
                if name in saved and not nn.parameter.is_lazy(buffer) and not buffer.is_sparse:
                    owner, _, attribute = name.rpartition(".")
                    place = (model.get_submodule(owner), attribute)
                    slots[buffer.dtype, buffer.device].append(place)
        self._groups = list(slots.values())

    def __bool__(self) -> bool:
        return bool(self._groups)

    def pack(self) -> list[Tensor]:
        packed = []
        for group in self._groups:
            packed.append(torch.cat([_flat(_get(module, name)) for module, name in group]))
        return packed

    def unpack(self, packed: Sequence[Tensor]) -> None:
        for group, flat in zip(self._groups, packed, strict=True):
            buffers = [_get(module, name).detach() for module, name in group]
            sizes = [buffer.numel() for buffer in buffers]
            if sum(sizes) == flat.numel():  # otherwise a buffer was resized after `pack`
                for buffer, values in zip(buffers, flat.split_with_sizes(sizes), strict=True):
                    buffer.copy_(values if buffer.ndim == 1 else values.view(buffer.shape))

    def to_bytes(self) -> bytes:
        """For buffers on the CPU."""
        return b"".join(flat.view(torch.uint8).numpy().tobytes() for flat in self.pack())

    def load_bytes(self, raw: bytes) -> None:
        packed, start = [], 0
        for group in self._groups:
            buffers = [_get(module, name) for module, name in group]
            stop, dtype = start + sum(buffer.nbytes for buffer in buffers), buffers[0].dtype
            part = bytearray(raw[start:stop])
            packed.append(torch.frombuffer(part, dtype=dtype) if part else torch.empty(0))
            start = stop
        self.unpack(packed)


def _get(module: nn.Module, name: str) -> Any:
    return module.__getattr__(name)  # `getattr` first builds an AttributeError, which is slow


def _flat(buffer: Tensor) -> Tensor:
    buffer = buffer.detach() if buffer.requires_grad else buffer
    return buffer if buffer.ndim == 1 else buffer.reshape(-1)
