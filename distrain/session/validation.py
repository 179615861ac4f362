"""One rank's part of ``validate``: the operator's loop, and the metrics of the whole set."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from distrain.constants import NUM_SAMPLES
from distrain.data.loader import DistributedLoader
from distrain.data.reader import Position
from distrain.distributed.communicator import Communicator
from distrain.metrics import torchmetrics
from distrain.metrics.functions import ScoredSet, target_of
from distrain.metrics.notes import NOTES, Notes
from distrain.metrics.reduction import Result
from distrain.operator import uses_defaults
from distrain.session.halving import Purpose
from distrain.session.prediction import predicting
from distrain.session.session import Session, result_of
from distrain.step.calls import Call


def validate(
    session: Session,
    loader: DistributedLoader,
    num_steps: int | None,
    info: dict[str, Any],
    ema: bool,
    num_gathered: int | None,
) -> Result:
    """With ``num_gathered``, each rank scores the batches of all, which are so many."""
    step, functions = session.step, session.components.metric_functions
    passes = _Passes(session, num_steps, info, ema)
    methods = ("validate", "validate_batch", "predict_batch")
    # Then the loss's forward pass gives the outputs too, and no second one is needed.
    is_one_pass = uses_defaults(session.operator, methods) and loader.is_in_plain_order
    scored = ScoredSet()
    try:
        step.scored_set = scored if functions and is_one_pass else None
        with session.micro_batching.watching("validate"):
            result = passes.run_operator(loader, num_gathered)
    finally:
        step.scored_set = None
    if functions and not is_one_pass:
        passes.predict_set(loader, scored)
    return result | (scored.scores(functions, session.context.comm) if functions else {})


@dataclass(frozen=True)
class _Passes:
    """One validation's passes over its data: the operator's, and one for the metric functions."""

    session: Session
    num_steps: int | None
    info: dict[str, Any]
    ema: bool

    def run_operator(self, loader: DistributedLoader, num_gathered: int | None) -> Result:
        session = self.session
        step, metrics, comm = session.step, session.components.metrics, session.context.comm
        for metric in metrics.values():
            metric.reset()
        with session.evaluating(self.ema), _as_validation_loader(session, loader):
            length = num_gathered or loader.length(Position(), self.num_steps)
            call = self._call(loader, "validate", length)
            call.is_whole = num_gathered is not None
            with (
                step.evaluating(session.operator, call, "validate", loader) as iterator,
                session.context.timers.record("validation"),
                loader.views.observed(call.count_own_batch),
                loader.views.redirected(lambda read: iter(iterator) if call.is_whole else read()),
                step.updater.schedulers.validating(),
            ):
                num_collectives = comm.count_collectives()
                returned = session.operator.validate(iterator, self.info)
                has_communicated = comm.count_collectives() != num_collectives
        result = result_of("validate", returned, call)
        if call.num_batches and not call.num_samples:
            result[NUM_SAMPLES] = 0  # even if the operator counted its dummy batch
        num_batches, num_samples = call.counts
        synced = torchmetrics.compute(
            metrics, Communicator() if call.is_whole else comm, num_samples > 0
        )
        own = {k: v for k, v in result.items() if k.removeprefix("last_") not in synced}
        batches = range(num_batches if num_samples else 0)
        return own | synced | {NOTES: Notes(batches, has_communicated=has_communicated)}

    def predict_set(self, loader: DistributedLoader, scored: ScoredSet) -> None:
        session = self.session
        session.learn_inputs()
        ordered = loader.in_plain_order()
        try:
            call = self._call(ordered, "predict", length=None)
            with predicting(session, call, self.ema, self.info) as (batches, predict):
                for batch in batches:
                    target = target_of(batch)  # first, since predict_batch may take it out
                    if (output := predict(batch)).num_samples:
                        scored.add(session.step.batch.index, output, target)
        finally:
            if ordered is not loader:
                ordered.reader.close()

    def _call(self, loader: DistributedLoader, purpose: Purpose, length: int | None) -> Call:
        cut = self.session.micro_batching.cut(purpose)
        batches = loader.read_nonempty(self.session.step.seed, cut)
        return Call(Position(), self.num_steps, length, batches, cut)


@contextmanager
def _as_validation_loader(session: Session, loader: DistributedLoader) -> Iterator[None]:
    """For an operator that reads ``self.validation_loader``, and not its iterator."""
    key, own = "validation_loader", vars(session.operator)
    holder = own if key in own else session.step.given
    before = holder[key]
    if loader is not next(iter(session.validation.values()), None):
        holder[key] = loader.for_operator(session.step.whereabouts)
    is_swapped = holder[key] is not before
    try:
        yield
    finally:
        if is_swapped:
            holder[key] = before
