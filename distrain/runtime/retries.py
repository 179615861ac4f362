"""The policy for a lost worker: recover, say so, and finish the call as if nothing had happened."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

from distrain.data.reader import Position
from distrain.engine.state import State, with_own_parts
from distrain.engine.worker import Worker
from distrain.errors import ResourceError
from distrain.metrics import step_log
from distrain.metrics.progress import Progress, ProgressCallback
from distrain.metrics.reduction import Result
from distrain.runtime.failures import StateLost, WorkerFailure
from distrain.runtime.group import Recovery, T, WorkerGroup

DEFAULT_RETRIES = 3


class Retries:
    def __init__(self, group: WorkerGroup, num_left: int = DEFAULT_RETRIES) -> None:
        self._group, self._num_left = group, num_left

    def repeat(self, command: Callable[..., T], *args: Any) -> list[T]:
        """Carry out a command that can simply be run again."""
        while True:
            try:
                return self._group.call_all(command, *args)
            except WorkerFailure as error:
                with contextlib.suppress(StateLost):  # which a command may not need
                    self._recover(error)

    def once(self, command: Callable[..., Any], *args: Any) -> None:
        """Carry out a command that needs no other worker, so that the survivors have done it."""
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
        on_progress: ProgressCallback | None,
    ) -> list[list[Result]]:
        """One call of ``train``. Returns the workers' results for each stretch between changes."""
        group, stretches = self._group, []
        start = position = self._position()
        num_done, is_stopped = 0, False

        def watch(progress: Progress) -> bool:
            nonlocal is_stopped
            total = progress.num_batches and num_done + progress.num_batches
            done = num_done + progress.num_batches_done
            whole = progress._replace(num_batches_done=done, num_batches=total)
            is_stopped |= bool(on_progress and on_progress(whole))
            return is_stopped or (progress.is_divisible and may_grow and group.can_grow())

        while position.epoch <= start.epoch and not (num_steps and num_done >= num_steps):
            with contextlib.suppress(WorkerFailure):  # the call will meet that loss too
                group.grow()
            may_grow, num_workers = group.num_workers < group.max_workers, group.num_workers
            try:
                if num_done < 0:  # batches of an earlier call, whose gradients died with a worker
                    group.call_all(Worker.train, -num_done, False, info)
                    num_done = 0
                arguments = (num_steps and num_steps - num_done, profile, info)
                watching = watch if on_progress or may_grow else None
                stretches.append(group.call_all(Worker.train, *arguments, on_progress=watching))
                if is_stopped or not may_grow:
                    break
                position = self._position()
            except WorkerFailure as error:
                recovery, first = self._recover(error), start.global_step + max(num_done, 0)
                position = self._position()
                stretches += _salvaged(recovery, range(first, position.global_step), num_workers)
            num_done = position.global_step - start.global_step
        return stretches

    def _recover(self, error: WorkerFailure) -> Recovery:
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

    def _position(self) -> Position:
        return self.repeat(Worker.status)[0].position


def whole_state(group: WorkerGroup) -> State:
    """The leader's state, with what each worker holds for itself. It may share their memory."""
    state = group.call_leader(Worker.state_view)
    has_own_parts = state["accumulation"] is not None or state["operator"] is not None
    has_own_parts |= group.may_hide_state
    if group.num_workers == 1 or not has_own_parts or group.awaits_workers:
        return state
    try:
        return with_own_parts(state, group.call_all(Worker.own_parts))
    except (WorkerFailure, ResourceError) as error:  # it is still a state, and better than none
        warnings.warn(f"The state lacks what each worker holds for itself. {error}", stacklevel=1)
        return state


def _salvaged(recovery: Recovery, steps: range, num_workers: int) -> list[list[Result]]:
    records = step_log.merged([recovery_status.records for recovery_status in recovery.standings])
    results = step_log.results_of(records, steps, num_workers)
    return [[recovery.facts | result for result in results]] if steps else []
