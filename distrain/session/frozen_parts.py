"""Find the frozen parts of a model that training must leave in eval mode."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn


class FrozenPart(NamedTuple):
    """A submodule that came frozen and in eval mode. Its ``layers`` stay so until it is thawed."""

    module: nn.Module
    layers: list[nn.Module]

    def keep_in_eval(self) -> None:
        if not _is_trainable(self.module):
            for layer in self.layers:
                layer.training = False


def frozen_parts(model: nn.Module, came_in_eval: bool = False) -> Iterator[FrozenPart]:
    """Those of a model as its creator has returned it.

    A pretrained model arrives in eval mode as a whole, which says nothing of what is meant for its
    parts. So within one that has trainable weights, only frozen running statistics are kept.
    """
    came_in_eval |= not model.training
    for child in model.children():
        if _is_trainable(child):
            yield from frozen_parts(child, came_in_eval)
        elif next(child.parameters(), None) is not None:
            layers = [layer for layer in child.modules() if not layer.training]
            if came_in_eval:
                layers = [each for each in layers if getattr(each, "track_running_stats", False)]
            if layers:
                yield FrozenPart(child, layers)


def _is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
