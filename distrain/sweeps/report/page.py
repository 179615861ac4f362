"""report.html: one self-contained file, with no script and no external resource."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from html import escape
from typing import Any
from urllib.parse import quote

from distrain.sweeps.report import plots, table
from distrain.sweeps.report.table import shown
from distrain.sweeps.spec import schedulers
from distrain.sweeps.spec.scores import number_in
from distrain.sweeps.store.folder import SweepFolder
from distrain.sweeps.store.history import EpochRecord

_MAX_ROWS = 200
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1d2733; background: #fff;
       max-width: 900px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h2 { margin: 2rem 0 .5rem; font-size: 1.15rem }
img { max-width: 100% }
div { overflow-x: auto; margin-bottom: 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem 1.2rem .25rem 0; text-align: left; vertical-align: top;
         border-bottom: 1px solid #dde3ea }
th { white-space: nowrap }
.warning { border-left: 3px solid #d1451b; padding-left: .7rem }
</style>
"""


def render(folder: SweepFolder) -> str:
    manifest, history = folder.manifest, folder.history
    metric, space, best = manifest["metric"], manifest["space"], history.best
    parts = [_top(manifest["name"]), _paragraph(table.summary(manifest, history))]
    parts += [f'<p class="warning">{escape(line)}</p>' for line in table.warnings_of(folder)]
    parts += [_table([], _facts(folder)), "<h2>Ranking</h2>", *_ranking(folder)]
    if failed := [trial for trial in history.trials if trial.cause]:
        rows = [(trial.index, trial.status, trial.cause) for trial in failed[:_MAX_ROWS]]
        parts += ["<h2>Failures</h2>", _table(["trial", "status now", "cause"], rows)]
    if best is not None:
        parts.append("<h2>Learning curves</h2>")
        for name in dict.fromkeys([metric, "train_loss", *manifest["columns"]]):
            if any(number_in(epoch.metrics, name) is not None for epoch in history.epochs):
                curves = partial(plots.learning_curves, history=history, metric=name)
                parts.append(_image(f"{name} by {history.length.unit}", curves, plots.WIDE))
    if best is not None and space:
        parts.append(f"<h2>{escape(metric)} against each hyperparameter</h2>")
        parts.append(_paragraph("Each point is a trial at its best. The winner is red."))
        for facts in space:
            points = partial(plots.metric_against, history=history, metric=metric, facts=facts)
            parts.append(_image(f"{metric} against {facts['name']}", points, plots.SMALL))
    is_population = manifest["scheduler"]["name"] in schedulers.POPULATIONS
    if best is not None and (is_population or history.num_exploits):
        parts += _population(folder, best)
    return "\n".join(parts) + "\n</html>\n"


def render_summary(name: str, headings: list[str], rows: list[dict[str, Any]]) -> str:
    """The best of each of for_each's sweeps, with links to their reports."""
    cells = [[_Link(row["sweep"]), *map(row.get, headings[1:])] for row in rows]
    text = _paragraph("The best of each sweep, with the values that earned it.")
    return "\n".join([_top(name), text, _table(headings, cells), "</html>\n"])


class _Link(str):
    """The name of a sweep's folder."""


def _top(name: str) -> str:
    return f"{_HEAD}<title>{escape(name)}</title><h1>{escape(name)}</h1>"


def _facts(folder: SweepFolder) -> list[tuple[str, str]]:
    """The scheduler, the searcher, the budget and what has been used of it."""
    manifest, history, length = folder.manifest, folder.history, folder.history.length
    count = len(history.trials) + history.num_unsuggested
    budget = f"{count:,} trial{'s' * (count != 1)} of {length}"
    if len(length.ends) > 1:
        budget += f"; extended from {length.ends[0]:,}"
    used = sum(epoch.time - length.time_of(epoch.number - 1) for epoch in history.epochs)
    trained = f"{used:,} of {count * length.stops[-1]:,} {length.unit}s"
    if seconds := sum(epoch.metrics.get("seconds", 0) for epoch in history.epochs):
        trained += f", in {timedelta(seconds=round(seconds))} of the trials' time"
    methods = [
        ("Scheduler", schedulers.settings_of(manifest["scheduler"], length)),
        ("Searcher", manifest["searcher"]),
    ]
    facts = [(what, _with_options(entry)) for what, entry in methods if entry and not folder.is_fit]
    facts += [("Budget", budget), ("Trained", trained)]
    return facts + [("Seed", manifest["seed"])] * (manifest["seed"] is not None)


def _with_options(entry: dict[str, Any]) -> str:
    options = ", ".join(f"{key} {shown(value)}" for key, value in entry.items() if key != "name")
    return f"{entry['name']} ({options})" if options else str(entry["name"])


def _ranking(folder: SweepFolder) -> list[str]:
    trials = folder.history.ranking()
    note = "Each score stands beside the values that earned it."
    note += " trials.csv has the other trials." * (len(trials) > _MAX_ROWS)
    return [_paragraph(note), _table(*table.ranking_rows(folder, trials[:_MAX_ROWS]))]


def _population(folder: SweepFolder, best: EpochRecord) -> list[str]:
    history, line = folder.history, best.lineage()
    text = f"Each line that changes rows is an exploit; there were {history.num_exploits}. "
    if any(epoch.restart is not None for epoch in history.epochs):
        text += "A dotted line is a restart from shrunk weights, and a gap one from fresh weights. "
    return [
        "<h2>Family tree</h2>",
        _paragraph(text + "The red line leads to the best weights."),
        _image("Family tree", partial(plots.family_tree, history=history), plots.WIDE),
        "<h2>The winner's schedule</h2>",
        _table(*table.schedule_rows(folder)),
        *(
            _image(
                f"{facts['name']} by {history.length.unit}",
                partial(plots.schedule, history=history, facts=facts),
                plots.SMALL,
            )
            for facts in folder.manifest["space"]
            if len({repr(epoch.values[facts["name"]]) for epoch in line}) > 1
        ),
    ]


def _paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _image(description: str, draw: Callable[..., None], size: tuple[float, float]) -> str:
    return f'<img alt="{escape(description)}" src="{plots.as_image(draw, size)}">'


def _table(headings: list[str], rows: Iterable[Iterable[Any]]) -> str:
    def content(cell: Any) -> str:
        text = escape(shown(cell))
        return f'<a href="{quote(cell)}/report.html">{text}</a>' if type(cell) is _Link else text

    def row(tag: str, cells: Iterable[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{content(cell)}</{tag}>" for cell in cells) + "</tr>"

    lines = [row("th", headings)] * bool(headings) + [row("td", cells) for cells in rows]
    return "<div><table>\n" + "\n".join(lines) + "\n</table></div>"
