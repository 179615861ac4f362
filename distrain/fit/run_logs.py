"""Send a fit's numbers and images to the run folder's files and to the user's loggers."""

import contextlib
import json
import math
import struct
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from operator import methodcaller
from pathlib import Path
from typing import Any

import numpy as np

from distrain.config import Config, to_storable
from distrain.errors import RunError
from distrain.fit.history import json_line
from distrain.fit.log_files import BOARDS, METRICS_FILE, SCALARS_FILE, LogFiles
from distrain.loggers import Logger, TensorBoardLogger
from distrain.metrics.log_buffer import Entry
from distrain.metrics.reduction import Result

_CLOSE_WAIT_S = 60.0


class RunLogs:
    """Owns the logs in the run folder, and a thread for each of the user's loggers."""

    def __init__(self, loggers: Sequence[Logger], location: Any) -> None:
        self._location = location
        self._loggers = [BackgroundLogger(logger) for logger in loggers]
        self._files: LogFiles | None = None
        self._board: _Board | None = None
        self._run_id: str | None = None
        self._is_finished = False

    def open(
        self,
        files: LogFiles | None,
        run_id: str,
        config: Config,
        history: Sequence[Result],
        step: int,
        is_renumbered: bool,
    ) -> None:
        """Drop what was logged after ``step``, since those steps are about to run again."""
        self._files, scalars = files, []
        if files is not None:
            with self._writing():
                files.replace(METRICS_FILE, "".join(map(json_line, history)).encode())
                if stored := files.read(SCALARS_FILE):
                    scalars = [entry for entry in _read_scalars(stored) if entry.step <= step]
                    files.replace(SCALARS_FILE, "".join(map(_scalar_line, scalars)).encode())
                self._board = _Board(files, purge_step=0 if is_renumbered else step + 1)
                for number, values in _so_far(scalars, history) if is_renumbered else ():
                    self._board.log_scalars(values, number)
        if self._run_id is None:
            self._run_id = run_id
            self._send(methodcaller("open", run_id, to_storable(config)))
            # A kill may have kept the last of these from a logger. It skips those that it has.
            for number, values in _so_far(scalars, history) if self._loggers else ():
                self._send(methodcaller("log_scalars", values, number))

    def log_result(self, result: Result) -> None:
        self._send_scalars(entries := _entries_of(result))
        if self._files is not None and self._board is not None:
            with self._writing():
                self._files.append(METRICS_FILE, json_line(result).encode())
                self._board.log_scalars(_by_step(entries)[result["global_step"]], entries[0].step)

    def log_entries(self, entries: Sequence[Entry]) -> None:
        scalars = [entry for entry in entries if not isinstance(entry.value, np.ndarray)]
        images = [entry for entry in entries if isinstance(entry.value, np.ndarray)]
        self._send_scalars(scalars)
        for name, step, pixels in images:
            self._send(methodcaller("log_images", name, pixels, step))
        if self._files is None or self._board is None or not entries:
            return
        with self._writing():
            for name, step, value in entries:
                if isinstance(value, np.ndarray):
                    self._board.log_images(name, value, step)
                else:
                    self._board.log_scalars({name: value}, step)
            if scalars:
                self._files.append(SCALARS_FILE, "".join(map(_scalar_line, scalars)).encode())

    def mark_finished(self) -> None:
        self._is_finished = True

    def close(self) -> None:
        if self._run_id is not None:
            self._send(methodcaller("close", self._is_finished))
        for logger in self._loggers:
            logger.wait()

    def _send_scalars(self, entries: Sequence[Entry]) -> None:
        for step, scalars in sorted(_by_step(entries).items()) if self._loggers else ():
            self._send(methodcaller("log_scalars", scalars, step))

    def _send(self, call: Callable[[Logger], Any]) -> None:
        for logger in self._loggers:
            logger.submit(call)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Cannot write the logs in {self._location}: {error.strerror or error}. The last "
                "checkpoint is whole, so mend that and run again."
            ) from None


class _Board(TensorBoardLogger):
    """Is its own writer, since tensorboardX's can write only to a path, and not to ``files``.

    TensorBoard hides what earlier files hold from ``purge_step`` on.
    """

    def __init__(self, files: LogFiles, purge_step: int) -> None:
        from tensorboardX.proto.event_pb2 import SessionLog

        now = time.time_ns()
        self._files, self._name = files, f"{BOARDS}/events.out.tfevents.{now // 10**9}.{now}"
        super().__init__(Path(BOARDS))
        self._write(purge_step, session_log=SessionLog(status=SessionLog.START))

    def write_event(self, event: Any) -> None:
        """As a TFRecord: a length and the data, each with its checksum."""
        from tensorboardX.record_writer import masked_crc32c

        data = event.SerializeToString()
        parts = (struct.pack("<Q", len(data)), data)
        record = b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
        self._files.append(self._name, record)

    def flush(self) -> None:
        pass

    def _new_writer(self, folder: Path) -> Any:
        self.write_event(self._event(wall_time=time.time(), file_version="brain.Event:2"))
        return self


class BackgroundLogger:
    """Keeps a slow or failing logger from holding up training. Calls keep their order."""

    def __init__(self, logger: Logger) -> None:
        self._logger = logger
        self._calls: deque[Callable[[Logger], Any]] = deque()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._has_warned = False

    def submit(self, call: Callable[[Logger], Any]) -> None:
        with self._lock:
            self._calls.append(call)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, daemon=True)
                self._thread.start()

    def wait(self) -> None:
        if (thread := self._thread) is not None:
            thread.join(_CLOSE_WAIT_S)
            if thread.is_alive():
                self._warn(f"has not finished after {_CLOSE_WAIT_S:g} s")

    def _run(self) -> None:
        while True:
            with self._lock:
                if not self._calls:
                    self._thread = None
                    return
                call = self._calls.popleft()
            try:
                call(self._logger)
            except Exception as error:
                self._warn(f"has raised {type(error).__name__}: {error}")

    def _warn(self, what: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            with contextlib.suppress(Warning):  # a filter may have made warnings errors
                warnings.warn(
                    f"{type(self._logger).__name__} {what}. Training goes on without what it has "
                    "missed, and further failures are not reported.",
                    stacklevel=1,
                )


def _entries_of(result: Result) -> list[Entry]:
    numbers = {name: value for name, value in result.items() if isinstance(value, int | float)}
    step = int(numbers.pop("global_step"))
    return [Entry(name, step, value) for name, value in numbers.items()]


def _so_far(
    scalars: Sequence[Entry], history: Sequence[Result]
) -> list[tuple[int, dict[str, Any]]]:
    return sorted(_by_step([*scalars, *(e for row in history for e in _entries_of(row))]).items())


def _by_step(entries: Sequence[Entry]) -> dict[int, dict[str, Any]]:
    steps: dict[int, dict[str, Any]] = {}
    for name, step, value in entries:
        steps.setdefault(step, {})[name] = value
    return steps


def _scalar_line(entry: Entry) -> str:
    return json_line({"name": entry.name, "global_step": entry.step, "value": entry.value})


def _read_scalars(content: bytes) -> Iterator[Entry]:
    for line in content.splitlines():
        # A kill may have cut a line, and an editor may have added a blank one.
        with contextlib.suppress(ValueError, LookupError, TypeError):
            row = json.loads(line)
            value = math.nan if row["value"] is None else float(row["value"])
            yield Entry(row["name"], int(row["global_step"]), value)
