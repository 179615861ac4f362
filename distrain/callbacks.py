"""Callbacks for ``TorchTrainer.fit``. They run in the calling process."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from distrain.errors import ArgumentError
from distrain.metrics.best import BestMetric, required_mode
from distrain.metrics.reduction import Result
from distrain.settings import check_count

if TYPE_CHECKING:
    from distrain.trainer import TorchTrainer

__all__ = ["Callback", "EarlyStopping"]


class Callback:
    """The base of ``fit``'s callbacks. Override any hook. True from one ends the fit."""

    def on_fit_start(self, trainer: "TorchTrainer", history: Sequence[Result]) -> bool | None:
        """Called before training starts or resumes.

        Args:
            trainer: The trainer whose ``fit`` is running.
            history: The results that a resumed run already has.
        """
        return None

    def on_epoch_end(self, trainer: "TorchTrainer", result: Result) -> bool | None:
        """Called when an epoch has ended, before ``on_validation_end`` and the checkpoint.

        Args:
            trainer: The trainer whose ``fit`` is running.
            result: The training metrics, with those of validation if one was due.
        """
        return None

    def on_validation_end(self, trainer: "TorchTrainer", result: Result) -> bool | None:
        """Called for each row of the history, before its checkpoint is written.

        Args:
            trainer: The trainer whose ``fit`` is running.
            result: The validation's metrics, and training's since the one before.
        """
        return None

    def on_fit_end(self, trainer: "TorchTrainer", history: Sequence[Result]) -> None:
        """Called once the last checkpoint is written, unless the fit has raised or was interrupted.

        Args:
            trainer: The trainer whose ``fit`` is running.
            history: What ``fit`` is about to return.
        """


class EarlyStopping(Callback):
    """Ends the fit once a metric has stopped improving. A resumed run keeps its count.

    Args:
        metric: A number in each result.
        mode: ``"min"`` or ``"max"``, whichever is better. Required unless the name tells.
        patience: How many validations in a row without improvement end the fit.
        min_delta: By how much a result must beat the best one to count as an improvement.

    Example::

        trainer.fit(100, callbacks=[EarlyStopping("val_accuracy", patience=5)])
    """

    def __init__(
        self,
        metric: str = "val_loss",
        mode: str | None = None,
        patience: int = 3,
        min_delta: float = 0.0,
    ) -> None:
        check_count("patience", patience, 1)
        if not isinstance(min_delta, int | float) or not min_delta >= 0:
            raise ArgumentError(f"min_delta must be a number of at least 0, not {min_delta!r}.")
        self.metric, self.mode = metric, required_mode(metric) if mode is None else mode
        self._patience, self._min_delta = patience, min_delta
        self._best = BestMetric(metric, self.mode, min_delta)

    def on_fit_start(self, trainer: "TorchTrainer", history: Sequence[Result]) -> bool:
        self._best = BestMetric(self.metric, self.mode, self._min_delta, history)
        return self._best.num_results_since >= self._patience

    def on_validation_end(self, trainer: "TorchTrainer", result: Result) -> bool | None:
        return self.on_epoch_end(trainer, result)  # which subclasses override

    def on_epoch_end(self, trainer: "TorchTrainer", result: Result) -> bool:
        self._best.update(result)
        return self._best.num_results_since >= self._patience
