"""The one small all-gather of a step: its counts, metrics, stop requests and used parameters."""

import struct
from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from distrain.context import WorkerContext
from distrain.distributed.communicator import HostCopy, PeerError
from distrain.errors import RunError

_HEADER = struct.Struct("<dddc????I")  # the fields of Status up to `kinds`, and the metrics' size
_METRICS_BYTES = 256  # messages must have equal lengths; longer metrics take a second round
_BYTES_PER_RECORD = 96  # enough for one batch of the default step

AllGather = Callable[[bytes], list[bytes]]


class Phase(Enum):
    """Where in a step a rank is when it all-gathers its status."""

    GATHER = b"a"
    BEFORE_BACKWARD = b"d"
    BACKWARD = b"g"
    AFTER_BACKWARD = b"c"
    CLOSURE = b"l"
    UPDATE = b"u"
    BUFFERS = b"b"
    REPLICAS = b"r"
    END_OF_CALL = b"e"


_DESCRIPTIONS = {
    Phase.GATHER: "calls self.all_gather in",
    Phase.BEFORE_BACKWARD: "starts backward in",
    Phase.BACKWARD: "runs backward in",
    Phase.AFTER_BACKWARD: "has finished backward in",
    Phase.CLOSURE: "has run its optimizer's closure in",
    Phase.UPDATE: "steps an optimizer in",
    Phase.BUFFERS: "has finished the batch of",
    Phase.REPLICAS: "has finished the batch before",
    Phase.END_OF_CALL: "has ended its call before",
}


class Status(NamedTuple):
    """What one rank tells the others."""

    step: float
    num_items: float  # what its loss is a mean over, and so the weight of its gradients
    value: float  # its loss or its number of samples, depending on the phase
    phase: bytes
    wants_stop: bool = False
    is_stale: bool = False  # whether what it has sent to the all-reduce was incomplete
    reads_late: bool = False  # whether it updates its weights before it reads the statuses
    wrote_constant: bool = False  # whether it has changed a buffer that is not yet being synced
    kinds: bytes = b""  # of each parameter's gradient
    buffers: bytes = b""


class StatusExchange:
    """Owns the layout of a status message, which is the same in all phases."""

    def __init__(
        self,
        context: WorkerContext,
        num_parameters: int,
        buffer_bytes: int,
        all_gather: AllGather,
    ) -> None:
        self._context, self._all_gather = context, all_gather
        self._num_parameters, self.buffer_bytes = num_parameters, buffer_bytes
        self.message_bytes = _HEADER.size + num_parameters + buffer_bytes + _METRICS_BYTES

    def on_host(
        self, own: Status, may_block: bool = True, all_gather: AllGather | None = None
    ) -> list[Status]:
        """A barrier that checks that all ranks are in the same phase of the same step.

        Unless it ``may_block``, metrics that are still on a GPU wait for a later exchange.
        """
        metrics = self._context.step_log.serialize_unsent(may_block)
        message = self._encode(own, len(metrics), metrics[:_METRICS_BYTES], _METRICS_BYTES)
        statuses, by_rank = self.decode(own, (all_gather or self._all_gather)(message))
        if by_rank is None:
            by_rank = self._context.comm.all_gather_object(metrics)
        self._context.step_log.receive(by_rank, any(status.wants_stop for status in statuses))
        return statuses

    def on_device(self, own: Status, with_metrics: bool) -> "QueuedStatuses":
        """Queue the all-gather behind the gradients' all-reduces. The host does not wait."""
        context = self._context
        num_slots = context.settings.accumulate_batches if with_metrics else 0
        metrics, values = context.step_log.serialize_without_values(num_slots)
        # The values, as doubles, end the message, which they can view only if it is aligned.
        size = _METRICS_BYTES + _BYTES_PER_RECORD * num_slots
        size += -(_HEADER.size + self._num_parameters + self.buffer_bytes + size) % 8
        message = torch.frombuffer(
            bytearray(self._encode(own, size, metrics, size)), dtype=torch.uint8
        )
        if context.device.type == "cuda":
            message = message.pin_memory().to(context.device, non_blocking=True)
        for slot, value in enumerate(values, start=1):
            message.view(torch.float64)[-slot].copy_(value.reshape(()))
        return QueuedStatuses(self, own, context.comm.all_gather_on_device(message))

    def decode(
        self, own: Status, messages: Sequence[bytes]
    ) -> tuple[list[Status], list[bytes] | None]:
        """The ranks' statuses, and their metrics unless some did not fit."""
        kinds_end = _HEADER.size + self._num_parameters
        buffers_end = kinds_end + self.buffer_bytes
        statuses, by_rank, is_whole = [], [], True
        for rank, message in enumerate(messages):
            mark, count, value, phase, stop, stale, late, wrote, size = _HEADER.unpack_from(message)
            step = abs(mark) - 1
            if step != own.step or phase != own.phase:
                raise self._disagreement(own, rank, step, phase)
            kinds, buffers = message[_HEADER.size : kinds_end], message[kinds_end:buffers_end]
            statuses.append(
                Status(step, count, value, phase, stop, stale, late, wrote, kinds, buffers)
            )
            by_rank.append(message[buffers_end : buffers_end + size])
            is_whole &= len(by_rank[-1]) == size
        return statuses, by_rank if is_whole else None

    def _encode(self, own: Status, size: int, metrics: bytes, metrics_bytes: int) -> bytes:
        wants_stop = self._context.step_log.wants_stop
        flags = (wants_stop, own.is_stale, own.reads_late, own.wrote_constant)
        return b"".join(
            (
                _HEADER.pack(_mark(own), own.num_items, own.value, own.phase, *flags, size),
                own.kinds.ljust(self._num_parameters, b"\0"),
                own.buffers.ljust(self.buffer_bytes, b"\0"),
                metrics.ljust(metrics_bytes, b"\0"),
            )
        )

    def _disagreement(self, own: Status, rank: int, step: float, phase: bytes) -> RunError:
        if phase not in {known.value for known in Phase} or not step >= 0:
            return PeerError(f"The gradient reduction of step {own.step:.0f} was aborted.")
        return RunError(
            f"The workers are out of step: worker {self._context.comm.rank} "
            f"{_DESCRIPTIONS[Phase(own.phase)]} step {own.step:.0f}, while worker {rank} "
            f"{_DESCRIPTIONS[Phase(phase)]} step {step:.0f}. Every worker must "
            "take the same batches, and run backward equally often in each."
        )


class QueuedStatuses:
    """Owns the output of a status all-gather that the device may not have run yet.

    An aborted NCCL collective returns without an error, and so does each one queued behind it.
    So a row for every rank, with this step's mark, proves that the all-reduces have finished.
    """

    def __init__(self, exchange: StatusExchange, own: Status, rows: Tensor) -> None:
        self._exchange, self._own, self._rows = exchange, own, rows
        self._on_host = HostCopy(rows)
        self._decoded: tuple[list[Status], list[bytes] | None] | None = None

    def has_failed(self) -> Tensor:
        """1.0 or 0.0 on the device, as a fused optimizer's ``found_inf``."""
        return (self._rows.view(torch.float64)[:, 0] != self._own.step + 1).any().float()

    def total_count(self) -> Tensor:
        return self._rows.view(torch.float64)[:, 1].sum()

    def read(self) -> tuple[list[Status], list[bytes] | None]:
        """Wait for the device to get this far. Raise if the reduction was aborted."""
        if self._decoded is None:
            messages = [row.tobytes() for row in self._on_host.wait().numpy()]
            self._decoded = self._exchange.decode(self._own, messages)
        return self._decoded


def _mark(status: Status) -> float:
    """Never zero, which is what an all-gather that did not run leaves in its output."""
    return -(status.step + 1) if status.is_stale else status.step + 1
