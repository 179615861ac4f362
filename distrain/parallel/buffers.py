"""The models' persistent buffers, such as BatchNorm's statistics, as a few flat tensors.

Each step copies them, to roll back and to sync. A model that keeps its weights in buffers cannot
afford that, so its large ones are left out for as long as they are constant.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from distrain.distributed.communicator import Communicator
from distrain.parallel import replicas
from distrain.parallel.constant_buffers import ConstantBuffers, Slot, buffer_in

_COMMON_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64)


class SavedBuffers(NamedTuple):
    """The buffers as they were before a step."""

    groups: Sequence[Sequence[Slot]] = ()
    packed: Sequence[Tensor] = ()
    constants: Mapping[Slot, Tensor] | None = None

    def restore(self) -> None:
        _unpack(self.groups, self.packed)
        for slot, values in (self.constants or {}).items():
            if (buffer := buffer_in(slot)).shape == values.shape:
                buffer.detach().copy_(values)


class Buffers:
    """Owns the list of buffers. Those that are not constant are grouped by dtype and device."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._slots: list[Slot] = []
        for model in models:
            saved = model.state_dict(keep_vars=True)
            for name, buffer in model.named_buffers():
                if name in saved and not nn.parameter.is_lazy(buffer) and not buffer.is_sparse:
                    owner, _, attribute = name.rpartition(".")
                    self._slots.append((model.get_submodule(owner), attribute))
        self.constants = ConstantBuffers(self._slots, nn.ModuleList(models).parameters())
        self._regroup()

    def __bool__(self) -> bool:
        return bool(self._slots)

    @property
    def has_constants(self) -> bool:
        return bool(self.constants.slots)

    def save(self, is_synced: bool) -> SavedBuffers:
        """Ranks that sync must ``track`` the same buffers, so they do that when they exchange."""
        if not self.has_constants:
            return SavedBuffers(self._groups, self.pack())
        if (written := self.constants.written()) and not is_synced:
            self.track(written)
        return SavedBuffers(self._groups, self.pack(), self.constants.copies())

    def track(self, constants: Iterable[int]) -> None:
        """From now on these are packed with the others."""
        self.constants.remove(set(constants))
        self._regroup()

    def track_unequal(self, comm: Communicator) -> None:
        """After a failure, which may have come between a write and its broadcast. Collective."""
        if slots := self.constants.slots:
            unequal = replicas.differing(comm, list(map(buffer_in, slots.values())))
            self.track(list(slots)[place] for place in unequal)

    def are_finite(self) -> bool:
        written = (buffer_in(self._slots[index]) for index in self.constants.written())
        return all(values.isfinite().all() for values in (*self.pack(), *written))

    def restore_if_spoilt(self, saved: SavedBuffers, veto: Tensor) -> None:
        """Go back if ``veto`` is set and a buffer is not finite, with no wait for the device."""
        now = self.pack()
        if [flat.shape for flat in now] == [flat.shape for flat in saved.packed]:
            is_spoilt = torch.zeros_like(veto, dtype=torch.bool)
            for flat in now:
                if flat.is_floating_point() and flat.element_size() > 1:  # float8 has no isfinite
                    is_spoilt |= ~flat.isfinite().all().to(veto.device)
            is_spoilt &= veto.bool()
            chosen = []
            for old, new in zip(saved.packed, now, strict=True):  # as bytes, whatever the dtype
                raw = old.view(torch.uint8).where(is_spoilt.to(new.device), new.view(torch.uint8))
                chosen.append(raw.view(new.dtype))
            self.unpack(chosen)

    def pack(self) -> list[Tensor]:
        packed = []
        for group in self._groups:
            packed.append(torch.cat([_flat(buffer_in(slot)) for slot in group]))
        return packed

    def unpack(self, packed: Sequence[Tensor]) -> None:
        _unpack(self._groups, packed)

    def to_bytes(self) -> bytes:
        """For buffers on the CPU."""
        return b"".join(flat.view(torch.uint8).numpy().tobytes() for flat in self.pack())

    def load_bytes(self, raw: bytes) -> None:
        packed, start = [], 0
        for group in self._groups:
            buffers = list(map(buffer_in, group))
            stop, dtype = start + sum(buffer.nbytes for buffer in buffers), buffers[0].dtype
            part = bytearray(raw[start:stop])
            packed.append(torch.frombuffer(part, dtype=dtype) if part else torch.empty(0))
            start = stop
        self.unpack(packed)

    def _regroup(self) -> None:
        groups: dict[object, list[Slot]] = defaultdict(list)
        for index, slot in enumerate(self._slots):
            if index not in self.constants.slots:
                groups[buffer_in(slot).dtype, buffer_in(slot).device].append(slot)
        self._groups = list(groups.values())


def _unpack(groups: Sequence[Sequence[Slot]], packed: Sequence[Tensor]) -> None:
    for group, flat in zip(groups, packed, strict=True):
        buffers = [buffer_in(slot).detach() for slot in group]
        sizes = [buffer.numel() for buffer in buffers]
        if sum(sizes) == flat.numel():  # otherwise a buffer was resized after `pack`
            pairs = zip(buffers, flat.split_with_sizes(sizes), strict=True)
            values = [
                each if buffer.ndim == 1 else each.view(buffer.shape) for buffer, each in pairs
            ]
            if flat.dtype in _COMMON_DTYPES:
                torch._foreach_copy_(buffers, values)  # private torch API: one kernel for all
            else:
                for buffer, own in zip(buffers, values, strict=True):
                    buffer.copy_(own)


def _flat(buffer: Tensor) -> Tensor:
    buffer = buffer.detach() if buffer.requires_grad else buffer
    return buffer if buffer.ndim == 1 else buffer.reshape(-1)
