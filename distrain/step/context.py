"""All that a ``TrainingOperator`` may touch, and the batches that it validates and predicts."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from distrain.context import Components, WorkerContext
from distrain.data.loader import DistributedLoader
from distrain.data.micro_batches import micro_batches
from distrain.data.reader import LocalBatch, Position
from distrain.distributed.communicator import Communicator
from distrain.distributed.rng import derive, seed_globals
from distrain.errors import ArgumentError
from distrain.fast_paths.channels_last import ChannelsLast
from distrain.fast_paths.fused_optimizer import only_reads_gradients
from distrain.metrics import losses, tokens
from distrain.metrics.functions import ScoredSet
from distrain.metrics.meters import AverageMeterCollection, Ratio, continues_batch, is_dummy_batch
from distrain.metrics.outputs import Output
from distrain.operator import TrainingOperator, uses_defaults
from distrain.parallel import Strategy
from distrain.step.calls import BatchIterator, Call, fetch
from distrain.step.transaction import Batch, StepTransaction
from distrain.step.update import Updater
from distrain.step.weighing import Weighing

_NOTHING = nullcontext()


class StepContext:
    """Owns the transaction, the updater and the seed of one session."""

    def __init__(
        self,
        context: WorkerContext,
        components: Components,
        strategy: Strategy,
        seed: int,
        updates_per_epoch: int | None,
    ) -> None:
        self.context, self.components, self.seed = context, components, seed
        self.updates_per_epoch = updates_per_epoch
        self.given = components.by_attribute() | {"updates_per_epoch": updates_per_epoch}
        self.used: set[str] = set()  # those of the given attributes that the operator has read
        self.transaction = StepTransaction(context, strategy)
        self.updater = Updater(context, components, self.transaction)
        self.weighing = Weighing(context, components, self.transaction, self.updater)
        self.layout = ChannelsLast(components.models, context)
        self.training_inputs: Any = None  # see `losses.inputs_in`
        self.defers_metrics = False  # true only while the default loop is their sole reader
        self.meters = AverageMeterCollection()  # of the latest default epoch
        self.tokens_per_sample: float | None = None  # a recent mean, for the progress bar
        self.scored_set: ScoredSet | None = None  # if the default validation is to fill one
        self._evaluation: Call | None = None

    @property
    def strategy(self) -> Strategy:
        return self.transaction.strategy

    @property
    def position(self) -> Position:
        return self.transaction.position

    @property
    def batch(self) -> Batch:
        return self.transaction.batch

    def whereabouts(self) -> tuple[int, Position]:
        return self.seed, self.transaction.position

    def forward(self, model: Any, criterion: Any, data: Any) -> losses.LossOutput:
        batch = self.transaction.batch
        on_device, on_host = batch.device_and_host
        # The copy on the host counts only if no code of the user's can have changed the batch.
        on_host = on_host if data is on_device and self.defers_metrics else data
        run = partial(losses.forward, model, criterion, data, on_host, batch.num_samples)
        with self.context.timers.record("forward"), self.updater.precision.autocast():
            return self.weighing.counted(run, model, criterion)

    def training_metrics(
        self, output: losses.LossOutput, operator: TrainingOperator, data: Any
    ) -> dict[str, Any]:
        metrics: dict[str, Any] = {"train_loss": output.reported_loss()}
        batch, model = self.transaction.batch, operator.model
        if batch.num_samples and tokens.is_over_tokens(output, model):
            on_device, on_host = batch.device_and_host
            count = tokens.count(on_host if data is on_device else data, model, operator.criterion)
            length = count / batch.num_samples
            metrics[tokens.TOKENS_PER_SAMPLE] = Ratio.of(length, batch.num_samples)
            self.tokens_per_sample = 0.98 * (self.tokens_per_sample or length) + 0.02 * length
        return metrics

    def as_output(self, value: Any) -> Output:
        """Of the batch that is being validated or predicted."""
        return Output(value, self.batch.num_samples, self.batch.offsets)

    def channels_last(self) -> AbstractContextManager[None]:
        return self.layout.applied() if self.layout else _NOTHING

    def gradient_views(self, optimizers: Sequence[Optimizer]) -> AbstractContextManager[None]:
        """Wraps a backward pass and a step that have no user code between them."""
        strategy = self.transaction.strategy
        if not (strategy.is_syncing and self.context.settings.fast_paths):
            return _NOTHING
        return strategy.gradient_views(lambda: all(map(only_reads_gradients, optimizers)))

    def broadcast_buffers(self) -> None:
        """Called before the update, so that every step that counts has synced its buffers."""
        transaction = self.transaction
        batch, strategy = transaction.batch, transaction.strategy
        if not (strategy.is_syncing and transaction.buffers) or batch.local is None:
            return
        # The reduction that ends a default step's accumulation brings the buffers along.
        if not (batch.awaits_step and batch.ends_step and strategy.is_default_step):
            strategy.broadcast_buffers(batch.local.first_rank)

    def all_gather(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Tensor) or not tensor.ndim:
            raise ArgumentError(f"self.all_gather needs a tensor with rows, not {tensor!r}.")
        if self._evaluation and self.context.comm.size > 1:
            raise ArgumentError(
                "self.all_gather is for training: in validation a worker that runs out of samples "
                "ends early. For a score over all samples, use metrics_creator."
            )
        if self.batch.is_micro_batch:
            raise ArgumentError(
                "With micro_batch_size, self.all_gather would join only a part of the batch. For a "
                "loss over all of it, save memory with activation_checkpointing instead."
            )
        self.transaction.batch.has_gathered = True
        return self.strategy.all_gather(tensor, is_dummy_batch.get())

    def record_metrics(self, metrics: Mapping[str, Any], num_samples: int) -> None:
        """Send the batch's metrics with the next collective, so that they outlive this rank."""
        log, batch = self.context.step_log, self.transaction.batch
        if not (log.is_kept and batch.local is not None and batch.num_samples):
            return
        index = self.transaction.position.global_batch
        if micro := batch.local.micro:
            log.record_part(index, micro.share, micro.number, num_samples, metrics)
        else:
            log.record(index, num_samples, metrics)

    def end_epoch_if_done(self, step_schedulers: bool) -> None:
        transaction = self.transaction
        if transaction.is_at_epoch_end:
            transaction.position = transaction.position.next_epoch()
            transaction.is_at_epoch_end = False
            if step_schedulers:
                self.updater.schedulers.step()

    def reseed(self, label: str, *path: int, restarts_rnn_dropout: bool = True) -> None:
        """The seed follows from the count of batches, so that those of one step differ."""
        batch, rank = self.transaction.position.global_batch, self.context.comm.rank
        seed = derive(self.seed, label, batch, *path, rank)
        seed_globals(seed, self.context.device, restarts_rnn_dropout)

    @contextmanager
    def running(self, operator: TrainingOperator, *methods: str) -> Iterator[None]:
        self.reseed("call")  # for what the operator draws before its first batch
        self.defers_metrics = self.context.settings.fast_paths and uses_defaults(operator, methods)
        try:
            yield
        finally:
            self.defers_metrics = False
            is_dummy_batch.set(False)
            continues_batch.set(False)

    @contextmanager
    def evaluating(
        self,
        operator: TrainingOperator,
        call: Call,
        method: str,
        loader: DistributedLoader | None = None,
    ) -> Iterator[BatchIterator]:
        """The call's batches, for validation or prediction. With a ``loader`` they can replay."""

        def batches(is_replay: bool) -> Generator[Any]:
            if is_replay and loader is not None:
                call.batches = loader.reader.read(self.seed, call.start).batches
            own: Iterator[LocalBatch] = islice(call.batches, call.limit)
            chosen = _from_all_ranks(self.context.comm, own) if call.is_whole else own
            index = call.start.batch - 1
            for local, data in fetch(self.context, call, micro_batches(chosen, call.cut)):
                index += local.begins_batch
                # A loop that gets no batch at all tends to divide by zero, so it gets one dummy.
                if not (local.num_samples or index == 0):
                    continue
                self.reseed(method, index, *seed_path_of(local))
                batch = self.transaction.batch = Batch(local.num_samples, None, (data, local.data))
                batch.index, batch.offsets = index, local.micro.offsets if local.micro else None
                is_dummy_batch.set(local.num_samples == 0)
                continues_batch.set(not local.begins_batch)
                call.count_batch(local)
                yield data
            self.strategy.end_batches(self.components.models)

        self._evaluation, self.updater.is_evaluating = call, True
        self.weighing.begin_validation()
        try:
            with (
                self.running(operator, "validate", "validate_batch"),
                BatchIterator(batches, call.length) as iterator,
                self.strategy.no_sync(),
                self.strategy.running_models(self.components.models),
            ):
                yield iterator
        finally:
            self.transaction.end_batch()
            self._evaluation, self.updater.is_evaluating, call.batches = None, False, iter(())


def seed_path_of(batch: LocalBatch) -> tuple[int, ...]:
    """So that the micro-batches of one batch draw different dropout masks."""
    return (batch.micro.number,) if batch.micro else ()


def _from_all_ranks(comm: Communicator, own: Iterator[LocalBatch]) -> Iterator[LocalBatch]:
    """For a score that cannot be joined from parts: in the data's order, and with no dummies."""
    while any(batches := comm.all_gather_object(next(own, None))):
        yield from (batch for batch in batches if batch is not None and batch.num_samples)
