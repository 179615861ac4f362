"""Everything that one worker builds from one config, and the two loops over it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from distrain.config import Config, Key, merge
from distrain.constants import BATCH_COUNT, NUM_SAMPLES, SCHEDULER_STEP
from distrain.errors import ArgumentError
from distrain.meters import Summary, listener, standing_in, to_plain
from distrain.operator import TrainingOperator
from distrain.progress import Watcher
from distrain.replica import models, scores
from distrain.replica.creators import Creators, Parts
from distrain.replica.data import order
from distrain.replica.data.feed import Position, Share
from distrain.replica.data.loaders import Loaders
from distrain.replica.data.source import Source
from distrain.replica.extras import Extras
from distrain.replica.iterators import Batches, TrainingBatches, ValidationBatches
from distrain.replica.losses import NO_LOSS
from distrain.replica.randomness import derive, seed_globals
from distrain.replica.site import Site
from distrain.replica.stepper import Stepper
from distrain.results import Result


class Run:
    """Building one touches nothing of the last, so a change that fails leaves that one whole."""

    def __init__(self, site: Site, config: Config, seed: int, loaders: Loaders) -> None:
        self.site, self.config, self.loaders = site, config, loaders
        self.training = Source(site, loaders, for_training=True)
        self.validation = None if loaders.validation is None else Source(site, loaders, False)
        creators = Creators(site.settings, merge(config, loaders.written))
        self.watches = creators.watches
        self.watches["data"] = loaders.watch
        self.keys_read_earlier: set[Key] = set()  # before the state was saved
        self.stepper = Stepper(site, _create_parts(site, creators, seed), seed)
        self.hook_mark = models.hook_mark()
        self.operator = self._create_operator(creators.config)
        modules = nn.ModuleList(self.stepper.parts.models).modules()
        self._always_in_eval = [module for module in modules if not module.training]
        self.stepper.has_own_loop = self._overrides("train_epoch") or self._overrides("train_batch")
        self.is_torn = False  # whether the last call failed between an update and its batch's end
        self._call_start = (0, 0)
        self._check_default_loop()
        self.extras = Extras(self.stepper.parts)
        self.stepper.connect(self.extras)
        self._open_shares: Iterator[Share] | None = None

    @property
    def keys_read(self) -> set[Key]:
        return self.keys_read_earlier.union(*(watch.reads for watch in self.watches.values()))

    @property
    def is_divisible(self) -> bool:
        """Whether an epoch can be cut into several calls without the operator noticing."""
        return not self._overrides("train_epoch")

    def train(self, num_steps: int | None, info: dict[str, Any], watcher: Watcher | None) -> Result:
        stepper = self.stepper
        self._call_start = (stepper.position.epoch, stepper.num_skipped_steps)
        self.is_torn = False
        self.site.ledger.open(is_shared=stepper.updater.sync.is_active)
        batches = TrainingBatches(
            stepper, self.training, self._take_shares(), num_steps, watcher, self.is_divisible
        )
        listening = listener.set(stepper.post)
        self._enter_mode(training=True)
        info = {SCHEDULER_STEP: stepper.schedule.frequency, **info}
        try:
            with (
                self.site.timers.record("train_epoch"),
                self._deferring("train_epoch", "train_batch"),
            ):
                returned = self.operator.train_epoch(batches, info)
            self._open_shares = batches.finish()
        except BaseException:
            self.is_torn = stepper.has_batch and stepper.updater.num_updates > 0
            stepper.abandon()
            if stepper.is_at_epoch_end and not self._overrides("train_epoch"):
                stepper.end_epoch(step_schedulers=info[SCHEDULER_STEP] == "epoch")
            raise
        finally:
            listener.reset(listening)
            batches.close()
        return self.facts() | _result("train_epoch", returned, batches)

    def facts(self) -> Result:
        """The part of the latest training result that is the same on all workers."""
        epoch, num_skipped_before = self._call_start
        facts: Result = {"epoch": epoch + 1, "lr": self.stepper.last_lr}
        if self.site.settings.precision_name == "fp16":
            facts["skipped_steps"] = self.stepper.num_skipped_steps - num_skipped_before
        return facts

    def validate(self, num_steps: int | None, info: dict[str, Any]) -> Result:
        if self.validation is None:
            raise ArgumentError(
                "There is no validation loader. Have data_creator return (training, validation)."
            )
        batches = ValidationBatches(self.stepper, self.validation, num_steps)
        self._enter_mode(training=False)
        metrics = self.stepper.parts.metrics
        for metric in metrics.values():
            metric.reset()
        try:
            with (
                self.site.timers.record("validation"),
                self.stepper.updater.sync.paused(),
                self.extras.evaluating(),
                self._deferring("validate", "validate_batch"),
            ):
                returned = self.operator.validate(batches, info)
        finally:
            standing_in.set(False)
            batches.close()
            # The two loaders may share a data set.
            order.tell_epoch(self.training.loader, self.stepper.position.epoch)
        result = _result("validate", returned, batches)
        if batches.num_batches and not batches.num_samples:
            result[NUM_SAMPLES] = 0  # whatever the operator has made of its stand-in
        whole = scores.compute(metrics, self.site.peers, batches.num_samples > 0)
        return {k: v for k, v in result.items() if k.removeprefix("last_") not in whole} | whole

    def fast_paths(self) -> dict[str, bool]:
        updater, is_fast = self.stepper.updater, self.site.settings.fast_paths
        return {
            "whole_batches": self.training.feed.takes_whole_batches,
            "side_stream": is_fast and self.site.device.type == "cuda",
            "channels_last": bool(self.stepper.layout),
            "deferred_metrics": is_fast and not self.stepper.has_own_loop,
            "gradient_views": updater.sync.has_lent,
            "fused_optimizer": updater.fusing.has_fused,
        }

    def move_to(self, seed: int, position: Position) -> None:
        self.stepper.seed, self.stepper.position = seed, position
        self.stepper.is_at_epoch_end = False
        self._open_shares = None

    def disconnect(self) -> None:
        self.stepper.disconnect()
        self._open_shares = None

    def close(self) -> None:
        self.disconnect()
        self.stepper.close()
        for source in filter(None, (self.training, self.validation)):
            source.feed.close()

    @contextmanager
    def _deferring(self, *methods: str) -> Iterator[None]:
        is_default = not any(
            self._overrides(name) or name in vars(self.operator) for name in methods
        )
        self.stepper.defers_metrics = is_default and self.site.settings.fast_paths
        try:
            yield
        finally:
            self.stepper.defers_metrics, self.stepper.arrival = False, (None, None)

    def _take_shares(self) -> Iterator[Share]:
        """The epoch as the last call has left it, so that a stream is not read twice."""
        shares, self._open_shares = self._open_shares, None
        return shares or self.training.read(self.stepper.seed, self.stepper.position)

    def _enter_mode(self, training: bool) -> None:
        for model in self.stepper.parts.models:
            model.train(training)
        for module in self._always_in_eval:
            module.training = False
        # For what the operator draws before its first batch.
        path = ("call", self.stepper.position.global_step, self.site.peers.rank)
        seed_globals(derive(self.stepper.seed, *path), self.site.device)

    def _create_operator(self, config: Config) -> TrainingOperator:
        stepper = self.stepper
        loaders = [
            source and source.for_operator(lambda: (stepper.seed, stepper.position))
            for source in (self.training, self.validation)
        ]
        operator_cls = self.site.settings.training_operator_cls
        view = self.watches["operator"].view(config) if operator_cls else config
        operator: TrainingOperator = (operator_cls or TrainingOperator)(view, stepper, loaders)
        seed_globals(derive(stepper.seed, "setup"), self.site.device)
        operator.setup(view)
        return operator

    def _overrides(self, method: str) -> bool:
        return getattr(type(self.operator), method) is not getattr(TrainingOperator, method)

    def _check_default_loop(self) -> None:
        if self.stepper.has_own_loop:
            return
        if self.operator.optimizer not in self.stepper.parts.optimizers:
            raise ArgumentError(
                "The operator's setup has replaced self.optimizer, which would be neither stepped "
                "nor saved. Build the optimizer in optimizer_creator."
            )
        if len(self.stepper.parts.models) > 1:
            raise ArgumentError(
                "model_creator returned several models, and the default loop trains only one. "
                "Pass a training_operator_cls that overrides train_batch."
            )
        if self.operator.criterion is None:
            share = next(self.training.read(self.stepper.seed, Position()), None)
            if share is not None and not isinstance(share.batch, Mapping):
                raise ArgumentError(NO_LOSS)


def _create_parts(site: Site, creators: Creators, seed: int) -> Parts:
    seed_globals(seed, site.device)
    made = creators.models()
    for model in made.items:
        models.place(model, site)
        if any(parameter.requires_grad for parameter in model.parameters()):
            model.train()  # pretrained models often arrive in eval mode
        models.take_from_rank_0(model, site)
    optimizers = creators.optimizers(made)
    schedulers = creators.schedulers(optimizers)
    criterion = creators.criterion()
    if isinstance(criterion, nn.Module):
        criterion.to(site.device)
    metrics = {name: metric.to(site.device) for name, metric in creators.metrics().items()}
    return Parts(made.items, optimizers.items, schedulers, criterion, metrics)


def _result(method: str, returned: Any, batches: Batches) -> Result:
    if not isinstance(returned, Mapping | None):
        raise ArgumentError(f"{method} must return a dict, not {type(returned).__name__}.")
    # The driver may have no GPU, so tensors leave theirs here.
    own = {k: v if isinstance(v, Summary) else to_plain(v) for k, v in (returned or {}).items()}
    return {BATCH_COUNT: batches.num_batches, NUM_SAMPLES: batches.num_samples} | own
