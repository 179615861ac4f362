"""Which trial of a sweep trains next, and how far. It knows nothing of Ray.

All its state follows from the journal, so a resumed sweep decides as an unbroken one would. A trial
that must wait leaves Tune, and comes back from its checkpoint as a new one.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable

from distrain.metrics.reduction import Result
from distrain.sweeps.run.deadline import Deadline
from distrain.sweeps.spec import schedulers, stopping
from distrain.sweeps.spec.file import Spec
from distrain.sweeps.store.folder import SweepFolder
from distrain.sweeps.store.history import ENDED, ConfigRecord, EpochRecord, TrialRecord


class Dispatcher:
    """Owns the queue of configs, ASHA's rungs, and which trials are running.

    First comes the search, and then the finalists' other repeats. ``suggest`` records a new config
    and returns True, or returns False if the searcher has none now. ``on_stop`` hears of each trial
    that is given up.
    """

    def __init__(
        self,
        spec: Spec,
        folder: SweepFolder,
        deadline: Deadline,
        suggest: Callable[[], bool] = lambda: False,
        on_stop: Callable[[TrialRecord], None] = lambda _: None,
    ) -> None:
        self._spec, self._folder, self._history = spec, folder, folder.history
        self._deadline, self._suggest, self._on_stop = deadline, suggest, on_stop
        self._options = schedulers.settings_of(spec.scheduler, spec.length)
        self._rungs = schedulers.rungs(spec)
        self.live: set[int] = set()
        self.num_slots = 1
        self.is_searching = True  # or else only trials run that no scheduler may stop
        self._ready: deque[TrialRecord] = deque()  # they start as soon as there is room
        self._failed: set[int] = set()  # configs, since this start
        self._num_told: dict[int, int] = {}  # of each config's scores, to the rungs
        self._num_admitted = 0
        self._is_winding_down = False
        configs = self._history.configs
        last = max((c.index for c in configs if any(t.num_epochs for t in c.trials)), default=-1)
        for config in configs[: last + 1] if self._rungs else ():
            self._recall(config)
        queue = [c for c in configs if self._unended(c) and not self._waits(c)]
        if spec.time_limit is not None and self._history.winner is not None:
            first = self._history.config_of(self._history.winner)
            queue.sort(key=lambda c: (c is not first, -sum(t.num_epochs for t in c.trials)))
        self._queue = deque(config for config in queue if not self._is_finalist(config))

    @property
    def is_paced(self) -> bool:
        """Whether what starts next depends on the results so far, so that none may start early."""
        is_timed = self._spec.time_limit is not None and not self._is_lockstep
        return self._rungs is not None or is_timed or bool(self._history.num_unsuggested)

    @property
    def may_have_more(self) -> bool:
        """Once ``next`` has given None: whether a running trial may change that."""
        has_finals = self._spec.finalists is not None and not schedulers.decides_in_tune(self._spec)
        return bool(self.live) and (self.is_paced or has_finals)

    def is_at_rest(self, config: ConfigRecord) -> bool:
        """Whether it has ended, has failed, or waits at a rung."""
        return config.index in self._failed or self._waits(config) or not self._unended(config)

    def has_next(self) -> bool:
        """Whether a trial can start now. If so, it is chosen."""
        if not self._ready and self.is_searching:
            self._ready += self._from_search()
            if not (self._ready or self.live or schedulers.decides_in_tune(self._spec)):
                self.is_searching = False
        if not (self._ready or self.is_searching or self._is_winding_down):
            self._ready += self._from_finals()
        return bool(self._ready)

    def next(self) -> TrialRecord | None:
        if not self.has_next():
            return None
        self.live.add(self._ready[0].index)
        return self._ready.popleft()

    def ends_with(self, trial: TrialRecord, number: int, metrics: Result) -> bool:
        """Whether it ends for good with this result, which is not yet recorded."""
        has_end = self._rungs is not None and self._options.get("stop_last_trials", True)
        is_before_last = number < self._history.length.num_validations
        if (
            has_end
            and is_before_last
            and self._time(trial.latest, number, metrics) >= self._options["max_t"]
        ):
            return True
        earlier = trial.latest.lineage() if trial.latest and self._spec.early_stopping else []
        return stopping.has_stalled(
            self._spec.early_stopping, [*(epoch.metrics for epoch in earlier), metrics]
        )

    def pauses_after(self, trial: TrialRecord, number: int, metrics: Result) -> bool:
        """Whether it must give up its place after this result, which is not yet recorded."""
        config = self._history.configs[trial.config]
        if len(config.trials) > 1 and config.index in self._failed:  # it can have no mean
            return True
        if not self._deadline.fits([self._deadline.pace(config.index)]):
            return True
        return self._time(trial.latest, number, metrics) >= self._milestone(config)

    def on_leave(self, trial: TrialRecord, has_failed: bool) -> None:
        self.live.discard(trial.index)
        config = self._history.configs[trial.config]
        if has_failed:
            self._failed.add(config.index)
            self._ready = deque(other for other in self._ready if other.config != config.index)
        if self._rungs is not None and self.is_searching:
            self._tell_rungs(config)
            if config.index in self._failed:
                self._rungs.fail(config.index)
            self._give_up(self._rungs.cull())

    def must_wind_down(self) -> bool:
        """Whether trials that advance together must stop now, for the best to finish in time."""
        deadline = self._deadline
        if not (self._spec.time_limit and self._is_lockstep and self.is_searching):
            return False
        leader = self._best_to_finish()
        going_on = [trial for trial in self._history.trials if trial.status == "unfinished"]
        restart = [(deadline.start_up_s or 0) + deadline.pace()]
        return leader is not None and not (
            deadline.fits(restart, deadline.to_finish([leader]))
            or deadline.fits(deadline.to_finish(going_on), slots=self.num_slots)
        )

    def end_search(self, winds_down: bool) -> None:
        """After one of Ray's schedulers has ended."""
        self.is_searching, self._is_winding_down = False, winds_down
        self.live.clear()
        self._ready.clear()
        if winds_down and self._deadline.left() > 0 and (best := self._best_to_finish()):
            self._ready.append(best)

    def conclude(self) -> None:
        """When nothing more runs. What the time limit has kept back stays for a resume."""
        history, rungs = self._history, self._rungs
        left = [c for c in history.configs if self._unended(c) and not self._waits(c)]
        is_cut_short = (
            history.num_unsuggested
            or any(c.index not in self._failed for c in (*left, *history.due_finalists()))
            or (rungs is not None and rungs.due(more_to_come=False))
        )
        if is_cut_short and self._spec.time_limit is not None:
            self._folder.record("time_limit")
        elif rungs is not None:
            self._give_up(rungs.waiting)

    def _best_to_finish(self) -> TrialRecord | None:
        """The best trial that has neither failed nor been stopped, unless it has finished."""
        able = (t for t in self._history.ranking() if t.status == "unfinished" or t.has_run_out)
        best = next(able, None)
        return best if best and best.best and best.status == "unfinished" else None

    @property
    def _is_lockstep(self) -> bool:
        return self._spec.scheduler["name"] in schedulers.LOCKSTEP

    def _from_search(self) -> list[TrialRecord]:
        history, rungs = self._history, self._rungs
        has_new = bool(self._queue or history.num_unsuggested)
        new_fits = has_new and self._fits(self._queue[0] if self._queue else None, is_new=True)
        if rungs is not None:
            due = rungs.due(more_to_come=new_fits)
            fitting = [key for key in due if self._fits(history.configs[key])]
            is_short_of_time = fitting != due or new_fits != has_new
            if is_short_of_time and rungs.leader is not None and rungs.is_waiting(rungs.leader):
                gets_further = self._deadline.fits([self._deadline.pace(rungs.leader)])
                fitting = [rungs.leader] if gets_further else fitting
            if fitting:
                rungs.advance(fitting[0])
                return self._admit(history.configs[fitting[0]])
        if not new_fits:
            return []
        if not self._queue:
            if not self._suggest():  # if it has just run out, the rungs may close
                return [] if history.num_unsuggested else self._from_search()
            self._queue.append(history.configs[-1])
        config = self._queue.popleft()
        if rungs is not None:
            rungs.add(config.index)
        return self._admit(config)

    def _from_finals(self) -> list[TrialRecord]:
        history = self._history
        for config in history.best_of_search():
            is_running = any(trial.index in self.live for trial in config.trials)
            num_missing = len(history.repeats) - len(config.trials)
            if is_running or config.index in self._failed:
                continue
            if not (num_missing or self._unended(config)):
                continue
            if not self._fits(config, num_missing=num_missing):
                continue
            if num_missing:
                self._folder.record("finalist", config=config.index)
            if self._rungs is not None:
                self._rungs.finish(config.index)
            return self._admit(config)
        return []

    def _fits(
        self, config: ConfigRecord | None, is_new: bool = False, num_missing: int = 0
    ) -> bool:
        """Whether it can reach the end in time, beside the running trials and the leader."""
        deadline, history = self._deadline, self._history
        if self._spec.time_limit is None or (self._is_lockstep and self.is_searching):
            return True
        if self._num_admitted < self.num_slots:  # so that each start gets further
            return deadline.fits([deadline.pace(config.index) if config else 0.0])
        others = [history.trials[index] for index in self.live]
        if self._rungs is not None and self._rungs.leader is not None:
            others += self._unended(history.configs[self._rungs.leader])
        trials = {trial.index: trial for trial in (*others, *self._unended(config))}
        num_unknown = num_missing if config else history.repeats_in_search
        now = deadline.to_finish(trials.values()) + deadline.whole_runs(num_unknown)
        finals = (self._spec.finalists or 0) * (len(history.repeats) - 1) * is_new
        return deadline.fits(now, deadline.whole_runs(finals), slots=self.num_slots)

    def _admit(self, config: ConfigRecord) -> list[TrialRecord]:
        """After a kill, some of its repeats may be at the rung already."""
        trials, milestone = self._unended(config), self._milestone(config)
        behind = [trial for trial in trials if trial.num_epochs < milestone]
        self._num_admitted += len(trials)
        return behind or trials

    def _recall(self, config: ConfigRecord) -> None:
        assert self._rungs is not None
        self._rungs.add(config.index)
        self._tell_rungs(config)
        if self._is_finalist(config):
            self._rungs.finish(config.index)
        elif self._waits(config):
            rung = max(score.number for score in config.search_scores)
            if any(trial.num_epochs > rung for trial in config.trials):  # but not all repeats
                self._rungs.advance(config.index)

    def _tell_rungs(self, config: ConfigRecord) -> None:
        assert self._rungs is not None
        scores = config.search_scores
        for score in scores[self._num_told.get(config.index, 0) :]:
            time = self._time(score.epoch.parent, score.number, score.epoch.metrics)
            self._rungs.report(config.index, time, score.value)
        self._num_told[config.index] = len(scores)
        if not self._unended(config):
            is_given_up = any(trial.is_given_up for trial in config.trials)
            (self._rungs.remove if is_given_up else self._rungs.finish)(config.index)

    def _give_up(self, configs: Iterable[int]) -> None:
        for index in configs:
            trials = self._unended(self._history.configs[index])
            self._folder.record("give_up", config=index)
            for trial in trials:
                self._on_stop(trial)

    def _time(self, parent: EpochRecord | None, number: int, metrics: Result) -> float:
        """That of a result, on the scheduler's clock."""
        clock = schedulers.clock_of(self._options)
        if clock == "time_total_s":
            return (parent.total_seconds if parent else 0.0) + float(metrics.get("seconds", 0))
        return number if clock == schedulers.VALIDATIONS else float(metrics[clock])

    def _milestone(self, config: ConfigRecord) -> float:
        if self._rungs is None or not self.is_searching:
            return math.inf
        return self._rungs.milestone(config.index)

    def _waits(self, config: ConfigRecord) -> bool:
        is_known = config.index in self._num_told
        return self._rungs is not None and is_known and self._rungs.is_waiting(config.index)

    def _is_finalist(self, config: ConfigRecord) -> bool:
        return self._spec.finalists is not None and len(config.trials) > 1

    @staticmethod
    def _unended(config: ConfigRecord | None) -> list[TrialRecord]:
        return [trial for trial in (config.trials if config else ()) if trial.status not in ENDED]
