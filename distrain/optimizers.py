"""Tell the kinds of optimizers and schedulers apart, and observe any optimizer's steps."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from types import MethodType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def parameters_of(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    listed = [p for o in optimizers for group in o.param_groups for p in group["params"]]
    return listed if len(optimizers) == 1 else list({id(p): p for p in listed}.values())


def zero_grad(optimizers: Iterable[Optimizer]) -> None:
    for optimizer in optimizers:
        if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
            optimizer.zero_grad()
            continue
        for group in optimizer.param_groups:  # what torch does, without its costly wrappers
            for parameter in group["params"]:
                parameter.grad = None


def is_from_torch(value: Any) -> bool:
    """Whether it is one of torch's own optimizers or schedulers, and no subclass."""
    return type(value).__module__.startswith("torch.optim.")


def is_zero_redundancy(optimizer: Any) -> bool:
    """ZeRO's ``state_dict`` needs a collective first. Its ``optim`` has this rank's share."""
    return any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__)


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether it evaluates the loss itself, as LBFGS does."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def is_scheduler(value: Any) -> bool:
    if isinstance(value, type | Optimizer) or not hasattr(value, "step"):
        return False
    return has_state(value) or isinstance(getattr(value, "optimizer", None), Optimizer)


def has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


class StepHooks:
    """Owns the calls of ``before`` and ``after``, which are as torch's hooks, around each ``step``.

    Wrappers such as Lookahead never call ``Optimizer.__init__``, so torch's hooks are missing or
    silent. On all but torch's own optimizers, the instance's ``step`` is patched instead.
    """

    def __init__(
        self, optimizer: Optimizer, before: Callable[..., Any], after: Callable[..., None]
    ) -> None:
        self._undo: list[Callable[[], Any]]
        if is_from_torch(optimizer):
            self._undo = [
                optimizer.register_step_pre_hook(before).remove,
                optimizer.register_step_post_hook(after).remove,
            ]
            return
        step, own = optimizer.step, vars(optimizer)

        @functools.wraps(getattr(step, "__func__", step))
        def observed(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            replaced = before(optimizer, (optimizer, *args), kwargs)
            (_, *arguments), keywords = replaced or ((optimizer, *args), kwargs)
            result = step(*arguments, **keywords)
            after(optimizer)
            return result

        self._undo = [
            functools.partial(own.update, step=step) if "step" in own else lambda: own.pop("step")
        ]
        own["step"] = MethodType(observed, optimizer)  # torch's schedulers expect a method

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()
