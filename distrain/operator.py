"""TrainingOperator: the training and validation loops, made to be overridden."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from distrain.config import same
from distrain.constants import NUM_SAMPLES, SCHEDULER_STEP
from distrain.engine.loop import TrainLoop
from distrain.engine.losses import accuracy, checked_count
from distrain.errors import ArgumentError
from distrain.metrics import torchmetrics
from distrain.metrics.meters import AverageMeterCollection, Deferred, Ratio, to_plain


class _GlobalStep:
    """A property without a setter's veto: a subclass that assigns the name keeps its own value."""

    def __get__(self, operator: Any, owner: type) -> int:
        return 0 if operator is None else operator._distrain_loop.position.global_step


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

    def __init__(self, config: dict[str, Any], loop: TrainLoop, loaders: tuple[Any, Any]) -> None:
        self._distrain_loop = loop
        parts, context = loop.parts, loop.context
        self.config = config
        wrap: Any = torch.compile if context.settings.compile else lambda model: model
        self.models: list[Any] = [wrap(model) for model in parts.models]
        self.optimizers = list(parts.optimizers)
        self.schedulers = list(parts.schedulers)
        self.model: Any = self.models[0]
        self.optimizer = self.optimizers[0]
        self.scheduler: Any = self.schedulers[0] if self.schedulers else None
        self.criterion = parts.criterion
        self.metrics = parts.metrics
        self.train_loader, self.validation_loader = loaders
        self.device = context.device
        self.world_rank = context.comm.rank
        self.world_size = context.comm.size
        self.local_rank = context.comm.local_rank
        self.use_fp16 = context.settings.precision_name == "fp16"
        self.use_gpu = context.device.type == "cuda"
        self.use_tqdm = bool(context.settings.use_tqdm)
        self.timers = context.timers

    def setup(self, config: dict[str, Any]) -> None:
        """Called once the creators have run, and again whenever the config changes."""

    def train_epoch(self, iterator: Iterable[Any], info: dict[str, Any]) -> dict[str, Any]:
        """Train on this call's batches, step the schedulers and return the metrics."""
        loop = self._distrain_loop
        meters = AverageMeterCollection()
        for batch in iterator:
            position = loop.position
            batch_info = {**info, "batch_idx": position.batch, "global_step": position.global_step}
            with loop.scheduling(per_batch=info.get(SCHEDULER_STEP) == "batch"):
                returned = self.train_batch(batch, batch_info)
            metrics = _with_count(
                _checked(returned, "train_batch"), loop.optimizer_step.counted_loss
            )
            meters.update(metrics, n=metrics.get(NUM_SAMPLES, loop.num_samples))
            losses = (value for name, value in metrics.items() if "loss" in str(name))
            loop.last_loss = next(losses, None)
        if loop.is_at_epoch_end:
            loop.end_epoch(step_schedulers=info.get(SCHEDULER_STEP) == "epoch")
        return meters.summary()

    def train_batch(self, batch: Any, batch_info: dict[str, Any]) -> dict[str, Any]:
        """Train on ``(*inputs, target)``, or on a mapping whose model returns its own loss."""
        loop = self._distrain_loop
        loop.optimizer_step.clear_gradients(self.optimizers)
        with loop.layout.applied(), loop.optimizer_step.lending(self.optimizers):
            scored = loop.forward(self.model, self.criterion, batch)
            loss = scored.reported_loss()
            loop.post({"train_loss": loss}, loop.num_samples)  # to travel with the gradients
            loop.optimizer_step.backward(scored.loss, scored.count, scored.is_sum)
            loop.share_buffers_early()
            loop.optimizer_step.step(self.optimizers)
        return loop.reported({"train_loss": loss})

    def validate(self, val_iterator: Iterable[Any], info: dict[str, Any]) -> dict[str, Any]:
        """Score this worker's validation batches and return the metrics."""
        loop = self._distrain_loop
        meters = AverageMeterCollection()
        step = loop.position.global_step
        with torch.no_grad():
            for index, batch in enumerate(val_iterator):
                batch_info = {**info, "batch_idx": index, "global_step": step}
                metrics = _checked(self.validate_batch(batch, batch_info), "validate_batch")
                meters.update(metrics, n=metrics.get(NUM_SAMPLES, loop.num_samples))
        return meters.summary()

    def validate_batch(self, batch: Any, batch_info: dict[str, Any]) -> dict[str, Any]:
        """Score one batch: ``val_loss``, and ``val_accuracy`` if the targets are classes."""
        loop = self._distrain_loop
        with loop.layout.applied():
            scored = loop.forward(self.model, self.criterion, batch)
        torchmetrics.update(loop.parts.metrics, scored, self.criterion)
        metrics = {"val_loss": scored.reported_loss()}
        if (correct := accuracy(scored, self.criterion)) is not None:
            metrics["val_accuracy"] = correct
        return loop.reported(metrics)

    def state_dict(self) -> Any:
        """What this operator needs in order to resume."""
        return None

    def load_state_dict(self, state: Any) -> None:
        """Take back what ``state_dict`` returned."""

    def autocast(self) -> AbstractContextManager[Any]:
        """A context for the forward pass and the loss, in the trainer's precision."""
        return self._distrain_loop.optimizer_step.precision.autocast()

    def backward(self, loss: torch.Tensor, count: Any = None) -> None:
        """``loss.backward()`` with loss scaling and accumulation. Follow it with ``self.step``.

        ``count`` says how many things, such as tokens, the loss is a mean over, if not samples.
        """
        self._distrain_loop.optimizer_step.backward(
            loss, None if count is None else checked_count(count)
        )

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        """Clip, step and clear the gradients, if the accumulation is full and none overflowed."""
        self._distrain_loop.optimizer_step.step([optimizer])

    def log_scalar(self, name: str, value: Any) -> None:
        """Log rank 0's number to the ``run_dir`` of ``fit``, if there is one."""
        loop = self._distrain_loop
        loop.context.log_buffer.add_scalar(name, _logged_step(loop), value)

    def log_image(self, name: str, image: Any) -> None:
        """Log an image or a batch of them, as bytes or in [0, 1], with the channels first."""
        loop = self._distrain_loop
        loop.context.log_buffer.add_image(name, _logged_step(loop), image)


def _logged_step(loop: TrainLoop) -> int:
    """The batches done, with the one at hand."""
    return loop.position.global_step + loop.has_batch


def _checked(metrics: Any, source: str) -> Mapping[str, Any]:
    if not isinstance(metrics, Mapping | None):
        raise ArgumentError(
            f"{source} must return a dict of metrics, not {type(metrics).__name__}."
        )
    return metrics or {}


def _with_count(
    metrics: Mapping[str, Any], counted: tuple[torch.Tensor, float] | None
) -> Mapping[str, Any]:
    """Give its count to the metric that is the loss, so that the workers' means join exactly."""
    if counted is None or any(isinstance(value, Ratio | Deferred) for value in metrics.values()):
        return metrics
    loss = Ratio.of(counted[0].item(), counted[1])
    return {name: loss if _is_value(value, loss) else value for name, value in metrics.items()}


def _is_value(value: Any, loss: float) -> bool:
    value = to_plain(value)
    return isinstance(value, float) and same(value, loss)
