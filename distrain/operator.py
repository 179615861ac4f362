"""TrainingOperator: the training and validation loops, made to be overridden."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from distrain.constants import NUM_SAMPLES, SCHEDULER_STEP
from distrain.errors import ArgumentError
from distrain.meters import AverageMeterCollection, Ratio
from distrain.replica.losses import accuracy, forward
from distrain.replica.stepper import Stepper


class _GlobalStep:
    """A property without a setter's veto: a subclass that assigns the name keeps its own value."""

    def __get__(self, operator: Any, owner: type) -> int:
        return 0 if operator is None else operator._distrain_stepper.position.global_step


class TrainingOperator:
    """Runs the batches on one worker. Subclass it and pass it as ``training_operator_cls``.

    Example::

        class Autoencoder(TrainingOperator):
            def train_batch(self, batch, batch_info):
                images, _ = batch
                with self.autocast():
                    loss = self.criterion(self.model(images), images)
                self.backward(loss)
                self.step(self.optimizer)
                return {"train_loss": loss}
    """

    global_step = _GlobalStep()

    def __init__(self, config: dict[str, Any], stepper: Stepper, loaders: tuple[Any, Any]) -> None:
        self._distrain_stepper = stepper
        parts, site = stepper.parts, stepper.site
        self.config = config
        self.models: list[Any] = list(parts.models)
        self.optimizers = list(parts.optimizers)
        self.schedulers = list(parts.schedulers)
        self.model: Any = self.models[0]
        self.optimizer = self.optimizers[0]
        self.scheduler: Any = self.schedulers[0] if self.schedulers else None
        self.criterion = parts.criterion
        self.train_loader, self.validation_loader = loaders
        self.device = site.device
        self.world_rank = site.peers.rank
        self.world_size = site.peers.size
        self.local_rank = site.peers.local_rank
        self.use_fp16 = site.settings.precision_name == "fp16"
        self.use_gpu = site.device.type == "cuda"
        self.use_tqdm = bool(site.settings.use_tqdm)
        self.timers = site.timers

    def setup(self, config: dict[str, Any]) -> None:
        """Called once the creators have run, and again whenever the config changes."""

    def train_epoch(self, iterator: Iterable[Any], info: dict[str, Any]) -> dict[str, Any]:
        """Train on this call's batches, step the schedulers and return the metrics."""
        stepper = self._distrain_stepper
        meters = AverageMeterCollection()
        for batch in iterator:
            position = stepper.position
            batch_info = {**info, "batch_idx": position.batch, "global_step": position.global_step}
            with stepper.scheduling(per_batch=info.get(SCHEDULER_STEP) == "batch"):
                metrics = self.train_batch(batch, batch_info)
            _record(meters, metrics, stepper.num_samples, "train_batch")
            stepper.last_loss = (metrics or {}).get("train_loss")
        if stepper.is_at_epoch_end:
            stepper.end_epoch(step_schedulers=info.get(SCHEDULER_STEP) == "epoch")
        return meters.summary()

    def train_batch(self, batch: Any, batch_info: dict[str, Any]) -> dict[str, Any]:
        """Train on ``(*inputs, target)``, or on a mapping whose model returns its own loss."""
        stepper = self._distrain_stepper
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        with stepper.site.timers.record("forward"), stepper.precision.autocast():
            scored = forward(self.model, self.criterion, batch)
        stepper.backward(scored.loss, scored.count, is_sum=scored.is_sum)
        for optimizer in self.optimizers:
            stepper.step(optimizer)
        return {"train_loss": scored.reported_loss(), NUM_SAMPLES: stepper.num_samples}

    def validate(self, val_iterator: Iterable[Any], info: dict[str, Any]) -> dict[str, Any]:
        """Score this worker's validation batches and return the metrics."""
        stepper = self._distrain_stepper
        meters = AverageMeterCollection()
        step = stepper.position.global_step
        with torch.no_grad():
            for index, batch in enumerate(val_iterator):
                batch_info = {**info, "batch_idx": index, "global_step": step}
                metrics = self.validate_batch(batch, batch_info)
                _record(meters, metrics, stepper.num_samples, "validate_batch")
        return meters.summary()

    def validate_batch(self, batch: Any, batch_info: dict[str, Any]) -> dict[str, Any]:
        """Score one batch: ``val_loss``, and ``val_accuracy`` if the targets are classes."""
        stepper = self._distrain_stepper
        with stepper.site.timers.record("forward"), stepper.precision.autocast():
            scored = forward(self.model, self.criterion, batch)
        metrics = {"val_loss": scored.reported_loss(), NUM_SAMPLES: stepper.num_samples}
        correct: Ratio | None = accuracy(scored, self.criterion)
        return metrics if correct is None else metrics | {"val_accuracy": correct}

    def state_dict(self) -> Any:
        """What this operator needs in order to resume."""
        return None

    def load_state_dict(self, state: Any) -> None:
        """Take back what ``state_dict`` returned."""

    def autocast(self) -> AbstractContextManager[Any]:
        """A context for the forward pass and the loss, in the trainer's precision."""
        return self._distrain_stepper.precision.autocast()

    def backward(self, loss: torch.Tensor) -> None:
        """``loss.backward()`` with loss scaling. Follow it with ``self.step``."""
        self._distrain_stepper.backward(loss)

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        """``optimizer.step()`` unless fp16 overflowed, then ``optimizer.zero_grad()``."""
        self._distrain_stepper.step(optimizer)


def _record(meters: AverageMeterCollection, metrics: Any, num_samples: int, source: str) -> None:
    metrics = {} if metrics is None else metrics
    if not isinstance(metrics, Mapping):
        raise ArgumentError(
            f"{source} must return a dict of metrics, not {type(metrics).__name__}."
        )
    meters.update(metrics, n=metrics.get(NUM_SAMPLES, num_samples))
