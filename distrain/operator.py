"""TrainingOperator: the training and validation loops, made to be overridden."""

import inspect
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch

from distrain.compat.raysgd import RegisteringOperator, chosen_optimizers, with_scheduler_step
from distrain.config import same
from distrain.constants import NUM_SAMPLES, SCHEDULER_STEP
from distrain.errors import ArgumentError
from distrain.metrics import losses, tokens, torchmetrics
from distrain.metrics.arrays import ArrayMeans
from distrain.metrics.functions import target_of
from distrain.metrics.meters import (
    AverageMeterCollection,
    Deferred,
    Ratio,
    resolve,
    to_plain,
    with_count,
)
from distrain.optimizers import zero_grad

if TYPE_CHECKING:
    from distrain.step.context import StepContext


class _FromStep:
    """An attribute that an operator reads from its step, until it assigns one of its own."""

    def __init__(self, path: str) -> None:
        self._get = attrgetter(path)

    def __get__(self, operator: Any, owner: type) -> Any:
        return None if operator is None else self._get(operator._distrain_step)


class _Given:
    """A part from the creators. Its use is noted, as that of a config's key is."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, operator: Any, owner: type) -> Any:
        if operator is None:
            return None
        operator._distrain_step.used.add(self._name)
        return operator._distrain_step.given[self._name]


class TrainingOperator(RegisteringOperator):
    """Runs the batches on one worker. Subclass it and pass it as ``training_operator_cls``.

    A closure that it gives to ``optimizer.step`` returns the loss over all workers. An optimizer
    with ``train`` and ``eval``, as a schedule-free one, is in eval mode for scoring and export.

    Attributes:
        config: The trainer's config, with what the creators wrote into it.
        models, optimizers, schedulers: Lists of what the creators returned.
        model, optimizer, scheduler: The first of each. ``scheduler`` may be None.
        criterion, metrics: What ``loss_creator`` and ``metrics_creator`` returned.
        train_loader, validation_loader: Loaders that yield this rank's batches.
        device, world_rank, world_size, local_rank: Where this worker runs.
        global_step: The number of updates so far, skipped ones too.
        updates_per_epoch: Given the workers and accumulation. None if the loader has no length.
        timers: ``with self.timers.record(name):`` adds a block to the profile.
        use_fp16, use_gpu, use_tqdm, scheduler_step_freq: The trainer's settings.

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

    model, models = _Given(), _Given()
    optimizer, optimizers = _Given(), _Given()
    scheduler, schedulers = _Given(), _Given()
    criterion, metrics = _Given(), _Given()
    train_loader, validation_loader, updates_per_epoch = _Given(), _Given(), _Given()
    global_step = _FromStep("position.global_step")
    scheduler_step_freq = _FromStep("context.settings.scheduler_step_freq")

    _distrain_step: "StepContext"

    def __init_subclass__(cls, **keywords: Any) -> None:
        """A placeholder such as ``model = None`` in the class must not hide the real thing."""
        super().__init_subclass__(**keywords)
        for name, member in vars(TrainingOperator).items():
            own = getattr(cls, name, None)
            if isinstance(member, _Given) and isinstance(own, list | dict | None) and not own:
                setattr(cls, name, member)

    def __init__(self, config: dict[str, Any], step: "StepContext") -> None:
        self._distrain_step, self.config, context = step, config, step.context
        # A part from a creator wins over the class's own member. RaySGD 1.x has set none.
        for name in () if context.settings.is_registered else step.components.by_attribute():
            if not isinstance(inspect.getattr_static(type(self), name), _Given):
                setattr(self, name, step.given[name])
                step.used.add(name)
        self.device = context.device
        self.world_rank = context.comm.rank
        self.world_size = context.comm.size
        self.local_rank = context.comm.local_rank
        self.use_fp16 = context.settings.precision_name == "fp16"
        self.use_gpu = context.device.type == "cuda"
        self.use_tqdm = bool(context.settings.use_tqdm)
        self.timers = context.timers

    def setup(self, config: dict[str, Any]) -> None:
        """Called after the creators have run, and again if a change of config can affect it.

        Args:
            config: The same dict as ``self.config``.
        """

    def train_epoch(
        self, iterator: Iterable[Any], info: dict[str, Any], *args: Any, **keywords: Any
    ) -> dict[str, Any]:
        """Train on this call's batches, step the schedulers and return the metrics.

        An override may skip batches, and iterating again replays this call's. A loop that trains on
        ``self.train_loader`` gets the same batches; any other pass over that covers the whole epoch
        and counts no steps. If it never steps the schedulers, distrain does. Sums of its own count
        dummy batches and are lost in a failure, unlike those of an ``AverageMeterCollection``.

        Args:
            iterator: This rank's batches, on its device. Taking one ends the one before.
            info: The ``info`` given to ``train``, with ``SCHEDULER_STEP``, ``NUM_STEPS``,
                ``USE_FP16`` and ``epoch_idx`` added. ``NUM_STEPS`` is in batches, as the loop is.
            *args, **keywords: Unused. An override that also takes ``num_steps`` and ``epoch_idx``
                is given them, and may pass them on.
        """
        step = self._distrain_step
        meters = step.meters = AverageMeterCollection()
        info = with_scheduler_step(self, info)
        for batch in iterator:
            position, current = step.position, step.batch
            batch_info = {**info, "batch_idx": position.batch, "global_step": position.global_step}
            current.steps_schedulers = info.get(SCHEDULER_STEP) == "batch"
            returned = self.train_batch(batch, batch_info)
            if step.updater.is_step_done:
                step.updater.step_schedulers()
            counted, names = step.batch.counted_loss, step.weighing.loss_names
            metrics = _with_count(_checked(returned, "train_batch"), counted, names)
            meters.update(metrics, n=metrics.get(NUM_SAMPLES, step.batch.num_samples))
            current.shown_loss = next((v for k, v in metrics.items() if "loss" in str(k)), None)
        step.end_epoch_if_done(step_schedulers=info.get(SCHEDULER_STEP) == "epoch")
        return meters.summary()

    def train_batch(self, batch: Any, batch_info: dict[str, Any]) -> dict[str, Any]:
        """Run forward, backward and the optimizers on one batch, and return its metrics.

        Args:
            batch: ``(*inputs, target)``, or a mapping for a model that returns its own loss.
            batch_info: The epoch's ``info``, with ``batch_idx`` and ``global_step``.
        """
        step = self._distrain_step
        if step.updater.direct_steps.needs_closure:
            return _train_with_closure(self, batch)
        zero_grad(optimizers := chosen_optimizers(self))
        with step.channels_last(), step.gradient_views(optimizers):
            output = step.forward(self.model, self.criterion, batch)
            metrics = step.training_metrics(output, self, batch)
            step.record_metrics(metrics, step.batch.num_samples)
            step.updater.backward(output.loss, output.count, output.is_sum)
            step.broadcast_buffers()
            step.updater.step(optimizers)
        return _reported(step, metrics)

    def validate(self, val_iterator: Iterable[Any], info: dict[str, Any]) -> dict[str, Any]:
        """Evaluate this rank's validation batches and return the metrics.

        Args:
            val_iterator: This rank's batches, on its device.
            info: The ``info`` given to the trainer's ``validate``.
        """
        step, meters = self._distrain_step, AverageMeterCollection()
        is_default, arrays = uses_defaults(self, ["validate_batch"]), ArrayMeans()
        with torch.no_grad():
            for index, batch in enumerate(val_iterator):
                batch_info = {**info, "batch_idx": index, "global_step": step.position.global_step}
                run = partial(_validate_batch, self, batch, batch_info)
                metrics = run() if is_default else step.weighing.validating(run)
                arrays.update(metrics, step.batch.num_samples)
                meters.update(metrics, n=metrics.get(NUM_SAMPLES, step.batch.num_samples))
        return meters.summary() | arrays.summary()

    def validate_batch(self, batch: Any, batch_info: dict[str, Any]) -> dict[str, Any]:
        """Return one batch's ``val_loss``, and ``val_accuracy`` if its targets are classes.

        Args:
            batch: As for ``train_batch``.
            batch_info: The call's ``info``, with ``batch_idx`` and ``global_step``.
        """
        step = self._distrain_step
        with step.channels_last():
            output = step.forward(self.model, self.criterion, batch)
        torchmetrics.update(step.components.metrics, output, self.criterion)
        metrics = {"val_loss": output.reported_loss()}
        if (accuracy := losses.accuracy(output, self.criterion)) is not None:
            metrics["val_accuracy"] = accuracy
        if tokens.is_over_tokens(output, self.model):
            metrics[tokens.LOG_PERPLEXITY] = tokens.log_perplexity(
                output, self.model, self.criterion
            )
        if step.scored_set is not None and step.batch.num_samples:
            predicted = step.as_output(losses.by_sample(output.returned))
            step.scored_set.add(step.batch.index, predicted, target_of(batch))
        return _reported(step, metrics)

    def predict_batch(self, batch: Any, batch_info: dict[str, Any]) -> Any:
        """Return one batch's outputs: tensors with the samples first, in any nesting.

        Args:
            batch: As for ``train_batch``, or only the inputs.
            batch_info: Has ``batch_idx`` and ``global_step``.
        """
        with self.autocast():
            return losses.predict(self.model, batch, self._distrain_step.training_inputs)

    def state_dict(self) -> Any:
        """Return whatever this operator needs in order to resume. Checkpoints include it."""
        return None

    def load_state_dict(self, state: Any) -> None:
        """Restore the operator after a load, a recovery or a change of config.

        Args:
            state: What ``state_dict`` returned.
        """

    def autocast(self) -> AbstractContextManager[Any]:
        """Return a context for the forward pass and the loss, in the trainer's precision."""
        return self._distrain_step.updater.precision.autocast()

    def backward(self, loss: torch.Tensor, count: float | torch.Tensor | None = None) -> None:
        """``loss.backward()`` with loss scaling and accumulation. Follow it with ``self.step``.

        Afterwards ``.grad`` holds the unscaled gradients of this one batch. Accumulation therefore
        costs an operator one more copy of the gradients.

        Args:
            loss: A mean or a sum over this rank's batch.
            count: How many items, such as tokens, it is a mean over. By default the loss tells.
                One that is compiled, or comes from a custom autograd function, is taken for a mean
                over samples. A constant that equals the first batch's size is taken for that size.
        """
        count = None if count is None else losses.checked_count(count)
        self._distrain_step.weighing.backward(loss, count)

    def step(self, optimizer: torch.optim.Optimizer) -> bool:
        """Clip, update and clear the gradients, unless they overflowed or are still accumulating.

        Args:
            optimizer: One of ``self.optimizers``.

        Returns:
            Whether the weights were updated.
        """
        return self._distrain_step.updater.own_step(optimizer)

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Join the workers' rows in rank order, with gradients. Dummy batches are left out.

        The loss may cover all rows, or just this worker's own against the gathered ones.

        Args:
            tensor: This worker's rows. Workers may have different numbers of them.
        """
        return self._distrain_step.all_gather(tensor)

    def log_scalar(self, name: str, value: Any) -> None:
        """Log rank 0's value to the ``run_dir`` of ``fit``, if there is one.

        Args:
            name: The tag in TensorBoard.
            value: A number, or a tensor that holds one.
        """
        step = self._distrain_step
        step.context.log_buffer.add_scalar(name, step.transaction.step_number, value)

    def log_image(self, name: str, image: Any) -> None:
        """Log rank 0's image, or batch of images, to the same place as ``log_scalar``.

        Args:
            name: The tag in TensorBoard.
            image: H x W, C x H x W or N x C x H x W, as uint8 or as floats in [0, 1].
        """
        step = self._distrain_step
        step.context.log_buffer.add_image(name, step.transaction.step_number, image)


def overrides(operator: TrainingOperator, method: str) -> bool:
    return getattr(type(operator), method) is not getattr(TrainingOperator, method)


def has_custom_loop(operator: TrainingOperator) -> bool:
    return overrides(operator, "train_epoch") or overrides(operator, "train_batch")


def uses_defaults(operator: TrainingOperator, methods: Iterable[str]) -> bool:
    """Whether none of the methods is replaced, in the class or on the instance."""
    return not any(overrides(operator, name) or name in vars(operator) for name in methods)


def _train_with_closure(operator: TrainingOperator, batch: Any) -> dict[str, Any]:
    """The default step for an optimizer such as LBFGS. It reports the loss before the update."""
    step, metrics = operator._distrain_step, dict[str, Deferred]()

    def closure() -> torch.Tensor:
        zero_grad(operator.optimizers)
        output = step.forward(operator.model, operator.criterion, batch)
        if not metrics:
            metrics["train_loss"] = output.reported_loss()
            step.record_metrics(metrics, step.batch.num_samples)
        step.updater.backward(output.loss, output.count, output.is_sum)
        step.broadcast_buffers()
        return output.loss

    step.updater.direct_steps.step_with_closure(operator.optimizers, closure)
    return _reported(step, metrics)


def _validate_batch(operator: TrainingOperator, *arguments: Any) -> Mapping[str, Any]:
    return _checked(operator.validate_batch(*arguments), "validate_batch")


def _reported(step: "StepContext", metrics: dict[str, Any]) -> dict[str, Any]:
    values = metrics if step.defers_metrics else {k: resolve(v) for k, v in metrics.items()}
    return {**values, NUM_SAMPLES: step.batch.num_samples}


def _checked(metrics: Any, source: str) -> Mapping[str, Any]:
    if type(metrics) is not dict and not isinstance(metrics, Mapping | None):
        raise ArgumentError(
            f"{source} must return a dict of metrics, not {type(metrics).__name__}."
        )
    return metrics or {}


def _with_count(
    metrics: Mapping[str, Any], counted: tuple[torch.Tensor | None, Any] | None, names: set[str]
) -> Mapping[str, Any]:
    """Attach the loss's count to the metric that reports it, so that the ranks reduce exactly.

    ``names`` keeps which metrics those are, for batches whose loss is out of sight.
    """
    if counted is None or any(isinstance(value, (Ratio, Deferred)) for value in metrics.values()):
        return metrics
    loss, count = counted
    if loss is not None:
        names.clear()
        names.update(name for name, value in metrics.items() if _is_same_loss(value, loss))
    return {
        name: with_count(value, count) if name in names else value
        for name, value in metrics.items()
    }


def _is_same_loss(value: Any, loss: torch.Tensor) -> bool:
    if type(value) is torch.Tensor and not value.is_cpu:  # reading it would make the host wait
        return value.numel() == 1 and value.data_ptr() == loss.data_ptr()
    return isinstance(value := to_plain(value), float) and same(value, loss.item())
