"""What a worker and its creators offer to the code that runs inside them."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from distrain.distributed.communicator import Communicator
from distrain.metrics.functions import MetricFunction
from distrain.metrics.log_buffer import LogBuffer
from distrain.metrics.step_log import StepMetricsLog
from distrain.metrics.timers import Timers
from distrain.settings import Settings


@dataclass(frozen=True)
class WorkerContext:
    """What a worker keeps for its whole life, whatever the config."""

    settings: Settings
    device: torch.device
    comm: Communicator
    timers: Timers
    log_buffer: LogBuffer
    step_log: StepMetricsLog


@dataclass(frozen=True)
class Components:
    """What the creators built from one config, except the loaders."""

    models: list[nn.Module]
    wrapped_models: list[Any]  # what the operator calls: the same models, perhaps compiled
    optimizers: list[Optimizer]
    schedulers: list[Any]
    criterion: Any
    metrics: dict[str, Any]  # of torchmetrics
    metric_functions: dict[str, MetricFunction] = field(default_factory=dict)

    def by_attribute(self) -> dict[str, Any]:
        """As an operator has them."""
        lists = {
            "model": self.wrapped_models,
            "optimizer": self.optimizers,
            "scheduler": self.schedulers,
        }
        given = {name: next(iter(items), None) for name, items in lists.items()}
        given |= {f"{name}s": list(items) for name, items in lists.items()}
        return given | {"criterion": self.criterion, "metrics": self.metrics}
