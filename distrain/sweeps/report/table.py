"""Show a sweep as it runs: a live table on a terminal, and plain lines in a log."""

import contextlib
import math
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from rich.cells import cell_len
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from distrain.errors import did_you_mean
from distrain.sweeps.report import certainty
from distrain.sweeps.spec.schedulers import STOPPERS
from distrain.sweeps.spec.scores import number_in
from distrain.sweeps.store.folder import SweepFolder
from distrain.sweeps.store.history import (
    ConfigRecord,
    EpochRecord,
    Score,
    SweepHistory,
    TrialRecord,
)
from distrain.tuning.text import printable

_UNLIMITED_WIDTH = 10_000
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_GAP = 2  # between two columns


def shown(value: Any) -> str:
    if value is None:
        return "-"
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)


def counts_of(history: SweepHistory) -> str:
    statuses = [t.shown_status for t in history.trials] + [
        "queued"
    ] * history.num_unsuggested_trials
    return ", ".join(f"{statuses.count(name)} {name}" for name in sorted(set(statuses))) or "none"


def summary(manifest: dict[str, Any], history: SweepHistory) -> str:
    winner, metric = history.winner, manifest["metric"]
    if winner is None:
        return f"No trial has a finite {metric}. Trials: {counts_of(history)}."
    source = f"trial {winner.epoch.trial}"
    if len(winner.values) > 1:
        source = f"config {history.config_of(winner).index}"
    return (
        f"Best {metric} ({manifest['mode']}): {winner.value:.6g}, from {source} at "
        f"{history.length.unit} {time_of(history, winner)}. Trials: {counts_of(history)}."
    )


def time_of(history: SweepHistory, score: Score) -> int:
    """A mean's may be later than its weights', if their trial has ended early."""
    return history.length.time_of(score.number) if len(score.values) > 1 else score.epoch.time


def warnings_of(folder: SweepFolder) -> list[str]:
    history = folder.history
    lines = [
        f"No creator or operator has read `{name}`, so searching it has had no effect."
        for name in sorted(history.unread or ())
    ]
    lines += [*unknown_columns(folder.manifest, history.epochs), *history.notes]
    if (lost := history.lost_best) is not None:
        lines.append(
            f"Trial {lost.trial} reached {lost.value:.6g} at {history.length.unit} {lost.time}, "
            "but that checkpoint is missing or damaged. The best that is whole takes its place."
        )
    return lines


def unknown_columns(manifest: dict[str, Any], epochs: Sequence[EpochRecord]) -> list[str]:
    known = {name: 0 for epoch in epochs for name in epoch.metrics}
    return [
        f"columns: the results have no `{name}`.{did_you_mean(name, known)}"
        for name in manifest["columns"]
        if epochs and number_in(known, name) is None
    ]


def ranking_rows(
    folder: SweepFolder, trials: Iterable[TrialRecord], running: Iterable[int] = ()
) -> tuple[list[str], list[list[Any]]]:
    """Headings and rows. All after a trial's progress is from its best epoch, the values too."""
    manifest, history, length = folder.manifest, folder.history, folder.history.length
    has_repeats = len(history.repeats) > 1
    names, columns = [facts["name"] for facts in manifest["space"]], manifest["columns"]
    rows = []
    for trial in trials:
        status = trial.shown_status
        if running and trial.status == "unfinished":
            status = (
                "running" if trial.index in running else status.replace("unfinished", "waiting")
            )
        best = history.ranked_epoch(trial)
        repeat = [trial.config, mean_and_spread(history.configs[trial.config])[0]] * has_repeats
        rows.append(
            [
                trial.index,
                status,
                length.time_of(trial.num_epochs),
                best and best.value,
                best and best.time,
                *repeat,
                *history.repeats[trial.repeat].values(),
                *map((best or trial).values.get, names),
                *(best and number_in(best.metrics, name) for name in columns),
            ]
        )
    progress = ["trial", "status", f"{length.unit}s"]
    repeated = ["config", "mean"] * has_repeats + list(history.repeats[0])
    return [*progress, manifest["metric"], f"at {length.unit}", *repeated, *names, *columns], rows


def config_rows(folder: SweepFolder) -> tuple[list[str], list[list[Any]]]:
    """Headings, and with ``repeat`` a row for each config, best first. ``columns`` are means."""
    manifest, history = folder.manifest, folder.history
    names, columns = [facts["name"] for facts in manifest["space"]], manifest["columns"]
    rows = []
    for config in history.config_ranking() if len(history.repeats) > 1 else ():
        best = config.best
        epochs = list(map(history.ranked_epoch, config.trials[: len(best.values)])) if best else []
        numbers = [[number_in(e.metrics, name) for e in epochs if e] for name in columns]
        rows.append(
            [
                config.index,
                ", ".join(sorted({trial.shown_status for trial in config.trials})),
                len(epochs),
                best and best.value,
                mean_and_spread(config)[1],
                best and history.length.time_of(best.number),
                *map(config.values.get, names),
                *(_mean(own) for own in numbers),
            ]
        )
    score = [manifest["metric"], "spread", f"at {history.length.unit}"]
    return ["config", "status", "runs", *score, *names, *columns], rows


def mean_and_spread(config: ConfigRecord) -> tuple[float | None, float | None]:
    """Of its best score, if that is of several runs."""
    if config.best is None or len(config.best.values) < 2:
        return None, None
    return config.best.value, certainty.spread_of(config.best)


def schedule_rows(folder: SweepFolder) -> tuple[list[str], list[list[Any]]]:
    """Headings, and a row for each exploit on the way to the best weights."""
    history, names = folder.history, [facts["name"] for facts in folder.manifest["space"]]
    changes = [
        epoch
        for epoch in (history.best.lineage() if history.best else ())
        if (parent := epoch.parent) is None
        or (parent.trial, parent.values, None) != (epoch.trial, epoch.values, epoch.restart)
    ]
    has_restart = any(epoch.restart is not None for epoch in changes)
    rows = [
        [
            epoch.parent.time + 1 if epoch.parent else history.length.start + 1,
            epoch.trial,
            *map(epoch.values.get, names),
        ]
        + [_restart_of(epoch.restart)] * has_restart
        for epoch in changes
    ]
    return [f"from {history.length.unit}", "in trial", *names] + ["restart"] * has_restart, rows


@contextlib.contextmanager
def plain_logs() -> Iterator[None]:
    """Ray colours the lines that it passes on from trials, even for a pipe or a file."""
    with contextlib.ExitStack() as stack:
        if not (_console().is_terminal or _console().is_jupyter):
            stack.enter_context(contextlib.redirect_stdout(_Colourless(sys.stdout)))
            stack.enter_context(contextlib.redirect_stderr(_Colourless(sys.stderr)))
        yield


class _Colourless:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(_COLOUR.sub("", text))
        return len(text)

    def flush(self) -> None:
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def print_line(line: str) -> None:
    _console().print(printable(line), soft_wrap=True)


def show_summary(names: list[str], rows: list[dict[str, Any]], report: Path) -> None:
    print_line("\nThe best of each sweep:")
    _print_table(names, [list(map(row.get, names)) for row in rows])
    print_line(f"Summary: {report}")


class TimeLeft:
    """Owns the pace of one command's sweeps, from which the time to its end is estimated."""

    def __init__(self) -> None:
        self._pace_s: float | None = None
        self._start_up_s = 0.0
        self.begin_sweep([])

    def begin_sweep(self, later: list[int], ends_by: float = math.inf) -> None:
        """``later`` has the epochs of each sweep after this one. ``ends_by`` is its time limit."""
        self._later, self._began, self._ends_by = later, time.monotonic(), ends_by
        self._first: float | None = None
        self._num_epochs = 0

    def count_epoch(self) -> None:
        now = time.monotonic()
        if self._first is None:  # timed from here, to leave out the workers' start-up
            self._first, self._start_up_s = now, now - self._began
        else:
            self._num_epochs += 1
            self._pace_s = (now - self._first) / self._num_epochs

    def describe(self, num_epochs: int, is_upper_bound: bool) -> str:
        if self._pace_s is None:
            return "time left not known yet"
        own = min(num_epochs * self._pace_s, max(0.0, self._ends_by - time.monotonic()))
        seconds = own + sum(self._later) * self._pace_s
        left = timedelta(seconds=round(seconds + len(self._later) * self._start_up_s))
        others = f", with {len(self._later)} more to sweep" if self._later else ""
        return f"{'at most' if is_upper_bound else 'about'} {left} left{others}"


class ProgressTable:
    """Owns the console while a sweep runs."""

    def __init__(self, folder: SweepFolder, time_left: TimeLeft) -> None:
        self._folder, self._time_left = folder, time_left
        self._running: set[int] = set()
        self._console = _console()
        self._is_live = self._console.is_interactive or self._console.is_jupyter
        self._has_checked_columns = False
        self._live = Live(console=self._console, transient=True, get_renderable=self._render)

    def __enter__(self) -> Self:
        if self._is_live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()
        self._running = set()

    def show_running(self, trials: set[int]) -> None:
        self._running = trials

    def show_epoch(self, trial: TrialRecord) -> None:
        self._time_left.count_epoch()
        manifest, length, epoch = (
            self._folder.manifest,
            self._folder.history.length,
            trial.epochs[-1],
        )
        if not self._has_checked_columns:
            self._has_checked_columns = True
            for line in unknown_columns(manifest, [epoch]):
                self.print(f"warning: {line}")
        if not self._live.is_started:
            columns = [(name, number_in(epoch.metrics, name)) for name in manifest["columns"]]
            pairs = [(manifest["metric"], epoch.value), *epoch.values.items(), *columns]
            pairs += self._folder.history.repeats[trial.repeat].items()
            self.print(
                f"trial {trial.index} {length.unit} {epoch.time}/{length.stops[-1]}: "
                f"{', '.join(f'{name} {shown(value)}' for name, value in pairs)}; {self._left()}"
            )

    def show_exploit(self, trial: TrialRecord, donor: int) -> None:
        if not self._is_live:
            how = {None: f"goes on from trial {donor}", 0: "restarts with fresh weights"}
            shrunk = f"restarts from the shrunk weights of trial {donor}"
            self.print(f"trial {trial.index} {how.get(trial.restart, shrunk)}")  # type: ignore[arg-type]

    def show_pause(self, trial: TrialRecord) -> None:
        self._log(trial, "waits")

    def show_stop(self, trial: TrialRecord) -> None:
        self._log(trial, "has ended early" if trial.is_done else "was stopped")

    def show_failure(self, trial: TrialRecord) -> None:
        self.print(f"trial {trial.index} failed: {trial.cause}")

    def show_results(self, more_warnings: Sequence[str]) -> None:
        folder, history = self._folder, self._folder.history
        if folder.manifest["command"] == "tune":
            headings, rows = config_rows(folder)
            if not rows:
                headings, rows = ranking_rows(folder, history.ranking())
            _print_table(headings, rows[:10])
            if len(rows) > 10:
                self.print(f"and {len(rows) - 10} more.")
        headings, rows = schedule_rows(folder)
        if len(rows) > 1:
            self.print("The winner's schedule:")
            _print_table(headings, rows)
        for trial in history.trials:
            if trial.status == "failed":
                self.show_failure(trial)
        for line in [*warnings_of(folder), *more_warnings]:
            self.print(f"warning: {line}")
        for line in (summary(folder.manifest, history), *certainty.lines(folder)):
            self.print(line)
        self.print(f"Report: {folder.path / 'report.html'}")

    def print(self, line: str) -> None:
        self._console.print(printable(line), soft_wrap=True)

    def _log(self, trial: TrialRecord, what: str) -> None:
        """The live table shows it as the trial's status."""
        if not self._is_live:
            length = self._folder.history.length
            self.print(
                f"trial {trial.index} {what} at {length.unit} {length.time_of(trial.num_epochs)}"
            )

    def _render(self) -> Table:
        history, running = self._folder.history, self._running
        trials = sorted(history.ranking(), key=lambda trial: trial.index not in running)
        trials = trials[: max(1, self._console.height - 8)]
        headings, rows = ranking_rows(self._folder, trials, running or {-1})
        table = _table(headings, rows, self._console.width)
        unseen = {"not shown": len(history.trials) - len(trials), "queued": history.num_unsuggested}
        notes = [f"{count} more {what}" for what, count in unseen.items() if count]
        if (cut := len(headings) - len(table.columns)) > 0:
            notes.append(f"{cut} more columns in a wider window")
        table.caption = Text("; ".join([*notes, self._left()]))
        return table

    def _left(self) -> str:
        manifest = self._folder.manifest
        stops_early = manifest["scheduler"]["name"] in STOPPERS
        stops_early = stops_early or bool(manifest.get("early_stopping"))
        return self._time_left.describe(self._folder.history.num_epochs_left, stops_early)


def _mean(values: list[float | None]) -> float | None:
    return sum(filter(None, values)) / len(values) if values and None not in values else None


def _restart_of(kept: float | None) -> str | None:
    return None if kept is None else f"shrunk to {kept:.0%}" if kept else "fresh weights"


def _console() -> Console:
    return Console(highlight=False, markup=False, emoji=False)


def _print_table(headings: list[str], rows: list[list[Any]]) -> None:
    """Whole, with a line for each row, however narrow the window or the pipe is said to be."""
    console = _console()
    console.width = _UNLIMITED_WIDTH
    console.print(_table(headings, rows, _UNLIMITED_WIDTH))


def _table(headings: list[str], rows: list[list[Any]], width: int) -> Table:
    """With as many columns as fit, since a heading or a number that is folded cannot be read."""
    table = Table(box=None, caption_justify="left", pad_edge=False)
    lines = [[printable(shown(cell)) for cell in row] for row in (headings, *rows)]
    for column in zip(*lines, strict=True):
        width -= max(map(cell_len, column)) + _GAP
        if width < -_GAP and table.columns:
            break
        table.add_column(Text(column[0]), no_wrap=True)
    for line in lines[1:]:
        table.add_row(*map(Text, line[: len(table.columns)]))
    return table
