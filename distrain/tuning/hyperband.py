"""HyperBand with a limit on the trials that run at a time."""

from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import HyperBandScheduler


class LimitedHyperBand(HyperBandScheduler):
    """Owns the queue of trials that have not started.

    Tune's own limit creates trials late, so brackets stay incomplete and none is ever stopped.
    """

    def __init__(self, max_concurrent: int, **options: Any) -> None:
        super().__init__(**options)
        self._max_concurrent = max_concurrent
        self._trials: list[Trial] = []
        self._not_started: list[Trial] = []

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        super().on_trial_add(tune_controller, trial)
        if self._is_full():
            trial.set_status(Trial.PAUSED)
            self._not_started.append(trial)
        self._trials.append(trial)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        if self._is_full():
            return next((trial for trial in self._trials if trial.status == Trial.PENDING), None)
        if self._not_started:
            return self._not_started.pop(0)
        return super().choose_trial_to_run(tune_controller)

    def _is_full(self) -> bool:
        active = [t for t in self._trials if t.status in (Trial.RUNNING, Trial.PENDING)]
        return len(active) >= self._max_concurrent
