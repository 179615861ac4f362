"""Call an optimizer's fused kernel directly: ``optimizer.step()`` costs more than a small update.

The kernels are private torch API. Its public functions sort the tensors anew in each call.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import SGD, Optimizer

_GRADIENT, _IS_SPARSE = attrgetter("grad"), attrgetter("is_sparse")
_TRAITS = attrgetter("shape", "dtype", "requires_grad")


class FusedKernel:
    """Owns the lists of one parameter group's tensors, which are checked in full only once."""

    def __init__(self, optimizer: Optimizer, group: dict[str, Any], used: Sequence[Tensor]) -> None:
        self._optimizer, self._group = optimizer, group
        self._weights = [parameter.detach() for parameter in used]  # which need no `no_grad`
        self._names = state_names(optimizer, group)
        states = [optimizer.state.get(parameter, {}) for parameter in used]
        self._columns = [[state[name] for state in states] for name in self._names]
        # As arrays, since a tensor operation for each would take as long as a small update.
        steps = self._columns[0] if "step" in self._names else []
        self._steps_on_cpu = [step.numpy() for step in steps if step.is_cpu]
        self._checked = self._facts(used, [parameter.grad for parameter in used])
        self._held = [*used, *_state_values(optimizer)]  # so that their ids stay theirs

    def gradients(self, group: dict[str, Any]) -> list[Tensor] | None:
        """The gradients, if all is still as it was checked. The kernel itself checks nothing."""
        used = group["params"]
        gradients = [gradient for gradient in map(_GRADIENT, used) if gradient is not None]
        if len(gradients) != len(used):
            used = [parameter for parameter in used if parameter.grad is not None]
        if group is not self._group or any(map(_IS_SPARSE, gradients)):
            return None
        return gradients if self._facts(used, gradients) == self._checked else None

    def _facts(self, parameters: Sequence[Tensor], gradients: Sequence[Any]) -> tuple[Any, ...]:
        return (
            state_names(self._optimizer, self._group),
            *map(id, parameters),
            *map(Tensor.data_ptr, parameters),
            *map(_TRAITS, gradients),
            *map(Tensor.stride, gradients),
            *map(id, _state_values(self._optimizer)),
        )

    def run(self, gradients: list[Tensor], found_inf: Tensor | None) -> None:
        """Update as the optimizer would, or change nothing if ``found_inf`` holds 1."""
        group, parameters = self._group, self._weights
        options = {name: group[name] for name in ("lr", "weight_decay", "maximize")}
        if type(self._optimizer) is SGD:
            options |= {name: group[name] for name in ("momentum", "dampening", "nesterov")}
            momenta = self._columns[0] if self._columns else []
            torch._fused_sgd_(
                parameters, gradients, momenta, **options, is_first_step=False, found_inf=found_inf
            )
        else:
            steps, means, squares, *maxima = self._columns
            for step in self._steps_on_cpu:
                step[()] += 1
            if not self._steps_on_cpu:
                torch._foreach_add_(steps, 1)
            kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
            options["beta1"], options["beta2"] = group["betas"]
            tensors = (parameters, gradients, means, squares, maxima[0] if maxima else [], steps)
            kernel(*tensors, **options, eps=group["eps"], amsgrad=bool(maxima), found_inf=found_inf)
            if found_inf is not None:
                torch._foreach_sub_(steps, [found_inf] * len(steps))
        increment_version(parameters)


def _state_values(optimizer: Optimizer) -> Iterator[Any]:
    return chain.from_iterable(map(dict.values, optimizer.state.values()))


def state_names(optimizer: Optimizer, group: dict[str, Any]) -> tuple[str, ...]:
    if type(optimizer) is SGD:
        return ("momentum_buffer",) if group["momentum"] else ()
    return ("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 4 if group["amsgrad"] else 3]
