"""Look at autograd's nodes: their kinds, their inputs, and the paths down from one.

Their names and ``_saved_`` attributes are private torch API, which only this package reads.
"""

import math
import re
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

Node = Any
MAX_DEPTH = 8  # below a reduction, where the model soon begins
VIEWS = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Expand", "Alias", "Clone"}
VIEWS |= {"ToCopy", "T", "Transpose", "Permute", "Slice", "Select", "Redistribute"}
VIEWS |= {"SameValue"}
LINEAR = VIEWS | {"Add", "Sub", "Rsub", "Neg", "Stack", "Cat", "Where", "NanToNum"}
LINEAR |= {"CopySlices", "Copy", "BackwardHookFunction"}
_POINTWISE = LINEAR | {"Mul", "Div", "Pow", "Abs", "Sqrt", "Exp", "Log", "Clamp", "ClampMin"}
_POINTWISE |= {"Sigmoid", "Softplus", "Relu", "Reciprocal"}
_OF_PARAMETERS = _POINTWISE | {"Sum", "Mean", "LinalgVectorNorm", "Norm", "MseLoss", "Mm"}
_OF_PARAMETERS |= {"Softmax", "LogSoftmax"}
JOINS = {"Stack", "Cat", "CopySlices"}
DIAGONALS = {"Diagonal", "Trace"}
_OF_A_LOSS = _POINTWISE | {"Sum", "Mean", "Softmax", "LogSoftmax", "Logsumexp", "LogSigmoid"}
_OF_A_LOSS |= {"MaskedFill", "Index", "Max", "Amax", *DIAGONALS}
_CONSTANTS = ("self", "other", "target", "mask", "condition")


class SameValue(torch.autograd.Function):
    """A tensor's memory in one that is no view. Backward also comes by the ``others``, with zeros.

    It is defined here since, unlike other custom functions, it hides nothing of a loss.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *others: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.zeros = [torch.zeros_like(other) for other in others]
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients[0], *ctx.zeros


def is_squared_norm(power: Node) -> bool:
    norm = children_of(power)[0]
    if kind_of(norm) != "LinalgVectorNorm" or norm._saved_result.numel() != 1:
        return False
    return (
        not isinstance(power._saved_exponent, Tensor) and power._saved_exponent == norm._saved_ord
    )


def is_by_a_constant(node: Node) -> bool:
    is_scaled = kind_of(node) == "Mul" or (kind_of(node) == "Div" and node.next_functions[0][0])
    return bool(is_scaled) and len(children_of(node)) == 1


def is_of_parameters(root: Node) -> bool:
    """Whether it is a constant, or follows from parameters by arithmetic alone."""
    pending, seen, largest, size = [root], set(), 0, 0
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        kind = kind_of(node)
        if kind == "AccumulateGrad" and isinstance(node.variable, nn.Parameter):
            size += node.variable.numel()
        elif kind == "Mm" and len(children_of(node)) < 2:  # one side is data
            return False
        elif kind in _OF_PARAMETERS or "TorchTensor" in kind:  # the latter wrap sharded tensors
            if kind in ("Sum", "Mean", "MseLoss"):
                largest = max(largest, math.prod(input_sizes(node)))
            pending += children_of(node)
        else:
            return False
    # More values than the parameters have come from data, as in `(x * w - y).square().sum()`.
    return largest <= size or any(kind_of(node) == "Mm" for node in seen)


def chain_below(node: Node) -> Iterator[Node]:
    """The pointwise operations that lead up to a reduction, and the first that is not one."""
    for each in descent(node):
        yield each
        if kind_of(each) not in _POINTWISE - JOINS:
            return


def sources_of(root: Node) -> Iterator[Node]:
    """What the batch's values come from, below all pointwise operations."""
    pending, seen = [root], set[Node]()
    while pending and len(seen) < 4 * MAX_DEPTH:
        if (node := pending.pop()) in seen or is_of_parameters(node):
            continue
        seen.add(node)
        if kind_of(node) in _POINTWISE - JOINS:
            pending += children_of(node)
        else:
            yield node
    yield from pending


def between_model_and(reduction: Node) -> Iterator[Node]:
    """The operations that a loss is made of, nearest first, and the model's last ones."""
    found = [reduction]
    for node in islice(found, 4 * MAX_DEPTH):  # the list grows meanwhile
        yield node
        if node is reduction or kind_of(node) in _OF_A_LOSS or hasattr(node, "_saved_reduction"):
            found += [child for child in children_of(node) if child not in found]


def constants_of(node: Node) -> list[Tensor]:
    """The operands without a gradient that are more than one number, such as a mask."""
    saved = (getattr(node, f"_saved_{name}", None) for name in _CONSTANTS)
    return [x for x in saved if type(x) is Tensor and not x.requires_grad and x.numel() > 1]


def descent(node: Node) -> Iterator[Node]:
    for _ in range(MAX_DEPTH):
        if not (children := children_of(node)):
            return
        yield (node := children[0])


def picks_a_row(node: Node) -> bool:
    return kind_of(node) in ("Select", "Unbind", "Slice", "Split") and node._saved_dim == 0


def factor_of(node: Node, side: str) -> float | Tensor | None:
    """The constant side of a product or quotient, if it is one number."""
    if side == "other" and len(node.next_functions) > 1 and node.next_functions[1][0] is not None:
        return None
    value = getattr(node, f"_saved_{side}")
    if not isinstance(value, Tensor):
        return value
    if value.numel() != 1:
        return None
    # Autograd saves a Python number as a tensor, which differs only in how it promotes.
    narrow = _HALF if value.is_floating_point() else _BYTE
    is_number = value.element_size() == 8 and torch.result_type(value, narrow) == narrow.dtype
    return value.item() if is_number else value.reshape(())


_HALF, _BYTE = torch.zeros((), dtype=torch.float16), torch.zeros((), dtype=torch.int8)


def input_sizes(node: Node) -> tuple[int, ...]:
    if (sizes := getattr(node, "_saved_self_sym_sizes", None)) is not None:
        return tuple(sizes)
    saved = node._saved_self
    return tuple((node._saved_tensor if saved is None else saved).shape)


def children_of(node: Node) -> list[Node]:
    edges = node.next_functions
    if len(edges) > 1 and kind_of(node) == "SameValue":
        edges = edges[:1]
    return [child for child, _ in edges if child is not None]


def kind_of(node: Node) -> str:
    return _without_suffix(type(node).__name__)


@cache
def _without_suffix(name: str) -> str:
    return re.sub(r"Backwards?\d*(_copy)?$", "", name)


def signed(number: int) -> int:
    """Autograd shows negative integers as unsigned ones."""
    return number - 2**64 if number >= 2**63 else number
