"""When the members of a population wait, copy each other and take turns.

A member that reaches its interval keeps its actor and waits. All is decided later, once its
checkpoint is written, and decided anew at each of Tune's steps. So no member that ends, fails or
is restored can leave the others at a barrier.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from ray.tune.experiment import Trial
from ray.tune.schedulers import PopulationBasedTraining, TrialScheduler
from ray.tune.utils import flatten_dict

from distrain.errors import ArgumentError
from distrain.metrics.best import unknown_metric
from distrain.metrics.reduction import Result
from distrain.tuning import checkpoint_retention
from distrain.tuning._tune_internals import Controller, adopt, copy_for, error_of, latest_saved

T = TypeVar("T")

MAX_RESTARTS = 3


@dataclass
class _Member:
    round: int = 0  # the intervals that it has finished
    score: float | None = None
    is_waiting: bool = False
    must_save: bool = False
    must_reload: bool = False
    has_crashed: bool = False
    num_restarts: int = 0


def quantiles(scores: Mapping[T, float], fraction: float) -> tuple[list[T], list[T]]:
    """Who is replaced, and who may be copied. A higher score is better, and NaN is the worst."""
    finite = sorted((m for m in scores if math.isfinite(scores[m])), key=scores.__getitem__)
    diverged = [member for member in scores if not math.isfinite(scores[member])]
    if not finite or not fraction:
        return [], []
    size = min(math.ceil(len(scores) * fraction), len(scores) // 2)
    return diverged + finite[: max(0, size - len(diverged))], finite[-size:] if size else []


class Population(PopulationBasedTraining):
    """Takes the place of Ray's scheduling. A subclass explores, in ``_get_new_config``."""

    def __init__(
        self, *, seed: int | None = None, max_concurrent: int | None = None, **options: Any
    ) -> None:
        defaults: Result = {
            "time_attr": "training_iteration",
            "perturbation_interval": 1,
            "synch": True,
        }
        super().__init__(**defaults | options)
        self._generator = np.random.default_rng(seed)
        self._max_concurrent = max_concurrent or math.inf
        self._members: dict[Trial, _Member] = {}
        self._has_new_checkpoints = False
        # A sweep keeps its own record of the checkpoints, and deletes them by that.
        self._deletes_checkpoints = True
        self._on_exploit: Callable[[Trial, Trial], None] | None = None

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        if trial in self._members:  # Tune adds a trial again when it retries it
            return
        super().on_trial_add(tune_controller, trial)
        if self._deletes_checkpoints:
            checkpoint_retention.catch_up(trial)
        if trial.status == Trial.PENDING and self._num_with_room() >= self._max_concurrent:
            trial.set_status(Trial.PAUSED)
        saved = latest_saved(trial)
        self._members[trial] = _Member(self._round_of(saved.metrics) if saved else 0)

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: Result) -> str:
        self._has_new_checkpoints = True
        for name in (self._time_attr, self._metric):
            if name not in result:
                if self._require_attrs:
                    raise unknown_metric(str(name), result)
                return TrialScheduler.CONTINUE
        member, time = self._members[trial], result[self._time_attr]
        member.has_crashed = False
        if time < self._burn_in_period or self._round_of(result) <= member.round:
            return TrialScheduler.CONTINUE
        member.round, member.score = self._round_of(result), self._score_of(result)
        member.is_waiting = member.must_save = True
        if math.isfinite(member.score):
            self._save_trial_state(self._trial_state[trial], time, result, trial)
        return TrialScheduler.NOOP

    def on_trial_error(self, tune_controller: Any, trial: Trial) -> None:
        member = self._members[trial]
        member.is_waiting = member.must_save = member.must_reload = False
        # A value that cannot take effect must fail by name, and not be drawn again in silence.
        is_mistake = isinstance(error_of(trial), ArgumentError)
        member.has_crashed = not is_mistake and member.num_restarts < MAX_RESTARTS
        member.score = None

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: Result) -> None:
        self._delete_unneeded()

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        controller = Controller(tune_controller)
        self._save_arrivals(controller)
        if self._has_new_checkpoints:
            self._has_new_checkpoints = any(trial.is_saving for trial in self._members)
            self._delete_unneeded()
        released = self._release()
        self._restart_crashed(controller, released)
        runnable = [t for t in self._live() if not self._members[t].is_waiting]
        runnable.sort(key=lambda trial: self._members[trial].round)
        paused = [trial for trial in runnable if trial.status == Trial.PAUSED]
        is_full = self._num_with_room() >= self._max_concurrent
        stuck = [t for t in runnable if controller.lacks_room(t) or (is_full and t in paused)]
        leaver = self._leaver(released, stuck[0]) if stuck else None
        for trial in released:
            member = self._members[trial]
            if trial.status == Trial.RUNNING and trial is not leaver:
                (controller.reload if member.must_reload else controller.go_on)(trial)
            member.must_reload = False
        if leaver is not None:
            controller.pause(leaver)
            return stuck[0]
        return paused[0] if paused and not is_full else None

    def _save_arrivals(self, controller: Controller) -> None:
        for trial in self._live():
            member, saved = self._members[trial], latest_saved(trial)
            if member.must_save and not trial.is_saving:
                member.must_save, self._has_new_checkpoints = False, True
                now = trial.last_result["training_iteration"]
                if saved is None or saved.metrics.get("training_iteration") != now:
                    controller.save(trial)

    def _release(self) -> list[Trial]:
        """Rank those who have waited long enough, and let the worst copy the best."""
        live = self._live()
        released = [trial for trial in live if self._is_settled(trial)]
        rivals = [trial for trial in live if self._members[trial].score is not None]
        if self._synch and live:
            # After a restore some are a round behind, and those catch up first.
            due = {trial: self._members[trial].round + (not self._waits(trial)) for trial in live}
            first = min(due.values())
            rivals = [trial for trial in live if due[trial] == first]
            released = rivals if set(rivals) <= set(released) else []
        if released:
            worst, best = quantiles(self._scores(rivals), self._quantile_fraction)
            donors = [trial for trial in best if self._can_donate(trial)]
            for trial in released:
                if trial in worst and donors:
                    self._copy(trial, donors[self._generator.integers(len(donors))])
        for trial in released:
            self._members[trial].is_waiting = False
        return released

    def _restart_crashed(self, controller: Controller, released: list[Trial]) -> None:
        for trial, member in self._members.items():
            # One that Tune retries by itself is about to start, so it cannot wait for a release.
            is_queued = trial.status == Trial.PENDING and not controller.has_actor(trial)
            if not member.has_crashed or not (is_queued or trial.status == Trial.ERROR):
                continue
            others = self._live() if is_queued else released
            scores = self._scores([t for t in others if t is not trial and self._can_donate(t)])
            if finite := [t for t in scores if math.isfinite(scores[t])]:
                self._copy(trial, max(finite, key=scores.__getitem__))
                member.has_crashed = member.must_reload = False
                member.num_restarts += 1
                if not is_queued:
                    controller.revive(trial)

    def _leaver(self, released: list[Trial], successor: Trial) -> Trial | None:
        """An idle member that should give its actor to one that has no room."""
        idle = [t for t in self._live() if self._is_settled(t)] + [
            t for t in released if self._members[t].round > self._members[successor].round
        ]
        return next((trial for trial in idle if trial.status == Trial.RUNNING), None)

    def _copy(self, trial: Trial, donor: Trial) -> None:
        config, _ = self._get_new_config(trial, donor)
        if self._log_config:
            states = self._trial_state[trial], self._trial_state[donor]
            self._log_config_on_step(*states, trial, donor, config)
        saved = latest_saved(donor)
        assert saved is not None
        adopt(
            trial, copy_for(trial, saved.checkpoint), saved.metrics | {"trial_id": donor.trial_id}
        )
        trial.set_config(config)
        member, source = self._members[trial], self._members[donor]
        member.round, member.score, member.must_reload = source.round, source.score, True
        self._num_perturbations += 1
        if self._on_exploit is not None:
            self._on_exploit(trial, donor)
        self._delete_unneeded()

    def _delete_unneeded(self) -> None:
        if self._deletes_checkpoints:
            checkpoint_retention.delete_unneeded(list(self._members), self._score_of)

    def _live(self) -> list[Trial]:
        return [trial for trial in self._members if not trial.is_finished()]

    def _waits(self, trial: Trial) -> bool:
        return self._members[trial].is_waiting

    def _is_settled(self, trial: Trial) -> bool:
        return self._waits(trial) and not (self._members[trial].must_save or trial.is_saving)

    def _can_donate(self, trial: Trial) -> bool:
        """Its score must be that of its latest checkpoint."""
        is_current = self._is_settled(trial) or not self._waits(trial)
        return is_current and latest_saved(trial) is not None

    def _num_with_room(self) -> int:
        return sum(trial.status in (Trial.RUNNING, Trial.PENDING) for trial in self._members)

    def _scores(self, trials: list[Trial]) -> dict[Trial, float]:
        return {t: score for t in trials if (score := self._members[t].score) is not None}

    def _round_of(self, result: Result) -> int:
        time = flatten_dict(result).get(self._time_attr, 0)
        return math.floor(time / self._perturbation_interval + 1e-9)

    def _score_of(self, result: Result) -> float:
        value = result.get(str(self._metric), None)
        value = flatten_dict(result).get(self._metric) if value is None else value
        return math.nan if value is None else float(value) * (self._metric_op or 1)
