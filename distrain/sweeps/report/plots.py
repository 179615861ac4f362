"""The figures of a sweep's report."""

import base64
import io
import math
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from distrain.sweeps.report.table import shown
from distrain.sweeps.spec.scores import number_in
from distrain.sweeps.store.history import EpochRecord, SweepHistory, TrialRecord

WIDE, SMALL = (9.0, 3.8), (4.4, 3.0)

_WINNER, _OTHERS = "#d1451b", "#8a99ab"
_MAX_NAMED = 8  # a longer legend is unreadable
_STYLE: Any = {
    "svg.fonttype": "none",  # the browser has glyphs for every language
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
}


def as_image(draw: Callable[[Axes], None], size: tuple[float, float]) -> str:
    """An SVG in a data URL."""
    file = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure(figsize=size, layout="constrained")
        draw(figure.subplots())
        figure.savefig(file, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()


def learning_curves(axes: Axes, history: SweepHistory, metric: str) -> None:
    def curve(trial: TrialRecord) -> list[tuple[float, float]]:
        values = [(epoch.time, number_in(epoch.metrics, metric)) for epoch in trial.epochs]
        return [(time, value) for time, value in values if value is not None]

    curves = {trial.index: points for trial in history.ranking() if (points := curve(trial))}
    colours = [_WINNER, "C0", "C2", "C4", "C5", "C6", "C8", "C9"]
    for (index, points), colour in zip(curves.items(), colours, strict=False):
        style: dict[str, Any] = {"color": colour, "zorder": 3 if colour == _WINNER else 2}
        axes.plot(*zip(*points, strict=True), ".-", label=f"trial {index}", **style)
    others = list(curves.values())[_MAX_NAMED:]
    axes.add_collection(LineCollection(others, colors=_OTHERS, linewidths=0.6, zorder=1))
    axes.autoscale_view()
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    _label_time(axes, history)
    _label_metric(axes, metric, [value for points in curves.values() for _, value in points])


def metric_against(axes: Axes, history: SweepHistory, metric: str, facts: dict[str, Any]) -> None:
    """A point for each trial, at its best epoch."""
    epochs = [trial.best for trial in history.ranking() if trial.best][::-1]
    positions = _placed(axes.xaxis, [epoch.values[facts["name"]] for epoch in epochs], facts)
    colours = [_OTHERS] * (len(epochs) - 1) + [_WINNER]
    axes.scatter(positions, [epoch.value for epoch in epochs], c=colours)
    _label_metric(axes, metric, [epoch.value for epoch in epochs])


def family_tree(axes: Axes, history: SweepHistory) -> None:
    """A row for each trial. A line that changes rows is an exploit."""

    def draw(epochs: list[EpochRecord], marker: str, colour: str, width: float) -> None:
        links = [(e.parent, e) for e in epochs if e.parent and e.restart != 0]
        lines = [[(e.time, e.trial) for e in link] for link in links]
        styles: Any = ["-" if child.restart is None else ":" for _, child in links] or "-"
        axes.add_collection(LineCollection(lines, colors=colour, lw=width, linestyles=styles))
        axes.plot([e.time for e in epochs], [e.trial for e in epochs], marker, color=colour)

    draw(history.epochs, ".", _OTHERS, 1)
    draw(history.best.lineage() if history.best else [], "o", _WINNER, 2.5)
    axes.set_ylabel("trial")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.invert_yaxis()
    _label_time(axes, history)


def schedule(axes: Axes, history: SweepHistory, facts: dict[str, Any]) -> None:
    line = history.best.lineage() if history.best else []
    positions = _placed(axes.yaxis, [epoch.values[facts["name"]] for epoch in line], facts)
    times = [0, *(epoch.time for epoch in line)]
    axes.plot(times, [positions[0], *positions], color=_WINNER, drawstyle="steps-pre")
    _label_time(axes, history)


def _placed(axis: Any, values: list[Any], facts: dict[str, Any]) -> list[Any]:
    """Set an axis up for a hyperparameter, and return where its values lie."""
    axis.set_label_text(_short(facts["name"], 40))
    if "opts" not in facts and all(type(value) in (int, float) for value in values):
        axis.set_major_locator(MaxNLocator(5, integer=type(values[0]) is int))
        if facts.get("is_log") and min(values) > 0:
            _make_logarithmic(axis, values)
        return values
    options = list({repr(value): value for value in [*facts.get("opts", []), *values]}.items())
    texts = [text for text, _ in options]
    ticks = range(0, len(options), math.ceil(len(options) / 8))
    is_crowded = axis.axis_name == "x" and sum(len(texts[tick]) for tick in ticks) > 36
    labels = [_short(shown(options[tick][1]), 18) for tick in ticks]
    axis.set_ticks(ticks, labels, **({"rotation": 30, "ha": "right"} if is_crowded else {}))
    axis.axes.set(**{f"{axis.axis_name}lim": (-0.5, len(options) - 0.5)})
    return [texts.index(repr(value)) for value in values]


def _make_logarithmic(axis: Any, values: list[float]) -> None:
    span = max(values) / min(values)
    if span >= 5:
        axis.axes.set(**{f"{axis.axis_name}scale": "log"})
        axis.set_major_locator(LogLocator(subs=(1,) if span > 100 else (1, 2, 5)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())


def _label_metric(axes: Axes, metric: str, values: list[float]) -> None:
    axes.set_ylabel(_short(metric, 40))
    values = list(filter(math.isfinite, values))
    # Or one diverged trial flattens all.
    if values and min(values) > 0 and max(values) > 20 * min(values):
        _make_logarithmic(axes.yaxis, values)


def _label_time(axes: Axes, history: SweepHistory) -> None:
    axes.set_xlabel(history.length.unit)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _short(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
