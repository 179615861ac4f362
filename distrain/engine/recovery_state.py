"""What passes from the workers that are left to a group with new ones."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from distrain.config import Config
from distrain.engine.loaders import LoaderInfo
from distrain.metrics.reduction import Result
from distrain.metrics.step_log import Records

RankProgress = tuple[
    int, int, int
]  # step, epoch, updates in an unfinished batch: the greatest leads


class WorkerStatus(NamedTuple):
    """Where one worker stands after a failure, and what it knows of the failed call."""

    mark: RankProgress
    records: Records
    facts: Result


@dataclass(frozen=True)
class RecoveryState:
    config: Config
    state: dict[str, Any]
    agreement: LoaderInfo
    mark: RankProgress | None  # None if the state is an earlier one, as the last step was torn
