"""What the ranks all-gather in each step beside the gradients: metrics, and a request to stop.

Every rank keeps the metrics of all, so that a call's result survives any worker failure.
"""

import pickle
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from distrain.metrics.meters import (
    AverageMeterCollection,
    Deferred,
    Ratio,
    Summary,
    join_parts,
    resolve,
)
from distrain.metrics.reduction import Result

Record = tuple[int, dict[str, Any]]  # a local batch's number of samples, and its metrics
Records = dict[tuple[int, int], Record]  # by batch and rank

_ALL_RANKS = -1  # in place of a rank, for a batch whose records have been joined
_MAX_KEPT_MESSAGES = 2048
_DOUBLE = struct.Struct("<d")


class StepMetricsLog:
    """Owns one call's metrics of each batch, both unsent and received, and the stop flags."""

    def __init__(self) -> None:
        self.open(is_kept=False)

    def open(self, is_kept: bool) -> None:
        """Begin a call of ``train``."""
        self.is_kept = is_kept
        self._unsent: dict[int, Record] = {}
        self._in_flight: dict[int, Record] = {}
        self._received: list[Sequence[bytes]] = []  # not yet unpickled
        self._recent: Records = {}
        self._joined: list[bytes] = []  # older batches, with one record for all ranks
        self._parts = _MicroBatches(-1)
        self.wants_stop = self.must_stop = False

    def record(self, batch: int, num_samples: int, metrics: Mapping[str, Any]) -> None:
        if self.is_kept:
            _, earlier = self._unsent.get(batch, (0, {}))
            self._unsent[batch] = (num_samples, {**earlier, **metrics})

    def record_part(
        self, batch: int, share: int, number: int, num_samples: int, metrics: Mapping[str, Any]
    ) -> None:
        """Record the batch's micro-batches so far, as one. All of them have ``share`` samples."""
        if self._parts.batch != batch:
            self._parts = _MicroBatches(batch)
        self.record(batch, share, self._parts.joined(number, num_samples, metrics))

    def record_all(self, first_batch: int, summary: Mapping[str, Any]) -> None:
        """For a call that has kept no log and has failed: take what its meters have."""
        self.is_kept = True
        for name, value in summary.items():
            if isinstance(value, Summary) and not value.is_last:
                for number, (num_samples, ratio) in value.series.by_batch().items():
                    self.record(first_batch + number - 1, num_samples, {name: ratio})

    def request_stop(self) -> None:
        self.wants_stop = True

    def serialize_unsent(self, may_block: bool) -> bytes:
        """The message to send. Metrics on a GPU are held back until the host may block on it."""
        if not self._unsent or not (may_block or all(t.is_cpu for t in self._unsent_tensors())):
            return b""
        return self._serialize(resolve)

    def serialize_without_values(self, max_values: int) -> tuple[bytes, list[Tensor]]:
        """The message, and the tensors that go at its very end as doubles, the first one last."""
        values: list[Tensor] = []

        def placeholder(value: Any) -> Any:
            if not isinstance(value, Deferred) or len(values) == max_values:
                return resolve(value)
            values.append(value.value)
            return [len(values), value.denominator]

        return self._serialize(placeholder) if max_values else b"", values

    def receive(self, messages: Sequence[bytes], one_wants_stop: bool) -> None:
        self.must_stop |= one_wants_stop
        self._in_flight = {}
        if self.is_kept and any(messages):
            self._received.append(messages)
            if len(self._received) * len(messages) > _MAX_KEPT_MESSAGES:
                self._join_old_batches()

    def records(self, rank: int) -> Records:
        own = [
            {(batch, rank): (n, {name: resolve(value) for name, value in metrics.items()})}
            for part in (self._in_flight, self._unsent)
            for batch, (n, metrics) in part.items()
        ]
        return merge_records([*map(pickle.loads, self._joined), self._unpickled(), *own])

    def _unsent_tensors(self) -> Iterator[Tensor]:
        values = (value for _, metrics in self._unsent.values() for value in metrics.values())
        return (value.value for value in values if isinstance(value, Deferred))

    def _serialize(self, convert: Any) -> bytes:
        sent, self._unsent = self._unsent, {}
        self._in_flight |= sent
        return pickle.dumps(
            {
                batch: (n, {name: _packed(convert(value)) for name, value in metrics.items()})
                for batch, (n, metrics) in sent.items()
            }
        )

    def _unpickled(self) -> Records:
        found = [
            {(batch, sender): (n, {name: _unpacked(v, message) for name, v in metrics.items()})}
            for messages in self._received
            for sender, message in enumerate(messages)
            if message
            for batch, (n, metrics) in pickle.loads(message).items()
        ]
        return merge_records([self._recent, *found])

    def _join_old_batches(self) -> None:
        """Keeps the log's size independent of the number of ranks."""
        by_batch: dict[int, Records] = defaultdict(dict)
        for key, record in self._unpickled().items():
            by_batch[key[0]][key] = record
        self._received, self._recent = [], {}
        joined: Records = {}
        latest = max(by_batch, default=0)
        for batch, records in by_batch.items():
            if batch >= latest - 1:  # more of its metrics may yet arrive
                self._recent |= records
            else:
                joined |= _joined(batch, records)
        self._joined.append(pickle.dumps(joined))


class _MicroBatches:
    """Owns one batch's metrics: those of its latest micro-batch, and of the earlier ones joined."""

    def __init__(self, batch: int) -> None:
        self.batch, self._number = batch, 0
        self._earlier: Record = (0, {})
        self._latest: Record = (0, {})

    def joined(self, number: int, num_samples: int, metrics: Mapping[str, Any]) -> dict[str, Any]:
        if number != self._number:
            self._number, self._earlier, self._latest = number, self._all(), (0, {})
        self._latest = (num_samples, {**self._latest[1], **metrics})
        return self._all()[1]

    def _all(self) -> Record:
        (before, earlier), (now, latest) = self._earlier, self._latest
        common = earlier.keys() & latest.keys()
        both = {name: join_parts(earlier[name], before, latest[name], now) for name in common}
        return before + now, earlier | latest | both


def _packed(value: Any) -> Any:
    """Pickle takes a tuple several times faster than a subclass of float."""
    return (float(value), value.count) if isinstance(value, Ratio) else value


def _unpacked(value: Any, message: bytes) -> Any:
    if isinstance(value, list):
        slot, count = value
        return Ratio.of(_DOUBLE.unpack_from(message, len(message) - slot * _DOUBLE.size)[0], count)
    return Ratio.of(*value) if isinstance(value, tuple) else value


def _joined(batch: int, records: Records) -> Records:
    """One record for all ranks, if they have all reported the same metrics."""
    counted = [record for record in records.values() if record[0]]
    if len({tuple(metrics) for _, metrics in counted}) != 1:
        return records
    joined = {}
    for name in counted[0][1]:
        parts = [(metrics[name], getattr(metrics[name], "count", n)) for n, metrics in counted]
        if parts[0][1] is None:
            joined[name] = Ratio.of(sum(value for value, _ in parts), None)
        else:
            count, total = sum(c for _, c in parts), sum(v * c for v, c in parts if c)
            joined[name] = Ratio.of(total / count if count else float("nan"), count)
    return {(batch, _ALL_RANKS): (sum(n for n, _ in counted), joined)}


def merge_records(parts: Sequence[Records]) -> Records:
    records: Records = {}
    for part in parts:
        for key, (num_samples, metrics) in part.items():
            known_samples, known = records.get(key, (0, {}))
            is_fuller = len(metrics) >= len(known)
            records[key] = (num_samples if is_fuller else known_samples, known | metrics)
    return records


def results_of(records: Records, batches: range, num_workers: int) -> list[Result]:
    """What each rank would have reported for these batches."""
    results = []
    for rank in range(num_workers):
        meters = AverageMeterCollection()
        for batch in batches:
            is_joined = (batch, _ALL_RANKS) in records
            key = (batch, _ALL_RANKS - rank if is_joined else rank)  # rank 0 then stands for all
            num_samples, metrics = records.get(key, (0, {}))
            meters.update(metrics, num_samples)
        results.append(meters.summary())
    return results
