"""The models' persistent buffers, such as BatchNorm's statistics, as a few flat tensors.

Each step copies them, to roll back and to sync. A model that keeps its weights in buffers, as
quantised ones do, cannot afford that. Its large buffers count as constants until one is written.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_LARGE_BYTES = 2**16  # more than any normalisation layer's
# Large buffers are weights if together they exceed both this size and this share of the parameters.
_WEIGHTS_BYTES, _WEIGHTS_SHARE = 2**24, 0.25

Slot = tuple[nn.Module, str]  # since a module may assign a new tensor to a buffer


class _Constant:
    """A large buffer, and a copy on the host of the values that it had."""

    def __init__(self, slot: Slot, was_written: bool = False) -> None:
        self._slot, self._tensor, self.was_written = slot, _get(*slot), was_written
        self._version = version_of(self._tensor)
        self._values = self._tensor.detach().to("cpu", copy=True)

    def has_changed(self, by_value: bool = False) -> bool:
        """A write through ``.data``, or by a custom kernel, shows only ``by_value``."""
        tensor = _get(*self._slot)
        if tensor is not self._tensor or version_of(tensor) != self._version:
            return True
        return by_value and not torch.equal(_as_bytes(tensor.cpu()), _as_bytes(self._values))

    def restore(self) -> None:
        if (tensor := _get(*self._slot)).shape == self._values.shape:
            tensor.detach().copy_(self._values)


class SavedBuffers(NamedTuple):
    """The buffers as they were before a step."""

    groups: Sequence[Sequence[Slot]] = ()
    packed: Sequence[Tensor] = ()
    constants: Sequence[_Constant] = ()
    is_first: bool = False  # if so, the constants' copies cannot have missed a write

    def restore(self) -> None:
        _unpack(self.groups, self.packed)
        for constant in self.constants:
            if constant.has_changed(by_value=self.is_first):
                constant.restore()


class Buffers:
    """Owns the list of buffers. Those that are no constants are grouped by dtype and device."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._slots: list[Slot] = []
        for model in models:
            saved = model.state_dict(keep_vars=True)
            for name, buffer in model.named_buffers():
                if name in saved and not nn.parameter.is_lazy(buffer) and not buffer.is_sparse:
                    owner, _, attribute = name.rpartition(".")
                    self._slots.append((model.get_submodule(owner), attribute))
        sizes = dict(enumerate(_size(_get(*slot)) for slot in self._slots))
        large = {index: size for index, size in sizes.items() if size >= _LARGE_BYTES}
        parameter_bytes = sum(map(_size, nn.ModuleList(models).parameters()))
        limit = max(_WEIGHTS_BYTES, _WEIGHTS_SHARE * parameter_bytes)
        self.holds_weights = sum(large.values()) > limit
        # By the slot's index. Each is copied before the first step, since a load may come first.
        self._constants: dict[int, _Constant | None] = dict.fromkeys(
            large if self.holds_weights else ()
        )
        self._num_steps = 0
        self._regroup()

    def __bool__(self) -> bool:
        return bool(self._slots)

    def save(self) -> SavedBuffers:
        """Call it before each step."""
        self._num_steps += 1
        constants = []
        for index, constant in self._constants.items():
            if constant is None or constant.has_changed():
                constant = _Constant(self._slots[index], was_written=constant is not None)
                self._constants[index] = constant
            constants.append(constant)
        return SavedBuffers(self._groups, self.pack(), constants, self._num_steps == 1)

    def written_constants(self) -> list[int]:
        """Values are compared whenever the steps have doubled, since that waits for the device."""
        by_value = self._num_steps.bit_count() == 1
        return [
            index
            for index, constant in self._constants.items()
            if constant and (constant.was_written or constant.has_changed(by_value))
        ]

    def track(self, written_constants: Iterable[int]) -> None:
        """From now on these are packed with the others. All ranks must pass the same ones."""
        if indices := set(written_constants):
            self._constants = {i: c for i, c in self._constants.items() if i not in indices}
            self._regroup()

    def forget_values(self) -> None:
        """For a load, whose writes say nothing of what training does."""
        self._constants, self._num_steps = dict.fromkeys(self._constants), 0

    def are_finite(self) -> bool:
        written = (_get(*self._slots[index]) for index in self.written_constants())
        return all(values.isfinite().all() for values in (*self.pack(), *written))

    def pack(self) -> list[Tensor]:
        packed = []
        for group in self._groups:
            packed.append(torch.cat([_flat(_get(module, name)) for module, name in group]))
        return packed

    def unpack(self, packed: Sequence[Tensor]) -> None:
        _unpack(self._groups, packed)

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

    def _regroup(self) -> None:
        groups: dict[object, list[Slot]] = defaultdict(list)
        for index, slot in enumerate(self._slots):
            if index not in self._constants:
                groups[_get(*slot).dtype, _get(*slot).device].append(slot)
        self._groups = list(groups.values())


def version_of(tensor: Tensor) -> int:
    # Private torch API: it counts the changes in place, which an inference tensor cannot have.
    return 0 if tensor.is_inference() else tensor._version


def _unpack(groups: Sequence[Sequence[Slot]], packed: Sequence[Tensor]) -> None:
    for group, flat in zip(groups, packed, strict=True):
        buffers = [_get(module, name).detach() for module, name in group]
        sizes = [buffer.numel() for buffer in buffers]
        if sum(sizes) == flat.numel():  # otherwise a buffer was resized after `pack`
            for buffer, values in zip(buffers, flat.split_with_sizes(sizes), strict=True):
                buffer.copy_(values if buffer.ndim == 1 else values.view(buffer.shape))


def _get(module: nn.Module, name: str) -> Any:
    return module.__getattr__(name)  # `getattr` first builds an AttributeError, which is slow


def _flat(buffer: Tensor) -> Tensor:
    buffer = buffer.detach() if buffer.requires_grad else buffer
    return buffer if buffer.ndim == 1 else buffer.reshape(-1)


def _as_bytes(buffer: Tensor) -> Tensor:
    """As which NaN equals itself."""
    return _flat(buffer).contiguous().view(torch.uint8)


def _size(tensor: Tensor) -> int:
    return 0 if nn.parameter.is_lazy(tensor) else tensor.numel() * tensor.element_size()
