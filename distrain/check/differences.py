"""Find where two workers first differ from one by more than rounding."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distrain.check.quiet import FollowedStep, Gap, Seen
from distrain.check.scores import Scores, unequal_scores
from distrain.check.validation import Scored
from distrain.check.variables import Variables


class _Limits(NamedTuple):
    """For a gradient's error, relative to its size."""

    rounding: float  # up to here it is no finding
    certain: float  # from here it needs no control
    jitter: float  # of the weights in a control: far above rounding, and far below a fault
    weights: float  # a weight's own rounding, relative to its size


_FULL, _HALF = _Limits(1e-4, 0.1, 1e-5, 1e-6), _Limits(0.1, 0.5, 2**-7, 1e-2)
_SMALL = 0.03  # a gradient below this part of the model's typical one may be all rounding
_UPDATE_ROUNDING = 0.05  # as of an optimizer that orthogonalises in bf16


@dataclass
class Trace:
    """What a run has shown. The lists are by step, and then by rank.

    Only the leader's has ``shown``, and only a follower's has ``followed``.
    """

    sizes: dict[str, float]  # of the weights at the start
    seen: list[list[Seen]] = field(default_factory=list)
    losses: list[list[Scores]] = field(default_factory=list)
    followed: list[list[FollowedStep]] = field(default_factory=list)
    variables: list[list[Variables]] = field(default_factory=list)  # before each step
    scored: list[Scored] = field(default_factory=list)
    shown: list[tuple[int, dict[str, Any]]] = field(default_factory=list)  # samples and options

    @property
    def is_half(self) -> bool:
        return any(own.is_half for ranks in self.seen for own in ranks)

    @property
    def has_drawn(self) -> bool:
        return any(own.has_drawn for ranks in self.seen for own in ranks)

    @property
    def limits(self) -> _Limits:
        return _HALF if self.is_half else _FULL


class Difference(NamedTuple):
    part: str  # "samples", "options", "gradients", "buffers", "weights" or "scores"
    step: int  # from 0
    name: str
    text: str
    is_certain: bool = True


def first_difference(led: Trace, followed: Trace, noise: Sequence[Trace] = ()) -> Difference | None:
    """``noise`` has runs from jittered weights, which show how far rounding moves a gradient."""
    for index, ranks in enumerate(followed.followed):
        (num_samples, options), start = led.shown[index], f"In step {index + 1},"
        if (own := sum(step.num_samples for step in ranks)) != num_samples:
            text = f"{start} one worker trains on {num_samples} samples, and two on {own}."
            return Difference("samples", index, "", text)
        for name, value in options.items():
            other = ranks[0].options.get(name, value)
            if not math.isclose(value, other, rel_tol=1e-4):
                text = f"{start} {name} is {value:.6g} on one worker, and {other:.6g} on two."
                return Difference("options", index, name, text)
        if found := _in_gradients(index, followed, noise, led.limits):
            return found
        for name, gap in total_gaps(ranks, lambda step: step.weights).items():
            floor = led.limits.weights**2 * led.sizes.get(name, 0)
            if gap.error > _UPDATE_ROUNDING**2 * gap.size + floor:
                part = "buffers" if name in ranks[0].buffers else "weights"
                text = f"{start} the change to `{name}` differs by {_percent(gap)}."
                return Difference(part, index, name, text)
    for one, two in zip(led.scored, followed.scored, strict=False):
        for name in unequal_scores(one.scores, two.scores, followed.is_half):
            ours, theirs = one.scores[name], two.scores[name]
            text = f"`{name}` is {ours:.6g} on one worker, and {theirs:.6g} on two."
            return Difference("scores", 0, name, text)
    return None


def _in_gradients(
    index: int, followed: Trace, noise: Sequence[Trace], limits: _Limits
) -> Difference | None:
    gaps = total_gaps(followed.followed[index], lambda step: step.gradients)
    controls = [total_gaps(each.followed[index], lambda step: step.gradients) for each in noise]
    whole = Gap.total(gaps.values())
    for name, gap in gaps.items():
        size = gap.size + _SMALL**2 * whole.size * gap.numel / max(whole.numel, 1)
        moved = [_relative(control[name]) * gap.size for control in controls if name in control]
        if gap.error > max(limits.rounding**2 * size, 4 * max(moved, default=0)):
            text = f"In step {index + 1}, the gradient of `{name}` differs by {_percent(gap)}."
            is_certain = whole.error > limits.certain**2 * whole.size
            return Difference("gradients", index, name, text, is_certain)
    return None


def total_gaps(
    ranks: Sequence[FollowedStep], gaps_of: Callable[[FollowedStep], dict[str, Gap]]
) -> dict[str, Gap]:
    by_rank = list(map(gaps_of, ranks))
    names = dict.fromkeys(name for own in by_rank for name in own)
    return {name: Gap.total(own[name] for own in by_rank if name in own) for name in names}


def _relative(gap: Gap) -> float:
    return gap.error / gap.size if gap.size else 0.0


def _percent(gap: Gap) -> str:
    is_finite = gap.size and math.isfinite(gap.error)
    return f"{100 * math.sqrt(_relative(gap)):.3g}%" if is_finite else "all of it"
