"""Give each loss its count, however it reaches backward: by default, or by an operator's call."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from torch import Tensor

from distrain.constants import NUM_SAMPLES
from distrain.context import Components, WorkerContext
from distrain.counting.counter import Subject, TrainingCounter, ValidationCounter, grow_together
from distrain.counting.graph import Hidden, Unreadable, terms_of
from distrain.counting.rules import Count, counts_in
from distrain.counting.tracing import BackwardCalls, leaving_no_trace
from distrain.errors import ArgumentError
from distrain.metrics.losses import LossOutput, count_by_convention, implies_count
from distrain.metrics.meters import with_count
from distrain.optimizers import parameters_of
from distrain.step.transaction import StepTransaction
from distrain.step.update import Updater

_NOTHING = nullcontext()


class Weighing:
    """Owns what one session has learnt of its losses."""

    def __init__(
        self,
        context: WorkerContext,
        components: Components,
        transaction: StepTransaction,
        updater: Updater,
    ) -> None:
        self._context, self._components = context, components
        self._transaction, self._updater = transaction, updater
        self.loss_names: set[str] = set()  # of the metrics in which an operator reports its loss
        self.forget()
        self.begin_validation()

    def forget(self) -> None:
        """For a new group of workers, all of which must look at the same batches."""
        self._handed, self._plain = (TrainingCounter(self._context) for _ in range(2))
        # Compiled code would be compiled again once the watch has ended.
        self._may_be_plain = not self._context.settings.compile

    def begin_validation(self) -> None:
        self._default_validation, self._own_validation = ValidationCounter(), ValidationCounter()

    def counted(self, run: Callable[[], LossOutput], model: Any, criterion: Any) -> LossOutput:
        """Run the default forward pass, and fill in the count where it has none."""
        if self._updater.is_evaluating and not implies_count(criterion):
            return self._validated(run, model)
        if (output := run()).count is not None:
            return output

        def run_again() -> Tensor:
            with leaving_no_trace([model, criterion], self._context.device):
                return run().loss

        output.count, output.is_sum = self._count(output.loss, run_again, model)
        return output

    def validating(self, validate_batch: Callable[[], Mapping[str, Any]]) -> Mapping[str, Any]:
        """Run an operator's own, and give a count to each loss among its metrics."""
        subject = self._subject()
        with self._own_validation.watching(subject):
            metrics = validate_batch()
        is_declared = metrics.get(NUM_SAMPLES, subject.num_samples) != subject.num_samples
        losses = {
            name: value
            for name, value in metrics.items()
            if _is_bare_loss(name, value) and f"{name}_count" not in metrics and not is_declared
        }
        counts = self._own_validation.counts(losses, subject)
        return {**metrics, **{k: with_count(losses[k], counts[k].denominator) for k in counts}}

    def backward(self, loss: Tensor, declared: float | None) -> None:
        """An operator's ``self.backward``."""
        batch = self._transaction.batch
        count = Count(declared)
        if declared is None and batch.is_for_training and not self._updater.is_evaluating:
            count = self._count(loss)
        if count.items is not None:
            batch.counted_loss = (loss.detach(), count.denominator)
        if declared is None and batch.awaits_step and batch.weight is not None:
            earlier = Count(*batch.weight)
            counts = [earlier.items, count.items]
            if earlier.is_sum == count.is_sum and grow_together(counts, batch.num_samples):
                count = earlier
        apart = _NOTHING if self._transaction.accumulates else self._keeping_apart(count)
        with self._updater.scaled_gradients(), apart:
            self._updater.backward(loss, *count)

    def plain_backward(self) -> AbstractContextManager[Any]:
        """Wraps an operator's own batch, in which it may call ``loss.backward()``."""
        batch, strategy = self._transaction.batch, self._transaction.strategy
        if not ((strategy.is_syncing or self._accumulates_batches) and self._may_be_plain):
            return _NOTHING
        subject = self._subject()
        count = self._plain.rules.predict(*subject) if subject.num_samples else None
        if count is None or count.is_sum:
            return BackwardCalls(self._around_plain_backward)
        strategy.weigh(*count)
        batch.plain_weight, batch.counted_loss = count, (None, count.denominator)
        return _NOTHING

    @property
    def _accumulates_batches(self) -> bool:
        return self._transaction.accumulates and not self._transaction.batch.is_micro_batch

    @contextmanager
    def _around_plain_backward(self, loss: Tensor) -> Iterator[None]:
        batch, strategy = self._transaction.batch, self._transaction.strategy
        if self._updater.is_in_backward or batch.has_gathered:
            self._may_be_plain &= self._plain.rules.num_lessons > 0
            yield
            return
        count = self._plain.learn(loss, self._subject())
        batch.counted_loss = (loss.detach(), count.denominator)
        if self._accumulates_batches:
            self._note_plain_weight(loss, count)
        strategy.weigh(*count)
        with self._keeping_apart(count):
            yield
        strategy.weigh(count.items, is_sum=False)  # for gradients that are then changed by hand

    def _note_plain_weight(self, loss: Tensor, count: Count) -> None:
        """The gradients that a ``self.step`` finds are put aside with one weight."""
        batch = self._transaction.batch
        if count == Count(batch.num_samples) and self._is_penalty(loss):
            return  # which any weight suits
        if batch.plain_weight is None or batch.is_accumulated or not batch.num_samples:
            batch.plain_weight = count
            return
        items, is_sum = batch.plain_weight
        if is_sum != count.is_sum or not grow_together([items, count.items], batch.num_samples):
            raise ArgumentError(
                "With accumulate_batches, the losses of all backward passes before a self.step "
                "must be means over the same items, or all be sums. Call "
                "self.backward(loss, count=...) with one count for all."
            )

    def _is_penalty(self, loss: Tensor) -> bool:
        """Whether it is neither a mean nor a sum over the batch."""
        data, num_samples = self._subject()
        with suppress(Hidden, Unreadable):
            return not terms_of(loss, max(num_samples, 1), lambda: counts_in(data), None)
        return False

    @contextmanager
    def _keeping_apart(self, count: Count) -> Iterator[None]:
        """A sum over the ranks must not take in gradients that all of them have already."""
        if not (count.is_sum and self._transaction.strategy.is_syncing):
            yield
            return
        parameters = parameters_of(self._components.optimizers)
        earlier = {p: gradient for p in parameters if (gradient := p.grad) is not None}
        for parameter in earlier:
            parameter.grad = None
        yield
        for parameter, gradient in earlier.items():
            parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)

    def _count(
        self, loss: Tensor, run_again: Callable[[], Tensor] | None = None, model: Any = None
    ) -> Count:
        subject, strategy = self._subject(), self._transaction.strategy
        if self._transaction.batch.has_gathered:  # each rank's loss then covers all samples
            return Count(subject.num_samples)
        is_whole = not (strategy.is_syncing or self._transaction.accumulates)
        count = self._handed.count(loss, subject, run_again, is_whole)
        if count is None and (labels := count_by_convention(model, subject.data)) is not None:
            return Count(labels)
        return count or self._handed.by_samples(subject, is_whole)

    def _validated(self, run: Callable[[], LossOutput], model: Any) -> LossOutput:
        subject = self._subject()
        with self._default_validation.watching(subject):
            output = run()
        losses = {"loss": output.loss} if output.count is None else {}
        fallback = lambda: count_by_convention(model, subject.data)  # noqa: E731
        for count in self._default_validation.counts(losses, subject, fallback).values():
            output.count, output.is_sum = count
        if output.count is None:  # a dummy batch
            output.count = subject.num_samples
        return output

    def _subject(self) -> Subject:
        batch = self._transaction.batch
        return Subject(batch.device_and_host[1], batch.num_samples)


def _is_bare_loss(name: Any, value: Any) -> bool:
    is_number = type(value) is float or (type(value) is Tensor and value.numel() == 1)
    return is_number and "loss" in str(name) and not str(name).endswith("_count")
