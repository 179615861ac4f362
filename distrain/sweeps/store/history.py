"""A sweep's state, rebuilt from the events in its journal.

A config trains once for each repeat, and each of those runs is a trial. Configs are ranked by their
scores: the mean over their trials at one validation.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from distrain.metrics.best import sort_key
from distrain.metrics.reduction import Result
from distrain.sweeps.spec.length import Length

Values = dict[str, Any]  # a trial's searched values by dotted key, as plain data

ENDED = ("finished", "stopped")  # a failed trial runs again when the sweep is resumed


@dataclass(frozen=True, eq=False)
class EpochRecord:
    """A trial's result. In a sweep that counts steps, each validation ends such an epoch."""

    trial: int
    number: int
    time: int  # the epoch, or in a sweep that counts steps the step
    value: float  # of the sweep's metric
    metrics: Result
    values: Values
    checkpoint: str
    parent: "EpochRecord | None" = field(repr=False)  # another trial's, after an exploit
    restart: float | None = None  # the share of the parent's training that PBT has kept, if not all
    total_seconds: float = 0.0  # of its whole lineage

    def lineage(self) -> list["EpochRecord"]:
        """The epochs that have led to these weights."""
        epochs = [self]
        while epochs[-1].parent is not None:
            epochs.append(epochs[-1].parent)
        return epochs[::-1]


@dataclass(frozen=True, eq=False)
class Score:
    """What a config has reached at one validation."""

    number: int
    values: tuple[float, ...]  # each repeat's
    epoch: EpochRecord  # the last repeat's, whose weights stand for the config

    @classmethod
    def of(cls, epoch: EpochRecord) -> "Score":
        return cls(epoch.number, (epoch.value,), epoch)

    @property
    def value(self) -> float:
        return sum(self.values) / len(self.values)


@dataclass
class TrialRecord:
    index: int
    values: Values
    config: int = 0
    repeat: int = 0
    epochs: list[EpochRecord] = field(default_factory=list)
    by_number: dict[int, EpochRecord] = field(default_factory=dict)
    latest: EpochRecord | None = None  # what it resumes from: a donor's, after an exploit
    checkpoint: str | None = None
    best: EpochRecord | None = None
    num_epochs: int = 0  # that its checkpoint has trained for
    status: str = "unfinished"
    cause: str = ""
    details: str = ""  # the traceback
    restart: float | None = None  # for its next epoch
    is_done: bool = False  # it has ended itself, so no extension revives it

    @property
    def shown_status(self) -> str:
        return "queued" if self.status == "unfinished" and not self.num_epochs else self.status

    @property
    def has_run_out(self) -> bool:
        return self.status == "finished" or self.is_done

    @property
    def is_given_up(self) -> bool:
        """By a scheduler."""
        return self.status == "stopped" and not self.is_done

    def at(self, number: int) -> EpochRecord | None:
        """One that has ended itself keeps its last result."""
        has_ended = self.is_done and number > self.num_epochs
        return self.latest if has_ended else self.by_number.get(number)


@dataclass(eq=False)
class ConfigRecord:
    index: int
    trials: list[TrialRecord] = field(default_factory=list)
    means: dict[int, Score] = field(default_factory=dict)  # by validation, if it has several trials
    search_scores: list[Score] = field(default_factory=list)  # a finalist's are of its first trial
    best: Score | None = None  # a finalist's is a mean only once all its trials have run out

    @property
    def values(self) -> Values:
        return self.best.epoch.values if self.best else self.trials[0].values


class SweepHistory:
    """Owns the record of each config, trial and epoch. Only ``add`` changes them."""

    def __init__(
        self,
        mode: str,
        length: Length,
        samples: int,
        repeats: Sequence[Values] = ({},),
        finalists: int | None = None,
    ) -> None:
        self.length, self.samples, self.repeats = length, samples, repeats
        self.configs: list[ConfigRecord] = []
        self.trials: list[TrialRecord] = []
        self.epochs: list[EpochRecord] = []  # in the order in which they came
        self.winner: Score | None = None
        self._lost: Score | None = None  # better still, but its weights are gone
        self.is_salvaged = False  # whether a checkpoint has ever been found missing or damaged
        self.is_out_of_time = False  # whether time_limit has ended its latest start
        self.num_exploits = 0
        self.restarts: set[int] = set()  # the epochs after which the population has restarted
        self.has_save_pretrained = False
        self.notes: list[str] = []  # lines for the report
        self.unread: set[str] | None = None  # the searched keys that no trial has read
        self._tests: dict[str, Result] = {}  # by checkpoint
        self._mode, self._finalists = mode, finalists

    @property
    def best(self) -> EpochRecord | None:
        """The epoch whose weights best/ holds."""
        return self.winner.epoch if self.winner else None

    @property
    def lost_best(self) -> EpochRecord | None:
        return self._lost.epoch if self._lost else None

    @property
    def test_metrics(self) -> Result | None:
        return self._tests.get(self.best.checkpoint) if self.best else None

    @property
    def repeats_in_search(self) -> int:
        """The trials that a config begins with."""
        return 1 if self._finalists else len(self.repeats)

    @property
    def num_unsuggested(self) -> int:
        """The configs that a searcher has yet to give."""
        return max(0, self.samples - len(self.configs))

    @property
    def num_unsuggested_trials(self) -> int:
        return self.num_unsuggested * self.repeats_in_search

    @property
    def is_over(self) -> bool:
        have_ended = all(trial.status in ENDED for trial in self.trials)
        return have_ended and not (self.num_unsuggested or self.due_finalists())

    @property
    def num_epochs_left(self) -> int:
        """If no trial is stopped. It counts the trials that are yet to be made, too."""
        unknown = self.num_unsuggested_trials
        if self._finalists:
            places = min(self._finalists, len(self.configs) + self.num_unsuggested)
            num_open = places - sum(len(config.trials) > 1 for config in self.configs)
            unknown += max(num_open, len(self.due_finalists())) * (len(self.repeats) - 1)
        done = [trial.num_epochs for trial in self.trials if trial.status == "unfinished"]
        return self.length.num_validations * (unknown + len(done)) - sum(done)

    def add(self, event: dict[str, Any]) -> None:
        kind = event["event"]
        if kind == "trials":
            for values in event["values"]:
                self.configs.append(ConfigRecord(len(self.configs)))
                self._add_trials(self.configs[-1], values, self.repeats_in_search)
        elif kind == "finalist":
            config = self.configs[event["config"]]
            self._add_trials(config, config.trials[0].values, len(self.repeats))
        elif kind == "give_up":
            for trial in self.configs[event["config"]].trials:
                if trial.status not in ENDED:
                    trial.status, trial.checkpoint = "stopped", None
        elif kind == "pretrained":
            self.has_save_pretrained = True
        elif kind == "extend":
            self._extend(event)
        elif kind == "best":
            self._lost, self.is_salvaged = self._lost or self.winner, True
            self.crown(self._saved_in(event["checkpoint"]))
        elif kind == "test":
            self._tests[event["checkpoint"]] = dict(event["metrics"])
        elif kind == "time_limit":
            self.is_out_of_time = True
        else:
            self._add_to_trial(self.trials[event["trial"]], event)

    def crown(self, epoch: EpochRecord | None) -> None:
        """Have it win in place of a better or an equal one, whose weights are gone."""
        self.winner = next((score for score in self.scores() if score.epoch is epoch), None)
        if epoch is not None and self.winner is not None:
            config, trial = self.config_of(self.winner), self.trials[epoch.trial]
            if self._rank(config.best) == self._rank(self.winner):
                config.best = self.winner
            if trial.best is not None and trial.best.value == epoch.value:
                trial.best = epoch

    def config_of(self, score: Score) -> ConfigRecord:
        return self.configs[self.trials[score.epoch.trial].config]

    def scores(self) -> list[Score]:
        """All finite ones, best first."""
        found = {s: None for c in self.configs for s in (*c.search_scores, *c.means.values())}
        return sorted((score for score in found if math.isfinite(score.value)), key=self._rank)

    def best_of(self, scores: Iterable[Score]) -> Score | None:
        return min((s for s in scores if math.isfinite(s.value)), key=self._rank, default=None)

    def is_better(self, score: Score, other: Score) -> bool:
        return self._rank(score) < self._rank(other)

    def config_ranking(self) -> list[ConfigRecord]:
        """A mean ranks above any single run, and the winner is first among equals."""
        first = self.winner and self.config_of(self.winner)
        return sorted(self.configs, key=lambda c: (self._rank(c.best), c is not first))

    def ranking(self) -> list[TrialRecord]:
        """By config. Of its trials, the one whose weights stand for it is first."""
        ranked = []
        for config in self.config_ranking():
            first = config.best.epoch.trial if config.best else None
            ranked += sorted(config.trials, key=lambda trial: trial.index != first)
        return ranked

    def ranked_epoch(self, trial: TrialRecord) -> EpochRecord | None:
        """Its part in its config's best score, or else its own best."""
        best = self.configs[trial.config].best
        return trial.at(best.number) if best and len(best.values) > 1 else trial.best

    def best_of_search(self) -> list[ConfigRecord]:
        """Those that are finalists or would be now, best first."""
        if self._finalists is None:
            return []
        firsts = [config.trials[0] for config in self.configs]
        able = [t for t in firsts if t.best and t.status != "failed" and not t.is_given_up]
        able.sort(key=lambda trial: self._cost(trial.best))
        best = [self.configs[trial.config] for trial in able[: self._finalists]]
        return best + [c for c in self.configs if len(c.trials) > 1 and c not in best]

    def due_finalists(self) -> list[ConfigRecord]:
        return [config for config in self.best_of_search() if len(config.trials) == 1]

    def needed_checkpoints(self) -> set[str]:
        """Each trial's latest, the winner's, and those that a mean may yet make the winner's."""
        needed = {trial.checkpoint for trial in self.trials}
        for config in self.configs if len(self.repeats) > 1 else ():
            if len(config.trials) > 1 and any(t.status not in ENDED for t in config.trials):
                last = config.trials[-1]
                needed |= {e.checkpoint for e in last.epochs if e.number not in config.means}
                if self._finalists and (mean := self.best_of(config.means.values())):
                    needed.add(mean.epoch.checkpoint)
        return {path for path in (*needed, self.best.checkpoint if self.best else None) if path}

    def _add_trials(self, config: ConfigRecord, values: Values, count: int) -> None:
        for repeat in range(len(config.trials), count):
            self.trials.append(TrialRecord(len(self.trials), values, config.index, repeat))
            config.trials.append(self.trials[-1])

    def _add_to_trial(self, trial: TrialRecord, event: dict[str, Any]) -> None:
        if event["event"] == "epoch":
            self._add_epoch(trial, event)
        elif event["event"] == "exploit":
            self._exploit(trial, event)
        elif event["event"] == "restore":
            self._restore(trial, event)
        elif event["event"] == "error":
            trial.status, trial.cause = "failed", event["cause"]
            trial.details = event.get("details", "")
        elif event["event"] == "stop" and trial.status != "finished":
            trial.status = "stopped"

    def _extend(self, event: dict[str, Any]) -> None:
        self.length, self.samples = self.length.extended(event["length"]), event["samples"]
        self.notes += [note for note in event["notes"] if note not in self.notes]
        for trial in self.trials:
            if trial.status == "finished" and trial.num_epochs < self.length.num_validations:
                trial.status = "stopped" if trial.is_done else "unfinished"

    def _add_epoch(self, trial: TrialRecord, event: dict[str, Any]) -> None:
        # Where the lengths count batches, they tell a trial's step only roughly.
        is_rough = self.length.validate_every and self.length.numbers
        metrics, parent = event["metrics"], trial.latest
        step = metrics.get("global_step") if is_rough else None
        epoch = EpochRecord(
            trial=trial.index,
            number=event["epoch"],
            time=step if step is not None else self.length.time_of(event["epoch"]),
            value=event["value"],
            metrics=metrics,
            values=trial.values,
            checkpoint=event["checkpoint"],
            parent=parent,
            restart=trial.restart,
            total_seconds=(parent.total_seconds if parent else 0) + metrics.get("seconds", 0),
        )
        trial.restart, trial.is_done, self.is_out_of_time = None, event.get("done", False), False
        self.epochs.append(epoch)
        trial.epochs.append(epoch)
        trial.latest = trial.by_number[epoch.number] = epoch
        trial.num_epochs, trial.checkpoint = epoch.number, epoch.checkpoint
        is_last = epoch.number >= self.length.num_validations
        trial.status = "finished" if is_last else "stopped" if trial.is_done else "unfinished"
        if self._cost(epoch) < self._cost(trial.best):
            trial.best = epoch
        self._add_scores(self.configs[trial.config], trial, epoch)
        unread = set(event["unread"])
        self.unread = unread if self.unread is None else self.unread & unread

    def _add_scores(self, config: ConfigRecord, trial: TrialRecord, epoch: EpochRecord) -> None:
        means = self._add_means(config, trial) if len(config.trials) > 1 else []
        alone = [] if trial.repeat else [Score.of(epoch)]  # only the first repeat is searched
        new = means if self.repeats_in_search > 1 else alone
        config.search_scores += new
        if self._finalists and means and all(other.has_run_out for other in config.trials):
            new = [*new, *config.means.values()]
        if (best := self.best_of(new)) is None:
            return
        if self._rank(best) < self._rank(config.best):
            config.best = best
        if self._rank(best) < self._rank(self.winner):
            self.winner = best
        if self._rank(best) <= self._rank(self._lost):
            self._lost = None

    def _add_means(self, config: ConfigRecord, trial: TrialRecord) -> list[Score]:
        """Those that its latest epoch completes. If it has ended itself, also later ones."""
        last = max(t.num_epochs for t in config.trials) if trial.is_done else trial.num_epochs
        added = []
        for number in range(trial.num_epochs, last + 1):
            epochs = [found for other in config.trials if (found := other.at(number))]
            if len(epochs) == len(config.trials):
                added.append(Score(number, tuple(epoch.value for epoch in epochs), epochs[-1]))
        config.means |= {score.number: score for score in added}
        return added

    def _exploit(self, trial: TrialRecord, event: dict[str, Any]) -> None:
        donor = self.trials[event["donor"]]
        trial.latest, trial.num_epochs = donor.latest, donor.num_epochs
        if "epoch" in event:  # in Tune's own logs, where the donor may have gone on since
            trial.latest, trial.num_epochs = donor.by_number.get(event["epoch"]), event["epoch"]
        trial.values, trial.restart = event["values"], event.get("restart")
        trial.checkpoint, trial.status = event["checkpoint"], "unfinished"
        self.num_exploits += 1
        if trial.restart is not None:
            self.restarts.add(trial.num_epochs)

    def _restore(self, trial: TrialRecord, event: dict[str, Any]) -> None:
        """The checkpoint may be from before the trial's latest epoch, or from an unrecorded one."""
        lineage = trial.latest.lineage() if trial.latest else []
        earlier = [epoch for epoch in lineage if epoch.number <= event["epoch"]]
        trial.latest = self._saved_in(event["checkpoint"]) or (earlier[-1] if earlier else None)
        trial.checkpoint, trial.num_epochs = event["checkpoint"], event["epoch"]
        trial.values, self.is_salvaged = event["values"], True

    def _saved_in(self, checkpoint: str | None) -> EpochRecord | None:
        return next((epoch for epoch in self.epochs if epoch.checkpoint == checkpoint), None)

    def _rank(self, score: Score | None) -> tuple[int, float]:
        """Lower is better."""
        return (-len(score.values), self._cost(score)) if score else (0, math.inf)

    def _cost(self, found: EpochRecord | Score | None) -> float:
        return sort_key(found.value if found else None, self._mode)
