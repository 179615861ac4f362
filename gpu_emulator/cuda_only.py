"""What torch can compute only on CUDA, written with operators that the CPU has too."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten: Any = torch.ops.aten


def _softmax(op: Any) -> Callable[..., Tensor]:
    return lambda x, dim, to_float, **out: op(x.float() if to_float else x, dim, False, **out)


def _softmax_backward(op: Any) -> Callable[..., Tensor]:
    def backward(grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype, **out: Tensor) -> Any:
        result = op(grad, output, dim, grad.dtype).to(dtype)
        return next(iter(out.values())).copy_(result) if out else result

    return backward


def _by_channel(x: Tensor) -> Tensor:
    return x.transpose(0, 1).flatten(1).to(torch.promote_types(x.dtype, torch.float32))


def _like(x: Tensor, *per_channel: Tensor | float) -> list[Any]:
    shape = (-1, *[1] * (x.ndim - 2))
    return [value.view(shape) if isinstance(value, Tensor) else value for value in per_channel]


def _batch_norm_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_by_channel(x), 1, correction=0)
    return mean, (variance + eps).rsqrt()


def _batch_norm_gather_stats(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = counts.sum()
    shares = counts[:, None] / total
    mean = (means * shares).sum(0)
    variance = ((invstds**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def _batch_norm_elemt(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    mean, scale, shift = _like(x, mean, scale, 0.0 if bias is None else bias)
    return ((x - mean) * scale + shift).to(x.dtype)


def _batch_norm_backward_reduce(
    grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    grad = _by_channel(grad)
    weighted = (grad * (_by_channel(x) - mean[:, None])).sum(1)
    return grad.sum(1), weighted, weighted * invstd, grad.sum(1)


def _batch_norm_backward_elemt(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    total: Tensor,
    weighted: Tensor,
    counts: Tensor,
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    mean, invstd, scale, total, weighted = _like(x, mean, invstd, scale, total, weighted)
    through_statistics = (total + (x - mean) * invstd**2 * weighted) / counts.sum()
    return ((grad - through_statistics) * scale).to(x.dtype)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    inputs: Tensor,
    hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    gates = _biased(inputs, input_bias) + _biased(hidden, hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    inputs: Tensor,
    hidden: Tensor,
    state: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    x, h = _biased(inputs, input_bias).chunk(3, 1), _biased(hidden, hidden_bias).chunk(3, 1)
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    candidate = (x[2] + reset * h[2]).tanh()
    return candidate + keep * (state - candidate), inputs


def _rms_norm(
    x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> tuple[Tensor, Tensor]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    squares = wide.square().mean(list(range(-len(shape), 0)), keepdim=True)
    scale = (squares + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * scale * (1 if weight is None else weight)).to(x.dtype), scale


# In place of the CPU's kernel. They get the arguments as CPU tensors.
KERNELS: dict[str, Callable[..., Any]] = {
    "_softmax": _softmax(aten._softmax),
    "_log_softmax": _softmax(aten._log_softmax),
    "_softmax_backward_data": _softmax_backward(aten._softmax_backward_data),
    "_log_softmax_backward_data": _softmax_backward(aten._log_softmax_backward_data),
    "batch_norm_stats": _batch_norm_stats,
    "batch_norm_gather_stats_with_counts": _batch_norm_gather_stats,
    "batch_norm_elemt": _batch_norm_elemt,
    "batch_norm_backward_reduce": _batch_norm_backward_reduce,
    "batch_norm_backward_elemt": _batch_norm_backward_elemt,
}
# In place of the operator and its backward, which autograd derives from these.
COMPOSITES: dict[str, Callable[..., Any]] = {
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
    "_fused_rms_norm": _rms_norm,
}
