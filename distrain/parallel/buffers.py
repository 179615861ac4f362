"""The models' persistent buffers, such as BatchNorm's statistics, as a few flat tensors."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import nn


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

    def pack(self) -> list[torch.Tensor]:
        return [
            torch.cat([getattr(module, name).detach().reshape(-1) for module, name in group])
            for group in self._groups
        ]

    def unpack(self, packed: Sequence[torch.Tensor]) -> None:
        for group, flat in zip(self._groups, packed, strict=True):
            buffers = [getattr(module, name).detach() for module, name in group]
            sizes = [buffer.numel() for buffer in buffers]
            if sum(sizes) == len(flat):  # otherwise a buffer was resized after `pack`
                for buffer, values in zip(buffers, flat.split(sizes), strict=True):
                    buffer.copy_(values.view(buffer.shape))
