"""Data parallelism over gloo or NCCL: bucketed all-reduces that overlap with backward.

It works as torch's DistributedDataParallel does, but from hooks, so that the models need no
wrapper and any backward pass overlaps. Which parameters a pass will use is guessed from the same
pass of the previous step. The status all-gather, which follows the buckets, shows whether the
guess was right; if not, the gradients are reduced again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from distrain.context import WorkerContext
from distrain.errors import RunError
from distrain.parallel.buffers import Buffers
from distrain.parallel.data_parallel import DataStrategy
from distrain.parallel.gradients import DENSE, SPARSE, UNUSED, gradient_weights
from distrain.parallel.replicated.buckets import Buckets, Reduction
from distrain.parallel.replicated.unshared_buffers import UnsharedBuffers
from distrain.parallel.status import Phase, QueuedStatuses, Status
from distrain.parallel.strategy import StepInfo, UpcomingReduction

_DEFAULT_BUCKET_MB = 25
_MAX_TRAILER_SIZE = 2**16


class _Plan(NamedTuple):
    """What one backward pass of the previous step used. It is the same on all ranks."""

    used: bytes
    buckets: Buckets
    is_steady: bool  # False while that changes from step to step


class DDPStrategy(DataStrategy):
    """Owns the buckets, and under NCCL the step whose outcome the host has not yet read."""

    name = "ddp"

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        self._plans: dict[int, _Plan] = {}
        self._num_passes = 0  # in this step
        self._weight: float | None = None  # of the pass under way
        self._reduction: Reduction | None = None
        self._early_gradient: Callable[[int], Tensor | None] | None = None
        self._may_overlap = context.settings.fast_paths
        self._unconfirmed: QueuedStatuses | None = None
        self._is_unread = False

    def connect(
        self, models: Sequence[nn.Module], extra: Sequence[Tensor], buffers: Buffers
    ) -> Self:
        ddp_args = self._context.settings.ddp_args or {}
        self._bucket_bytes = int((ddp_args.get("bucket_cap_mb") or _DEFAULT_BUCKET_MB) * 2**20)
        self._attach(models, extra, buffers)
        self._unshared = UnsharedBuffers(models, ddp_args)
        # Over gloo the status rides in the last bucket, and a step needs no other collective.
        comm = self._context.comm
        size = self._exchange.message_bytes * comm.size
        self._trailer_size = size if size <= _MAX_TRAILER_SIZE and not comm.is_asynchronous else 0
        # Weights that need no count from the other ranks are not bounded by 1.
        self._may_overflow = any(p.dtype == torch.float16 for p in self._parameters)
        self._other_gpus = [
            d for d in self._devices if d.type == "cuda" and d != self._context.device
        ]
        self._is_on_one_device = self._devices in ([], [self._context.device])
        self._choose_status_path()
        return self

    def disconnect(self) -> None:
        super().disconnect()
        self._plans, self._reduction, self._unconfirmed = {}, None, None

    def set_step(self, info: StepInfo) -> None:
        super().set_step(info)
        self._num_passes = 0
        if self.is_syncing:
            self._choose_status_path()

    @contextmanager
    def training(self, is_default_step: bool) -> Iterator[None]:
        self.has_overlapped = self.has_run_ahead = False
        self._unshared.begin_call()
        is_compiled = self._context.settings.compile
        with (
            super().training(is_default_step and not self._may_overflow),
            _splitting_compiled_graphs(self._bucket_bytes) if is_compiled else nullcontext(),
        ):
            yield

    def gradient_views(self, only_reads: Callable[[], bool]) -> AbstractContextManager[None]:
        ddp_args = self._context.settings.ddp_args or {}
        is_allowed = ddp_args.get("gradient_as_bucket_view", True) and only_reads()
        return self._aliasing() if self.is_default_step and is_allowed else nullcontext()

    def backward(self, loss: Tensor, count: float, is_sum: bool) -> None:
        if not self._is_paused and self.is_syncing:
            with self._weighted(count, is_sum):
                self._begin_pass(self._gradient)
        super().backward(loss, count, is_sum)

    def backward_to_accumulate(
        self, loss: Tensor, count: float, is_sum: bool, upcoming: UpcomingReduction | None
    ) -> None:
        if upcoming is not None and self.is_default_step:
            with self._weighted(upcoming.num_items, upcoming.is_sum):
                self._begin_pass(lambda index: upcoming.gradient_of(self._parameters[index]))
        super().backward_to_accumulate(loss, count, is_sum, upcoming)

    def broadcast_buffers(self, source: int) -> None:
        if self._are_buffers_synced:
            return
        if self._queues_status():  # the next status will vouch for it
            self._broadcast_packed_buffers(source)
        else:
            super().broadcast_buffers(source)
            self._wait_for_device()

    def end_step(self, next_step: int) -> bool:
        if is_checked := super().end_step(next_step):
            self._unshared.refuse_changes()
        return is_checked

    def end_call(self) -> None:
        self._wait_for_device()
        self._unshared.refuse_changes()

    def failure_flag(self) -> Tensor | None:
        return self._unconfirmed.has_failed() if self._unconfirmed and self._is_unread else None

    def wait_for_reduction(self) -> None:
        if self._unconfirmed is not None:
            self._read(self._unconfirmed)

    def confirm_reduction(self) -> None:
        if (queued := self._unconfirmed) is not None:
            self.has_run_ahead |= self._is_unread
            wants_stop = any(status.wants_stop for status in self._read(queued))
            self._unconfirmed = None
            self._context.step_log.receive(queued.read()[1] or [], wants_stop)

    def _on_gradient(self, index: int, parameter: Tensor) -> None:
        is_new_pass = self._weight is None and not (self._is_own_backward or self._is_paused)
        # A plain backward pass with collectives of its own is reduced when it has ended.
        if is_new_pass and not self._mixes_ranks():
            self._begin_pass(self._gradient)
        if self._reduction is not None and self._early_gradient is not None:
            self._reduction.on_gradient(index, self._early_gradient)
        super()._on_gradient(index, parameter)

    def _gradient(self, index: int) -> Tensor | None:
        return self._parameters[index].grad

    def _begin_pass(self, early_gradient: Callable[[int], Tensor | None] | None) -> None:
        """Settle this rank's weight, and get ready to reduce what the pass is expected to use."""
        comm = self._context.comm
        if not self.is_default_step:  # the ranks may be out of step, which would abort gloo
            statuses = self._exchange.on_host(self._status(Phase.BEFORE_BACKWARD), may_block=False)
            weights = gradient_weights([status.num_items for status in statuses], self._is_sum)
            self._weight = weights[comm.rank]
        elif self._is_sum:
            self._weight = float(self._count > 0)
        else:  # `_correct` mends it, if the counts turn out not to add up to this
            self._weight = self._count / self._info.expected_count
        plan = self._plans.get(self._num_passes)
        if plan is not None and plan.is_steady:
            self._reduction = Reduction(plan.buckets, self._weight, comm)
            # A rank on another branch would start its buckets at other places among those.
            is_ordered = not self._mixes_ranks()
            self._early_gradient = early_gradient if self._may_overlap and is_ordered else None

    def _reduce(self, kinds: bytes, may_alias: bool) -> bytes:
        if self._weight is None:
            self._begin_pass(None)
        weight, reduction, plan = self._weight, self._reduction, self._plans.get(self._num_passes)
        assert weight is not None
        self._weight = self._reduction = self._early_gradient = None
        own = self._status(Phase.BACKWARD)._replace(kinds=kinds)
        if reduction is not None and plan is not None:
            self._may_overlap &= not reduction.is_stale
            self.has_overlapped |= reduction.has_overlapped
            own = self._with_outlook(own, plan, reduction)
        statuses = self._gather_statuses(own, reduction)
        if statuses is None:
            assert plan is not None
            used, buckets, total = kinds, plan.buckets, None
        else:
            used, weights = self._agree(kinds, statuses)
            is_stale = any(status.is_stale for status in statuses)
            if reduction is None or plan is None or plan.used != used or is_stale:
                buckets = self._reduce_again(used, weight)
            else:
                buckets = plan.buckets
            if SPARSE in used:
                self._reduce_others(used.replace(bytes([DENSE]), bytes([UNUSED])), weights)
            total = sum(status.num_items for status in statuses)
        self._correct(buckets, total)
        for index, view in buckets.views.items():
            self._receive(self._parameters[index], view, may_alias)
        self._num_passes += 1
        return used

    def _with_outlook(self, own: Status, plan: _Plan, reduction: Reduction) -> Status:
        """Say if the buckets lack a gradient, and if this rank can go on without the statuses."""
        if own.kinds != plan.used:
            pairs = zip(own.kinds, plan.used, strict=True)
            is_stale = bool(own.num_items) and any(
                mine and mine != planned for mine, planned in pairs
            )
            return own._replace(is_stale=is_stale or reduction.is_stale)
        if reduction.is_stale or not self._queues_status():
            return own._replace(is_stale=reduction.is_stale)
        # A rank that has every possible gradient need not ask which ones the others have.
        pairs_of = zip(self._parameters, own.kinds, strict=True)
        has_all = all(kind == DENSE or not p.requires_grad for p, kind in pairs_of)
        # Before it, a pass has shown whether gradients change after they have been sent.
        return own._replace(reads_late=has_all and bool(own.num_items) and self._num_steps > 1)

    def _choose_status_path(self) -> None:
        """For the coming step. A queued status vouches for one device alone, and it is read too
        late to say that a constant buffer has been written and must be broadcast."""
        is_plain = self._is_on_one_device and not self._buffers.has_constants
        self._may_queue = is_plain and self._context.comm.is_asynchronous

    def _queues_status(self) -> bool:
        return self.is_default_step and self._may_queue

    def _gather_statuses(self, own: Status, reduction: Reduction | None) -> list[Status] | None:
        """Finish the reduction. Return None if the host need not wait for the statuses."""
        if reduction is not None and reduction.buckets.trailer is not None:
            finish = partial(reduction.finish_with, self._gradient, self._context.comm.rank)
            return self._exchange_after_backward(own, finish)
        if reduction is not None:
            reduction.start_rest(self._gradient)
        if not self._queues_status():
            statuses = self._exchange_after_backward(own)
            if reduction is not None:
                reduction.wait()
                self._wait_for_device()
            return statuses
        if reduction is not None:
            reduction.wait()
        if not self._are_buffers_synced:
            self._broadcast_packed_buffers(self._info.first_rank)
            self._are_buffers_synced = True
        self.confirm_reduction()
        self._unconfirmed, self._is_unread = self._exchange.on_device(own, with_metrics=True), True
        return None if own.reads_late else self._read(self._unconfirmed)

    def _read(self, queued: QueuedStatuses) -> list[Status]:
        statuses, _ = queued.read()
        self._is_unread = False
        if any(s.is_stale for s in statuses) and any(s.reads_late for s in statuses):
            raise RunError(
                f"In step {statuses[0].step:.0f} a gradient changed after it had been reduced, as "
                "when reentrant checkpointing runs a shared weight in only some steps. No worker "
                "has applied it. Pass use_reentrant=False to checkpoint, or fast_paths=False."
            )
        return statuses

    def _reduce_again(self, used: bytes, weight: float) -> Buckets:
        """Reduce the gradients that turned out to be used, and plan the next step's pass."""
        earlier = self._plans.get(self._num_passes)
        known = [plan.buckets for plan in self._plans.values() if plan.used == used]
        dense = [index for index, kind in enumerate(used) if kind == DENSE]
        sizes = (self._bucket_bytes, self._trailer_size)
        buckets = known[0] if known else Buckets(self._parameters, dense, *sizes)
        is_steady = earlier is None or earlier.used == used
        self._plans[self._num_passes] = _Plan(used, buckets, is_steady)
        reduction = Reduction(buckets, weight, self._context.comm)
        reduction.start_rest(self._gradient)
        reduction.wait()
        self._wait_for_device()
        return buckets

    def _correct(self, buckets: Buckets, total: float | None) -> None:
        """Turn the default step's sum over the expected count into one over the true count."""
        if not self.is_default_step or self._is_sum or total == 0:
            return
        if self._queues_status():  # also where the host knows it, so that all round alike
            assert self._unconfirmed is not None
            count = self._unconfirmed.total_count().reshape(1)
            factor = torch.full_like(count, self._info.expected_count) / count
            for flat in buckets.flats:
                flat.mul_(factor.to(flat.device, torch.promote_types(flat.dtype, torch.float32)))
        elif total and total != self._info.expected_count:
            for flat in buckets.flats:
                flat.mul_(self._info.expected_count / total)

    def _wait_for_device(self) -> None:
        """Raise unless the collectives that were queued for NCCL have all finished."""
        for gpu in self._other_gpus:
            self._context.comm.wait_for_collectives(gpu)
        if self._context.comm.is_asynchronous:
            self._exchange.on_device(self._status(Phase.AFTER_BACKWARD), with_metrics=False).read()


@contextmanager
def _splitting_compiled_graphs(bucket_bytes: int) -> Iterator[None]:
    """Have Dynamo cut graphs at the bucket size. A whole one yields all gradients at its end."""
    # Private torch API: Dynamo does that only while this names a DDP wrapper that is in forward.
    ddp: Any = DistributedDataParallel
    ddp._active_ddp_module = SimpleNamespace(bucket_bytes_cap=max(bucket_bytes, 2**20))  # its least
    try:
        yield
    finally:
        ddp._active_ddp_module = None
