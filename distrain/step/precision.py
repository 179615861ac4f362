"""Autocast and loss scaling, with the same code for CUDA and the CPU."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "bf16-true": torch.bfloat16}
_FULL_PRECISION = nullcontext()


def rescale(parameters: Sequence[Tensor], factor: Tensor) -> None:
    """Multiply the gradients, all ranks alike, so that this counts as no change to be synced."""
    found = (gradient.data for p in parameters if (gradient := p.grad) is not None)
    for device, gradients in groupby(found, attrgetter("device")):
        torch._foreach_mul_(list(gradients), factor.to(device))  # private: one kernel for all


class _OverflowProbe:
    """A fake fused optimizer, to which GradScaler hands its overflow flag without reading it.

    Given a real fused optimizer, the scaler would hide the skip, and an overflow in the first step
    would corrupt SGD's momentum. It would also allow only one step for each batch.
    """

    _step_supports_amp_scaling = True  # private torch API, by which fused optimizers say so
    found_inf: Tensor

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.param_groups = [{"params": parameters}]

    def step(self) -> Tensor:
        return self.found_inf.clamp(max=1)


class Precision:
    """Owns the ``GradScaler``. The scale is the same for all batches of a step."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._device = device
        self._dtype = _DTYPES.get(name)
        self._scaler = torch.amp.GradScaler(device.type, enabled=name == "fp16")
        self._probes: list[_OverflowProbe] = []  # kept alive, since the scaler knows them by id()
        # These stay true once set, since an operator may keep gradients from batch to batch.
        self.are_gradients_scaled = self.has_trained_in_fp16 = False

    def autocast(self) -> AbstractContextManager[Any]:
        if self._dtype is None:
            return _FULL_PRECISION
        self.has_trained_in_fp16 |= self._dtype is torch.float16 and torch.is_grad_enabled()
        return torch.autocast(self._device.type, dtype=self._dtype)

    def scale(self, loss: Tensor) -> Tensor:
        self.are_gradients_scaled = self._dtype is torch.float16
        return self._scaler.scale(loss) if self.are_gradients_scaled else loss

    def factor(self, is_scaling: bool) -> Tensor:
        """The loss scale, or else its inverse, on the device. Each is a power of two."""
        scale = self._scaler.scale(torch.ones((), device=self._device))
        return scale if is_scaling else scale.reciprocal()

    def unscale(self, parameters: Sequence[Tensor]) -> Tensor:
        """Unscale the gradients in place. Return 1.0 on the device if they have overflowed."""
        self._probes.append(probe := _OverflowProbe(parameters))
        self._scaler.unscale_(cast(Optimizer, probe))
        return cast(Tensor, self._scaler.step(cast(Optimizer, probe)))

    def note_overflow(self) -> None:
        """One in another rank's shard, so that all lower their scale."""
        stand_in = torch.zeros(1, device=self._device)
        stand_in.grad = torch.full_like(stand_in, math.inf)
        self.unscale([stand_in])

    def update_scale(self) -> None:
        if self._probes:
            self._scaler.update()
        self._probes.clear()

    def forget_overflows(self) -> None:
        """Those of a step that is rolled back, whose gradients may have been garbage."""
        if self._probes:
            self.load_state_dict(self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        # A checkpoint made without fp16 has no scale, so start from the initial one.
        self._scaler = torch.amp.GradScaler(self._device.type, enabled=self._scaler.is_enabled())
        self._probes.clear()
        if state:
            self._scaler.load_state_dict(dict(state))
