"""Autocast and loss scaling, by one path for CUDA and the CPU."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch.optim import Optimizer

from distrain.errors import ArgumentError

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class _Gate:
    """Stands in for an optimizer before GradScaler, which opens it only for finite gradients.

    Given a fused optimizer itself, the scaler would call ``step`` even on an overflow, which
    hides the skip and corrupts fused SGD's momentum. It would also allow one step a batch only.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.param_groups = optimizer.param_groups
        self.is_open = False

    def step(self) -> None:
        self.is_open = True


class Precision:
    def __init__(self, name: str, device: torch.device) -> None:
        self._device_type = device.type
        self._dtype = _DTYPES.get(name)
        self._scaler = torch.amp.GradScaler(device.type, enabled=name == "fp16")
        self._gates: list[_Gate] = []  # kept alive, since the scaler knows them by id
        self._gradients_are_scaled = False
        self._is_stepping = False

    def autocast(self) -> AbstractContextManager[Any]:
        if self._dtype is None:
            return nullcontext()
        return torch.autocast(self._device_type, dtype=self._dtype)

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        self._gradients_are_scaled = self._scaler.is_enabled()
        return self._scaler.scale(loss)

    def step(self, optimizer: Optimizer) -> bool:
        """Unscale and step. Return False if the gradients overflowed and nothing was done."""
        if self._gradients_are_scaled and _has_gradients(optimizer):
            gate = _Gate(optimizer)
            self._gates.append(gate)
            self._scaler.step(cast(Optimizer, gate))
            if not gate.is_open:
                return False
        self._is_stepping = True
        try:
            optimizer.step()
        finally:
            self._is_stepping = False
        return True

    def refuse_scaled_step(self, *_: Any) -> None:
        """An optimizer hook against a plain step on gradients that are still scaled."""
        if self._gradients_are_scaled and not self._is_stepping:
            raise ArgumentError(
                "Under fp16, self.backward(loss) leaves scaled gradients. "
                "Call self.step(optimizer) in place of optimizer.step()."
            )

    def end_batch(self) -> None:
        if self._gates:
            self._scaler.update()
        self._gates.clear()
        self._gradients_are_scaled = False

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        # A run without fp16 saved no scale; begin as a new run does.
        self._scaler = torch.amp.GradScaler(self._device_type, enabled=self._scaler.is_enabled())
        if state:
            self._scaler.load_state_dict(dict(state))


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(p.grad is not None for group in optimizer.param_groups for p in group["params"])
