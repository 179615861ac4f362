"""PBT's decisions as pure functions: who is released, who copies whom, and who gets an actor.

``members`` is always the unfinished members of a population, in the order of their creation.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from distrain.metrics.best import best_of

K = TypeVar("K")

# "starting" has its resources and waits for its actor. "queued" waits for resources.
RunState = Literal["running", "starting", "queued", "paused"]


@dataclass(frozen=True)
class MemberStatus:
    round: int  # the perturbation intervals that it has finished
    score: float | None = None  # at the end of that round; higher is better
    is_waiting: bool = False  # at the barrier
    is_saving: bool = False  # the checkpoint of that round is not written yet
    has_checkpoint: bool = True
    state: RunState = "running"

    @property
    def is_ready(self) -> bool:
        return self.is_waiting and not self.is_saving

    @property
    def can_donate(self) -> bool:
        """Whether its latest checkpoint is the one that earned its score."""
        return self.has_checkpoint and (self.is_ready or not self.is_waiting)


@dataclass(frozen=True)
class Release(Generic[K]):
    released: list[K]  # these leave the barrier
    recipients: list[K]  # those of them that first copy a donor
    donors: list[K]

    def draw_donor(self, generator: np.random.Generator) -> K:
        """One draw for each recipient, in turn with that recipient's mutations."""
        return self.donors[generator.integers(len(self.donors))]


def quantiles(scores: Mapping[K, float], fraction: float) -> tuple[list[K], list[K]]:
    """The worst and the best. A score that is not finite is always among the worst."""
    finite = sorted((m for m in scores if math.isfinite(scores[m])), key=scores.__getitem__)
    diverged = [member for member in scores if not math.isfinite(scores[member])]
    if not finite or not fraction:
        return [], []
    size = _quantile_size(len(scores), fraction)
    return diverged + finite[: max(0, size - len(diverged))], finite[-size:] if size else []


def _quantile_size(count: int, fraction: float) -> int:
    return min(math.ceil(count * fraction), count // 2)


def plan_release(
    members: Mapping[K, MemberStatus],
    synch: bool,
    fraction: float,
    left_early: Sequence[float] = (),
) -> Release[K]:
    """Release the members that are ready, and let the worst of them copy the best.

    With ``synch`` a round's members leave together, and are compared only with each other.
    ``left_early`` has the scores of those that ``bystanders`` has let go.
    """
    released = [key for key, member in members.items() if member.is_ready]
    rivals = list(members)
    if synch and members:
        rivals = next_barrier(members)[1]
        released = rivals if all(members[key].is_ready for key in rivals) else []
    scores: dict[Any, float] = {k: score for k in rivals if (score := members[k].score) is not None}
    scores |= {object(): score for score in left_early}
    worst, best = quantiles(scores, fraction)
    donors = [key for key in best if key in members and members[key].can_donate]
    return Release(released, [key for key in released if donors and key in worst], donors)


def next_barrier(members: Mapping[K, MemberStatus]) -> tuple[int, list[K]]:
    """Its round and its members. After a restore some are a round behind, and catch up first."""
    due = {key: member.round + (not member.is_waiting) for key, member in members.items()}
    first = min(due.values(), default=0)
    return first, [key for key in members if due[key] == first]


def bystanders(
    members: Mapping[K, MemberStatus], fraction: float, left_early: Sequence[float] = ()
) -> list[K]:
    """Those at a synchronous barrier that neither give nor take, whatever the late ones score.

    They may go on at once, so that no actor idles while a round's last members train.
    """
    rivals = next_barrier(members)[1]
    late = [key for key in rivals if not members[key].is_waiting]
    if not late or any(members[key].state != "running" for key in late):
        return []  # an actor that is free goes to a late member
    scores = {k: s for k in rivals if members[k].is_waiting and (s := members[k].score) is not None}
    known = [*scores.values(), *left_early]
    size = _quantile_size(len(known) + len(late), fraction)
    return [
        key
        for key, score in scores.items()
        if members[key].is_ready
        and math.isfinite(score)
        and sum(score < other < math.inf for other in known) >= size
        and sum(other < score or not math.isfinite(other) for other in known) >= size
    ]


def best_donor(members: Mapping[K, MemberStatus]) -> K | None:
    """Whom a crashed member restarts from."""
    return best_of({key: m.score for key, m in members.items() if m.can_donate}, "max")


def plan_turn(
    members: Mapping[K, MemberStatus], released: Sequence[K], is_full: bool
) -> tuple[K | None, K | None]:
    """The member to pause and the one to start, which takes over its actor. Either may be None.

    The member that is furthest behind starts first. Only an idle member gives up its actor: one
    at the barrier, or one just released that is ahead. ``is_full`` means that no more may run.
    """
    runnable = [key for key, member in members.items() if not member.is_waiting]
    runnable.sort(key=lambda key: members[key].round)
    blocked_states = ("queued", "paused") if is_full else ("queued",)
    if blocked := [key for key in runnable if members[key].state in blocked_states]:
        idle = [key for key, member in members.items() if member.is_ready]
        idle += [key for key in released if members[key].round > members[blocked[0]].round]
        if with_actor := [key for key in idle if members[key].state == "running"]:
            return with_actor[0], blocked[0]
    paused = [key for key in runnable if members[key].state == "paused"]
    return None, paused[0] if paused and not is_full else None
