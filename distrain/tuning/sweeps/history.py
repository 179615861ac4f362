"""What has happened in a sweep, put together from the events in its journal."""

import math
from dataclasses import dataclass, field
from typing import Any

from distrain.metrics.reduction import Result

Values = dict[str, Any]  # a trial's searched values by dotted key, as plain data

ENDED = ("finished", "stopped")  # a failed trial runs again when the sweep is resumed


@dataclass(frozen=True, eq=False)
class Epoch:
    trial: int
    number: int
    value: float  # of the sweep's metric
    metrics: Result
    values: Values
    checkpoint: str
    parent: "Epoch | None" = field(repr=False)  # another trial's, after an exploit

    def lineage(self) -> list["Epoch"]:
        """The epochs that have led to these weights."""
        epochs = [self]
        while epochs[-1].parent is not None:
            epochs.append(epochs[-1].parent)
        return epochs[::-1]


@dataclass
class Trial:
    index: int
    values: Values
    epochs: list[Epoch] = field(default_factory=list)
    latest: Epoch | None = None  # what it goes on from
    checkpoint: str | None = None
    best: Epoch | None = None
    status: str = "unfinished"
    cause: str = ""

    @property
    def num_epochs(self) -> int:
        return self.latest.number if self.latest else 0


class History:
    def __init__(self, mode: str, num_epochs: int) -> None:
        self.trials: list[Trial] = []
        self.epochs: list[Epoch] = []  # in the order in which they came
        self.best: Epoch | None = None
        self.num_exploits = 0
        self.unread: set[str] | None = None  # the searched keys that no trial has read
        self._sign, self._num_epochs = 1 if mode == "min" else -1, num_epochs

    def add(self, event: dict[str, Any]) -> None:
        if event["event"] == "trials":
            self.trials = [Trial(index, values) for index, values in enumerate(event["values"])]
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

    def ranking(self) -> list[Trial]:
        return sorted(self.trials, key=lambda trial: self._rank_of(trial.best))

    def needed_checkpoints(self) -> set[str]:
        paths = {trial.checkpoint for trial in self.trials} | {self.best and self.best.checkpoint}
        return {path for path in paths if path}

    def _add_epoch(self, trial: Trial, event: dict[str, Any]) -> None:
        parts = event["metrics"], trial.values, event["checkpoint"], trial.latest
        epoch = Epoch(trial.index, event["epoch"], event["value"], *parts)
        self.epochs.append(epoch)
        trial.epochs.append(epoch)
        trial.latest, trial.checkpoint = epoch, epoch.checkpoint
        trial.status = "finished" if epoch.number >= self._num_epochs else "unfinished"
        if self._rank_of(epoch) < self._rank_of(trial.best):
            trial.best = epoch
        if self._rank_of(epoch) < self._rank_of(self.best):
            self.best = epoch
        unread = set(event["unread"])
        self.unread = unread if self.unread is None else self.unread & unread

    def _rank_of(self, epoch: Epoch | None) -> float:
        return self._sign * epoch.value if epoch and math.isfinite(epoch.value) else math.inf
