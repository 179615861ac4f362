"""Step the schedulers, record their steps, and save and load their state."""

import inspect
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

from distrain.errors import ArgumentError
from distrain.metrics.meters import to_plain
from distrain.step import scheduler_history
from distrain.step.scheduler_history import SchedulerHistory, is_plateau, takes_position


class SchedulerStepper:
    """Owns the schedulers' frequency and the history of their steps."""

    def __init__(self, schedulers: Sequence[Any], frequency: str | None) -> None:
        self._schedulers = list(schedulers)
        self._positional = [s for s in schedulers if takes_position(s)]
        # One that takes its position is stepped only on request, since operators often do that.
        is_requested = frequency in ("batch", "epoch")
        self._automatic = [
            s
            for s in schedulers
            if not _needs_argument(s)
            or (is_requested and s in self._positional and not is_plateau(s))
        ]
        only_plateaus = bool(schedulers) and not self._automatic
        if only_plateaus and is_requested:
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
        self.recorded: list[Any] = []  # a call's index refers to this list
        self._patches: list[tuple[Any, str]] = []
        self._has_warned = self._has_warned_of_twice = self._is_stepping = False
        # In this call of train: (index, method, whether distrain has called it).
        self._callers: set[tuple[int, str, bool]] = set()
        self.record(schedulers)

    def record(self, schedulers: Sequence[Any]) -> None:
        """Patch the instances, so that an operator's own calls are recorded too."""
        for scheduler in schedulers:
            for name in ("step", "step_update", "state_dict"):
                if (method := getattr(scheduler, name, None)) is None:
                    continue
                if name == "state_dict":
                    vars(scheduler)[name] = _without_wrappers(method)
                else:
                    vars(scheduler)[name] = self._recording(len(self.recorded), name, method)
                self._patches.append((scheduler, name))
            self.recorded.append(scheduler)

    @property
    def has_unstepped_scheduler(self) -> bool:
        """Whether a scheduler waits for ``step_manually``, and has never been stepped."""
        stepped = {call[0] for entry in self.history for call in entry[0]}
        return any(s in self._manual and i not in stepped for i, s in enumerate(self._schedulers))

    def step(self, waiting: Collection[Any] = ()) -> None:
        """Step each scheduler that needs no metric, unless its optimizer is ``waiting``."""
        self._is_stepping = True
        try:
            for scheduler in self._automatic:
                if getattr(scheduler, "optimizer", None) in waiting:
                    continue
                if scheduler in self._positional:
                    self._move(scheduler)
                else:
                    scheduler.step()
        finally:
            self._is_stepping = False

    def begin_call(self) -> None:
        self._callers.clear()

    def warn_if_stepped_twice(self) -> None:
        """Once, if both the default loop and the operator have stepped one in this call."""
        for index, name, _ in () if self._has_warned_of_twice else self._callers:
            if {(index, name, True), (index, name, False)} <= self._callers:
                self._has_warned_of_twice = True
                warnings.warn(
                    f"The operator steps its {type(self.recorded[index]).__name__}, and so does "
                    f"distrain after each {self.frequency}, so it runs too fast. Drop the call, or "
                    'pass scheduler_step_freq="manual".',
                    stacklevel=1,
                )
                return

    def step_manually(self, metric: Any) -> None:
        if not self._manual:
            raise ArgumentError(
                "update_scheduler has nothing to step. It needs a scheduler_creator, and either "
                'a plateau scheduler or scheduler_step_freq="manual".'
            )
        with_metric = [
            s
            for s in self._manual
            if s not in self._automatic and (is_plateau(s) or s not in self._positional)
        ]
        if metric is None and with_metric:
            raise ArgumentError("update_scheduler needs a metric for the plateau scheduler.")
        for scheduler in self._manual:
            if scheduler not in self._positional:
                scheduler.step(*([metric] if scheduler in with_metric else []))
            elif scheduler in with_metric:
                self._move(scheduler, metric)
            elif metric is None or with_metric:
                self._move(scheduler)
            else:
                self._warn_if_no_epoch(scheduler, metric)
                scheduler.step(metric)

    def close(self) -> None:
        while self._patches:
            scheduler, name = self._patches.pop()
            vars(scheduler).pop(name, None)

    def _move(self, scheduler: Any, *metric: Any) -> None:
        """Tell a scheduler that does not count its steps the next position."""
        count = scheduler_history.count_calls(self.history, self.recorded.index(scheduler))
        counts_updates = not getattr(scheduler, "t_in_epochs", True)  # timm's step ignores those
        (scheduler.step_update if counts_updates else scheduler.step)(count + 1, *metric)

    def _warn_if_no_epoch(self, scheduler: Any, value: Any) -> None:
        if not isinstance(value, int) and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{type(scheduler).__name__} takes the {value} given to update_scheduler as its "
                "epoch. If that is a metric, leave it out.",
                stacklevel=1,
            )

    def _recording(self, index: int, name: str, step: Callable[..., Any]) -> Callable[..., Any]:
        method = [] if name == "step" else [name]

        def recorded_step(*args: Any, **kwargs: Any) -> Any:
            result = step(*args, **kwargs)
            call = [index, [to_plain(arg) for arg in args], to_plain(kwargs), *method]
            scheduler_history.append(self.history, call)
            self._callers.add((index, name, self._is_stepping))
            return result

        return recorded_step


def _needs_argument(scheduler: Any) -> bool:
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
