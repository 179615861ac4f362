"""Run consecutive convolutional layers in channels-last format, invisibly to other code.

The weights keep their format, and each segment returns a contiguous tensor. So ``view`` works
wherever it did, and dropout draws the same masks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from distrain.context import WorkerContext
from distrain.distributed.shards import is_sharded
from distrain.fast_paths import hooks

_ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid)
_POOLS = (nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d)
_FORMAT_AGNOSTIC = {nn.Conv2d, nn.BatchNorm2d, *_ACTIVATIONS, *_POOLS}


class ChannelsLast:
    """Owns the list of ``nn.Sequential`` modules that gain from it, in eager fp32 on the CPU."""

    def __init__(self, models: list[nn.Module], context: WorkerContext) -> None:
        settings = context.settings
        is_eager_cpu = context.device.type == "cpu" and not settings.compile
        is_enabled = settings.fast_paths and is_eager_cpu and settings.precision_name == "fp32"
        self._sequences = [
            module
            for module in nn.ModuleList(models if is_enabled else []).modules()
            if isinstance(module, nn.Sequential)
            and type(module).forward is nn.Sequential.forward
            and _gains(module)
        ]

    def __bool__(self) -> bool:
        return bool(self._sequences)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Patch ``forward`` for a whole step (backward may recompute), but not for any export."""
        own = [sequence for sequence in self._sequences if "forward" not in vars(sequence)]
        for sequence in own:
            vars(sequence)["forward"] = partial(_forward, sequence)
        try:
            yield
        finally:
            for sequence in own:
                del vars(sequence)["forward"]


def _gains(sequence: nn.Sequential) -> bool:
    """Max pooling is slow in channels-first format. Without it, the copies cancel the gain."""
    kinds = {type(layer) for layer in sequence}
    is_plain = not any(map(is_sharded, sequence.parameters()))
    return is_plain and nn.Conv2d in kinds and nn.MaxPool2d in kinds


def _forward(sequence: nn.Sequential, input: Any) -> Any:
    if torch.compiler.is_compiling() or hooks.is_transformed():
        return nn.Sequential.forward(sequence, input)
    value = input
    for is_agnostic, group in groupby(sequence, _is_agnostic):
        layers = list(group)
        while layers and not (is_agnostic and type(layers[0]) is nn.Conv2d and _may_convert(value)):
            value = layers.pop(0)(value)
        if layers:
            value = _run_segment(layers, value)
    return value


def _run_segment(layers: list[nn.Module], value: Tensor) -> Tensor:
    # Unlike contiguous(), `to` and `clone` also set the strides where a dimension has size 1.
    value = value.to(memory_format=torch.channels_last, copy=True)
    if value.requires_grad:
        value.register_hook(_with_channels_first)
    for layer in _pooling_first(layers):
        value = layer(value)
    return _with_channels_first(value)


def _with_channels_first(value: Tensor) -> Tensor:
    return value.clone(memory_format=torch.contiguous_format)


def _pooling_first(layers: list[nn.Module]) -> list[nn.Module]:
    """ReLU after max pooling gives the same bits as before it, for a fraction of the work."""
    for index in range(1, len(layers) - 1):
        relu, pool, *after = layers[index : index + 3]
        # ReLU keeps its output for backward, so the next layer must not write to it.
        is_written = any(getattr(layer, "inplace", False) for layer in after)
        if type(relu) is nn.ReLU and type(pool) is nn.MaxPool2d and not is_written:
            layers[index : index + 2] = pool, relu
    return layers


def _is_agnostic(layer: nn.Module) -> bool:
    if type(layer) not in _FORMAT_AGNOSTIC or getattr(layer, "return_indices", False):
        return False
    # A memory format that the user has chosen is kept.
    is_chosen = isinstance(layer, nn.Conv2d) and not _has_channels_first(layer.weight)
    return not is_chosen and not hooks.is_observed(layer)


def _may_convert(value: Any) -> bool:
    is_plain = type(value) is Tensor and value.layout == torch.strided and not value.is_nested
    return (
        is_plain and value.ndim == 4 and value.dtype == torch.float32 and _has_channels_first(value)
    )


def _has_channels_first(tensor: Tensor) -> bool:
    _, channels, height, width = tensor.shape
    return tensor.stride() == (channels * height * width, height * width, width, 1)
