"""What a worker, its creators and its training loop offer to the code that runs inside them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distrain.distributed.communicator import Communicator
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
    metrics: dict[str, Any]


class StepContext(Protocol):
    """All that a ``TrainingOperator`` may touch. ``TrainLoop`` implements and documents it."""

    context: WorkerContext
    components: Components
    needs_closure: bool
    updates_per_epoch: int | None
    training_inputs: Any

    @property
    def global_step(self) -> int: ...
    @property
    def batch_index(self) -> int: ...
    @property
    def num_samples(self) -> int: ...
    @property
    def has_batch(self) -> bool: ...
    @property
    def defers_metrics(self) -> bool: ...
    @property
    def counted_loss(self) -> tuple[Tensor, float] | None: ...

    def host_copy(self, batch: Any) -> Any: ...
    def autocast(self) -> AbstractContextManager[Any]: ...
    def channels_last(self) -> AbstractContextManager[None]: ...
    def gradient_views(self, optimizers: Sequence[Optimizer]) -> AbstractContextManager[None]: ...
    def stepping_schedulers(self, is_enabled: bool) -> AbstractContextManager[None]: ...
    def zero_grad(self, optimizers: Sequence[Optimizer]) -> None: ...
    def backward(self, loss: Tensor, count: float | None, is_sum: bool = False) -> None: ...
    def broadcast_buffers(self) -> None: ...
    def step(self, optimizers: Sequence[Optimizer]) -> bool: ...
    def step_with_closure(
        self, optimizers: Sequence[Optimizer], closure: Callable[[], Any]
    ) -> None: ...
    def all_gather(self, tensor: Tensor) -> Tensor: ...
    def record_metrics(self, metrics: dict[str, Any], num_samples: int) -> None: ...
    def note_rows(self, metrics: Mapping[str, Any]) -> None: ...
    def show_loss(self, loss: Any) -> None: ...
    def end_epoch_if_done(self, step_schedulers: bool) -> None: ...
