"""Run the unfinished trials of a sweep on Ray Tune."""

import contextlib
import math
import signal
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler, MedianStoppingRule

from distrain.config import Config, Key, merge, value_at, with_values
from distrain.errors import ArgumentError, DistrainError
from distrain.metrics.log_buffer import Entry
from distrain.metrics.reduction import Result
from distrain.runtime.launchers.ray.placement import is_cluster_fixed, num_that_fit
from distrain.settings import Settings
from distrain.sweeps.report.table import ProgressTable
from distrain.sweeps.run import signals, unread_keys
from distrain.sweeps.run.deadline import Deadline
from distrain.sweeps.run.dispatch import Dispatcher
from distrain.sweeps.run.trial import (
    LOGS,
    METRICS,
    PRETRAINED,
    READS_ON,
    UNREAD,
    CannotStart,
    Goal,
    SweepTrainable,
)
from distrain.sweeps.run.tune_hooks import (
    DriverOnly,
    InTurn,
    Stopper,
    UnfinishedTrials,
    index_of,
    name_of,
    quiet_tune,
)
from distrain.sweeps.spec import repeats, schedulers, searchers, space
from distrain.sweeps.spec.file import Spec
from distrain.sweeps.spec.scores import SCORE, worst
from distrain.sweeps.spec.trackers import TrialRuns
from distrain.sweeps.store import recorder, start
from distrain.sweeps.store.folder import SweepFolder
from distrain.sweeps.store.history import ENDED, EpochRecord, TrialRecord
from distrain.trainer import TorchTrainer
from distrain.tuning import _tune_internals, mutation
from distrain.tuning._tune_internals import CheckpointRegistry
from distrain.tuning.population import Population
from distrain.tuning.resources import request_of
from distrain.tuning.storage import check_shared
from distrain.tuning.trainable import make_trainable

_CHECK_EVERY_S = 5.0
_MAX_TRIED = 4  # values of a key, to see whether start_from fits them
_SAVE_WAIT_S = 20.0  # after a signal; SLURM kills 30 s after its own


class Search(tune.Callback):
    """Runs what a ``Dispatcher`` chooses on Tune, and writes what happens to the journal."""

    _table: ProgressTable
    _runs: TrialRuns
    _base_config: Config
    _dispatcher: Dispatcher
    _deadline: Deadline
    _take_signals_back: Callable[[], None]

    def __init__(
        self, spec: Spec, folder: SweepFolder, drawn: list[Config], settings: Settings
    ) -> None:
        self._spec, self._folder, self._drawn, self._settings = spec, folder, drawn, settings
        self._id = uuid.uuid4().hex
        self._proposals: searchers.Proposals | None = None
        self._max_concurrent: int | None = None
        self._limit: int | None = None  # on the trials that Tune has at a time
        self._num_slots = 1
        self._may_grow = False  # then one more trial waits, so that an autoscaler sees the demand
        self._repeats = repeats.combinations(spec.repeat)
        self._num_starts = Counter[int]()  # of each trial
        self._ending: set[int] = set()  # the trials that end for good with their latest result
        self._pausing: set[int] = set()  # and those that leave Tune, to go on later
        self._winds_down = False
        self._logs: dict[int, list[Entry]] = {}  # of epochs whose checkpoint is not written yet
        self._fatal: BaseException | None = None
        self._signal: int | None = None
        self._awaited: set[int] = set()  # the trials that were saving an epoch when it came
        self._awaited_until = math.inf
        self._next_check = 0.0

    def check_cluster(self) -> None:
        self._check_resources()
        with self._folder.writing(""):
            check_shared(self._folder.path, request_of(self._id, self._settings).bundle)

    def run(
        self,
        keywords: dict[str, Any],
        after_epoch: Any,
        max_concurrent: int | None,
        table: ProgressTable,
        deadline: Deadline,
    ) -> None:
        spec = self._spec
        self._table, self._base_config, self._deadline = table, keywords["config"], deadline
        self._max_concurrent = max_concurrent
        self._runs = TrialRuns(spec.loggers, spec.title, self._folder.manifest["run_id"])
        self._dispatcher = Dispatcher(spec, self._folder, deadline, self._suggest, self._on_stop)
        self._dispatcher.num_slots = self._room()
        scheduler = schedulers.build(spec, max_concurrent)
        self._recall(scheduler)
        facts = {
            "_goal": Goal(spec.metric, spec.mode, keeps_nan=isinstance(scheduler, Population)),
            "_searched": space.keys_to_read(spec.space) | spec.repeat.keys() - {repeats.SEED},
            "_length": spec.length,
            "_other_values": self._other_values() if spec.start_from else {},
        }
        base = type("TorchTrainable", (SweepTrainable,), facts)
        trainable = make_trainable(TorchTrainer, keywords, None, None, base, after_epoch, self._id)
        with (
            quiet_tune(),
            self._folder.writing("trials"),
            contextlib.closing(self._runs),
            self._holding_signals(),
        ):
            self._tune(trainable, scheduler)
            if scheduler is not None and not (self._fatal or self._signal):
                # The finalists, or the best trial before the time is up, which it must not stop.
                self._dispatcher.end_search(self._winds_down)
                self._winds_down = False
                self._tune(trainable, None)
            if self._signal is None:
                self._write(self._dispatcher.conclude)
        if self._fatal is not None:
            raise self._fatal

    def _tune(self, trainable: Any, scheduler: Any) -> None:
        if not self._dispatcher.has_next():
            return
        run = self._folder.new_run()
        has_own_limit = scheduler and self._spec.scheduler["name"] in schedulers.LOCKSTEP
        self._limit = None if has_own_limit else self._max_concurrent
        tune.run(
            trainable,
            name=run.name,
            storage_path=str(run.parent),
            num_samples=-1,
            search_alg=UnfinishedTrials(DriverOnly(self._next), DriverOnly(self._prepare)),
            scheduler=scheduler or InTurn(DriverOnly(self._has_queue)),
            stop=Stopper(DriverOnly(self._must_leave), DriverOnly(self._must_stop_all)),
            checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
            trial_dirname_creator=lambda trial: trial.trial_id,
            callbacks=[self],
            reuse_actors=True,
            raise_on_failed_trial=False,
            verbose=0,
        )

    def setup(self, *args: Any, **info: Any) -> None:
        self._take_signals_back()  # Tune takes SIGUSR1, and would drop the saves under way

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        self._table.show_running(
            {index_of(t.trial_id) for t in trials if t.status == Trial.RUNNING}
        )
        if self._signal is not None:
            self._awaited &= self._logs.keys()
            if not self._awaited or time.monotonic() > self._awaited_until:
                self._stop_for(self._signal)
        elif time.monotonic() > self._next_check:  # a node may leave after the last trial was made
            self._check_resources()
            self._dispatcher.num_slots = self._room()

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: Result, **info: Any
    ) -> None:
        logs, index = result.pop(LOGS), index_of(trial.trial_id)
        self._deadline.begin_epoch(self._folder.history.trials[index], result["time_this_iter_s"])
        self._logs[index] = list(logs)
        logs.clear()  # a scheduler may keep its copy of the result

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """An epoch counts once its checkpoint is there, so that the best always has its weights."""
        saved, index = CheckpointRegistry(trial).latest, index_of(trial.trial_id)
        folder, known = self._folder, self._folder.history.trials[index]
        if saved is None or saved.metrics["training_iteration"] <= known.num_epochs:
            self._logs.pop(index, None)
            return
        result, logs = saved.metrics, self._logs.get(index, [])
        if result[PRETRAINED] and not folder.history.has_save_pretrained:
            self._write(folder.record, "pretrained")
        is_last = result["training_iteration"] >= self._spec.length.num_validations
        is_settled = is_last or not result[READS_ON]
        self._write(unread_keys.check, folder.history, index, result[UNREAD], is_settled)
        facts = result["training_iteration"], result[METRICS], saved.checkpoint.path, result[UNREAD]
        is_done = bool(result["done"]) or index in self._ending
        config = folder.history.configs[known.config]
        num_scores = len(config.search_scores)
        if self._write(recorder.record_epoch, folder, index, *facts, is_done, logs):
            self._deadline.end_epoch(known)
            self._table.show_epoch(known)
            self._track(known, logs)
            if self._proposals is not None and len(config.search_scores) > num_scores:
                self._proposals.report(config)
        self._logs.pop(index, None)

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        known = self._folder.history.trials[index_of(trial.trial_id)]
        if known.index in self._pausing and known.status not in ENDED:
            self._table.show_pause(known)
        elif self._write(self._folder.record, "stop", trial=known.index):
            self._on_stop(known)
        self._on_leave(known, has_failed=False)

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        index, details = index_of(trial.trial_id), _tune_internals.error_text(trial)
        cause = _tune_internals.cause_of(trial)
        self._logs.pop(index, None)
        error = getattr(_tune_internals.error_of(trial), "cause", None)
        if isinstance(error, CannotStart):
            self._fatal = self._fatal or ArgumentError(str(error))
        is_own = self._signal is None  # or else the same signal has most likely ended it
        if is_own and self._write(
            self._folder.record, "error", trial=index, cause=cause, details=details
        ):
            self._table.show_failure(self._folder.history.trials[index])
        self._runs.end(index, is_finished=False)
        self._on_leave(self._folder.history.trials[index], has_failed=True)

    @contextlib.contextmanager
    def _holding_signals(self) -> Iterator[None]:
        """A signal ends the sweep once the epochs that had ended by then are in the journal."""
        try:
            with signals.handled_by(self._on_signal) as self._take_signals_back:
                yield
        except (Exception, SystemExit):  # Ray may have had it too, or have changed the exit status
            if self._signal is None:
                raise
        finally:
            if self._signal is not None:
                signals.pass_on(self._signal)
                self._fatal = self._fatal or signals.ending_of(self._signal)

    def _on_signal(self, number: int, _: Any) -> None:
        if self._signal is None:
            self._signal, self._awaited = number, set(self._logs)
            self._awaited_until = time.monotonic() + _SAVE_WAIT_S
            if not self._awaited:
                self._stop_for(number)
        elif number == signal.SIGINT:  # the others come twice where a launcher passes them on
            signals.end(number)

    def _stop_for(self, number: int) -> None:
        if number == signal.SIGTERM:  # which may have ended Ray, for which Tune would then wait
            signals.end(number)
        self._fatal = self._fatal or signals.ending_of(number)

    def _on_exploit(self, trial: Trial, donor: Trial, restart: float | None) -> None:
        index, source = index_of(trial.trial_id), index_of(donor.trial_id)
        facts = {
            "values": recorder.values_of(self._spec, trial.config),
            "checkpoint": self._folder.relative(CheckpointRegistry(trial).latest.checkpoint.path),
            "restart": restart,
        }
        if self._write(self._folder.record, "exploit", trial=index, donor=source, **facts):
            self._table.show_exploit(self._folder.history.trials[index], source)

    def _must_leave(self, index: int, result: Result) -> bool:
        """Tune asks before the result's checkpoint is written, and acts afterwards."""
        trial, number = self._folder.history.trials[index], result["training_iteration"]
        try:
            if self._dispatcher.ends_with(trial, number, result[METRICS]):
                self._ending.add(index)
        except DistrainError as error:  # early_stopping's metric is unknown
            self._fatal = self._fatal or error
        if index in self._ending or number >= self._spec.length.num_validations:
            return True
        if self._winds_down or self._dispatcher.pauses_after(trial, number, result[METRICS]):
            self._pausing.add(index)
        return index in self._pausing

    def _must_stop_all(self) -> bool:
        self._winds_down = self._winds_down or self._dispatcher.must_wind_down()
        is_late = self._winds_down or self._deadline.left() <= 0
        return self._fatal is not None or (is_late and not self._logs)  # saves are awaited

    def _on_stop(self, trial: TrialRecord) -> None:
        self._runs.end(trial.index, is_finished=True)
        if trial.status == "stopped":
            self._table.show_stop(trial)

    def _on_leave(self, trial: TrialRecord, has_failed: bool) -> None:
        self._ending.discard(trial.index)
        self._pausing.discard(trial.index)
        self._write(self._dispatcher.on_leave, trial, has_failed)
        config = self._folder.history.configs[trial.config]
        if self._proposals is not None and self._dispatcher.is_at_rest(config):
            self._proposals.conclude(config, self._searched_in(config.trials[0]))

    def _track(self, trial: TrialRecord, logs: list[Entry]) -> None:
        config = merge(self._base_config, self._config_of(trial))
        # A kill may have kept earlier results from a tracker. It skips those that it has.
        is_first = self._runs.open(trial.index, config)
        self._runs.log_entries(trial.index, logs)
        for epoch in trial.epochs if is_first else trial.epochs[-1:]:
            scalars = epoch.metrics | recorder.searched_numbers(epoch.values)
            if (step := scalars.pop("global_step", None)) is not None:  # format 1 has none
                self._runs.log_scalars(trial.index, scalars, step)

    def _other_values(self) -> dict[Key, list[Any]]:
        """For each searched key: a few values that lie far apart."""
        found = {}
        for key, domain in self._spec.space.items():
            drawn = [value_at(config, key) for config in self._drawn]
            if mutation.is_mutable(domain):
                found[key] = mutation.far_apart(drawn[0], domain)
            else:  # a grid, or sample_from
                found[key] = list({repr(value): value for value in drawn}.values())[:_MAX_TRIED]
        return found

    def _room(self) -> int:
        return min(self._num_slots, self._max_concurrent or self._num_slots)

    def _has_queue(self) -> bool:
        return len(self._dispatcher.live) > self._num_slots

    def _next(self) -> int | None:
        """The trial that Tune may create now, if any. Raises ``Exhausted`` after the last."""
        dispatcher, limit = self._dispatcher, self._limit or math.inf
        if self._fatal or self._signal:
            raise searchers.Exhausted
        if dispatcher.is_paced:  # it chooses when a trial can start, with all results so far
            limit = min(limit, self._num_slots + self._may_grow)
        if len(dispatcher.live) >= limit:
            return None
        if (trial := dispatcher.next()) is None and not dispatcher.may_have_more:
            raise searchers.Exhausted
        return trial.index if trial else None

    def _suggest(self) -> bool:
        """Whether the searcher has given a new config."""
        assert self._proposals is not None
        history = self._folder.history
        index = len(history.configs)
        try:
            config = self._proposals.suggest(index)
            if config is None and not self._dispatcher.live:
                raise searchers.Exhausted
        except searchers.Exhausted:
            budget = {"samples": index, "length": history.length.total}
            note = f"The searcher had nothing to suggest after {index} trials."
            self._folder.record("extend", **budget, notes=[note])
            return False
        if config is not None:
            self._drawn[index] = config
            self._folder.record("trials", values=[recorder.values_of(self._spec, config)])
        return config is not None

    def _prepare(self, trial: Trial, index: int) -> None:
        """Give a new trial of Tune's the name, config and checkpoint of an unfinished one."""
        _tune_internals.require_private(_tune_internals.missing_in_trial(trial))
        known = self._folder.history.trials[index]
        trial.trial_id = name_of(index, self._num_starts[index])
        self._num_starts[index] += 1
        trial.set_config(self._config_of(known))
        if place := known.checkpoint or (self._spec.start_from and start.PLACE):
            saved = tune.Checkpoint(str(self._folder.path / place))
            result = self._as_result(known.latest) if known.latest else {}
            CheckpointRegistry(trial).add(saved, result | {"training_iteration": known.num_epochs})

    def _searched_in(self, trial: TrialRecord) -> Config:
        return recorder.config_from(self._spec, trial.values, self._drawn[trial.config])

    def _config_of(self, trial: TrialRecord) -> Config:
        return with_values(self._searched_in(trial), self._repeats[trial.repeat])

    def _recall(self, scheduler: Any) -> None:
        """Tell the scheduler and the searcher what has happened before the sweep was resumed."""
        history = self._folder.history
        if isinstance(scheduler, Population):
            scheduler.report_to_sweep(DriverOnly(self._on_exploit))
            scheduler.recall([(e.number, e.value) for e in history.epochs], history.restarts)
        elif isinstance(scheduler, ASHAScheduler | MedianStoppingRule):
            results = [(name_of(epoch.trial), self._as_result(epoch)) for epoch in history.epochs]
            _tune_internals.replay_results(scheduler, results)
        if not searchers.is_random(self._spec):
            self._proposals = searchers.Proposals(self._spec)
            for record in history.configs:
                self._proposals.remember(config := self._searched_in(record.trials[0]))
                if self._dispatcher.is_at_rest(record):
                    self._proposals.conclude(record, config)

    def _as_result(self, epoch: EpochRecord) -> Result:
        """What a scheduler reads in a result."""
        result = {"training_iteration": epoch.number, "progress": epoch.number} | epoch.metrics
        result[SCORE] = epoch.value if math.isfinite(epoch.value) else worst(self._spec.mode)
        if schedulers.clock_of(self._spec.scheduler) == "time_total_s":
            result["time_total_s"] = epoch.total_seconds
        return result

    def _check_resources(self) -> None:
        self._next_check = time.monotonic() + _CHECK_EVERY_S
        request = request_of(self._id, self._settings)
        request.check()
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._num_slots = max(1, num_that_fit(request.bundle, nodes) // self._settings.num_reserved)
        self._may_grow = not is_cluster_fixed()

    def _write(self, record: Callable[..., None], *args: Any, **facts: Any) -> bool:
        """Whether it was written. A failure stops the sweep, so that the journal has no gap."""
        if self._fatal is None:
            try:
                record(*args, **facts)
            except DistrainError as error:  # an unknown metric, an unread key, or a full disk
                self._fatal = error
        return self._fatal is None
