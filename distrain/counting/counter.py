"""A loss's count in training and in validation, and the refusal where it cannot be told."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distrain.context import WorkerContext
from distrain.counting.graph import Hidden, Term, Unreadable, labels_counted, terms_of
from distrain.counting.rules import (
    NUM_LESSONS,
    Count,
    CountRules,
    counts_in,
    has_ignored_labels,
    is_same_count,
)
from distrain.counting.tracing import Shadows, tracing
from distrain.distributed.communicator import HostCopy
from distrain.errors import ArgumentError

_NUM_EQUAL_DIVISORS = 8  # a few small counts in a row may be equal by chance
_REFUSAL = (
    "The loss {}, so it cannot be told how much this part of a step's batch weighs among the "
    "parts of other workers, of accumulate_batches or of micro_batch_size. Make it a mean or a "
    "sum over the batch; or say how many items it is a mean over, such as len(target), and accept "
    "that it is computed for each part: return `(loss, count)` from the criterion, return "
    "`loss_count` beside the model's `loss`, or call `self.backward(loss, count=...)`."
)


class Subject(NamedTuple):
    """The batch of a loss, on the host if it can be had there."""

    data: Any
    num_samples: int


class _DivisorWatch:
    """A tensor that divides a sum is taken for its count, until it proves to ignore the batch."""

    def __init__(self) -> None:
        self._divisor: float | None = None
        self._sizes: set[int] = set()  # of the batches that have had it
        self._num_batches, self._may_be_constant = 0, True

    def look(self, terms: list[Term], count: Count, subject: Subject) -> None:
        if not (self._may_be_constant and terms and terms[0].is_assumed):
            return
        is_new = self._divisor not in (None, divisor := count.items)
        if is_new or round(divisor, 3) in counts_in(subject.data) | {0, 1}:
            self._may_be_constant = False
            return
        self._divisor, self._num_batches = divisor, self._num_batches + 1
        self._sizes.add(subject.num_samples)
        # Each sample may have equally many items, as each image has hidden patches.
        is_by_sample = len(self._sizes) == 1 and divisor % subject.num_samples == 0
        could_count = is_by_sample and divisor <= max(math.prod(terms[0].sizes), *self._sizes)
        if self._num_batches >= _NUM_EQUAL_DIVISORS and not could_count:
            raise Unreadable(f"is a sum divided by {divisor:g} in each batch, which is no count")


class TrainingCounter:
    """Owns what one group of workers has learnt of the training loss."""

    def __init__(self, context: WorkerContext) -> None:
        self._context, self.rules = context, CountRules()
        self._num_losses, self._num_probes, self._may_probe_alone = 0, 0, True
        self._verdicts: set[bool] = set()  # whether each loss so far was a sum
        self._unchecked: tuple[HostCopy, float] | None = None
        self._divisors = _DivisorWatch()

    def count(
        self, loss: Tensor, subject: Subject, run_again: Callable[[], Tensor] | None, is_whole: bool
    ) -> Count | None:
        """None if the loss hides it. ``run_again`` computes the loss, and leaves no trace of that.

        Where the batch ``is_whole``, the count only weighs the reported mean: nothing is refused.
        """
        if subject.num_samples:
            self._num_losses += 1
            is_known = is_whole or self._num_losses > NUM_LESSONS
            if is_known and loss.is_cpu and (labels := labels_counted(loss)) is not None:
                return Count(labels.item())
        try:
            return _for_report(loss, subject) if is_whole else self._measure(loss, subject)
        except Hidden as hidden:
            return self._probe(subject, run_again, is_whole) if hidden.is_compiled else None
        except Unreadable as error:
            if subject.num_samples and not is_whole:
                raise ArgumentError(_REFUSAL.format(error)) from None
            return Count(subject.num_samples, is_sum=not is_whole and bool(self._was_sum))

    def by_samples(self, subject: Subject, is_whole: bool) -> Count:
        """For a loss that hides its count, unless the batch shows that it has another."""
        if subject.num_samples and not is_whole and has_ignored_labels(subject.data):
            cause = "is reduced in compiled or custom code, and the batch has labels of -100"
            raise ArgumentError(_REFUSAL.format(cause))
        return Count(subject.num_samples)

    def learn(self, loss: Tensor, subject: Subject, is_whole: bool = False) -> Count:
        """For a loss that will be out of sight in later batches."""
        terms = []
        with suppress(Unreadable):
            terms = _terms(loss, subject, self._was_sum)
        if not subject.num_samples:
            return self._for_dummy(terms, subject)
        try:
            count = self._read(terms or _terms(loss, subject, self._was_sum), loss, subject)
            self._verdicts.add(count.is_sum)
        except Hidden:
            count = self.by_samples(subject, is_whole)
        except Unreadable as error:
            if not is_whole:
                raise ArgumentError(_REFUSAL.format(error)) from None
            count = Count(subject.num_samples)
        self.rules.learn(*subject, count, terms[0] if terms else None)
        return count

    @property
    def _was_sum(self) -> bool | None:
        return next(iter(self._verdicts)) if len(self._verdicts) == 1 else None

    def _for_dummy(self, terms: list[Term], subject: Subject) -> Count:
        """It weighs nothing, but all ranks must agree on a sum."""
        return Count(0, _first(terms, subject).is_sum if self._was_sum is None else self._was_sum)

    def _measure(self, loss: Tensor, subject: Subject) -> Count:
        terms = _terms(loss, subject, self._was_sum)
        if not subject.num_samples:
            return self._for_dummy(terms, subject)
        self._verdicts.add(_first(terms, subject).is_sum)
        if not any(isinstance(term.count, Tensor) and not term.count.is_cpu for term in terms):
            return self._read(terms, loss, subject)
        self._check_prediction()
        if (count := self.rules.predict(*subject)) is not None:
            self._unchecked = HostCopy(torch.as_tensor(terms[0].count).detach()), count.items
            return count
        count = self._read(terms, loss, subject)
        is_one = all(is_same_count(float(term.count or 0), count.items) for term in terms)
        self.rules.learn(*subject, count if is_one else None, terms[0])
        return count

    def _read(self, terms: list[Term], loss: Tensor, subject: Subject) -> Count:
        self._divisors.look(terms, count := _joined(terms, loss, subject), subject)
        return count

    def _check_prediction(self) -> None:
        """That of the batch before, which the device has long since counted."""
        unchecked, self._unchecked = self._unchecked, None
        if (
            unchecked
            and unchecked[1]
            and not is_same_count(unchecked[0].wait().item(), unchecked[1])
        ):
            self.rules.give_up()

    def _probe(
        self, subject: Subject, run_again: Callable[[], Tensor] | None, is_whole: bool
    ) -> Count | None:
        """All ranks probe their first batches. Later one may probe alone, if it needs no other."""
        if run_again is None:
            return None
        if self._num_probes >= NUM_LESSONS:
            is_last_word = is_whole or not (self._may_probe_alone and subject.num_samples)
            count = self.rules.predict(*subject, insist=is_last_word)
            if count is not None or is_last_word:
                return count
        self._num_probes += 1
        before = self._context.comm.count_collectives()
        with tracing() as shadows:
            again = run_again()
        shadow = shadows.of(again)
        self._may_probe_alone &= self._context.comm.count_collectives() == before
        self._may_probe_alone &= shadow is not None  # or there is nothing to see
        return None if shadow is None else self.learn(shadow, subject, is_whole)


class ValidationCounter:
    """Owns the rules of one validation's losses, by name. A loss without one goes by samples."""

    def __init__(self) -> None:
        self._rules: dict[str, CountRules] = {}
        self._was_sum: dict[str, bool] = {}
        self._is_first = True
        self._known: dict[str, Count | None] = {}
        self._shadows: Shadows | None = None

    @contextmanager
    def watching(self, subject: Subject) -> Iterator[None]:
        """Wraps the code that computes a batch's losses. ``counts`` follows it."""
        self._known = {name: rules.predict(*subject) for name, rules in self._rules.items()}
        self._shadows = None
        if subject.num_samples and (self._is_first or None in self._known.values()):
            self._is_first = False
            with tracing() as self._shadows:
                yield
        else:
            yield

    def counts(
        self,
        losses: Mapping[str, Any],
        subject: Subject,
        if_hidden: Callable[[], float | None] = lambda: None,
    ) -> dict[str, Count]:
        shadows, self._shadows = self._shadows, None
        if shadows is None:
            return {name: count for name, count in self._known.items() if count and name in losses}
        counts = {}
        for name, loss in losses.items():
            terms, count = list[Term](), Count(subject.num_samples)
            if (shadow := shadows.of(loss)) is not None:
                with suppress(Unreadable):
                    terms = _terms(shadow, subject, self._was_sum.get(name))
                terms.sort(key=lambda term: term.count is None)  # here a penalty looks like a sum
                is_mean = terms and terms[0].count is not None
                count = Count(_number(terms[0], shadow)) if is_mean else _first(terms, subject)
            elif (items := if_hidden()) is not None:
                terms, count = [Term(torch.tensor(items))], Count(items)
            rules = self._rules.setdefault(name, CountRules())
            rules.learn(*subject, count, terms[0] if terms else None)
            counts[name] = count
            self._was_sum.setdefault(name, count.is_sum)
        return counts


def grow_together(counts: list[float], num_samples: int) -> bool:
    """Whether they are multiples of the smallest, or of the samples, and so weigh alike."""
    return not max(counts) or any(_divides(unit, counts) for unit in (min(counts), num_samples))


def _for_report(loss: Tensor, subject: Subject) -> Count:
    """A count on a GPU is left there."""
    count = _first(terms := _terms(loss, subject), subject)
    is_read = isinstance(count.items, Tensor) and count.items.is_cpu
    return Count(_number(terms[0], loss)) if is_read else count


def _terms(loss: Tensor, subject: Subject, was_sum: bool | None = None) -> list[Term]:
    return terms_of(loss, max(subject.num_samples, 1), lambda: counts_in(subject.data), was_sum)


def _first(terms: list[Term], subject: Subject) -> Count:
    if terms and terms[0].count is not None:
        return Count(terms[0].count)
    return Count(subject.num_samples, is_sum=bool(terms))


def _joined(terms: list[Term], loss: Tensor, subject: Subject) -> Count:
    """The one count by which all terms can be weighted."""
    if len(terms) > 1 and any(term.is_statistic for term in terms):
        raise Unreadable("adds a product of statistics of the batch, as a mixture's balance is")
    if all(term.count is None for term in terms):
        return _first(terms, subject)
    if any(term.count is None for term in terms):
        raise Unreadable("adds a sum over the batch to a mean")
    counts = [_number(term, loss) for term in terms]
    if len(counts) > 1 and not grow_together(counts, subject.num_samples):
        listed = " and ".join(f"{count:g}" for count in dict.fromkeys(counts))
        raise Unreadable(f"adds means over different counts, here {listed}")
    return Count(counts[0])


def _number(term: Term, loss: Tensor) -> float:
    count = abs(float(term.count or 0))
    is_guarded = term.divisors and count <= 1  # as by `mask.sum().clamp(min=1)`
    return 0.0 if is_guarded and loss.item() == 0 else count


def _divides(unit: float, counts: list[float]) -> bool:
    return unit > 0 and all(is_same_count(c, unit * max(round(c / unit), 1)) for c in counts)
