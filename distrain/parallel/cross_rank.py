"""Forward passes that mix the ranks' samples: ``all_gather`` and SyncBatchNorm."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from distrain.distributed.communicator import Communicator, blame_peers
from distrain.errors import ArgumentError

UNBALANCED = (
    "With this SyncBatchNorm, a plain loss.backward() gives wrong gradients when the workers' "
    "batches differ in size. Call self.backward(loss)."
)


def all_gather_rows(
    comm: Communicator, tensor: Tensor, is_dummy: bool, pending_weight: Callable[[], float]
) -> Tensor:
    """Join the ranks' rows, except those of dummy batches.

    ``pending_weight`` is asked in backward: in what proportion to the others' this rank's
    gradients will be weighted afterwards.
    """
    found = comm.all_gather_object((tuple(tensor.shape), tensor.dtype, is_dummy))
    if len({(shape[1:], dtype) for shape, dtype, _ in found}) > 1:
        raise ArgumentError(
            "self.all_gather needs tensors that differ only in their first dimension, but the "
            f"workers have {', '.join(f'{shape} of {dtype}' for shape, dtype, _ in found)}."
        )
    sizes = [0 if is_dummy else shape[0] for shape, _, is_dummy in found]
    joined: Tensor = _AllGather.apply(tensor, comm, sizes, pending_weight)
    return joined


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, comm: Communicator, sizes: list[int], weight: Callable[[], float]
    ) -> Tensor:
        ctx.comm, ctx.sizes, ctx.weight, ctx.shape = comm, sizes, weight, tensor.shape
        padded = tensor.new_zeros(max(sizes), *tensor.shape[1:])
        padded[: sizes[comm.rank]] = tensor[: sizes[comm.rank]]
        parts = [torch.empty_like(padded) for _ in sizes]
        with blame_peers():
            dist.all_gather(parts, padded, group=comm.group_for(padded))
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        # Every rank's loss depends on these rows, so they get the weighted sum of the gradients.
        comm, weight = ctx.comm, ctx.weight()
        total = (gradients[0] * weight if weight else torch.zeros_like(gradients[0])).contiguous()
        with blame_peers():
            dist.all_reduce(total, group=comm.group_for(total))
        own = total.split(ctx.sizes)[comm.rank]
        is_counted = weight and own.shape == ctx.shape
        return own / weight if is_counted else total.new_zeros(ctx.shape), None, None, None


def sync_batchnorms(models: Sequence[nn.Module]) -> list[nn.Module]:
    return [m for m in nn.ModuleList(models).modules() if isinstance(m, nn.SyncBatchNorm)]


def hide_batch_from(layers: Sequence[nn.Module]) -> list[RemovableHandle]:
    """Until the hooks are removed, the layers join their collectives with no samples."""
    inputs: list[Tensor] = []

    def empty(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        inputs.append(arguments[0])
        return arguments[0][:0]

    def zeros(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return torch.zeros_like(inputs.pop()) + output.sum()  # so that backward joins them too

    return [
        handle
        for layer in layers
        for handle in (layer.register_forward_pre_hook(empty), layer.register_forward_hook(zeros))
    ]


def weigh_backward_of(
    layers: Sequence[nn.Module], weight: Callable[[], float]
) -> list[RemovableHandle]:
    """Until the hooks are removed, this rank's gradients have that weight inside the layers.

    Their backward sums over the ranks, before the reduction has weighted each by its share.
    """

    def divide(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
        return tuple(g if g is None else g / weight() for g in gradients)

    def refuse(_: Any) -> None:
        if weight() != 1:
            raise ArgumentError(UNBALANCED)

    def on_forward(layer: nn.Module, _: Any, output: Tensor) -> None:
        node: Any = output.grad_fn if layer.training else None
        if node is not None and node.name() == "SyncBatchNormBackward":
            node.register_prehook(lambda gradients: (gradients[0] * weight(),))
            node.register_hook(divide)
        elif node is not None:  # a subclass has done more
            node.register_prehook(refuse)

    return [layer.register_forward_hook(on_forward) for layer in layers]
