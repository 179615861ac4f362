"""Find whole checkpoints where the journal names missing or damaged ones.

That happens when trials/ is damaged or deleted, and in a folder that was copied while its sweep
ran, where the journal and trials/ are from different moments.
"""

import contextlib
import math
from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from distrain.checkpoint.format import State
from distrain.config import dotted, same, value_at
from distrain.constants import CHECKPOINT_FILE
from distrain.errors import CheckpointError
from distrain.metrics.best import sort_key
from distrain.sweeps.spec.repeats import SEED
from distrain.sweeps.store.folder import BEST, SweepFolder
from distrain.sweeps.store.history import ENDED, EpochRecord, TrialRecord, Values
from distrain.sweeps.store.recorder import as_json
from distrain.tuning.schedule import epochs_begun


class _Found(NamedTuple):
    """What a whole checkpoint says of itself."""

    checkpoint: str
    epoch: int  # its number in the sweep
    time: int
    stages: list[tuple[float, Values]]  # the searched values, from so many epochs or steps on
    trials: set[int]  # those with its seed and fold

    def is_of(self, epoch: EpochRecord) -> bool:
        """With the same seed and fold, the same values in each epoch give the same weights."""
        if epoch.trial not in self.trials:
            return False
        return self.epoch == epoch.number and all(
            same(self.values_in(earlier.time), earlier.values) for earlier in epoch.lineage()
        )

    def values_in(self, time: int) -> Values:
        return [values for start, values in self.stages if start < time][-1]


def best_file(folder: SweepFolder) -> Path | None:
    """The best whole checkpoint. If a better one is lost, the history in memory is told so."""
    epoch, file = _best_of_fit(folder) if folder.is_fit else _best_whole(folder)
    if epoch is None:
        return None
    if epoch is not folder.history.best:
        folder.history.add({"event": "best", "checkpoint": epoch.checkpoint})
    return folder.path / file if folder.is_fit else folder.path / file / CHECKPOINT_FILE


def no_weights(folder: SweepFolder) -> CheckpointError:
    place = folder.path if folder.is_fit else folder.path / "trials"
    return CheckpointError(
        f"No checkpoint of a scored epoch is whole, in {place} or in {folder.path / BEST}. "
        "Copy them again, or pass --resume if trials are unfinished."
    )


def prepare_resume(folder: SweepFolder) -> Iterator[str]:
    """Record where each trial goes on from instead. Yields a warning for each such trial."""
    history = folder.history
    best, place = _best_whole(folder)
    if best is not None and place != best.checkpoint:  # a copy is not kept for being the best
        _put_back(folder, place, best)
    for trial in history.trials:
        if trial.status in ENDED or not trial.checkpoint or _read(folder, trial.checkpoint):
            continue
        lost, found = trial.checkpoint, _furthest_whole(folder, trial)
        folder.record(
            "restore",
            trial=trial.index,
            epoch=found.epoch if found else 0,
            checkpoint=found and found.checkpoint,
            values=found.values_in(found.time) if found else trial.values,
        )
        instead = f"goes on from {history.length.unit} {found.time}" if found else "starts again"
        yield f"{folder.path / lost} is missing or damaged, so trial {trial.index} {instead}."
    if best is not history.best:
        folder.record("best", checkpoint=best and best.checkpoint)


def _best_of_fit(folder: SweepFolder) -> tuple[EpochRecord | None, str]:
    """fit logs a result before it saves it, so after a kill best.pt may be an earlier one's."""
    by_step = {epoch.metrics["global_step"]: epoch for epoch in folder.history.epochs}
    found = []
    for name in ("best.pt", f"{BEST}/{CHECKPOINT_FILE}", "last.pt"):
        with contextlib.suppress(CheckpointError, LookupError, TypeError):
            epoch = by_step[folder.read_checkpoint(name)["position"]["global_step"]]
            if epoch is folder.history.best:
                return epoch, name
            found += [(epoch, name)] * math.isfinite(epoch.value)
    mode = folder.manifest["mode"]
    return min(found, key=lambda pair: sort_key(pair[0].value, mode), default=(None, ""))


def _best_whole(folder: SweepFolder) -> tuple[EpochRecord | None, str]:
    history = folder.history
    if history.best is not None and _read(folder, history.best.checkpoint):
        return history.best, history.best.checkpoint
    # Copies must say which epoch they hold: best/ may be from an earlier moment of the sweep.
    named = {epoch.checkpoint for epoch in history.epochs}
    places = [BEST, *(t.checkpoint for t in history.trials if t.checkpoint not in named)]
    copies = [facts for place in places if place and (facts := _read(folder, place))]
    for epoch in (score.epoch for score in history.scores()):
        if _read(folder, epoch.checkpoint):
            return epoch, epoch.checkpoint
        if copy := next((copy for copy in copies if copy.is_of(epoch)), None):
            return epoch, copy.checkpoint
    return None, ""


def _furthest_whole(folder: SweepFolder, trial: TrialRecord) -> _Found | None:
    lineage = trial.latest.lineage() if trial.latest else []
    if exported := _read(folder, BEST):
        for epoch in filter(exported.is_of, lineage):
            if not _read(folder, epoch.checkpoint):
                _put_back(folder, BEST, epoch)
    places = {epoch.checkpoint for epoch in lineage}
    for own in {(folder.path / epoch.checkpoint).parent for epoch in trial.epochs}:
        places |= set(map(folder.relative, folder.checkpoints_in(own)))
    found = [facts for place in sorted(places) if (facts := _read(folder, place))]
    # A last epoch that the journal lacks is trained again, or the trial would have no final score.
    usable = [facts for facts in found if facts.epoch < folder.history.length.num_validations]
    return max(usable, key=lambda facts: facts.epoch, default=None)


def _put_back(folder: SweepFolder, place: str, epoch: EpochRecord) -> None:
    if folder.is_in_trials(folder.path / epoch.checkpoint):
        folder.copy(f"{place}/{CHECKPOINT_FILE}", f"{epoch.checkpoint}/{CHECKPOINT_FILE}")


def _read(folder: SweepFolder, place: str) -> _Found | None:
    keys = [tuple(facts["key"]) for facts in folder.manifest["space"]]
    try:
        state = folder.read_checkpoint(f"{place}/{CHECKPOINT_FILE}")
        length = folder.history.length
        clock = "global_step" if length.validate_every else "progress"
        stages = [
            (stage[clock], {dotted(k): as_json(value_at(stage["config"], k)) for k in keys})
            for stage in state.get("stages", [{clock: 0, "config": {}}])
        ]
        time = state["position"]["global_step"] if length.validate_every else epochs_begun(state)
        number = length.number_at(time)
        if length.validate_every and length.numbers:
            number = bisect_left(length.stops_as_given, state["position"]["global_batch"]) + 1
        return _Found(place, number, time, stages, _trials_of(folder, state))
    except (CheckpointError, LookupError, TypeError, AttributeError):  # or it is not a trainer's
        return None


def _trials_of(folder: SweepFolder, state: State) -> set[int]:
    history, config = folder.history, state["origin"]["config"] | {SEED[0]: state["seed"]}
    own = {f["name"]: as_json(value_at(config, tuple(f["key"]))) for f in folder.manifest["repeat"]}
    repeats = {index for index, values in enumerate(history.repeats) if same(values, own)}
    return {trial.index for trial in history.trials if trial.repeat in repeats}
