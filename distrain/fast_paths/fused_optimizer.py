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
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from distrain.fast_paths.hooks import has_users_step_hooks

_KINDS = (Adam, AdamW, SGD)  # exactly these, since a subclass may rely on anything
_DTYPES = (torch.float32, torch.float64)
_CHOICES = ("fused", "foreach")
_ADAM_OPTIONS = ("amsgrad", "lr", "weight_decay", "eps", "maximize", "decoupled_weight_decay")
_SGD_OPTIONS = ("weight_decay", "momentum", "lr", "dampening", "nesterov", "maximize")

Update = Callable[[Tensor | None], None]  # it changes nothing if its argument holds 1


class FusedOptimizers:
    """Owns the step hooks that switch ``fused`` on and off."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.has_fused = False
        self._switched: list[dict[str, Any]] = []
        self._hooks = []
        self._have_stepped: set[Optimizer] = set()  # which a scheduler wants to have seen once
        for optimizer in optimizers:
            if type(optimizer) in _KINDS:
                self._hooks.append(optimizer.register_step_pre_hook(self._switch_on))
                self._hooks.append(optimizer.register_step_post_hook(self.switch_off))

    def prepare(self, optimizer: Optimizer) -> Update | None:
        """An update that equals ``optimizer.step()``, or None if only that will do."""
        if optimizer not in self._have_stepped or has_users_step_hooks(optimizer):
            return None
        calls = []
        for group in optimizer.param_groups:
            if (call := _kernel_call(optimizer, group)) is None:
                return None
            calls.append(call)
        return partial(_run, calls)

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
        self._have_stepped.add(optimizer)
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
    numbers = (group["lr"], group["weight_decay"], *group.get("betas", ()))
    is_special = group.get("differentiable") or group.get("capturable")
    return not is_special and not any(isinstance(number, Tensor) for number in numbers)


def _kernel_call(optimizer: Optimizer, group: dict[str, Any]) -> "partial[None] | None":
    """None unless each gradient and state has its parameter's shape, strides and dtype."""
    if group["fused"] is False or group["foreach"] is not None or not _may_fuse(group):
        return None
    if is_sgd := type(optimizer) is SGD:
        names = ["momentum_buffer"] if group["momentum"] else []
    else:
        names = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 3 if group["amsgrad"] else 2]
    parameters, gradients, steps = [], [], []
    moments: list[list[Any]] = [[], [], []]
    for parameter in group["params"]:
        if (gradient := parameter.grad) is None:
            continue
        state, shape = optimizer.state.get(parameter, {}), parameter.shape
        if not _suits(parameter) or gradient.is_sparse:
            return None
        dtype, strides = parameter.dtype, parameter.stride()
        for column, name in zip(moments, names, strict=False):
            moment = state.get(name)
            if moment is None or moment.shape != shape or moment.dtype is not dtype:
                return None
            if moment.stride() != strides and not _same_layout(moment, parameter):
                return None
            column.append(moment)
        if not _same_layout(gradient, parameter):
            return None
        if not is_sgd:
            if parameter.is_cuda and not state["step"].is_cuda:
                return None
            steps.append(state["step"])
        parameters.append(parameter)
        gradients.append(gradient)
    if is_sgd:
        options = {name: group[name] for name in _SGD_OPTIONS}
        return partial(
            sgd, parameters, gradients, moments[0] or [None] * len(parameters), **options
        )
    options = {name: group[name] for name in _ADAM_OPTIONS}
    options["beta1"], options["beta2"] = group["betas"]
    return partial(
        adam, parameters, gradients, moments[0], moments[1], moments[2], steps, **options
    )


def _run(calls: "list[partial[None]]", found_inf: Tensor | None) -> None:
    with torch.no_grad():
        for call in calls:
            call(fused=True, foreach=False, found_inf=found_inf)
            increment_version(call.args[0])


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
