"""The decisions of ASHA by promotion (Li et al., arXiv 1810.05934). It knows nothing of Ray.

A config waits at each rung until it is among the best there. Beyond the paper, a rung never
promotes more than its share: if each config is better than the last, the paper's rule alone would
train them all to the end.
"""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from distrain.metrics.best import sort_key

K = TypeVar("K", bound=Hashable)

MAX_WAITING = 8  # at each rung. It bounds their checkpoints, and a ninth best is hardly ever due.


def milestones(grace_period: float, reduction_factor: float, end: float) -> list[float]:
    """The times of the rungs, all before the end."""
    times = [grace_period]
    while times[-1] < end * (1 - 1e-9):
        times.append(times[-1] * reduction_factor)
    return times[:-1]


@dataclass
class _Rung(Generic[K]):
    """Costs are scores of which lower is better."""

    costs: list[float] = field(default_factory=list)  # of all that have come here, sorted
    waiting: dict[K, float] = field(default_factory=dict)
    promoted: dict[K, float] = field(default_factory=dict)

    def queue(self) -> list[K]:
        """Those that could be promoted, best first."""
        finite = [key for key, cost in self.waiting.items() if cost < math.inf]
        return sorted(finite, key=self.waiting.__getitem__)


class Rungs(Generic[K]):
    """Owns the scores at each rung, and which configs train, wait or have left.

    ``add`` a config and train it until ``report`` says that it waits. Whenever there is room, go on
    with the config that ``promote`` gives, or else add a new one. Stop those that ``cull`` gives.

    While more configs are to come, a rung promotes only once ``MAX_WAITING`` wait there, since it
    then chooses better. One that ``is_eager`` does not wait, so that whole runs come early.
    """

    def __init__(
        self,
        times: Sequence[float],
        reduction_factor: float,
        mode: str,
        brackets: int = 1,
        is_eager: bool = False,
    ) -> None:
        self._times, self._factor, self._mode = list(times), reduction_factor, mode
        self._min_waiting = 1 if is_eager else MAX_WAITING
        # Configs join the brackets in turn, and bracket n skips the first n rungs.
        self._brackets = [
            [_Rung[K]() for _ in times] for _ in range(min(brackets, len(self._times) + 1))
        ]
        self._bracket_of: dict[K, int] = {}
        self._level: dict[K, int] = {}  # the rung that it waits at or trains towards
        self._training: set[K] = set()
        self._failed: set[K] = set()
        self._has_finisher = False
        self._best_cost = math.inf
        self.leader: K | None = None  # it has had the best score of all, at any time

    @property
    def waiting(self) -> list[K]:
        return [key for rungs in self._brackets for rung in rungs for key in rung.waiting]

    def add(self, key: K) -> None:
        """A new config, or a failed one that is tried again."""
        if key not in self._level:
            self._level[key] = self._bracket_of[key] = len(self._level) % len(self._brackets)
        self._failed.discard(key)
        if not self.is_waiting(key):
            self._training.add(key)

    def is_waiting(self, key: K) -> bool:
        return (rung := self._rung_of(key)) is not None and key in rung.waiting

    def milestone(self, key: K) -> float:
        """The time of the rung that it waits at or trains towards. Infinity after the last."""
        level = self._level[key]
        return self._times[level] * (1 - 1e-9) if level < len(self._times) else math.inf

    def report(self, key: K, time: float, score: float | None) -> bool:
        """Take in a result, and return whether the config must now wait.

        A result of a config that waits shows that it was promoted, so replaying results is enough
        to resume.
        """
        if self.is_waiting(key):
            self.advance(key)
        cost = sort_key(score, self._mode)
        if cost < self._best_cost:
            self.leader, self._best_cost = key, cost
        if time < self.milestone(key):
            return False
        self._level[key] = bisect_right(self._times, time * (1 + 1e-8)) - 1
        rung = self._brackets[self._bracket_of[key]][self._level[key]]
        insort(rung.costs, cost)
        rung.waiting[key] = cost
        self._training.discard(key)
        return True

    def due(self, more_to_come: bool) -> list[K]:
        """The configs that may go on now, in the order in which they should.

        Once no more configs come, the best of each rung goes on, however few have come there.
        """
        found = []
        for rungs in self._brackets:
            for rung in reversed(rungs):
                if more_to_come and len(rung.waiting) < self._min_waiting:
                    continue
                share = math.floor(len(rung.costs) / self._factor + 1e-9)
                num_promoted = len(rung.promoted) - sum(k in rung.promoted for k in self._failed)
                if num_promoted < share:
                    best = rung.queue()[:1]
                    found += [k for k in best if bisect_left(rung.costs, rung.waiting[k]) < share]
        return found if found or more_to_come else self._due_at_the_end()

    def advance(self, key: K) -> None:
        """Let a waiting config go on."""
        rung = self._brackets[self._bracket_of[key]][self._level[key]]
        rung.promoted[key] = rung.waiting.pop(key)
        self._level[key] += 1
        self._training.add(key)

    def promote(self, more_to_come: bool) -> K | None:
        """Advance the first config that is due, if any."""
        for key in self.due(more_to_come):
            self.advance(key)
            return key
        return None

    def cull(self) -> list[K]:
        """Remove and return the waiting configs that have diverged, or are too far behind."""
        culled = []
        for rung in (rung for rungs in self._brackets for rung in rungs):
            queue = rung.queue()
            kept = {*queue[:MAX_WAITING], *({self.leader} & set(queue))}
            culled += [key for key in rung.waiting if key not in kept]
        for key in culled:
            self.remove(key)
        return culled

    def finish(self, key: K) -> None:
        """It has reached the end, or has ended itself."""
        self.remove(key)
        self._has_finisher = True

    def fail(self, key: K) -> None:
        """Its promotions go to the next best."""
        self.remove(key)
        self._failed.add(key)

    def remove(self, key: K) -> None:
        """It goes no further. Its scores still count."""
        self._training.discard(key)
        if (rung := self._rung_of(key)) is not None:
            rung.waiting.pop(key, None)

    def _rung_of(self, key: K) -> _Rung[K] | None:
        rungs, level = self._brackets[self._bracket_of[key]], self._level[key]
        return rungs[level] if level < len(rungs) else None

    def _due_at_the_end(self) -> list[K]:
        """From the lowest rung up, since what goes on there may be the best of the next."""
        lowest = min((self._level[key] for key in self._training), default=len(self._times))
        for level in range(lowest):
            found = []
            for rung in (rungs[level] for rungs in self._brackets):
                rivals = (cost for key, cost in rung.promoted.items() if key not in self._failed)
                bar, queue = min(rivals, default=math.inf), rung.queue()
                found += [key for key in queue[:1] if rung.waiting[key] < bar]
                found += [key for key in queue if key == self.leader and key not in found]
            if found:
                return found
        if self._training or self._has_finisher:
            return []
        # Those that were promoted have diverged.
        from_top = (rung for rungs in self._brackets for rung in reversed(rungs))
        return next((queue[:1] for rung in from_top if (queue := rung.queue())), [])
