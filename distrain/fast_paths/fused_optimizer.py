"""Have torch's optimizers use their fused kernels, unless the user has chosen an implementation.

The option is set only while a step runs, so that a state dict is the same with and without it.
Once an optimizer has its state, the kernel is called without the Python of ``optimizer.step()``.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import SGD, Adam, AdamW, Optimizer

from distrain.fast_paths.fused_kernel import FusedKernel, state_names
from distrain.fast_paths.hooks import has_users_step_hooks

_KINDS = (Adam, AdamW, SGD)  # exactly these, since a subclass may rely on anything
_DTYPES = (torch.float32, torch.float64)
_CHOICES = ("fused", "foreach")

FusedUpdate = Callable[[Tensor | None], None]  # it changes nothing if its argument holds 1


class FusedOptimizers:
    """Owns the step hooks that switch ``fused`` on and off."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.has_fused = False
        self._switched: list[dict[str, Any]] = []
        self._hooks = []
        # By group, for optimizers whose `step` has run once, which a scheduler wants to see.
        self._kernels: dict[Optimizer, dict[int, FusedKernel]] = {}
        for optimizer in optimizers:
            if type(optimizer) in _KINDS:
                self._hooks.append(optimizer.register_step_pre_hook(self._switch_on))
                self._hooks.append(optimizer.register_step_post_hook(self.switch_off))

    def prepare(self, optimizer: Optimizer) -> FusedUpdate | None:
        """An update that equals ``optimizer.step()``, or None if only that will do."""
        kernels = self._kernels.get(optimizer)
        if kernels is None or has_users_step_hooks(optimizer):
            return None
        calls = []
        for index, group in enumerate(optimizer.param_groups):
            if group["fused"] is False or group["foreach"] is not None or not _may_fuse(group):
                return None
            kernel = kernels.get(index)
            if kernel is None or (gradients := kernel.gradients(group)) is None:
                if all(parameter.grad is None for parameter in group["params"]):
                    continue
                kernel = _new_kernel(optimizer, group)
                if kernel is None or (gradients := kernel.gradients(group)) is None:
                    return None
                kernels[index] = kernel
            calls.append((kernel, gradients))
        return partial(_run, calls)

    def forget_tensors(self) -> None:
        """Between calls a load may replace the state, and the old one must then be freed."""
        for kernels in self._kernels.values():
            kernels.clear()

    def switch_off(self, *_: Any) -> None:
        while self._switched:
            group = self._switched.pop()
            group["fused"] = None
            # Fused kernels do not bump the version counter, which autograd and caches rely on.
            increment_version([p for p in group["params"] if p.grad is not None])

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _switch_on(self, optimizer: Optimizer, args: Any, keywords: dict[str, Any]) -> None:
        self._kernels.setdefault(optimizer, {})
        # With any of these, the gradients may yet be replaced.
        if any(args[1:]) or keywords.get("closure") or has_users_step_hooks(optimizer):
            return
        for group in optimizer.param_groups:
            if (
                all(group.get(name) is None for name in _CHOICES)
                and _may_fuse(group)
                and _prepare(optimizer, group)
            ):
                group["fused"] = self.has_fused = True
                self._switched.append(group)


def only_reads_gradients(optimizer: Optimizer) -> bool:
    """torch's SGD adds Nesterov's term into the gradients, in one of its implementations."""
    is_nesterov = any(group.get("nesterov") for group in optimizer.param_groups)
    return type(optimizer) in _KINDS and not is_nesterov and not has_users_step_hooks(optimizer)


def _may_fuse(group: dict[str, Any]) -> bool:
    if group.get("differentiable") or group.get("capturable"):
        return False
    numbers = (group["lr"], group["weight_decay"], *group.get("betas", ()))
    return {*map(type, numbers)} <= {float, int} or not any(map(torch.is_tensor, numbers))


def _new_kernel(optimizer: Optimizer, group: dict[str, Any]) -> FusedKernel | None:
    """None unless each gradient and state has its parameter's layout, all on one device."""
    used = [parameter for parameter in group["params"] if parameter.grad is not None]
    if len({(parameter.device, parameter.dtype) for parameter in used}) != 1:
        return None
    for parameter in used:
        state = optimizer.state.get(parameter, {})
        if not _suits(parameter) or parameter.grad.is_sparse:
            return None
        if parameter.grad.requires_grad or not _same_layout(parameter.grad, parameter):
            return None
        for name in state_names(optimizer, group):
            value = state.get(name)
            if not isinstance(value, Tensor) or value.device != parameter.device:
                return None
            if not (
                value.dtype == torch.float32 if name == "step" else _same_layout(value, parameter)
            ):
                return None
    return FusedKernel(optimizer, group, used)


def _run(calls: list[tuple[FusedKernel, list[Tensor]]], found_inf: Tensor | None) -> None:
    for kernel, gradients in calls:
        kernel.run(gradients, found_inf)


def _prepare(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Fused kernels assume, unchecked, that gradient and state have the parameter's layout."""
    num_with_state = num_used = 0
    for parameter in group["params"]:
        if (gradient := parameter.grad) is None:
            continue
        if not _suits(parameter) or gradient.is_sparse or not _same_layout(gradient, parameter):
            return False
        state = optimizer.state.get(parameter) or {}
        tensors = [v for name, v in state.items() if name != "step" and isinstance(v, Tensor)]
        if any(tensor.shape != parameter.shape for tensor in (gradient, *tensors)):
            return False  # the kernel would write beyond it, where torch's own loop raises
        for name, value in state.items():  # a loaded state may come from another layout
            if name == "step" and parameter.is_cuda:
                state[name] = value.to(parameter.device, torch.float32)
            elif (
                name != "step" and isinstance(value, Tensor) and not _same_layout(value, parameter)
            ):
                state[name] = torch.empty_like(parameter).copy_(value)
        num_used += 1
        num_with_state += state.get("momentum_buffer") is not None
    return num_with_state in (0, num_used)  # fused SGD initialises all momenta or none


def _suits(parameter: Tensor) -> bool:
    is_plain = type(parameter) in (torch.nn.Parameter, Tensor) and parameter.dtype in _DTYPES
    is_plain = is_plain and parameter.layout == torch.strided
    return is_plain and (parameter.is_cpu or parameter.is_cuda) and _is_dense(parameter)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


def _same_layout(one: Tensor, other: Tensor) -> bool:
    # The stride of a dimension of size 1 can be anything.
    is_alike = one.stride() == other.stride() or (one.is_contiguous() and other.is_contiguous())
    return is_alike and one.dtype == other.dtype and one.shape == other.shape
