"""The checkpoints of one ``fit``, in a local folder or at a URL. docs/fit.md has the layout."""

import contextlib
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fsspec.implementations.local import LocalFileSystem

from distrain import checkpoint
from distrain.checkpoint import PathLike, folder
from distrain.checkpoint.atomic import resolve_url
from distrain.checkpoint.claim import Claim
from distrain.checkpoint.format import check_format
from distrain.checkpoint.lock import locked
from distrain.checkpoint.migration import StepNumbers, counts_batches, migrated
from distrain.checkpoint.storage import StoreError, names_in
from distrain.errors import ArgumentError, CheckpointError, RunError
from distrain.fit import migration
from distrain.fit.history import History
from distrain.fit.log_files import (
    METRICS_FILE,
    SCALARS_FILE,
    LocalLogFiles,
    LogFiles,
    RemoteLogFiles,
)
from distrain.fit.options import FitOptions
from distrain.metrics.best import BestMetric, sort_key
from distrain.metrics.reduction import Result

_BEST_STEP = re.compile(r"best-step-(\d+)\.pt")


class SavedBest(NamedTuple):
    """The best checkpoints in a folder. After a kill or a lost save, the history cannot tell."""

    row: Result  # the result that earned best.pt, or an empty one
    steps: frozenset[int] = frozenset()  # those with a file of their own


class BestCheckpoints:
    """Decides which results get a checkpoint: best.pt, and a file for each of the best few."""

    def __init__(self, options: FitOptions, history: Sequence[Result], saved: SavedBest) -> None:
        self._options, self._earlier, self._saved = options, list(history), saved
        self._best: BestMetric | None = None  # made once a result shows which metrics there are
        self._ranking: list[tuple[float, int]] = []  # sort key and step
        self._outranked: list[str] = []
        self.summary = ""

    def update(self, result: Result) -> list[str]:
        """The names of the files that the result has earned."""
        if (goal := self._options.goal(result)) is None:
            return []
        metric, mode = goal
        if self._best is None:
            to_beat = [self._saved.row] if metric in self._saved.row else self._earlier
            self._best = BestMetric(metric, mode, history=to_beat)
            for row in self._earlier:
                if row["global_step"] in self._saved.steps:
                    self._rank(row, metric, mode)
        names = ["best.pt"] if self._best.update(result) else []
        if names:
            self.summary = f"{metric} {result[metric]:.4g} at step {result['global_step']}"
        if self._rank(result, metric, mode) and self._options.keep_best > 1:
            names.append(_name_of(result["global_step"]))
        return names

    def take_outranked(self) -> list[str]:
        outranked, self._outranked = self._outranked, []
        return outranked

    def _rank(self, row: Result, metric: str, mode: str) -> bool:
        entry, count = (
            (sort_key(row.get(metric), mode), row["global_step"]),
            self._options.keep_best,
        )
        if entry[0] == math.inf or count == 1:
            return False
        ranking = sorted([*self._ranking, entry])
        self._ranking = ranking[:count]
        self._outranked += [_name_of(step) for _, step in ranking[count:]]
        return entry in self._ranking


class RunFolder:
    """Owns the folder's logs, and its lock or at a URL its claim."""

    def __init__(self, location: PathLike, accumulate_batches: int) -> None:
        if not isinstance(location, str | os.PathLike):
            raise ArgumentError(f"run_dir must be a folder's path or URL, not {location!r}.")
        self._location = self._root = os.path.expanduser(location).rstrip("/") or "/"
        self._filesystem = LocalFileSystem()
        if "://" in self._location:
            try:
                self._filesystem, self._root = resolve_url(self._location)
            except (ImportError, ValueError) as error:
                raise ArgumentError(f"Cannot use run_dir {location}: {error}") from error
        self.is_remote = not isinstance(self._filesystem, LocalFileSystem)
        self.logs: LogFiles = LocalLogFiles(Path(self._root))
        self._claim: Claim | None = None
        self._held = contextlib.ExitStack()
        self._accumulate_batches, self.is_renumbered = accumulate_batches, False

    def location_of(self, name: str) -> str:
        return f"{self._location}/{name}"

    def has_last(self) -> bool:
        return self._has("last.pt")

    def last_step(self) -> int:
        return self._read("last.pt")["position"]["global_step"] if self.has_last() else 0

    def has_sharded_checkpoints(self) -> bool:
        return any(folder.is_folder(self.location_of(name)) for name in ("last.pt", "best.pt"))

    def open(self) -> Any:
        """Take the lock. Return the state to resume from, or None for a new run."""
        if self.is_remote:
            with self._reaching(ArgumentError):
                self._claim = Claim(self._filesystem, self._root, self._location)
                self._held.callback(self._claim.release)
                self.logs = RemoteLogFiles(self._filesystem, self._root)
        else:
            self._held.enter_context(locked(Path(self._root), "fit"))
        last = self.location_of("last.pt")
        num_rows = len(self.logs.read(METRICS_FILE).strip().splitlines())
        if self.logs.are_only_parts:  # at a URL, any number may precede the first checkpoint
            num_rows = 1
        if self.has_last():
            try:
                return self._resumed("last.pt")
            except StoreError:
                raise
            except CheckpointError as error:
                raise CheckpointError(f"{error}{self._advice()}") from error.__cause__
        # One row is logged before the first checkpoint, and best.pt is written before last.pt.
        if self._has("best.pt") and num_rows == 1:
            return self._resumed("best.pt")
        if self._has("best.pt") or num_rows > 1:
            advice = self._advice() or " Choose another run_dir, or empty this one."
            held = "logs" if num_rows else "best checkpoint"
            raise ArgumentError(
                f"{last} is missing, but the folder holds the {held} of an earlier run.{advice}"
            )
        return None

    def saved_best(self) -> SavedBest:
        return SavedBest(self._best_row(), frozenset(self._best_steps()))

    def check_claim(self) -> None:
        if self._claim is not None:
            with self._reaching(CheckpointError):
                self._claim.check()

    def upload_logs(self) -> None:
        if isinstance(self.logs, RemoteLogFiles):
            self.logs.upload()

    def join_logs(self) -> None:
        if isinstance(self.logs, RemoteLogFiles):
            self.logs.join()

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            folder.delete(self.location_of(name))

    def describe(self, step: int, best: BestCheckpoints) -> str:
        line = f"Saved step {step} in {self.location_of('last.pt')}."
        return f"{line} best.pt has {best.summary}." if best.summary else line

    def close(self) -> None:
        self._held.close()

    def _has(self, name: str) -> bool:
        return folder.exists(self.location_of(name))

    def _names_in(self, subfolder: str) -> list[str]:
        with self._reaching(RunError):
            return names_in(self.location_of(subfolder))

    def _best_steps(self) -> list[int]:
        found = map(_BEST_STEP.fullmatch, self._names_in(""))
        return sorted(int(name[1]) for name in found if name and self._has(name[0]))

    def _resumed(self, name: str) -> Any:
        """Its state. The folder's other files are brought to the same step numbers."""
        stored, size = self._stored(name), self._accumulate_batches
        self.is_renumbered = counts_batches(stored) and size > 1
        if self.is_renumbered:
            with self._reaching(RunError):
                self._renumber(StepNumbers.of(stored, size))
        return migrated(stored, size)

    def _renumber(self, numbers: StepNumbers) -> None:
        boards = [name for name in self._names_in("tensorboard") if "tfevents" in name]
        migration.keep_originals(self.location_of, [f"tensorboard/{name}" for name in boards])
        scalars = migration.renumbered_scalars(self.location_of, numbers)
        self.logs.replace(SCALARS_FILE, b"".join(scalars))
        for name in map(_name_of, self._best_steps()):  # those of one update have the same weights
            with contextlib.suppress(CheckpointError):  # a damaged one stays as it is
                if (new := _name_of(self._read(name)["position"]["global_step"])) != name:
                    folder.copy(self.location_of(name), self.location_of(new))
                    folder.delete(self.location_of(name))

    def _best_row(self) -> Result:
        """The result that earned best.pt, if that is whole."""
        try:
            return (History.of(self._read("best.pt")).rows or [{}])[-1]
        except StoreError:  # or a worse result would replace it
            raise
        except CheckpointError:
            return {}

    def _read(self, name: str) -> Any:
        return migrated(self._stored(name), self._accumulate_batches)

    def _stored(self, name: str) -> Any:
        state = checkpoint.read(self.location_of(name))
        try:
            check_format(state)
        except CheckpointError as error:
            raise CheckpointError(f"Cannot load {self.location_of(name)}. {error}") from None
        return state

    def _advice(self) -> str:
        if "global_step" not in (row := self._best_row()):
            return ""
        return (
            f" {self.location_of('best.pt')} is whole, from step {row['global_step']}. To go on "
            "from there, copy it to last.pt. For a new run, choose another run_dir."
        )

    @contextlib.contextmanager
    def _reaching(self, kind: type[Exception]) -> Iterator[None]:
        try:
            yield
        except (ArgumentError, RunError):
            raise
        except Exception as error:  # each store has its own
            raise kind(f"Cannot write to {self._location}: {error}") from error


def _name_of(step: int) -> str:
    return f"best-step-{step}.pt"
