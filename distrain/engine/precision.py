"""Autocast and loss scaling, with the same code for CUDA and the CPU."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch.optim import Optimizer

from distrain.distributed.shards import local
from distrain.parallel import ParallelStrategy

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_FULL_PRECISION = nullcontext()


class _OverflowProbe:
    """A fake optimizer for GradScaler, which calls its ``step`` only if the gradients are finite.

    Given a real fused optimizer, the scaler would call ``step`` even on an overflow, which hides
    the skip and corrupts fused SGD's momentum. It would also allow only one step for each batch.
    """

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self.param_groups = [{"params": parameters}]
        self.has_stepped = False

    def step(self) -> None:
        self.has_stepped = True


class Precision:
    """Owns the ``GradScaler``."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._device_type = device.type
        self._dtype = _DTYPES.get(name)
        self._scaler = torch.amp.GradScaler(device.type, enabled=name == "fp16")
        self._probes: list[
            _OverflowProbe
        ] = []  # kept alive, since the scaler identifies them by id()
        # Stays true once set, since an operator may keep gradients from batch to batch.
        self.are_gradients_scaled = False

    def autocast(self) -> AbstractContextManager[Any]:
        if self._dtype is None:
            return _FULL_PRECISION
        return torch.autocast(self._device_type, dtype=self._dtype)

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        self.are_gradients_scaled = self._dtype is torch.float16
        return self._scaler.scale(loss) if self.are_gradients_scaled else loss

    def current_scale(self) -> float:
        return self._scaler.get_scale() if self.are_gradients_scaled else 1.0

    def unscale(self, parameters: Sequence[torch.Tensor], strategy: ParallelStrategy) -> bool:
        """Unscale the gradients in place. Return False if they have overflowed."""
        if not self.are_gradients_scaled or all(p.grad is None for p in parameters):
            return True
        if not strategy.is_sharded:
            return self._unscale(parameters)
        rows = [local(p.grad) for p in parameters if p.grad is not None]
        # With a zero, since the scaler refuses a rank that has no rows at all.
        rows = [*filter(torch.Tensor.numel, rows), rows[0].new_zeros(1)]
        is_finite = self._unscale(list(map(_with_gradient, rows)))
        if strategy.any_shard(not is_finite) and is_finite:  # so that all lower their scale
            return self._unscale([_with_gradient(rows[-1].fill_(math.inf))])
        return is_finite

    def _unscale(self, parameters: Sequence[torch.Tensor]) -> bool:
        probe = _OverflowProbe(parameters)
        self._probes.append(probe)
        self._scaler.step(cast(Optimizer, probe))
        return probe.has_stepped

    def end_batch(self) -> None:
        if self._probes:
            self._scaler.update()
        self._probes.clear()

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        # A checkpoint made without fp16 has no scale, so start from the initial one.
        self._scaler = torch.amp.GradScaler(self._device_type, enabled=self._scaler.is_enabled())
        if state:
            self._scaler.load_state_dict(dict(state))


def _with_gradient(gradient: torch.Tensor) -> torch.Tensor:
    """A stand-in for a parameter, which takes no memory."""
    owner = gradient.detach()
    owner.grad = gradient
    return owner
