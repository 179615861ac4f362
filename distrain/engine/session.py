"""Everything that one worker builds from one config."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from distrain.config import Config, Key, merge
from distrain.constants import BATCH_COUNT, NUM_SAMPLES, SCHEDULER_STEP
from distrain.context import Components, WorkerContext
from distrain.data import order
from distrain.data.reader import Position
from distrain.distributed.rng import derive, seed_globals
from distrain.engine import models
from distrain.engine.creators import Creators
from distrain.engine.extras import Extras
from distrain.engine.loaders import Loaders
from distrain.engine.loop import TrainLoop
from distrain.engine.step import CallState
from distrain.errors import ArgumentError
from distrain.metrics import torchmetrics
from distrain.metrics.losses import NO_LOSS
from distrain.metrics.meters import Summary, to_plain
from distrain.metrics.progress import ProgressCallback
from distrain.metrics.reduction import Result
from distrain.operator import TrainingOperator, has_custom_loop
from distrain.parallel import ParallelStrategy, create_strategy


class TrainingSession:
    """Owns the components, loaders, operator and loop of one config.

    Building a session leaves the previous one untouched, so a failed change of config is harmless.
    """

    def __init__(self, context: WorkerContext, config: Config, seed: int, loaders: Loaders) -> None:
        self.context, self.config, self.loaders = context, config, loaders
        self.training, self.validation = loaders.distribute(context)
        creators = Creators(context.settings, merge(config, loaders.written))
        self.trackers = creators.trackers
        self.trackers["data"] = loaders.tracker
        self._keys_read_earlier: set[Key] = set()
        strategy = create_strategy(context)
        self.components = _create_components(context, creators, strategy, seed)
        self.loop = TrainLoop(context, self.components, strategy, seed)
        self.first_operator_hook_id = models.next_hook_id()
        self.operator = self._create_operator(creators.config)
        modules = nn.ModuleList(self.components.models).modules()
        self._always_in_eval = [module for module in modules if not module.training]
        self._epoch_at_call = self._skipped_steps_at_call = 0
        self._check_default_loop()
        self.extras = Extras(self.components)
        self.loop.connect(self.extras)

    @property
    def keys_read(self) -> set[Key]:
        return self._keys_read_earlier.union(*(tracker.reads for tracker in self.trackers.values()))

    def add_keys_read(self, keys: set[Key]) -> None:
        """Count the config keys that were read before a checkpoint was saved."""
        self._keys_read_earlier |= keys

    def train(
        self, num_steps: int | None, info: dict[str, Any], on_progress: ProgressCallback | None
    ) -> Result:
        self._epoch_at_call = self.loop.position.epoch
        self._skipped_steps_at_call = self.loop.num_skipped_steps
        self._set_mode(training=True)
        info = {SCHEDULER_STEP: self.loop.schedulers.frequency, **info}
        returned, call = self.loop.train(self.operator, self.training, num_steps, info, on_progress)
        return self.common_result() | _result("train_epoch", returned, call)

    def common_result(self) -> Result:
        """The part of the latest training result that is the same on all ranks."""
        result: Result = {"epoch": self._epoch_at_call + 1, "lr": self.loop.last_lr}
        if self.context.settings.precision_name == "fp16":
            result["skipped_steps"] = self.loop.num_skipped_steps - self._skipped_steps_at_call
        return result

    def validate(self, num_steps: int | None, info: dict[str, Any]) -> Result:
        if self.validation is None:
            raise ArgumentError(
                "There is no validation loader. Have data_creator return (training, validation)."
            )
        self._set_mode(training=False)
        metrics = self.components.metrics
        for metric in metrics.values():
            metric.reset()
        try:
            with self.extras.evaluating():
                returned, call = self.loop.validate(self.operator, self.validation, num_steps, info)
        finally:  # the two loaders may have the same data set
            order.set_epoch(self.training.loader, self.loop.position.epoch)
        result = _result("validate", returned, call)
        if call.num_batches and not call.num_samples:
            result[NUM_SAMPLES] = 0  # even if the operator counted its dummy batch
        synced = torchmetrics.compute(metrics, self.context.comm, call.counts[1] > 0)
        return {k: v for k, v in result.items() if k.removeprefix("last_") not in synced} | synced

    def fast_paths(self) -> dict[str, bool]:
        is_fast = self.context.settings.fast_paths
        return {
            "whole_batches": self.training.reader.takes_whole_batches,
            "side_stream": is_fast and self.context.device.type == "cuda",
            "channels_last": bool(self.loop.layout),
            "deferred_metrics": is_fast and not has_custom_loop(self.operator),
            "gradient_views": self.loop.strategy.has_used_gradient_views,
            "overlap": self.loop.strategy.has_overlapped,
            "run_ahead": self.loop.strategy.has_run_ahead,
            "fused_optimizer": self.loop.optimizer_step.fused.has_fused,
        }

    def close(self) -> None:
        self.loop.close()
        for loader in filter(None, (self.training, self.validation)):
            loader.reader.close()

    def _set_mode(self, training: bool) -> None:
        for model in self.components.models:
            model.train(training)
        for module in self._always_in_eval:
            module.training = False

    def _create_operator(self, config: Config) -> TrainingOperator:
        loop = self.loop
        loaders = [
            loader and loader.for_operator(lambda: (loop.seed, loop.position))
            for loader in (self.training, self.validation)
        ]
        operator_cls = self.context.settings.training_operator_cls
        view = self.trackers["operator"].view(config) if operator_cls else config
        operator: TrainingOperator = (operator_cls or TrainingOperator)(view, loop, loaders)
        seed_globals(derive(loop.seed, "setup"), self.context.device)
        operator.setup(view)
        return operator

    def _check_default_loop(self) -> None:
        if has_custom_loop(self.operator):
            return
        if self.operator.optimizer not in self.components.optimizers:
            raise ArgumentError(
                "The operator's setup has replaced self.optimizer, which would be neither stepped "
                "nor saved. Build the optimizer in optimizer_creator."
            )
        if len(self.components.models) > 1:
            raise ArgumentError(
                "model_creator returned several models, and the default loop trains only one. "
                "Pass a training_operator_cls that overrides train_batch."
            )
        if self.operator.criterion is None:
            batch = next(self.training.read(self.loop.seed, Position()), None)
            if batch is not None and not isinstance(batch.data, Mapping):
                raise ArgumentError(NO_LOSS)


def _create_components(
    context: WorkerContext, creators: Creators, strategy: ParallelStrategy, seed: int
) -> Components:
    seed_globals(seed, context.device)
    created = creators.models()
    wrapped = [strategy.setup_model(model) for model in created.items]
    optimizers = creators.optimizers(created)
    schedulers = creators.schedulers(optimizers)
    criterion = creators.criterion()
    if isinstance(criterion, nn.Module):
        criterion.to(context.device)
    metrics = {name: metric.to(context.device) for name, metric in creators.metrics().items()}
    return Components(created.items, wrapped, optimizers.items, schedulers, criterion, metrics)


def _result(method: str, returned: Any, call: CallState) -> Result:
    if not isinstance(returned, Mapping | None):
        raise ArgumentError(f"{method} must return a dict, not {type(returned).__name__}.")
    # The driver may have no GPU, so tensors move to the CPU here.
    own = {k: v if isinstance(v, Summary) else to_plain(v) for k, v in (returned or {}).items()}
    return dict(zip((BATCH_COUNT, NUM_SAMPLES), call.counts, strict=True)) | own
