"""A sweep's folder: the manifest of its settings, the journal of its events, and checkpoints."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from distrain.checkpoint import atomic
from distrain.checkpoint.lock import locked
from distrain.errors import ArgumentError, CheckpointError, RunError
from distrain.loggers import TensorBoardLogger
from distrain.tuning.sweeps.history import SweepHistory
from distrain.tuning.text import printable

FORMAT_VERSION = 1
BEST = "best"

_BEST_FILES = ("config.json", "checkpoint.pt", "model.safetensors", "schedule.json")
_MANIFEST, _JOURNAL, _REPLACED = "sweep.json", "journal.jsonl", ".distrain-replaced"
_MAX_OPEN_LOGGERS = 64  # each holds threads and files
# --overwrite removes only these, so that the user's own files stay. The manifest goes last.
_OWN = (
    *(f"best/{name}" for name in _BEST_FILES),
    "tensorboard/trial-[0-9]*/events.out.tfevents.*",
    "trials.csv",
    "report.html",
    _JOURNAL,
    _MANIFEST,
)


class SweepFolder:
    """Owns the files that distrain writes there, and the history that the journal gives."""

    manifest: dict[str, Any]
    history: SweepHistory

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if "://" in os.fspath(path):
            raise ArgumentError(f"A sweep needs a local or mounted folder, not {path}.")
        self.path = Path(path).expanduser().absolute()
        if printable(str(self.path)) != str(self.path):  # torch could not read a checkpoint there
            raise ArgumentError(f"The path {printable(str(self.path))} is not UTF-8. Rename it.")
        self._loggers: dict[int, TensorBoardLogger] = {}

    @property
    def holds_run(self) -> bool:
        return (self.path / _MANIFEST).exists()

    def check_free(self, resume: bool, overwrite: bool) -> None:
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
                    f"{self.path / _MANIFEST} is not distrain's. Choose another --out."
                )
        elif foreign := self._own_paths():
            raise ArgumentError(
                f"{foreign[0]} is in the way, and is not distrain's. Choose another --out."
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with locked(self.path, "sweep"):
            try:
                yield
            finally:
                while self._loggers:
                    with contextlib.suppress(OSError):  # each write was flushed, or has raised
                        self._loggers.popitem()[1].close()

    def undo_begin(self) -> None:
        """Remove this run, and put back the one that it has replaced."""
        self._clear()
        for path in self._own_paths(self.path / _REPLACED):
            os.renames(path, self.path / path.relative_to(self.path / _REPLACED))

    def drop_replaced(self) -> None:
        shutil.rmtree(self.path / _REPLACED, ignore_errors=True)

    def begin(self, manifest: dict[str, Any]) -> None:
        """Start a run. An earlier one is moved aside until this one has a result."""
        with self.writing(_REPLACED):
            if (self.path / _REPLACED).exists():  # by a run that was killed before that
                self._clear()
            for path in self._own_paths():
                target = self.path / _REPLACED / path.relative_to(self.path)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, target)
        stored = {"format": "distrain sweep", "format_version": FORMAT_VERSION, **manifest}
        self.write_text(_MANIFEST, json.dumps(stored, indent=2) + "\n")
        self.read()

    def read(self) -> None:
        if not self._is_own_manifest():
            inner = sorted(str(path.parent) for path in self.path.glob(f"*/{_MANIFEST}"))
            hint = f" Did you mean {inner[0]}?" if inner else ""
            raise ArgumentError(f"{self.path} holds no sweep.{hint}")
        self.manifest = json.loads((self.path / _MANIFEST).read_bytes())
        try:
            if self.manifest["format_version"] > FORMAT_VERSION:
                raise CheckpointError(f"{self.path} is from a later release. Upgrade distrain.")
            self.history = SweepHistory(self.manifest["mode"], self.manifest["epochs"])
        except (LookupError, TypeError) as error:
            raise CheckpointError(f"{self.path / _MANIFEST} is damaged.") from error
        for number, line in enumerate(self._whole_lines().splitlines(), 1):
            try:
                if line.strip():
                    self.history.add(json.loads(line))
            except (ValueError, LookupError, TypeError) as error:
                raise CheckpointError(
                    f"Line {number} of {self.path / _JOURNAL} is damaged."
                ) from error

    def drop_partial_line(self) -> None:
        """A kill may have cut the journal's last line short."""
        if (self.path / _JOURNAL).exists():
            with self.writing(_JOURNAL):
                os.truncate(self.path / _JOURNAL, len(self._whole_lines()))

    def delete_leftovers(self) -> None:
        """Delete what a kill has left beside the checkpoints that the journal names.

        Once one of those has been missing or damaged, any other may be a trial's only one.
        """
        if self.history.is_salvaged:
            return
        needed = self.history.needed_checkpoints()
        for parent in {(self.path / path).parent for path in needed}:
            for path in self.checkpoints_in(parent):
                if self.is_in_trials(path) and self.relative(path) not in needed:
                    shutil.rmtree(path, ignore_errors=True)

    @staticmethod
    def checkpoints_in(parent: Path) -> list[Path]:
        return [*parent.glob("checkpoint_[0-9]*"), *parent.glob("copied_*")]

    def record(self, event: str, **facts: Any) -> None:
        """Append an event to the journal, and only then delete the checkpoints that it outdates."""
        line = json.dumps({"event": event, **facts}) + "\n"
        with self.writing(_JOURNAL), (self.path / _JOURNAL).open("ab", buffering=0) as file:
            size = file.tell()
            try:
                if file.write(line.encode()) < len(line):
                    raise OSError("the disk is full")
                os.fsync(file.fileno())
            except OSError:
                file.truncate(size)
                raise
        if event == "epoch":
            self.drop_replaced()
        needed = self.history.needed_checkpoints()
        self.history.add(json.loads(line))
        if event in ("epoch", "exploit"):  # what could not be read may yet be mended
            for path in needed - self.history.needed_checkpoints():
                if self.is_in_trials(self.path / path):
                    shutil.rmtree(self.path / path, ignore_errors=True)

    def log_scalars(self, trial: int, epoch: int, scalars: Mapping[str, float]) -> None:
        """Write to the trial's TensorBoard folder. Call it within ``locked``."""
        name, logger = f"tensorboard/trial-{trial}", self._loggers.pop(trial, None)
        with self.writing(name):
            logger = self._loggers[trial] = logger or TensorBoardLogger(self.path / name)
            logger.log_scalars({printable(key): value for key, value in scalars.items()}, epoch)
            if len(self._loggers) > _MAX_OPEN_LOGGERS:
                self._loggers.pop(next(iter(self._loggers))).close()  # the least recently used

    def new_run(self) -> Path:
        """Each start has a folder of its own, so that none writes over another's checkpoints."""
        last = max((int(run.name[4:]) for run in self._runs(self.path)), default=0)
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
        with self.replacing(name) as file, (self.path / source).open("rb") as original:
            shutil.copyfileobj(original, file)

    def write_text(self, name: str, text: str) -> None:
        with self.replacing(name) as file:
            file.write(printable(text).encode())

    def is_in_trials(self, path: Path) -> bool:
        return path.resolve().is_relative_to((self.path / "trials").resolve())

    def _is_own_manifest(self) -> bool:
        try:
            return bool(
                json.loads((self.path / _MANIFEST).read_bytes())["format"] == "distrain sweep"
            )
        except (OSError, ValueError, LookupError, TypeError):
            return False

    def _clear(self) -> None:
        for path in self._own_paths():
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    def _own_paths(self, root: Path | None = None) -> list[Path]:
        root = root or self.path
        return self._runs(root) + [path for pattern in _OWN for path in sorted(root.glob(pattern))]

    @staticmethod
    def _runs(root: Path) -> list[Path]:
        return [path for path in root.glob("trials/run-*") if re.fullmatch(r"run-\d+", path.name)]

    def _whole_lines(self) -> bytes:
        path = self.path / _JOURNAL
        content = path.read_bytes() if path.exists() else b""
        return content[: content.rfind(b"\n") + 1]
