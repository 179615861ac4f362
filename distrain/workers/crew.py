"""The processes of a group: start them, send them calls, collect their answers, end them."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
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
from distrain.workers.watchdog import Overdue, interrupting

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
        limit_s: float = math.inf,
    ) -> Answers:
        """Call a method of ``Member`` on the given workers, and wait for at most ``limit_s``.

        A call that is slow on all is no stall, so the timeout begins with the first answer. With
        ``patience_s``, that takes its place, and failures do not shorten the wait.
        """

        def wait_after(answer: Any) -> float:
            if not isinstance(answer, Failure):
                return patience_s or self.timeout_s
            return math.inf if patience_s else _GRACE_S[answer.kind]

        ranks = list(ranks)
        pending = self._send([r for r in ranks if r in self._actors], method, args, names, watcher)
        answers: dict[int, Any] = {}
        overdue = []
        if self._inline is not None and 0 in ranks:
            if method is Member.obey:
                self._inline.replica.watcher, watcher = watcher, None
            try:
                with interrupting(partial(self._patience_with_rank_0, dict(pending))):
                    answers[0] = self._inline.attempt(method, *args)
            except Overdue:
                self._inline.leave()
                overdue.append(0)
        deadline = time.monotonic() + limit_s
        while pending:
            for answer in answers.values():
                deadline = min(deadline, time.monotonic() + wait_after(answer))
            if time.monotonic() > deadline:
                break
            for reference in ray.wait(list(pending), timeout=_POLL_S)[0]:
                rank = pending.pop(reference)
                answers[rank] = _fetch(rank, reference)
            if watcher is not None:
                self._report(watcher)
        for rank in pending.values():  # NCCL would have them wait for a lost worker for ever
            self._actors[rank].abort_nccl.remote()
        failures = [answer for answer in answers.values() if isinstance(answer, Failure)]
        results = {r: a for r, a in sorted(answers.items()) if not isinstance(a, Failure)}
        return Answers(results, failures, [*overdue, *sorted(pending.values())])

    def end(self, gently: bool, is_ray_live: bool) -> None:
        if self._inline is not None:
            self._inline.attempt(Member.close)
        if not is_ray_live:
            return
        if gently:
            self.ask(self._actors, Member.close, limit_s=_EXIT_WAIT_S)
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

    def _patience_with_rank_0(self, pending: dict[Any, int]) -> float:
        """How much longer the inline worker may take, judged by what the others have answered."""
        assert self._inline is not None
        ready = ray.wait(list(pending), num_returns=len(pending), timeout=0)[0] if pending else []
        answers = [_fetch(pending[reference], reference) for reference in ready]
        kinds = {answer.kind for answer in answers if isinstance(answer, Failure)}
        if kinds:
            self._inline.abort_nccl()
        if kinds == {Kind.LOST_CONTACT}:  # they have waited out the timeout already
            return _GRACE_S[Kind.LOST_CONTACT]
        return self.timeout_s if answers else math.inf

    def _report(self, watcher: Watcher) -> None:
        with contextlib.suppress(RayError):  # the call itself reports a death or a stall
            if progress := ray.get(self._actors[0].progress.remote(), timeout=1):
                watcher(progress)


def _fetch(rank: int, reference: Any) -> Any:
    try:
        return unpack(ray.get(reference))
    except RayError as error:
        return Failure.from_death(rank, str(error))
