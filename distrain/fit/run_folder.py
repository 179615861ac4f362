"""The logs and checkpoints of one ``fit``. See docs/fit.md for the layout."""

import json
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from distrain import checkpoint
from distrain.checkpoint import PathLike
from distrain.checkpoint.atomic import replacing
from distrain.errors import ArgumentError
from distrain.loggers import TensorBoardLogger
from distrain.metrics.log_buffer import Entry
from distrain.metrics.reduction import Result


class RunFolder:
    def __init__(self, path: PathLike, is_written_here: bool) -> None:
        self._is_written_here = is_written_here  # under a launcher, only by one process
        if not isinstance(path, str | os.PathLike) or "://" in os.fspath(path):
            raise ArgumentError(f"run_dir must be the path of a local folder, not {path!r}.")
        self._path = Path(path).expanduser()
        self.last, self.best = self._path / "last.pt", self._path / "best.pt"
        self._metrics, self._scalars = self._path / "metrics.jsonl", self._path / "scalars.jsonl"
        self._board: Any = None
        try:
            if is_written_here:
                self._path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ArgumentError(f"run_dir {self._path} cannot be made a folder: {error}") from error

    def read_last(self) -> Any:
        """The state to resume from, or None for a new run."""
        if self.last.exists():
            return checkpoint.read(self.last)
        # One epoch is logged before the first checkpoint.
        if self._metrics.exists() and len(self._metrics.read_bytes().splitlines()) > 1:
            raise ArgumentError(
                f"{self.last} is missing, but the folder holds the logs of an earlier run. "
                "Choose another run_dir, or empty this one."
            )
        return None

    def open_logs(self, history: Sequence[Result], step: int) -> None:
        """Drop what was logged after the checkpoint, since those steps are about to run again."""
        if not self._is_written_here:
            return
        _replace(self._metrics, map(json_line, history))
        if self._scalars.exists():
            with self._scalars.open() as lines:
                _replace(self._scalars, (line for line in lines if _is_up_to(line, step)))
        self._board = TensorBoardLogger(self._path / "tensorboard", purge_step=step + 1)

    def log_epoch(self, result: Result) -> None:
        if not self._is_written_here:
            return
        with self._metrics.open("a") as file:
            file.write(json_line(result))
        for name, value in result.items():
            if isinstance(value, int | float) and name != "global_step":
                self._board.log_scalars({name: value}, result["global_step"])

    def log_entries(self, entries: Sequence[Entry]) -> None:
        if not self._is_written_here:
            return
        lines = []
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
        if board is not None:
            board.close()


def as_plain_data(value: Any) -> Any:
    """A result that JSON and a checkpoint can both hold."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): as_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain_data(item) for item in value]
    return value if isinstance(value, int | float | str | None) else repr(value)


def json_line(record: Result) -> str:
    return json.dumps(_finite(record), allow_nan=False) + "\n"


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _is_up_to(line: str, step: int) -> bool:
    return line.endswith("\n") and json.loads(line)["global_step"] <= step  # a kill may cut a line


def _replace(path: Path, lines: Iterable[str]) -> None:
    with replacing(path) as file:
        file.writelines(line.encode() for line in lines)
