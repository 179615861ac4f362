"""Run the unfinished trials of a sweep on Ray Tune."""

import contextlib
import logging
import math
import os
import signal
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler, MedianStoppingRule
from ray.tune.search import BasicVariantGenerator

from distrain.config import Config, merge
from distrain.errors import DistrainError, RunError
from distrain.metrics.log_buffer import Entry
from distrain.metrics.reduction import Result
from distrain.runtime.launchers.ray.placement import num_that_fit
from distrain.settings import Settings
from distrain.sweeps.report.table import ProgressTable
from distrain.sweeps.run import signals, unread_keys
from distrain.sweeps.run.trial import LOGS, METRICS, PRETRAINED, READS_ON, UNREAD, SweepTrainable
from distrain.sweeps.spec import schedulers, searchers, space
from distrain.sweeps.spec.file import Spec
from distrain.sweeps.spec.scores import SCORE, worst
from distrain.sweeps.spec.trackers import TrialRuns
from distrain.sweeps.store import recorder
from distrain.sweeps.store.folder import SweepFolder
from distrain.sweeps.store.history import ENDED, EpochRecord, TrialRecord
from distrain.trainer import TorchTrainer
from distrain.tuning import _tune_internals
from distrain.tuning._tune_internals import CheckpointRegistry
from distrain.tuning.hyperband import LimitedHyperBand
from distrain.tuning.population import Population, unsupported_ray
from distrain.tuning.resources import request_of
from distrain.tuning.storage import check_shared
from distrain.tuning.trainable import make_trainable

_CHECK_EVERY_S = 5.0
_SAVE_WAIT_S = 20.0  # after a signal; SLURM kills 30 s after its own
_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # the journal takes the place of Tune's snapshots
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}


class Search(tune.Callback):
    """Owns one ``tune.run``, and writes what happens in it to the sweep's journal."""

    _table: ProgressTable
    _runs: TrialRuns
    _base_config: Config
    _not_started: list[int]
    _take_signals_back: Callable[[], None]

    def __init__(
        self, spec: Spec, folder: SweepFolder, drawn: list[Config], settings: Settings
    ) -> None:
        self._spec, self._folder, self._drawn, self._settings = spec, folder, drawn, settings
        self._id = uuid.uuid4().hex
        self._proposals: searchers.Proposals | None = None
        self._limit: int | None = None  # on the trials that Tune has at a time
        self._num_slots = 1
        self._live: set[int] = set()
        self._logs: dict[int, list[Entry]] = {}  # of epochs whose checkpoint is not written yet
        self._fatal: BaseException | None = None
        self._signal: int | None = None
        self._awaited: set[int] = set()  # the trials that were saving an epoch when it came
        self._deadline = math.inf  # for those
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
    ) -> None:
        spec, history, run = self._spec, self._folder.history, self._folder.new_run()
        self._table, self._base_config = table, keywords["config"]
        self._runs = TrialRuns(spec.loggers, spec.title, self._folder.manifest["run_id"])
        self._not_started = [t.index for t in history.trials if t.status not in ENDED]
        scheduler = schedulers.build(spec, max_concurrent)
        self._recall(scheduler)
        if not isinstance(scheduler, Population | LimitedHyperBand):  # which have their own limit
            self._limit = max_concurrent
        goal = spec.metric, spec.mode, isinstance(scheduler, Population)
        facts = {"_goal": goal, "_searched": space.keys_to_read(spec.space), "_length": spec.length}
        base = type("TorchTrainable", (SweepTrainable,), facts)
        is_fatal = _DriverOnly(lambda: self._fatal is not None)
        with (
            _quiet_tune(),
            self._folder.writing("trials"),
            contextlib.closing(self._runs),
            self._holding_signals(),
        ):
            tune.run(
                make_trainable(TorchTrainer, keywords, None, None, base, after_epoch, self._id),
                name=run.name,
                storage_path=str(run.parent),
                num_samples=len(self._not_started) + history.num_unsuggested,
                search_alg=_UnfinishedTrials(_DriverOnly(self._next), _DriverOnly(self._prepare)),
                scheduler=scheduler,
                stop=_Stopper(spec.length.num_validations, is_fatal),
                checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
                trial_dirname_creator=lambda trial: trial.trial_id,
                callbacks=[self],
                reuse_actors=True,
                raise_on_failed_trial=False,
                verbose=0,
            )
        if self._fatal is not None:
            raise self._fatal

    def setup(self, *args: Any, **info: Any) -> None:
        self._take_signals_back()  # Tune takes SIGUSR1, and would drop the saves under way

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        self._table.show_running({_index_of(t) for t in trials if t.status == Trial.RUNNING})
        if self._signal is not None:
            self._awaited &= self._logs.keys()
            if not self._awaited or time.monotonic() > self._deadline:
                self._stop_for(self._signal)
        elif time.monotonic() > self._next_check:  # a node may leave after the last trial was made
            self._check_resources()

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: Result, **info: Any
    ) -> None:
        logs = result.pop(LOGS)
        self._logs[_index_of(trial)] = list(logs)
        logs.clear()  # a scheduler may keep its copy of the result

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """An epoch counts once its checkpoint is there, so that the best always has its weights."""
        saved, index = CheckpointRegistry(trial).latest, _index_of(trial)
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
        if self._write(recorder.record_epoch, folder, index, *facts, bool(result["done"]), logs):
            self._table.show_epoch(known)
            self._track(known, logs)
            if self._proposals is not None:
                self._proposals.report(known)
        self._logs.pop(index, None)

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self._write(self._folder.record, "stop", trial=_index_of(trial))
        self._end(_index_of(trial), is_finished=True)

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        index, details = _index_of(trial), _tune_internals.error_text(trial)
        cause = _tune_internals.cause_of(trial)
        self._logs.pop(index, None)
        is_own = self._signal is None  # or else the same signal has most likely ended it
        if is_own and self._write(
            self._folder.record, "error", trial=index, cause=cause, details=details
        ):
            self._table.show_failure(self._folder.history.trials[index])
        self._end(index, is_finished=False)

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
            self._deadline = time.monotonic() + _SAVE_WAIT_S
            if not self._awaited:
                self._stop_for(number)
        elif number == signal.SIGINT:  # the others come twice where a launcher passes them on
            signals.end(number)

    def _stop_for(self, number: int) -> None:
        if number == signal.SIGTERM:  # which may have ended Ray, for which Tune would then wait
            signals.end(number)
        self._fatal = self._fatal or signals.ending_of(number)

    def _on_exploit(self, trial: Trial, donor: Trial, restart: float | None) -> None:
        index, source = _index_of(trial), _index_of(donor)
        facts = {
            "values": recorder.values_of(self._spec, trial.config),
            "checkpoint": self._folder.relative(CheckpointRegistry(trial).latest.checkpoint.path),
            "restart": restart,
        }
        if self._write(self._folder.record, "exploit", trial=index, donor=source, **facts):
            self._table.show_exploit(self._folder.history.trials[index], source)

    def _end(self, index: int, is_finished: bool) -> None:
        self._live.discard(index)
        self._runs.end(index, is_finished)
        if self._proposals is not None:
            self._proposals.conclude(self._folder.history.trials[index], self._config_of(index))

    def _track(self, trial: TrialRecord, logs: list[Entry]) -> None:
        config = merge(self._base_config, self._config_of(trial.index))
        # A kill may have kept earlier results from a tracker. It skips those that it has.
        is_first = self._runs.open(trial.index, config)
        self._runs.log_entries(trial.index, logs)
        for epoch in trial.epochs if is_first else trial.epochs[-1:]:
            scalars = epoch.metrics | recorder.searched_numbers(epoch.values)
            if (step := scalars.pop("global_step", None)) is not None:  # format 1 has none
                self._runs.log_scalars(trial.index, scalars, step)

    def _next(self) -> int | None:
        """The trial that Tune may create now, if any. Raises ``Exhausted`` after the last."""
        history, is_ending = self._folder.history, self._fatal or self._signal
        if is_ending or not (self._not_started or history.num_unsuggested):
            raise searchers.Exhausted
        # A searcher is asked only when a trial can start, so that it knows all results so far.
        limits = [self._limit, self._num_slots if self._proposals else None]
        if len(self._live) >= min(filter(None, limits), default=math.inf):
            return None
        if self._not_started:
            return self._not_started.pop(0)
        assert self._proposals is not None
        index = len(history.trials)
        try:
            config = self._proposals.suggest(index)
            if config is None and not self._live:
                raise searchers.Exhausted
        except searchers.Exhausted:
            budget = {"samples": index, "length": history.length.total}
            note = f"The searcher had nothing to suggest after {index} trials."
            self._write(self._folder.record, "extend", **budget, notes=[note])
            raise
        if config is None:
            return None
        self._drawn[index] = config
        self._folder.record("trials", values=[recorder.values_of(self._spec, config)])
        return index

    def _prepare(self, trial: Trial, index: int) -> None:
        """Give a new trial of Tune's the name, config and checkpoint of an unfinished one."""
        if missing := _tune_internals.missing_in_trial(trial):
            raise RunError(f"{unsupported_ray(missing)} Install a Ray that distrain supports.")
        known = self._folder.history.trials[index]
        self._live.add(index)
        trial.trial_id = _name_of(index)
        trial.set_config(self._config_of(index))
        if known.checkpoint is not None:
            saved = tune.Checkpoint(str(self._folder.path / known.checkpoint))
            result = self._as_result(known.latest) if known.latest else {}
            CheckpointRegistry(trial).add(saved, result | {"training_iteration": known.num_epochs})

    def _config_of(self, index: int) -> Config:
        values = self._folder.history.trials[index].values
        return recorder.config_from(self._spec, values, self._drawn[index])

    def _recall(self, scheduler: Any) -> None:
        """Tell the scheduler and the searcher what has happened before the sweep was resumed."""
        history = self._folder.history
        if isinstance(scheduler, Population):
            scheduler.report_to_sweep(_DriverOnly(self._on_exploit))
            scheduler.recall([(e.number, e.value) for e in history.epochs], history.restarts)
        elif isinstance(scheduler, ASHAScheduler | MedianStoppingRule):
            results = [(_name_of(epoch.trial), self._as_result(epoch)) for epoch in history.epochs]
            _tune_internals.replay_results(scheduler, results)
        if not searchers.is_random(self._spec):
            self._proposals = searchers.Proposals(self._spec)
            for trial in history.trials:
                self._proposals.remember(config := self._config_of(trial.index))
                if trial.status in ENDED:
                    self._proposals.conclude(trial, config)

    def _as_result(self, epoch: EpochRecord) -> Result:
        """What a scheduler reads in a result."""
        result = {"training_iteration": epoch.number, "progress": epoch.number} | epoch.metrics
        result[SCORE] = epoch.value if math.isfinite(epoch.value) else worst(self._spec.mode)
        if self._spec.scheduler.get("time_attr") == "time_total_s":
            result["time_total_s"] = sum(e.metrics.get("seconds", 0) for e in epoch.lineage())
        return result

    def _check_resources(self) -> None:
        self._next_check = time.monotonic() + _CHECK_EVERY_S
        request = request_of(self._id, self._settings)
        request.check()
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self._num_slots = max(1, num_that_fit(request.bundle, nodes) // self._settings.num_reserved)

    def _write(self, record: Callable[..., None], *args: Any, **facts: Any) -> bool:
        """Whether it was written. A failure stops the sweep, so that the journal has no gap."""
        if self._fatal is None:
            try:
                record(*args, **facts)
            except DistrainError as error:  # an unknown metric, an unread key, or a full disk
                self._fatal = error
        return self._fatal is None


def _name_of(index: int) -> str:
    """The same in each start, so that ASHA knows the rungs that a resumed trial has passed."""
    return f"trial-{index}"


def _index_of(trial: Trial) -> int:
    return int(trial.trial_id.removeprefix("trial-"))


class _DriverOnly:
    """A callback into the driver, which is left out when Tune pickles its holder."""

    def __init__(self, function: Callable[..., Any] | None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return self._function and self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _DriverOnly, (None,)

    def __deepcopy__(self, memo: Any) -> "_DriverOnly":
        return self


class _UnfinishedTrials(BasicVariantGenerator):
    def __init__(self, choose: _DriverOnly, prepare: _DriverOnly) -> None:
        super().__init__()
        self._choose, self._prepare = choose, prepare

    def next_trial(self) -> Trial | None:
        try:
            if self.is_finished() or (index := self._choose()) is None:
                return None
        except searchers.Exhausted:
            self.set_finished()
            return None
        trial: Trial = super().next_trial()
        self._prepare(trial, index)
        return trial


class _Stopper(tune.Stopper):
    def __init__(self, epochs: int, is_fatal: _DriverOnly) -> None:
        self._epochs, self._is_fatal = epochs, is_fatal

    def __call__(self, trial_id: str, result: Result) -> bool:
        return bool(result["training_iteration"] >= self._epochs)

    def stop_all(self) -> bool:
        return bool(self._is_fatal())


@contextlib.contextmanager
def _quiet_tune() -> Iterator[None]:
    """Silence Tune: the table shows each failure, and the journal replaces its logs."""
    logger, before = logging.getLogger("ray.tune"), dict(os.environ)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    os.environ.update(_ENVIRONMENT)
    try:
        yield
    finally:
        logger.setLevel(level)
        for name in _ENVIRONMENT:
            os.environ.pop(name, None)
        os.environ.update({name: before[name] for name in _ENVIRONMENT if name in before})
