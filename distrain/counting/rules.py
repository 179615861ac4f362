"""Learn how a loss's count follows from the batch, so that the host can tell it without the loss.

That serves where the loss is out of sight, under ``no_grad`` or in compiled code, and on a GPU,
where reading the count would make the host wait. The first three batches teach it, so a loss that
later changes its form goes unnoticed.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from distrain.containers import leaves
from distrain.counting.graph import Term
from distrain.metrics.losses import IGNORED_LABEL

NUM_LESSONS = 3  # batches that are measured before a rule is trusted
_PARTS = (slice(None), slice(1, None), slice(None, -1))  # of a sequence: causal models shift it


class Count(NamedTuple):
    """What a loss is a mean over. A sum has the batch's samples."""

    items: Any  # a number, or a tensor that has not been read from its device
    is_sum: bool = False

    @property
    def denominator(self) -> Any:
        """As a metric has it."""
        return None if self.is_sum else self.items


class _Rule(NamedTuple):
    measure: Callable[[Tensor], float] | None  # None counts the samples
    place: int = 0  # among the batch's tensors
    part: slice = _PARTS[0]
    factor: float = 1.0

    def __call__(self, tensors: list[Tensor], num_samples: int) -> float:
        if self.measure is None:
            return self.factor * num_samples
        if self.place >= len(tensors):
            return math.nan
        tensor = tensors[self.place]
        return self.factor * self.measure(tensor[:, self.part] if tensor.ndim > 1 else tensor)


class CountRules:
    """Owns the rules that have fitted every measured batch, the likeliest first."""

    def __init__(self) -> None:
        self._rules: list[_Rule] = []
        self._is_sum = False
        self.num_lessons = 0

    def predict(self, batch: Any, num_samples: int, insist: bool = False) -> Count | None:
        """None if the batch must be measured. With ``insist`` the likeliest rule decides."""
        if not self._rules or (self.num_lessons < NUM_LESSONS and not insist):
            return None
        tensors = _tensors(batch)
        first, *others = (
            rule(tensors, num_samples) for rule in self._rules[: 1 if insist else None]
        )
        if math.isnan(first) or not all(is_same_count(first, other) for other in others):
            return None
        return Count(first, self._is_sum)

    def learn(self, batch: Any, num_samples: int, count: Count | None, term: Term | None) -> None:
        """Keep the rules that give the measured count. None says that there is no count."""
        if count is not None and not count.items:
            return  # which any rule might give, whatever its factor
        tensors = _tensors(batch)
        if count is None or (self.num_lessons and count.is_sum != self._is_sum):
            self._rules = []
        elif self.num_lessons:
            fits = partial(is_same_count, count.items)
            self._rules = [rule for rule in self._rules if fits(rule(tensors, num_samples))]
        else:
            self._rules, self._is_sum = _fitting(tensors, num_samples, count, term), count.is_sum
        self.num_lessons += 1

    def give_up(self) -> None:
        self._rules, self.num_lessons = [], NUM_LESSONS


def counts_in(batch: Any) -> set[float]:
    """The numbers that a loss might have counted in the batch, such as its labels or its mask."""
    tensors = _tensors(batch)
    return {round(rule(tensors, 0), 3) for rule in _by_values(tensors, None)}


def has_ignored_labels(batch: Any) -> bool:
    signed = (t for t in _tensors(batch) if t.is_signed() and not t.is_floating_point())
    return any((tensor == IGNORED_LABEL).any() for tensor in signed)


def is_same_count(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-5, abs_tol=1e-5)


def _fitting(
    tensors: list[Tensor], num_samples: int, count: Count, term: Term | None
) -> list[_Rule]:
    by_shape = [_Rule(None)]
    if not count.is_sum and term is not None:
        by_shape += (
            _Rule(measure, index, part)
            for measure in (_num_positions, Tensor.numel)
            for index, tensor in enumerate(tensors)
            for part in _PARTS[: 3 if tensor.ndim > 1 else 0]
        )
    is_by_values = term is not None and (isinstance(term.count, Tensor) or term.divisors)
    rules = []
    for rule in [*_by_values(tensors, term), *by_shape] if is_by_values else by_shape:
        if (measured := rule(tensors, num_samples)) > 0 and math.isfinite(measured):
            factor = round(count.items / measured)
            if factor and is_same_count(factor * measured, count.items):
                rules.append(rule._replace(factor=factor))
    return sorted(rules, key=lambda rule: rule.factor != 1)


def _by_values(tensors: list[Tensor], term: Term | None) -> Iterator[_Rule]:
    measures: list[Callable[[Tensor], float]]
    if term is not None and term.ignore_index is not None:
        weights = None if term.class_weights is None else term.class_weights.detach().cpu()
        measures = [partial(_num_labels, term.ignore_index, weights), _total]
    else:
        measures = [_total, *(partial(_num_labels, label, None) for label in (IGNORED_LABEL, 0))]
    for measure in measures:
        for index, tensor in enumerate(tensors):
            for part in _PARTS[: 3 if tensor.ndim > 1 else 1]:
                yield _Rule(measure, index, part)


def _tensors(batch: Any) -> list[Tensor]:
    """The targets first, since a count is likeliest to follow from them."""
    values = list(leaves(batch))[::-1]
    if isinstance(batch, Mapping) and "labels" in batch:
        values.sort(key=lambda value: value is not batch["labels"])
    return [v for v in values if type(v) is Tensor and v.ndim and not (v.is_sparse or v.is_nested)]


def _num_labels(ignored: int, weights: Tensor | None, tensor: Tensor) -> float:
    if tensor.is_floating_point() or tensor.is_complex():
        return math.nan
    labels = tensor.long()
    if weights is None:
        return float((labels != ignored).sum())
    labels = labels[labels != ignored].cpu()
    is_class = (labels >= 0) & (labels < len(weights))
    return float(weights[labels].sum()) if is_class.all() else math.nan


def _total(tensor: Tensor) -> float:
    return math.nan if tensor.is_complex() else float(tensor.sum())


def _num_positions(tensor: Tensor) -> float:
    return math.prod(tensor.shape[:2])
