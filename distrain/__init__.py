"""Exact data-parallel PyTorch training, on one machine or on Ray."""

from distrain.compat.raysgd import AverageMeter, override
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
