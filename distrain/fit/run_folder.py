"""The checkpoints of one ``fit``, in a local folder or at a URL. docs/fit.md has the layout."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from distrain import checkpoint
from distrain.checkpoint import PathLike, folder
from distrain.checkpoint.claim import Claim
from distrain.checkpoint.format import check_format
from distrain.checkpoint.lock import locked
from distrain.checkpoint.migration import StepNumbers, counts_batches, migrated
from distrain.checkpoint.storage import StoreError, names_in, resolve_url
from distrain.errors import ArgumentError, CheckpointError, RunError
from distrain.fit import migration
from distrain.fit.best import BEST_STEP, SavedBest, best_step_name
from distrain.fit.history import History
from distrain.fit.log_files import (
    BOARDS,
    METRICS_FILE,
    SCALARS_FILE,
    LocalLogFiles,
    LogFiles,
    RemoteLogFiles,
)
from distrain.metrics.reduction import Result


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

    def close(self) -> None:
        self._held.close()

    def _has(self, name: str) -> bool:
        return folder.exists(self.location_of(name))

    def _names_in(self, subfolder: str) -> list[str]:
        with self._reaching(RunError):
            return names_in(self.location_of(subfolder))

    def _best_steps(self) -> list[int]:
        found = map(BEST_STEP.fullmatch, self._names_in(""))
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
        boards = [f"{BOARDS}/{name}" for name in self._names_in(BOARDS) if "tfevents" in name]
        migration.keep_originals(self.location_of, boards)
        scalars = migration.renumbered_scalars(self.location_of, numbers)
        self.logs.replace(SCALARS_FILE, b"".join(scalars))
        # Those of one update have the same weights.
        for name in map(best_step_name, self._best_steps()):
            with contextlib.suppress(CheckpointError):  # a damaged one stays as it is
                if (new := best_step_name(self._read(name)["position"]["global_step"])) != name:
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
