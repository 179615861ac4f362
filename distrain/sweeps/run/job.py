"""One sweep or single run, from its checks to its results.

Ray is imported only where it is used, since ``launcher="auto"`` takes it once it is imported.
"""

import contextlib
import os
import secrets
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from distrain.checkpoint import PathLike
from distrain.config import MISSING, merge, value_at, with_values
from distrain.errors import ArgumentError, CheckpointError, DistrainError
from distrain.sweeps.report import outputs
from distrain.sweeps.report.result import SweepResult, result_of
from distrain.sweeps.report.table import ProgressTable, TimeLeft
from distrain.sweeps.run import single
from distrain.sweeps.run.deadline import Deadline
from distrain.sweeps.spec import repeats, schedulers, searchers, space
from distrain.sweeps.spec.entries import located
from distrain.sweeps.spec.file import Spec
from distrain.sweeps.store import extension, migration, recorder, replacement, salvage, start
from distrain.sweeps.store.folder import SweepFolder
from distrain.trainer import checked_settings
from distrain.tuning.schedule import Schedule

_STORED_KEYS = (
    "config",
    "scheduler",
    "metric",
    "mode",
    "samples",
    "seed",
    "columns",
    "finalists",
    "early_stopping",
    "start_from",
    "start",
    "start_mark",
    "promotes",
)


class Job:
    """Owns one sweep or single run, with its folder. Creating it checks all that needs no Ray.

    ``spare_seed`` is used if neither the sweep nor its folder has a seed. While it has yet to
    replace an earlier run, its ``folder`` is not its home but one inside that. ``sibling`` is the
    manifest of a sweep that has begun in the same for_each, whose rules this one keeps to.
    """

    def __init__(
        self,
        spec: Spec,
        command: str,
        out: PathLike | None,
        resume: bool,
        overwrite: bool,
        spare_seed: int | None = None,
        sibling: dict[str, Any] | None = None,
    ) -> None:
        home = self._home = replacement.settled(Path("runs", spec.name) if out is None else out)
        self._command, self._flags, self._sibling = command, (resume, overwrite), sibling
        home.check_free(resume, overwrite, command)
        self._is_resumed = resume and home.holds_run
        if command == "train":
            spec = _without_search(spec)
        successor = replacement.successor_of(home)
        if not (self._is_resumed and successor.holds_run):
            self._check(spec, successor if home.holds_run and overwrite else home, spare_seed)
            return
        try:
            self._check(spec, successor, spare_seed)
        except ArgumentError as refusal:  # the settings may be those of the earlier run
            try:
                self._check(spec, home, spare_seed)
            except ArgumentError:
                raise refusal from refusal.__cause__

    def _check(self, spec: Spec, folder: SweepFolder, spare_seed: int | None) -> None:
        self.folder, command = folder, self._command
        if self._is_resumed:
            folder.read()
            length = folder.history.length
            every = spec.validate_every or length.validate_every
            spec = replace(
                spec,
                earlier_ends=length.ends,
                validate_every=every,
                start=length.start,
                start_mark=folder.manifest["start_mark"],
                promotes=folder.manifest["promotes"],
            )
            spare_seed = folder.manifest["seed"]
        with spec.keywords() as (keywords, _):
            self.settings = checked_settings(keywords)
            seeds = keywords.get("seed"), spare_seed, secrets.randbelow(2**31)
            spec = replace(spec, seed=(seed := next(s for s in seeds if s is not None)))
            self._drawn = space.draw(spec.space, keywords["config"], spec.samples, seed)
        if not self._is_resumed:
            spec = self._checked_as_new(spec)
        elif spec.step_numbers is None:
            numbers = migration.step_numbers(folder, self.settings.accumulate_batches)
            spec = replace(spec, step_numbers=numbers)
        self.spec, self._manifest = spec, _manifest(spec, command, self._home.path)
        with located(spec.file):
            with located("space"):
                for config in self._drawn:
                    self.settings.checked_config(config)
            with located("repeat"):
                for values in repeats.combinations(spec.repeat):
                    self.settings.checked_config(with_values({}, values))
            if command == "tune":
                from distrain.tuning.trainable import check_trial_settings

                with located("scheduler"):
                    schedulers.check_combinations(spec)
                    schedulers.build(spec)
                with located("searcher"):
                    searchers.check(spec)
                with located("trainer"):
                    check_trial_settings(self.settings)
        self._extension = extension.plan(folder, spec, self._manifest) if self._is_resumed else None

    def _checked_as_new(self, spec: Spec) -> Spec:
        if self._sibling is not None:
            spec = replace(spec, promotes=self._sibling["promotes"])
        with located(spec.file):
            if spec.promotes:  # which a for_each of an earlier release does not
                with located("space"):
                    repeats.refuse_searched_luck(spec.space)
            if spec.start_from is None:
                return spec
            with located("start_from"):
                return start.measured(spec, self.settings.accumulate_batches)

    @property
    def has_work(self) -> bool:
        if not self._is_resumed or self._extension is not None:
            return True
        history = self.folder.history
        # A kill may have come between an extension and the record of its new trials.
        lacks_trials = searchers.is_random(self.spec) and len(history.configs) < len(self._drawn)
        return lacks_trials or not history.is_over

    @property
    def num_epochs_left(self) -> int:
        """Before it runs. What an extension adds is counted as if no trial had been stopped."""
        if self._is_resumed and self._extension is None:
            return self.folder.history.num_epochs_left
        done = sum(t.num_epochs for t in self.folder.history.trials) if self._is_resumed else 0
        return self.spec.num_trials * self.spec.length.num_validations - done

    def tune(
        self, max_concurrent: int | None, time_left: TimeLeft, began: float | None = None
    ) -> SweepResult:
        """Ray must be running, if it has work. ``time_limit`` counts from ``began``."""
        from distrain.sweeps.run.search import Search

        spec, began = self.spec, began or time.monotonic()
        with spec.creators_loaded() as (keywords, after_epoch, test_creator):
            search = Search(spec, self.folder, self._drawn, self.settings)
            if self.has_work:
                search.check_cluster()
            with self._running(keywords, time_left) as table:
                if self.has_work:
                    start.keep_copy(self.folder, spec, self.settings.accumulate_batches)
                    has_test = test_creator is not None
                    deadline = Deadline(self.folder.history, spec.time_limit, began, has_test)
                    with table:
                        search.run(keywords, after_epoch, max_concurrent, table, deadline)
                self._test(keywords, test_creator)
        return result_of(self.folder)

    def train(self, schedule: Schedule | None) -> SweepResult:
        with (
            self.spec.creators_loaded() as (keywords, after_epoch, test_creator),
            self._running(keywords, TimeLeft()),
        ):
            if self.has_work:
                single.train(self.spec, keywords, after_epoch, self.folder, schedule)
                self.folder.read()
            if self.folder.history.num_epochs_left:
                raise KeyboardInterrupt  # fit has caught the original, to shut down cleanly
            self._test(keywords, test_creator)
        return result_of(self.folder)

    @contextlib.contextmanager
    def _running(self, keywords: dict[str, Any], time_left: TimeLeft) -> Iterator[ProgressTable]:
        folder, is_new = self.folder, not self._is_resumed
        with self._locked():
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
                known = len(folder.history.configs)
                if searchers.is_random(self.spec) and (drawn := self._drawn[known:]):
                    values = [recorder.values_of(self.spec, config) for config in drawn]
                    folder.record("trials", values=values)
                yield table
            except BaseException:
                with contextlib.suppress(DistrainError):  # which would hide the first error
                    self._finish(table, keywords, is_new)
                raise
            self._finish(table, keywords, is_new)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        home, folder = self._home, self.folder
        with home.locked():
            home.check_free(*self._flags, self._command)  # again, under the lock
            if not self._is_resumed and home.holds_run:
                if folder is home:  # it has come since the checks
                    raise ArgumentError(f"Another sweep has begun in {home.path}.")
                self._make_room()
            with contextlib.nullcontext() if folder is home else folder.locked():
                yield

    def _make_room(self) -> None:
        """An overwrite that was killed may have left a result, which this one must outdo too."""
        earlier = replacement.successor_of(self._home)
        with contextlib.suppress(ArgumentError, CheckpointError):  # there is none, or it is damaged
            earlier.read()
            if earlier.history.best is not None:
                outputs.write_all(earlier, keywords=None)
                replacement.take_over(self._home)
        with self._home.writing(replacement.NEW):
            replacement.discard_successor(self._home)

    def _test(self, keywords: dict[str, Any], test_creator: Any) -> None:
        """Each winner once. A resumed sweep may find another."""
        history = self.folder.history
        if test_creator is None or (saved := salvage.best_file(self.folder)) is None:
            return
        if (best := history.best) is None or history.test_metrics is not None:
            return
        drawn = self._drawn[history.trials[best.trial].config]
        config = merge(keywords["config"], recorder.config_from(self.spec, best.values, drawn))
        metrics = single.score_on_test(keywords | {"config": config}, saved, test_creator)
        self.folder.record("test", checkpoint=best.checkpoint, metrics=metrics)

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
        home, folder = self._home, self.folder
        if folder.is_fit:
            folder.read()
        if any(trial.epochs or trial.cause for trial in folder.history.trials):
            warnings = outputs.write_all(folder, keywords)
            if folder is not home and folder.history.best is not None:
                replacement.take_over(home)
                self.folder, table = home, ProgressTable(home, TimeLeft())
                table.print(f"This run has replaced the earlier one in {home.path}.")
            table.show_results(warnings)
        elif is_new and not single.has_saved_steps(folder):  # so the mended command needs no flag
            with folder.writing(""):
                home.clear(home.manifest) if folder is home else replacement.discard_successor(home)
        if self.folder is not home:
            table.print(f"The earlier run stays in {home.path}, since this one has no result.")


def _without_search(spec: Spec) -> Spec:
    """For ``train``. Creators that read a repeat's key get its first value, if config has none."""
    first = {
        key: values[0]
        for key, values in spec.repeat.items()
        if key != repeats.SEED and value_at(spec.config, key, MISSING) is MISSING
    }
    return replace(
        spec,
        config=with_values(spec.config, first),
        space={},
        samples=1,
        scheduler={"name": "none"},
        searcher={"name": "random"},
        repeat={},
        finalists=None,
        time_limit=None,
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
            "repeat": repeats.describe(spec.repeat),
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
