"""Keep trained weights in fp32, since bf16 and fp16 round small updates away."""

from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from distrain.distributed.shards import is_sharded
from distrain.errors import ArgumentError
from distrain.parallel.data_parallel import hook_even_if_frozen
from distrain.settings import Settings

_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_CAME_IN = "_distrain_came_in"  # a mark, since a creator may return the same module again
_HALF_OUTPUT = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)  # under autocast
_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def widen(models: Sequence[nn.Module], settings: Settings) -> None:
    """Cast the trainable weights in place, and what cannot run beside them otherwise."""
    if settings.precision == "bf16-true":
        return
    for model in models:
        modules = list(model.modules())
        trained = [m for m in modules if any(p.requires_grad and _is_half(p) for p in _own(m))]
        if trained and settings.precision == "fp32":  # no autocast will bridge the dtypes
            _to_fp32([*model.parameters(), *model.buffers()])
        for module in trained:
            _to_fp32([*(p for p in _own(module) if p.requires_grad), *module.buffers(False)])
        # A half-precision norm refuses an fp32 input on the CPU, such as an embedding's output.
        has_fp32_flow = not all(isinstance(module, _HALF_OUTPUT + _NORMS) for module in trained)
        for module in modules if has_fp32_flow else trained:
            if isinstance(module, _NORMS):
                _to_fp32([*_own(module), *module.buffers(False)])


def precision_for(models: Sequence[nn.Module], settings: Settings) -> str | None:
    """The given one, or else that in which the trained models have come."""
    trained = [model for model in models if any(p.requires_grad for p in model.parameters())]
    parameters = list(nn.ModuleList(trained or models).parameters())
    found = {vars(p).get(_CAME_IN) or _NAMES.get(p.dtype) for p in parameters}
    if settings.precision == "bf16-true" and "bf16" not in found:
        raise ArgumentError(
            'precision="bf16-true" trains bf16 weights as they are, but the model has none. '
            'Return model.bfloat16() from model_creator, or pass precision="bf16".'
        )
    given = settings.precision or ("fp16" if settings.use_fp16 else None)
    return given or next((name for name in _NAMES.values() if name in found), None)


def as_it_came(parameter: Tensor) -> Tensor:
    """A copy in its creator's dtype, or itself if it has not been widened."""
    dtypes = [dtype for dtype, name in _NAMES.items() if name == vars(parameter).get(_CAME_IN)]
    return parameter.detach().to(dtypes[0]) if dtypes else parameter


def guard_frozen(models: Sequence[nn.Module], settings: Settings) -> None:
    """Refuse the gradient of one that is thawed when its dtype can no longer change."""
    for model in models if settings.precision != "bf16-true" else ():
        for name, parameter in model.named_parameters():
            if (type(parameter) is nn.Parameter or is_sharded(parameter)) and _is_half(parameter):
                hook_even_if_frozen(parameter, partial(_refuse_half, name))


def _refuse_half(name: str, parameter: Tensor) -> None:
    if _is_half(parameter):
        raise ArgumentError(
            f"`{name}` was frozen when the model was built, so it has stayed in "
            f"{_NAMES[parameter.dtype]}, which would round its updates away. Leave it trainable in "
            'model_creator and freeze it in setup, or pass precision="bf16-true".'
        )


def _to_fp32(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if _is_half(tensor) and not is_sharded(tensor):
            if isinstance(tensor, nn.Parameter):
                vars(tensor)[_CAME_IN] = _NAMES[tensor.dtype]
            tensor.data = tensor.data.float()


def _own(module: nn.Module) -> list[nn.Parameter]:
    return list(module.parameters(recurse=False))


def _is_half(tensor: Tensor) -> bool:
    return tensor.dtype in _NAMES
