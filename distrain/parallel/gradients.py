"""Which gradients the ranks have, how much each rank's weigh, and the slow way to sum them."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from distrain.distributed.communicator import Communicator, blame_peers

UNUSED, DENSE, SPARSE = range(3)  # the kinds of gradient


def kinds_of(parameters: Sequence[Tensor], indices: Iterable[int]) -> bytes:
    kinds = bytearray(len(parameters))
    for index in indices:
        if (gradient := parameters[index].grad) is not None:
            kinds[index] = SPARSE if gradient.is_sparse else DENSE
    return bytes(kinds)


def gradient_weights(counts: Sequence[float], is_sum: bool) -> list[float]:
    """Each rank's factor in the sum of the gradients."""
    total = sum(counts)
    if not total:
        return [1 / len(counts)] * len(counts)
    return [float(count > 0) if is_sum else count / total for count in counts]


def agree_on_used(
    parameters: Sequence[Tensor], own: bytes, by_rank: Sequence[bytes], weights: Sequence[float]
) -> bytes:
    """The kinds that one process would have. Afterwards this rank has just those gradients."""
    counted = {kinds for kinds, weight in zip(by_rank, weights, strict=True) if weight}
    if counted == {own}:
        return own
    used = bytes(map(max, zip(*counted, strict=True)))
    for parameter, mine, theirs in zip(parameters, own, used, strict=True):
        if mine and not theirs:  # only a dummy batch used it
            parameter.grad = None
        elif theirs and parameter.grad is None:
            zeros = torch.zeros_like(parameter)
            parameter.grad = zeros.to_sparse(1) if theirs == SPARSE else zeros
    return used


def reduce_one_by_one(
    comm: Communicator, parameters: Sequence[Tensor], used: bytes, weights: Sequence[float]
) -> None:
    """Through the host, since NCCL has no sparse all-reduce."""
    weight = weights[comm.rank]
    for parameter, kind in zip(parameters, used, strict=True):
        if kind == UNUSED or (gradient := parameter.grad) is None:
            continue
        own = (gradient.to_sparse(1).coalesce() if kind == SPARSE else gradient.contiguous()).cpu()
        # A gradient of weight zero may hold NaN, which multiplying by zero would keep.
        own = own.mul_(weight) if weight else own.zero_()
        with blame_peers():
            dist.all_reduce(own, group=comm.group_for(own))
        parameter.grad = own.to(parameter.device) if kind == SPARSE else gradient.copy_(own)
