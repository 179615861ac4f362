"""Send one request to several workers, and decide when to stop waiting for one of them."""

import concurrent.futures
import logging
import math
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future
from typing import Any, NamedTuple

from distrain.metrics.progress import ProgressCallback
from distrain.runtime.agent import Heartbeat, Probe, WorkerAgent
from distrain.runtime.failures import Failure, Kind
from distrain.runtime.launchers.base import Request
from distrain.runtime.pool import WorkerSlot, answer_of
from distrain.runtime.waits import Waits
from distrain.runtime.watchdog import Overdue, StallReporter, interruptible, watching

logger = logging.getLogger(__name__)


class Answers(NamedTuple):
    results: dict[int, Any]
    failures: list[Failure]
    unanswered: list[int]
    stalled: list[int]  # those of them that are the cause, as against waiting for another


class Limits(NamedTuple):
    """A worker that is slow but alive is waited for, unless one of these says otherwise."""

    timeout_s: float  # without a sign of life
    lag_s: float = math.inf  # behind the first answer
    total_s: float = math.inf
    ends_at_failure: bool = True


class Call:
    """One request in flight. It owns the answers, the heartbeats and the deadlines."""

    def __init__(
        self,
        slots: Mapping[int, WorkerSlot],
        limits: Limits,
        waits: Waits,
        on_progress: ProgressCallback | None = None,
    ) -> None:
        self._slots, self._limits, self._waits = slots, limits, waits
        self._on_progress = on_progress
        self._pending: dict[Future[Any], int] = {}
        self._answers: dict[int, Any] = {}
        self._answered_at: dict[int, float] = {}
        self._heartbeats: dict[int, Future[Heartbeat]] = {}
        self._alive_at: dict[int, float] = {}
        self._num_batches: dict[int, int] = {}
        self._reporter = StallReporter(limits.timeout_s)
        self._probed_at: dict[int, float] = {}
        self._elapsed, self._last_poll = 0.0, time.monotonic()
        self._has_interrupted = self._has_freed_waiting = False

    def run(self, request: Request) -> Answers:
        self._pending = {
            slot.handle.submit(request): rank for rank, slot in self._slots.items() if slot.handle
        }
        if 0 in self._slots and (agent := self._slots[0].agent) is not None:
            self._run_in_process(agent, request)
        while self._pending and not self._is_cause_known() and not self._stalled():
            self._poll(self._waits.poll_s)
            self._free_waiting()
        if self._on_progress is not None and not self._unanswered() and not self._failures():
            # Probes are answered in order, so no request to stop is left over for the next call.
            for last in probe_all(self._slots, [0], Probe.HEARTBEAT, self._waits).values():
                if last.progress is not None:
                    self._on_progress(last.progress)
        answers = sorted(self._answers.items())
        return Answers(
            {rank: answer for rank, answer in answers if not isinstance(answer, Failure)},
            self._failures(),
            self._unanswered(),
            self._stalled(),
        )

    def _run_in_process(self, agent: WorkerAgent, request: Request) -> None:
        """This thread is rank 0 of a Tune trial, so another one polls meanwhile."""
        if request.method is WorkerAgent.run:
            agent.worker.on_progress, self._on_progress = self._on_progress, None

        def check() -> None:
            self._poll(0)
            stalled = self._stalled()
            if self._failures() or stalled:
                agent.comm.abort_waits()
            if 0 in stalled and not self._has_interrupted:
                self._has_interrupted = True
                # Logged as well, since code that is stuck outside Python takes no signal.
                logger.error("Worker 0 has stalled, and the other workers have given up on it.")
                interrupt()

        try:
            with interruptible() as interrupt, watching(check, self._waits.poll_s):
                answer = agent.attempt(request.method, *request.args)
        except Overdue:
            agent.leave()
        else:
            self._answers[0], self._answered_at[0] = answer, self._elapsed

    def _free_waiting(self) -> None:
        """NCCL does not notice that a rank has left, so the others would seem to have stalled."""
        has_left = any(failure.kind is Kind.LOST_CONTACT for failure in self._failures())
        if has_left and self._limits.ends_at_failure and not self._has_freed_waiting:
            self._has_freed_waiting = True
            probe_all(self._slots, self._unanswered(), Probe.ABORT_WAITS, self._waits)

    def _poll(self, wait_s: float) -> None:
        done = concurrent.futures.wait(self._pending, wait_s, FIRST_COMPLETED).done
        # Time in which the driver itself was suspended counts against no worker.
        self._last_poll, previous = time.monotonic(), self._last_poll
        self._elapsed += min(self._last_poll - previous, 10 * self._waits.poll_s)
        for future in done:
            rank = self._pending.pop(future)
            self._answers[rank], self._answered_at[rank] = answer_of(rank, future), self._elapsed
        for rank in self._unanswered():
            is_shown = rank == 0 and self._on_progress is not None
            interval_s = self._waits.poll_s if is_shown else min(1, self._limits.timeout_s / 8)
            if self._elapsed - self._probed_at.get(rank, 0.0) >= interval_s:
                self._probed_at[rank] = self._elapsed
                self._check_heartbeat(rank)
        if self._unanswered() and not self._failures() and self._has_no_deadline():
            self._reporter.update(
                sum(self._num_batches.values()),
                lambda: stacks_of(self._slots, self._unanswered(), self._waits),
            )

    def _check_heartbeat(self, rank: int) -> None:
        slot = self._slots[rank]
        if slot.agent is not None:
            self._alive_at[rank], self._num_batches[rank] = (
                self._elapsed,
                slot.agent.comm.num_batches,
            )
            return
        assert slot.handle is not None
        asked = self._heartbeats.get(rank)
        if asked is not None and not asked.done():
            if slot.has_used_cpu():  # it is computing, and holds the GIL
                self._alive_at[rank] = self._elapsed
            return
        if asked is not None and asked.exception() is None:
            self._alive_at[rank] = self._elapsed
            self._num_batches[rank], progress = asked.result()
            if progress and self._on_progress and self._on_progress(progress):
                slot.handle.probe(Probe.REQUEST_STOP)
        self._heartbeats[rank] = slot.handle.probe(Probe.HEARTBEAT)

    def _has_no_deadline(self) -> bool:
        """Only a report can then tell of a hang."""
        is_lag_limited = bool(self._answers) and self._limits.lag_s < math.inf
        all_are_alive = not self._unresponsive(self._limits.timeout_s / 2)
        return all_are_alive and not is_lag_limited and self._limits.total_s == math.inf

    def _is_cause_known(self) -> bool:
        causes = [f.rank for f in self._failures() if f.kind is not Kind.LOST_CONTACT]
        return self._limits.ends_at_failure and self._since(causes) > self._waits.failure_s

    def _stalled(self) -> list[int]:
        limits, failures = self._limits, self._failures()
        frozen = self._unresponsive(limits.timeout_s)
        if len(frozen) == len(self._slots):  # giving up on all of them loses the state
            frozen = self._unresponsive(max(limits.timeout_s, self._waits.straggler_s))
        lag_s = limits.lag_s
        if limits.ends_at_failure and failures:
            # A rank that has lost contact has already waited out the timeout in a collective.
            have_waited = all(failure.kind is Kind.LOST_CONTACT for failure in failures)
            lag_s = self._waits.lost_contact_s if have_waited else limits.timeout_s
            started = [failure.rank for failure in failures]
        else:
            started = [rank for rank, a in self._answers.items() if not isinstance(a, Failure)]
        is_late = self._since(started) > lag_s or self._elapsed > limits.total_s
        return frozen or (self._unanswered() if is_late else [])

    def _since(self, ranks: list[int]) -> float:
        """The seconds since the first of these ranks answered."""
        return self._elapsed - min(
            (self._answered_at[rank] for rank in ranks), default=self._elapsed
        )

    def _unresponsive(self, seconds: float) -> list[int]:
        return [
            r for r in self._unanswered() if self._elapsed - self._alive_at.get(r, 0.0) > seconds
        ]

    def _failures(self) -> list[Failure]:
        return [answer for answer in self._answers.values() if isinstance(answer, Failure)]

    def _unanswered(self) -> list[int]:
        return [rank for rank in self._slots if rank not in self._answers]


def probe_all(
    slots: Mapping[int, WorkerSlot], ranks: Iterable[int], probe: Probe, waits: Waits
) -> dict[int, Any]:
    """The answers that come within ``waits.probe_s``."""
    asked = {rank: handle.probe(probe) for rank in ranks if (handle := slots[rank].handle)}
    done = concurrent.futures.wait(asked.values(), waits.probe_s).done
    return {rank: f.result() for rank, f in asked.items() if f in done and not f.exception()}


def stacks_of(slots: Mapping[int, WorkerSlot], ranks: list[int], waits: Waits) -> dict[int, str]:
    """Where these workers are stuck. One that can no longer tell has an empty stack."""
    return dict.fromkeys(ranks, "") | probe_all(slots, ranks, Probe.STACK, waits)
