"""Several workers in Ray actors, and their repair after a call has failed."""

import contextlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import psutil
import ray

from distrain.errors import RunError
from distrain.progress import Watcher
from distrain.replica.peers import Rendezvous
from distrain.replica.replica import Replica
from distrain.settings import Settings
from distrain.workers import placement
from distrain.workers.crew import Crew
from distrain.workers.failures import blame
from distrain.workers.group import Group, T, TrialSlot
from distrain.workers.member import Member, Whereabouts
from distrain.workers.runtime import Lease
from distrain.workers.shipping import pack

# How much longer than the first a worker may take to come out of a call that has failed.
_STRAGGLER_WAIT_S = 10.0


class ActorGroup(Group):
    def __init__(self, settings: Settings, slot: TrialSlot | None) -> None:
        self._settings, self._slot = settings, slot
        self._ranks = range(settings.num_workers)
        self._places: list[Whereabouts] = []
        self._crew: Crew | None = None
        self._reserved: Any = None
        self._is_broken = False
        self._rescued: tuple[Any, Any] | None = None
        if not ray.is_initialized():
            pack(settings, vars(settings))  # fail before the seconds that Ray takes to start
        self._lease = Lease()
        try:
            self._reserve()
            self._start_crew()
        except BaseException:
            self.shutdown(force=True)
            raise

    def call_all(
        self, command: Callable[..., T], *args: Any, watcher: Watcher | None = None
    ) -> list[T]:
        self._check_ray()
        if self._is_broken:
            self._repair()
        return self._ask(self._ranks, Member.obey, command, *args, watcher=watcher)

    def call_leader(self, command: Callable[..., T], *args: Any) -> T:
        self._check_ray()
        if self._rescued is not None:
            self._repair()
        leader = _furthest(self._marks()) if self._is_broken else 0
        try:
            result: T = self._ask([leader], Member.obey, command, *args)[0]
        except RunError:
            if leader in (marks := self._marks()):
                raise
            result = self._ask([_furthest(marks)], Member.obey, command, *args)[0]
        return result

    def shutdown(self, force: bool = False) -> None:
        try:
            if self._crew is not None:
                self._crew.end(not force and not self._is_broken, self._lease.is_live)
            if self._reserved is not None and self._lease.is_live:
                ray.util.remove_placement_group(self._reserved)
        finally:
            self._lease.release()

    def _reserve(self) -> None:
        settings, is_own = self._settings, self._lease.is_own
        if self._slot is not None:
            self._bundle = placement.bundle_for(settings, self._slot.gpus_per_worker > 0)
            return
        self._bundle = placement.bundle_for(settings, placement.cluster_has_gpus(), is_own)
        may_grow = settings.timeout_s is not None and not is_own
        placement.check_capacity(settings, self._bundle, may_grow)
        self._reserved = placement.reserve(settings, self._bundle)

    def _start_crew(self) -> None:
        settings = self._settings
        group = self._slot.placement_group if self._slot else self._reserved
        self._crew = Crew(
            group, self._bundle, settings.num_workers, bool(self._slot), settings.stall_timeout_s
        )
        self._boot()
        here = ray.get_runtime_context().get_node_id()
        for place in self._places[bool(self._slot) :]:
            if place.node_id == here:
                with contextlib.suppress(psutil.Error):
                    self._crew.local_processes.append(psutil.Process(place.pid))

    def _boot(self) -> None:
        num_gpus = self._bundle.get("GPU", 0)
        self._places = self._ask(self._ranks, Member.boot, self._settings, num_gpus)
        self._join()

    def _join(self) -> None:
        share_a_host = len({place.node_id for place in self._places}) == 1
        host = "127.0.0.1" if share_a_host else self._places[0].address
        (port,) = self._ask([0], Member.open_store, host)
        backend = self._settings.backend_for(self._bundle.get("GPU", 0))
        rendezvous = Rendezvous(host, port, backend, self._settings.stall_timeout_s)
        self._ask(self._ranks, Member.join, rendezvous, self._places)

    def _ask(
        self, ranks: Iterable[int], method: Any, *args: Any, watcher: Watcher | None = None
    ) -> list[Any]:
        assert self._crew is not None
        names = _named(args[0], args[1:]) if method is Member.obey else vars(self._settings)
        try:
            answers = self._crew.ask(ranks, method, *args, names=names, watcher=watcher)
        except KeyboardInterrupt:
            self._is_broken = True
            raise
        if answers.failures or answers.silent:
            self._is_broken = True
            raise blame(answers.failures, answers.silent, self._settings.stall_timeout_s)
        return list(answers.results.values())

    def _marks(self) -> dict[int, Any]:
        """How far each worker has come, for those that still answer."""
        assert self._crew is not None
        waits: dict[str, Any] = {"patience_s": _STRAGGLER_WAIT_S, "limit_s": self._crew.timeout_s}
        return self._crew.ask(self._ranks, Member.obey, Replica.progress_mark, **waits).results

    def _repair(self) -> None:
        """Form a new group in which every worker is where the furthest one is."""
        marks = {} if self._rescued else self._marks()
        if len(marks) == len(self._ranks):
            state = None
            if len(set(marks.values())) > 1:
                (state,) = self._ask([_furthest(marks)], Member.obey, Replica.state_dict)
            self._ask(self._ranks, Member.leave)
            self._join()
            self._ask(self._ranks, Member.obey, Replica.reconnect, state)
        else:
            self._restart(marks)
        self._is_broken = False

    def _restart(self, marks: dict[int, Any]) -> None:
        assert self._crew is not None
        # Kept until the new workers hold it, in case they cannot be started.
        self._rescued = (
            self._rescued or self._ask([_furthest(marks)], Member.obey, Replica.rescue)[0]
        )
        config, state = self._rescued
        self._crew.end(gently=False, is_ray_live=True)
        self._start_crew()
        self._ask(self._ranks, Member.obey, Replica.start, config, state["seed"], set())
        self._ask(self._ranks, Member.obey, Replica.load, state)
        self._rescued = None

    def _check_ray(self) -> None:
        if not self._lease.is_live:
            raise RunError("Ray has been shut down, and this trainer's workers with it.")


def _furthest(marks: dict[int, Any]) -> int:
    if not marks:
        raise RunError(
            "All workers have died or stalled, and their state is lost. "
            "Build a new trainer and load the last checkpoint."
        )
    return max(marks, key=lambda rank: (marks[rank], -rank))


def _named(command: Callable[..., Any], args: tuple[Any, ...]) -> dict[str, Any]:
    """A command's arguments, by the names of its parameters."""
    names = list(inspect.signature(command).parameters)[1:]
    return dict(zip(names, args, strict=False))
