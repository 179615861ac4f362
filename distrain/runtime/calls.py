"""The workers of the current group: send them a call, and collect their answers in time."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from distrain.metrics.progress import ProgressCallback
from distrain.runtime.agent import WorkerAgent, carries_state
from distrain.runtime.failures import Failure, Kind
from distrain.runtime.pool import WorkerSlot, fetch
from distrain.runtime.serialization import pack
from distrain.runtime.watchdog import Overdue, interrupting

_POLL_S = 0.1
_STATUS_WAIT_S = 1.0
# How long to wait for the rest once one has failed. Who has lost contact is never the cause.
_GRACE_S = {Kind.RAISED: 0.5, Kind.DIED: 0.5, Kind.LOST_CONTACT: 5.0}


class Answers(NamedTuple):
    results: dict[int, Any]
    failures: list[Failure]
    silent: list[int]


class Crew:
    def __init__(self, seats: list[WorkerSlot], timeout_s: float) -> None:
        self.seats, self.timeout_s = seats, timeout_s
        self.ranks = range(len(seats))

    def ask(
        self,
        ranks: Iterable[int],
        method: Callable[..., Any],
        *args: Any,
        names: Mapping[str, Any] | None = None,
        on_progress: ProgressCallback | None = None,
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
        pending = self._send(ranks, method, args, names or {}, is_watched=on_progress is not None)
        answers: dict[int, Any] = {}
        overdue = []
        if 0 in ranks and (inline := self.seats[0].inline) is not None:
            if method is WorkerAgent.obey:
                inline.worker.on_progress, on_progress = on_progress, None
            try:
                with interrupting(partial(self._patience_with, inline, dict(pending))):
                    answers[0] = inline.attempt(method, *args)
            except Overdue:
                inline.leave()
                overdue.append(0)
        deadline = time.monotonic() + limit_s
        while pending:
            for answer in answers.values():
                deadline = min(deadline, time.monotonic() + wait_after(answer))
            if time.monotonic() > deadline:
                break
            for reference in ray.wait(list(pending), timeout=_POLL_S)[0]:
                rank = pending.pop(reference)
                answers[rank] = fetch(rank, reference)
            if on_progress is not None and (pending or not isinstance(answers[0], Failure)):
                self._report(on_progress)
        failures = [answer for answer in answers.values() if isinstance(answer, Failure)]
        results = {r: a for r, a in sorted(answers.items()) if not isinstance(a, Failure)}
        return Answers(results, failures, [*overdue, *sorted(pending.values())])

    def stack_of(self, rank: int) -> str:
        """Where a worker is stuck, if it can still tell."""
        if (actor := self.seats[rank].actor) is not None:
            with contextlib.suppress(RayError):
                return str(ray.get(actor.stack.remote(), timeout=_STATUS_WAIT_S))
        return ""

    def abort_waits(self) -> None:
        """End what is left of a failed call, and the waits that no closed socket would end."""
        actors = [seat.actor for seat in self.seats if seat.actor is not None]
        if sent := [actor.abort_waits.remote() for actor in actors]:
            ray.wait(sent, num_returns=len(sent), timeout=_STATUS_WAIT_S)  # lest it hit a new group

    def _send(
        self,
        ranks: list[int],
        method: Callable[..., Any],
        args: tuple[Any, ...],
        names: Mapping[str, Any],
        is_watched: bool,
    ) -> dict[Any, int]:
        ranks = [rank for rank in ranks if self.seats[rank].inline is None]
        if not ranks:
            return {}
        packed = pack((method, args), names, lend_tensors=carries_state(method, args))
        # Ray would store a large argument once for each worker.
        request = ray.put(packed) if packed.arrays or len(packed.data) > 100_000 else packed
        return {
            self.seats[rank].actor.call.remote(request, is_watched and rank == 0): rank
            for rank in ranks
        }

    def _patience_with(self, inline: WorkerAgent, pending: dict[Any, int]) -> float:
        """How much longer the inline worker may take, judged by what the others have answered."""
        ready = ray.wait(list(pending), num_returns=len(pending), timeout=0)[0] if pending else []
        answers = [fetch(pending[reference], reference) for reference in ready]
        kinds = {answer.kind for answer in answers if isinstance(answer, Failure)}
        if kinds:
            inline.abort_waits()
        if kinds == {Kind.LOST_CONTACT}:  # they have waited out the timeout already
            return _GRACE_S[Kind.LOST_CONTACT]
        return self.timeout_s if answers else math.inf

    def _report(self, on_progress: ProgressCallback) -> None:
        actor = self.seats[0].actor
        with contextlib.suppress(RayError):  # the call itself reports a death or a stall
            progress = ray.get(actor.progress.remote(), timeout=_STATUS_WAIT_S)
            if progress and on_progress(progress):
                actor.request_stop.remote()
