"""Callbacks for ``TorchTrainer.fit``. They run in the calling process."""

from collections.abc import Sequence
from typing import Any

from distrain.errors import ArgumentError
from distrain.metrics.best import Record
from distrain.metrics.reduction import Result
from distrain.settings import check_count

__all__ = ["Callback", "EarlyStopping"]


class Callback:
    """Override either method. Returning True from one ends the fit."""

    def on_fit_start(self, trainer: Any, history: Sequence[Result]) -> bool | None:
        """``history`` holds the results of the epochs that a resumed run has behind it."""
        return None

    def on_epoch_end(self, trainer: Any, result: Result) -> bool | None:
        """Called after validation, and before the epoch's checkpoint is written."""
        return None


class EarlyStopping(Callback):
    """End the fit after ``patience`` epochs in which ``metric`` has not improved by ``min_delta``.

    Example::

        trainer.fit(100, callbacks=[EarlyStopping("val_accuracy", mode="max", patience=5)])
    """

    def __init__(
        self, metric: str = "val_loss", mode: str = "min", patience: int = 3, min_delta: float = 0.0
    ) -> None:
        check_count("patience", patience, 1)
        if not isinstance(min_delta, int | float) or not min_delta >= 0:
            raise ArgumentError(f"min_delta must be a number of at least 0, not {min_delta!r}.")
        self.metric, self.mode = metric, mode
        self._patience, self._min_delta = patience, min_delta
        self._record = Record(metric, mode, min_delta)

    def on_fit_start(self, trainer: Any, history: Sequence[Result]) -> bool:
        self._record = Record(self.metric, self.mode, self._min_delta, history)
        return self._record.num_epochs_since >= self._patience

    def on_epoch_end(self, trainer: Any, result: Result) -> bool:
        self._record.is_broken_by(result)
        return self._record.num_epochs_since >= self._patience
