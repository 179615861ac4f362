"""Which hooks a module or an optimizer has. Private in torch, which has no way to list them."""

import sys
from collections import OrderedDict
from typing import Any

from torch import nn
from torch.optim import Optimizer

_MODULE_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def tables_of(module: nn.Module) -> list[OrderedDict[int, Any]]:
    return [
        value
        for name, value in vars(module).items()
        if name.startswith(("_forward_", "_backward_")) and isinstance(value, OrderedDict)
    ]


def is_observed(module: nn.Module) -> bool:
    """Whether code other than its class's sees what goes in and out."""
    own, shared = vars(module), vars(nn.modules.module)
    return "forward" in own or any(own[name] or shared[f"_global{name}"] for name in _MODULE_TABLES)


def num_step_hooks(optimizer: Optimizer) -> int:
    own, shared = vars(optimizer), vars(sys.modules[Optimizer.__module__])
    step = own.get("step")  # a scheduler wraps it, only to note that it was called
    count = step is not None and not hasattr(step, "_wrapped_by_lr_sched")
    return count + sum(
        len(own[f"_optimizer_step_{when}_hooks"]) + len(shared[f"_global_optimizer_{when}_hooks"])
        for when in ("pre", "post")
    )
