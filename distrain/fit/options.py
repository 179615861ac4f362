"""The arguments of ``fit``, checked before any training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from distrain.callbacks import Callback, EarlyStopping
from distrain.checkpoint import PathLike
from distrain.data.reader import Position
from distrain.errors import ArgumentError
from distrain.fit.costs import MEASURED
from distrain.loggers import Logger
from distrain.metrics.best import check_mode, required_mode, unknown_metric
from distrain.metrics.meters import to_plain
from distrain.metrics.reduction import Result
from distrain.metrics.tokens import TOKENS_PER_SAMPLE
from distrain.session.creators import check_signature
from distrain.settings import Settings, check_count

_TRAINING_METRICS = (
    *("train_loss", "lr", "epoch", "global_step", "batch_count", "num_samples", "num_updates"),
    *("skipped_steps", TOKENS_PER_SAMPLE, *sorted(MEASURED)),
)
_VALIDATION_METRICS = (
    *("val_loss", "val_accuracy", "val_perplexity"),
    *("val_batch_count", "val_num_samples"),
)


@dataclass(frozen=True)
class Limit:
    """A point in training, which is reached at whichever of the two comes first."""

    epochs: int | None
    steps: int | None

    def is_reached(self, position: Position) -> bool:
        has_epochs = self.epochs is not None and position.epoch >= self.epochs
        return has_epochs or (self.steps is not None and position.global_step >= self.steps)


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    epochs: int | None
    max_steps: int | None
    validate_every: int | None
    run_dir: PathLike | None
    checkpoint_every: int | None
    keep_best: int
    log_every: int
    callbacks: Sequence[Any]
    loggers: Sequence[Logger]
    metric: str | None
    mode: str | None

    def __post_init__(self) -> None:
        if self.epochs is None and self.max_steps is None:
            raise ArgumentError("Say how long to train: pass epochs, max_steps or both.")
        for name in ("epochs", "max_steps", "validate_every", "checkpoint_every"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 1)
        check_count("keep_best", self.keep_best, 1)
        check_count("log_every", self.log_every, 1)
        if self.run_dir is None and (self.checkpoint_every or self.keep_best > 1):
            name = "checkpoint_every" if self.checkpoint_every else "keep_best"
            raise ArgumentError(f"{name} needs a run_dir to write to.")
        for name in ("callbacks", "loggers"):
            if not isinstance(given := getattr(self, name), list | tuple):
                raise ArgumentError(f"{name} must be a list, not {type(given).__name__}.")
        for logger in self.loggers:
            if not isinstance(logger, Logger):
                raise ArgumentError(
                    f"A logger must be an instance of distrain.loggers.Logger, not {logger!r}."
                )
        if not isinstance(self.metric, str | None):
            raise ArgumentError(f"metric must be a result's name, not {self.metric!r}.")
        if self.mode is not None:
            check_mode(self.mode)
        if self.metric is None and self.mode == "max":
            raise ArgumentError('mode="max" needs a metric, since the default is a loss.')
        object.__setattr__(self, "callbacks", list(map(_as_callback, self.callbacks)))

    @property
    def limit(self) -> Limit:
        return Limit(self.epochs, self.max_steps)

    def check_metrics(self, settings: Settings, validation_sets: Sequence[str | None]) -> None:
        """Refuse a metric that no result can have, where only distrain's code names them."""
        operator = settings.training_operator_cls
        stoppers = [callback for callback in self.callbacks if type(callback) is EarlyStopping]
        if operator is not None or len(stoppers) < len(self.callbacks):
            return
        possible = [*_TRAINING_METRICS, *(_VALIDATION_METRICS if validation_sets else ())]
        for name in filter(None, validation_sets):
            possible += [f"{metric}/{name}" for metric in _VALIDATION_METRICS]
        for metric in filter(None, (self.metric, *(stopper.metric for stopper in stoppers))):
            is_users = validation_sets and settings.metrics_creator and metric.startswith("val_")
            if not is_users and metric.removeprefix("last_") not in possible:
                raise unknown_metric(metric, dict.fromkeys(possible, 0))

    def goal(self, result: Result) -> tuple[str, str] | None:
        """The metric and mode that make a result the best: given, early stopping's, or a loss."""
        for callback in self.callbacks:
            if isinstance(callback, EarlyStopping) and self.metric in (None, callback.metric):
                return callback.metric, (self.metric and self.mode) or callback.mode
        losses = (name for name in ("val_loss", "train_loss") if name in result)
        if (metric := self.metric or next(losses, None)) is None:
            return None
        return metric, self.mode or required_mode(metric)


@dataclass(frozen=True)
class _Function(Callback):
    function: Callable[..., Any]

    def on_validation_end(self, trainer: Any, result: Result) -> bool:
        return to_plain(self.function(trainer, result)) is True


def _as_callback(callback: Any) -> Callback:
    if isinstance(callback, Callback):
        return callback
    if not callable(callback) or isinstance(callback, type):
        raise ArgumentError(
            f"A callback must be an instance of Callback or a function, not {callback!r}."
        )
    check_signature("A callback", callback, ["trainer", "result"])
    return _Function(callback)
