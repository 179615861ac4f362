"""report.html: one file that holds its own scripts, and may load nothing from anywhere."""

import base64
import functools
import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from datetime import timedelta
from html import escape
from importlib.resources import files
from typing import Any
from urllib.parse import quote

from distrain.redaction import redacted
from distrain.sweeps.report import certainty, table
from distrain.sweeps.report.plots import Figure, Plots
from distrain.sweeps.report.table import shown
from distrain.sweeps.spec import schedulers
from distrain.sweeps.spec.scores import number_in
from distrain.sweeps.store.folder import SweepFolder
from distrain.sweeps.store.history import SweepHistory, TrialRecord
from distrain.tuning.text import printable

_MAX_ROWS = 2000
_MAX_CELL = 200  # characters


class _Page:
    """Owns the parts of a page so far. All text that goes in is escaped."""

    def __init__(self, title: str) -> None:
        self._title = escape(title)
        self._parts: list[str] = []
        self._figures: list[Figure] = []

    def heading(self, text: str, note: str = "") -> None:
        self._parts.append(f"<h2>{escape(text)}</h2>")
        self.paragraphs([note] * bool(note), "note")

    def paragraphs(self, lines: Iterable[str], kind: str = "") -> None:
        self._parts += [f'<p class="{kind}">{escape(line)}</p>' for line in lines]

    def table(
        self, headings: Sequence[str], rows: Sequence[Sequence[Any]], trials: Sequence[int] = ()
    ) -> None:
        """``trials`` has each row's. Such a table has a filter, which the figures follow."""
        head = "".join(f"<th><button>{escape(shown(name))}</button></th>" for name in headings)
        marks = [f' data-trial="{trial}"' for trial in trials] or [""] * len(rows)
        body = [
            f"<tr{m}>{''.join(map(_cell, row))}</tr>" for m, row in zip(marks, rows, strict=True)
        ]
        if trials:
            self._parts.append(
                '<input id="filter" type="search" aria-label="Filter the trials" '
                'placeholder="Filter, as in: finished trial&lt;20">'
                f'<output id="count">{len(rows)} of {len(rows)}</output>'
            )
        name = ' id="trials"' if trials else ""
        self._parts += [f'<div class="table"><table{name}><thead><tr>{head}</tr></thead><tbody>']
        self._parts += [*body, "</tbody></table></div>"]

    def failure(self, cause: str, trials: str, details: str) -> None:
        folded = f"<details><summary>Traceback</summary><pre>{escape(details)}</pre></details>"
        self._parts.append(
            f'<div class="failure"><b>{escape(cause)}</b><p class="note">{escape(trials)}</p>'
            f"{folded if details else ''}</div>"
        )

    def charts(self, figures: Iterable[Figure], kind: str = "") -> None:
        self._parts.append('<div class="charts">')
        for figure in figures:
            number = len(self._figures)
            self._parts.append(f'<div class="chart {kind}" data-figure="{number}"></div>')
            self._figures.append(figure)
        self._parts.append("</div>")

    def as_html(self, labels: Sequence[str] = ()) -> str:
        data = json.dumps({"figures": self._figures, "labels": labels}, separators=(",", ":"))
        scripts = [_plotly_js()] if self._figures else []
        scripts.append(_own_file("page.js"))
        # The browser runs these scripts and no other, and sends no request.
        policy = "default-src 'none'; img-src data: blob:; style-src 'unsafe-inline'; script-src "
        policy += " ".join(map(_hash_of, scripts))
        return "\n".join(
            [
                '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
                '<meta name="viewport" content="width=device-width, initial-scale=1">',
                f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
                f"<title>{self._title}</title>\n<style>{_own_file('page.css')}</style>",
                f"<h1>{self._title}</h1>",
                *self._parts,
                '<script id="data" type="application/json">',
                data.replace("<", "\\u003c") + "</script>",  # or a value could end the element
                *(f"<script>{script}</script>" for script in scripts),
                "</html>\n",
            ]
        )


class _Link(str):
    """The name of a sweep's folder."""


def render(folder: SweepFolder) -> str:
    manifest, history = folder.manifest, folder.history
    page, plots = _Page(manifest["name"]), Plots(history, manifest["metric"])
    page.paragraphs([table.summary(manifest, history), *certainty.lines(folder)])
    page.paragraphs(table.warnings_of(folder), "warning")
    page.table([], _facts(folder))
    if len(history.repeats) > 1:
        _add_configs(page, folder)
    _add_trials(page, folder)
    _add_failures(page, history)
    if history.best is not None:
        _add_curves(page, plots, folder)
        if manifest["scheduler"]["name"] in schedulers.POPULATIONS or history.num_exploits:
            _add_population(page, plots, folder)
    return page.as_html(plots.labels)


def render_summary(name: str, headings: list[str], rows: list[dict[str, Any]]) -> str:
    """The best of each of for_each's sweeps, with links to their reports."""
    page = _Page(name)
    page.paragraphs(["The best of each sweep, with the values that earned it."])
    page.table(headings, [[_Link(row["sweep"]), *map(row.get, headings[1:])] for row in rows])
    return page.as_html()


def _facts(folder: SweepFolder) -> list[tuple[str, str]]:
    """The scheduler, the searcher, the budget and what has been used of it."""
    manifest, history, length = folder.manifest, folder.history, folder.history.length
    count = len(history.trials) + history.num_unsuggested_trials
    budget = f"{count:,} trial{'s' * (count != 1)} of {length}"
    if len(length.ends) > 1:
        budget += f"; extended from {length.ends[0]:,}"
    used = sum(epoch.time - length.time_of(epoch.number - 1) for epoch in history.epochs)
    trained = f"{used:,} of {count * (length.stops[-1] - length.start):,} {length.unit}s"
    if seconds := sum(epoch.metrics.get("seconds", 0) for epoch in history.epochs):
        trained += f", in {timedelta(seconds=round(seconds))} of the trials' time"
    methods = [
        (
            "Scheduler",
            schedulers.settings_of(manifest["scheduler"], length, manifest.get("promotes", True)),
        ),
        ("Searcher", manifest["searcher"]),
    ]
    facts = [(what, _with_options(entry)) for what, entry in methods if entry and not folder.is_fit]
    facts += [("Budget", budget), ("Trained", trained)]
    return facts + [("The sweep's seed", manifest["seed"])] * (manifest["seed"] is not None)


def _with_options(entry: dict[str, Any]) -> str:
    options = ", ".join(f"{key} {shown(value)}" for key, value in entry.items() if key != "name")
    return f"{entry['name']} ({options})" if options else str(entry["name"])


def _add_configs(page: _Page, folder: SweepFolder) -> None:
    headings, rows = table.config_rows(folder)
    page.heading(
        "Configs", "A score is the mean of the runs, and the spread their standard deviation."
    )
    page.table(headings, rows[:_MAX_ROWS])


def _add_trials(page: _Page, folder: SweepFolder) -> None:
    trials = folder.history.ranking()
    note = "Each score stands beside the values that earned it. Click a heading to sort, and a row "
    note += "or a point to mark its trial. The figures follow the filter."
    note += " trials.csv has the other trials." * (len(trials) > _MAX_ROWS)
    page.heading("Trials", note)
    trials = trials[:_MAX_ROWS]
    page.table(*table.ranking_rows(folder, trials), [trial.index for trial in trials])


def _add_failures(page: _Page, history: SweepHistory) -> None:
    by_cause: dict[str, list[TrialRecord]] = {}
    for trial in history.trials:
        if trial.cause:
            by_cause.setdefault(trial.cause, []).append(trial)
    if by_cause:
        page.heading("Failures")
    for cause, trials in sorted(by_cause.items(), key=lambda pair: -len(pair[1])):
        names = [f"{t.index}{f' (now {t.status})' * (t.status != 'failed')}" for t in trials]
        line = f"Trial{'s' * (len(trials) > 1)} {', '.join(names)}"
        page.failure(redacted(cause), line, redacted(trials[0].details))


def _add_curves(page: _Page, plots: Plots, folder: SweepFolder) -> None:
    manifest, epochs = folder.manifest, folder.history.epochs
    names = dict.fromkeys([manifest["metric"], "train_loss", *manifest["columns"]])
    known = [name for name in names if any(number_in(e.metrics, name) is not None for e in epochs)]
    page.heading("Learning curves", "Drag to zoom, and double-click to zoom out.")
    page.charts(map(plots.learning_curves, known), "wide")
    if manifest["space"]:
        note = "Each point is a config at its best, and darker if it has trained for longer."
        note += " A bar is one standard deviation." * (len(folder.history.repeats) > 1)
        page.heading(f"{manifest['metric']} against each key", f"{note} The winner is red.")
        page.charts(map(plots.score_against, manifest["space"]))


def _add_population(page: _Page, plots: Plots, folder: SweepFolder) -> None:
    history = folder.history
    note = f"Each line that changes rows is an exploit; there were {history.num_exploits:,}. "
    if any(epoch.restart is not None for epoch in history.epochs):
        note += "A dotted line is a restart from shrunk weights, and a gap one from fresh weights. "
    page.heading("Family tree", note + "The red line leads to the best weights.")
    page.charts([plots.family_tree()], "wide")
    page.heading("The winner's schedule")
    page.table(*table.schedule_rows(folder))
    line = history.best.lineage() if history.best else []
    page.charts(
        plots.schedule(facts)
        for facts in folder.manifest["space"]
        if len({repr(epoch.values[facts["name"]]) for epoch in line}) > 1
    )


def _cell(value: Any) -> str:
    text = shown(value)
    text = escape(text if len(text) <= _MAX_CELL else text[: _MAX_CELL - 1] + "…")
    if type(value) is _Link:
        return f'<td><a href="{quote(value)}/report.html">{text}</a></td>'
    if type(value) in (int, float) and abs(value) < math.inf:  # sorted by all its digits
        return f'<td data-number="{value!r}">{text}</td>'
    return f"<td>{text}</td>"


@functools.cache
def _plotly_js() -> str:
    from plotly.offline import get_plotlyjs

    return printable(get_plotlyjs())  # as the file will have it, so that its hash holds


def _own_file(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _hash_of(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
