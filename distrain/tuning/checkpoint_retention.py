"""Delete the checkpoints that no trial needs, and find the newest again after a crash."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow.fs
from ray import tune
from ray.tune.experiment import Trial

from distrain.metrics.reduction import Result
from distrain.tuning import _tune_internals

_COUNTERS = ("training_iteration", "time_total_s", "timesteps_total", "progress")
_LABEL = "distrain_counters"


def delete_unneeded(trials: Sequence[Trial], score: Callable[[Result], float]) -> None:
    """Keep each trial's latest checkpoint, and the best of all."""
    held = [(trial, saved) for trial in trials for saved in _tune_internals.all_saved(trial)]
    # A copy holds the result of its donor, who keeps the original.
    scores = {
        saved: score(saved.metrics)
        for trial, saved in held
        if saved.metrics.get("trial_id", trial.trial_id) == trial.trial_id
    }
    ranked = [saved for saved, value in scores.items() if math.isfinite(value)]
    best = max(ranked, key=scores.__getitem__, default=None)
    for trial, saved in held:
        latest = _tune_internals.latest_saved(trial)
        if latest is None or saved is best or saved.checkpoint.path == latest.checkpoint.path:
            continue
        counters = {name: latest.metrics[name] for name in _COUNTERS if name in latest.metrics}
        latest.checkpoint.update_metadata({_LABEL: counters})
        _tune_internals.forget(trial, saved)
        with contextlib.suppress(FileNotFoundError):
            saved.checkpoint.filesystem.delete_dir(saved.checkpoint.path)


def catch_up(trial: Trial) -> None:
    """Tune restores from a record that is seconds old, and may name deleted checkpoints."""
    filesystem = _tune_internals.filesystem_of(trial)
    entries = filesystem.get_file_info(
        pyarrow.fs.FileSelector(_tune_internals.folder_of(trial), True)
    )
    names = ("checkpoint_", "copied_")
    stored = [tune.Checkpoint(e.path, filesystem) for e in entries if e.base_name.startswith(names)]
    for saved in _tune_internals.all_saved(trial):
        if not _exists(saved.checkpoint):
            _tune_internals.forget(trial, saved)
    recorded = {saved.checkpoint.path for saved in _tune_internals.all_saved(trial)}
    latest = _tune_internals.latest_saved(trial)
    labelled = []
    for checkpoint in stored:
        with contextlib.suppress(OSError, ValueError, KeyError):  # half a checkpoint
            labelled.append((checkpoint.get_metadata()[_LABEL], checkpoint))
    if labelled and (latest is None or latest.checkpoint.path not in recorded):
        counters, checkpoint = max(labelled, key=lambda item: item[0]["training_iteration"])
        _tune_internals.adopt(trial, _tune_internals.copy_for(trial, checkpoint), counters)
    # The trial numbers its next checkpoints from the old record. It would write into these
    # files, and so into every copy that is a link to them.
    for checkpoint in stored:
        if checkpoint.path not in recorded:
            filesystem.delete_dir(checkpoint.path)


def _exists(checkpoint: Any) -> bool:
    kind = checkpoint.filesystem.get_file_info(checkpoint.path).type
    return bool(kind != pyarrow.fs.FileType.NotFound)
