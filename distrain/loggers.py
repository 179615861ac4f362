"""Where ``fit`` and sweeps send their numbers and images. Nothing here is public yet."""

import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np

__all__: list[str] = []


class TensorBoardLogger:
    """Owns one new event file in ``folder``, which a background thread writes to.

    Args:
        folder: It is made if it is missing, and may hold the files of earlier loggers.
        purge_step: TensorBoard hides what those files hold from this step on.
    """

    def __init__(self, folder: Path, purge_step: int | None = None) -> None:
        from tensorboardX import SummaryWriter  # takes a while to import

        # Without a suffix, two loggers that start in the same second would share a file name.
        self._writer = SummaryWriter(
            str(folder), purge_step=purge_step, flush_secs=1, filename_suffix=f".{time.time_ns()}"
        )

    def log_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)

    def log_images(self, name: str, images: np.ndarray, step: int) -> None:
        """Log a batch of shape N x C x H x W."""
        self._writer.add_images(name, images, step)

    def close(self) -> None:
        self._writer.close()
