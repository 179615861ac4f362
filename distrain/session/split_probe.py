"""Try on a few samples whether a batch gives the same result whole and in halves."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from distrain.counting.tracing import leaving_no_trace
from distrain.data.batches import clone_batch, fingerprint
from distrain.data.micro_batches import Part, longest_first, parts_of, take_rows
from distrain.data.reader import Cut, LocalBatch, Position
from distrain.errors import ArgumentError
from distrain.metrics.losses import LossOutput, holds_classes, ignored_label
from distrain.step.calls import Call

if TYPE_CHECKING:
    from distrain.session.session import Session

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class _Pass(NamedTuple):
    loss: float
    num_items: float
    is_sum: bool
    moves_buffers: bool
    scores: Tensor | None  # their sizes, summed over all that has a label


@dataclass(frozen=True, kw_only=True)
class _FewAndTheirHalves(Cut):
    """A few samples twice, to show a collator that draws at random, and then their halves."""

    size: int
    repeats: bool = True

    def groups(self, lengths: Sequence[int]) -> list[list[int]] | None:
        if len(lengths) < self.size:
            return None
        # Of several lengths, so that padding shows, and not the longest, which may not fit.
        rows = longest_first(lengths)[min(len(lengths) // 2, len(lengths) - self.size) :]
        few = [*rows[: self.size // 2], *rows[-self.size // 2 :]]
        return [few, few, few[: self.size // 2], few[self.size // 2 :]]


def splits(session: "Session", size: int, for_training: bool) -> bool | None:
    """None if this rank has too few samples to tell. ``size`` is even. Collective."""
    parts = _probe_parts(session, _FewAndTheirHalves(size=size))
    in_eval = _run(session, parts, is_training=False)
    in_training = _run(session, parts[:1] + parts, is_training=True) if for_training else []
    if not in_eval or not in_eval[0].num_items:
        return None
    step = session.step
    is_full = step.context.settings.precision_name == "fp32"
    tolerance = (1e-4 if step.context.device.type == "cpu" else 1e-3) if is_full else 1e-2
    if any(each.moves_buffers for each in in_training):
        return False
    # Training may add terms of its own. They show, unless it draws noise besides nn.Dropout's.
    is_repeatable = in_training and in_training[0].loss == in_training[1].loss
    trials = [in_eval, in_training[1:]] if is_repeatable else [in_eval]
    return all(
        math.isclose(whole.loss, _joined(halves), rel_tol=tolerance, abs_tol=1e-7)
        and _have_same_scores(whole, halves, tolerance)
        for whole, *halves in trials
    )


def _have_same_scores(whole: _Pass, halves: Sequence[_Pass], tolerance: float) -> bool:
    """An untrained model has nearly one loss for any input, but its outputs show a change."""
    found = [each.scores for each in (whole, *halves) if each.scores is not None]
    if len(found) < 3 or len({scores.shape for scores in found}) > 1:
        return True
    expected, first, second = found
    return not expected.dist(first + second) > tolerance * expected.norm()


def _summed_scores(output: LossOutput, criterion: Any) -> Tensor | None:
    scores, target = output.output, output.target
    if not (isinstance(scores, Tensor) and isinstance(target, Tensor) and scores.ndim):
        return None
    if not holds_classes(target):
        return scores.float().abs().sum(0) if scores.ndim <= 2 else None
    scores = scores if output.has_classes_last or scores.ndim < 3 else scores.movedim(1, -1)
    is_counted = target != ignored_label(criterion)
    is_lined_up = scores.shape[:-1] == target.shape
    return scores[is_counted.to(scores.device)].float().abs().sum(0) if is_lined_up else None


def _joined(halves: Sequence[_Pass]) -> float:
    if halves[0].is_sum:
        return sum(half.loss for half in halves)
    total = sum(half.loss * half.num_items for half in halves if half.num_items)
    return total / (sum(half.num_items for half in halves) or math.nan)


def _run(session: "Session", parts: Sequence[Part], is_training: bool) -> list[_Pass]:
    step, operator, found = session.step, session.operator, []
    batches = (LocalBatch(clone_batch(part.data), part.num_samples, 0, False) for part in parts)
    modules = nn.ModuleList([*session.components.models, session.extras.loss])
    before = list(modules.buffers())
    with (
        session.evaluating(ema=False),
        step.evaluating(operator, Call(Position(), None, None, batches), "probe") as probed,
        _in_mode(modules, is_training),
    ):
        for batch in probed:
            with leaving_no_trace([modules], step.context.device):
                output = step.forward(operator.model, operator.criterion, batch)
                pairs = zip(before, modules.buffers(), strict=False)
                has_moved = any(old is not new and not old.equal(new) for old, new in pairs)
            loss, scores = output.loss.item(), _summed_scores(output, operator.criterion)
            found.append(_Pass(loss, float(output.count), output.is_sum, has_moved, scores))
    return found


@contextmanager
def _in_mode(modules: nn.Module, is_training: bool) -> Iterator[None]:
    """Without dropout, and with BatchNorm frozen, as it is wherever a probe is made."""
    modes = {module: module.training for module in modules.modules()}
    try:
        for module in modes if is_training else ():
            module.training = not isinstance(module, (nn.Dropout, *BATCH_NORMS))
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _probe_parts(session: "Session", cut: _FewAndTheirHalves) -> list[Part]:
    """A whole and its halves, from the first of the coming batches that has enough samples."""
    step, sizes, found = session.step, [cut.size] * 2 + [cut.size // 2] * 2, list[Part]()
    batches = session.training.read(step.seed, step.position, cut)
    for batch in islice(batches, step.context.settings.accumulate_batches + 2):  # on all ranks
        if not found and batch.num_samples:
            with suppress(ArgumentError):  # if it cannot be cut
                parts = parts_of(batch, cut)
                found = parts if [part.num_samples for part in parts] == sizes else []
    if not found:
        return []
    whole, again, *halves = found
    if fingerprint(whole.data) != fingerprint(again.data):  # as when it masks tokens
        rows = (list(range(cut.size // 2)), list(range(cut.size // 2, cut.size)))
        halves = [Part(take_rows(whole.data, half, cut.size), len(half)) for half in rows]
    return [whole, *halves]
