"""Everything that one worker builds from one config."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from distrain.config import Config, Key, merge
from distrain.constants import BATCH_COUNT, NUM_SAMPLES, NUM_STEPS, SCHEDULER_STEP, USE_FP16
from distrain.containers import leaves
from distrain.context import WorkerContext
from distrain.data import order
from distrain.data.loader import DistributedLoader
from distrain.data.reader import Position
from distrain.distributed.shards import local
from distrain.engine import reuse
from distrain.engine.attributes import inner_optimizers
from distrain.engine.builder import SessionBuilder
from distrain.engine.config_tracker import NeedsPlainConfig
from distrain.engine.digest import config_digests
from distrain.engine.extras import Extras
from distrain.engine.loaders import GivenData, Loaders
from distrain.engine.rank_state import RankDifferences
from distrain.engine.reuse import BuiltModels
from distrain.engine.step import CallState
from distrain.errors import ArgumentError
from distrain.metrics import torchmetrics
from distrain.metrics.losses import NO_LOSS, inputs_in
from distrain.metrics.meters import Summary, to_plain
from distrain.metrics.notes import NOTES, Notes
from distrain.metrics.progress import ProgressCallback
from distrain.metrics.reduction import Result
from distrain.operator import has_custom_loop
from distrain.raysgd import chosen_optimizers


class TrainingSession:
    """Owns the components, loaders, operator and loop of one config.

    With ``kept`` it takes over the models of an earlier session. ``is_recovery`` says that other
    ranks may do so even if this one does not.
    """

    def __init__(
        self,
        context: WorkerContext,
        config: Config,
        seed: int,
        loaders: Loaders,
        kept: BuiltModels | None = None,
        is_recovery: bool = False,
    ) -> None:
        self.context, self.config, self.loaders = context, config, loaders
        self.config_digests = config_digests(config)
        self.training, self.validation = loaders.distribute(context)
        readers = (self.training, next(iter(self.validation.values()), None))
        builder = SessionBuilder(context, config, seed, loaders, readers, is_recovery)
        built = None
        with suppress(NeedsPlainConfig):
            built = builder.build(kept)
        built = built or builder.build(kept, tracks_setup=False)
        self.models, self.loop, self.operator, self.inventory, self.trackers = built
        self.components = self.loop.components
        self._keys_read_earlier: set[Key] = set()
        self._epoch_at_call = self._updates_at_call = self._skipped_steps_at_call = 0
        self._non_finite_as_built: set[str] = set()
        self._non_finite_as_built = self.non_finite_weights()  # such as a mask that holds -inf
        self._check_default_loop()
        self.extras = Extras(self.components)
        self.rank_differences = RankDifferences(context, self.inventory)
        self.loop.connect(self.extras)

    @contextmanager
    def set_aside(self, lends_models: bool) -> Iterator[None]:
        """Make room for the next session in the block. If that fails, this one is as before.

        Its sync is not: after any failure, the ranks form a new group and ``reconnect``.
        """
        flags = reuse.requires_grad_of(self.inventory.names())
        attributes = dict(vars(self.operator))
        self.loop.disconnect()
        try:
            with reuse.on_the_host(() if lends_models else self._tensors()):
                yield
        except BaseException:
            reuse.set_requires_grad(flags)
            self.operator.__dict__ = attributes
            raise
        for parameter in flags:
            parameter.grad = None

    def abandon(self, has_borrowed_models: bool) -> None:
        """Close a session that will not be used, and leave the device to the one before it."""
        self.close()
        if not has_borrowed_models:
            reuse.move_to_host(self._tensors())

    def drop_optimizer_state(self) -> None:
        """Free the moments, when another state is about to take their place for good."""
        # Another way of loading than torch's may copy into the tensors that are there.
        load, optimizers = torch.optim.Optimizer.load_state_dict, self.components.optimizers
        plain = [
            item for item in optimizers if getattr(type(item), "load_state_dict", None) is load
        ]
        for state in _optimizer_states(plain):
            state.clear()

    @property
    def keys_read(self) -> set[Key]:
        return self._keys_read_earlier.union(*(tracker.reads for tracker in self.trackers.values()))

    def add_keys_read(self, keys: set[Key]) -> None:
        """Count the config keys that were read before a checkpoint was saved."""
        self._keys_read_earlier |= keys

    def train(
        self,
        num_steps: int | None,
        info: dict[str, Any],
        log_every: int | None,
        on_progress: ProgressCallback | None,
    ) -> Result:
        loop = self.loop
        self._epoch_at_call = loop.position.epoch
        self._updates_at_call, self._skipped_steps_at_call = (
            loop.num_updates,
            loop.num_skipped_steps,
        )
        loop.monitor.begin_call(loop.global_step, log_every)
        loop.schedulers.begin_call()
        self._set_mode(training=True)
        info = {
            SCHEDULER_STEP: loop.schedulers.frequency,
            NUM_STEPS: num_steps,
            USE_FP16: self.context.settings.precision_name == "fp16",
            "epoch_idx": loop.position.epoch,
            **info,
        }
        with self.rank_differences.watching(lambda: loop.global_step, on_progress) as report:
            returned, call = loop.train(self.operator, self.training, num_steps, info, report)
        if self.context.comm.rank == 0:
            self.inventory.warn_of_unsaved()
            loop.schedulers.warn_if_stepped_twice()
        return self.common_result() | _result("train_epoch", returned, call)

    def common_result(self) -> Result:
        """The part of the latest training result that is the same on all ranks."""
        loop, settings = self.loop, self.context.settings
        result: Result = {
            "epoch": self._epoch_at_call + 1,
            "lr": loop.last_lr,
            "num_updates": loop.num_updates - self._updates_at_call,
            NOTES: loop.monitor.notes(loop.global_step),
        }
        if settings.precision_name == "fp16" or settings.on_nan == "skip":
            result["skipped_steps"] = self.loop.num_skipped_steps - self._skipped_steps_at_call
        return result

    def validate(
        self, loader: DistributedLoader, num_steps: int | None, info: dict[str, Any], ema: bool
    ) -> Result:
        metrics = self.components.metrics
        for metric in metrics.values():
            metric.reset()
        with self.evaluating(ema), self._as_validation_loader(loader):
            returned, call = self.loop.validate(self.operator, loader, num_steps, info)
        result = _result("validate", returned, call)
        if call.num_batches and not call.num_samples:
            result[NUM_SAMPLES] = 0  # even if the operator counted its dummy batch
        synced = torchmetrics.compute(metrics, self.context.comm, call.counts[1] > 0)
        own = {k: v for k, v in result.items() if k.removeprefix("last_") not in synced}
        cut = call.with_rows & own.keys() if call.num_batches > 1 else ()
        return own | synced | {NOTES: Notes(cut=frozenset(cut))}

    @contextmanager
    def evaluating(self, ema: bool) -> Iterator[None]:
        self._set_mode(training=False)
        try:
            with self.extras.evaluating(), self.averaged(ema):
                yield
        finally:  # the two loaders may have the same data set
            order.set_epoch(self.training.loader, self.loop.position.epoch)

    def averaged(self, ema: bool) -> AbstractContextManager[None]:
        """With ``ema``, the models hold their averaged weights in this context."""
        return self.loop.ema.applied() if ema and self.loop.ema else nullcontext()

    def distribute(self, data: GivenData, is_ordered: bool) -> DistributedLoader:
        config = merge(self.config, self.loaders.written)
        return data.distribute(self.context, config, self.loop.seed, is_ordered)

    def learn_inputs(self) -> None:
        """Look at a training batch, if this session has not seen one yet. Collective."""
        loop = self.loop
        if any(self.context.comm.all_gather_object(loop.training_inputs is None)):
            loop.close_batches()  # since a loader can have only one pass open
            batch = next(self.training.read(loop.seed, Position()), None)
            loop.training_inputs = inputs_in(batch and batch.data, self.components.criterion)

    def non_finite_weights(self) -> set[str]:
        """The names of the parameters and buffers that training has left with NaN or infinity."""
        models = nn.ModuleList(self.components.models)
        named = (*models.named_parameters(), *models.named_buffers())
        return {
            name.removeprefix("0.") for name, tensor in named if not _is_finite(local(tensor))
        } - self._non_finite_as_built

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
        for loader in (self.training, *self.validation.values()):
            loader.reader.close()

    @contextmanager
    def _as_validation_loader(self, loader: DistributedLoader) -> Iterator[None]:
        """For an operator that reads ``self.validation_loader``, and not its iterator."""
        operator, loop = self.operator, self.loop
        own = operator.validation_loader
        if loader is not next(iter(self.validation.values()), None):
            operator.validation_loader = loader.for_operator(lambda: (loop.seed, loop.position))
        swapped = operator.validation_loader is not own
        try:
            yield
        finally:
            if swapped:
                operator.validation_loader = own

    def _set_mode(self, training: bool) -> None:
        for model in self.components.models:
            model.train(training)
        for module in self.models.always_in_eval:
            module.training = False

    def _tensors(self) -> Iterator[Tensor]:
        """Those that take most of a device's memory: weights, gradients and moments."""
        parameters = list(self.inventory.names())
        yield from (p.grad for p in parameters if p.grad is not None)
        yield from parameters
        yield from nn.ModuleList(self.inventory.modules().values()).buffers()
        yield from self.loop.ema.averages.values() if self.loop.ema else ()
        states = _optimizer_states(self.inventory.optimizers.values())
        yield from (leaf for leaf in leaves(states) if isinstance(leaf, Tensor))

    def _check_default_loop(self) -> None:
        if has_custom_loop(self.operator):
            return
        chosen = chosen_optimizers(self.operator)
        if not chosen or any(item not in self.components.optimizers for item in chosen):
            raise ArgumentError(
                "The operator's setup has replaced self.optimizer, which would be neither stepped "
                "nor saved. Build the optimizer in optimizer_creator, or pass it to self.register."
            )
        if len(self.components.models) > 1:
            raise ArgumentError(
                "There are several models, and the default loop trains only one. "
                "Pass a training_operator_cls that overrides train_batch."
            )
        if self.operator.criterion is None:
            batch = next(self.training.read(self.loop.seed, Position()), None)
            if batch is not None and not isinstance(batch.data, Mapping):
                raise ArgumentError(NO_LOSS)


def _is_finite(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    if (
        not (is_plain and tensor.is_floating_point() and tensor.element_size() > 1)
        or tensor.is_meta
    ):
        return True
    # The sum is quick and needs no memory, but may overflow.
    return bool(tensor.detach().sum().isfinite() or tensor.isfinite().all())


def _optimizer_states(optimizers: Iterable[Any]) -> list[Any]:
    inner = [item for optimizer in optimizers for item in inner_optimizers(optimizer)]
    return [item.state for item in inner if hasattr(item, "state")]


def _result(method: str, returned: Any, call: CallState) -> Result:
    if not isinstance(returned, Mapping | None):
        raise ArgumentError(f"{method} must return a dict, not {type(returned).__name__}.")
    # The driver may have no GPU, so tensors move to the CPU here.
    own = {k: v if isinstance(v, Summary) else to_plain(v) for k, v in (returned or {}).items()}
    return dict(zip((BATCH_COUNT, NUM_SAMPLES), call.counts, strict=True)) | own
