"""The notes that travel with the gradients: each batch's metrics, and a wish to stop.

Every worker keeps those of all, so that a call's metrics do not die with any one of them.
"""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any

from distrain.metrics.meters import AverageMeterCollection, Deferred, resolve
from distrain.metrics.reduction import Result

Record = tuple[int, dict[str, Any]]  # a share's samples and metrics
Records = dict[tuple[int, int], Record]  # by step and rank


class StepMetricsLog:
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
        """The note to send. Metrics on a GPU are held back until its work is waited for anyway."""
        values = (value for _, metrics in self._unsent.values() for value in metrics.values())
        self._is_held_back = not may_block and any(
            isinstance(value, Deferred) and value.value.is_cuda for value in values
        )
        return pickle.dumps({} if self._is_held_back else self._resolved())

    def receive(self, notes: Sequence[bytes], one_wants_stop: bool) -> None:
        self.must_stop |= one_wants_stop
        if self._is_shared:
            self._received.append(notes)
        if not self._is_held_back:
            self._unsent = {}

    def records(self, rank: int) -> Records:
        found = [
            {(step, sender): record for step, record in pickle.loads(note).items()}
            for notes in self._received
            for sender, note in enumerate(notes)
        ]
        return merged([*found, {(step, rank): record for step, record in self._resolved().items()}])

    def _resolved(self) -> dict[int, Record]:
        return {
            step: (num_samples, {name: resolve(value) for name, value in metrics.items()})
            for step, (num_samples, metrics) in self._unsent.items()
        }


def merged(parts: Sequence[Records]) -> Records:
    records: Records = {}
    for part in parts:
        for key, (num_samples, metrics) in part.items():
            known_samples, known = records.get(key, (0, {}))
            is_fuller = len(metrics) >= len(known)
            records[key] = (num_samples if is_fuller else known_samples, known | metrics)
    return records


def results_of(records: Records, steps: range, num_workers: int) -> list[Result]:
    """What each worker would have reported for these steps."""
    results = []
    for rank in range(num_workers):
        meters = AverageMeterCollection()
        for step in steps:
            num_samples, metrics = records.get((step, rank), (0, {}))
            meters.update(metrics, num_samples)
        results.append(meters.summary())
    return results
