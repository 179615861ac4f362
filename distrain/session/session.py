"""Everything that one worker builds from one config."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from distrain.checkpoint.snapshot import snapshot
from distrain.config import Config, Key, merge, to_storable
from distrain.constants import BATCH_COUNT, NUM_SAMPLES, NUM_STEPS, SCHEDULER_STEP, USE_FP16
from distrain.containers import leaves
from distrain.context import WorkerContext
from distrain.data import order
from distrain.data.loader import DistributedLoader
from distrain.data.reader import Position
from distrain.distributed.shards import local
from distrain.errors import ArgumentError
from distrain.metrics.losses import NO_LOSS, inputs_in
from distrain.metrics.meters import Summary, to_plain
from distrain.metrics.notes import NOTES
from distrain.metrics.progress import ProgressCallback
from distrain.metrics.reduction import Result
from distrain.operator import has_custom_loop, uses_defaults
from distrain.parallel import create_strategy
from distrain.parallel.buffers import Buffers
from distrain.session import reuse
from distrain.session.build import SessionBuilder
from distrain.session.halving import MicroBatching
from distrain.session.loaders import GivenData, Loaders
from distrain.session.reuse import BuiltModels
from distrain.state.attributes import inner_optimizers
from distrain.state.by_rank import RankDifferences
from distrain.state.digest import config_digests
from distrain.state.evaluation import keeping_buffers
from distrain.state.extras import Extras
from distrain.state.inventory import set_requires_grad
from distrain.state.modes import Modes
from distrain.state.objects import Objects
from distrain.state.operator import OperatorState
from distrain.state.part import Entry, Scope
from distrain.state.parts import DataPosition, Models
from distrain.state.registry import StateRegistry
from distrain.state.variables import Variables
from distrain.step.calls import Call
from distrain.step.loop import TrainLoop


class Session:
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
        built = SessionBuilder(context, config, seed, loaders, readers, is_recovery).build(kept)
        self.models, self.step, self.operator, self.inventory, self.trackers = built
        self.context = self.step.context  # with the settings that follow from the parts
        self.components, self.origin = self.step.components, dict[str, Any]()
        self.data_summary: dict[str, Any] = {}
        self.loop = TrainLoop(self.step, self.operator, self.training)
        self._keys_read_earlier: set[Key] = set()
        self._epoch_at_call = 0
        self._non_finite_as_built: set[str] = set()
        self._non_finite_as_built = self.non_finite_weights()  # such as a mask that holds -inf
        self._check_default_loop()
        self.micro_batching = MicroBatching(self)
        self.extras = Extras(self.components)
        trackers = [self.trackers[role] for role in ("operator", "loss")]
        self.variables = Variables(self.inventory, trackers)
        self.rank_differences = RankDifferences(context, self.inventory, self.variables)
        self.loop.on_step_start = self.variables.step_hook
        self.modes = Modes(self.inventory, config)
        self.state = self._registry()
        self._connect()

    @contextmanager
    def set_aside(self, lends_models: bool) -> Iterator[None]:
        """Make room for the next session in the block. If that fails, this one is as before.

        Its sync is not: after any failure, the ranks form a new group and ``reconnect``.
        """
        flags = reuse.requires_grad_of(self.inventory.names())
        self.disconnect()
        try:
            with reuse.on_the_host(() if lends_models else self._tensors()):
                yield
        except BaseException:
            set_requires_grad(flags)
            self.operator._distrain_step = self.step
            raise
        for parameter in flags:
            parameter.grad = None

    def disconnect(self) -> None:
        self.step.strategy.disconnect()
        self.loop.close_batches()

    def reconnect(self) -> None:
        """Connect after a failure, which may have kept a commit from broadcasting the buffers."""
        transaction = self.step.transaction
        transaction.strategy = create_strategy(self.context)
        self._connect()
        self.step.weighing.forget()
        transaction.end_batch()
        if transaction.strategy.is_syncing:
            transaction.buffers.track_unequal(self.context.comm)
        transaction.strategy.broadcast_buffers(source=0)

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

    def end_epoch_if_past_data(self) -> None:
        """For a position that was reached in other data, or with another batch size."""
        step = self.step
        if step.position.batch and self.training.reader.num_batches_left(step.position) == 0:
            step.transaction.is_at_epoch_end = True
            with warnings.catch_warnings():  # torch warns that a new optimizer has not stepped
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler")
                step.end_epoch_if_done(step_schedulers=step.updater.schedulers.frequency == "epoch")

    @property
    def keys_read(self) -> set[Key]:
        return self._keys_read_earlier | self.keys_read_by(*self.trackers)

    def keys_read_by(self, *roles: str) -> set[Key]:
        return set().union(*(self.trackers[role].reads for role in roles))

    @property
    def holds_config(self) -> bool:
        """Whether the user's code still refers to the config, and so may read more keys later."""
        return any(tracker.is_held for tracker in self.trackers.values())

    def train(
        self,
        num_steps: int | None,
        info: dict[str, Any],
        log_every: int | None,
        on_progress: ProgressCallback | None,
    ) -> Result:
        step, updater = self.step, self.step.updater
        self._epoch_at_call = step.position.epoch
        updater.begin_call(log_every)
        self.set_mode(training=True)
        info = {
            SCHEDULER_STEP: updater.schedulers.frequency,
            NUM_STEPS: self.context.settings.batches_in(num_steps),
            USE_FP16: self.context.settings.precision_name == "fp16",
            "epoch_idx": step.position.epoch,
            **info,
        }
        watching = self.rank_differences.watching(lambda: step.position.global_step, on_progress)
        is_own_epoch = not uses_defaults(self.operator, ["train_epoch"])
        pacing = updater.schedulers.pacing(step.transaction, info[SCHEDULER_STEP], is_own_epoch)
        with (
            self.modes.training(),
            self.micro_batching.watching("train"),
            watching as report,
            pacing,
        ):
            cut = self.micro_batching.cut("train")
            returned, call = self.loop.train(num_steps, info, report, cut)
        result, device = self.common_result(), self.context.device
        peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
        result[NOTES] = replace(result[NOTES], data_seconds=call.data_seconds, peak_memory=peak)
        return result | result_of("train_epoch", returned, call)

    def common_result(self) -> Result:
        """The part of the latest training result that is the same on all ranks."""
        updater, settings = self.step.updater, self.context.settings
        result: Result = {
            "epoch": self._epoch_at_call + 1,
            "lr": updater.last_lr,
            "num_updates": updater.num_updates,
            NOTES: updater.monitor.notes(self.step.position),
        }
        if settings.precision_name == "fp16" or settings.on_nan == "skip":
            result["skipped_steps"] = updater.num_skipped_steps
        return result

    @contextmanager
    def evaluating(self, ema: bool) -> Iterator[None]:
        self.set_mode(training=False)
        modules = [*self.components.models, self.extras.loss]
        # An own `validate` may mean to write to them, as when it calibrates.
        is_kept = uses_defaults(self.operator, ["validate"])
        kept = keeping_buffers(modules, self.step.transaction.buffers) if is_kept else nullcontext()
        try:
            with kept, self.extras.evaluating(), self.averaged(ema):
                yield
        finally:  # the two loaders may have the same data set
            order.set_epoch(self.training.loader, self.step.position.epoch)

    def set_mode(self, training: bool) -> None:
        for model in self.components.models:
            model.train(training)
        for module in self.models.always_in_eval:
            module.training = False
        for part in self.models.frozen_parts:
            part.keep_in_eval()

    def averaged(self, ema: bool) -> AbstractContextManager[None]:
        """The models hold the weights to score: ``ema``'s average, or else an optimizer's."""
        average = self.step.updater.ema
        return average.applied() if ema and average else self.modes.optimizers_in_eval()

    def swaps_weights(self, ema: bool) -> bool:
        """Whether ``averaged`` puts others in place of those that train."""
        return ema or bool(self.modes.optimizers)

    def distribute(self, data: GivenData, is_ordered: bool) -> DistributedLoader:
        config = merge(self.config, self.loaders.written)
        return data.distribute(self.context, config, self.step.seed, is_ordered)

    def learn_inputs(self) -> None:
        """Look at a training batch, if this session has not seen one yet. Collective."""
        step = self.step
        if any(self.context.comm.all_gather_object(step.training_inputs is None)):
            self.loop.close_batches()  # since a loader can have only one pass open
            batch = next(self.training.read(step.seed, Position()), None)
            step.training_inputs = inputs_in(batch and batch.data, self.components.criterion)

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
            "channels_last": bool(self.step.layout),
            "deferred_metrics": is_fast and not has_custom_loop(self.operator),
            "gradient_views": self.step.strategy.has_used_gradient_views,
            "overlap": self.step.strategy.has_overlapped,
            "run_ahead": self.step.strategy.has_run_ahead,
            "fused_optimizer": self.step.updater.fused.has_fused,
        }

    def close(self) -> None:
        """Also break the reference cycles, so that the model's memory is freed at once."""
        self.disconnect()
        self.step.updater.close()
        self.micro_batching.close()
        self.step.given |= dict.fromkeys(("train_loader", "validation_loader"))
        vars(self).pop("state", None)
        for loader in (self.training, *self.validation.values()):
            loader.reader.close()

    def _connect(self) -> None:
        """Start syncing with the other ranks. Collective."""
        transaction, models = self.step.transaction, self.components.models
        buffers = transaction.buffers = Buffers([*models, self.extras.loss])
        transaction.strategy = transaction.strategy.connect(models, self.extras.parameters, buffers)

    def _registry(self) -> StateRegistry:
        step, updater = self.step, self.step.updater
        ema, scaler, schedulers = updater.ema, updater.precision, updater.schedulers
        objects = Objects(self.context.comm, self.inventory, self.rank_differences)
        parts = [
            Models(step, self.inventory),
            objects,
            Entry(
                "average of the weights",
                "ema",
                lambda: ema and ema.state_dict(),
                lambda saved, take: ema.load_state_dict(saved, take) if ema else None,
                Scope.SHARDED,
            ),
            self.extras,
            self.modes,
            Entry("loss scale", "amp", scaler.state_dict, lambda s, _: scaler.load_state_dict(s)),
            DataPosition(step, self.loop, self.training.reader),
            Entry(
                "history of the schedulers",
                "scheduler_history",
                lambda: schedulers.history,
                lambda saved, _: setattr(schedulers, "history", snapshot(saved)),
            ),
            Entry(
                "list of the schedulers that the operator steps",
                "stepped_by_operator",
                lambda: sorted(schedulers.by_operator),
                lambda saved, _: setattr(schedulers, "by_operator", set(saved or ())),
            ),
            Entry(
                "list of config keys",
                "keys_read",
                lambda: sorted(map(to_storable, self.keys_read), key=repr),
                lambda saved, _: self._keys_read_earlier.update(map(tuple, saved)),
            ),
            Entry(
                "origin",
                "origin",
                lambda: self.origin,
                lambda saved, _: setattr(self, "origin", _without_secrets(saved)),
            ),
            Entry("summary of the data", "data", lambda: self.data_summary, lambda *_: None),
            Entry(
                "size of the micro-batches",
                "micro_batches",
                self.micro_batching.state_dict,
                lambda saved, _: self.micro_batching.load_state_dict(saved),
            ),
            OperatorState(self.context, self.operator),
        ]
        return StateRegistry(step, objects, parts)

    def _tensors(self) -> Iterator[Tensor]:
        """Those that take most of a device's memory: weights, gradients and moments."""
        parameters = list(self.inventory.names())
        yield from (p.grad for p in parameters if p.grad is not None)
        yield from parameters
        yield from nn.ModuleList(self.inventory.modules().values()).buffers()
        yield from average.averages.values() if (average := self.step.updater.ema) else ()
        states = _optimizer_states(self.inventory.optimizers.values())
        yield from (leaf for leaf in leaves(states) if isinstance(leaf, Tensor))

    def _check_default_loop(self) -> None:
        if has_custom_loop(self.operator):
            return
        chosen = self.operator.optimizer
        chosen = chosen if isinstance(chosen, list | tuple) else [chosen]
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
            batch = next(self.training.read(self.step.seed, Position()), None)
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


def _without_secrets(origin: dict[str, Any]) -> dict[str, Any]:
    """One of format 1 or 2 may hold some."""
    return origin | {
        key: to_storable(origin[key]) for key in ("config", "written") if key in origin
    }


def result_of(method: str, returned: Any, call: Call) -> Result:
    if not isinstance(returned, Mapping | None):
        raise ArgumentError(f"{method} must return a dict, not {type(returned).__name__}.")
    # The driver may have no GPU, so tensors move to the CPU here.
    own = {k: v if isinstance(v, Summary) else to_plain(v) for k, v in (returned or {}).items()}
    return dict(zip((BATCH_COUNT, NUM_SAMPLES), call.counts, strict=True)) | own
