"""Run the unfinished trials of a sweep on Ray Tune."""

import contextlib
import logging
import math
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler, MedianStoppingRule
from ray.tune.search import BasicVariantGenerator

from distrain.config import Config, Key, dotted
from distrain.errors import ArgumentError, DistrainError, RunError
from distrain.metrics.reduction import Result
from distrain.settings import Settings
from distrain.trainer import TorchTrainer, controller_of
from distrain.tuning import _tune_internals
from distrain.tuning._tune_internals import CheckpointRegistry
from distrain.tuning.hyperband import LimitedHyperBand
from distrain.tuning.population import Population, unsupported_ray
from distrain.tuning.resources import request_of
from distrain.tuning.storage import check_shared
from distrain.tuning.sweeps import recorder, schedulers
from distrain.tuning.sweeps.folder import SweepFolder
from distrain.tuning.sweeps.history import ENDED
from distrain.tuning.sweeps.spec import Spec
from distrain.tuning.sweeps.table import ProgressTable
from distrain.tuning.trainable import TorchTrainable, make_trainable

_METRICS, _UNREAD = "sweep_metrics", "sweep_unread"
_WORST = 1e30  # not infinity, of which Tune's schedulers take means and percentiles
_CHECK_EVERY_S = 5.0
_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}


class _SweepTrainable(TorchTrainable):
    """Adds to each result what the journal and the scheduler need."""

    _goal: ClassVar[tuple[str, str, bool]]  # the metric, the mode, and whether NaN may stay
    _searched: ClassVar[set[Key]]

    def __init__(self, *args: Any, **keywords: Any) -> None:
        logging.getLogger("ray").setLevel(logging.ERROR)  # or each restore prints two lines
        super().__init__(*args, **keywords)

    def _train_and_validate(self) -> Result:
        result = super()._train_and_validate()
        metrics = recorder.numbers_in(result)
        metric, mode, keeps_nan = self._goal
        score = math.nan
        with contextlib.suppress(ArgumentError):  # the driver stops the whole sweep for that
            score = recorder.metric_in(metrics, metric)
        if not math.isfinite(score) and not keeps_nan:
            score = _WORST if mode == "min" else -_WORST
        unread = sorted(map(dotted, controller_of(self.trainer).unread(self._searched)))
        return result | {schedulers.SCORE: score, _METRICS: metrics, _UNREAD: unread}


class Search(tune.Callback):
    """Owns one ``tune.run``, and writes what happens in it to the sweep's journal."""

    _table: ProgressTable
    _not_started: list[int]

    def __init__(
        self, spec: Spec, folder: SweepFolder, drawn: list[Config], settings: Settings
    ) -> None:
        self._spec, self._folder, self._drawn, self._settings = spec, folder, drawn, settings
        self._id = uuid.uuid4().hex
        self._indices: dict[str, int] = {}
        self._fatal: Exception | None = None
        self._next_check = 0.0

    def check_cluster(self) -> None:
        request = request_of(self._id, self._settings)
        request.check()
        with self._folder.writing(""):
            check_shared(self._folder.path, request.bundle)

    def run(
        self,
        keywords: dict[str, Any],
        after_epoch: Any,
        max_concurrent: int | None,
        table: ProgressTable,
    ) -> None:
        spec, run, self._table = self._spec, self._folder.new_run(), table
        self._not_started = [t.index for t in self._folder.history.trials if t.status not in ENDED]
        scheduler = schedulers.build(spec, max_concurrent)
        if is_population := isinstance(scheduler, Population):
            scheduler.report_to_sweep(_DriverOnly(self._on_exploit))
        elif isinstance(scheduler, ASHAScheduler | MedianStoppingRule):
            self._replay_history(scheduler)
        has_limit = isinstance(scheduler, Population | LimitedHyperBand)
        facts = {"_goal": (spec.metric, spec.mode, is_population), "_searched": set(spec.space)}
        base = type("TorchTrainable", (_SweepTrainable,), facts)
        with _quiet_tune(), self._folder.writing("trials"):
            tune.run(
                make_trainable(TorchTrainer, keywords, None, None, base, after_epoch, self._id),
                name=run.name,
                storage_path=str(run.parent),
                num_samples=len(self._not_started),
                search_alg=_UnfinishedTrials(
                    _DriverOnly(self._prepare), None if has_limit else max_concurrent
                ),
                scheduler=scheduler,
                stop=_Stopper(spec.epochs, _DriverOnly(lambda: self._fatal is not None)),
                checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
                trial_dirname_creator=lambda trial: trial.trial_id,
                callbacks=[self],
                reuse_actors=True,
                raise_on_failed_trial=False,
                verbose=0,
            )
        if self._fatal is not None:
            raise self._fatal

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        running = (trial for trial in trials if trial.status == Trial.RUNNING)
        self._table.show_running({self._indices[trial.trial_id] for trial in running})
        if time.monotonic() > self._next_check:  # a node may leave after the last trial was made
            self._next_check = time.monotonic() + _CHECK_EVERY_S
            request_of(self._id, self._settings).check()

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """An epoch counts once its checkpoint is there, so that the best always has its weights."""
        saved, index = CheckpointRegistry(trial).latest, self._indices[trial.trial_id]
        known = self._folder.history.trials[index]
        if saved is None or saved.metrics["training_iteration"] <= known.num_epochs:
            return
        result = saved.metrics
        facts = result["training_iteration"], result[_METRICS], saved.checkpoint.path
        if self._write(recorder.record_epoch, self._folder, index, *facts, result[_UNREAD]):
            self._table.show_epoch(known)

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self._write(self._folder.record, "stop", trial=self._indices[trial.trial_id])

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        index, details = self._indices[trial.trial_id], _tune_internals.error_text(trial)
        cause = _cause(_tune_internals.error_of(trial), details)
        if self._write(self._folder.record, "error", trial=index, cause=cause, details=details):
            self._table.show_failure(self._folder.history.trials[index])

    def _on_exploit(self, trial: Trial, donor: Trial) -> None:
        index, source = self._indices[trial.trial_id], self._indices[donor.trial_id]
        facts = {
            "values": recorder.values_of(self._spec, trial.config),
            "checkpoint": self._folder.relative(CheckpointRegistry(trial).latest.checkpoint.path),
        }
        if self._write(self._folder.record, "exploit", trial=index, donor=source, **facts):
            self._table.show_exploit(self._folder.history.trials[index], source)

    def _prepare(self, trial: Trial) -> None:
        """Give a new trial of Tune's the config and checkpoint of the next unfinished one."""
        if missing := _tune_internals.missing_in_trial(trial):
            raise RunError(f"{unsupported_ray(missing)} Install a Ray that distrain supports.")
        index = self._indices[trial.trial_id] = self._not_started.pop(0)
        known = self._folder.history.trials[index]
        trial.set_config(recorder.config_from(self._spec, known.values, self._drawn[index]))
        if known.checkpoint is not None:
            saved = tune.Checkpoint(str(self._folder.path / known.checkpoint))
            CheckpointRegistry(trial).add(saved, {"training_iteration": known.num_epochs})

    def _replay_history(self, scheduler: ASHAScheduler | MedianStoppingRule) -> None:
        """A resumed trial is compared with those from before, as it would have been."""
        worst = _WORST if self._spec.mode == "min" else -_WORST
        results = [
            (epoch.trial, epoch.number, epoch.value if math.isfinite(epoch.value) else worst)
            for epoch in self._folder.history.epochs
        ]
        _tune_internals.replay_results(scheduler, schedulers.SCORE, results)

    def _write(self, record: Callable[..., None], *args: Any, **facts: Any) -> bool:
        """Whether it was written. A failure stops the sweep, so that the journal has no gap."""
        if self._fatal is None:
            try:
                record(*args, **facts)
            except DistrainError as error:  # an unknown metric, or a full disk
                self._fatal = error
        return self._fatal is None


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
    def __init__(self, prepare: _DriverOnly, max_concurrent: int | None) -> None:
        super().__init__(max_concurrent=max_concurrent or 0)
        self._prepare = prepare

    def next_trial(self) -> Trial | None:
        trial: Trial | None = super().next_trial()
        if trial is not None:
            self._prepare(trial)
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


def _cause(error: BaseException | None, details: str) -> str:
    """One line: what was raised, without the wrapping that Ray adds."""
    cause = getattr(error, "cause", None)
    if isinstance(cause, BaseException):
        text = f"{type(cause).__name__}: {cause}"
    else:
        named = re.findall(r"^(?:\w+\.)*(\w+(?:Error|Exception)\b.*)", details, re.MULTILINE)
        text = named[-1] if named else details or "unknown"
    return text.strip().partition("\n")[0].removeprefix("WorkerError: ")[:500]
