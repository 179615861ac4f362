"""A sweep's state, rebuilt from the events in its journal."""

from dataclasses import dataclass, field
from typing import Any

from distrain.metrics.best import sort_key
from distrain.metrics.reduction import Result
from distrain.tuning.checkpoint_retention import needed_checkpoints

Values = dict[str, Any]  # a trial's searched values by dotted key, as plain data

ENDED = ("finished", "stopped")  # a failed trial runs again when the sweep is resumed


@dataclass(frozen=True, eq=False)
class EpochRecord:
    trial: int
    number: int
    value: float  # of the sweep's metric
    metrics: Result
    values: Values
    checkpoint: str
    parent: "EpochRecord | None" = field(repr=False)  # another trial's, after an exploit

    def lineage(self) -> list["EpochRecord"]:
        """The epochs that have led to these weights."""
        epochs = [self]
        while epochs[-1].parent is not None:
            epochs.append(epochs[-1].parent)
        return epochs[::-1]


@dataclass
class TrialRecord:
    index: int
    values: Values
    epochs: list[EpochRecord] = field(default_factory=list)
    latest: EpochRecord | None = None  # what it resumes from: a donor's, after an exploit
    checkpoint: str | None = None
    best: EpochRecord | None = None
    status: str = "unfinished"
    cause: str = ""

    @property
    def num_epochs(self) -> int:
        return self.latest.number if self.latest else 0


class SweepHistory:
    """Owns the record of each trial and epoch. Only ``add`` changes them."""

    def __init__(self, mode: str, num_epochs: int) -> None:
        self.trials: list[TrialRecord] = []
        self.epochs: list[EpochRecord] = []  # in the order in which they came
        self.best: EpochRecord | None = None
        self.num_exploits = 0
        self.unread: set[str] | None = None  # the searched keys that no trial has read
        self._mode, self._num_epochs = mode, num_epochs

    def add(self, event: dict[str, Any]) -> None:
        if event["event"] == "trials":
            self.trials = [
                TrialRecord(index, values) for index, values in enumerate(event["values"])
            ]
            return
        trial = self.trials[event["trial"]]
        if event["event"] == "epoch":
            self._add_epoch(trial, event)
        elif event["event"] == "exploit":
            trial.latest, trial.values = self.trials[event["donor"]].latest, event["values"]
            trial.checkpoint, trial.status = event["checkpoint"], "unfinished"
            self.num_exploits += 1
        elif event["event"] == "error":
            trial.status, trial.cause = "failed", event["cause"]
        elif event["event"] == "stop" and trial.status != "finished":
            trial.status = "stopped"

    def ranking(self) -> list[TrialRecord]:
        return sorted(self.trials, key=lambda trial: self._sort_key(trial.best))

    def needed_checkpoints(self) -> set[str]:
        values = {self.best.checkpoint: self.best.value} if self.best else {}
        return needed_checkpoints((trial.checkpoint for trial in self.trials), values, self._mode)

    def _add_epoch(self, trial: TrialRecord, event: dict[str, Any]) -> None:
        parts = event["metrics"], trial.values, event["checkpoint"], trial.latest
        epoch = EpochRecord(trial.index, event["epoch"], event["value"], *parts)
        self.epochs.append(epoch)
        trial.epochs.append(epoch)
        trial.latest, trial.checkpoint = epoch, epoch.checkpoint
        trial.status = "finished" if epoch.number >= self._num_epochs else "unfinished"
        if self._sort_key(epoch) < self._sort_key(trial.best):
            trial.best = epoch
        if self._sort_key(epoch) < self._sort_key(self.best):
            self.best = epoch
        unread = set(event["unread"])
        self.unread = unread if self.unread is None else self.unread & unread

    def _sort_key(self, epoch: EpochRecord | None) -> float:
        return sort_key(epoch.value if epoch else None, self._mode)
