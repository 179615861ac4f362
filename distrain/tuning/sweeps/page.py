"""report.html: one self-contained file, with no script and no external resource."""

from collections.abc import Callable, Iterable
from functools import partial
from html import escape
from typing import Any

from distrain.tuning.sweeps import plots
from distrain.tuning.sweeps.history import EpochRecord, SweepHistory
from distrain.tuning.sweeps.schedulers import POPULATIONS
from distrain.tuning.sweeps.table import shown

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
.warning { border-left: 3px solid #d1451b; padding-left: .7rem }
</style>
"""


def render(manifest: dict[str, Any], history: SweepHistory) -> str:
    metric, space, best = manifest["metric"], manifest["space"], history.best
    name = escape(manifest["name"])
    parts = [_HEAD, f"<title>{name}</title><h1>{name}</h1>", _paragraph(summary(manifest, history))]
    parts += [f'<p class="warning">{escape(line)}</p>' for line in warnings_of(history)]
    parts += ["<h2>Ranking</h2>", *_ranking(manifest, history)]
    if failed := [trial for trial in history.trials if trial.cause]:
        rows = [(trial.index, trial.status, trial.cause) for trial in failed[:_MAX_ROWS]]
        parts += ["<h2>Failures</h2>", _table(["trial", "status now", "cause"], rows)]
    if best is not None:
        curves = partial(plots.learning_curves, history=history, metric=metric)
        parts += ["<h2>Learning curves</h2>", _image(f"{metric} by epoch", curves, plots.WIDE)]
    if best is not None and space:
        parts.append(f"<h2>{escape(metric)} against each hyperparameter</h2>")
        parts.append(_paragraph("Each point is a trial at its best epoch. The winner is red."))
        for facts in space:
            points = partial(plots.metric_against, history=history, metric=metric, facts=facts)
            parts.append(_image(f"{metric} against {facts['name']}", points, plots.SMALL))
    if best is not None and manifest["scheduler"]["name"] in POPULATIONS:
        parts += _population(history, best, space)
    return "\n".join(parts) + "\n</html>\n"


def summary(manifest: dict[str, Any], history: SweepHistory) -> str:
    statuses = [trial.status for trial in history.trials]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in sorted(set(statuses)))
    best, metric = history.best, manifest["metric"]
    if best is None:
        return f"No trial has a finite {metric}. Trials: {counts or 'none'}."
    return (
        f"Best {metric} ({manifest['mode']}): {best.value:.6g}, from trial {best.trial} at epoch "
        f"{best.number}. Trials: {counts}."
    )


def warnings_of(history: SweepHistory) -> list[str]:
    lines = [
        f"No creator or operator has read `{name}`, so searching it has had no effect."
        for name in sorted(history.unread or ())
    ]
    if (lost := history.lost_best) is not None:
        lines.append(
            f"Trial {lost.trial} reached {lost.value:.6g} at epoch {lost.number}, but that "
            "checkpoint is missing or damaged. The best that is whole takes its place."
        )
    return lines


def _ranking(manifest: dict[str, Any], history: SweepHistory) -> list[str]:
    names, trials = [facts["name"] for facts in manifest["space"]], history.ranking()
    rows = [
        [
            trial.index,
            *((trial.best.value, trial.best.number) if trial.best else "--"),
            *map((trial.best or trial).values.get, names),
            trial.num_epochs,
            trial.status,
        ]
        for trial in trials[:_MAX_ROWS]
    ]
    table = _table(["trial", manifest["metric"], "at epoch", *names, "epochs", "status"], rows)
    return [table] + [_paragraph("trials.csv has the rest.")] * (len(trials) > _MAX_ROWS)


def _population(history: SweepHistory, best: EpochRecord, space: list[dict[str, Any]]) -> list[str]:
    line, names = best.lineage(), [facts["name"] for facts in space]
    changes = [
        e for e in line if not e.parent or (e.parent.trial, e.parent.values) != (e.trial, e.values)
    ]
    rows = [[epoch.number, epoch.trial, *map(epoch.values.get, names)] for epoch in changes]
    return [
        "<h2>Family tree</h2>",
        _paragraph(
            f"Each line that changes rows is an exploit; there were {history.num_exploits}. "
            "The red line leads to the best weights."
        ),
        _image("Family tree", partial(plots.family_tree, history=history), plots.WIDE),
        "<h2>The winner's schedule</h2>",
        _table(["from epoch", "in trial", *names], rows),
        *(
            _image(
                f"{f['name']} by epoch", partial(plots.schedule, best=best, facts=f), plots.SMALL
            )
            for f in space
            if len({repr(epoch.values[f["name"]]) for epoch in line}) > 1
        ),
    ]


def _paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _image(description: str, draw: Callable[..., None], size: tuple[float, float]) -> str:
    return f'<img alt="{escape(description)}" src="{plots.as_image(draw, size)}">'


def _table(headings: list[str], rows: Iterable[Iterable[Any]]) -> str:
    def row(tag: str, cells: Iterable[Any]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(shown(cell))}</{tag}>" for cell in cells) + "</tr>"

    lines = [row("th", headings), *(row("td", cells) for cells in rows)]
    return "<div><table>\n" + "\n".join(lines) + "\n</table></div>"
