"""When PBT exploits and when it restarts, if it is given no interval. It knows nothing of Tune.

The idea is that of Iterated Population Based Training (arXiv 2511.09190). A short interval is
greedy: it gains quickly and then stalls. So it begins at one iteration, and each time that the
population stagnates, that restarts with twice the interval.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

K = TypeVar("K")

PATIENCE = 3  # rounds without a new best score
SHRUNK = 0.2  # the share of the best member's training that a restart keeps
STEP = 0.15  # of a range, by which a mutation moves a value on average
RESAMPLE_PROBABILITY = 0.1


class Restart(NamedTuple):
    kept: float  # 0 is fresh weights
    is_resampled: bool  # else its values are mutations of the best member's


class _Cycle(NamedTuple):
    time: int
    round: int
    interval: int


class AutoInterval:
    """Owns the cycles between restarts, and the best score of the latest. Higher is better."""

    def __init__(self) -> None:
        self._cycles = [_Cycle(0, 0, 1)]
        self._best, self._best_round = -math.inf, 0
        self._last_round = 0

    def round_of(self, time: int) -> int:
        """How many barriers there are up to this iteration."""
        cycle = [cycle for cycle in self._cycles if cycle.time <= time][-1]
        return cycle.round + (time - cycle.time) // cycle.interval

    def may_restart(self, round: int, end: float | None) -> bool:
        """Whether it restarts at this barrier, unless a member brings a new best score."""
        cycle = self._cycles[-1]
        age, stalled = round - cycle.round, round - self._best_round
        # A long climb has long plateaus, and the next cycle needs time to climb as high.
        has_time = end is not None and end - self._time_of(round) >= 2 * age * cycle.interval
        return round > self._last_round and stalled >= max(PATIENCE, age / 3) and has_time

    def observe(self, round: int, best: float, end: float | None) -> bool:
        """Take in a barrier's best score, and return whether the population has to restart."""
        if round <= self._last_round:  # members that were added later, and catch up
            return False
        if best > self._best:
            self._best, self._best_round = best, round
        is_stagnant = self.may_restart(round, end)
        self._last_round = round
        if is_stagnant:
            self._begin_cycle(round)
        return is_stagnant

    def recall(self, best_by_time: dict[int, float], restarts: set[int]) -> None:
        """Go through the barriers of a run that is resumed."""
        for time in sorted(best_by_time):
            if (round := self.round_of(time)) > self._last_round:
                self.observe(round, best_by_time[time], None)
                if time in restarts:
                    self._begin_cycle(round)

    def _begin_cycle(self, round: int) -> None:
        self._cycles.append(_Cycle(self._time_of(round), round, 2 * self._cycles[-1].interval))
        self._best, self._best_round = -math.inf, round

    def _time_of(self, round: int) -> int:
        cycle = self._cycles[-1]
        return cycle.time + (round - cycle.round) * cycle.interval


def plan_restart(ranking: Sequence[K]) -> dict[K, Restart]:
    """Half keep a part of the best weights, and half of each half keep near the best values."""
    return {
        member: Restart(0.0 if place % 2 else SHRUNK, is_resampled=place % 4 >= 2)
        for place, member in enumerate(ranking)
    }
