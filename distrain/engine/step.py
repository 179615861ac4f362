"""The state of one step and of one call. Only ``TrainLoop`` writes to these records."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from distrain.data.reader import LocalBatch, Position
from distrain.engine.accumulation import Accumulation
from distrain.parallel.buffers import SavedBuffers


@dataclass(slots=True)
class StepState:
    """Made anew for each batch, and for the time between two, in which an operator may act too."""

    num_samples: int = 0  # on this rank; 0 for a dummy batch
    batch: LocalBatch | None = None  # the training batch that awaits its commit
    device_and_host: tuple[Any, Any] = (None, None)  # the batch after and before its move
    buffers_before: SavedBuffers = SavedBuffers()  # noqa: RUF009  (it is immutable)
    accumulates: bool = False
    ends_accumulation: bool = False
    weight: tuple[float, bool] | None = None  # count and is_sum of the latest backward pass
    awaits_step: bool = False  # whether those gradients have yet to be accumulated
    counted_loss: tuple[Tensor, float] | None = None
    is_from_own_loader: bool = False  # a batch that the operator took from self.train_loader
    shown_loss: Any = None
    num_updates: int = 0
    updated: set[Optimizer] = field(default_factory=set)
    skipped: set[Optimizer] = field(default_factory=set)  # because of an fp16 overflow
    deferred: set[Optimizer] = field(default_factory=set)  # until the accumulation is full


@dataclass(slots=True)
class CallState:
    """One call of ``train`` or ``validate``. An operator may make several passes over it."""

    start: Position
    limit: int | None
    length: int | None
    batches: Iterator[LocalBatch]
    num_in_pass: int = 0
    num_batches: int = 0
    num_samples: int = 0
    num_own_batches: int = 0  # those that the operator took from its loader, and not its iterator
    num_own_samples: int = 0
    with_rows: set[str] = field(default_factory=set)  # results with an entry for each sample

    @property
    def counts(self) -> tuple[int, int]:
        """The batches and samples that the result reports."""
        if self.num_batches:
            return self.num_batches, self.num_samples
        return self.num_own_batches, self.num_own_samples

    def count_own_batch(self, num_samples: int) -> None:
        self.num_own_batches += 1
        self.num_own_samples += num_samples


class RollbackPoint(NamedTuple):
    """The last state that all ranks are known to have reached."""

    position: Position
    buffers: SavedBuffers
    accumulation: Accumulation


@dataclass(slots=True)
class UnconfirmedUpdate:
    """An update that the device skips if its reduction has failed, which the host learns later."""

    before: RollbackPoint
    optimizers: Sequence[Optimizer]
    steps_schedulers: bool = False  # they wait, since they cannot be rolled back
