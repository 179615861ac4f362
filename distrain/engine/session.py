"""Everything that one worker builds from one config, and the two loops over it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from distrain.config import Config, Key, merge
from distrain.constants import BATCH_COUNT, NUM_SAMPLES, SCHEDULER_STEP
from distrain.context import WorkerContext
from distrain.data import order
from distrain.data.loaders import Loaders
from distrain.data.reader import LocalBatch, Position
from distrain.data.source import Source
from distrain.distributed.rng import derive, seed_globals
from distrain.engine import models
from distrain.engine.creators import Components, Creators
from distrain.engine.extras import Extras
from distrain.engine.iterators import Batches, TrainingBatches, ValidationBatches
from distrain.engine.loop import TrainLoop
from distrain.engine.losses import NO_LOSS
from distrain.errors import ArgumentError
from distrain.metrics import torchmetrics
from distrain.metrics.meters import Summary, is_dummy_batch, listener, to_plain
from distrain.metrics.progress import ProgressCallback
from distrain.metrics.reduction import Result
from distrain.operator import TrainingOperator


class TrainingSession:
    """Building one touches nothing of the last, so a change that fails leaves that one whole."""

    def __init__(self, context: WorkerContext, config: Config, seed: int, loaders: Loaders) -> None:
        self.context, self.config, self.loaders = context, config, loaders
        self.training = Source(context, loaders, for_training=True)
        self.validation = None if loaders.validation is None else Source(context, loaders, False)
        creators = Creators(context.settings, merge(config, loaders.written))
        self.trackers = creators.trackers
        self.trackers["data"] = loaders.tracker
        self.keys_read_earlier: set[Key] = set()  # before the state was saved
        self.loop = TrainLoop(context, _create_parts(context, creators, seed), seed)
        self.hook_mark = models.hook_mark()
        self.operator = self._create_operator(creators.config)
        modules = nn.ModuleList(self.loop.parts.models).modules()
        self._always_in_eval = [module for module in modules if not module.training]
        self.loop.has_own_loop = self._overrides("train_epoch") or self._overrides("train_batch")
        self.is_torn = False  # whether the last call failed between an update and its batch's end
        self._call_start = (0, 0)
        self._check_default_loop()
        self.extras = Extras(self.loop.parts)
        self.loop.connect(self.extras)
        self._open_shares: Iterator[LocalBatch] | None = None

    @property
    def keys_read(self) -> set[Key]:
        return self.keys_read_earlier.union(*(tracker.reads for tracker in self.trackers.values()))

    @property
    def is_divisible(self) -> bool:
        """Whether an epoch can be cut into several calls without the operator noticing."""
        return not self._overrides("train_epoch")

    def train(
        self, num_steps: int | None, info: dict[str, Any], on_progress: ProgressCallback | None
    ) -> Result:
        loop = self.loop
        self._call_start = (loop.position.epoch, loop.num_skipped_steps)
        self.is_torn = False
        self.context.step_log.open(is_shared=loop.optimizer_step.sync.is_active)
        batches = TrainingBatches(
            loop, self.training, self._take_shares(), num_steps, on_progress, self.is_divisible
        )
        listening = listener.set(loop.post)
        self._enter_mode(training=True)
        info = {SCHEDULER_STEP: loop.schedule.frequency, **info}
        try:
            with (
                self.context.timers.record("train_epoch"),
                self._deferring("train_epoch", "train_batch"),
            ):
                returned = self.operator.train_epoch(batches, info)
            self._open_shares = batches.finish()
        except BaseException:
            self.is_torn = loop.has_batch and loop.optimizer_step.num_updates > 0
            loop.abandon()
            if loop.is_at_epoch_end and not self._overrides("train_epoch"):
                loop.end_epoch(step_schedulers=info[SCHEDULER_STEP] == "epoch")
            raise
        finally:
            listener.reset(listening)
            batches.close()
        return self.facts() | _result("train_epoch", returned, batches)

    def facts(self) -> Result:
        """The part of the latest training result that is the same on all workers."""
        epoch, num_skipped_before = self._call_start
        facts: Result = {"epoch": epoch + 1, "lr": self.loop.last_lr}
        if self.context.settings.precision_name == "fp16":
            facts["skipped_steps"] = self.loop.num_skipped_steps - num_skipped_before
        return facts

    def validate(self, num_steps: int | None, info: dict[str, Any]) -> Result:
        if self.validation is None:
            raise ArgumentError(
                "There is no validation loader. Have data_creator return (training, validation)."
            )
        batches = ValidationBatches(self.loop, self.validation, num_steps)
        self._enter_mode(training=False)
        metrics = self.loop.parts.metrics
        for metric in metrics.values():
            metric.reset()
        try:
            with (
                self.context.timers.record("validation"),
                self.loop.optimizer_step.sync.paused(),
                self.extras.evaluating(),
                self._deferring("validate", "validate_batch"),
            ):
                returned = self.operator.validate(batches, info)
        finally:
            is_dummy_batch.set(False)
            batches.close()
            # The two loaders may share a data set.
            order.tell_epoch(self.training.loader, self.loop.position.epoch)
        result = _result("validate", returned, batches)
        if batches.num_batches and not batches.num_samples:
            result[NUM_SAMPLES] = 0  # whatever the operator has made of its stand-in
        whole = torchmetrics.compute(metrics, self.context.comm, batches.num_samples > 0)
        return {k: v for k, v in result.items() if k.removeprefix("last_") not in whole} | whole

    def fast_paths(self) -> dict[str, bool]:
        optimizer_step, is_fast = self.loop.optimizer_step, self.context.settings.fast_paths
        return {
            "whole_batches": self.training.reader.takes_whole_batches,
            "side_stream": is_fast and self.context.device.type == "cuda",
            "channels_last": bool(self.loop.layout),
            "deferred_metrics": is_fast and not self.loop.has_own_loop,
            "gradient_views": optimizer_step.sync.has_lent,
            "fused_optimizer": optimizer_step.fusing.has_fused,
        }

    def move_to(self, seed: int, position: Position) -> None:
        self.loop.seed, self.loop.position = seed, position
        self.loop.is_at_epoch_end = False
        self._open_shares = None

    def disconnect(self) -> None:
        self.loop.disconnect()
        self._open_shares = None

    def close(self) -> None:
        self.disconnect()
        self.loop.close()
        for source in filter(None, (self.training, self.validation)):
            source.reader.close()

    @contextmanager
    def _deferring(self, *methods: str) -> Iterator[None]:
        is_default = not any(
            self._overrides(name) or name in vars(self.operator) for name in methods
        )
        self.loop.defers_metrics = is_default and self.context.settings.fast_paths
        try:
            yield
        finally:
            self.loop.defers_metrics, self.loop.arrival = False, (None, None)

    def _take_shares(self) -> Iterator[LocalBatch]:
        """The epoch as the last call has left it, so that a stream is not read twice."""
        local_batches, self._open_shares = self._open_shares, None
        return local_batches or self.training.read(self.loop.seed, self.loop.position)

    def _enter_mode(self, training: bool) -> None:
        for model in self.loop.parts.models:
            model.train(training)
        for module in self._always_in_eval:
            module.training = False
        # For what the operator draws before its first batch.
        path = ("call", self.loop.position.global_step, self.context.comm.rank)
        seed_globals(derive(self.loop.seed, *path), self.context.device)

    def _create_operator(self, config: Config) -> TrainingOperator:
        loop = self.loop
        loaders = [
            source and source.for_operator(lambda: (loop.seed, loop.position))
            for source in (self.training, self.validation)
        ]
        operator_cls = self.context.settings.training_operator_cls
        view = self.trackers["operator"].view(config) if operator_cls else config
        operator: TrainingOperator = (operator_cls or TrainingOperator)(view, loop, loaders)
        seed_globals(derive(loop.seed, "setup"), self.context.device)
        operator.setup(view)
        return operator

    def _overrides(self, method: str) -> bool:
        return getattr(type(self.operator), method) is not getattr(TrainingOperator, method)

    def _check_default_loop(self) -> None:
        if self.loop.has_own_loop:
            return
        if self.operator.optimizer not in self.loop.parts.optimizers:
            raise ArgumentError(
                "The operator's setup has replaced self.optimizer, which would be neither stepped "
                "nor saved. Build the optimizer in optimizer_creator."
            )
        if len(self.loop.parts.models) > 1:
            raise ArgumentError(
                "model_creator returned several models, and the default loop trains only one. "
                "Pass a training_operator_cls that overrides train_batch."
            )
        if self.operator.criterion is None:
            local_batch = next(self.training.read(self.loop.seed, Position()), None)
            if local_batch is not None and not isinstance(local_batch.batch, Mapping):
                raise ArgumentError(NO_LOSS)


def _create_parts(context: WorkerContext, creators: Creators, seed: int) -> Components:
    seed_globals(seed, context.device)
    made = creators.models()
    for model in made.items:
        models.place(model, context)
        if any(parameter.requires_grad for parameter in model.parameters()):
            model.train()  # pretrained models often arrive in eval mode
        models.take_from_rank_0(model, context)
    optimizers = creators.optimizers(made)
    schedulers = creators.schedulers(optimizers)
    criterion = creators.criterion()
    if isinstance(criterion, nn.Module):
        criterion.to(context.device)
    metrics = {name: metric.to(context.device) for name, metric in creators.metrics().items()}
    return Components(made.items, optimizers.items, schedulers, criterion, metrics)


def _result(method: str, returned: Any, batches: Batches) -> Result:
    if not isinstance(returned, Mapping | None):
        raise ArgumentError(f"{method} must return a dict, not {type(returned).__name__}.")
    # The driver may have no GPU, so tensors leave theirs here.
    own = {k: v if isinstance(v, Summary) else to_plain(v) for k, v in (returned or {}).items()}
    return {BATCH_COUNT: batches.num_batches, NUM_SAMPLES: batches.num_samples} | own
