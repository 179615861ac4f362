"""All that distrain's schedulers need of Tune's controller and trials, most of it private in Ray.

Tune's public way to give a trial another config is to pause it. That ends its actor unless some
other trial is waiting for one at that moment, which at a synchronous barrier none is.
"""

import copy
import os
import re
import shutil
import uuid
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import pyarrow.fs
from ray import cloudpickle, tune
from ray.train._internal.session import _TrainingResult
from ray.tune.experiment import Trial

from distrain.metrics.reduction import Result

Saved = Any  # Tune's record of a `checkpoint`, with the `metrics` that it belongs to


class Controller:
    def __init__(self, given_to_scheduler: Any) -> None:
        self._tune = vars(given_to_scheduler).get("_tune_controller", given_to_scheduler)

    def save(self, trial: Trial) -> None:
        self._tune._schedule_trial_save(trial)

    def has_actor(self, trial: Trial) -> bool:
        return trial in self._tune._trial_to_actor

    def lacks_room(self, trial: Trial) -> bool:
        """Whether a trial waits for resources, as against for its actor to start."""
        actor = self._tune._trial_to_actor.get(trial)
        has_room = actor is not None and self._tune._actor_manager.is_actor_started(actor)
        return trial.status == Trial.PENDING and not has_room

    def go_on(self, trial: Trial) -> None:
        """Continue a trial that was told to do nothing."""
        self._tune._schedule_trial_train(trial)

    def reload(self, trial: Trial) -> None:
        """Continue from the trial's config and latest checkpoint, in its actor if that may be."""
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
        """Its actor is kept until the end of this step, for whichever trial is chosen next."""
        tune = self._tune
        tune._staged_trials.add(trial)
        tune._actor_cache.increase_max(trial.placement_group_factory)
        tune.pause_trial(trial, should_checkpoint=False)
        tune._unstage_trial_with_resources(trial)

    def revive(self, trial: Trial) -> None:
        """Make a failed trial a paused one."""
        tune = self._tune
        tune._resetting_trials.discard(trial)
        tune._cached_trial_decisions.pop(trial.trial_id, None)
        if trial in tune._staged_trials:
            tune._unstage_trial_with_resources(trial)
        tune._set_trial_status(trial, Trial.PAUSED)
        tune._live_trials.add(trial)


def error_of(trial: Trial) -> BaseException | None:
    # trial.get_pickled_error looks in the storage, which gets the file only later.
    if not trial.pickled_error_file or not os.path.exists(trial.pickled_error_file):
        return None
    try:
        error: BaseException = cloudpickle.loads(Path(trial.pickled_error_file).read_bytes())
    except Exception:  # many exceptions cannot be unpickled
        return None
    return error


def error_text(trial: Trial) -> str:
    """The traceback of its latest failure."""
    if not trial.error_file or not os.path.exists(trial.error_file):
        return ""
    text = Path(trial.error_file).read_text(errors="replace").rpartition("Failure # ")[2]
    return re.sub(r"\x1b\[[\d;]*m", "", text.partition("\n")[2]).strip()


def replay(scheduler: Any, metric: str, results: list[tuple[int, int, float]]) -> None:
    """Tell an early-stopping scheduler of earlier trials: their numbers, iterations and scores."""
    trials: dict[int, _PastTrial] = {}
    idle = SimpleNamespace(get_live_trials=list)
    for index, iteration, score in results:
        if index not in trials:
            trials[index] = _PastTrial(f"past-{index}")
            scheduler.on_trial_add(idle, trials[index])
        scheduler.on_trial_result(
            idle, trials[index], {"training_iteration": iteration, metric: score}
        )


class _PastTrial(NamedTuple):
    trial_id: str


def all_saved(trial: Trial) -> list[Saved]:
    return list(_manager(trial)._checkpoint_results)


def latest_saved(trial: Trial) -> Saved:
    """None if it has no checkpoint."""
    return _manager(trial).latest_checkpoint_result


def adopt(trial: Trial, checkpoint: tune.Checkpoint, result: Result) -> None:
    """Make this the checkpoint that the trial starts from."""
    _manager(trial).register_checkpoint(_TrainingResult(checkpoint, dict(result)))
    trial.run_metadata.invalidate_cache()


def copy_for(trial: Trial, checkpoint: tune.Checkpoint) -> tune.Checkpoint:
    """A copy in the trial's own folder, so that no trial ever depends on another's files."""
    filesystem: Any = checkpoint.filesystem
    target = f"{folder_of(trial)}/copied_{uuid.uuid4().hex[:8]}"
    if isinstance(filesystem, pyarrow.fs.LocalFileSystem):
        shutil.copytree(checkpoint.path, target, copy_function=_link_or_copy)
    else:
        for entry in filesystem.get_file_info(
            pyarrow.fs.FileSelector(checkpoint.path, False, True)
        ):
            if entry.is_file:
                path = target + entry.path.removeprefix(checkpoint.path.rstrip("/"))
                filesystem.create_dir(path.rpartition("/")[0])
                filesystem.copy_file(entry.path, path)
    return tune.Checkpoint(target, filesystem)


def forget(trial: Trial, saved: Saved) -> None:
    _manager(trial)._checkpoint_results.remove(saved)
    trial.run_metadata.invalidate_cache()


def folder_of(trial: Trial) -> str:
    trial.init_local_path()  # which gives the folder its name
    assert trial.storage is not None
    return str(trial.storage.trial_fs_path)


def filesystem_of(trial: Trial) -> Any:
    assert trial.storage is not None
    return trial.storage.storage_filesystem


def _link_or_copy(source: Any, target: Any) -> None:
    if os.path.basename(source).startswith("."):  # Tune's metadata, which is rewritten in place
        shutil.copyfile(source, target)
        return
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _manager(trial: Trial) -> Any:
    return trial.run_metadata.checkpoint_manager
