"""Optimizers that evaluate the loss themselves, through a closure, as LBFGS does."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from distrain.engine.optimizer import parameters_of
from distrain.parallel import ParallelStrategy


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def with_global_loss(
    closure: Callable[[], Any], optimizer: Optimizer, strategy: ParallelStrategy
) -> Callable[[], Any]:
    """A closure with the same loss and gradients on all ranks, so that all search alike."""

    def global_closure() -> Any:
        loss = closure()
        strategy.sync_changed_gradients(parameters_of([optimizer]))
        if isinstance(loss, Tensor) and loss.numel() == 1:
            return torch.full_like(loss, strategy.global_loss(loss.item()))
        return strategy.global_loss(loss) if isinstance(loss, float) else loss

    return global_closure


class UpdateBackup:
    """Owns a copy of what an optimizer changes, since it may fail between two evaluations."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._weights = [(p, p.detach().clone()) for p in parameters_of([optimizer])]
        self._state = copy.deepcopy(optimizer.state_dict())

    def restore(self) -> None:
        for parameter, saved in self._weights:
            parameter.detach().copy_(saved)
        self._optimizer.load_state_dict(self._state)
