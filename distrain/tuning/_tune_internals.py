"""Every use of Ray Tune's private API. Importing this module touches none of it.

Tune's public way to give a trial another config is to pause it. That ends its actor unless another
trial is waiting for one at that moment, and at a synchronous barrier none is.
"""

import copy
import inspect
import os
import pkgutil
import re
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import ray
from ray import cloudpickle, tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import PopulationBasedTraining

from distrain.config import Config
from distrain.errors import RunError
from distrain.metrics.reduction import Result

Saved = Any  # Tune's record of a `checkpoint`, with the `metrics` that it belongs to


class PBTOptions(NamedTuple):
    """The keywords of Ray's PBT, which keeps each under its name with a leading underscore."""

    time_attr: str
    metric: str
    metric_op: float  # 1 if the mode is "max", else -1
    perturbation_interval: float
    burn_in_period: float
    quantile_fraction: float
    resample_probability: float
    perturbation_factors: tuple[float, float]
    custom_explore_fn: Any
    log_config: bool
    require_attrs: bool
    synch: bool


# The names that this module uses, for the `missing_in` functions.
_OPTION_NAMES = [f"_{name}" for name in PBTOptions._fields]
_SCHEDULER_NAMES = [
    "_trial_state",
    "_save_trial_state",
    "_log_config_on_step",
    "_num_perturbations",
]
_CONTROLLER_NAMES = [
    "_actor_cache.increase_max",
    "_actor_manager._live_actors_to_ray_actors_resources",
    "_actor_manager.is_actor_started",
    "_cached_trial_decisions",
    "_live_trials",
    "_resetting_trials",
    "_reuse_actors",
    "_schedule_trial_restore",
    "_schedule_trial_save",
    "_schedule_trial_task",
    "_schedule_trial_train",
    "_set_trial_status",
    "_staged_trials",
    "_trial_task_failure",
    "_trial_to_actor",
    "_unstage_trial_with_resources",
]
_TRIAL_NAMES = [
    "run_metadata.checkpoint_manager._checkpoint_results",
    "run_metadata.checkpoint_manager.latest_checkpoint_result",
    "run_metadata.checkpoint_manager.register_checkpoint",
    "run_metadata.invalidate_cache",
    "storage.storage_filesystem",
    "storage.trial_fs_path",
]
_RESULT_CLASS = "ray.train._internal.session:_TrainingResult"


def missing_in_trial(trial: Trial) -> list[str]:
    """What ``CheckpointRegistry`` needs and this version of Ray lacks."""
    try:
        pkgutil.resolve_name(_RESULT_CLASS)
    except (ImportError, AttributeError):
        return [_RESULT_CLASS]
    return _missing(trial, _TRIAL_NAMES)


def missing_in_controller(tune_controller: Any) -> list[str]:
    """What ``TrialActors`` needs and this version of Ray lacks."""
    return _missing(_unwrapped(tune_controller), _CONTROLLER_NAMES)


def require_private(
    missing: list[str], advice: str = "Install a Ray that distrain supports."
) -> None:
    if missing:
        raise RunError(
            f"Ray {ray.__version__} lacks the private {', '.join(missing)}, which distrain uses. "
            f"{advice}"
        )


def _missing(owner: Any, names: Iterable[str]) -> list[str]:
    missing = []
    for name in names:
        path, _, last = name.rpartition(".")
        try:  # a static look-up, since some properties raise before a trial has started
            inspect.getattr_static(attrgetter(path)(owner) if path else owner, last)
        except AttributeError:
            missing.append(name)
    return missing


class RayPBT(PopulationBasedTraining):
    """Wraps the protected members of Ray's PBT and PB2 for distrain's subclasses."""

    @property
    def _options(self) -> PBTOptions:
        return PBTOptions(*attrgetter(*_OPTION_NAMES)(self))

    def _missing_in_ray(self, tune_controller: Any, trial: Trial) -> list[str]:
        """What distrain's scheduling needs and this version of Ray lacks."""
        return [
            *_missing(self, _OPTION_NAMES + _SCHEDULER_NAMES),
            *missing_in_controller(tune_controller),
            *missing_in_trial(trial),
        ]

    def _explore(self, trial: Trial, donor: Trial) -> Config:
        """The recipient's new config, as Ray's class makes it. Subclasses override this."""
        config: Config = super()._get_new_config(trial, donor)[0]
        return config

    def _record_score(self, trial: Trial, result: Result) -> None:
        """PB2 fits its model to these."""
        self._save_trial_state(self._trial_state[trial], result[self._time_attr], result, trial)

    def _perturb(self, trial: Trial, donor: Trial) -> Config:
        """Explore, and enter the new config in Ray's count and its pbt_policy logs."""
        config = self._explore(trial, donor)
        if self._log_config and trial is not donor:  # in a restart; Ray cannot log that
            states = self._trial_state[trial], self._trial_state[donor]
            self._log_config_on_step(*states, trial, donor, config)
        self._num_perturbations += 1
        return config


def _unwrapped(tune_controller: Any) -> Any:
    """A scheduler is given a proxy, which warns of each private name."""
    return vars(tune_controller).get("_tune_controller", tune_controller)


class TrialActors:
    """Saves, continues, reloads and pauses trials through Tune's controller."""

    def __init__(self, tune_controller: Any) -> None:
        self._tune = _unwrapped(tune_controller)

    def has_actor(self, trial: Trial) -> bool:
        """Whether one is assigned to the trial, even if it has not started."""
        return trial in self._tune._trial_to_actor

    def has_resources(self, trial: Trial) -> bool:
        actor = self._tune._trial_to_actor.get(trial)
        return actor is not None and bool(self._tune._actor_manager.is_actor_started(actor))

    def handle_of(self, trial: Trial) -> Any:
        """Ray's handle of its actor, or None if that is not made yet."""
        made = self._tune._actor_manager._live_actors_to_ray_actors_resources
        return made.get(self._tune._trial_to_actor.get(trial), [None])[0]

    def save(self, trial: Trial) -> None:
        self._tune._schedule_trial_save(trial)

    def train(self, trial: Trial) -> None:
        """Continue a trial whose last decision was NOOP."""
        self._tune._schedule_trial_train(trial)

    def reload(self, trial: Trial) -> None:
        """Continue from the trial's config and latest checkpoint, in its actor if reuse is on."""
        tune = self._tune
        if not tune._reuse_actors:
            self.pause(trial)
            return

        def restore(trial: Trial, is_reset: bool) -> None:
            if is_reset:
                tune._schedule_trial_restore(trial)
            else:  # the trainable has no reset_config
                tune.pause_trial(trial, should_checkpoint=False)

        tune._schedule_trial_task(
            trial,
            "reset",
            (copy.deepcopy(trial.config),),
            {"storage": trial.storage},
            on_result=restore,
            on_error=tune._trial_task_failure,
        )

    def pause(self, trial: Trial) -> None:
        """Its actor stays cached until the end of Tune's step, for the trial that is chosen."""
        self.keep_actor(trial)
        self._tune.pause_trial(trial, should_checkpoint=False)
        self.offer_actor(trial)

    def keep_actor(self, trial: Trial) -> None:
        """Have Tune cache its actor when it stops, as if a trial were already waiting for one."""
        self._tune._staged_trials.add(trial)
        self._tune._actor_cache.increase_max(trial.placement_group_factory)

    def offer_actor(self, trial: Trial) -> None:
        """Undo ``keep_actor``. The actor ends with this step of Tune's, unless a trial takes it."""
        if trial in self._tune._staged_trials:
            self._tune._unstage_trial_with_resources(trial)

    def requeue(self, trial: Trial) -> None:
        """Turn a failed trial into a paused one."""
        tune = self._tune
        tune._resetting_trials.discard(trial)
        tune._cached_trial_decisions.pop(trial.trial_id, None)
        self.offer_actor(trial)
        tune._set_trial_status(trial, Trial.PAUSED)
        tune._live_trials.add(trial)


class CheckpointRegistry:
    """A view of the checkpoints that Tune knows for one trial. It touches no files."""

    def __init__(self, trial: Trial) -> None:
        self._trial: Any = trial
        self._manager: Any = trial.run_metadata.checkpoint_manager

    @property
    def all(self) -> list[Saved]:
        return list(self._manager._checkpoint_results)

    @property
    def latest(self) -> Saved:
        """None if the trial has no checkpoint."""
        return self._manager.latest_checkpoint_result

    @property
    def folder(self) -> str:
        self._trial.init_local_path()  # which gives the folder its name
        return str(self._trial.storage.trial_fs_path)

    @property
    def filesystem(self) -> Any:
        return self._trial.storage.storage_filesystem

    def add(self, checkpoint: tune.Checkpoint, result: Result) -> None:
        """Make this the checkpoint that the trial next starts from."""
        saved = pkgutil.resolve_name(_RESULT_CLASS)(checkpoint, dict(result))
        self._manager.register_checkpoint(saved)
        self._trial.run_metadata.invalidate_cache()

    def remove(self, saved: Saved) -> None:
        self._manager._checkpoint_results.remove(saved)
        self._trial.run_metadata.invalidate_cache()


def error_of(trial: Trial) -> BaseException | None:
    # trial.get_pickled_error looks in the storage, which gets the file only later.
    try:
        error: BaseException = cloudpickle.loads(Path(trial.pickled_error_file).read_bytes())
    except Exception:  # there is no file, or the exception cannot be unpickled
        return None
    return error


def error_text(trial: Trial) -> str:
    """The traceback of its latest failure."""
    if not trial.error_file or not os.path.exists(trial.error_file):
        return ""
    text = Path(trial.error_file).read_text(errors="replace").rpartition("Failure # ")[2]
    return re.sub(r"\x1b\[[\d;]*m", "", text.partition("\n")[2]).strip()


def cause_of(trial: Trial) -> str:
    """One line: what it has raised, without the wrapping that Ray adds."""
    cause, details = getattr(error_of(trial), "cause", None), error_text(trial)
    if isinstance(cause, BaseException):
        text = f"{type(cause).__name__}: {cause}"
    else:
        named = re.findall(r"^(?:\w+\.)*(\w+(?:Error|Exception)\b.*)", details, re.MULTILINE)
        text = named[-1] if named else details or "unknown"
    return text.strip().partition("\n")[0].removeprefix("WorkerError: ")[:500]


class _PastTrial(NamedTuple):
    trial_id: str


def replay_results(scheduler: Any, results: Iterable[tuple[str, Result]]) -> None:
    """Tell ASHA or median stopping of earlier results, each with its trial's id."""
    trials: dict[str, _PastTrial] = {}
    idle = SimpleNamespace(get_live_trials=list)
    for name, result in results:
        if name not in trials:
            trials[name] = _PastTrial(name)
            scheduler.on_trial_add(idle, trials[name])
        scheduler.on_trial_result(idle, trials[name], result)
        # Median stopping may now judge a trial that went on, and would refuse its next result.
        getattr(scheduler, "_stopped_trials", set()).clear()


def analysis_of(results: Any) -> tune.ExperimentAnalysis:
    """What ``tune.run`` returns, from that or from a Tuner's ``ResultGrid``."""
    analysis: tune.ExperimentAnalysis = getattr(results, "_experiment_analysis", results)
    return analysis
