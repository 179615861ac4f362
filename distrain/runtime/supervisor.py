"""Keep a group of worker processes whole, whichever launcher has started them."""

import copy
import inspect
import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NoReturn, cast

from distrain.checkpoint import ranks
from distrain.commands import traits_of
from distrain.config import Config
from distrain.distributed import nccl
from distrain.distributed.communicator import Rendezvous
from distrain.errors import DistrainError, ResourceError, RunError, WorkerError
from distrain.metrics.progress import ProgressCallback
from distrain.runtime.agent import Probe, WorkerAgent
from distrain.runtime.calls import Call, Limits, probe_all, stacks_of
from distrain.runtime.failures import StaleImports, StateLost, WorkerFailure, blame
from distrain.runtime.group import RecoveryReport, T, WorkerGroup
from distrain.runtime.launchers.base import Launcher, Request
from distrain.runtime.pool import WorkerPool, WorkerSlot
from distrain.runtime.recovery import (
    Action,
    RecoveryPlan,
    assign_ranks,
    missing_shards,
    plan_recovery,
    shard_holders,
)
from distrain.runtime.waits import Waits
from distrain.session.recovery import RecoveryState, WorkerStatus
from distrain.settings import Settings
from distrain.worker import Worker

_MAX_FAILURES_IN_A_RECOVERY = 10


class Supervisor(WorkerGroup):
    """Owns which worker has which rank. A failed call breaks the group, and the next repairs it.

    ``rank_0`` is for a Tune trial, whose own process is the first worker.
    """

    def __init__(
        self, settings: Settings, launcher: Launcher, rank_0: WorkerAgent | None = None
    ) -> None:
        self._settings, self._launcher = settings, launcher
        self.waits = Waits()
        self._backend = settings.backend_for(launcher.gpus_per_worker)
        self._pool = WorkerPool(settings, launcher, rank_0)
        self._members: dict[int, WorkerSlot] = {}  # by rank
        self._failed: set[WorkerSlot] = set()
        self._is_broken = False
        self._loss: StateLost | None = None
        # Kept until a new group holds it, so that even the last survivor may die meanwhile.
        self._recovery_state: RecoveryState | None = None
        self._holders: set[int] = set()  # under FSDP, the ranks that have the shards to go with it
        self._report = RecoveryReport()
        try:
            try:
                self._start()
            except StaleImports:
                self._start_over()
        except BaseException:
            self.shutdown(force=True)
            raise

    @property
    def num_workers(self) -> int:
        return len(self._members)

    @property
    def max_workers(self) -> int:
        return self._settings.max_workers

    @property
    def awaits_workers(self) -> bool:
        return self._recovery_state is not None

    def call_all(
        self, command: Callable[..., T], *args: Any, on_progress: ProgressCallback | None = None
    ) -> list[T]:
        replaces_state = traits_of(command).replaces_state
        try:
            self.recover()
        except StateLost:
            if not replaces_state:
                raise
            self._replace_failed()
            self._resume_with(Worker.start, *self._pool.config_and_seed or (), set())
        try:
            results: list[T] = self._run(self._members, command, *args, on_progress=on_progress)
        except StaleImports:  # only when the creators first run
            self._start_over()
            results = self._run(self._members, command, *args, on_progress=on_progress)
        self._loss = None
        return results

    def call_leader(self, command: Callable[..., T], *args: Any) -> T:
        assert not traits_of(command).is_collective
        if self._recovery_state is not None and command is Worker.checkpoint_view:
            return cast(T, self._recovery_state.state)  # so saving needs no new worker
        if self._recovery_state is not None or self._loss or not self._launcher.is_live:
            self.recover()
        while True:  # each round takes one worker out
            leader = self._plan()[0].source if self._is_broken else 0
            try:
                return cast(T, self._run([leader], command, *args)[0])
            except WorkerFailure as error:
                warnings.warn(f"{error}\nGoing on from the others.", stacklevel=1)

    def recover(self) -> RecoveryReport:
        if not self._launcher.is_live:
            raise RunError("Ray has been shut down, and this trainer's workers with it.")
        if self._loss is not None:
            raise StateLost(why=self._loss.why, step=self._loss.step)
        for attempts_left in reversed(range(_MAX_FAILURES_IN_A_RECOVERY)):
            try:
                if self._is_broken:
                    self._repair()
                break
            except WorkerFailure:
                if not attempts_left:
                    raise
        report, self._report = self._report, RecoveryReport()
        return report

    def report_of_failure(self) -> RecoveryReport:
        if self._recovery_state is not None:
            return self._report
        plan, statuses = self._plan()
        return RecoveryReport(list(statuses.values()), statuses[plan.source].common_result)

    def keep_warm(self, config: Config, seed: int) -> None:
        is_first = self._pool.config_and_seed is None
        self._pool.keep_warm(config, seed, list(self._members.values()))
        if is_first:
            num_wanted = max(self.num_workers, self._settings.num_reserved)
            self._pool.await_ready(num_wanted, self.waits.start_s)
            self._launcher.on_started()

    def can_grow(self) -> bool:
        try:
            return self.num_workers < min(self._settings.max_workers, len(self._pool.ready()))
        except DistrainError as error:  # the run does not need this worker
            warnings.warn(f"A further worker could not be started. {error}", stacklevel=1)
            return False

    def grow(self) -> None:
        if self.num_workers < self._settings.max_workers and self.can_grow():
            leaders = self.call_leader(Worker.recovery_state)
            state = ranks.joined(leaders.state, self.call_all(Worker.own_entries))
            self._recovery_state, self._is_broken = replace(leaders, state=state), True
            self.recover()

    def shutdown(self, force: bool = False) -> None:
        try:
            if (agent := self._pool.slots[0].agent) is not None:
                agent.attempt(WorkerAgent.close)
            if self._launcher.is_live:
                if not force and not self._is_broken:
                    others = {rank: slot for rank, slot in self._members.items() if slot.handle}
                    limits = Limits(math.inf, total_s=self.waits.exit_s)
                    Call(others, limits, self.waits).run(Request(WorkerAgent.close))
                self._pool.dismiss_all(self.waits.exit_s)
        finally:
            self._launcher.close()

    def _start(self) -> None:
        self._pool.fill()
        self._require(self._settings.min_workers)
        num_wanted = min(self._settings.max_workers, self._launcher.capacity())
        self._join(self._pool.await_ready(num_wanted, self.waits.optional_start_s))

    def _start_over(self) -> None:
        self._pool.dismiss_all(self.waits.exit_s)
        self._launcher.forgo_preimports()
        self._failed.clear()
        self._is_broken = False
        self._start()

    def _repair(self) -> None:
        """Form a new process group, in which every worker is where the furthest one is."""
        if self._recovery_state is None:
            if self._survivors():
                self._start_replacements()  # they start up while the survivors are asked
            plan, statuses = self._plan()
            self._report = RecoveryReport(
                list(statuses.values()), statuses[plan.source].common_result
            )
            if plan.action is not Action.REPLACE:
                self._rejoin(plan, statuses[plan.source])
                return
            (self._recovery_state,) = self._run([plan.source], Worker.recovery_state)
            self._report.went_back = self._recovery_state.progress is None
            self._holders = shard_holders(statuses, plan.source)
        self._replace_failed()
        missing = missing_shards(self._holders, self._settings.num_shards)
        if missing and self._recovery_state.has_gaps:
            step = self._recovery_state.state["position"]["global_step"]
            self._give_up(StateLost.of_shard(missing[0], step, has_died=True))
        self._resume_with(Worker.resume, self._recovery_state, self._holders)
        self._recovery_state = None

    def _plan(self) -> tuple[RecoveryPlan, dict[int, WorkerStatus]]:
        statuses = self._ask_survivors(Request(WorkerAgent.run, Worker.recovery_status))
        plan = plan_recovery(statuses, self.num_workers)
        if plan.action is Action.LOAD_CHECKPOINT:
            for kind in statuses[plan.source].sole_optimizers if statuses else ():
                warnings.warn(
                    f"{kind} has another state on each worker, so the others cannot make up for "
                    "one that has failed. The run can go on only from a checkpoint.",
                    stacklevel=1,
                )
            if not (holders := shard_holders(statuses, plan.source)):
                self._give_up(StateLost())
            shard = missing_shards(holders, self._settings.num_shards)[0]
            step = statuses[plan.source].progress[0]
            self._give_up(StateLost.of_shard(shard, step, has_died=shard not in statuses))
        return plan, statuses

    def _give_up(self, loss: StateLost) -> NoReturn:
        self._loss, self._recovery_state = copy.copy(loss), None  # without a traceback
        raise loss

    def _rejoin(self, plan: RecoveryPlan, source: WorkerStatus) -> None:
        """The same workers in a new process group. They keep what they have built."""
        state = None
        if plan.action is Action.CATCH_UP:
            (state,) = self._run([plan.source], Worker.state_view)
        self._ask(self._members, Request(WorkerAgent.leave))
        self._join(list(self._members.values()))
        self._run(self._members, Worker.reconnect, state, source.progress)
        self._is_broken = False

    def _replace_failed(self) -> None:
        """Form a group in which spares or new workers have taken the failed ones' places."""
        self._ask_survivors(Request(WorkerAgent.leave))
        self._holders &= self._survivors().keys()
        self._start_replacements()
        members = [self._survivors().get(rank) for rank in self._members]
        spares = [slot for slot in self._require(self._settings.min_workers) if slot not in members]
        self._join(assign_ranks(members, spares, self._settings.max_workers))

    def _resume_with(self, command: Callable[..., Any], *args: Any) -> None:
        self._run(self._members, command, *args)
        self._is_broken = False
        self._pool.fill()  # new spares only now, since a starting process slows the others down

    def _start_replacements(self) -> None:
        for rank, slot in self._members.items():
            if slot in self._failed:
                self._pool.dismiss(slot, has_failed=True)
                self._members[rank] = WorkerSlot(slot.index)  # a gap, until the next join
        self._failed.clear()
        if len(self._pool.ready()) < self._settings.min_workers:
            self._pool.fill()

    def _survivors(self) -> dict[int, WorkerSlot]:
        members = self._members.items()
        return {rank: slot for rank, slot in members if slot.is_ready and slot not in self._failed}

    def _require(self, at_least: int) -> list[WorkerSlot]:
        wait_s = max(self._settings.timeout_s or 0, self.waits.start_s)
        ready = self._pool.await_ready(at_least, wait_s)
        if len(ready) < at_least:
            raise ResourceError(
                f"After {wait_s:g} s only {len(ready)} of {at_least} workers have started. The "
                "cluster may have lost a node, or initialization_hook may hang. To wait longer, "
                "raise timeout_s; to go on with fewer, pass num_workers=(min, max)."
            )
        return ready

    def _join(self, slots: list[WorkerSlot]) -> None:
        self._members = dict(enumerate(slots[: self._settings.max_workers]))
        for rank, slot in self._members.items():
            if slot.handle is not None:
                slot.handle.label_output(rank)
        members = [slot.metadata for slot in self._members.values() if slot.metadata]
        is_one_node = len({member.node_id for member in members}) == 1
        host = "127.0.0.1" if is_one_node else members[0].address
        (port,) = self._ask([0], Request(WorkerAgent.open_store, host))
        timeout_s, num_shards = self._settings.stall_timeout_s, self._settings.num_shards
        rendezvous = Rendezvous(host, port, self._backend, timeout_s, num_shards)
        self._ask(self._members, Request(WorkerAgent.join, rendezvous, members))

    def _run(
        self,
        ranks: Iterable[int],
        command: Callable[..., Any],
        *args: Any,
        on_progress: ProgressCallback | None = None,
    ) -> list[Any]:
        traits = traits_of(command)
        request = Request(
            WorkerAgent.run,
            command,
            *args,
            names=dict(zip(list(inspect.signature(command).parameters)[1:], args, strict=False)),
            carries_state=traits.carries_state,
            reports_progress=on_progress is not None,
        )
        return self._ask(ranks, request, traits.has_timeout, on_progress)

    def _ask(
        self,
        ranks: Iterable[int],
        request: Request,
        has_timeout: bool = False,
        on_progress: ProgressCallback | None = None,
    ) -> list[Any]:
        """The results in rank order. A failure breaks the group, and its cause is raised."""
        slots, timeout_s = {r: self._members[r] for r in ranks}, self._settings.stall_timeout_s
        if any(slot.handle for slot in slots.values()):
            request.stored_by(self._launcher)  # what cannot be pickled breaks nothing
        limits = Limits(timeout_s, lag_s=timeout_s if has_timeout else math.inf)
        try:
            answers = Call(slots, limits, self.waits, on_progress).run(request)
        except BaseException:
            self._is_broken = True
            probe_all(slots, slots, Probe.ABORT_WAITS, self.waits)
            raise
        if len(answers.results) == len(slots):
            return list(answers.results.values())
        self._is_broken = True
        stacks = stacks_of(slots, answers.stalled, self.waits)
        waiting = [rank for rank in answers.unanswered if rank not in answers.stalled]
        probe_all(slots, waiting, Probe.ABORT_WAITS, self.waits)
        lost = [failure.rank for failure in answers.failures if failure.is_final] + answers.stalled
        self._failed |= {slots[rank] for rank in lost if slots[rank].handle}
        error = blame(answers.failures, stacks, timeout_s)
        if any(slots[rank].agent for rank in lost):
            raise WorkerError(str(error), 0)  # nothing can take the place of the trial's process
        raise error

    def _ask_survivors(self, request: Request) -> dict[int, Any]:
        """The results of those that still give one. The others count as failed."""
        slots, lag_s = self._survivors(), self.waits.straggler_s
        lag_s += nccl.teardown_s() if self._backend == "nccl" else 0
        timeout_s = self._settings.stall_timeout_s
        limits = Limits(timeout_s, lag_s, max(timeout_s, lag_s), ends_at_failure=False)
        answers = Call(slots, limits, self.waits).run(request)
        failed = [failure.rank for failure in answers.failures] + answers.stalled
        self._failed |= {slots[rank] for rank in failed}
        is_complete = len(answers.results) + len(failed) == len(slots)
        return answers.results if is_complete else self._ask_survivors(request)
