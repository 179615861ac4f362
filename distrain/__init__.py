"""Exact data-parallel PyTorch training, on one machine or on Ray."""

from distrain.constants import BATCH_COUNT, BATCH_SIZE, NUM_SAMPLES, SCHEDULER_STEP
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
    "SCHEDULER_STEP",
    "ArgumentError",
    "AverageMeterCollection",
    "CheckpointError",
    "DistrainError",
    "ResourceError",
    "RunError",
    "TorchTrainer",
    "TrainingOperator",
    "WorkerError",
]
