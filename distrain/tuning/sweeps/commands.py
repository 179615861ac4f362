"""What ``distrain tune``, ``train``, ``report`` and ``eval`` do.

Ray is imported only where it is used, since ``launcher="auto"`` takes it once it is imported.
"""

import contextlib
import json
import os
import secrets
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from distrain.checkpoint import PathLike
from distrain.config import Config, changed_keys, name_keys
from distrain.constants import CHECKPOINT_FILE
from distrain.errors import ArgumentError, DistrainError, RunError
from distrain.metrics.reduction import Result
from distrain.settings import check_count
from distrain.trainer import checked_settings
from distrain.tuning.schedule import Schedule
from distrain.tuning.sweeps import outputs, page, recorder, salvage, schedulers, single, space
from distrain.tuning.sweeps import spec as specs
from distrain.tuning.sweeps.entries import located
from distrain.tuning.sweeps.folder import SweepFolder
from distrain.tuning.sweeps.history import ENDED
from distrain.tuning.sweeps.spec import Spec
from distrain.tuning.sweeps.table import ProgressTable

_FIXED_KEYS = (
    "command",
    "config",
    "space",
    "scheduler",
    "metric",
    "mode",
    "samples",
    "epochs",
    "seed",
)


@dataclass(frozen=True)
class SweepResult:
    """The best epoch of any trial in a sweep.

    Attributes:
        folder: The sweep's folder.
        config: That epoch's whole config, as best/config.json holds it.
        value: Its value of the sweep's metric.
        metrics: All its numbers.
        trial: The trial's index, from 0.
        epoch: The epoch's number, from 1.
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


def sweep(
    file: PathLike | None = None,
    *,
    out: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    max_concurrent: int | None = None,
    address: str | None = None,
    **entries: Any,
) -> SweepResult:
    """Run a sweep, as ``distrain tune`` does, and return its best epoch.

    Args:
        file: A sweep file, in YAML or JSON. It may be left out if ``entries`` say all.
        out: The sweep's folder. Left out: runs/ and the file's name.
        resume: Go on with the run in ``out``, if there is one.
        overwrite: Replace the run in ``out``.
        max_concurrent: How many trials run at a time. Left out: as many as fit.
        address: A Ray cluster. Left out: the running Ray, ``RAY_ADDRESS``, or a private one.
        **entries: Keys of a sweep file, which override the file's. docs/sweeps.md lists them.

    Example::

        best = sweep(creators=parts, space={"lr": tune.loguniform(1e-4, 1e-1)}, samples=8)
    """
    job = Job(specs.load(file, entries), "tune", out, resume, overwrite)
    return job.tune(max_concurrent, address)


class Job:
    """Owns one sweep or single run, with its folder. Creating it checks all that needs no Ray."""

    def __init__(
        self, spec: Spec, command: str, out: PathLike | None, resume: bool, overwrite: bool
    ) -> None:
        self.folder = SweepFolder(Path("runs", spec.name) if out is None else out)
        self._flags = resume, overwrite
        self.folder.check_free(resume, overwrite)
        self._is_resumed = resume and self.folder.holds_run
        if command == "train":
            spec = replace(spec, space={}, samples=1, scheduler={"name": "none"})
        if self._is_resumed:
            self.folder.read()
        with spec.keywords() as (keywords, _):
            self._settings, seed = checked_settings(keywords), keywords.get("seed")
            if seed is None:
                seed = (
                    self.folder.manifest["seed"] if self._is_resumed else secrets.randbelow(2**31)
                )
            spec = replace(spec, seed=seed)
            self._drawn = space.draw(spec.space, keywords["config"], spec.samples, seed)
        self._spec, self._manifest = spec, _manifest(spec, command, self.folder.path)
        with located(spec.file):
            with located("space"):
                for config in self._drawn:
                    self._settings.checked_config(config)
            if command == "tune":
                from distrain.tuning.trainable import check_trial_settings

                with located("scheduler"):
                    schedulers.build(spec)
                with located("trainer"):
                    check_trial_settings(self._settings)
        if self._is_resumed:
            self._check_unchanged()

    def tune(self, max_concurrent: int | None, address: str | None) -> SweepResult:
        from distrain.runtime.launchers.ray.cluster import RayLease
        from distrain.tuning.sweeps.search import Search

        if max_concurrent is not None:
            check_count("max_concurrent", max_concurrent, 1)
        spec, settings = self._spec, self._settings
        with spec.keywords() as (keywords, after_epoch), contextlib.ExitStack() as stack:
            search = Search(spec, self.folder, self._drawn, settings)
            if not self._is_over():
                lease = RayLease(address, settings.num_reserved * settings.num_cpus_per_worker)
                stack.callback(lease.release)
                search.check_cluster()
            with self._running() as table:
                if not self._is_over():
                    with table:
                        search.run(keywords, after_epoch, max_concurrent, table)
        return self._result()

    def train(self, schedule: Schedule | None, address: str | None) -> SweepResult:
        with self._spec.keywords() as (keywords, after_epoch), contextlib.ExitStack() as stack:
            if address is not None:
                from distrain.runtime.launchers.ray.cluster import RayLease

                stack.callback(RayLease(address).release)
            with self._running() as table:
                if not self._is_over():
                    single.train(keywords, after_epoch, self.folder, schedule, table)
        return self._result()

    @contextlib.contextmanager
    def _running(self) -> Iterator[ProgressTable]:
        folder, is_new = self.folder, not self._is_resumed
        with folder.locked():
            folder.check_free(*self._flags)  # again, under the lock
            if is_new:
                folder.begin(self._manifest)
                self._is_resumed = True
            else:
                folder.read()
                folder.drop_partial_line()
            table = ProgressTable(folder)
            try:
                if not folder.history.trials:
                    values = [recorder.values_of(self._spec, config) for config in self._drawn]
                    folder.record("trials", values=values)
                if not is_new and not self._is_over():
                    for line in salvage.prepare_resume(folder):
                        table.print(f"warning: {line}")
                    folder.delete_leftovers()
                yield table
            except BaseException:
                with contextlib.suppress(DistrainError):  # which would hide the first error
                    self._finish(table, is_new)
                raise
            self._finish(table, is_new)

    def _finish(self, table: ProgressTable, is_new: bool) -> None:
        if any(trial.epochs or trial.cause for trial in self.folder.history.trials):
            self.folder.drop_replaced()
            _write_results(self.folder, table)
        elif is_new:  # a run that fails at once must not destroy the one that it replaces
            self.folder.undo_begin()

    def _is_over(self) -> bool:
        trials = self.folder.history.trials if self._is_resumed else []
        return bool(trials) and all(trial.status in ENDED for trial in trials)

    def _check_unchanged(self) -> None:
        old, new = ({k: m[k] for k in _FIXED_KEYS} for m in (self.folder.manifest, self._manifest))
        if changed := changed_keys(old, new):
            raise ArgumentError(
                f"Cannot resume {self.folder.path}: it began with another {name_keys(changed)}. "
                "Give the same file and flags as then; sweep.json lists the values."
            )

    def _result(self) -> SweepResult:
        folder, history = self.folder, self.folder.history
        failures = {t.index: t.cause for t in history.trials if t.status == "failed"}
        if any(trial.status == "unfinished" for trial in history.trials):
            raise KeyboardInterrupt  # Tune or fit has caught the original, to shut down cleanly
        if len(failures) == len(history.trials):
            raise RunError(f"All trials in {folder.path} have failed. The first: {failures[0]}")
        if (best := history.best) is None:
            raise RunError(f"No trial in {folder.path} has a finite {self._spec.metric}.")
        config = json.loads((folder.path / "best/config.json").read_bytes())
        return SweepResult(
            folder.path, config, best.value, best.metrics, best.trial, best.number, failures
        )


def report(path: PathLike) -> None:
    folder = SweepFolder(path)
    folder.read()
    _write_results(folder, ProgressTable(folder))


def evaluate(path: PathLike, changes: list[tuple[str, Any]]) -> Result:
    folder = SweepFolder(path)
    folder.read()
    manifest = folder.manifest
    if (folder.history.best or folder.history.lost_best) is None:
        raise RunError(f"No trial in {folder.path} has a finite {manifest['metric']} so far.")
    if manifest["creators"] is None:
        raise ArgumentError(
            f"The creators of {folder.path} were given from Python. Build a trainer from them, "
            "and load best/checkpoint.pt."
        )
    places = [folder.path / place for place in manifest["directories"]]
    directory = next((place for place in places if place.is_dir()), None)
    if directory is None:
        raise ArgumentError(f"{places[0]}, where the sweep's creators were, does not exist.")
    spec = specs.load(None, {"creators": manifest["creators"], "trainer": manifest["trainer"]})
    if (saved := salvage.best_file(folder)) is None:
        raise salvage.no_weights(folder)
    for line in page.warnings_of(folder.history) if folder.history.lost_best else ():
        print(f"warning: {line}", file=sys.stderr)
    with replace(spec, directory=directory.resolve()).keywords() as (keywords, _):
        return single.evaluate(keywords, saved, changes)


def _write_results(folder: SweepFolder, table: ProgressTable) -> None:
    outputs.write_all(folder)
    if folder.manifest["command"] == "tune":
        table.show_ranking()
    for trial in folder.history.trials:
        if trial.status == "failed":
            table.show_failure(trial)
    for line in page.warnings_of(folder.history):
        table.print(f"warning: {line}")
    table.print(page.summary(folder.manifest, folder.history))
    table.print(f"Report: {folder.path / 'report.html'}")


def _manifest(spec: Spec, command: str, out: Path) -> dict[str, Any]:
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
            "name": spec.name,
            "creators": os.fspath(creators) if is_named else None,
            # The relative path still works if the project is moved with its runs.
            "directories": [str(spec.directory), os.path.relpath(spec.directory, out)],
            "space": space.describe(spec.space),
            "trainer": plain,
            **{key: getattr(spec, key) for key in _FIXED_KEYS if key not in ("command", "space")},
        }
    )
    return manifest
