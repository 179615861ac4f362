"""What stays the same for a replica when its config changes."""

from dataclasses import dataclass

import torch

from distrain.distributed.communicator import Communicator
from distrain.metrics.log_buffer import LogBuffer
from distrain.metrics.step_log import StepMetricsLog
from distrain.metrics.timers import Timers
from distrain.settings import Settings


@dataclass(frozen=True)
class WorkerContext:
    settings: Settings
    device: torch.device
    comm: Communicator
    timers: Timers
    log_buffer: LogBuffer
    step_log: StepMetricsLog
