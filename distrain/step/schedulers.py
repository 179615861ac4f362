"""Step the schedulers at their frequency, whoever calls them, and record their steps."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

from distrain.errors import ArgumentError
from distrain.metrics.best import mode_of
from distrain.metrics.meters import to_plain
from distrain.settings import Settings
from distrain.step import scheduler_history
from distrain.step.scheduler_history import SchedulerHistory, is_plateau, takes_position
from distrain.step.transaction import StepTransaction

Goal = tuple[str, str]  # a metric's name, and "min" or "max"

_PACED = ("batch", "epoch")


def frequency_of(settings: Settings, schedulers: Sequence[Any]) -> str | None:
    """The given one, or else the one that is clear. Plateau schedulers need none."""
    given, counted = settings.scheduler_step_freq, [s for s in schedulers if not _needs_metric(s)]
    if given in _PACED and schedulers and not counted:
        raise ArgumentError(
            f"{type(schedulers[0]).__name__} needs a metric at each step, so "
            f"scheduler_step_freq cannot be {given!r}. Leave it out: fit then steps it after each "
            "validation, and so does trainer.update_scheduler(metric)."
        )
    if given is not None or not counted:
        return given
    for scheduler in counted:
        counts_updates = names_updates(settings) and not getattr(scheduler, "t_in_epochs", False)
        if not (counts_updates or isinstance(scheduler, OneCycleLR | CyclicLR)):
            raise ArgumentError(
                f"Say when {type(scheduler).__name__} is to step: pass "
                'scheduler_step_freq="batch" for each update, "epoch" for each epoch, or "manual" '
                "if your own code steps it."
            )
    return "batch"


def names_updates(settings: Settings) -> bool:
    """Whether ``scheduler_creator`` asks for the updates in an epoch."""
    if (creator := settings.scheduler_creator) is None:
        return False
    return bool({"updates_per_epoch", "steps_per_epoch"} & {*inspect.signature(creator).parameters})


class SchedulerStepper:
    """Owns the schedulers' frequency and the history of their steps.

    Under "batch" or "epoch" a scheduler moves once in each. The default loop sees to that. An own
    ``train_epoch`` either steps the schedulers itself, or leaves all of that to distrain.
    """

    def __init__(self, schedulers: Sequence[Any], frequency: str | None) -> None:
        self._schedulers = list(schedulers)
        self.frequency = frequency or ("manual" if schedulers else "batch")
        self._counted = [s for s in schedulers if not _needs_metric(s)]
        self._plateaus = [s for s in schedulers if _needs_metric(s) and frequency != "manual"]
        self._manual = self._schedulers if self.frequency == "manual" else self._plateaus
        self.history: SchedulerHistory = []
        self.recorded: list[Any] = []  # a call's index refers to this list
        self.by_operator: set[int] = set()  # those that it has ever stepped in training
        self.stepped_mid_epoch: str | None = None  # by this call's train_epoch, between batches
        self._patches: list[tuple[Any, str]] = []
        self._transaction: StepTransaction | None = None  # during a call of train
        self._pace: str | None = None  # of the latest call
        self._has_own_epoch = self._is_stepping = self._is_validating = False
        self._is_default_loop = False  # whether that has stepped them in this call
        self._has_stood_in = False  # for an own train_epoch
        self._taken: set[int] = set()  # by the operator, in this call or else this epoch
        self._moved: set[int] = set()  # by anyone, since this call began
        self._num_updates = 0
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
    def awaits_metric(self) -> bool:
        """Whether nothing has stepped some plateau scheduler since training."""
        return bool(self._waiting_plateaus())

    def begin_call(self) -> None:
        self._moved, self._num_updates, self.stepped_mid_epoch = set(), 0, None
        self._is_default_loop = False

    @contextmanager
    def pacing(self, transaction: StepTransaction, pace: Any, is_own_epoch: bool) -> Iterator[None]:
        """Wraps a call of ``train``, whose ``info`` has that ``pace``."""
        self._transaction, self._pace, self._has_own_epoch = transaction, pace, is_own_epoch
        epoch = transaction.position.epoch
        try:
            yield
        finally:
            self._transaction, has_ended_epoch = None, transaction.position.epoch > epoch
            if pace == "epoch" and has_ended_epoch:
                self._stand_in()
            if pace != "epoch" or has_ended_epoch:
                self._taken.clear()

    @contextmanager
    def validating(self) -> Iterator[None]:
        self._is_validating = True
        try:
            yield
        finally:
            self._is_validating = False

    def step(self, waiting: Collection[Any] = ()) -> None:
        """The default loop steps each that needs no metric, unless its optimizer is ``waiting``."""
        self._is_default_loop = True
        for index, scheduler in enumerate(self._schedulers):
            is_due = scheduler in self._counted and index not in self._taken
            if is_due and getattr(scheduler, "optimizer", None) not in waiting:
                self._advance(scheduler)

    def end_step(self, num_updates: int) -> None:
        """``num_updates`` counts those of the call, so a skipped step leaves it as it was."""
        if self._pace == "batch" and num_updates > self._num_updates:
            self._num_updates = num_updates
            self._stand_in()

    def step_manually(self, metric: Any) -> None:
        if not self._manual:
            raise ArgumentError(
                "update_scheduler has nothing to step. It needs a scheduler_creator, and either "
                'a plateau scheduler or scheduler_step_freq="manual".'
            )
        has_plateau = any(map(_needs_metric, self._manual))
        if metric is None and has_plateau:
            raise ArgumentError("update_scheduler needs a metric for the plateau scheduler.")
        told = [s for s in self._manual if takes_position(s) and not has_plateau]
        if told and not isinstance(metric, int | None):
            raise ArgumentError(
                f"{type(told[0]).__name__} would take the {metric} given to update_scheduler as "
                "its epoch. Pass an int, or nothing to move it on by one."
            )
        for scheduler in self._manual:
            if _needs_metric(scheduler):
                self._advance(scheduler, metric)
            elif scheduler in told and metric is not None:
                scheduler.step(metric)
            else:
                self._advance(scheduler)

    def step_plateaus(self, result: Mapping[str, Any], goal: Goal | None) -> None:
        """After a validation, step those that nothing else has."""
        for scheduler in self._waiting_plateaus():
            mode = getattr(getattr(scheduler, "lr_scheduler", scheduler), "mode", "min")  # timm's
            if (name := _metric_for(mode, result, goal)) is not None:
                self._advance(scheduler, result[name])
            elif not scheduler_history.count_calls(self.history, self.recorded.index(scheduler)):
                raise ArgumentError(
                    f'{type(scheduler).__name__} has mode="{mode}", and it is not clear which of '
                    f"{', '.join(result)} it is to follow. Pass that as fit's or the sweep's "
                    "metric, or call trainer.update_scheduler(value) after each validation."
                )

    def close(self) -> None:
        while self._patches:
            scheduler, name = self._patches.pop()
            vars(scheduler).pop(name, None)

    def _waiting_plateaus(self) -> list[Any]:
        done = self._moved | self.by_operator
        return [s for s in self._plateaus if self.recorded.index(s) not in done]

    def _is_operators_job(self) -> bool:
        return any(self.recorded.index(s) in self.by_operator for s in self._counted)

    def _stand_in(self) -> None:
        """Step for an own ``train_epoch`` that never does."""
        if self._has_own_epoch and not (self._is_default_loop or self._is_operators_job()):
            self._has_stood_in = True
            for scheduler in self._counted:
                self._advance(scheduler)

    def _advance(self, scheduler: Any, *metric: Any) -> None:
        """One that does not count its steps is told the next position."""
        name, position = _method_of(scheduler), []
        if takes_position(scheduler):
            index = self.recorded.index(scheduler)
            position = [scheduler_history.count_calls(self.history, index, name) + 1]
        self._is_stepping = True
        try:
            getattr(scheduler, name)(*position, *metric)
        finally:
            self._is_stepping = False

    def _admits(self, index: int, is_plain: bool) -> bool:
        """Whether a call from the user's code is to be made. One at another pace is refused."""
        scheduler, transaction = self.recorded[index], self._transaction
        is_paced = self._pace in _PACED and scheduler in self._counted
        if transaction is None:
            return not (is_paced and is_plain) or self._admits_between_calls(scheduler)
        batch = transaction.batch
        in_batch = batch.local is not None
        is_cut = not in_batch and transaction.position.batch > 0 and not transaction.is_at_epoch_end
        if not is_paced:
            if is_cut and (is_plain or _needs_metric(scheduler)):
                self.stepped_mid_epoch = type(scheduler).__name__
        elif not is_plain:  # it names a position, so making it twice does no harm
            self._taken.add(index)
        elif self._is_default_loop or not self._has_own_epoch:
            if in_batch != (self._pace == "batch"):
                raise self._stepped_twice(scheduler)
            return False  # the default loop makes this very step
        elif self._has_stood_in or (self._pace == "epoch" and in_batch and index in self._taken):
            raise self._stepped_twice(scheduler)
        elif self._pace == "epoch" and is_cut:
            return False
        elif self._pace == "batch" and in_batch and not (batch.ends_step or batch.updated):
            return False  # the gradients are still accumulating
        else:
            self._taken.add(index)
        self.by_operator.add(index)
        return True

    def _admits_between_calls(self, scheduler: Any) -> bool:
        if self._has_own_epoch and self._is_operators_job():
            return True
        if self._has_own_epoch and self._pace == "epoch":
            return False  # distrain has made this step, or will
        if self._pace == "epoch" or self._is_validating:
            raise self._stepped_twice(scheduler)
        return True  # a move by hand, through apply_all_operators

    def _stepped_twice(self, scheduler: Any) -> ArgumentError:
        return ArgumentError(
            f'With scheduler_step_freq="{self._pace}", {type(scheduler).__name__} moves once in '
            f"each {'update' if self._pace == 'batch' else 'epoch'}, and your code steps it at "
            'another pace. Drop the call, or pass scheduler_step_freq="manual" to keep that pace.'
        )

    def _recording(self, index: int, name: str, step: Callable[..., Any]) -> Callable[..., Any]:
        method = [] if name == "step" else [name]

        @functools.wraps(step)  # whose signature tells the kind of scheduler
        def recorded_step(*args: Any, **kwargs: Any) -> Any:
            is_users = not self._is_stepping and name == _method_of(self.recorded[index])
            if is_users and not self._admits(index, is_plain=not (args or kwargs)):
                return None
            result = step(*args, **kwargs)
            call = [index, [to_plain(arg) for arg in args], to_plain(kwargs), *method]
            scheduler_history.append(self.history, call)
            self._moved.add(index)
            return result

        return recorded_step


def _metric_for(mode: str, result: Mapping[str, Any], goal: Goal | None) -> str | None:
    """The run's own metric if it improves in that direction, or else the one that does."""
    if goal is not None and goal[1] == mode and goal[0] in result:
        return goal[0]
    if mode == "min":
        return next((name for name in ("val_loss", "train_loss") if name in result), None)
    found = [name for name in result if name.startswith("val_") and mode_of(name) == mode]
    return found[0] if len(found) == 1 else None


def _needs_metric(scheduler: Any) -> bool:
    if takes_position(scheduler):
        return is_plateau(scheduler)
    try:
        inspect.signature(scheduler.step).bind()
    except TypeError:
        return True
    return False


def _method_of(scheduler: Any) -> str:
    """The one that moves it. timm's ``step`` does nothing for a schedule in updates."""
    return "step" if getattr(scheduler, "t_in_epochs", True) else "step_update"


def _without_wrappers(state_dict: Callable[[], dict[str, Any]]) -> Callable[[], dict[str, Any]]:
    # torch's schedulers save their whole __dict__, which now includes the patched methods.
    return lambda: {
        name: value for name, value in state_dict().items() if not inspect.isroutine(value)
    }
