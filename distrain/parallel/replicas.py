"""Check that the ranks hold the same tensors, from one checksum of each."""

import functools
import zlib
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from distrain.distributed.communicator import Communicator

_AS_INTEGERS = {1: torch.int8, 2: torch.int16}
# Unlike processors or thread counts may round an update differently, which is no fault.
_TOLERANCE = 1e-5
_NUM_COLUMNS = 251


def digest(tensors: Sequence[Tensor]) -> int:
    return zlib.crc32(repr(_checksums(tensors, _plain_sum)).encode())


def differing(comm: Communicator, tensors: Sequence[Tensor | None]) -> list[int]:
    """The places at which some rank has other bits, or None where another has a tensor."""
    by_rank = comm.all_gather_object(_checksums(tensors, _sum_by_column))
    return [place for place, sums in enumerate(zip(*by_rank, strict=True)) if len(set(sums)) > 1]


def find_drift(
    comm: Communicator, weights: Mapping[str, Tensor], step: int, workers: Sequence[int]
) -> str | None:
    """A message on all ranks, if one's weights differ from the first's by more than rounding.

    ``workers`` has the numbers by which the user knows the ranks of ``comm``.
    """
    names, tensors = list(weights), list(weights.values())
    for place in differing(comm, tensors):
        own = tensors[place].detach()
        own = own.to_dense() if own.is_sparse else own
        first = own.clone()
        comm.broadcast(first, source=0)
        if not (own.is_floating_point() or own.is_complex()):
            own, first = own.double(), first.double()
        own, first = own.nan_to_num(), first.nan_to_num()
        allowed = max(_TOLERANCE, 2 * torch.finfo(own.dtype).eps) * first.abs().max().item()
        for rank, (gap, limit) in enumerate(
            comm.all_gather_object(((own - first).abs().max().item(), allowed))
        ):
            if gap > limit:
                return (
                    f"The workers' weights differ after {step} step(s): `{names[place]}` is up to "
                    f"{gap:.3g} apart on workers {workers[0]} and {workers[rank]}. The likely "
                    "cause is code that changes weights from one worker's own batch, loss, rank or "
                    "random numbers: an update by hand, an optimizer that draws noise, a learning "
                    "rate that follows the local loss, or an Embedding with max_norm. Make that "
                    "change the same on all workers, or pass wrap_ddp=False if they are meant to "
                    "differ."
                )
    return None


def _plain_sum(bits: Tensor) -> Tensor:
    """The quickest. Weights that have drifted apart differ in their low bits too."""
    return bits.sum(dtype=bits.dtype).long()


def _sum_by_column(bits: Tensor) -> Tensor:
    """It also tells apart tensors that differ only in order or in signs, as sign SGD's do."""
    head = len(bits) - len(bits) % _NUM_COLUMNS
    sums = bits[:head].view(-1, _NUM_COLUMNS).sum(0, dtype=torch.int64)
    sums[: len(bits) - head] += bits[head:]
    return (sums * _column_factors(bits.device)).sum()


@functools.cache
def _column_factors(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(2**62, (_NUM_COLUMNS,), generator=generator, device="cpu") | 1).to(device)


def _checksums(
    tensors: Sequence[Tensor | None], checksum: Callable[[Tensor], Tensor]
) -> list[int | None]:
    """Wrapping sums of each tensor's bits, which no order of summation changes."""
    sums = []
    for tensor in tensors:
        if tensor is not None:
            dense = tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()
            dtype = _AS_INTEGERS.get(dense.element_size(), torch.int32)
            sums.append(checksum(dense.reshape(-1).contiguous().view(dtype)))
    values = iter(torch.stack([s.to(sums[0].device) for s in sums]).tolist() if sums else ())
    return [None if tensor is None else next(values) for tensor in tensors]
