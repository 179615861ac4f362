"""The checkpoint folders of Tune's trials: copying, deleting, and finding them after a crash."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Collection, Sequence
from typing import Any

import pyarrow.fs
from ray import tune
from ray.tune.experiment import Trial

from distrain.metrics.reduction import Result
from distrain.tuning import restart
from distrain.tuning._tune_internals import CheckpointRegistry
from distrain.tuning.checkpoint_retention import needed_checkpoints

_COUNTERS = ("training_iteration", "time_total_s", "timesteps_total", "progress")
_METADATA_KEY = "distrain_counters"
_RESULT_LOGS = ("result.json", "progress.csv")
_CHUNK_BYTES = 2**24


def start_from_copy(
    trial: Trial, checkpoint: tune.Checkpoint, result: Result, kept: float | None = None
) -> None:
    """Copy it into the trial's own folder, so that no trial depends on another's files.

    With ``kept``, the trial restarts and keeps only that share of what the checkpoint has learned.
    """
    registry = CheckpointRegistry(trial)
    filesystem: Any = checkpoint.filesystem
    target = f"{registry.folder}/copied_{uuid.uuid4().hex[:8]}"
    if isinstance(filesystem, pyarrow.fs.LocalFileSystem):
        shutil.copytree(checkpoint.path, target, copy_function=_link_or_copy)
    else:
        selector = pyarrow.fs.FileSelector(checkpoint.path, recursive=True)
        # Tune's hidden metadata goes last, since recover_latest takes it to mean a whole copy.
        entries = sorted(filesystem.get_file_info(selector), key=lambda e: e.base_name[0] == ".")
        for entry in entries:
            if entry.is_file:
                path = target + entry.path.removeprefix(checkpoint.path.rstrip("/"))
                filesystem.create_dir(path.rpartition("/")[0])
                _copy_object(filesystem, entry.path, path)
    if kept is not None:
        with filesystem.open_output_stream(f"{target}/{restart.REQUEST_FILE}") as file:
            file.write(restart.request(kept))
    registry.add(tune.Checkpoint(target, filesystem), result)


def store_result_logs(trial: Trial) -> None:
    """When a trial gets its turn again, Tune replaces these files by the storage's older copies."""
    registry = CheckpointRegistry(trial)
    for name in _RESULT_LOGS:
        if os.path.exists(path := f"{trial.local_path}/{name}"):
            registry.filesystem.create_dir(registry.folder)
            with (
                open(path, "rb") as reader,
                registry.filesystem.open_output_stream(f"{registry.folder}/{name}") as writer,
            ):
                shutil.copyfileobj(reader, writer, _CHUNK_BYTES)


def results_of(trial: Trial) -> list[Result]:
    """Those in Tune's result.json, and those that it knows beside that, in their order."""
    registry, found = CheckpointRegistry(trial), []
    try:
        with registry.filesystem.open_input_stream(f"{registry.folder}/result.json") as file:
            found = [json.loads(line) for line in file.read().split(b"\n")[:-1] if line.strip()]
    except FileNotFoundError:  # its loggers were turned off
        pass
    known = [saved.metrics for saved in registry.all] + [trial.last_result]
    own = [r for r in known if r.get("trial_id") == trial.trial_id and "training_iteration" in r]
    logged = {result["training_iteration"] for result in found}
    extra = {r["training_iteration"]: r for r in own if r["training_iteration"] not in logged}
    return sorted([*found, *extra.values()], key=lambda result: result.get("timestamp", 0))


def delete_unneeded(
    trials: Sequence[Trial], score_of: Callable[[Result], float], given_up: Collection[Trial] = ()
) -> None:
    """All but the best, and the latest of each trial that is not ``given_up``."""
    registries = {trial: CheckpointRegistry(trial) for trial in trials}
    # A copy carries its donor's result, and the donor keeps the original.
    scores = {
        saved.checkpoint.path: score_of(saved.metrics)
        for trial, registry in registries.items()
        for saved in registry.all
        if saved.metrics.get("trial_id", trial.trial_id) == trial.trial_id
    }
    latest = {registry: registry.latest for registry in registries.values() if registry.latest}
    going_on = [registries[trial].latest for trial in trials if trial not in given_up]
    needed = needed_checkpoints((s.checkpoint.path for s in going_on if s), scores, "max")
    for registry, newest in latest.items():
        for saved in registry.all:
            if saved.checkpoint.path not in needed:
                # For recover_latest, should Tune's stored state still name the deleted one.
                counters = {n: newest.metrics[n] for n in _COUNTERS if n in newest.metrics}
                if newest.checkpoint.path in needed:
                    newest.checkpoint.update_metadata({_METADATA_KEY: counters})
                registry.remove(saved)
                with contextlib.suppress(FileNotFoundError):
                    saved.checkpoint.filesystem.delete_dir(saved.checkpoint.path)


def recover_latest(trial: Trial) -> None:
    """Tune restores from a state that is seconds old, and may name checkpoints since deleted."""
    registry = CheckpointRegistry(trial)
    filesystem = registry.filesystem
    entries = filesystem.get_file_info(pyarrow.fs.FileSelector(registry.folder, True))
    names = ("checkpoint_", "copied_")
    stored = [tune.Checkpoint(e.path, filesystem) for e in entries if e.base_name.startswith(names)]
    for saved in registry.all:
        if not _exists(saved.checkpoint):
            registry.remove(saved)
    registered, latest = {saved.checkpoint.path for saved in registry.all}, registry.latest
    labelled = []
    for checkpoint in stored:
        with contextlib.suppress(OSError, ValueError, KeyError):  # partly written
            labelled.append((checkpoint.get_metadata()[_METADATA_KEY], checkpoint))
    if labelled and (latest is None or latest.checkpoint.path not in registered):
        counters, checkpoint = max(labelled, key=lambda item: item[0]["training_iteration"])
        start_from_copy(trial, checkpoint, counters)
    # The trial numbers its next checkpoints from the old state. It would write into these
    # files, and so into every copy that is a hard link to them.
    for checkpoint in stored:
        if checkpoint.path not in registered:
            filesystem.delete_dir(checkpoint.path)


def _exists(checkpoint: Any) -> bool:
    kind = checkpoint.filesystem.get_file_info(checkpoint.path).type
    return bool(kind != pyarrow.fs.FileType.NotFound)


def _copy_object(filesystem: Any, source: str, target: str) -> None:
    """Inside the store if it allows that, and otherwise through this process.

    S3 copies at most 5 GB in one call, and stores like it have limits of their own.
    """
    try:
        filesystem.copy_file(source, target)
    except OSError:
        with (
            filesystem.open_input_stream(source, compression=None) as reader,
            filesystem.open_output_stream(target, compression=None) as writer,
        ):
            shutil.copyfileobj(reader, writer, _CHUNK_BYTES)


def _link_or_copy(source: Any, target: Any) -> None:
    name = os.path.basename(source)
    if not name.startswith(".") and name != restart.REQUEST_FILE:  # those are rewritten in place
        with contextlib.suppress(OSError):
            os.link(source, target)
            return
    shutil.copyfile(source, target)
