"""Autocast and loss scaling, by one path for CUDA and the CPU."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch.optim import Optimizer

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class _Gate:
    """Stands in for an optimizer before GradScaler, which opens it only for finite gradients.

    Given a fused optimizer itself, the scaler would call ``step`` even on an overflow, which
    hides the skip and corrupts fused SGD's momentum. It would also allow one step a batch only.
    """

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self.param_groups = [{"params": parameters}]
        self.is_open = False

    def step(self) -> None:
        self.is_open = True


class Precision:
    def __init__(self, name: str, device: torch.device) -> None:
        self._device_type = device.type
        self._dtype = _DTYPES.get(name)
        self._scaler = torch.amp.GradScaler(device.type, enabled=name == "fp16")
        self._gates: list[_Gate] = []  # kept alive, since the scaler knows them by id
        # Once true it stays so, since an operator may keep gradients from batch to batch.
        self.are_gradients_scaled = False

    def autocast(self) -> AbstractContextManager[Any]:
        if self._dtype is None:
            return nullcontext()
        return torch.autocast(self._device_type, dtype=self._dtype)

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        self.are_gradients_scaled = self._scaler.is_enabled()
        return self._scaler.scale(loss)

    def current_scale(self) -> float:
        return self._scaler.get_scale() if self.are_gradients_scaled else 1.0

    def unscale(self, parameters: Sequence[torch.Tensor]) -> bool:
        """Bring the gradients back to their true size. Return False if they have overflowed."""
        if not self.are_gradients_scaled or all(p.grad is None for p in parameters):
            return True
        gate = _Gate(parameters)
        self._gates.append(gate)
        self._scaler.step(cast(Optimizer, gate))
        return gate.is_open

    def end_batch(self) -> None:
        if self._gates:
            self._scaler.update()
        self._gates.clear()

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        # A run without fp16 saved no scale; begin as a new run does.
        self._scaler = torch.amp.GradScaler(self._device_type, enabled=self._scaler.is_enabled())
        if state:
            self._scaler.load_state_dict(dict(state))
