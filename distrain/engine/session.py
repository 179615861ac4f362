"""Everything that one worker builds from one config."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor, nn

from distrain.config import Config, Key
from distrain.constants import BATCH_COUNT, NUM_SAMPLES, SCHEDULER_STEP
from distrain.containers import leaves
from distrain.context import WorkerContext
from distrain.data import order
from distrain.data.reader import Position
from distrain.engine import reuse
from distrain.engine.attributes import inner_optimizers
from distrain.engine.builder import SessionBuilder
from distrain.engine.config_tracker import NeedsPlainConfig
from distrain.engine.digest import config_digests
from distrain.engine.extras import Extras
from distrain.engine.loaders import Loaders
from distrain.engine.rank_state import RankDifferences
from distrain.engine.reuse import BuiltModels
from distrain.engine.step import CallState
from distrain.errors import ArgumentError
from distrain.metrics import torchmetrics
from distrain.metrics.losses import NO_LOSS
from distrain.metrics.meters import Summary, to_plain
from distrain.metrics.progress import ProgressCallback
from distrain.metrics.reduction import Result
from distrain.operator import has_custom_loop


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
        readers = (self.training, self.validation)
        builder = SessionBuilder(context, config, seed, loaders, readers, is_recovery)
        built = None
        with suppress(NeedsPlainConfig):
            built = builder.build(kept)
        built = built or builder.build(kept, tracks_setup=False)
        self.models, self.loop, self.operator, self.inventory, self.trackers = built
        self.components = self.loop.components
        self._keys_read_earlier: set[Key] = set()
        self._epoch_at_call = self._skipped_steps_at_call = 0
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
        for state in _optimizer_states(self.components.optimizers):
            state.clear()

    @property
    def keys_read(self) -> set[Key]:
        return self._keys_read_earlier.union(*(tracker.reads for tracker in self.trackers.values()))

    def add_keys_read(self, keys: set[Key]) -> None:
        """Count the config keys that were read before a checkpoint was saved."""
        self._keys_read_earlier |= keys

    def train(
        self, num_steps: int | None, info: dict[str, Any], on_progress: ProgressCallback | None
    ) -> Result:
        loop = self.loop
        self._epoch_at_call = loop.position.epoch
        self._skipped_steps_at_call = loop.num_skipped_steps
        self._set_mode(training=True)
        info = {SCHEDULER_STEP: loop.schedulers.frequency, **info}
        with self.rank_differences.watching(lambda: loop.global_step, on_progress) as report:
            returned, call = loop.train(self.operator, self.training, num_steps, info, report)
        if self.context.comm.rank == 0:
            self.inventory.warn_of_unsaved()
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
        for module in self.models.always_in_eval:
            module.training = False

    def _tensors(self) -> Iterator[Tensor]:
        """Those that take most of a device's memory: weights, gradients and moments."""
        parameters = list(self.inventory.names())
        yield from (p.grad for p in parameters if p.grad is not None)
        yield from parameters
        yield from nn.ModuleList(self.inventory.modules().values()).buffers()
        states = _optimizer_states(self.inventory.optimizers.values())
        yield from (leaf for leaf in leaves(states) if isinstance(leaf, Tensor))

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


def _optimizer_states(optimizers: Iterable[Any]) -> list[Any]:
    inner = [item for optimizer in optimizers for item in inner_optimizers(optimizer)]
    return [item.state for item in inner if hasattr(item, "state")]


def _result(method: str, returned: Any, call: CallState) -> Result:
    if not isinstance(returned, Mapping | None):
        raise ArgumentError(f"{method} must return a dict, not {type(returned).__name__}.")
    # The driver may have no GPU, so tensors move to the CPU here.
    own = {k: v if isinstance(v, Summary) else to_plain(v) for k, v in (returned or {}).items()}
    return dict(zip((BATCH_COUNT, NUM_SAMPLES), call.counts, strict=True)) | own
