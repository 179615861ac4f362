"""The notes that travel with the gradients: each batch's metrics, and a wish to stop.

Every worker keeps those of all, so that a call's metrics do not die with any one of them.
"""

import pickle
from collections.abc import Mapping, Sequence

from distrain.meters import AverageMeterCollection
from distrain.results import Result

Record = tuple[int, dict[str, float]]  # a share's samples and metrics
Records = dict[tuple[int, int], Record]  # by step and rank


class Ledger:
    def __init__(self) -> None:
        self.open(is_shared=False)

    def open(self, is_shared: bool) -> None:
        """Begin a call of ``train``."""
        self._is_shared = is_shared
        self._unsent: dict[int, Record] = {}
        self._received: list[Sequence[bytes]] = []  # unpickled only after a failure
        self.wants_stop = self.must_stop = False

    def post(self, step: int, num_samples: int, metrics: Mapping[str, float]) -> None:
        if self._is_shared:
            _, earlier = self._unsent.get(step, (0, {}))
            self._unsent[step] = (num_samples, {**earlier, **metrics})

    def outgoing(self) -> bytes:
        return pickle.dumps(self._unsent)

    def receive(self, notes: Sequence[bytes], one_wants_stop: bool) -> None:
        self.must_stop |= one_wants_stop
        if self._is_shared:
            self._received.append(notes)
        self._unsent = {}

    def records(self, rank: int) -> Records:
        found = [
            {(step, sender): record for step, record in pickle.loads(note).items()}
            for notes in self._received
            for sender, note in enumerate(notes)
        ]
        return merged([*found, {(step, rank): record for step, record in self._unsent.items()}])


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
