"""The logs and checkpoints of one ``fit``. See docs/fit.md for the layout."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distrain import checkpoint
from distrain.checkpoint import PathLike
from distrain.checkpoint.atomic import replacing
from distrain.checkpoint.format import check_format
from distrain.checkpoint.lock import locked
from distrain.errors import ArgumentError, CheckpointError, RunError
from distrain.fit.history import History, json_line
from distrain.loggers import TensorBoardLogger
from distrain.metrics.log_buffer import Entry
from distrain.metrics.reduction import Result


class RunFolder:
    """Owns the folder's lock and its open logs. Under torchrun only rank 0 touches it."""

    def __init__(self, path: PathLike, is_written_here: bool) -> None:
        if not isinstance(path, str | os.PathLike) or "://" in os.fspath(path):
            raise ArgumentError(f"run_dir must be the path of a local folder, not {path!r}.")
        self.path, self._is_written_here = Path(path).expanduser(), is_written_here
        self.last, self.best = self.path / "last.pt", self.path / "best.pt"
        self._metrics, self._scalars = self.path / "metrics.jsonl", self.path / "scalars.jsonl"
        self._board: Any = None
        self._held = contextlib.ExitStack()

    def open(self) -> Any:
        """Take the lock. Return the state to resume from, or None for a new run."""
        self._held.enter_context(locked(self.path, "fit"))
        logged = self._metrics.read_bytes() if self._metrics.exists() else b""
        num_rows = len(logged.strip().splitlines())
        if self.last.exists():
            try:
                return _read_state(self.last)
            except CheckpointError as error:
                raise CheckpointError(f"{error}{self._advice()}") from error.__cause__
        if self.best.exists() and num_rows == 1:  # killed between the first two writes
            return _read_state(self.best)
        # One row is logged before the first checkpoint.
        if self.best.exists() or num_rows > 1:
            advice = self._advice() or " Choose another run_dir, or empty this one."
            held = "logs" if num_rows else "best checkpoint"
            raise ArgumentError(
                f"{self.last} is missing, but the folder holds the {held} of an earlier run."
                + advice
            )
        return None

    def best_row(self) -> Result:
        """The result that earned best.pt, if that is whole. It may be later than last.pt."""
        try:
            return (History.of(_read_state(self.best)).rows or [{}])[-1]
        except CheckpointError:
            return {}

    def open_logs(self, history: Sequence[Result], step: int) -> None:
        """Drop what was logged after the checkpoint, since those steps are about to run again."""
        if not self._is_written_here:
            return
        with self._writing():
            with replacing(self._metrics) as file:
                file.writelines(json_line(row).encode() for row in history)
            if self._scalars.exists():
                with self._scalars.open("rb") as lines, replacing(self._scalars) as file:
                    file.writelines(line for line in lines if _is_up_to(line, step))
            self._board = TensorBoardLogger(self.path / "tensorboard", purge_step=step + 1)

    def log_result(self, result: Result) -> None:
        if not self._is_written_here:
            return
        scalars = {name: v for name, v in result.items() if isinstance(v, int | float)}
        with self._writing(), self._metrics.open("a") as file:
            file.write(json_line(result))
            step = scalars.pop("global_step")
            self._board.log_scalars(scalars, step)

    def log_entries(self, entries: Sequence[Entry]) -> None:
        if not self._is_written_here:
            return
        lines = []
        with self._writing():
            for name, step, value in entries:
                if isinstance(value, np.ndarray):
                    self._board.log_images(name, value, step)
                else:
                    self._board.log_scalars({name: value}, step)
                    lines.append(json_line({"name": name, "global_step": step, "value": value}))
            if lines:
                with self._scalars.open("a") as file:
                    file.writelines(lines)

    def close(self) -> None:
        board, self._board = self._board, None
        with self._held, contextlib.suppress(OSError):  # the write that failed has said so
            if board is not None:
                board.close()

    def _advice(self) -> str:
        if "global_step" not in (row := self.best_row()):
            return ""
        return (
            f" {self.best} is whole, from step {row['global_step']}. To go on from there, copy it "
            "to last.pt. For a new run, choose another run_dir."
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Cannot write the logs in {self.path}: {error.strerror or error}. The last "
                "checkpoint is whole, so mend that and run again."
            ) from None


def _read_state(path: Path) -> Any:
    state = checkpoint.read(path)
    try:
        check_format(state)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot load {path}. {error}") from None
    return state


def _is_up_to(line: bytes, step: int) -> bool:
    """A kill may have cut the line, and an editor may have added a blank one."""
    try:
        return line.endswith(b"\n") and bool(json.loads(line)["global_step"] <= step)
    except (ValueError, LookupError, TypeError):
        return False
