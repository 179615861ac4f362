"""A sweep's state, rebuilt from the events in its journal."""

from dataclasses import dataclass, field
from typing import Any

from distrain.metrics.best import sort_key
from distrain.metrics.reduction import Result
from distrain.sweeps.spec.length import Length
from distrain.tuning.checkpoint_retention import needed_checkpoints

Values = dict[str, Any]  # a trial's searched values by dotted key, as plain data

ENDED = ("finished", "stopped")  # a failed trial runs again when the sweep is resumed


@dataclass(frozen=True, eq=False)
class EpochRecord:
    """A trial's result. In a sweep that counts steps, each validation ends such an epoch."""

    trial: int
    number: int
    time: int  # the number, or in a sweep that counts steps the step
    value: float  # of the sweep's metric
    metrics: Result
    values: Values
    checkpoint: str
    parent: "EpochRecord | None" = field(repr=False)  # another trial's, after an exploit
    restart: float | None = None  # the share of the parent's training that PBT has kept, if not all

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
    restart: float | None = None  # for its next epoch
    is_done: bool = False  # it has ended itself, so no extension revives it

    @property
    def shown_status(self) -> str:
        return "queued" if self.status == "unfinished" and not self.num_epochs else self.status


class SweepHistory:
    """Owns the record of each trial and epoch. Only ``add`` changes them."""

    def __init__(self, mode: str, length: Length, samples: int) -> None:
        self.length, self.samples = length, samples
        self.trials: list[TrialRecord] = []
        self.epochs: list[EpochRecord] = []  # in the order in which they came
        self.best: EpochRecord | None = None
        self.lost_best: EpochRecord | None = None  # better still, but its weights are gone
        self.is_salvaged = False  # whether a checkpoint has ever been found missing or damaged
        self.num_exploits = 0
        self.restarts: set[int] = set()  # the epochs after which the population has restarted
        self.has_save_pretrained = False
        self.notes: list[str] = []  # lines for the report
        self.unread: set[str] | None = None  # the searched keys that no trial has read
        self._mode = mode

    @property
    def num_unsuggested(self) -> int:
        """The trials that a searcher has yet to give values."""
        return max(0, self.samples - len(self.trials))

    @property
    def is_over(self) -> bool:
        return not self.num_unsuggested and all(trial.status in ENDED for trial in self.trials)

    @property
    def num_epochs_left(self) -> int:
        total, unfinished = self.length.num_validations, self.num_unsuggested
        done = [trial.num_epochs for trial in self.trials if trial.status == "unfinished"]
        return total * (unfinished + len(done)) - sum(done)

    def add(self, event: dict[str, Any]) -> None:
        if event["event"] == "trials":
            first = len(self.trials)
            self.trials += [TrialRecord(*pair) for pair in enumerate(event["values"], first)]
            return
        if event["event"] == "pretrained":
            self.has_save_pretrained = True
            return
        if event["event"] == "extend":
            self._extend(event)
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
            if "epoch" in event:  # in Tune's own logs, where the donor may have gone on since
                earlier = (e for e in reversed(donor.epochs) if e.number == event["epoch"])
                trial.latest, trial.num_epochs = next(earlier, None), event["epoch"]
            trial.values, trial.restart = event["values"], event.get("restart")
            trial.checkpoint, trial.status = event["checkpoint"], "unfinished"
            self.num_exploits += 1
            if trial.restart is not None:
                self.restarts.add(trial.num_epochs)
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

    def _extend(self, event: dict[str, Any]) -> None:
        self.length, self.samples = self.length.extended(event["length"]), event["samples"]
        self.notes += [note for note in event["notes"] if note not in self.notes]
        for trial in self.trials:
            if trial.status == "finished" and trial.num_epochs < self.length.num_validations:
                trial.status = "stopped" if trial.is_done else "unfinished"

    def _add_epoch(self, trial: TrialRecord, event: dict[str, Any]) -> None:
        # Where the lengths count batches, they tell a trial's step only roughly.
        is_rough = self.length.validate_every and self.length.numbers
        step = event["metrics"].get("global_step") if is_rough else None
        epoch = EpochRecord(
            trial=trial.index,
            number=event["epoch"],
            time=step if step is not None else self.length.time_of(event["epoch"]),
            value=event["value"],
            metrics=event["metrics"],
            values=trial.values,
            checkpoint=event["checkpoint"],
            parent=trial.latest,
            restart=trial.restart,
        )
        trial.restart, trial.is_done = None, event.get("done", False)
        self.epochs.append(epoch)
        trial.epochs.append(epoch)
        trial.latest, trial.checkpoint = epoch, epoch.checkpoint
        trial.num_epochs = epoch.number
        is_last = epoch.number >= self.length.num_validations
        trial.status = "finished" if is_last else "stopped" if trial.is_done else "unfinished"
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
