"""The seats of a group, and the actors that take them.

An actor is asked for on every seat, all the time. It is ready whenever Ray has found room for it,
which makes spares, replacements and elastic growth one mechanism.
"""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import psutil
import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from distrain.config import Config
from distrain.runtime.agent import Actor, WorkerAgent, WorkerMetadata
from distrain.runtime.environment import DriverEnvironment
from distrain.runtime.failures import Failure, Kind
from distrain.runtime.launchers.ray.placement import Bundle
from distrain.runtime.serialization import pack, unpack
from distrain.settings import Settings

_EXIT_WAIT_S = 2.0
_MAX_FAILED_STARTS = 5


@dataclass(eq=False)
class WorkerSlot:
    strategy: Any
    actor: Any = None
    inline: WorkerAgent | None = None  # in place of an actor, for rank 0 in a Tune trial
    place: WorkerMetadata | None = None
    process: psutil.Process | None = None  # if it is on this node
    preparing: list[Any] = field(default_factory=list)
    num_failed_starts: int = 0

    @property
    def is_ready(self) -> bool:
        return self.place is not None and not self.preparing


class WorkerPool:
    def __init__(
        self, settings: Settings, bundle: Bundle, group: PlacementGroup, hosts_rank_0: bool
    ) -> None:
        self.settings, self._bundle = settings, bundle
        self.recipe: tuple[Config, int] | None = None  # the config and seed to warm up with
        self._environment = DriverEnvironment.here()
        options: dict[str, Any] = {"concurrency_groups": {"status": 1}}
        self._actor_cls: Any = ray.remote(**options)(Actor)
        reserved = range(settings.num_reserved)
        self.seats = [
            WorkerSlot(PlacementGroupSchedulingStrategy(group, index)) for index in reserved
        ]
        self.seats += [
            WorkerSlot("DEFAULT") for _ in range(settings.max_workers - settings.min_workers)
        ]
        if hosts_rank_0:
            self.seats[0].inline = WorkerAgent()
        self._ending: list[psutil.Process] = []
        self._boot_request: tuple[Settings, Any] | None = None

    def fill(self) -> None:
        """Ask for an actor on each empty seat, without waiting for it."""
        for seat in self.seats:
            if seat.actor is None and seat.inline is None:
                others = dict(self._bundle)
                seat.actor = self._actor_cls.options(
                    num_cpus=others.pop("CPU"),
                    num_gpus=others.pop("GPU", 0),
                    memory=others.pop("memory", None),
                    resources=others,
                    scheduling_strategy=seat.strategy,
                ).remote(self._environment)
                self.boot(seat)
                self.warm_up(seat)

    def boot(self, seat: WorkerSlot) -> None:
        arguments = (self.settings, self._bundle.get("GPU", 0), self.seats.index(seat))
        if seat.inline is not None:
            self._take_answer(seat, seat.inline.attempt(WorkerAgent.boot, *arguments))
            return
        if self._boot_request is None or self._boot_request[0] is not self.settings:
            # Stored once for all, as the creators may close over a lot of data.
            packed = pack(self.settings, vars(self.settings))
            self._boot_request = (self.settings, ray.put(packed))
        seat.preparing.append(seat.actor.boot.remote(self._boot_request[1], *arguments[1:]))

    def warm_up(self, seat: WorkerSlot) -> None:
        if self.recipe is not None and seat.actor is not None:
            request = pack((WorkerAgent.warm_up, self.recipe), {"config": self.recipe[0]})
            seat.preparing.append(seat.actor.call.remote(request, False))

    def ready(self, wait_s: float = 0.0) -> list[WorkerSlot]:
        """The seats that could take part now. Raises what an actor has raised while starting."""
        waiting = {seat.preparing[0]: seat for seat in self.seats if seat.preparing}
        if waiting:
            ray.wait(list(waiting), timeout=wait_s)
        for seat in waiting.values():
            while seat.preparing and ray.wait(seat.preparing[:1], timeout=0)[0]:
                self._take_answer(seat, fetch(self.seats.index(seat), seat.preparing.pop(0)))
        return [seat for seat in self.seats if seat.is_ready]

    def await_ready(self, num_wanted: int, wait_s: float) -> list[WorkerSlot]:
        """The ready seats, once there are enough or time is up."""
        deadline, ready = time.monotonic() + wait_s, self.ready()
        while len(ready) < num_wanted and time.monotonic() < deadline:
            ready = self.ready(wait_s=0.5)
        return ready

    def dismiss(self, seat: WorkerSlot, is_lost: bool = False) -> None:
        if seat.actor is None:
            return
        doomed = []
        if seat.process is not None:
            self._ending = [*filter(psutil.Process.is_running, self._ending), seat.process]
            # A loader process takes seconds to notice that it is an orphan. A healthy worker is
            # left to Ray, which would report any other end as a crash.
            with contextlib.suppress(psutil.Error):
                doomed = seat.process.children(recursive=True) + [seat.process] * is_lost
        ray.kill(seat.actor)
        _kill(doomed)
        seat.actor, seat.place, seat.process, seat.preparing = None, None, None, []

    def dismiss_all(self) -> None:
        for seat in self.seats:
            self.dismiss(seat)
        _kill(psutil.wait_procs(self._ending, timeout=_EXIT_WAIT_S)[1])

    def _take_answer(self, seat: WorkerSlot, answer: Any) -> None:
        if isinstance(answer, Failure):
            self.dismiss(seat)
            seat.num_failed_starts += 1
            is_first_start = self.recipe is None
            if (
                answer.kind is not Kind.DIED
                or is_first_start
                or seat.num_failed_starts > _MAX_FAILED_STARTS
            ):
                raise answer.error from answer.cause
            self.fill()
        elif isinstance(answer, WorkerMetadata):
            seat.place = answer
            if seat.actor is not None and answer.node_id == ray.get_runtime_context().get_node_id():
                with contextlib.suppress(psutil.Error):
                    seat.process = psutil.Process(answer.pid)
        if seat.is_ready:
            seat.num_failed_starts = 0


def fetch(rank: int, reference: Any) -> Any:
    try:
        return unpack(ray.get(reference))
    except RayError as error:
        return Failure.from_death(rank, str(error) or repr(error))


def seated(
    members: Sequence[WorkerSlot | None], reserves: Sequence[WorkerSlot], most: int
) -> list[WorkerSlot]:
    """The next group. Who is left keeps their rank, as far as there are reserves for the gaps."""
    spare = iter(reserves)
    filled = [member or next(spare, None) for member in members]
    return [seat for seat in (*filled, *spare) if seat is not None][:most]


def _kill(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
