"""The processes of a group: start them, send them calls, collect their answers, end them."""

import contextlib
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import psutil
import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from distrain.progress import Watcher
from distrain.workers.failures import Failure, Kind
from distrain.workers.member import Actor, Member, Surroundings
from distrain.workers.placement import Bundle
from distrain.workers.shipping import pack, unpack

_POLL_S = 0.1
_EXIT_WAIT_S = 2.0
# How long to wait for the rest once one has failed. Who has lost contact is never the cause.
_GRACE_S = {Kind.RAISED: 0.5, Kind.DIED: 0.5, Kind.LOST_CONTACT: 5.0}


class Answers(NamedTuple):
    results: dict[int, Any]
    failures: list[Failure]
    silent: list[int]


class Crew:
    def __init__(
        self, group: PlacementGroup, bundle: Bundle, size: int, hosts_rank_0: bool, timeout_s: float
    ) -> None:
        self.timeout_s = timeout_s
        self._inline = Member(0, size) if hosts_rank_0 else None
        options: dict[str, Any] = {"concurrency_groups": {"status": 1}}
        actor_cls: Any = ray.remote(**options)(Actor)
        self._actors = {
            rank: actor_cls.options(
                num_cpus=bundle["CPU"],
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
            ).remote(rank, size, Surroundings.here())
            for rank in range(hosts_rank_0, size)
        }
        self.local_processes: list[psutil.Process] = []

    def ask(
        self,
        ranks: Iterable[int],
        method: Callable[..., Any],
        *args: Any,
        names: Mapping[str, Any] | None = None,
        watcher: Watcher | None = None,
        patience_s: float | None = None,
    ) -> Answers:
        """Call a method of ``Member`` on the given workers.

        The wait is open until the first answers: a call that is slow on all is no stall. After
        that the rest have ``patience_s``, or else the timeout.
        """
        ranks = list(ranks)
        pending = self._send([r for r in ranks if r in self._actors], method, args, names, watcher)
        answers: dict[int, Any] = {}
        if self._inline is not None and 0 in ranks:
            if method is Member.obey:
                self._inline.replica.watcher = watcher
            answers[0], watcher = self._inline.attempt(method, *args), None
        deadline = float("inf") if patience_s is None else time.monotonic() + patience_s
        while pending:
            for answer in answers.values():
                wait_s = _GRACE_S[answer.kind] if isinstance(answer, Failure) else self.timeout_s
                if patience_s is None:
                    deadline = min(deadline, time.monotonic() + wait_s)
            if time.monotonic() > deadline:
                break
            for reference in ray.wait(list(pending), timeout=_POLL_S)[0]:
                rank = pending.pop(reference)
                answers[rank] = _fetch(rank, reference)
            if watcher is not None:
                self._report(watcher)
        failures = [answer for answer in answers.values() if isinstance(answer, Failure)]
        results = {r: a for r, a in sorted(answers.items()) if not isinstance(a, Failure)}
        return Answers(results, failures, sorted(pending.values()))

    def end(self, gently: bool, is_ray_live: bool) -> None:
        if self._inline is not None:
            self._inline.attempt(Member.close)
        if not is_ray_live:
            return
        if gently:
            self.ask(self._actors, Member.close, patience_s=_EXIT_WAIT_S)
        doomed = list(self.local_processes)
        for process in self.local_processes:
            with contextlib.suppress(psutil.Error):
                doomed += process.children(recursive=True)
        for actor in self._actors.values():
            ray.kill(actor)
        # ray.kill only asks, and a loader process takes seconds to notice that it is an orphan.
        for process in doomed[len(self.local_processes) :]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(self.local_processes, timeout=_EXIT_WAIT_S)

    def _send(
        self,
        ranks: list[int],
        method: Callable[..., Any],
        args: tuple[Any, ...],
        names: Mapping[str, Any] | None,
        watcher: Watcher | None,
    ) -> dict[Any, int]:
        if not ranks:
            return {}
        request: Any = pack((method, args), names or {})
        if len(request) > 100_000:  # or Ray would store it once for each worker
            request = ray.put(request)
        return {
            self._actors[rank].call.remote(request, watcher is not None and rank == 0): rank
            for rank in ranks
        }

    def _report(self, watcher: Watcher) -> None:
        with contextlib.suppress(RayError):  # the call itself reports a death or a stall
            if progress := ray.get(self._actors[0].progress.remote(), timeout=1):
                watcher(progress)


def _fetch(rank: int, reference: Any) -> Any:
    try:
        return unpack(ray.get(reference))
    except RayError as error:
        return Failure.from_death(rank, str(error))
