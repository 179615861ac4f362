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
    num_epochs: int = 0  # that its checkpoint has trained for
    status: str = "unfinished"
    cause: str = ""


class SweepHistory:
    """Owns the record of each trial and epoch. Only ``add`` changes them."""

    def __init__(self, mode: str, num_epochs: int) -> None:
        self.trials: list[TrialRecord] = []
        self.epochs: list[EpochRecord] = []  # in the order in which they came
        self.best: EpochRecord | None = None
        self.lost_best: EpochRecord | None = None  # better still, but its weights are gone
        self.is_salvaged = False  # whether a checkpoint has ever been found missing or damaged
        self.num_exploits = 0
        self.unread: set[str] | None = None  # the searched keys that no trial has read
        self._mode, self._num_epochs = mode, num_epochs

    def add(self, event: dict[str, Any]) -> None:
        if event["event"] == "trials":
            self.trials = [
                TrialRecord(index, values) for index, values in enumerate(event["values"])
            ]
            return
        if event["event"] == "best":
            self.lost_best, self.is_salvaged = self.lost_best or self.best, True
            self.best = self._saved_in(event["checkpoint"])
            return
        trial = self.trials[event["trial"]]
        if event["event"] == "epoch":
            self._add_epoch(trial, event)
        elif event["event"] == "exploit":
            donor = self.trials[event["donor"]]
            trial.latest, trial.num_epochs = donor.latest, donor.num_epochs
            trial.values = event["values"]
            trial.checkpoint, trial.status = event["checkpoint"], "unfinished"
            self.num_exploits += 1
        elif event["event"] == "restore":
            self._restore(trial, event)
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
        trial.num_epochs = epoch.number
        trial.status = "finished" if epoch.number >= self._num_epochs else "unfinished"
        if self._sort_key(epoch) < self._sort_key(trial.best):
            trial.best = epoch
        if self._sort_key(epoch) < self._sort_key(self.best):
            self.best = epoch
        if self._sort_key(epoch) <= self._sort_key(self.lost_best):
            self.lost_best = None
        unread = set(event["unread"])
        self.unread = unread if self.unread is None else self.unread & unread

    def _restore(self, trial: TrialRecord, event: dict[str, Any]) -> None:
        """The checkpoint may be from before the trial's latest epoch, or from an unrecorded one."""
        lineage = trial.latest.lineage() if trial.latest else []
        earlier = [epoch for epoch in lineage if epoch.number <= event["epoch"]]
        trial.latest = self._saved_in(event["checkpoint"]) or (earlier[-1] if earlier else None)
        trial.checkpoint, trial.num_epochs = event["checkpoint"], event["epoch"]
        trial.values, self.is_salvaged = event["values"], True

    def _saved_in(self, checkpoint: str | None) -> EpochRecord | None:
        return next((epoch for epoch in self.epochs if epoch.checkpoint == checkpoint), None)

    def _sort_key(self, epoch: EpochRecord | None) -> float:
        return sort_key(epoch.value if epoch else None, self._mode)
