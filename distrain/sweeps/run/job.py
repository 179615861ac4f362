"""One sweep or single run, from its checks to its results.

Ray is imported only where it is used, since ``launcher="auto"`` takes it once it is imported.
"""

import contextlib
import json
import os
import secrets
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from distrain.checkpoint import PathLike
from distrain.config import Config
from distrain.constants import CHECKPOINT_FILE
from distrain.errors import DistrainError, RunError
from distrain.metrics.reduction import Result
from distrain.sweeps.report import outputs
from distrain.sweeps.report.table import ProgressTable, TimeLeft
from distrain.sweeps.run import single
from distrain.sweeps.spec import schedulers, searchers, space
from distrain.sweeps.spec.entries import located
from distrain.sweeps.spec.file import Spec
from distrain.sweeps.store import extension, migration, recorder, salvage
from distrain.sweeps.store.folder import SweepFolder
from distrain.trainer import checked_settings
from distrain.tuning.schedule import Schedule

_STORED_KEYS = ("config", "scheduler", "metric", "mode", "samples", "seed", "columns")


@dataclass(frozen=True)
class SweepResult:
    """The best epoch of any trial in a sweep.

    Attributes:
        folder: The sweep's folder.
        config: That epoch's whole config, as best/config.json holds it.
        value: Its value of the sweep's metric.
        metrics: All its numbers, with ``global_step``.
        trial: The trial's index, from 0.
        epoch: The epoch's number, from 1. In a sweep that counts steps, the validation's.
        failures: The cause of each failed trial, by index.
    """

    folder: Path
    config: Config
    value: float
    metrics: Result
    trial: int
    epoch: int
    failures: dict[int, str]

    @property
    def checkpoint(self) -> Path:
        """That epoch's checkpoint, for ``TorchTrainer.load``."""
        return self.folder / "best" / CHECKPOINT_FILE


class Job:
    """Owns one sweep or single run, with its folder. Creating it checks all that needs no Ray.

    ``spare_seed`` is used if neither the sweep nor its folder has a seed.
    """

    def __init__(
        self,
        spec: Spec,
        command: str,
        out: PathLike | None,
        resume: bool,
        overwrite: bool,
        spare_seed: int | None = None,
    ) -> None:
        folder = self.folder = SweepFolder(Path("runs", spec.name) if out is None else out)
        self._command, self._flags = command, (resume, overwrite)
        folder.check_free(resume, overwrite, command)
        self._is_resumed = resume and folder.holds_run
        if command == "train":
            alone: dict[str, Any] = {"scheduler": {"name": "none"}, "searcher": {"name": "random"}}
            spec = replace(spec, space={}, samples=1, **alone)
        if self._is_resumed:
            folder.read()
            length = folder.history.length
            every = spec.validate_every or length.validate_every
            spec = replace(spec, earlier_ends=length.ends, validate_every=every)
            spare_seed = folder.manifest["seed"]
        with spec.keywords() as (keywords, _):
            self.settings = checked_settings(keywords)
            seeds = keywords.get("seed"), spare_seed, secrets.randbelow(2**31)
            spec = replace(spec, seed=(seed := next(s for s in seeds if s is not None)))
            self._drawn = space.draw(spec.space, keywords["config"], spec.samples, seed)
        if self._is_resumed and spec.step_numbers is None:
            numbers = migration.step_numbers(folder, self.settings.accumulate_batches)
            spec = replace(spec, step_numbers=numbers)
        self.spec, self._manifest = spec, _manifest(spec, command, folder.path)
        with located(spec.file):
            with located("space"):
                for config in self._drawn:
                    self.settings.checked_config(config)
            if command == "tune":
                from distrain.tuning.trainable import check_trial_settings

                with located("scheduler"):
                    schedulers.build(spec)
                with located("searcher"):
                    searchers.check(spec)
                with located("trainer"):
                    check_trial_settings(self.settings)
        self._extension = extension.plan(folder, spec, self._manifest) if self._is_resumed else None

    @property
    def has_work(self) -> bool:
        return not (self._is_resumed and self._extension is None and self.folder.history.is_over)

    @property
    def num_epochs_left(self) -> int:
        """Before it runs. What an extension adds is counted as if no trial had been stopped."""
        if self._is_resumed and self._extension is None:
            return self.folder.history.num_epochs_left
        done = sum(t.num_epochs for t in self.folder.history.trials) if self._is_resumed else 0
        return self.spec.num_trials * self.spec.length.num_validations - done

    def tune(self, max_concurrent: int | None, time_left: TimeLeft) -> SweepResult:
        """Ray must be running, if it has work."""
        from distrain.sweeps.run.search import Search

        with self.spec.keywords() as (keywords, after_epoch):
            search = Search(self.spec, self.folder, self._drawn, self.settings)
            if self.has_work:
                search.check_cluster()
            with self._running(keywords, time_left) as table:
                if self.has_work:
                    with table:
                        search.run(keywords, after_epoch, max_concurrent, table)
        return result_of(self.folder)

    def train(self, schedule: Schedule | None) -> SweepResult:
        with self.spec.keywords() as (keywords, after_epoch), self._running(keywords, TimeLeft()):
            if self.has_work:
                single.train(self.spec, keywords, after_epoch, self.folder, schedule)
        return result_of(self.folder)

    @contextlib.contextmanager
    def _running(self, keywords: dict[str, Any], time_left: TimeLeft) -> Iterator[ProgressTable]:
        folder, is_new = self.folder, not self._is_resumed
        with folder.locked():
            folder.check_free(*self._flags, self._command)  # again, under the lock
            if is_new:
                folder.begin(self._manifest | {"run_id": uuid.uuid4().hex})
                self._is_resumed = True
            else:
                folder.read()
                folder.drop_partial_line()
            table = ProgressTable(folder, time_left)
            try:
                if not is_new and self.has_work:
                    self._prepare_resume(table)
                known = len(folder.history.trials)
                if searchers.is_random(self.spec) and (drawn := self._drawn[known:]):
                    values = [recorder.values_of(self.spec, config) for config in drawn]
                    folder.record("trials", values=values)
                yield table
            except BaseException:
                with contextlib.suppress(DistrainError):  # which would hide the first error
                    self._finish(table, keywords, is_new)
                raise
            self._finish(table, keywords, is_new)

    def _prepare_resume(self, table: ProgressTable) -> None:
        folder, warnings = self.folder, list[str]()
        if self._command == "train" and not folder.is_fit:
            warnings += single.migrate(folder)
        numbers = self.spec.step_numbers
        if numbers is not None and migration.is_due(folder, numbers.accumulate_batches):
            migration.renumber_results(folder, numbers)
            folder.update_manifest(self._manifest)
            migration.renumber_boards(folder)
        else:
            folder.update_manifest(self._manifest)
        # Again, since another process may have gone on with the folder after the checks.
        if added := extension.plan(folder, self.spec, self._manifest):
            folder.record("extend", **added)
        self._extension = None
        if not folder.is_fit:
            warnings += salvage.prepare_resume(folder)
            folder.delete_leftovers()
        if numbers is not None and self.spec.steps:
            last = folder.history.length.stops[-1]
            table.print(f"In this folder `steps` counts batches, so it ends at step {last}.")
        for line in warnings:
            table.print(f"warning: {line}")

    def _finish(self, table: ProgressTable, keywords: dict[str, Any], is_new: bool) -> None:
        folder = self.folder
        if folder.is_fit:
            folder.read()
        if any(trial.epochs or trial.cause for trial in folder.history.trials):
            folder.drop_replaced()
            table.show_results(outputs.write_all(folder, keywords))
        elif is_new and not single.has_saved_steps(folder):
            folder.undo_begin()  # a run that fails at once must not destroy the one it replaces


def result_of(folder: SweepFolder) -> SweepResult:
    if folder.history.num_epochs_left:
        raise KeyboardInterrupt  # Tune or fit has caught the original, to shut down cleanly
    return best_of(folder)


def best_of(folder: SweepFolder) -> SweepResult:
    history = folder.history
    failures = {t.index: t.cause for t in history.trials if t.status == "failed"}
    if failures and len(failures) == len(history.trials):
        raise RunError(f"All trials in {folder.path} have failed. The first: {failures[0]}")
    if (best := history.best) is None:
        raise RunError(f"No trial in {folder.path} has a finite {folder.manifest['metric']}.")
    config = json.loads((folder.path / "best/config.json").read_bytes())
    return SweepResult(
        folder.path, config, best.value, best.metrics, best.trial, best.number, failures
    )


def _manifest(spec: Spec, command: str, out: Path) -> dict[str, Any]:
    """``loggers`` stay out of it, since a tracking address may hold a password."""
    creators = spec.creators.__name__ if isinstance(spec.creators, ModuleType) else spec.creators
    is_named = isinstance(creators, str | os.PathLike) and creators != "__main__"
    plain = {
        key: value
        for key, value in spec.trainer.items()
        if not callable(value) and key != "scaling_config"
    }
    manifest: dict[str, Any] = recorder.as_json(
        {
            "command": command,
            "name": spec.title,
            "creators": os.fspath(creators) if is_named else None,
            # The relative path still works if the project is moved with its runs.
            "directories": [str(spec.directory), os.path.relpath(spec.directory, out)],
            "space": space.describe(spec.space),
            "trainer": plain,
            "searcher": {k: v for k, v in spec.searcher.items() if k != "instance"},
            "epochs": spec.epochs,
            "steps": spec.steps,
            "validate_every": spec.length.validate_every,
            "step_numbers": spec.step_numbers and asdict(spec.step_numbers),
            **{key: getattr(spec, key) for key in _STORED_KEYS},
        }
    )
    return manifest
