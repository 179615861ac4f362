"""Several workers in Ray actors, and their repair after a call has failed."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import ray

from distrain.config import Config
from distrain.distributed.communicator import Rendezvous
from distrain.engine.recovery_state import RecoveryState, WorkerStatus
from distrain.engine.state import with_own_parts
from distrain.engine.worker import Worker
from distrain.errors import ArgumentError, DistrainError, ResourceError, RunError, WorkerError
from distrain.metrics.progress import ProgressCallback
from distrain.runtime.agent import WorkerAgent
from distrain.runtime.calls import Crew
from distrain.runtime.failures import Kind, StateLost, WorkerFailure, blame, furthest
from distrain.runtime.group import Recovery, T, TrialSlot, WorkerGroup
from distrain.runtime.launchers.ray import placement
from distrain.runtime.launchers.ray.cluster import RayLease
from distrain.runtime.pool import WorkerPool, WorkerSlot, seated
from distrain.runtime.serialization import pack
from distrain.settings import Settings

# How much longer than the first a worker may take to come out of a call that has failed.
_STRAGGLER_WAIT_S = 25.0
_START_WAIT_S = 120.0
_OPTIONAL_WAIT_S = 10.0  # for an elastic group's further workers, which can also join later
_CLOSE_WAIT_S = 2.0
_MAX_LOSSES_IN_A_RECOVERY = 10
_BRING_THEIR_OWN_STATE = (Worker.start, Worker.load, Worker.load_under_config)


class Supervisor(WorkerGroup):
    def __init__(self, settings: Settings, slot: TrialSlot | None) -> None:
        self._settings, self._slot = settings, slot
        self._crew = Crew([], settings.stall_timeout_s)
        self._reserved: Any = None
        self._is_broken = False
        self._is_state_lost = False
        self._lost: set[WorkerSlot] = set()
        # Kept until a new group holds it, so that even its last worker may die meanwhile.
        self._handover: RecoveryState | None = None
        self._recovery = Recovery()
        if not ray.is_initialized():
            pack(settings, vars(settings))  # fail before the seconds that Ray takes to start
        self._lease = RayLease()
        try:
            self._start()
        except BaseException:
            self.shutdown(force=True)
            raise

    @property
    def num_workers(self) -> int:
        return len(self._crew.seats)

    @property
    def max_workers(self) -> int:
        return self._settings.max_workers

    @property
    def awaits_workers(self) -> bool:
        return self._handover is not None

    def call_all(
        self, command: Callable[..., T], *args: Any, on_progress: ProgressCallback | None = None
    ) -> list[T]:
        if command not in _BRING_THEIR_OWN_STATE:
            self.recover()
            return self._obey(self._crew.ranks, command, *args, on_progress=on_progress)
        try:
            self.recover()
        except StateLost:
            self._regroup(Worker.start, *self._roster.recipe or (), set())
        results: list[T] = self._obey(self._crew.ranks, command, *args)
        self._is_state_lost = False
        return results

    def call_leader(self, command: Callable[..., T], *args: Any) -> T:
        if self._handover is not None and command is Worker.state_view:
            return cast(T, self._handover.state)  # which needs no new worker to be saved
        if self._handover is not None or self._is_state_lost or not self._lease.is_live:
            self.recover()
        while True:  # each round takes one worker out
            leader = furthest(self._standings()) if self._is_broken else 0
            try:
                result: T = self._obey([leader], command, *args)[0]
            except WorkerFailure:
                continue
            return result

    def recover(self) -> Recovery:
        if not self._lease.is_live:
            raise RunError("Ray has been shut down, and this trainer's workers with it.")
        if self._is_state_lost:
            raise StateLost()
        for losses_left in reversed(range(_MAX_LOSSES_IN_A_RECOVERY)):
            try:
                if self._is_broken:
                    self._repair()
                break
            except WorkerFailure:
                if not losses_left:
                    raise
        recovery, self._recovery = self._recovery, Recovery()
        return recovery

    def keep_warm(self, config: Config, seed: int) -> None:
        is_first = self._roster.recipe is None
        self._roster.recipe = (config, seed)
        if is_first:
            for seat in set(self._roster.seats) - set(self._crew.seats):
                self._roster.warm_up(seat)
            self._roster.await_ready(
                max(self.num_workers, self._settings.num_reserved), _START_WAIT_S
            )

    def can_grow(self) -> bool:
        try:
            return self.num_workers < min(self._settings.max_workers, len(self._roster.ready()))
        except DistrainError as error:  # the run does not need this worker
            warnings.warn(f"A further worker could not be started. {error}", stacklevel=1)
            return False

    def grow(self) -> None:
        if self.num_workers < self._settings.max_workers and self.can_grow():
            recovery_state = self.call_leader(Worker.recovery_state)
            state = with_own_parts(recovery_state.state, self.call_all(Worker.own_parts))
            self._handover, self._is_broken = replace(recovery_state, state=state), True
            self.recover()

    def shutdown(self, force: bool = False) -> None:
        try:
            seats = self._roster.seats if hasattr(self, "_roster") else []
            for seat in seats:
                if seat.inline is not None:
                    seat.inline.attempt(WorkerAgent.close)
            if seats and self._lease.is_live:
                if not force and not self._is_broken:
                    self._crew.ask(self._crew.ranks, WorkerAgent.close, limit_s=_CLOSE_WAIT_S)
                self._roster.dismiss_all()
            if self._reserved is not None and self._lease.is_live:
                ray.util.remove_placement_group(self._reserved)
        finally:
            self._lease.release()

    def _start(self) -> None:
        settings, slot, is_own = self._settings, self._slot, self._lease.is_own
        if slot is not None:
            self._bundle = placement.bundle_for(settings, slot.gpus_per_worker > 0)
        else:
            self._bundle = placement.bundle_for(settings, placement.cluster_has_gpus(), is_own)
            may_grow = settings.timeout_s is not None and not is_own
            placement.check_capacity(settings, self._bundle, may_grow)
            self._reserved = placement.reserve(settings, self._bundle)
        group = slot.placement_group if slot else self._reserved
        self._roster = WorkerPool(settings, self._bundle, group, hosts_rank_0=slot is not None)
        self._roster.fill()
        if slot is not None:
            self._roster.boot(self._roster.seats[0])
        self._require(settings.min_workers)
        num_wanted = min(settings.max_workers, placement.capacity(self._bundle))
        self._join(self._roster.await_ready(num_wanted, _OPTIONAL_WAIT_S))

    def _require(self, at_least: int) -> list[WorkerSlot]:
        wait_s = max(self._settings.timeout_s or 0, _START_WAIT_S)
        ready = self._roster.await_ready(at_least, wait_s)
        if len(ready) < at_least:
            raise ResourceError(
                f"After {wait_s:g} s only {len(ready)} of {at_least} workers have started. The "
                "cluster may have lost a node, or initialization_hook may hang. To wait longer, "
                "raise timeout_s; to go on with fewer, pass num_workers=(min, max)."
            )
        return ready

    def _join(self, seats: list[WorkerSlot]) -> None:
        self._crew = Crew(seats[: self._settings.max_workers], self._settings.stall_timeout_s)
        places = [seat.place for seat in self._crew.seats if seat.place]
        share_a_host = len({place.node_id for place in places}) == 1
        host = "127.0.0.1" if share_a_host else places[0].address
        (port,) = self._ask([0], WorkerAgent.open_store, host)
        backend = self._settings.backend_for(self._bundle.get("GPU", 0))
        rendezvous = Rendezvous(host, port, backend, self._settings.stall_timeout_s)
        self._ask(self._crew.ranks, WorkerAgent.join, rendezvous, places)

    def _obey(self, ranks: Sequence[int], command: Any, *args: Any, **options: Any) -> list[Any]:
        names = dict(zip(list(inspect.signature(command).parameters)[1:], args, strict=False))
        return self._ask(ranks, WorkerAgent.obey, command, *args, names=names, **options)

    def _ask(self, ranks: Sequence[int], method: Any, *args: Any, **options: Any) -> list[Any]:
        if len(ranks) < self.num_workers:  # so no other answer will start the clock
            options["limit_s"] = max(self._crew.timeout_s, _STRAGGLER_WAIT_S)
        try:
            results, failures, silent = self._crew.ask(ranks, method, *args, **options)
        except ArgumentError:  # nothing was sent
            raise
        except BaseException:
            self._is_broken = True
            self._crew.abort_waits()
            raise
        if not failures and not silent:
            return list(results.values())
        self._is_broken = True
        if silent:
            self._crew.abort_waits()
        lost = [failure.rank for failure in failures if failure.kind is Kind.DIED]
        if all(failure.kind is Kind.LOST_CONTACT for failure in failures):
            lost = silent
        seats = {rank: self._crew.seats[rank] for rank in lost}
        self._lost |= {seat for seat in seats.values() if seat.inline is None}
        stacks = {rank: self._crew.stack_of(rank) if rank in lost else "" for rank in silent}
        error = blame(failures, stacks, self._settings.stall_timeout_s)
        if any(seat.inline for seat in seats.values()):  # nothing can take the trial's own place
            raise WorkerError(str(error), 0)
        raise error

    def _ask_survivors(self, method: Any, *args: Any) -> dict[int, Any]:
        """The answers of those who still give one. The others count as lost."""
        crew = self._crew
        ranks = [rank for rank in crew.ranks if crew.seats[rank] not in self._lost]
        limit_s = max(crew.timeout_s, _STRAGGLER_WAIT_S)
        results = crew.ask(
            ranks, method, *args, patience_s=_STRAGGLER_WAIT_S, limit_s=limit_s
        ).results
        self._lost |= {crew.seats[rank] for rank in ranks if rank not in results}
        return results

    def _standings(self) -> dict[int, WorkerStatus]:
        standings = self._ask_survivors(WorkerAgent.obey, Worker.recovery_status)
        self._is_state_lost = not standings
        return standings

    def _repair(self) -> None:
        """Form a new group in which every worker is where the furthest one is."""
        if self._handover is None:
            standings = self._standings()
            leader = furthest(standings)
            self._recovery = Recovery(list(standings.values()), standings[leader].facts)
            if not self._lost:
                self._rejoin(leader, standings)
                return
            (self._handover,) = self._obey([leader], Worker.recovery_state)
            self._recovery.went_back = self._handover.mark is None
        self._regroup(Worker.restore_recovery_state, self._handover)
        self._handover = None

    def _rejoin(self, leader: int, standings: dict[int, WorkerStatus]) -> None:
        """The same workers in a new process group. They keep what they have built."""
        mark, state = standings[leader].mark, None
        if any(recovery_status.mark != mark for recovery_status in standings.values()):
            (state,) = self._obey([leader], Worker.state_view)
        self._ask(self._crew.ranks, WorkerAgent.leave)
        self._join(self._crew.seats)
        self._obey(self._crew.ranks, Worker.reconnect, state, mark)
        self._is_broken = False

    def _regroup(self, command: Callable[..., Any], *args: Any) -> None:
        """Seat reserves in the places of the lost, and have all of them carry out ``command``."""
        least, most = self._settings.min_workers, self._settings.max_workers
        self._ask_survivors(WorkerAgent.leave)
        for seat in self._lost:
            self._roster.dismiss(seat, is_lost=True)
        members = [None if seat in self._lost else seat for seat in self._crew.seats]
        self._crew, self._lost = (
            Crew([seat for seat in members if seat], self._crew.timeout_s),
            set(),
        )
        if len(self._roster.ready()) < least:
            self._roster.fill()
        reserves = [seat for seat in self._require(least) if seat not in members]
        self._join(seated(members, reserves, most))
        self._obey(self._crew.ranks, command, *args)
        self._is_broken = False
        self._roster.fill()  # only now, as a starting process slows the others down
