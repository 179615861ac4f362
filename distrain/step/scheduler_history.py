"""The steps that the schedulers have taken, in a form that stays small, and their replay."""

import bisect
import inspect
import math
import warnings
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

from torch.optim import lr_scheduler

# A call is [scheduler's index, args, kwargs], with the method's name last if that is not `step`.
# A round is a list of calls with increasing indices. A history is a list of [round, repeats], so
# that a million plain steps take one entry. Where the arguments grow evenly, as in
# step(epoch + i / n), the entry is [first round, repeats, last round].
Round = list[list[Any]]
SchedulerHistory = list[list[Any]]

# Up to here a replay gives the very bits of an unbroken run. Beyond, it jumps where it can.
_MAX_EXACT_REPEATS = 1000
_CLOSED_FORMS = (
    lr_scheduler.ConstantLR,
    lr_scheduler.CosineAnnealingLR,
    lr_scheduler.CosineAnnealingWarmRestarts,
    lr_scheduler.CyclicLR,
    lr_scheduler.ExponentialLR,
    lr_scheduler.LambdaLR,
    lr_scheduler.LinearLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.OneCycleLR,
    lr_scheduler.PolynomialLR,
    lr_scheduler.StepLR,
)
# Each of their steps multiplies the rate by a factor that follows from the position alone.
_FACTORS = (
    lr_scheduler.ConstantLR,
    lr_scheduler.ExponentialLR,
    lr_scheduler.LinearLR,
    lr_scheduler.MultiplicativeLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.PolynomialLR,
    lr_scheduler.StepLR,
)


def takes_position(scheduler: Any) -> bool:
    """Whether it counts no steps itself, and must be told the epoch, as timm's schedulers are."""
    first = next(iter(inspect.signature(scheduler.step).parameters.values()), None)
    return first is not None and first.name == "epoch" and first.default is first.empty


def append(history: SchedulerHistory, call: list[Any]) -> None:
    # The newest round stays open, with one repeat, until a call shows that it has ended.
    if history and history[-1][1] == 1 and history[-1][0][-1][0] < call[0]:
        history[-1][0] = [*history[-1][0], call]
        return
    if len(history) > 1 and history[-1][1] == 1 and _continues(history[-2], history[-1][0]):
        last, (first, repeats, *_) = history.pop()[0], history[-1]
        history[-1] = [first, repeats + 1] if first == last else [first, repeats + 1, last]
    history.append([[call], 1])


def count_calls(history: SchedulerHistory, index: int, method: str | None = None) -> int:
    return sum(
        entry[1]
        for entry in history
        for call in entry[0]
        if call[0] == index and method in (None, (*call, "step")[3])
    )


def replay(history: SchedulerHistory, schedulers: Sequence[Any]) -> None:
    """Bring new schedulers, and the options that they drive, to the end of ``history``."""
    calls = [call for entry in history for call in entry[0] if call[0] < len(schedulers)]
    optimizers = {id(getattr(scheduler, "optimizer", None)) for scheduler in schedulers}
    is_long = sum(entry[1] for entry in history) > _MAX_EXACT_REPEATS
    may_jump = is_long and len(optimizers) == len(schedulers)  # chained ones act on each other
    counts = {count_calls(history, index) for index in range(len(schedulers))}
    is_one_chain = len(optimizers) == len(counts) == 1 and all(map(_is_plain, calls))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that the optimizer has not stepped
        if is_long and is_one_chain and not may_jump and _jump_chain(schedulers, *counts):
            return
        slow = set()
        for index, scheduler in enumerate(schedulers):
            own = [call for call in calls if call[0] == index]
            if not (may_jump and own and _jump(scheduler, index, own, history)):
                slow.add(index)
        for entry in history if slow else ():
            for calls in _rounds(entry):
                for call in calls:
                    if call[0] in slow:
                        _make(schedulers[call[0]], call)


def rescale_history(history: SchedulerHistory, factor: Fraction) -> SchedulerHistory:
    """The history of a run that took ``factor`` times as many plain steps to the same position."""
    result: SchedulerHistory = []
    remainder = Fraction(0)
    for calls, repeats, *last in history:
        if all(map(_is_plain, calls)):
            repeats, remainder = divmod(remainder + repeats * factor, 1)
        if repeats:
            result.append([calls, int(repeats), *last])
    return result


def _is_plain(call: list[Any]) -> bool:
    return len(call) == 3 and not (call[1] or call[2])


def _make(scheduler: Any, call: list[Any]) -> None:
    _, args, kwargs, *method = call
    getattr(scheduler, method[0] if method else "step")(*args, **kwargs)


def _jump(scheduler: Any, index: int, calls: list[Any], history: SchedulerHistory) -> bool:
    """Skip to the end, if the scheduler's values are known to follow from its position alone."""
    if all(map(_is_plain, calls)):
        count = count_calls(history, index)
        if count < 3 or not _has_closed_form(scheduler):
            return _jump_chain([scheduler], count)
        _seek(scheduler, count - 2)
        scheduler.step()  # plain steps set what only they set, such as a restart that is due
        scheduler.step()
        return True
    is_timms = type(scheduler).__module__.startswith("timm.") and not is_plateau(scheduler)
    if not (is_timms or type(scheduler) in _CLOSED_FORMS) or any(map(_is_plain, calls)):
        return False
    last_calls: dict[Any, Any] = {}  # of each method, in the order in which they were made
    for first, _, *last in history:
        for call in last[0] if last else first:
            if call[0] == index:
                last_calls.pop(tuple(call[3:]), None)
                last_calls[tuple(call[3:])] = call
    for call in last_calls.values():
        _make(scheduler, call)
    return True


def _jump_chain(schedulers: Sequence[Any], count: int) -> bool:
    """Skip schedulers on one optimizer whose steps multiply its rates, and so have no order."""
    links = [
        link
        for each in schedulers
        for link in (_inner(each) if type(each) is lr_scheduler.ChainedScheduler else [each])
    ]
    if count < 3 or not all(_multiplies(link, count) for link in links):
        return False
    groups = links[0].optimizer.param_groups
    if not all(type(group["lr"]) is float and group["lr"] for group in groups):
        return False
    rates = [group["lr"] for group in groups]
    for link in links:
        factors = _factors(link, count - 2)
        rates = [rate * factor for rate, factor in zip(rates, factors, strict=True)]
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate
    for scheduler in [*schedulers, *schedulers]:
        scheduler.step()
    return True


def _multiplies(scheduler: Any, count: int) -> bool:
    if type(scheduler) is lr_scheduler.CosineAnnealingLR:  # it adds eta_min, and past T_max a step
        return not scheduler.eta_min and scheduler.last_epoch + count <= scheduler.T_max
    return type(scheduler) in _FACTORS


def _factors(scheduler: Any, count: int) -> list[float]:
    """Move it on by so many steps. Returns what those multiply each group's rate by."""
    start = scheduler.last_epoch
    if type(scheduler) is lr_scheduler.MultiplicativeLR:
        scheduler.last_epoch += count
        steps = range(start + 1, start + count + 1)
        return [math.prod(map(function, steps)) for function in scheduler.lr_lambdas]
    scheduler.step(start)
    before = scheduler.get_last_lr()
    scheduler.step(start + count)
    return [now / then for now, then in zip(scheduler.get_last_lr(), before, strict=True)]


def is_plateau(scheduler: Any) -> bool:
    return any("Plateau" in kind.__name__ for kind in type(scheduler).__mro__)


def _has_closed_form(scheduler: Any) -> bool:
    phases = _inner(scheduler) if type(scheduler) is lr_scheduler.SequentialLR else [scheduler]
    return all(type(phase) in _CLOSED_FORMS for phase in phases)


def _seek(scheduler: Any, count: int) -> None:
    position = scheduler.last_epoch + count
    if type(scheduler) is not lr_scheduler.SequentialLR:
        scheduler.step(position)
        return
    phases, milestones = _inner(scheduler), scheduler._milestones  # private, as in _inner
    index = bisect.bisect_right(milestones, position)
    phases[index].step(position - [0, *milestones][index])
    scheduler.last_epoch = position


def _inner(scheduler: Any) -> Sequence[Any]:
    """The phases of a ``SequentialLR``, or the links of a ``ChainedScheduler``."""
    inner: Sequence[Any] = scheduler._schedulers  # private, with no public equivalent
    return inner


def _rounds(entry: list[Any]) -> Iterator[Round]:
    first, repeats, *last = entry
    for index in range(repeats - len(last)):
        yield _between(first, last[0], index, repeats - 1) if last and index else first
    yield from last


def _continues(entry: list[Any], calls: Round) -> bool:
    first, repeats, *last = entry
    if not last and first == calls:
        return True
    if not _is_close(first, calls, math.inf):
        return False
    return repeats == 1 or _is_close(
        _between(first, calls, repeats - 1, repeats), [first, *last][-1]
    )


def _between(first: Round, last: Round, index: int, length: int) -> Round:
    """The round that lies ``index`` steps along the ``length`` from ``first`` to ``last``."""

    def number(start: Any, end: Any) -> Any:
        if start == end:
            return start
        value = start + (end - start) * index / length
        return int(value) if type(start) is type(end) is int and value.is_integer() else value

    return [
        [
            a[0],
            list(map(number, a[1], b[1])),
            {name: number(value, b[2][name]) for name, value in a[2].items()},
            *a[3:],
        ]
        for a, b in zip(first, last, strict=True)
    ]


def _is_close(one: Round, other: Round, tolerance: float = 1e-13) -> bool:
    """Whether they are the same calls, except for this relative difference in their numbers."""

    def shape(calls: Round) -> list[Any]:
        return [(call[0], len(call[1]), list(call[2]), call[3:]) for call in calls]

    def values(calls: Round) -> list[Any]:
        return [value for call in calls for value in (*call[1], *call[2].values())]

    return shape(one) == shape(other) and all(
        a == b
        or (_is_finite(a) and _is_finite(b) and abs(a - b) <= tolerance * max(abs(a), abs(b)))
        for a, b in zip(values(one), values(other), strict=True)
    )


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)
