"""Find the hooks on a module or an optimizer. Private torch API, with no public equivalent."""

import sys
from collections import OrderedDict
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

_MODULE_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_OWN_HOOKS = {"distrain.step.direct_steps", "distrain.fast_paths.fused_optimizer"}


def tables_of(module: nn.Module) -> list[OrderedDict[int, Any]]:
    return [
        value
        for name, value in vars(module).items()
        if name.startswith(("_forward_", "_backward_")) and isinstance(value, OrderedDict)
    ]


def is_observed(module: nn.Module) -> bool:
    """Whether a hook or a patched ``forward`` sees the module's inputs, outputs or gradients."""
    own, shared = vars(module), vars(nn.modules.module)
    if "forward" in own or any(own[name] or shared[f"_global{name}"] for name in _MODULE_TABLES):
        return True
    return any(parameter._backward_hooks for parameter in module.parameters(recurse=False))


def count_hooks(module: nn.Module) -> int:
    """The hooks on the module itself, and on its own parameters."""
    on_parameters = [p._backward_hooks or () for p in module.parameters(recurse=False)]
    return sum(map(len, (*tables_of(module), *on_parameters)))


def has_gradient_hook(parameter: torch.Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def has_own_loading(module: nn.Module) -> bool:
    """Whether ``load_state_dict`` may do more for this module than copy its tensors."""
    kind = type(module)
    methods = (kind.load_state_dict, kind._load_from_state_dict)
    is_stock = all(method.__module__.startswith("torch.nn.modules.") for method in methods)
    return not is_stock or bool(
        module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    )


def is_transformed() -> bool:
    """Whether this runs inside ``torch.func.vmap`` or a similar transform."""
    return torch._C._are_functorch_transforms_active()


def has_users_step_hooks(optimizer: Optimizer) -> bool:
    own, shared = vars(optimizer), vars(sys.modules[Optimizer.__module__])
    step = own.get("step")  # a scheduler wraps it, only to record that it was called
    wraps_torchs_own = getattr(step, "__wrapped__", None) is type(optimizer).step
    if step is not None and not (wraps_torchs_own and hasattr(step, "_wrapped_by_lr_sched")):
        return True
    hooks = (
        *own["_optimizer_step_pre_hooks"].values(),
        *own["_optimizer_step_post_hooks"].values(),
        *shared["_global_optimizer_pre_hooks"].values(),
        *shared["_global_optimizer_post_hooks"].values(),
    )
    modules = {getattr(hook, "__module__", None) for hook in hooks}
    return not modules <= _OWN_HOOKS


def next_hook_id() -> int:
    """Every hook that is registered from now on has at least this id."""
    return RemovableHandle.next_id
