"""Take out of a step what may differ by worker or by batch: random draws, and BatchNorm.

The models stay in training mode, so that what they do only there is compared too.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_LAZY_BATCH_NORMS = (nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d)
HALF = (torch.float16, torch.bfloat16)
_MAX_DRAWS = 10_000  # or a loop that draws until it gets another value would never end
_PLACE = 0.4375  # in a draw's range. It is exact in each dtype, and no usual threshold.


class ConstantDraws(TorchDispatchMode):
    """Gives each of torch's random draws one value, whatever its shape, and makes dropout keep all.

    It works below autograd, since a function mode misses the draws inside torch's attention, and
    those of a block that is recomputed in backward.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.is_on, self.stops_dropout = False, True
        self.has_dropped = self.has_drawn = self.has_half = False
        self.num_draws = 0  # in this batch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _with_tensor_first(func, args), kwargs or {}
        if not (self.is_on and torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())):
            result = func(*args, **kwargs)
            self.has_half |= isinstance(result, Tensor) and result.dtype in HALF
            return result
        self.num_draws += 1
        if self.num_draws > _MAX_DRAWS:
            self.has_drawn = True
            return func(*args, **kwargs)
        name, schema = func.overloadpacket.__name__.rstrip("_"), func._schema.arguments
        given = {each.name: each.default_value for each in schema}
        given |= dict(zip(given, args, strict=False)) | kwargs
        rate = next((key for key in ("dropout_p", "dropout") if key in given), None)
        rate = "p" if name == "native_dropout" else rate
        is_dropout = bool(given[rate]) if rate else func is torch.ops.aten.bernoulli_.float
        if is_dropout and not (self.stops_dropout and rate != "dropout"):
            self.has_dropped |= given.get("train", True) is not False
            self.has_drawn |= self.stops_dropout  # cuDNN's RNNs keep their rate in a state
            return func(*args, **kwargs)
        if rate is not None:
            args = [0.0 if key == rate else value for key, value in zip(given, args, strict=False)]
            return func(*args, **kwargs | ({rate: 0.0} if rate in kwargs else {}))
        result = func(*args, **kwargs)
        if name in _VALUES and isinstance(result, Tensor):
            return result.copy_(torch.as_tensor(_VALUES[name](given, result)))
        self.has_drawn = True
        return result


def _with_tensor_first(func: Any, args: Any) -> Any:
    """A number that autograd has saved as a tensor arrives here as a number again."""
    if not args or type(args[0]) not in (int, float) or any(map(torch.is_tensor, args)):
        return args
    if not isinstance(func._schema.arguments[0].type, torch.TensorType):
        return args
    dtype = torch.int64 if type(args[0]) is int else torch.float64
    return torch.tensor(args[0], dtype=dtype), *args[1:]


def _bernoulli(given: dict[str, Any], result: Tensor) -> Any:
    """Its mean where that can scale what is kept, as in dropout and stochastic depth."""
    if given.get("p") is None:
        return given["self"] > _PLACE
    return given["p"] if result.is_floating_point() else given["p"] > _PLACE


def _between(low: str, high: str) -> Callable[[dict[str, Any], Tensor], Any]:
    def value(given: dict[str, Any], _: Tensor) -> Any:
        start = given.get(low) or 0
        return start + _PLACE * ((given.get(high) or 1) - start)

    return value


_VALUES: dict[str, Callable[[dict[str, Any], Tensor], Any]] = {
    "bernoulli": _bernoulli,
    **dict.fromkeys(("rand", "rand_like", "randn", "randn_like", "exponential"), lambda *_: _PLACE),
    **dict.fromkeys(("randint", "randint_like"), _between("low", "high")),
    **dict.fromkeys(("uniform", "random"), _between("from", "to")),
    "normal": lambda given, _: given["mean"] + _PLACE * given["std"],
    "randperm": lambda given, _: torch.arange(given["n"]),
}


def is_batch_norm(module: nn.Module) -> bool:
    """SyncBatchNorm does not count, since it promises one worker's statistics."""
    return isinstance(module, _BATCH_NORMS + _LAZY_BATCH_NORMS)


def hold_statistics(module: nn.Module, is_held: Callable[[], bool]) -> None:
    """While ``is_held``, have a BatchNorm layer use fixed statistics, and not the batch's."""

    def forward(inputs: Tensor, *more: Any) -> Any:
        if not is_held():
            return own(inputs, *more)
        before = module.training, module.running_mean, module.running_var
        if before[1] is None:
            module.running_mean = torch.zeros(inputs.shape[1], device=inputs.device)
            module.running_var = torch.ones(inputs.shape[1], device=inputs.device)
        module.training = False
        try:
            return own(inputs, *more)
        finally:
            module.training, module.running_mean, module.running_var = before

    own, module.forward = module.forward, forward
