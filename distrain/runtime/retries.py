"""After a worker has failed or run out of memory: go on, and finish the call as if unbroken."""

import contextlib
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from distrain.data.reader import Position
from distrain.errors import OutOfMemory, WorkerError
from distrain.metrics import step_log
from distrain.metrics.notes import NOTES
from distrain.metrics.progress import Progress, ProgressCallback
from distrain.metrics.reduction import Result
from distrain.runtime.failures import StateLost, WorkerFailure
from distrain.runtime.group import RecoveryReport, T, WorkerGroup
from distrain.session.halving import Halving, is_out_of_memory
from distrain.worker import Worker

DEFAULT_RETRIES = 3
_NO_ROOM_TO_PROBE = (
    "Not even a forward pass of two samples fits, which would show whether the loss can be split. "
    "To try one sample at a time, pass micro_batch_size=1."
)
_ACTIVITIES = {"train": "Training", "validate": "Validation", "predict": "Prediction"}


class Retries:
    """Owns the retries that one call of the user's has left."""

    def __init__(self, group: WorkerGroup, num_left: int = DEFAULT_RETRIES) -> None:
        self._group, self._num_left = group, num_left
        self._segments: list[list[Result]] = []
        self._under_way: tuple[int, int] | None = None  # a segment's first batch, and its workers

    def repeat(
        self, command: Callable[..., T], *args: Any, after_failure: tuple[Any, ...] = ()
    ) -> list[T]:
        """Run a command that can simply be run again, then with other arguments if given."""
        while True:
            try:
                return self._group.call_all(command, *args)
            except WorkerFailure as error:
                args = after_failure or args
                with contextlib.suppress(StateLost):  # which a command may not need
                    self._recover(error)
            except OutOfMemory as error:
                args = after_failure or args
                self._halve(error)

    def once(self, command: Callable[..., Any], *args: Any) -> None:
        """Run a command that is not collective. After a failure, the survivors have done it."""
        self._group.recover()
        try:
            self._group.call_all(command, *args)
        except WorkerFailure as error:
            self._recover(error)

    def train(
        self,
        num_steps: int | None,
        profile: bool,
        info: dict[str, Any],
        log_every: int | None,
        on_progress: ProgressCallback | None,
    ) -> list[list[Result]]:
        """One call of ``train``. Returns the ranks' results for each group that took part."""
        group, segments = self._group, self._segments
        start = position = self._position()
        num_done, is_stopped = 0, False

        def watch(progress: Progress) -> bool:
            nonlocal is_stopped
            total = progress.num_steps and num_done + progress.num_steps
            done = num_done + progress.num_steps_done
            whole = progress._replace(num_steps_done=done, num_steps=total)
            is_stopped |= bool(on_progress and on_progress(whole))
            return is_stopped or (progress.is_divisible and may_grow and group.can_grow())

        while position.epoch <= start.epoch and not (num_steps and num_done >= num_steps):
            with contextlib.suppress(WorkerFailure):  # the call will meet that failure too
                group.grow()
            may_grow, num_workers = group.num_workers < group.max_workers, group.num_workers
            self._under_way = position.global_batch, num_workers
            try:
                arguments = (num_steps and num_steps - num_done, profile, info, log_every)
                watching = watch if on_progress or may_grow else None
                segments.append(group.call_all(Worker.train, *arguments, on_progress=watching))
                self._under_way = None
                if is_stopped or not may_grow:
                    break
                position = self._position()
            except (WorkerFailure, OutOfMemory) as error:
                is_too_large, first = isinstance(error, OutOfMemory), position.global_batch
                recovery = group.report_of_failure() if is_too_large else self._recover(error)
                position = self._position()
                segments += _salvaged(recovery, range(first, position.global_batch), num_workers)
                self._under_way = None
                if isinstance(error, OutOfMemory):
                    self._halve(error)
            num_done = position.global_step - start.global_step
        return segments

    def finished_part(self) -> list[list[Result]] | None:
        """After ``train`` has raised: the results of the steps that it had finished.

        None if the workers hold half a step.
        """
        report = self._group.report_of_failure()
        if report.went_back or self._under_way is None:
            return self._segments
        if any(status.progress[2] for status in report.statuses):
            return None
        first, num_workers = self._under_way
        batches = range(first, report.common_result[NOTES].batches.stop)
        return self._segments + _salvaged(report, batches, num_workers)

    def _recover(self, error: WorkerError) -> RecoveryReport:
        if not self._num_left:
            raise error
        self._num_left -= 1
        recovery = self._group.recover()
        where = "from the last finished step"
        if recovery.went_back:
            where = "from the start of this call, as the operator was between two updates"
        message = f"{error}\nGoing on with {self._group.num_workers} worker(s), {where}."
        warnings.warn(message, stacklevel=1)
        return recovery

    def _halve(self, error: OutOfMemory) -> None:
        """All workers take smaller micro-batches, whichever of them has run out of memory."""
        size, refusal = Halving(refusal=_NO_ROOM_TO_PROBE)
        for _ in range(2):  # the probe may run out too, and then takes fewer samples
            try:
                size, refusal = self.repeat(Worker.halve_micro_batches, error.purpose)[0]
                break
            except WorkerError as second:
                if not (second.__cause__ and is_out_of_memory(second.__cause__)):
                    raise
        if refusal:
            raise WorkerError(f"{error}\n{refusal}", error.rank) from error.__cause__
        if self._group.is_leader:
            print(
                f"Worker {error.rank} has run out of memory. {_ACTIVITIES[error.purpose]} goes on "
                f"with micro-batches of at most {size}.",
                flush=True,
            )

    def _position(self) -> Position:
        return self.repeat(Worker.status)[0].position


def _salvaged(recovery: RecoveryReport, batches: range, num_workers: int) -> list[list[Result]]:
    """The results of the steps that a failed call had finished, from the survivors' logs."""
    if not batches:
        return []
    common = recovery.common_result
    found = [status.common_result[NOTES].non_finite for status in recovery.statuses]
    first = min(filter(None, found), default=None)
    notes = replace(common[NOTES], batches=batches, non_finite=first)
    records = step_log.merge_records([status.records for status in recovery.statuses])
    results = step_log.results_of(records, batches, num_workers)
    return [[common | result | {NOTES: notes} for result in results]]
