"""Exact data-parallel PyTorch training, on one machine or on Ray."""

import importlib
from typing import TYPE_CHECKING, Any

from distrain.constants import (
    BATCH_COUNT,
    BATCH_SIZE,
    NUM_SAMPLES,
    NUM_STEPS,
    SCHEDULER_STEP,
    SCHEDULER_STEP_BATCH,
    SCHEDULER_STEP_EPOCH,
    SCHEDULER_STEP_MANUAL,
    USE_FP16,
)
from distrain.errors import (
    ArgumentError,
    CheckpointError,
    DistrainError,
    ResourceError,
    RunError,
    WorkerError,
)

if TYPE_CHECKING:
    from distrain.compat.raysgd import AverageMeter, override
    from distrain.metrics.meters import AverageMeterCollection
    from distrain.operator import TrainingOperator
    from distrain.trainer import TorchTrainer

__all__ = [
    "BATCH_COUNT",
    "BATCH_SIZE",
    "NUM_SAMPLES",
    "NUM_STEPS",
    "SCHEDULER_STEP",
    "SCHEDULER_STEP_BATCH",
    "SCHEDULER_STEP_EPOCH",
    "SCHEDULER_STEP_MANUAL",
    "USE_FP16",
    "ArgumentError",
    "AverageMeter",
    "AverageMeterCollection",
    "CheckpointError",
    "DistrainError",
    "ResourceError",
    "RunError",
    "TorchTrainer",
    "TrainingOperator",
    "WorkerError",
    "override",
]

_HOMES = {
    "AverageMeter": "compat.raysgd",
    "AverageMeterCollection": "metrics.meters",
    "TorchTrainer": "trainer",
    "TrainingOperator": "operator",
    "override": "compat.raysgd",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        """Imports torch on first use, so that the command can start Ray meanwhile."""
        if name in _HOMES:
            return getattr(importlib.import_module(f"distrain.{_HOMES[name]}"), name)
        if name in ("callbacks", "checkpoint", "loggers", "operator", "trainer"):
            return importlib.import_module(f"distrain.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
