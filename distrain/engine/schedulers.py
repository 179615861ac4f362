"""Step the schedulers, and record their steps so that rebuilt schedulers can replay them."""

import inspect
import warnings
from collections.abc import Callable, Collection, Sequence
from fractions import Fraction
from typing import Any

from distrain.errors import ArgumentError
from distrain.metrics.meters import to_plain

# A round is a list of calls [scheduler's index, args, kwargs], with increasing indices.
# A history is a list of [round, repeats], so that a million plain steps take one entry.
SchedulerHistory = list[list[Any]]


class SchedulerStepper:
    """Owns the schedulers' frequency and the history of their steps."""

    def __init__(self, schedulers: Sequence[Any], frequency: str | None) -> None:
        self._schedulers = schedulers
        self._automatic = [scheduler for scheduler in schedulers if not _needs_metric(scheduler)]
        only_plateaus = bool(schedulers) and not self._automatic
        if only_plateaus and frequency in ("batch", "epoch"):
            raise ArgumentError(
                f"{type(schedulers[0]).__name__} needs a metric at each step, so "
                f"scheduler_step_freq cannot be {frequency!r}. Leave it out, and call "
                "trainer.update_scheduler(metric)."
            )
        self.frequency = frequency or ("manual" if only_plateaus else "batch")
        self._manual = [
            s for s in schedulers if self.frequency == "manual" or s not in self._automatic
        ]
        self.is_frequency_guessed = frequency is None and bool(self._automatic)
        self.history: SchedulerHistory = []
        for index, scheduler in enumerate(schedulers):
            # Patch the instance, so that an operator's own calls are recorded too.
            scheduler.step = self._recording(index, scheduler.step)
            scheduler.state_dict = _without_wrappers(scheduler.state_dict)

    @property
    def has_unstepped_scheduler(self) -> bool:
        """Whether a scheduler waits for ``step_manually``, and has never been stepped."""
        stepped = {index for calls, _ in self.history for index, _, _ in calls}
        return any(s in self._manual and i not in stepped for i, s in enumerate(self._schedulers))

    def step(self, waiting: Collection[Any] = ()) -> None:
        """Step each scheduler that needs no metric, unless its optimizer is ``waiting``."""
        for scheduler in self._automatic:
            if getattr(scheduler, "optimizer", None) not in waiting:
                scheduler.step()

    def step_manually(self, metric: Any) -> None:
        if not self._manual:
            raise ArgumentError(
                "update_scheduler has nothing to step. It needs a scheduler_creator, and either "
                'a plateau scheduler or scheduler_step_freq="manual".'
            )
        if metric is None and len(self._automatic) < len(self._schedulers):
            raise ArgumentError("update_scheduler needs a metric for the plateau scheduler.")
        for scheduler in self._manual:
            scheduler.step(*([] if scheduler in self._automatic else [metric]))

    def load_history(self, history: SchedulerHistory) -> None:
        self.history = history

    def close(self) -> None:
        for scheduler in self._schedulers:
            del scheduler.step, scheduler.state_dict

    def _recording(self, index: int, step: Callable[..., Any]) -> Callable[..., Any]:
        def recorded_step(*args: Any, **kwargs: Any) -> Any:
            result = step(*args, **kwargs)
            _append(self.history, [index, [to_plain(arg) for arg in args], to_plain(kwargs)])
            return result

        return recorded_step


def replay(history: SchedulerHistory, schedulers: Sequence[Any]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that the optimizer has not stepped
        for calls, repeats in history:
            for _ in range(repeats):
                for index, args, kwargs in calls:
                    schedulers[index].step(*args, **kwargs)


def rescale_history(history: SchedulerHistory, factor: Fraction) -> SchedulerHistory:
    """The history of a run that took ``factor`` times as many plain steps to the same position."""
    result: SchedulerHistory = []
    remainder = Fraction(0)
    for calls, repeats in history:
        if not any(args or kwargs for _, args, kwargs in calls):
            repeats, remainder = divmod(remainder + repeats * factor, 1)
        if repeats:
            result.append([calls, int(repeats)])
    return result


def _append(history: SchedulerHistory, call: list[Any]) -> None:
    # The newest round stays open, with one repeat, until a call shows that it has ended.
    if history and history[-1][1] == 1 and history[-1][0][-1][0] < call[0]:
        history[-1][0] = [*history[-1][0], call]
        return
    if len(history) > 1 and history[-2][0] == history[-1][0]:
        repeats = history.pop()[1]
        history[-1][1] += repeats
    history.append([[call], 1])


def _needs_metric(scheduler: Any) -> bool:
    try:
        inspect.signature(scheduler.step).bind()
    except TypeError:
        return True
    return False


def _without_wrappers(state_dict: Callable[[], dict[str, Any]]) -> Callable[[], dict[str, Any]]:
    # torch's schedulers save their whole __dict__, which now includes the patched methods.
    return lambda: {
        name: value for name, value in state_dict().items() if not inspect.isroutine(value)
    }
