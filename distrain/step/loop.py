"""One rank's training loop. ``TrainLoop._step`` shows a step from its batches to its commit."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from distrain.compat.raysgd import chosen_optimizers, later_arguments
from distrain.constants import BATCH_COUNT, SCHEDULER_STEP
from distrain.data.loader import DistributedLoader
from distrain.data.micro_batches import micro_batches
from distrain.data.reader import Cut, LocalBatch, Position
from distrain.distributed.communicator import is_link_failure
from distrain.errors import RunError
from distrain.metrics import losses
from distrain.metrics.meters import (
    AverageMeterCollection,
    is_dummy_batch,
    listener,
    resolve,
    to_plain,
)
from distrain.metrics.progress import Progress, ProgressCallback
from distrain.operator import TrainingOperator, has_custom_loop, overrides, uses_defaults
from distrain.optimizers import parameters_of, zero_grad
from distrain.parallel.strategy import StepInfo
from distrain.step.calls import BatchIterator, Call, fetch
from distrain.step.context import StepContext, seed_path_of
from distrain.step.own_epoch import OwnEpoch
from distrain.step.reentrant import reaching_checkpointed_weights
from distrain.step.transaction import Batch

_LOSS_READING_INTERVAL_S = 0.5
_LOOPS = ("train_epoch", "train_batch")
_HALF_STEP = (
    "The last call failed after some of its step's updates, so the weights hold half a step, which "
    "training on would repeat. Call load first; or, to go on from these weights all the same, "
    "load_state_dict(state_dict())."
)


class TrainLoop:
    """Owns the open pass over the training data, and what the latest call has found."""

    _call: Call
    _report: ProgressCallback | None

    def __init__(
        self, step: StepContext, operator: TrainingOperator, loader: DistributedLoader
    ) -> None:
        self._context, self._step_context = step.context, step
        self._operator, self._loader = operator, loader
        self._transaction, self._updater = step.transaction, step.updater
        self._is_custom = has_custom_loop(operator)
        self.is_divisible = not overrides(operator, "train_epoch")
        self._holds_gradients = False  # for a later update, as when an operator accumulates by hand
        # What a failure has left. `_after_failure` sets all three.
        self.failed_mid_update = False  # whether the last call failed after an optimizer stepped
        self._has_half_step = False  # whether a step was rolled back, but its updates have stayed
        self._has_lost_work = False  # gradients, or the user's code after an update or an epoch
        self.drift: str | None = None  # how the ranks' weights differed when last compared
        self._open_batches: Iterator[LocalBatch] | None = None  # so that a stream is read once
        self.on_step_start: Callable[[], None] | None = None
        self._shown_loss: float | None = None
        self._next_loss_reading = 0.0

    @property
    def can_resume(self) -> bool:
        """Whether a run from where the last call has failed would be exact."""
        return not (self._has_lost_work or self._updater.is_half_applied)

    def train(
        self,
        num_steps: int | None,
        info: dict[str, Any],
        on_progress: ProgressCallback | None,
        cut: Cut | None,
    ) -> tuple[Any, Call]:
        """Train to the end of the epoch, or for so many steps. Return the result and the counts."""
        step, operator = self._step_context, self._operator
        if self._has_half_step:
            raise RunError(_HALF_STEP)
        call = self._begin_call(num_steps, on_progress, cut)
        listening = listener.set(None if uses_defaults(operator, _LOOPS) else step.record_metrics)
        try:
            with step.running(operator, *_LOOPS), self._context.timers.record("train_epoch"):
                is_default = step.defers_metrics and not step.updater.direct_steps.needs_closure
                with step.strategy.training(is_default), reaching_checkpointed_weights():
                    returned = self._default_epoch(info) if is_default else self._own_epoch(info)
            self._end_call()
        except BaseException as error:
            self._after_failure(error)
            if self.is_divisible:
                step.end_epoch_if_done(step_schedulers=info[SCHEDULER_STEP] == "epoch")
            raise
        finally:
            listener.reset(listening)
            self._updater.fused.forget_tensors()
            call.batches = iter(())  # a traceback may keep `call`, but must not keep the loader
            self._report = None
        return returned, call

    def seek(self, position: Position) -> None:
        self._transaction.position, self._transaction.is_at_epoch_end = position, False
        self._transaction.buffers.constants.forget_values()
        self._updater.monitor.forget_non_finite()
        self._open_batches = self.drift = None
        self._has_half_step = self._holds_gradients = False

    def close_batches(self) -> None:
        """The next call reads anew from the position."""
        self._open_batches = None

    def keep_finished_metrics(self) -> None:
        """For a failed call that will go on. A worker that is alone has not logged them yet."""
        step = self._step_context
        if not self._context.step_log.is_kept and (summary := step.meters.summary())[BATCH_COUNT]:
            self._context.step_log.record_all(self._call.start.global_batch, summary)

    def compare_replicas(self, ends_call: bool = False) -> None:
        """Collective. It follows all that may change weights, so that a save needs one rank."""
        step = self._step_context
        self.drift = step.strategy.find_drift(step.position.global_step, ends_call)

    def _step(
        self,
        batches: Iterator[tuple[LocalBatch, Any]],
        steps_schedulers: bool,
    ) -> None:
        """The default step. An operator's own goes through the same calls, a batch at a time."""
        step, updater, operator = self._step_context, self._updater, self._operator
        optimizers = chosen_optimizers(operator)
        with step.channels_last(), step.gradient_views(optimizers):
            for local, data in batches:
                batch = self._begin_batch(local, data)
                output = step.forward(operator.model, operator.criterion, data)
                metrics = step.training_metrics(output, operator, data)
                batch.shown_loss = metrics["train_loss"]
                step.record_metrics(metrics, batch.num_samples)
                step.meters.update(metrics, batch.num_samples)
                updater.backward(output.loss, output.count, output.is_sum)
                del output  # before the next forward pass, since it may be large
                step.broadcast_buffers()
                if not updater.accumulate(optimizers):
                    break
                self._end_batch()
            parameters = updater.finish_gradients(optimizers)
            step.batch.steps_schedulers = steps_schedulers
            with self._context.timers.record("optimizer"):
                update = updater.check(optimizers, parameters)
                updater.clip(update)
                updater.apply(update)
        self._commit()

    def _default_epoch(self, info: dict[str, Any]) -> dict[str, Any]:
        frequency = info[SCHEDULER_STEP]
        zero_grad(chosen_optimizers(self._operator))  # each update clears them for the next
        batches = fetch(self._context, self._call, self._call.batches)
        for first in batches:
            self._step(chain([first], batches), frequency == "batch")
            if self._call.is_over:
                break
        self._end_pass()
        self._step_context.end_epoch_if_done(step_schedulers=frequency == "epoch")
        return self._step_context.meters.summary()

    def _own_epoch(self, info: dict[str, Any]) -> Any:
        """Run ``operator.train_epoch``. Asking for the next batch ends the one before."""
        call, transaction, operator = self._call, self._transaction, self._operator
        own = OwnEpoch(self._step_context, self._loader, self._put_back)

        def batches(is_replay: bool) -> Generator[Any]:
            own.begin_pass()
            if is_replay:
                self._rewind()
            for local, data in fetch(self._context, call, call.batches):
                batch = self._begin_batch(local, data)
                with self._step_context.weighing.plain_backward():
                    yield data  # the operator runs forward, then calls self.backward and self.step
                own.end_batch(batch)
                if batch.ends_step or self._updater.is_step_done:
                    self._commit()
                else:
                    self._end_batch()
                if call.is_over:
                    break
            own.end_pass()
            self._commit()
            self._end_pass()

        def has_ended_epoch() -> bool:
            return transaction.is_at_epoch_end or transaction.position.epoch > call.start.epoch

        limit = self._context.settings.batches_in(call.limit)
        later = {} if self.is_divisible else later_arguments(operator, limit, call.start.epoch)
        with (
            self._loader.views.observed(self._begin_own_batch),
            BatchIterator(batches, call.length, has_ended_epoch) as iterator,
            nullcontext() if self.is_divisible else own.following(iterator),
        ):
            returned = operator.train_epoch(iterator, info, **later)
        self._commit(may_stop=False)  # it may leave before its iterator ends, which ends the epoch
        self._end_own_batch()
        return returned

    def _begin_batch(self, local: LocalBatch, data: Any) -> Batch:
        step = self._step_context
        # Exact resuming needs a restart in each batch, which waits for the device.
        is_exact = self._context.settings.deterministic
        step.reseed("step", *seed_path_of(local), restarts_rnn_dropout=is_exact)
        self._updater.last_lr = self._updater.current_lr()
        if step.training_inputs is None:
            step.training_inputs = losses.inputs_in(local.data, step.components.criterion)
        if self.on_step_start is not None and self._transaction.start is None:
            self.on_step_start()
        self._call.count_batch(local)
        return self._transaction.begin(local, data)

    def _end_batch(self) -> None:
        """For one that does not end its step."""
        batch, transaction = self._transaction.batch, self._transaction
        transaction.end_batch()
        self._sync_buffers(batch)
        transaction.strategy.set_step(StepInfo(transaction.position.global_step))

    def _commit(self, may_stop: bool = True) -> None:
        """Count the open step as done, if there is one."""
        transaction, batch = self._transaction, self._transaction.batch
        if transaction.start is None:
            return
        self._updater.flush()
        self._holds_gradients = self._is_custom and self._has_unused_gradients(batch)
        self._count_step()
        self._sync_buffers(batch)
        if transaction.strategy.end_step(transaction.position.global_step):
            transaction.confirm()
            self._refuse_drift()
        self._call.num_steps += 1
        self._updater.monitor.refuse_divergence()
        # No checkpoint holds gradients, so a stop waits for their update.
        if may_stop and self._should_stop(batch) and not self._holds_gradients:
            self._call.limit = self._call.num_steps

    def _has_unused_gradients(self, batch: Batch) -> bool:
        if batch.num_updates or batch.skipped:
            return False
        return any(
            p.grad is not None for p in parameters_of(self._step_context.components.optimizers)
        )

    def _count_step(self) -> None:
        transaction, updater = self._transaction, self._updater
        assert transaction.start is not None
        start = transaction.start.position
        updater.step_schedulers()
        if transaction.batch.skipped or not transaction.has_pending_update:
            updater.count_step(is_skipped=bool(transaction.batch.skipped))
        transaction.commit()
        updater.end_step()
        updater.monitor.end_step(start, transaction.position, updater.last_lr)

    def _after_failure(self, error: BaseException) -> None:
        """Roll back, and note what that could not undo."""
        transaction = self._transaction
        self._rollback()
        is_own_fault = not is_link_failure(error)  # recovery mends the others
        is_mid_update = self.failed_mid_update and is_own_fault
        self._has_half_step = is_mid_update and transaction.batch.num_updates > 0
        # The user's code that follows an update, or the last batch, has not run.
        is_after_epoch = is_own_fault and not self.is_divisible and transaction.is_at_epoch_end
        self._has_lost_work = self._holds_gradients or is_mid_update or is_after_epoch

    def _rollback(self) -> None:
        """Return to the start of the open step, or count it if all its updates have been made."""
        transaction, updater = self._transaction, self._updater
        with suppress(RunError):
            transaction.confirm()
        updater.direct_steps.undo_unfinished()
        has_batch = transaction.batch.local is not None
        self.failed_mid_update = has_batch and transaction.batch.num_updates > 0
        if has_batch and updater.is_fully_updated:
            self._count_step()
        elif transaction.start is not None:
            transaction.rollback()
            for model in self._step_context.components.models:
                model.zero_grad()
        updater.discard()

    def _sync_buffers(self, batch: Batch) -> None:
        """Leave all ranks with the same buffers after a batch."""
        transaction = self._transaction
        if batch.local is None:
            return
        if not transaction.strategy.is_syncing:
            if batch.num_samples == 0:
                batch.buffers_before.restore()
        elif self._is_custom and (transaction.buffers or transaction.start is None):
            # A custom loop may run forward again after its update, and reports its metrics last.
            transaction.strategy.broadcast_buffers(batch.local.first_rank)

    def _begin_own_batch(self, num_samples: int) -> None:
        """A further pass over ``self.train_loader`` has no steps, but is weighed and counted."""
        transaction = self._transaction
        if transaction.batch.local is None:
            self._updater.end_step()
            transaction.batch = Batch(num_samples, is_from_own_loader=True)
            transaction.strategy.set_step(StepInfo(transaction.position.global_step, num_samples))
            is_dummy_batch.set(num_samples == 0)
            self._call.count_own_batch(num_samples)

    def _end_own_batch(self) -> None:
        transaction = self._transaction
        if (batch := transaction.batch).is_from_own_loader:
            transaction.end_batch()
            transaction.strategy.set_step(StepInfo(transaction.position.global_step))
            if batch.num_updates:  # otherwise one rank alone may have looked at its loader
                transaction.strategy.broadcast_buffers(source=0)

    def _begin_call(
        self, num_steps: int | None, on_progress: ProgressCallback | None, cut: Cut | None
    ) -> Call:
        step, start = self._step_context, self._transaction.position
        step.meters, self._transaction.has_micro_batches = AverageMeterCollection(), cut is not None
        self.failed_mid_update = self._has_lost_work = False
        self._next_loss_reading, self._report = 0.0, on_progress
        # A fit that keeps logs also saves after an exception, with the metrics so far.
        self._context.step_log.open(step.strategy.is_syncing or self._updater.monitor.keeps_logs)
        batches, self._open_batches = self._open_batches, None
        if batches is None:
            batches = micro_batches(
                self._loader.read(step.seed, start, cut), cut, self._context.comm
            )
        limit = self._context.settings.batches_in(num_steps)
        self._call = Call(start, num_steps, self._loader.length(start, limit), batches)
        return self._call

    def _end_pass(self) -> None:
        call = self._call
        self._transaction.confirm()
        if call.num_steps == 0 and call.start.sample == 0:
            raise self._loader.empty_error()
        self._transaction.is_at_epoch_end |= not call.is_over

    def _end_call(self) -> None:
        call, transaction = self._call, self._transaction
        is_cut_short = call.is_over and not transaction.is_at_epoch_end
        if transaction.position.epoch == call.start.epoch and not is_cut_short:
            transaction.is_at_epoch_end = True
            self._step_context.end_epoch_if_done(step_schedulers=False)
        self._updater.end_step()  # for an update that came after the last batch
        transaction.strategy.end_call()
        self._refuse_drift(ends_call=True)
        if transaction.position.epoch == call.start.epoch:
            self._open_batches = call.batches

    def _put_back(self) -> None:
        """The operator has only looked at the batch at hand, which will be the next again."""
        call, batch = self._call, self._transaction.batch
        assert batch.local is not None
        call.num_batches -= 1
        call.num_samples -= batch.num_samples
        call.batches = chain([batch.local], call.batches)
        self._transaction.undo_batch()

    def _rewind(self) -> None:
        """Start another pass over the call's batches. A batch that was only peeked at is undone."""
        call, transaction, batch = self._call, self._transaction, self._transaction.batch
        if batch.local is not None and not (batch.num_updates or batch.is_accumulated):
            self._put_back()
        self._commit(may_stop=False)
        now = transaction.position
        start = replace(call.start, global_step=now.global_step, global_batch=now.global_batch)
        transaction.position, transaction.is_at_epoch_end = start, False
        call.batches, call.num_steps = self._loader.read(self._step_context.seed, start), 0

    def _should_stop(self, batch: Batch) -> bool:
        """Report progress. A stop that it requests takes effect once all ranks have heard of it."""
        context, call = self._context, self._call
        log = context.step_log
        if self._report is not None:
            # Reading the loss makes the host wait for a GPU, so it is done only now and then.
            if context.device.type == "cpu" or time.monotonic() > self._next_loss_reading:
                loss = to_plain(resolve(batch.shown_loss))
                self._shown_loss = loss if isinstance(loss, float) else None
                self._next_loss_reading = time.monotonic() + _LOSS_READING_INTERVAL_S
            total = call.length and context.settings.steps_in(call.length)
            done = (call.start.epoch + 1, call.num_steps, total)
            if self._report(Progress(*done, self._shown_loss, self.is_divisible, *self._speeds())):
                log.request_stop()
        return log.must_stop or (log.wants_stop and context.comm.size == 1)

    def _speeds(self) -> tuple[float | None, float]:
        """The call's tokens a second so far, and the share of its time that it has waited."""
        step, call = self._step_context, self._call
        seconds, length = time.perf_counter() - call.began, step.tokens_per_sample
        num_samples = step.position.sample - call.start.sample
        return length and length * num_samples / seconds, call.data_seconds / seconds

    def _refuse_drift(self, ends_call: bool = False) -> None:
        self.compare_replicas(ends_call)
        if self.drift is not None:
            raise RunError(self.drift)
