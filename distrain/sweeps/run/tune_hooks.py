"""The searcher, scheduler and stopper through which Tune asks a sweep what to run next."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import BasicVariantGenerator

from distrain.metrics.reduction import Result
from distrain.sweeps.spec import searchers

_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # the journal takes the place of Tune's snapshots
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}


def name_of(index: int, num_earlier: int = 0) -> str:
    """The same after a resume, for Ray's schedulers. After a pause it needs a folder of its own."""
    return f"trial-{index}" + f"-{num_earlier}" * bool(num_earlier)


def index_of(trial_id: str) -> int:
    return int(trial_id.split("-")[1])


class DriverOnly:
    """A callback into the driver, which is left out when Tune pickles its holder."""

    def __init__(self, function: Callable[..., Any] | None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return self._function and self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return DriverOnly, (None,)

    def __deepcopy__(self, memo: Any) -> "DriverOnly":
        return self


class UnfinishedTrials(BasicVariantGenerator):
    def __init__(self, choose: DriverOnly, prepare: DriverOnly) -> None:
        super().__init__()
        self._choose, self._prepare = choose, prepare

    def next_trial(self) -> Trial | None:
        try:
            if self.is_finished() or (index := self._choose()) is None:
                return None
        except searchers.Exhausted:
            self.set_finished()
            return None
        trial: Trial = super().next_trial()
        self._prepare(trial, index)
        return trial


class InTurn(FIFOScheduler):
    def __init__(self, has_queue: DriverOnly) -> None:
        super().__init__()
        self._has_queue = has_queue

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        """The chosen one gets the actor that has come free, and drops one that it is starting."""
        return super().choose_trial_to_run(tune_controller) if self._has_queue() else None


class Stopper(tune.Stopper):
    def __init__(self, must_leave: DriverOnly, must_stop_all: DriverOnly) -> None:
        self._must_leave, self._must_stop_all = must_leave, must_stop_all

    def __call__(self, trial_id: str, result: Result) -> bool:
        return bool(self._must_leave(index_of(trial_id), result))

    def stop_all(self) -> bool:
        return bool(self._must_stop_all())


@contextlib.contextmanager
def quiet_tune() -> Iterator[None]:
    """Silence Tune: the table shows each failure, and the journal replaces its logs."""
    logger, before = logging.getLogger("ray.tune"), dict(os.environ)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    os.environ.update(_ENVIRONMENT)
    try:
        yield
    finally:
        logger.setLevel(level)
        for name in _ENVIRONMENT:
            os.environ.pop(name, None)
        os.environ.update({name: before[name] for name in _ENVIRONMENT if name in before})
