"""Read a loss's reductions off its autograd graph.

The graph is the same however the loss was written.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import accumulate, islice
from operator import mul

import torch
from torch import Tensor

from distrain.counting.nodes import (
    DIAGONALS,
    JOINS,
    LINEAR,
    MAX_DEPTH,
    VIEWS,
    Node,
    between_model_and,
    chain_below,
    children_of,
    constants_of,
    descent,
    factor_of,
    input_sizes,
    is_by_a_constant,
    is_of_parameters,
    is_squared_norm,
    kind_of,
    picks_a_row,
    signed,
    sources_of,
)

_NO_REDUCTION, _MEAN_REDUCTION, _SUM_REDUCTION = range(3)
_NEGATIVES = "takes its negatives from the batch, without self.all_gather"


class Unreadable(Exception):
    """The loss has no one count. The message says why, as the end of "the loss ..."."""


class Hidden(Unreadable):
    """The graph does not show how the loss was reduced."""

    def __init__(self, is_compiled: bool) -> None:
        place = "compiled code" if is_compiled else "code that autograd does not show"
        super().__init__(f"is computed in {place}")
        self.is_compiled = is_compiled


@dataclass(frozen=True, slots=True)
class Term:
    """One reduction over the batch, among those that a loss adds up."""

    count: float | Tensor | None  # a tensor if it follows from the batch's values; None for a sum
    sizes: tuple[int, ...] = ()  # of what was reduced
    node: Node = None
    ignore_index: int | None = None
    class_weights: Tensor | None = None
    divisors: tuple[float | Tensor, ...] = field(default=(), repr=False)
    multipliers: tuple[Tensor, ...] = field(default=(), repr=False)  # of a sum: each may be 1 / n
    share: Tensor | None = field(default=None, repr=False)  # of a mean's items that a mask keeps
    is_assumed: bool = False  # the count is a tensor that divides a sum, and so may be a constant
    is_statistic: bool = False  # of the batch, and weighted by another, as a mixture's balance is


def labels_counted(loss: Tensor) -> Tensor | None:
    """The count of a loss that is just one mean over labels. It spares most steps the walk."""
    node: Node = loss.grad_fn
    is_plain = (
        kind_of(node) in ("NllLoss", "NllLoss2D") and node._saved_reduction == _MEAN_REDUCTION
    )
    return node._saved_total_weight if is_plain else None


def terms_of(
    loss: Tensor,
    num_samples: int,
    counts_in_batch: Callable[[], Collection[float]],
    was_sum: bool | None = None,
) -> list[Term]:
    """The loss's terms, without those that do not depend on the batch, such as a weight penalty.

    A weight may equal the samples or their inverse by chance, so ``was_sum`` tells what earlier
    batches have shown.
    """
    if loss.grad_fn is None:
        raise Hidden(is_compiled=False)
    reader = _Reader(num_samples, was_sum)
    try:
        terms = reader.walk(loss.grad_fn)
    except AttributeError as error:  # what a node saves may change with torch's version
        raise Unreadable(f"has an operation that distrain cannot read ({error})") from error
    if len(terms) == 1 and not terms[0].divisors and terms[0].count is not None:
        return [_masked(terms[0])]
    if num_samples > 1 and len(terms) == num_samples and all(map(reader.is_of_one_sample, terms)):
        raise Unreadable("adds up a mean for each sample, in a loop")
    statistics = [term for term in terms if term.is_statistic and len(terms) > 1]
    others = [term for term in terms if not (statistics and term.is_statistic)]
    terms = [_masked(_divided(t, num_samples, counts_in_batch, len(others) == 1)) for t in others]
    if reader.has_penalty and terms and all(term.count is None for term in terms):
        raise Unreadable("adds a penalty on the weights to a sum over the batch")
    return terms + statistics


class _Reader:
    def __init__(self, num_samples: int, was_sum: bool | None) -> None:
        self._num_samples, self._was_sum = num_samples, was_sum
        self.has_penalty = False
        self._num_sums_above = 0  # the additions that the node at hand is a part of

    def is_of_one_sample(self, term: Term) -> bool:
        is_mean = term.count is not None and not term.divisors and term.node is not None
        return is_mean and bool((term.sizes or (1,))[0] % self._num_samples)

    def walk(self, root: Node) -> list[Term]:
        terms, pending, above = list[Term](), [root], self._num_sums_above
        while pending:  # a penalty adds up hundreds of terms, which is too deep for recursion
            node = pending.pop()
            if (kind := kind_of(node)) in LINEAR:
                pending += reversed(children := children_of(node))
                self._num_sums_above += len(children) > 1
            else:
                terms += self._read(node, kind)
        self._num_sums_above = above
        return terms

    def _read(self, node: Node, kind: str) -> list[Term]:
        if hasattr(node, "_saved_total_weight") and node._saved_reduction != _NO_REDUCTION:
            count = None if node._saved_reduction == _SUM_REDUCTION else node._saved_total_weight
            ignored = signed(node._saved_ignore_index)
            _refuse_negatives_from_the_batch(node, self._num_samples)
            _refuse_pairs_of_samples(node, self._num_samples)
            return [Term(count, node._saved_target.shape, node, ignored, node._saved_weight)]
        if kind in ("Mul", "Div") and (terms := self._scaled(node, kind)) is not None:
            return terms
        if is_of_parameters(node):
            self.has_penalty = True
            return []
        if kind == "Pow" and is_squared_norm(node):
            return [Term(None, children_of(node)[0]._saved_self.shape, node)]
        if kind in ("Mean", "Sum", "Nansum", "Dot"):
            return self._reduced(node, is_mean=kind == "Mean")
        if getattr(node, "_saved_reduction", _NO_REDUCTION) != _NO_REDUCTION:
            _refuse_pairs_of_samples(node, self._num_samples)
            sizes = node._saved_self.shape[: 1 if kind.startswith("Multi") else None]
            is_sum = node._saved_reduction == _SUM_REDUCTION
            return [Term(None if is_sum else math.prod(sizes), sizes, node)]
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            raise Hidden(is_compiled=kind.startswith("CompiledFunction"))
        if self._num_samples == 1:  # which needs no reduction
            return [Term(1)]
        raise Unreadable(f"ends in an operation on the whole batch ({kind})")

    def _scaled(self, node: Node, kind: str) -> list[Term] | None:
        """The terms of a product or quotient, or None if both sides depend on the batch."""
        sides = [child for child, _ in node.next_functions] + [None]
        if is_of_parameters(sides[1]):
            scaled, factor = sides[0], factor_of(node, "other")
        elif kind == "Mul" and is_of_parameters(sides[0]):
            scaled, factor = sides[1], factor_of(node, "self") if sides[0] is None else None
        else:
            return None
        if not isinstance(factor, Tensor) and factor == 0 and is_of_parameters(scaled):
            return []  # which only gives each parameter a gradient
        terms = self.walk(scaled) if scaled is not None else []
        if factor is None or not terms:
            return terms
        if kind == "Mul" and self._undoes_the_mean(terms, factor):
            return [replace(term, count=None) for term in terms]
        return self._with_factor(terms, factor, kind)

    def _undoes_the_mean(self, terms: list[Term], factor: float | Tensor) -> bool:
        """Whether the whole loss is a mean that is multiplied by the samples."""
        if type(factor) is not int or factor != self._num_samples or self._num_sums_above:
            return False
        are_means = all(term.count is not None and not term.divisors for term in terms)
        return are_means and (factor > 1 if self._was_sum is None else self._was_sum)

    def _with_factor(self, terms: list[Term], factor: float | Tensor, kind: str) -> list[Term]:
        if kind == "Mul":  # by a weight, unless it is 1 / n. One half is the usual weight.
            if isinstance(factor, Tensor):
                return [replace(term, multipliers=(*term.multipliers, factor)) for term in terms]
            may_be_count = factor < 0.5 if self._was_sum is None else not self._was_sum
            if factor <= 0 or not may_be_count:
                return terms
            inverse = round(1 / factor, 6)
            if not all(inverse in (self._num_samples, math.prod(t.sizes)) for t in terms):
                return terms
            factor = inverse
        if not isinstance(factor, Tensor) and self._are_by_sample(terms, factor):
            return [Term(self._num_samples)]
        return [replace(term, divisors=(*term.divisors, factor)) for term in terms]

    def _reduced(self, node: Node, is_mean: bool) -> list[Term]:
        sizes, below = input_sizes(node), list(islice(chain_below(node), MAX_DEPTH))
        if (inner := self._of_scalars(node, sizes)) is not None:
            is_by_sample = is_mean and self._are_by_sample(inner, math.prod(sizes))
            return [Term(self._num_samples)] if is_by_sample else inner
        _refuse_pairs_of_samples(node, self._num_samples)
        if len(below) == MAX_DEPTH and kind_of(below[-1]) == "Add":  # one total for each layer
            below += islice(sources_of(below[-1]), 1)
        is_statistic = False
        if below and self._reduces_the_samples(below[-1], sizes):
            weighted = [each for each in below[:-1] if kind_of(each) not in LINEAR]
            if kind_of(below[-1]) in ("Var", "Std") or not all(map(is_by_a_constant, weighted)):
                raise Unreadable("is a function of totals over the batch, as a Dice score is")
            sizes, is_mean = input_sizes(below[-1]), kind_of(below[-1]) == "Mean"
            has_weights = any(constants_of(each) for each in weighted)
            is_statistic = has_weights and not any(map(_is_an_error, chain_below(below[-1])))
        terms = [
            Term(math.prod(sizes) if is_mean else None, sizes, node, is_statistic=is_statistic)
        ]
        for each in below:  # `(x / n).sum()` is `x.sum() / n`
            if (kind := kind_of(each)) not in ("Mul", "Div"):
                if kind in VIEWS or kind == "Neg":
                    continue
                break
            factor = factor_of(each, "other")
            if factor is not None and not is_mean:
                terms = self._with_factor(terms, factor, kind)
            elif is_mean and (share := _share_kept(each, kind, factor)) is not None:
                terms = [
                    replace(t, share=share if t.share is None else t.share * share) for t in terms
                ]
        return terms

    def _of_scalars(self, node: Node, sizes: tuple[int, ...]) -> list[Term] | None:
        """The terms of a reduction over losses that are already reduced, as those of some heads."""
        child = children_of(node)[0]
        if not sizes:
            return self.walk(child)
        if len(sizes) > 1:
            return None
        sources = list(islice(sources_of(child), MAX_DEPTH))
        kinds, is_by_sample = set(map(kind_of, sources)), sizes[0] == self._num_samples
        is_list = kinds == {"Stack"} or (not is_by_sample and (sizes[0] == 1 or kinds <= JOINS))
        if not is_list:
            return None
        try:
            return self.walk(child)
        except Unreadable:
            if is_by_sample or kinds != {"Stack"} or not self._is_readable(sources[0]):
                return None
            raise

    def _is_readable(self, node: Node) -> bool:
        try:
            return all(term.node is not None for term in self.walk(node))
        except Unreadable:
            return False

    def _reduces_the_samples(self, node: Node, sizes_left: tuple[int, ...]) -> bool:
        """As ``x.mean(0)`` does in ``x.mean(0).sum()``."""
        if kind_of(node) not in ("Mean", "Sum", "Var", "Std") or not getattr(
            node, "_saved_dim", None
        ):
            return False
        sizes = input_sizes(node)
        if 0 not in {signed(dim) % len(sizes) for dim in node._saved_dim}:
            return False
        # Time comes first in some models, and then the samples are still there.
        if sizes[0] == self._num_samples or self._num_samples not in sizes_left:
            return True
        # A router's scores for each token, with as many experts as samples.
        return len(sizes) == 2 and any(kind_of(each) == "Softmax" for each in chain_below(node))

    def _are_by_sample(self, terms: list[Term], divisor: float) -> bool:
        """Whether a loop has made a mean for each sample, and not for each of as many heads."""
        if not len(terms) == divisor == self._num_samples or any(t.node is None for t in terms):
            return False
        if any((term.sizes or (1,))[0] % self._num_samples for term in terms):
            return True
        return all(any(map(picks_a_row, descent(term.node))) for term in terms)


def _divided(
    term: Term, num_samples: int, counts_in_batch: Callable[[], Collection[float]], is_alone: bool
) -> Term:
    """Tell the divisors that are counts from those that are constants."""
    tensors = [divisor for divisor in term.divisors if isinstance(divisor, Tensor)]
    if term.count is not None:  # as in `(x * mask).mean() / mask.mean()`
        is_rescaled = is_alone and tensors and not isinstance(term.count, Tensor)
        return replace(term, count=term.count * reduce(mul, tensors).abs()) if is_rescaled else term
    if tensors:
        return replace(term, count=math.prod(tensors), is_assumed=True)
    if not term.divisors:
        for multiplier in term.multipliers:
            inverse = round(float(1 / multiplier), 3)
            if inverse in (num_samples, math.prod(term.sizes)) or inverse in counts_in_batch():
                return replace(term, count=inverse, divisors=(inverse,)) if inverse > 1 else term
        if term.node is not None:
            _refuse_normalised_weights(term.node)
        return term
    sizes, size = set(accumulate(term.sizes, mul)), math.prod(term.sizes)
    for divisor in term.divisors:
        is_size = divisor in sizes or (divisor % num_samples == 0 and size % divisor == 0)
        if is_size or divisor == num_samples or round(divisor, 3) in counts_in_batch():  # type: ignore[arg-type]
            return replace(term, count=math.prod(term.divisors))
    raise Unreadable(
        f"is a sum divided by {term.divisors[0]:g}, which may be a count or a constant"
    )


def _share_kept(node: Node, kind: str, factor: float | Tensor | None) -> Tensor | None:
    """``mask.mean()``, if the items of a mean are weighted by ``mask / mask.mean()``."""
    if kind == "Div":  # one with dimensions is for each sample, even if there is only one
        return factor.abs() if isinstance(factor, Tensor) and not node._saved_other.ndim else None
    weights = next((each for each in constants_of(node) if each.is_floating_point()), None)
    if weights is None:
        return None
    mean, largest = weights.mean(dtype=torch.float32), weights.max()
    is_mask = ((weights == 0) | (weights == largest)).all()
    return torch.where(is_mask & ((mean - 1).abs() < 1e-5), 1 / largest.float(), 1.0)


def _masked(term: Term) -> Term:
    if term.share is None or term.count is None:
        return term
    return replace(term, count=term.count * term.share)


def _is_an_error(node: Node) -> bool:
    """Then its weights are those of classes or outputs, and do not come from the batch."""
    return hasattr(node, "_saved_reduction") or kind_of(node) in ("Pow", "Abs")


def _refuse_normalised_weights(reduction: Node) -> None:
    """``(x * weights).sum()`` is a mean if the weights add up to 1, but their count is gone."""
    node = next((each for each in chain_below(reduction) if kind_of(each) not in VIEWS), None)
    if node is None or kind_of(node) != "Mul" or len(children_of(node)) > 1:
        return
    weights = node._saved_self if node.next_functions[0][0] is None else node._saved_other
    is_weights = isinstance(weights, Tensor) and weights.is_floating_point() and weights.numel() > 1
    if is_weights and ((weights.sum() - 1).abs() < 1e-3) & (weights.max() < 1):
        raise Unreadable("is a sum with weights that add up to 1")


def _refuse_negatives_from_the_batch(nll: Node, num_samples: int) -> None:
    """A contrastive loss scores the samples against each other, and the diagonal is right."""
    target = nll._saved_target
    if target.shape != (num_samples,) or num_samples == 1:
        return
    softmax = children_of(nll)[0]
    for node in sources_of(children_of(softmax)[0]) if kind_of(softmax) == "LogSoftmax" else ():
        sides = children_of(node)
        if kind_of(node) != "Mm" or any(map(is_of_parameters, sides)):
            continue
        may_be_head = len(sides) < 2 and nll._saved_self.shape[1] != num_samples  # a frozen one
        if not may_be_head and target.tolist() == list(range(num_samples)):
            raise Unreadable(_NEGATIVES)


def _refuse_pairs_of_samples(reduction: Node, num_samples: int) -> None:
    """Other contrastive losses pick the right pairs from such scores with a mask, or a diagonal."""
    nodes = list(between_model_and(reduction))
    for product in (node for node in nodes if kind_of(node) == "Mm"):
        size = product._saved_self_sym_sizes[0]
        if size != product._saved_mat2_sym_sizes[1] or size == 1 or size % num_samples:
            continue
        if any(map(is_of_parameters, children_of(product))):
            continue
        masks = (mask for node in nodes if kind_of(node) != "Mm" for mask in constants_of(node))
        has_diagonal = any(kind_of(node) in DIAGONALS for node in nodes)
        if has_diagonal or any(_marks_pairs(mask, size) for mask in masks):
            raise Unreadable(_NEGATIVES)


def _marks_pairs(mask: Tensor, size: int) -> bool:
    if mask.shape != (size, size) or not torch.equal(mask, mask.T):
        return False
    return bool((mask.diagonal() == mask[0, 0]).all() and (mask != mask[0, 0]).any())
