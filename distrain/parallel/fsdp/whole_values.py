"""Make the ways out of a DTensor give what a plain tensor gives on one worker.

Left to itself, ``item`` returns this rank's term of a sum, a ``full_tensor`` gets only this rank's
gradient, and an assignment to ``data`` is lost.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from distrain.distributed.shards import is_partial
from distrain.errors import ArgumentError

_READERS = ("item", "__float__", "__int__", "__bool__")
_full_tensor, _to_local = DTensor.full_tensor, DTensor.to_local
_plain_data: Any = Tensor.data


@contextmanager
def applied(
    before_gather: Callable[[], None], reduce: Callable[[Tensor], Tensor]
) -> Iterator[None]:
    """``before_gather`` raises unless all ranks call it. ``reduce`` averages a gradient."""

    def read(name: str, tensor: Any) -> Any:
        if is_partial(tensor) and tensor.numel() == 1:
            before_gather()
            tensor = _full_tensor(tensor.detach())
        return getattr(Tensor, name)(tensor)

    def leave(way: Callable[..., Tensor], tensor: Any, **keywords: Any) -> Tensor:
        plain = way(tensor, **keywords)
        is_tracked = torch.is_grad_enabled() and plain.requires_grad
        is_whole = is_tracked and (way is _full_tensor or not is_partial(tensor))
        if is_whole and keywords.get("grad_placements") is None:
            plain.register_hook(reduce)
        return plain

    patches: dict[str, Any] = {name: _method(partial(read, name)) for name in _READERS}
    patches |= {way.__name__: _method(partial(leave, way)) for way in (_full_tensor, _to_local)}
    patches["data"] = property(_plain_data.__get__, _assign)
    before = {name: vars(DTensor)[name] for name in patches.keys() & vars(DTensor).keys()}
    for name, patch in patches.items():
        setattr(DTensor, name, patch)
    try:
        yield
    finally:
        for name in patches:
            setattr(DTensor, name, before[name]) if name in before else delattr(DTensor, name)


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, **keywords: function(self, **keywords)


def _assign(tensor: DTensor, value: Tensor) -> None:
    if not isinstance(value, DTensor) or (value.shape, value.dtype) != (tensor.shape, tensor.dtype):
        raise ArgumentError(
            'With strategy="fsdp", a write to the `data` of a weight or a gradient needs a value '
            "of the same shape and dtype that is sharded too. Compute it from that tensor."
        )
    tensor.detach().copy_(value.detach())
