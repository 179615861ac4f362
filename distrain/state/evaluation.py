"""Keep validation and prediction from teaching the models anything.

Some layers write to their buffers in eval mode too, as a quantiser's observer does, or a rotary
embedding that stretches for long rows. Training would then depend on when it was validated.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from distrain.parallel.buffers import Buffers
from distrain.state.holders import attributes_of


@contextmanager
def keeping_buffers(models: Sequence[nn.Module], buffers: Buffers) -> Iterator[None]:
    """If a buffer changes in the block, all go back, and so do the attributes that describe them.

    A buffer outside the ``state_dict`` may be large, so only its replacement is noticed.
    """
    joined = nn.ModuleList(models)
    if any(map(nn.parameter.is_lazy, (*joined.parameters(), *joined.buffers()))):
        yield  # the first forward pass builds them
        return
    before = {module: (_buffers_of(module), attributes_of(module)) for module in joined.modules()}
    shapes, saved = _shapes(joined), buffers.save(is_synced=True)
    try:
        yield
    finally:
        is_replaced = any(_ids(_buffers_of(m)) != _ids(own) for m, (own, _) in before.items())
        if is_replaced or not all(map(_have_same_bits, buffers.pack(), saved.packed)):
            for module, (own, attributes) in before.items():
                _put_back(module, own, attributes)
            for buffer, shape in zip(joined.buffers(), shapes, strict=False):
                if buffer.shape != shape:  # an observer sizes its buffers by its first input
                    buffer.resize_(shape)
            saved.restore()


def _put_back(module: nn.Module, buffers: dict[str, Tensor], attributes: dict[str, Any]) -> None:
    for name in attributes_of(module).keys() - attributes.keys():
        del vars(module)[name]
    for name in _buffers_of(module).keys() - buffers.keys():
        setattr(module, name, None)
    for name, buffer in buffers.items():
        setattr(module, name, buffer)
    vars(module).update(attributes)


def _buffers_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_buffers(recurse=False, remove_duplicate=False))


def _shapes(models: nn.Module) -> list[torch.Size]:
    return [buffer.shape for buffer in models.buffers()]


def _ids(buffers: dict[str, Tensor]) -> dict[str, int]:
    return {name: id(buffer) for name, buffer in buffers.items()}


def _have_same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))
