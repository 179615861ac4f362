"""Where ``fit`` and sweeps send their numbers and images. Nothing here is public yet."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

__all__: list[str] = []


class TensorBoardLogger:
    """Owns one new event file in ``folder``.

    It writes in the caller's thread, so a full disk raises. ``SummaryWriter`` would lose its
    background thread to that error, and then block for ever.

    Args:
        folder: It is made if it is missing, and may hold the files of earlier loggers.
        purge_step: TensorBoard hides what those files hold from this step on.
    """

    def __init__(self, folder: Path, purge_step: int | None = None) -> None:
        from tensorboardX import event_file_writer, summary  # takes a while to import
        from tensorboardX.proto import event_pb2

        self._summary, self._event = summary, event_pb2.Event
        folder.mkdir(parents=True, exist_ok=True)
        # Without a suffix, two loggers that start in the same second would share a file name.
        self._writer = event_file_writer.EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        if purge_step is not None:
            start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
            self._write(purge_step, session_log=start)

    def log_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        for name, value in scalars.items():
            self._write(step, summary=self._summary.scalar(name, value))

    def log_images(self, name: str, images: np.ndarray, step: int) -> None:
        """Log a batch of shape N x C x H x W."""
        self._write(step, summary=self._summary.image(name, images, dataformats="NCHW"))

    def close(self) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        self._writer.write_event(self._event(wall_time=time.time(), step=step, **content))
        self._writer.flush()
