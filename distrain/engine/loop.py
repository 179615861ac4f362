"""One rank's training loop. ``TrainLoop.train`` shows a step from its batch to its commit."""

import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from distrain.constants import SCHEDULER_STEP
from distrain.context import Components, WorkerContext
from distrain.data.loader import DistributedLoader
from distrain.data.reader import LocalBatch, Position
from distrain.distributed.rng import derive, seed_globals
from distrain.distributed.shards import is_sharded
from distrain.engine.closures import UpdateBackup, needs_closure, with_global_loss
from distrain.engine.ema import WeightAverage
from distrain.engine.extras import Extras
from distrain.engine.iterators import BatchIterator, fetch
from distrain.engine.optimizer import OptimizerStep, Outcome, parameters_of
from distrain.engine.schedulers import SchedulerStepper
from distrain.engine.step import CallState, RollbackPoint, StepState, UnconfirmedUpdate
from distrain.engine.step_hooks import StepHooks
from distrain.errors import ArgumentError, RunError
from distrain.fast_paths.channels_last import ChannelsLast
from distrain.metrics import losses
from distrain.metrics.meters import is_dummy_batch, listener, resolve, to_plain
from distrain.metrics.progress import Progress, ProgressCallback
from distrain.operator import TrainingOperator, has_custom_loop, overrides, uses_defaults
from distrain.parallel import ParallelStrategy, create_strategy
from distrain.parallel.buffers import Buffers
from distrain.parallel.strategy import StepInfo
from distrain.raysgd import later_arguments

_LOSS_READING_INTERVAL_S = 0.5
_NOTHING = nullcontext()


class TrainLoop:
    """Owns the position in the data and the outcome of each step. It is the ``StepContext``."""

    def __init__(
        self,
        context: WorkerContext,
        components: Components,
        strategy: ParallelStrategy,
        seed: int,
        updates_per_epoch: int | None,
    ) -> None:
        self.context, self.components, self.strategy = context, components, strategy
        self.seed, self.position = seed, Position()
        self.updates_per_epoch = updates_per_epoch
        self.training_inputs: Any = None  # see `losses.inputs_in`
        decay = context.settings.ema_decay
        self.ema = None if decay is None else WeightAverage(decay, components.models)
        self._step = StepState()
        self._hooks = [  # before the fused optimizer's hooks
            StepHooks(optimizer, self._before_update, self._after_update)
            for optimizer in components.optimizers
        ]
        self.optimizer_step = OptimizerStep(context, components.optimizers)
        frequency = context.settings.scheduler_step_freq
        self.schedulers = SchedulerStepper(components.schedulers, frequency)
        self.layout = ChannelsLast(components.models, context)
        self.needs_closure = any(map(needs_closure, components.optimizers))
        self.defers_metrics = False  # true only while the default loop is their sole reader
        self.failed_mid_update = False  # whether the last call failed after an optimizer stepped
        self.drift: str | None = None  # how the ranks' weights differed when last compared
        self.num_updates = self.num_skipped_steps = 0
        self.monitor = self.optimizer_step.monitor
        self.last_lr = self._current_lr()
        self._is_at_epoch_end = False
        self._open_batches: Iterator[LocalBatch] | None = None  # so that a stream is read once
        self._buffers = Buffers([])
        self._rollback_point: RollbackPoint | None = None
        self._unconfirmed: UnconfirmedUpdate | None = None
        self._backup: UpdateBackup | None = None
        self._evaluation: CallState | None = None
        self._is_vetoed = False  # the operator's own optimizer.step() that is under way
        self._shown_loss: float | None = None
        self._next_loss_reading = 0.0

    def train(
        self,
        operator: TrainingOperator,
        loader: DistributedLoader,
        limit: int | None,
        info: dict[str, Any],
        on_progress: ProgressCallback | None,
    ) -> tuple[Any, CallState]:
        """Run ``operator.train_epoch``, and return its result with the call's counts.

        Asking for the next batch commits the previous one, so custom loops get the same steps.
        """
        is_custom, is_divisible = has_custom_loop(operator), not overrides(operator, "train_epoch")
        later = {} if is_divisible else later_arguments(operator, limit, self.position.epoch)
        call = self._begin_call(loader, limit)

        def steps(is_replay: bool) -> Generator[Any]:
            if is_replay:
                self._rewind(call, loader, is_custom)
            for batch, data in fetch(self.context, call):
                step = self._begin(call, batch, data)
                yield data  # the operator runs forward, then calls self.backward and self.step
                self._commit(is_custom)
                if self._should_stop(call, step, on_progress, is_divisible):
                    call.limit = call.num_in_pass
                    break
            self._confirm()
            if call.num_in_pass == 0 and call.start.sample == 0:
                raise loader.empty_error()
            self._is_at_epoch_end |= call.num_in_pass != call.limit

        listening = listener.set(None if self._is_default(operator) else self.record_metrics)
        try:
            with (
                self._running(operator, "train_epoch", "train_batch"),
                loader.observed(partial(self._begin_own_batch, call)),
                self.strategy.training(self.defers_metrics and not self.needs_closure),
                BatchIterator(steps, call.length, lambda: self._has_ended_epoch(call)) as iterator,
                self.context.timers.record("train_epoch"),
            ):
                returned = operator.train_epoch(iterator, info, **later)
            self._commit(is_custom)  # a custom loop may leave before its iterator ends
            self._end_call(call)
        except BaseException:
            self._rollback()
            if is_divisible:
                self.end_epoch_if_done(step_schedulers=info[SCHEDULER_STEP] == "epoch")
            raise
        finally:
            listener.reset(listening)
            self.optimizer_step.fused.forget_tensors()
            is_dummy_batch.set(False)
            call.batches = iter(())  # a traceback may keep `call`, but must not keep the loader
        return returned, call

    def validate(
        self,
        operator: TrainingOperator,
        loader: DistributedLoader,
        limit: int | None,
        info: dict[str, Any],
    ) -> tuple[Any, CallState]:
        """Run ``operator.validate``, and return its result with the call's counts."""
        start = Position()
        call = CallState(start, limit, loader.length(start, limit), loader.read_nonempty(self.seed))
        with (
            self.evaluating(operator, call, "validate", loader) as iterator,
            self.context.timers.record("validation"),
            loader.observed(call.count_own_batch),
        ):
            return operator.validate(iterator, info), call

    @contextmanager
    def evaluating(
        self,
        operator: TrainingOperator,
        call: CallState,
        method: str,
        loader: DistributedLoader | None = None,
    ) -> Iterator[BatchIterator]:
        """The call's batches, for validation or prediction. With a ``loader`` they can replay."""

        def batches(is_replay: bool) -> Generator[Any]:
            if is_replay and loader is not None:
                call.batches = loader.reader.read(self.seed, call.start).batches
            for index, (batch, data) in enumerate(fetch(self.context, call), call.start.batch):
                # A loop that gets no batch at all tends to divide by zero, so it gets one dummy.
                if not (batch.num_samples or index == 0):
                    continue
                self._seed(method, self.global_step, index)
                self._step = StepState(batch.num_samples, device_and_host=(data, batch.data))
                is_dummy_batch.set(batch.num_samples == 0)
                call.num_batches += 1
                call.num_samples += batch.num_samples
                yield data
            self.strategy.end_batches(self.components.models)

        self._evaluation = call
        try:
            with (
                self._running(operator, "validate", "validate_batch"),
                BatchIterator(batches, call.length) as iterator,
                self.strategy.no_sync(),
                self.strategy.running_models(self.components.models),
            ):
                yield iterator
        finally:
            self._step, call.batches = StepState(self.num_samples), iter(())
            self._evaluation = None
            is_dummy_batch.set(False)

    def _begin(self, call: CallState, batch: LocalBatch, data: Any) -> StepState:
        # Exact resuming needs a restart in each step, which waits for the device.
        self._seed(
            "step", self.global_step, restarts_rnn_dropout=self.context.settings.deterministic
        )
        accumulates, ends = self.optimizer_step.begin_batch(self.position, batch.is_last)
        buffers = self._buffers.save(self.strategy.is_syncing)
        step = StepState(batch.num_samples, batch, (data, batch.data), buffers, accumulates, ends)
        # Ranks do not wait for each other while they accumulate, so this may cover several batches.
        self._rollback_point = self._rollback_point or RollbackPoint(
            self.position, step.buffers_before, self.optimizer_step.accumulation.copy()
        )
        self._step, self.last_lr = step, self._current_lr()
        if self.training_inputs is None:
            self.training_inputs = losses.inputs_in(batch.data, self.components.criterion)
        if self.strategy.is_syncing:
            self.context.step_log.record(self.global_step, batch.num_samples, {})
            earlier = self.position.sample - self.optimizer_step.accumulation.start.sample
            expected = max(earlier, 0) + max(batch.num_consumed, 1)
            info = StepInfo(self.global_step, batch.num_samples, expected, batch.first_rank)
            self.strategy.set_step(info)
        is_dummy_batch.set(batch.num_samples == 0)
        call.num_in_pass += 1
        call.num_batches += 1
        call.num_samples += batch.num_samples
        return step

    def _begin_own_batch(self, call: CallState, num_samples: int) -> None:
        """A batch from ``self.train_loader`` is no step, but it is weighed and counted as one."""
        if not self.has_batch:
            self._end_step()
            self._step = StepState(num_samples, is_from_own_loader=True)
            self.strategy.set_step(StepInfo(self.global_step, num_samples))
            is_dummy_batch.set(num_samples == 0)
            call.count_own_batch(num_samples)

    def _end_own_batch(self) -> None:
        if (step := self._step).is_from_own_loader:
            self._end_step()
            self.strategy.set_step(StepInfo(self.global_step))
            if step.num_updates:  # otherwise one rank alone may have looked at its loader
                self.strategy.broadcast_buffers(source=0)

    def _commit(self, is_custom: bool) -> None:
        """Count the current batch as done, and leave all ranks with the same buffers."""
        step = self._step
        if step.batch is None:
            return
        self._advance(step.batch)
        if not self.strategy.is_syncing:
            if step.num_samples == 0:
                step.buffers_before.restore()
        elif is_custom and (self._buffers or not step.deferred):
            # A custom loop may run forward again after its update, and reports its metrics last.
            self.strategy.broadcast_buffers(step.batch.first_rank)
        if self.strategy.end_step(self.global_step):
            self._confirm()
            self._refuse_drift()

    def _confirm(self) -> None:
        """Learn whether the latest reduction finished. If not, its step is to be rolled back."""
        update = self._unconfirmed
        try:
            self.strategy.confirm_reduction()
        except RunError:
            if update is not None:
                self._rollback_point, self._step = update.before, StepState(self.num_samples)
            self._unconfirmed = None
            raise
        self._unconfirmed = None
        if update is not None:
            self._count_update(update.optimizers)
        if update is not None and update.steps_schedulers:
            self.schedulers.step()
            if self.has_batch and not self._step.num_updates:
                self.last_lr = self._current_lr()

    def _rollback(self) -> None:
        """Return to the rollback point, or count the batch if all its updates have been made."""
        with suppress(RunError):
            self._confirm()
        if self._backup is not None:
            self._backup.restore()
        step, self._backup = self._step, None
        self.failed_mid_update = self.has_batch and step.num_updates > 0
        if step.batch is not None and self._is_fully_updated():
            self._advance(step.batch)
        elif self._rollback_point is not None:
            self.position, buffers, accumulation = self._rollback_point
            self.optimizer_step.set_accumulation(accumulation)
            buffers.restore()
            for model in self.components.models:
                model.zero_grad()
            self._is_at_epoch_end = False
            self._end_step(step.num_updates)  # recovery compares the ranks by this count
        self._rollback_point = None

    def _advance(self, batch: LocalBatch) -> None:
        self.position, self._is_at_epoch_end = self.position.after(batch), batch.is_last
        self.monitor.end_step(self.global_step, batch.num_consumed, self.last_lr)
        self.num_skipped_steps += bool(self._step.skipped)
        self.optimizer_step.count_batch(self._step)
        self._end_step()
        if not self.optimizer_step.accumulation.num_batches:
            self._rollback_point = None

    def _end_step(self, num_updates: int = 0) -> None:
        self._step = StepState(self.num_samples, num_updates=num_updates)
        self.optimizer_step.end_batch()
        is_dummy_batch.set(False)

    def _begin_call(self, loader: DistributedLoader, limit: int | None) -> CallState:
        self.failed_mid_update, self._next_loss_reading = False, 0.0
        self.context.step_log.open(is_shared=self.strategy.is_syncing)
        batches, self._open_batches = self._open_batches, None
        batches = batches or loader.read(self.seed, self.position)
        return CallState(self.position, limit, loader.length(self.position, limit), batches)

    def _end_call(self, call: CallState) -> None:
        self._end_own_batch()
        is_cut_short = call.num_in_pass == call.limit and not self._is_at_epoch_end
        if self.position.epoch == call.start.epoch and not is_cut_short:
            self._is_at_epoch_end = True
            self.end_epoch_if_done(step_schedulers=False)
        self.optimizer_step.end_batch()  # for an update that came after the last batch
        self.strategy.end_call()
        self._refuse_drift(ends_call=True)
        self._rollback_point = None
        self._open_batches = call.batches if self.position.epoch == call.start.epoch else None

    def _has_ended_epoch(self, call: CallState) -> bool:
        return self._is_at_epoch_end or self.position.epoch > call.start.epoch

    def _rewind(self, call: CallState, loader: DistributedLoader, is_custom: bool) -> None:
        """Start another pass over the call's batches. A batch that was only peeked at is undone."""
        step = self._step
        if self.has_batch and not (step.num_updates or step.deferred):
            call.num_batches -= 1
            call.num_samples -= step.num_samples
            step.buffers_before.restore()
            self._end_step()
        self._commit(is_custom)
        self.position = replace(call.start, global_step=self.global_step)
        self._is_at_epoch_end, call.num_in_pass = False, 0
        call.batches = loader.read(self.seed, self.position)

    def _should_stop(
        self, call: CallState, step: StepState, report: ProgressCallback | None, is_divisible: bool
    ) -> bool:
        """Report progress. A stop that it requests takes effect once all ranks have heard of it."""
        log = self.context.step_log
        if report is not None:
            # Reading the loss makes the host wait for a GPU, so it is done only now and then.
            if self.context.device.type == "cpu" or time.monotonic() > self._next_loss_reading:
                loss = to_plain(resolve(step.shown_loss))
                self._shown_loss = loss if isinstance(loss, float) else None
                self._next_loss_reading = time.monotonic() + _LOSS_READING_INTERVAL_S
            epoch, done = call.start.epoch + 1, call.num_in_pass
            if report(Progress(epoch, done, call.length, self._shown_loss, is_divisible)):
                log.request_stop()
        return log.must_stop or (log.wants_stop and self.context.comm.size == 1)

    def _is_default(self, operator: TrainingOperator) -> bool:
        return uses_defaults(operator, ("train_epoch", "train_batch"))

    @contextmanager
    def _running(self, operator: TrainingOperator, *methods: str) -> Iterator[None]:
        self._seed("call", self.global_step)  # for what the operator draws before its first batch
        self.defers_metrics = self.context.settings.fast_paths and uses_defaults(operator, methods)
        try:
            yield
        finally:
            self.defers_metrics = False

    # The StepContext, for operators.

    @property
    def global_step(self) -> int:
        return self.position.global_step

    @property
    def batch_index(self) -> int:
        return self.position.batch

    @property
    def num_samples(self) -> int:
        """The samples in this rank's latest batch."""
        return self._step.num_samples

    @property
    def has_batch(self) -> bool:
        """Whether a training batch has begun and is not yet committed."""
        return self._step.batch is not None

    @property
    def counted_loss(self) -> tuple[Tensor, float] | None:
        """The step's latest loss that ``backward`` was given a count for, with that count."""
        return self._step.counted_loss

    def host_copy(self, batch: Any) -> Any:
        """The batch as it was on the host, if it is the current one and cannot have changed."""
        on_device, on_host = self._step.device_and_host
        return on_host if batch is on_device and self.defers_metrics else batch

    def autocast(self) -> AbstractContextManager[Any]:
        return self.optimizer_step.precision.autocast()

    def channels_last(self) -> AbstractContextManager[None]:
        return self.layout.applied() if self.layout else _NOTHING

    def gradient_views(self, optimizers: Sequence[Optimizer]) -> AbstractContextManager[None]:
        """Wraps a backward pass and a step that have no user code between them."""
        if not (self.strategy.is_syncing and self.context.settings.fast_paths):
            return _NOTHING
        return self.strategy.gradient_views(lambda: self.optimizer_step.only_reads(optimizers))

    def stepping_schedulers(self, is_enabled: bool) -> AbstractContextManager[None]:
        """Step the schedulers after the block, even if it failed too late for a rollback."""
        return self._stepping_schedulers() if is_enabled else _NOTHING

    @contextmanager
    def _stepping_schedulers(self) -> Iterator[None]:
        finished = False
        try:
            yield
            finished = True
        finally:
            if finished or self._is_fully_updated():
                if self._unconfirmed is not None and self._step.num_updates:
                    self._unconfirmed.steps_schedulers = True
                else:
                    self.schedulers.step(waiting=self._step.skipped | self._step.deferred)

    def zero_grad(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizer_step.zero_grad(optimizers)

    def backward(self, loss: Tensor, count: float | None, is_sum: bool = False) -> None:
        """Backpropagate a sum, or a mean over ``count`` items: by default the batch's samples."""
        self._confirm()  # of the previous step: by now the device has this one's forward pass to do
        step = self._step
        if count is not None and not is_sum:
            step.counted_loss = (loss.detach(), count)
        default = step.num_samples if step.batch is not None or step.is_from_own_loader else 1
        count = default if count is None or not default else count  # a dummy batch weighs nothing
        if count and not self._evaluation:
            loss = self.monitor.check_loss(loss, self._steps_in_update().stop)
        step.weight = self.optimizer_step.backward(self.strategy, step, loss, count, is_sum)
        step.awaits_step = step.accumulates

    def broadcast_buffers(self) -> None:
        """Called before the update, so that every step that counts has synced its buffers."""
        step = self._step
        if step.batch is None or not (self._buffers and self.strategy.is_syncing):
            return
        # The reduction that ends a default step's accumulation brings the buffers along.
        if not (step.accumulates and step.ends_accumulation and self.strategy.is_default_step):
            self.strategy.broadcast_buffers(step.batch.first_rank)

    def step(self, optimizers: Sequence[Optimizer]) -> bool:
        """Update with these optimizers together, unless gradients overflowed or must accumulate."""
        step = self._step
        step.awaits_step = False
        if self.ema is not None:
            self.ema.prepare(parameters_of(optimizers))
        outcome = self.optimizer_step.step(
            self.strategy, step, optimizers, self._steps_in_update(), self._after_update
        )
        if outcome is Outcome.QUEUED:
            assert self._rollback_point is not None
            self._unconfirmed = UnconfirmedUpdate(self._rollback_point, optimizers)
        elif outcome is Outcome.UPDATED:
            self._count_update(optimizers)
        elif outcome is Outcome.SKIPPED:
            self._skip(optimizers)
        else:
            step.deferred.update(optimizers)
        return outcome in (Outcome.UPDATED, Outcome.QUEUED)

    def step_with_closure(
        self, optimizers: Sequence[Optimizer], closure: Callable[[], Any]
    ) -> None:
        self.optimizer_step.step_with_closure(optimizers, closure)

    def all_gather(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Tensor) or not tensor.ndim:
            raise ArgumentError(f"self.all_gather needs a tensor with rows, not {tensor!r}.")
        if self._evaluation and self.context.comm.size > 1:
            raise ArgumentError(
                "self.all_gather is for training: in validation a worker that runs out of samples "
                "ends early. For a score over all samples, use metrics_creator."
            )
        return self.strategy.all_gather(tensor, is_dummy_batch.get())

    def record_metrics(self, metrics: dict[str, Any], num_samples: int) -> None:
        """Send the batch's metrics with the next collective, so that they outlive this rank."""
        if self.strategy.is_syncing and self.has_batch and self.num_samples:
            self.context.step_log.record(self.global_step, num_samples, metrics)

    def note_rows(self, metrics: Mapping[str, Any]) -> None:
        """Note which of a validation batch's results have a row for each sample."""
        if self._evaluation is None:
            return
        for name, value in metrics.items():
            has_rows = type(value) is list or getattr(value, "ndim", 0) > 0
            if has_rows and len(value) == self.num_samples > 1:
                self._evaluation.with_rows.add(name)

    def show_loss(self, loss: Any) -> None:
        self._step.shown_loss = loss

    def end_epoch_if_done(self, step_schedulers: bool) -> None:
        if self._is_at_epoch_end:
            self.position, self._is_at_epoch_end = self.position.next_epoch(), False
            if step_schedulers:
                self.schedulers.step()

    # Between calls.

    @property
    def num_uncommitted_updates(self) -> int:
        return self._step.num_updates

    @property
    def weights_version(self) -> tuple[int, int]:
        """The step at which the coming update began, and the updates made in an open batch."""
        accumulation = self.optimizer_step.accumulation
        start = accumulation.start if accumulation.num_batches else self.position
        return start.global_step, self.num_uncommitted_updates

    def finish_doubtful_update(self) -> None:
        """Only the shards are then up to date. The rest must come from a rank that is ahead."""
        if optimizers := self.optimizer_step.finish_doubtful_update(self.strategy):
            self._count_update(optimizers)

    def seek(self, seed: int, position: Position) -> None:
        self.seed, self.position, self.drift = seed, position, None
        self.monitor.forget_non_finite()
        self._buffers.constants.forget_values()
        self._is_at_epoch_end, self._open_batches = False, None

    def compare_replicas(self) -> None:
        """Collective. It follows all that may change weights, so that a save needs one rank."""
        self.drift = self.strategy.find_drift(self.global_step)

    def connect(self, extras: Extras) -> None:
        """Start syncing with the other ranks. Collective."""
        self._buffers = Buffers([*self.components.models, extras.loss])
        self.strategy = self.strategy.connect(
            self.components.models, extras.parameters, self._buffers
        )

    def guard_shards(self, held: Sequence[Optimizer]) -> None:
        """The operator's own optimizers, too, must update all shards or none. Collective."""

        def agree(*_: Any) -> None:
            self.strategy.wait_for_reduction()
            self.strategy.agree_on_update()

        held = [optimizer for optimizer in held if any(map(is_sharded, parameters_of([optimizer])))]
        self.strategy.check_optimizers(held)
        self._hooks += [StepHooks(optimizer, agree, lambda *_: None) for optimizer in held]

    def reconnect(self, extras: Extras) -> None:
        """Connect after a failure, which may have kept a commit from broadcasting the buffers."""
        self.strategy, self.optimizer_step.in_doubt = create_strategy(self.context), None
        self.connect(extras)
        self._step = StepState(self.num_samples)
        if self.strategy.is_syncing:
            self._buffers.track_unequal(self.context.comm)
        self.strategy.broadcast_buffers(source=0)

    def disconnect(self) -> None:
        self.strategy.disconnect()
        self.close_batches()

    def close_batches(self) -> None:
        """The next call reads anew from the position."""
        self._open_batches = None

    def close(self) -> None:
        """Also break the reference cycles, so that the model's memory is freed at once."""
        self.disconnect()
        self.schedulers.close()
        self.optimizer_step.close()
        for hook in self._hooks:
            hook.remove()

    def _refuse_drift(self, ends_call: bool = False) -> None:
        self.drift = self.strategy.find_drift(self.global_step, ends_call)
        if self.drift is not None:
            raise RunError(self.drift)

    def _seed(self, *path: int | str, restarts_rnn_dropout: bool = True) -> None:
        seed = derive(self.seed, *path, self.context.comm.rank)
        seed_globals(seed, self.context.device, restarts_rnn_dropout)

    def _current_lr(self) -> float | None:
        lr = self.components.optimizers[0].param_groups[0].get("lr")
        return None if lr is None else float(lr)

    def _is_fully_updated(self) -> bool:
        return (self._step.updated | self._step.skipped).issuperset(self.components.optimizers)

    def _before_update(
        self, optimizer: Optimizer, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        """For an ``optimizer.step()`` of the operator's own: sync what it is about to use."""
        if self.optimizer_step.is_stepping:
            return None
        self.optimizer_step.check_direct_step(self._step)
        closure = keywords.get("closure", args[1] if len(args) > 1 else None)
        if callable(closure) and self.needs_closure and self.has_batch:
            self._backup = UpdateBackup(optimizer)
        if self._evaluation:
            return None
        parameters = parameters_of([optimizer])
        if self.ema is not None:
            self.ema.prepare(parameters)
        if not callable(closure):
            self.strategy.sync_changed_gradients(parameters)
            self._is_vetoed = not self.monitor.allows_update(
                self.strategy, parameters, self._steps_in_update()
            )
            if self.strategy.is_sharded:
                agreed = [] if self._is_vetoed else [optimizer]
                self.optimizer_step.agree_on_update(self.strategy, agreed)
            if self._is_vetoed:  # a hook cannot cancel the step, but it leaves it nothing to do
                self.zero_grad([optimizer])
            return None
        self.optimizer_step.check_closure()
        if self.strategy.is_sharded:
            raise ArgumentError('With strategy="fsdp", optimizer.step() cannot take a closure.')
        if not self.strategy.is_syncing:
            return None
        closure = with_global_loss(closure, optimizer, self.strategy)
        if "closure" in keywords:
            return args, keywords | {"closure": closure}
        return (args[0], closure, *args[2:]), keywords

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        is_vetoed, self._is_vetoed, self._backup = self._is_vetoed, False, None
        if is_vetoed:
            self._skip([optimizer])
            return
        self._step.updated.add(optimizer)
        self._step.num_updates += 1
        if not self.optimizer_step.is_stepping and not self._evaluation:
            self._count_update([optimizer])

    def _count_update(self, optimizers: Sequence[Optimizer]) -> None:
        self.num_updates += 1
        if self.ema is not None:
            self.ema.update(parameters_of(optimizers))

    def _skip(self, optimizers: Sequence[Optimizer]) -> None:
        self._step.skipped.update(optimizers)
        if self.context.settings.on_nan != "skip" or self._rollback_point is None:
            return
        # A batch with NaN may have spoilt BatchNorm's statistics too.
        if not self._buffers.are_finite():
            self._rollback_point.buffers.restore()

    def _steps_in_update(self) -> range:
        """The values of ``global_step`` before each batch whose gradients are in it."""
        stop = self.global_step + self.has_batch
        return range(stop - 1 - self.optimizer_step.accumulation.num_batches, stop)
