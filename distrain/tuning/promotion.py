"""ASHA as a scheduler of Ray Tune: it carries out what asha.py decides.

A trial that reaches a rung waits in its actor until its checkpoint is written. Then it goes on, or
is paused and hands the actor to the next.
"""

import math
from collections import deque
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import BasicVariantGenerator
from ray.tune.utils import flatten_dict

from distrain.errors import ArgumentError
from distrain.metrics.best import check_mode, sort_key, unknown_metric
from distrain.metrics.reduction import Result
from distrain.settings import check_count
from distrain.tuning import _tune_internals, trial_checkpoints
from distrain.tuning._tune_internals import CheckpointRegistry, TrialActors
from distrain.tuning.asha import Rungs, milestones


class ASHA(FIFOScheduler):
    """Pauses trials at rungs, and promotes the best of each. The best always reaches the end.

    It keeps the checkpoints of the trials that may go on or have finished, and the best of all.

    Args:
        max_t: The time at which a trial ends.
        grace_period: The time of the first rung.
        reduction_factor: One in so many trials goes on from a rung, to so many times its time.
        brackets: Trials join so many brackets in turn, of which each skips one more rung.
        time_attr: The number in a result that is its time.
        metric: Left out: the experiment's.
        mode: ``"min"`` or ``"max"``. Left out: the experiment's.
        max_concurrent: How many trials run at a time. Left out: as many as fit. Tune's own
            ``max_concurrent_trials`` counts paused trials too, so that few can be compared.

    Example::

        tune.run(trainable, config=space, scheduler=ASHA(max_t=27), reuse_actors=True, ...)
    """

    def __init__(
        self,
        *,
        max_t: float,
        grace_period: float = 1,
        reduction_factor: float = 3,
        brackets: int = 1,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: str | None = None,
        max_concurrent: int | None = None,
    ) -> None:
        super().__init__()
        if not 0 < grace_period <= max_t < math.inf or not reduction_factor >= 1.1:
            raise ArgumentError(
                "ASHA needs 0 < grace_period <= max_t, and a reduction_factor from 1.1 up, not "
                f"{grace_period}, {max_t} and {reduction_factor}."
            )
        check_count("brackets", brackets, 1)
        if max_concurrent is not None:
            check_count("max_concurrent", max_concurrent, 1)
        self._max_t, self._time_attr = max_t, time_attr
        self._times = milestones(grace_period, reduction_factor, max_t)
        self._reduction_factor, self._brackets = reduction_factor, brackets
        self._metric, self._mode = metric, mode
        self._max_concurrent = max_concurrent or math.inf
        self._trials: dict[str, Trial] = {}
        self._not_started: deque[Trial] = deque()  # held back by max_concurrent
        self._active: dict[Trial, None] = {}  # pending or running, in order
        self._arrivals: dict[Trial, Result] = {}  # at a rung, and still in their actors
        self._just_ended: list[Trial] = []  # their actors are kept for the next
        self._culled: set[Trial] = set()

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        if (self._metric and metric) or (self._mode and mode):
            return False
        self._metric, self._mode = self._metric or metric, self._mode or mode
        return True

    def debug_string(self) -> str:
        return f"ASHA by promotion, with rungs at {', '.join(f'{t:g}' for t in self._times)}."

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        if not self._trials:
            self._begin(tune_controller, trial)
        is_retried, key = trial.trial_id in self._trials, trial.trial_id
        self._trials[key] = trial
        self._rungs.add(key)
        if not is_retried and self._time_attr in flatten_dict(trial.last_result):
            self._recall(trial)
        if trial.status != Trial.PENDING:
            return
        if not is_retried and self._rungs.is_waiting(key):
            trial.set_status(Trial.PAUSED)
        elif not is_retried and len(self._active) >= self._max_concurrent:
            trial.set_status(Trial.PAUSED)
            self._not_started.append(trial)
        else:
            self._active[trial] = None

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: Result) -> str:
        for name in (self._time_attr, self._metric or ""):
            if name not in result:
                raise unknown_metric(name, result)
        if result[self._time_attr] >= self._max_t:
            return TrialScheduler.STOP
        if result[self._time_attr] >= self._rungs.milestone(trial.trial_id):
            self._arrivals[trial] = result
            return TrialScheduler.NOOP
        self._report(trial, result)
        return TrialScheduler.CONTINUE

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: Result) -> None:
        if self._time_attr in result:
            self._report(trial, result)
        self._rungs.finish(trial.trial_id)
        self._leave(trial)
        if self._not_started or self._rungs.waiting:
            TrialActors(tune_controller).keep_actor(trial)
            self._just_ended.append(trial)

    def on_trial_error(self, tune_controller: Any, trial: Trial) -> None:
        self._rungs.fail(trial.trial_id)
        self._leave(trial)

    def on_trial_remove(self, tune_controller: Any, trial: Trial) -> None:
        self._rungs.remove(trial.trial_id)
        self._leave(trial)
        if trial in self._not_started:
            self._not_started.remove(trial)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        if not self._trials:
            return None
        actors, more_to_come = TrialActors(tune_controller), self._more_to_come(tune_controller)
        while self._just_ended:
            actors.offer_actor(self._just_ended.pop())
        if (arrived := self._saved_arrival(actors)) is not None:
            self._report(arrived, self._arrivals.pop(arrived))
            if self._rungs.due(more_to_come)[:1] == [arrived.trial_id]:
                self._rungs.advance(arrived.trial_id)
                actors.train(arrived)
                return None
            self._leave(arrived)
            trial_checkpoints.store_result_logs(arrived)
            actors.pause(arrived)
            self._stop(tune_controller, self._rungs.cull())
        if len(self._active) >= self._max_concurrent:
            return None
        # With nothing to run, a searcher that has more is waiting for trials to end.
        is_stuck = not (self._active or self._not_started)
        if (key := self._rungs.promote(more_to_come and not is_stuck)) is not None:
            self._active[self._trials[key]] = None
            return self._trials[key]
        if self._not_started:
            self._active[self._not_started[0]] = None
            return self._not_started.popleft()
        if is_stuck and not (more_to_come and arrived):
            self._stop(tune_controller, self._rungs.waiting[: 1 if more_to_come else None])
        return next((trial for trial in self._active if trial.status == Trial.PENDING), None)

    def _begin(self, tune_controller: Any, trial: Trial) -> None:
        if not self._metric or not self._mode:
            raise ArgumentError("ASHA needs a metric and a mode. Give them to it, or to Tune.")
        check_mode(self._mode)
        is_random = isinstance(tune_controller.search_alg, BasicVariantGenerator)
        if self._max_concurrent < math.inf and not is_random:
            raise ArgumentError(
                "With max_concurrent, ASHA takes all trials at once, so the searcher would learn "
                "nothing. Leave it out, or use distrain.tuning.sweep, which has it for both."
            )
        missing = _tune_internals.missing_in_controller(tune_controller)
        _tune_internals.require_private(missing + _tune_internals.missing_in_trial(trial))
        self._rungs = Rungs[str](
            self._times, self._reduction_factor, self._mode, self._brackets, is_eager=not is_random
        )

    def _recall(self, trial: Trial) -> None:
        """A trial of a restored experiment. It goes on from its checkpoint, and no later."""
        trial_checkpoints.recover_latest(trial)
        saved, key = CheckpointRegistry(trial).latest, trial.trial_id
        last = trial.last_result if trial.is_finished() else saved.metrics if saved else {}
        results = {r["training_iteration"]: r for r in trial_checkpoints.results_of(trial)}
        for number in sorted(results):
            if number <= last.get("training_iteration", 0):
                self._report(trial, flatten_dict(results[number]))
        if trial.status == Trial.ERROR:
            self._rungs.fail(key)
        elif trial.is_finished():
            (self._rungs.remove if self._rungs.is_waiting(key) else self._rungs.finish)(key)

    def _more_to_come(self, tune_controller: Any) -> bool:
        return bool(self._not_started) or not tune_controller.search_alg.is_finished()

    def _saved_arrival(self, actors: TrialActors) -> Trial | None:
        """One at a time, since Tune starts one trial in each of its steps."""
        for trial, result in self._arrivals.items():
            if not trial.is_saving:
                saved = CheckpointRegistry(trial).latest
                if saved and saved.metrics["training_iteration"] == result["training_iteration"]:
                    return trial
                actors.save(trial)
        return None

    def _report(self, trial: Trial, result: Result) -> None:
        self._rungs.report(trial.trial_id, result[self._time_attr], result.get(self._metric or ""))

    def _leave(self, trial: Trial) -> None:
        self._active.pop(trial, None)
        self._arrivals.pop(trial, None)

    def _stop(self, tune_controller: Any, keys: list[str]) -> None:
        for key in keys:
            self._culled.add(self._trials[key])
            tune_controller.stop_trial(self._trials[key])
        trial_checkpoints.delete_unneeded(
            list(self._trials.values()), self._score_of, given_up=self._culled
        )

    def _score_of(self, result: Result) -> float:
        """Higher is better."""
        return -sort_key(flatten_dict(result).get(self._metric or ""), self._mode or "min")
