"""What still fits into a sweep's ``time_limit``, by the pace that its trials have shown."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import fmean

from distrain.sweeps.store.history import SweepHistory, TrialRecord

_MARGIN = 1.25  # on each estimate
_CLOSING_S = 15.0  # to end an actor that is still training, and to write the results
_MAX_CLOSING_S = 60.0


class Deadline:
    """Owns the clock and the paces. Without a limit, everything fits."""

    def __init__(
        self,
        history: SweepHistory,
        limit_s: float | None,
        began: float,
        has_test: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._history, self._limit_s, self._began = history, limit_s or math.inf, began
        self._has_test, self._clock = has_test, clock
        self._since: dict[int, float] = {}  # when each running trial began its epoch
        self._seconds: dict[int, list[float]] = defaultdict(list)  # of each config's epochs
        for epoch in history.epochs if limit_s else ():
            self._seconds[history.trials[epoch.trial].config].append(
                epoch.metrics.get("seconds", 0)
            )
        self._paces = {config: fmean(own) for config, own in self._seconds.items()}
        self._ray_was_up = clock()
        self.start_up_s: float | None = None  # from then until the first trial began to train

    def begin_epoch(self, trial: TrialRecord, seconds_ago: float = 0.0) -> None:
        self._since[trial.index] = self._clock() - seconds_ago

    def end_epoch(self, trial: TrialRecord) -> None:
        """With its saving."""
        now = self._clock()
        since = self._since.pop(trial.index, now)
        if self.start_up_s is None:
            self.start_up_s = since - self._ray_was_up
        if self._limit_s < math.inf:
            self._seconds[trial.config].append(now - since)
            self._paces[trial.config] = fmean(self._seconds[trial.config])

    def left(self) -> float:
        """The seconds that may still go into training.

        A slow start shows a slow machine, where ending takes longer too. The test starts anew.
        """
        if self._limit_s == math.inf:
            return math.inf
        closing = min(_CLOSING_S, self._limit_s / 4)
        start_up = closing if self.start_up_s is None else self.start_up_s
        test = (start_up + self.pace()) * self._has_test
        reserve = max(closing, min(start_up / 2, _MAX_CLOSING_S)) + test + self._limit_s / 100
        return self._began + self._limit_s - self._clock() - reserve

    def pace(self, config: int | None = None) -> float:
        """The seconds of an epoch. A config that has none yet is taken to be the slowest."""
        if config is not None and config in self._paces:
            return self._paces[config]
        return max(self._paces.values(), default=0.0)

    def to_finish(self, trials: Iterable[TrialRecord]) -> list[float]:
        total = self._history.length.num_validations
        return [(total - trial.num_epochs) * self.pace(trial.config) for trial in trials]

    def whole_runs(self, count: int) -> list[float]:
        return [self._history.length.num_validations * self.pace()] * count

    def fits(self, *phases: list[float], slots: int = 1) -> bool:
        """Each phase has the seconds of trials that share the slots, and follows the one before."""
        total = 0.0
        for seconds in filter(None, phases):
            longest = max(seconds)
            # No slot idles before the last trial starts.
            total += longest + ((sum(seconds) - longest) / slots if len(seconds) > slots else 0)
        return total * _MARGIN <= self.left()
