"""See a loss that comes without a graph, or that an operator backpropagates by itself.

A function mode slows each torch call, so these are on only while a count is being learnt.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from distrain.config import same

_MAX_TERMS = 256  # a result with more numbers is no list of losses
_NUM_RECENT = 4  # of the larger results, which matter only just before a reduction
_LOSS_FUNCTIONS = {"cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits"}
_LOSS_FUNCTIONS |= {"kl_div", *(name for name in dir(F) if name.endswith("_loss"))}
_REDUCTIONS = _LOSS_FUNCTIONS | {"mean", "sum", "nanmean", "nansum"}
_QUOTIENTS = {"div", "truediv", "itruediv", "true_divide", "divide"}
_PRODUCTS = _QUOTIENTS | {"mul", "rmul", "imul"}
_SUMS = {"add", "radd", "iadd", "sub", "rsub", "isub", "neg", "stack"}
_COPIES = {"float", "double", "to", "cpu", "clone", "reshape", "view", "squeeze", "unsqueeze"}
_FOLLOWED = _REDUCTIONS | _PRODUCTS | _SUMS | _COPIES


class Shadows(TorchFunctionMode):
    """Owns a copy with a graph of each reduction's result, and of the numbers that follow from it.

    Under ``no_grad`` that shows how a loss is reduced, while the model's activations are not kept
    and the user's own tensors stay as they are.
    """

    def __init__(self) -> None:
        super().__init__()
        self._small: dict[int, tuple[Tensor, Tensor]] = {}  # the first is held for its id
        self._recent: deque[tuple[Tensor, Tensor]] = deque(maxlen=_NUM_RECENT)
        self._only_rows: deque[Tensor] = deque(maxlen=_NUM_RECENT)  # picked from batches of one

    def of(self, value: Any) -> Tensor | None:
        """The shadow of a tensor, or else of the latest one that had this value."""
        if isinstance(value, Tensor) and (own := self._find(value)) is not None:
            return own
        numbers = (pair for pair in reversed(self._small.values()) if pair[0].numel() == 1)
        return next((shadow for own, shadow in numbers if same(own.item(), float(value))), None)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        if _picks_the_only_row(name, args):
            self._only_rows.append(args[0])
        if name not in _FOLLOWED or not args or "out" in kwargs:
            return func(*args, **kwargs)
        shadow: Any = None  # made first, since the call may be in place
        if (stand_ins := self._stand_ins(name, args)) is not None:
            with torch.enable_grad():
                shadow = func(*stand_ins, **kwargs)
        result = func(*args, **kwargs)
        if _is_plain(result) and _is_plain(shadow) and shadow.grad_fn is not None:
            is_of_numbers = name not in _PRODUCTS or any(id(arg) in self._small for arg in args)
            self._keep(result, shadow, is_number=is_of_numbers or result.numel() == 1)
        return result

    def _keep(self, result: Tensor, shadow: Tensor, is_number: bool) -> None:
        if is_number and result.numel() <= _MAX_TERMS:
            self._small[id(result)] = (result, shadow)
        else:
            self._recent.appendleft((result, shadow))

    def _stand_ins(self, name: str, args: Sequence[Any]) -> list[Any] | None:
        """The arguments of the call that makes a shadow, or None if there is to be none."""
        first, *others = args
        if torch.is_inference_mode_enabled() or any(map(_is_foreign, args)):
            return None
        if name == "stack":
            is_followed = any(id(item) in self._small for item in first)
            return [[self._or_copy(item) for item in first], *others] if is_followed else None
        if name in _REDUCTIONS or name in _PRODUCTS:
            if name not in _QUOTIENTS and name in _PRODUCTS and id(first) not in self._small:
                first, *others = sorted(args, key=lambda each: id(each) not in self._small)
            if not _is_plain(first):
                return None
            is_new = name in _PRODUCTS and id(first) not in self._small
            if is_new and first.numel() == 1:
                return None
            found = None if is_new else self._find(first)
            with torch.enable_grad():
                own = (self._leaf(first) if found is None else found).clone()
            return [own, *others]
        if any(id(each) in self._small for each in args):
            return [self._or_copy(each) for each in args]
        return None

    def _leaf(self, tensor: Tensor) -> Tensor:
        """A row of a larger tensor stays one in the graph, since that shows a loop over samples."""
        leaf, storage = tensor.detach().requires_grad_(), tensor.untyped_storage()
        is_row = any(storage is whole.untyped_storage() for whole in self._only_rows)
        return leaf[None][0] if is_row or storage.nbytes() >= 2 * tensor.nbytes else leaf

    def _find(self, tensor: Tensor) -> Tensor | None:
        pairs = [self._small[id(tensor)]] if id(tensor) in self._small else self._recent
        return next((shadow for result, shadow in pairs if result is tensor), None)

    def _or_copy(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        with torch.enable_grad():
            return (
                self._small[id(value)][1] if id(value) in self._small else value.detach()
            ).clone()


class BackwardCalls(TorchFunctionMode):
    """Runs each ``loss.backward()`` in a context that is made from its loss."""

    def __init__(self, around: Callable[[Tensor], AbstractContextManager[None]]) -> None:
        super().__init__()
        self._around = around

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is not Tensor.backward or args[0].numel() != 1:
            return func(*args, **(kwargs or {}))
        with self._around(args[0]):
            return func(*args, **(kwargs or {}))


@contextmanager
def tracing() -> Iterator[Shadows]:
    """Compiled code runs eagerly in this context, since it would hide its calls."""
    with torch.compiler.set_stance("force_eager"), Shadows() as shadows:
        yield shadows


@contextmanager
def leaving_no_trace(modules: Sequence[Any], device: torch.device) -> Iterator[None]:
    """For a forward pass that is made only to look at: it moves no buffer and no generator."""
    owners = nn.ModuleList(each for each in modules if isinstance(each, nn.Module)).modules()
    held = [
        (owner, name, buffer)
        for owner in owners
        for name, buffer in owner.named_buffers(recurse=False)
        if buffer.is_floating_point() or buffer.numel() == 1  # and so not quantised weights
    ]
    gpus = [device] if device.type == "cuda" else []
    try:
        for owner, name, buffer in held:
            setattr(owner, name, buffer.clone())
        with torch.random.fork_rng(gpus), torch.no_grad():
            yield
    finally:
        for owner, name, buffer in held:
            setattr(owner, name, buffer)


def _picks_the_only_row(name: str, args: Sequence[Any]) -> bool:
    if name not in ("unbind", "getitem") or not args or not _is_plain(args[0]):
        return False
    index = args[1] if len(args) > 1 else 0
    first = index[0] if isinstance(index, tuple) and index else index
    return args[0].shape[:1] == (1,) and type(first) is int and first == 0


def _is_plain(value: Any) -> bool:
    is_tensor = type(value) in (Tensor, nn.Parameter)
    return is_tensor and value.is_floating_point() and value.layout == torch.strided


def _is_foreign(value: Any) -> bool:
    """Whether it is a tensor that autograd cannot save, or on which a call may communicate."""
    if not isinstance(value, Tensor):
        return False
    return type(value) not in (Tensor, nn.Parameter) or value.is_inference() or value.is_nested
