"""A sweep's folder: the manifest of its settings, the journal of its events, and checkpoints."""

import contextlib
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from distrain import checkpoint
from distrain.checkpoint import atomic, folder
from distrain.checkpoint.lock import locked
from distrain.checkpoint.migration import migrated, next_run_id
from distrain.errors import ArgumentError, CheckpointError, RunError
from distrain.fit.log_files import METRICS_FILE, SCALARS_FILE
from distrain.loggers import TensorBoardLogger
from distrain.metrics.best import numbers_in
from distrain.metrics.log_buffer import Entry
from distrain.sweeps.spec.length import Length
from distrain.sweeps.spec.repeats import combinations
from distrain.sweeps.spec.scores import number_in
from distrain.sweeps.spec.space import MAX_TRIALS
from distrain.sweeps.store.history import SweepHistory
from distrain.tuning.text import encodable, printable

FORMAT_VERSION = 3
BEST, PRETRAINED = "best", "best/pretrained"

_BEST_FILES = ("config.json", "checkpoint.pt", "model.safetensors", "schedule.json")
MANIFEST, JOURNAL = "sweep.json", "journal.jsonl"
_MAX_OPEN_LOGGERS = 64  # each holds threads and files
# --overwrite removes only these, so that the user's own files stay. The manifest goes last.
_OWN = (
    *(f"best/{name}" for name in _BEST_FILES),
    PRETRAINED,
    "tensorboard/trial-[0-9]*/events.out.tfevents.*",
    "tensorboard/trial-[0-9]*/steps/events.out.tfevents.*",
    "trials.csv",
    "report.html",
    JOURNAL,
    MANIFEST,
)
_FIT_FILES = ("last.pt", "best.pt", METRICS_FILE, SCALARS_FILE, "tensorboard/events.out.tfevents.*")
_ADDED_IN_FORMAT_2: dict[str, Any] = {
    "steps": None,
    "validate_every": None,
    "searcher": {"name": "random"},
    "columns": [],
}
_ADDED_IN_FORMAT_3: dict[str, Any] = {
    "repeat": [],
    "finalists": None,
    "early_stopping": None,
    "start_from": None,
    "start": 0,
    "start_mark": None,
    "promotes": False,
}
_FIRST_BUDGET = ("samples", "epochs", "steps")  # the journal has what extends it
_EVENTS_OF_A_FIT = ("trials", "extend", "pretrained", "test")  # fit's own log has its results


class SweepFolder:
    """Owns the files that distrain writes there, and the history that the journal gives."""

    manifest: dict[str, Any]
    history: SweepHistory

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if "://" in os.fspath(path):
            raise ArgumentError(f"A sweep needs a local or mounted folder, not {path}.")
        self.path = Path(path).expanduser().absolute()
        if encodable(str(self.path)) != str(self.path):  # torch could not read a checkpoint there
            raise ArgumentError(f"The path {printable(str(self.path))} is not UTF-8. Rename it.")
        self._loggers: dict[str, TensorBoardLogger] = {}
        self._lock = contextlib.ExitStack()

    @property
    def holds_run(self) -> bool:
        return (self.path / MANIFEST).exists()

    @property
    def is_fit(self) -> bool:
        """Whether it is also the run folder of a ``fit``, as ``distrain train`` makes it."""
        return _is_fit(self.manifest)

    def check_free(self, resume: bool, overwrite: bool, command: str = "tune") -> None:
        if resume and overwrite:
            raise ArgumentError("--resume and --overwrite contradict each other.")
        if self.holds_run:
            if not (resume or overwrite):
                raise ArgumentError(
                    f"{self.path} holds an earlier run. Pass --resume to go on with it, "
                    "--overwrite to replace it, or --out with another folder."
                )
            if not self._is_own_manifest():
                raise ArgumentError(
                    f"{self.path / MANIFEST} is not distrain's. Choose another --out."
                )
        foreign = [] if self.holds_run else self._own_paths()
        # A migration that was killed may have left them in a folder that is resumed.
        if command == "train" and not (resume and self.holds_run):
            foreign += set(_found(self.path, _FIT_FILES)) - set(self._own_paths())
        if foreign:
            raise ArgumentError(
                f"{foreign[0]} is in the way, and is not distrain's. Choose another --out."
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with self._lock:
            self._lock.enter_context(locked(self.path, "sweep"))
            try:
                yield
            finally:
                while self._loggers:
                    with contextlib.suppress(OSError):  # each write was flushed, or has raised
                        self._loggers.popitem()[1].close()

    @contextlib.contextmanager
    def lent_to_fit(self) -> Iterator[None]:
        """``fit`` takes the same lock itself."""
        self._lock.close()
        try:
            yield
        finally:
            self._lock.enter_context(locked(self.path, "sweep"))

    def clear(self, manifest: dict[str, Any] | None) -> None:
        """Delete the files of the run that has this manifest."""
        for path in own_paths(self.path, manifest):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    def begin(self, manifest: dict[str, Any]) -> None:
        self._write_manifest(manifest)
        self.read()

    def update_manifest(self, manifest: dict[str, Any]) -> None:
        """Store what a resumed sweep may change, in today's format. An earlier release then
        refuses the folder, and does not misread its new events."""
        kept = {key: self.manifest[key] for key in _FIRST_BUDGET}
        run_id = self.manifest.get("run_id") or uuid.uuid4().hex
        if manifest["step_numbers"] and not self.manifest.get("step_numbers"):
            run_id = next_run_id(run_id)
        self._write_manifest(manifest | kept | {"run_id": run_id})
        self.read()

    def read(self) -> None:
        if not self._is_own_manifest():
            inner = sorted(str(path.parent) for path in self.path.glob(f"*/{MANIFEST}"))
            hint = f" Did you mean {inner[0]}?" if inner else ""
            raise ArgumentError(f"{self.path} holds no sweep.{hint}")
        stored = json.loads((self.path / MANIFEST).read_bytes())
        self.manifest = _ADDED_IN_FORMAT_2 | _ADDED_IN_FORMAT_3 | stored
        try:
            if self.manifest["format_version"] > FORMAT_VERSION:
                raise CheckpointError(f"{self.path} is from a later release. Upgrade distrain.")
            length, samples = Length.of(self.manifest), self.manifest["samples"]
            repeat = {facts["name"]: facts["opts"] for facts in self.manifest["repeat"]}
            if not 0 < math.prod(map(len, repeat.values())) <= MAX_TRIALS:
                raise LookupError("repeat")
            repeats = combinations(repeat), self.manifest["finalists"]
            self.history = SweepHistory(self.manifest["mode"], length, samples, *repeats)
        except (LookupError, TypeError) as error:
            raise CheckpointError(f"{self.path / MANIFEST} is damaged.") from error
        self._replay(JOURNAL, self._add_event)
        if self.is_fit:
            self._replay(METRICS_FILE, self._add_row)

    def read_checkpoint(self, name: str) -> Any:
        """With its steps numbered as the journal's are."""
        state, numbers = checkpoint.read(self.path / name), self.history.length.numbers
        return migrated(state, numbers.accumulate_batches) if numbers else state

    def drop_partial_line(self) -> None:
        """A kill may have cut the journal's last line short."""
        if (self.path / JOURNAL).exists():
            with self.writing(JOURNAL):
                os.truncate(self.path / JOURNAL, len(self.whole_lines(JOURNAL)))

    def delete_leftovers(self) -> None:
        """Delete what a kill has left beside the checkpoints that the journal names.

        Once one of those has been missing or damaged, any other may be a trial's only one.
        """
        if self.history.is_salvaged:
            return
        needed = self.history.needed_checkpoints()
        # A trial that was given up needs none, and one that has waited has several folders.
        recorded = {epoch.checkpoint for epoch in self.history.epochs}
        for parent in {(self.path / path).parent for path in needed | recorded}:
            for path in self.checkpoints_in(parent):
                if self.is_in_trials(path) and self.relative(path) not in needed:
                    shutil.rmtree(path, ignore_errors=True)

    @staticmethod
    def checkpoints_in(parent: Path) -> list[Path]:
        return [*parent.glob("checkpoint_[0-9]*"), *parent.glob("copied_*")]

    def record(self, event: str, **facts: Any) -> None:
        """Append an event to the journal, and only then delete the checkpoints that it outdates."""
        line = json.dumps({"event": event, **facts}) + "\n"
        with self.writing(JOURNAL), (self.path / JOURNAL).open("ab", buffering=0) as file:
            size = file.tell()
            try:
                if file.write(line.encode()) < len(line):
                    raise OSError("the disk is full")
                os.fsync(file.fileno())
            except OSError:
                file.truncate(size)
                raise
        needed = self.history.needed_checkpoints()
        self.history.add(json.loads(line))
        if event in ("epoch", "exploit", "give_up"):  # what could not be read may yet be mended
            for path in needed - self.history.needed_checkpoints():
                if self.is_in_trials(self.path / path):
                    shutil.rmtree(self.path / path, ignore_errors=True)

    def log_scalars(self, trial: int, time: int, scalars: Mapping[str, float]) -> None:
        """Write to the trial's TensorBoard folder. Call it within ``locked``."""
        with self._board(f"tensorboard/trial-{trial}") as board:
            board.log_scalars({printable(key): value for key, value in scalars.items()}, time)

    def log_entries(self, trial: int, entries: Sequence[Entry]) -> None:
        """What its operator has logged. That counts steps, so it has a folder of its own."""
        for name, step, value in entries:
            with self._board(f"tensorboard/trial-{trial}/steps") as board:
                if isinstance(value, np.ndarray):
                    board.log_images(printable(name), value, step)
                else:
                    board.log_scalars({printable(name): value}, step)

    def new_run(self) -> Path:
        """Each start has a folder of its own, so that none writes over another's checkpoints."""
        last = max((int(run.name[4:]) for run in _runs(self.path)), default=0)
        return self.path / "trials" / f"run-{last + 1}"

    def relative(self, path: str | Path) -> str:
        return Path(path).resolve().relative_to(self.path.resolve()).as_posix()

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[None]:
        """Report a full or read-only disk in the block as a ``RunError``."""
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Cannot write {self.path / name}: {error}. Mend that and try again; --resume goes "
                "on with an unfinished run."
            ) from None

    @contextlib.contextmanager
    def replacing(self, name: str) -> Iterator[IO[bytes]]:
        """The atomic write of one of this folder's files."""
        with self.writing(name), atomic.replacing(self.path / name) as file:
            yield file

    def copy(self, source: str | Path, name: str) -> None:
        """A checkpoint, which may be a sharded folder."""
        with self.writing(name):
            folder.copy(str(self.path / source), str(self.path / name))

    def write_text(self, name: str, text: str) -> None:
        with self.replacing(name) as file:
            file.write(printable(text).encode())

    def is_in_trials(self, path: Path) -> bool:
        return path.resolve().is_relative_to((self.path / "trials").resolve())

    @contextlib.contextmanager
    def _board(self, name: str) -> Iterator[TensorBoardLogger]:
        with self.writing(name):
            logger = self._loggers.pop(name, None) or TensorBoardLogger(self.path / name)
            self._loggers[name] = logger
            yield logger
            if len(self._loggers) > _MAX_OPEN_LOGGERS:
                self._loggers.pop(next(iter(self._loggers))).close()  # the least recently used

    def _write_manifest(self, manifest: dict[str, Any]) -> None:
        stored = {"format": "distrain sweep", "format_version": FORMAT_VERSION, **manifest}
        self.write_text(MANIFEST, json.dumps(stored, indent=2) + "\n")

    def _replay(self, name: str, add: Callable[[Any], None]) -> None:
        for number, line in enumerate(self.whole_lines(name).splitlines(), 1):
            try:
                if line.strip():
                    add(json.loads(line))
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise CheckpointError(f"Line {number} of {self.path / name} is damaged.") from error

    def _add_event(self, event: dict[str, Any]) -> None:
        if not self.is_fit or event["event"] in _EVENTS_OF_A_FIT:
            self.history.add(event)

    def _add_row(self, row: dict[str, Any]) -> None:
        """A row of fit's history, in which null stands for NaN."""
        metrics = numbers_in({k: math.nan if v is None else v for k, v in row.items()})
        if (value := number_in(metrics, self.manifest["metric"])) is not None:
            length = self.history.length
            time = row["global_step" if length.validate_every else "epoch"]
            number = min(length.number_at(time), length.num_validations - (time < length.stops[-1]))
            facts: dict[str, Any] = {
                "epoch": number,
                "value": value,
                "metrics": metrics,
                "unread": [],
            }
            facts |= {"checkpoint": f"step {row['global_step']}", "done": bool(row.get("done"))}
            self.history.add({"event": "epoch", "trial": 0, **facts})

    def _is_own_manifest(self) -> bool:
        return stored_manifest(self.path / MANIFEST) is not None

    def _own_paths(self) -> list[Path]:
        return own_paths(self.path, stored_manifest(self.path / MANIFEST))

    def whole_lines(self, name: str) -> bytes:
        path = self.path / name
        content = path.read_bytes() if path.exists() else b""
        return content[: content.rfind(b"\n") + 1]


def own_paths(root: Path, manifest: dict[str, Any] | None) -> list[Path]:
    """What distrain has written for the run that has this manifest."""
    return _runs(root) + _found(root, _FIT_FILES * _is_fit(manifest or {}) + _OWN)


def stored_manifest(path: Path) -> dict[str, Any] | None:
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        return manifest if manifest["format"] == "distrain sweep" else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _runs(root: Path) -> list[Path]:
    return [path for path in root.glob("trials/run-*") if re.fullmatch(r"run-\d+", path.name)]


def _is_fit(manifest: dict[str, Any]) -> bool:
    return manifest.get("command") == "train" and manifest.get("format_version") != 1


def _found(root: Path, patterns: Sequence[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(root.glob(pattern))]
