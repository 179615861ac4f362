"""Run stretches of convolutions with the channels last, where nothing else can see it.

The weights keep their layout, and each stretch hands on a contiguous tensor. So ``view`` works
wherever it did, and dropout draws the same masks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from distrain.replica.hooks import is_observed

_ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid)
_POOLS = (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d)
_BLIND_TO_LAYOUT = {nn.Conv2d, nn.BatchNorm2d, nn.Identity, *_ACTIVATIONS, *_POOLS}


class ChannelsLast:
    def __init__(self, models: list[nn.Module]) -> None:
        self._sequences = [
            module
            for module in nn.ModuleList(models).modules()
            if isinstance(module, nn.Sequential)
            and type(module).forward is nn.Sequential.forward
            and _gains(module)
        ]

    def __bool__(self) -> bool:
        return bool(self._sequences)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Only for a forward pass, so that no copy or export of the model carries it."""
        own = [sequence for sequence in self._sequences if "forward" not in vars(sequence)]
        for sequence in own:
            vars(sequence)["forward"] = partial(_forward, sequence)
        try:
            yield
        finally:
            for sequence in own:
                del vars(sequence)["forward"]


def _gains(sequence: nn.Sequential) -> bool:
    """Max pooling is what is slow with the channels first. Elsewhere the copies cost as much."""
    kinds = {type(layer) for layer in sequence}
    return nn.Conv2d in kinds and nn.MaxPool2d in kinds


def _forward(sequence: nn.Sequential, input: Any) -> Any:
    value, is_converted = input, False
    for layer in _pooling_first(list(sequence)):
        is_blind = _is_blind(layer)
        if is_converted and not is_blind:
            value, is_converted = value.contiguous(), False
        elif not is_converted and is_blind and _may_convert(layer, value):
            # Unlike contiguous(), this also marks an image of one channel.
            value, is_converted = value.to(memory_format=torch.channels_last), True
        value = layer(value)
    return value.contiguous() if is_converted else value


def _is_blind(layer: nn.Module) -> bool:
    is_known = type(layer) in _BLIND_TO_LAYOUT and not getattr(layer, "return_indices", False)
    return is_known and not is_observed(layer)


def _pooling_first(layers: list[nn.Module]) -> list[nn.Module]:
    """ReLU after max pooling gives the same bits as before it, for a fraction of the work."""
    for index in range(1, len(layers) - 1):
        before, relu, pool = layers[index - 1 : index + 2]
        is_pair = type(relu) is nn.ReLU and type(pool) is nn.MaxPool2d
        # Only what these make is sure to be seen by no one else, if the ReLU works in place.
        if (
            is_pair
            and type(before) in (nn.Conv2d, nn.BatchNorm2d)
            and all(map(_is_blind, (before, relu, pool)))
        ):
            layers[index : index + 2] = pool, relu
    return layers


def _may_convert(layer: nn.Module, value: Any) -> bool:
    if type(layer) is not nn.Conv2d or type(value) is not torch.Tensor or value.ndim != 4:
        return False
    # A layout that the user has chosen stays.
    is_plain = value.layout == torch.strided and value.is_contiguous()
    return is_plain and layer.weight.is_contiguous() and value.dtype == torch.float32
