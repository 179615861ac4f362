"""Show a sweep as it runs: a live table on a terminal, and plain lines in a log."""

import time
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from distrain.tuning.sweeps.folder import SweepFolder
from distrain.tuning.sweeps.history import TrialRecord
from distrain.tuning.text import printable


def shown(value: Any) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)


class ProgressTable:
    """Owns the console, and the pace from which the time left is estimated."""

    def __init__(self, folder: SweepFolder) -> None:
        self._running: set[int] = set()
        self._history, self._manifest = folder.history, folder.manifest
        self._console = Console(highlight=False, markup=False, emoji=False)
        self._is_live = self._console.is_interactive or self._console.is_jupyter
        self._first: tuple[float, int] | None = None
        self._pace_s: float | None = None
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
        now, num_done = time.monotonic(), len(self._history.epochs)
        if self._first is None:  # timed from here, to leave out the workers' start-up
            self._first = now, num_done
        else:
            self._pace_s = (now - self._first[0]) / (num_done - self._first[1])
        if not self._live.is_started:
            values = "".join(f", {name} {shown(value)}" for name, value in trial.values.items())
            self.print(
                f"trial {trial.index} epoch {trial.num_epochs}/{self._manifest['epochs']}: "
                f"{self._manifest['metric']} {shown(trial.epochs[-1].value)}{values}; "
                + self._time_left()
            )

    def show_exploit(self, trial: TrialRecord, donor: int) -> None:
        if not self._is_live:
            self.print(f"trial {trial.index} goes on from trial {donor}")

    def show_failure(self, trial: TrialRecord) -> None:
        self.print(f"trial {trial.index} failed: {trial.cause}")

    def show_ranking(self) -> None:
        self._console.print(self._table(self._history.ranking(), 10), crop=False)

    def print(self, line: str) -> None:
        self._console.print(printable(line), soft_wrap=True)

    def _render(self) -> Table:
        trials = sorted(self._history.ranking(), key=lambda trial: trial.index not in self._running)
        table = self._table(trials, max(1, self._console.height - 8))
        table.caption = Text(f"{table.caption or ''} {self._time_left()}".strip())
        return table

    def _table(self, trials: list[TrialRecord], num_rows: int) -> Table:
        names = [facts["name"] for facts in self._manifest["space"]]
        table = Table(box=None, caption_justify="left", pad_edge=False)
        for heading in ["trial", "status", "epoch", f"best {self._manifest['metric']}", *names]:
            table.add_column(Text(shown(heading)), overflow="fold")
        for trial in trials[:num_rows]:
            status = "running" if trial.index in self._running else trial.status
            values = trial.best.values if trial.best and not self._running else trial.values
            cells = [trial.index, status, trial.num_epochs, trial.best.value if trial.best else "-"]
            table.add_row(*(Text(shown(cell)) for cell in [*cells, *map(values.get, names)]))
        if len(trials) > num_rows:
            table.caption = f"and {len(trials) - num_rows} more."
        return table

    def _time_left(self) -> str:
        if self._pace_s is None:
            return "time left not known yet"
        unfinished = [trial for trial in self._history.trials if trial.status == "unfinished"]
        num_epochs = sum(self._manifest["epochs"] - trial.num_epochs for trial in unfinished)
        stops_early = self._manifest["scheduler"]["name"] in ("asha", "hyperband", "median")
        left = timedelta(seconds=round(num_epochs * self._pace_s))
        return f"{'at most' if stops_early else 'about'} {left} left"
