"""Observe an optimizer's steps, whether or not it has torch's hooks."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch.optim import Optimizer


def is_from_torch(value: Any) -> bool:
    """Whether it is one of torch's own optimizers or schedulers, and no subclass."""
    return type(value).__module__.startswith("torch.optim.")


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
