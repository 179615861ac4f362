"""Callbacks for ``TorchTrainer.fit``. They run in the calling process."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from distrain.errors import ArgumentError
from distrain.metrics.best import BestMetric
from distrain.metrics.reduction import Result
from distrain.settings import check_count

if TYPE_CHECKING:
    from distrain.trainer import TorchTrainer

__all__ = ["Callback", "EarlyStopping"]


class Callback:
    """The base of ``fit``'s callbacks. Override either hook, and return True from it to stop."""

    def on_fit_start(self, trainer: "TorchTrainer", history: Sequence[Result]) -> bool | None:
        """Called before training starts or resumes.

        Args:
            trainer: The trainer whose ``fit`` is running.
            history: The result of each epoch that a resumed run has already done.
        """
        return None

    def on_epoch_end(self, trainer: "TorchTrainer", result: Result) -> bool | None:
        """Called after validation, and before the epoch's checkpoint is written.

        Args:
            trainer: The trainer whose ``fit`` is running.
            result: The epoch's training and validation metrics.
        """
        return None


class EarlyStopping(Callback):
    """Ends the fit once a metric has stopped improving. A resumed run keeps its count.

    Args:
        metric: A number in each epoch's result.
        mode: ``"min"`` or ``"max"``, whichever is better.
        patience: How many epochs in a row without improvement end the fit.
        min_delta: By how much an epoch must beat the best one to count as an improvement.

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
        self._best = BestMetric(metric, mode, min_delta)

    def on_fit_start(self, trainer: "TorchTrainer", history: Sequence[Result]) -> bool:
        self._best = BestMetric(self.metric, self.mode, self._min_delta, history)
        return self._best.num_results_since >= self._patience

    def on_epoch_end(self, trainer: "TorchTrainer", result: Result) -> bool:
        self._best.update(result)
        return self._best.num_results_since >= self._patience
