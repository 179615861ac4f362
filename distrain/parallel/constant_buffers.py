"""Large buffers that training has not changed so far, such as a quantised model's weights."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

Slot = tuple[nn.Module, str]  # since a module may assign a new tensor to a buffer

_LARGE_BYTES = 2**16  # more than any normalisation layer's
# Below both this size and this share of the parameters, copying them in each step costs little.
_MIN_TOTAL_BYTES, _MIN_SHARE = 2**24, 0.25
_NUM_COLUMNS = 251  # a prime, so that moving whole rows changes the columns' sums


class ConstantBuffers:
    """Owns a copy of each on the host, and a checksum of them all on the device.

    It goes by values, since a write through ``.data`` or by a custom kernel leaves no other trace.
    """

    def __init__(self, slots: Sequence[Slot], parameters: Iterable[Tensor]) -> None:
        sizes = {index: _size(buffer_in(slot)) for index, slot in enumerate(slots)}
        large = {index: size for index, size in sizes.items() if size >= _LARGE_BYTES}
        limit = max(_MIN_TOTAL_BYTES, _MIN_SHARE * sum(map(_size, parameters)))
        self.slots = {index: slots[index] for index in large} if sum(large.values()) > limit else {}
        self.forget_values()

    def forget_values(self) -> None:
        """For a load, whose writes say nothing of what training does."""
        self._copies: dict[int, Tensor] = {}
        self._checksum: Tensor | None = None
        self._written: set[int] = set()

    def remove(self, indices: set[int]) -> None:
        self.slots = {index: slot for index, slot in self.slots.items() if index not in indices}
        self._copies = {index: copy for index, copy in self._copies.items() if index in self.slots}
        self._written -= indices

    def written(self) -> set[int]:
        """The indices of those that have changed, whose copies it renews. It waits for a GPU."""
        if not self.slots:
            return set()
        buffers = {index: buffer_in(slot).detach() for index, slot in self.slots.items()}
        checksum = _checksum(buffers.values())
        if self._checksum is None or not torch.equal(checksum, self._checksum):
            self._checksum = checksum
            for index, buffer in buffers.items():
                values = buffer.to("cpu", copy=True)
                if not torch.equal(_bits(values), _bits(self._copies.setdefault(index, values))):
                    self._copies[index] = values
                    self._written.add(index)
        return set(self._written)

    def copies(self) -> Mapping[Slot, Tensor]:
        """The values as of the latest call of ``written``."""
        return {self.slots[index]: values for index, values in self._copies.items()}


def buffer_in(slot: Slot) -> Any:
    return slot[0].__getattr__(slot[1])  # `getattr` first builds an AttributeError, which is slow


def _checksum(buffers: Iterable[Tensor]) -> Tensor:
    """The sums wrap around in their own type, since a wider one would take a copy."""
    parts = []
    for bits in map(_bits, buffers):
        rows, rest = bits.tensor_split([len(bits) - len(bits) % _NUM_COLUMNS])
        parts += [rows.view(-1, _NUM_COLUMNS).sum(0, dtype=bits.dtype), rest]
    return torch.cat([part.view(torch.uint8).to(parts[0].device) for part in parts])


def _bits(buffer: Tensor) -> Tensor:
    """As integers, so that NaN equals NaN."""
    dtype = {1: torch.int8, 2: torch.int16}.get(buffer.element_size(), torch.int32)
    return buffer.reshape(-1).contiguous().view(dtype)


def _size(tensor: Tensor) -> int:
    return 0 if nn.parameter.is_lazy(tensor) else tensor.numel() * tensor.element_size()
