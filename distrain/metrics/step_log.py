"""What the ranks all-gather in each step beside the gradients: metrics, and a request to stop.

Every rank keeps the metrics of all, so that a call's result survives any worker failure.
"""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any

from distrain.metrics.meters import AverageMeterCollection, Deferred, resolve
from distrain.metrics.reduction import Result

Record = tuple[int, dict[str, Any]]  # a local batch's number of samples, and its metrics
Records = dict[tuple[int, int], Record]  # by step and rank


class StepMetricsLog:
    """Owns one call's metrics of each step, both unsent and received, and the stop flags."""

    def __init__(self) -> None:
        self.open(is_shared=False)

    def open(self, is_shared: bool) -> None:
        """Begin a call of ``train``."""
        self._is_shared = is_shared
        self._unsent: dict[int, Record] = {}
        self._received: list[Sequence[bytes]] = []  # unpickled only after a failure
        self.wants_stop = self.must_stop = self._is_held_back = False

    def record(self, step: int, num_samples: int, metrics: Mapping[str, Any]) -> None:
        if self._is_shared:
            _, earlier = self._unsent.get(step, (0, {}))
            self._unsent[step] = (num_samples, {**earlier, **metrics})

    def request_stop(self) -> None:
        self.wants_stop = True

    def serialize_unsent(self, may_block: bool) -> bytes:
        """The message to send. Metrics on a GPU are held back until the host may block on it."""
        values = (value for _, metrics in self._unsent.values() for value in metrics.values())
        self._is_held_back = not may_block and any(
            isinstance(value, Deferred) and value.value.is_cuda for value in values
        )
        return pickle.dumps({} if self._is_held_back else self._resolved())

    def receive(self, messages: Sequence[bytes], one_wants_stop: bool) -> None:
        self.must_stop |= one_wants_stop
        if self._is_shared:
            self._received.append(messages)
        if not self._is_held_back:
            self._unsent = {}

    def records(self, rank: int) -> Records:
        found = [
            {(step, sender): record for step, record in pickle.loads(message).items()}
            for messages in self._received
            for sender, message in enumerate(messages)
        ]
        return merge_records(
            [*found, {(step, rank): record for step, record in self._resolved().items()}]
        )

    def _resolved(self) -> dict[int, Record]:
        return {
            step: (num_samples, {name: resolve(value) for name, value in metrics.items()})
            for step, (num_samples, metrics) in self._unsent.items()
        }


def merge_records(parts: Sequence[Records]) -> Records:
    records: Records = {}
    for part in parts:
        for key, (num_samples, metrics) in part.items():
            known_samples, known = records.get(key, (0, {}))
            is_fuller = len(metrics) >= len(known)
            records[key] = (num_samples if is_fuller else known_samples, known | metrics)
    return records


def results_of(records: Records, steps: range, num_workers: int) -> list[Result]:
    """What each rank would have reported for these steps."""
    results = []
    for rank in range(num_workers):
        meters = AverageMeterCollection()
        for step in steps:
            num_samples, metrics = records.get((step, rank), (0, {}))
            meters.update(metrics, num_samples)
        results.append(meters.summary())
    return results
