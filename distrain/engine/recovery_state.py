"""What the surviving workers report after a failure, and pass on to a new process group."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from distrain.config import Config
from distrain.engine.loaders import LoaderInfo
from distrain.metrics.reduction import Result
from distrain.metrics.step_log import Records

# Step, epoch, and updates in an uncommitted batch. The rank with the greatest is the leader.
RankProgress = tuple[int, int, int]


class WorkerStatus(NamedTuple):
    """How far one rank got before a failure, and the metrics that it holds of the failed call."""

    progress: RankProgress
    records: Records
    common_result: Result


@dataclass(frozen=True)
class RecoveryState:
    config: Config
    state: dict[str, Any]
    loader_info: LoaderInfo
    progress: RankProgress | None  # None if the last step was half applied, so the state is older
