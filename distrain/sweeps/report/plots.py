"""The figures of a sweep's report, as the JSON that plotly.js draws.

They are plain dicts, since plotly's own classes would check each of many thousand points.
"""

import html
import math
from collections.abc import Iterable, Sequence
from typing import Any

from distrain.sweeps.report.certainty import spread_of
from distrain.sweeps.report.table import shown
from distrain.sweeps.spec.scores import number_in
from distrain.sweeps.store.history import EpochRecord, Score, SweepHistory

Figure = dict[str, Any]
Point = tuple[Any, Any, EpochRecord]  # x, y, and the result that it stands for

_WINNER, _OTHERS, _FAILED, _GRID = "#d1451b", "#a9b4c2", "#b3261e", "#e9edf2"
_NAMED = (_WINNER, "#1f6fb2", "#2a9461", "#8458b3", "#c98a00", "#1aa3ad", "#c2569b", "#7a5c48")
_MAX_POINTS = 40_000  # on the curves of one figure. A browser is slow with more.
_MAX_TICKS, _MAX_VALUES_IN_LABEL = 12, 12


class Plots:
    """Owns the labels that show on hover, which the points of all figures share."""

    def __init__(self, history: SweepHistory, metric: str) -> None:
        self._history, self._metric = history, metric
        self._ranking = history.ranking()
        self._lineage = history.best.lineage() if history.best else []
        self._label_indices: dict[tuple[int, int], int] = {}
        self.labels: list[str] = []

    def learning_curves(self, metric: str) -> Figure:
        def curve(epochs: Sequence[EpochRecord]) -> list[Point]:
            return [(e.time, _finite(number_in(e.metrics, metric)), e) for e in epochs]

        history = self._history
        most = max(_MAX_POINTS // len(self._ranking), 10)
        trials = [trial for trial in self._ranking if trial.epochs]
        curves = [curve(_thinned(t.epochs, most, t.best)) for t in trials]
        rest = curves[len(_NAMED) :]
        ends = [[point for point in own if point[1] is not None][-1:] for own in curves]
        failed = [end for end, t in zip(ends, trials, strict=True) if t.status == "failed"]
        traces = [
            self._trace(rest, "lines", _OTHERS, f"{len(rest):,} others", width=1),
            self._trace(ends[len(_NAMED) :], "markers", _OTHERS, size=4),
        ]
        for rank in reversed(range(min(len(curves), len(_NAMED)))):  # so that the best is on top
            mode = "lines+markers" if len(curves[rank]) <= 50 else "lines"
            traces.append(
                self._trace([curves[rank]], mode, _NAMED[rank], f"trial {trials[rank].index}")
            )
        if history.num_exploits:
            line = curve(_thinned(self._lineage, _MAX_POINTS // 10, history.best))
            traces.append(self._trace([line], "lines", _WINNER, "the winner's lineage", width=4))
        traces.append(self._trace(failed, "markers", _FAILED, "failed", size=8, symbol="x"))
        traces[-1]["legendrank"] = 0  # the legend is reversed
        values = [y for own in curves for _, y, _ in own if y is not None]
        winners = [y for _, y, _ in curves[0] if y is not None]
        scores = _metric_axis(metric, values, winners)
        return _figure(traces, self._time_axis(), scores, has_legend=True)

    def score_against(self, facts: dict[str, Any]) -> Figure:
        """A point for each config, at its best. A darker one has trained for longer."""
        history = self._history
        configs = [config for config in history.config_ranking() if config.best]
        scores = [config.best for config in configs if config.best]
        positions, axis = _placed([config.values[facts["name"]] for config in configs], facts)

        def trace(ranks: range, colour: str, size: int) -> Figure:
            points = [(positions[i], scores[i].value, scores[i].epoch) for i in ranks]
            found = self._trace([points], "markers", colour, size=size)
            if len(history.repeats) > 1:
                found["text"] = [self._label_of(scores[i].epoch, scores[i]) for i in ranks]
                spreads = [_finite(spread_of(scores[i])) for i in ranks]
                found["error_y"] = {"array": spreads, "color": colour, "thickness": 1, "width": 0}
            return found

        worst_first = range(len(configs) - 1, 0, -1)
        others = trace(worst_first, _OTHERS, 7)
        others["marker"] |= {
            "color": [max(trial.num_epochs for trial in configs[i].trials) for i in worst_first],
            "colorscale": [[0, "#c9d3de"], [1, "#23405f"]],
            "cmin": 0,
            "cmax": history.length.num_validations,
        }
        values = [score.value for score in scores]
        winner = trace(range(1), _WINNER, 11)
        return _figure([others, winner], axis, _metric_axis(self._metric, values, values[:1]))

    def family_tree(self) -> Figure:
        """A row for each trial. A line that changes rows is an exploit."""

        def traces(epochs: Sequence[EpochRecord], colour: str, width: float) -> list[Figure]:
            lines: dict[str, list[list[Point]]] = {"solid": [], "dot": []}
            for epoch in epochs:
                link = [epoch.parent, epoch] if epoch.parent and epoch.restart != 0 else [epoch]
                dash = "solid" if epoch.restart is None else "dot"
                lines[dash].append([(each.time, each.trial, each) for each in link])
            found = [self._trace(lines[d], "lines", colour, width=width, dash=d) for d in lines]
            size = width + 4 if len(epochs) <= 2000 else 0
            points = [(epoch.time, epoch.trial, epoch) for epoch in epochs]
            dots = self._trace([points], "markers" if size else "none", colour, size=size)
            dots["hovertemplate"] = (
                f"%{{text}}<br>{_text(self._metric)} %{{hovertext}}<extra></extra>"
            )
            dots["hovertext"] = [shown(epoch.value) for epoch in epochs]
            # A line joins two trials, so the filter and the choice of a trial go by the dots.
            plain = [{k: v for k, v in t.items() if k in ("x", "y", "mode", "line")} for t in found]
            return [*(trace | {"hoverinfo": "skip"} for trace in plain), dots]

        history = self._history
        width = 1 if len(history.trials) <= 50 else 0.3
        everyone = traces(history.epochs[-_MAX_POINTS:], _OTHERS, width)
        rows = _axis("trial") | _whole_ticks(len(history.trials)) | {"autorange": "reversed"}
        return _figure([*everyone, *traces(self._lineage, _WINNER, 3)], self._time_axis(), rows)

    def schedule(self, facts: dict[str, Any]) -> Figure:
        """The values under which the best weights have trained."""
        line = self._lineage
        positions, axis = _placed([epoch.values[facts["name"]] for epoch in line], facts)
        trace = {
            "x": [self._history.length.start, *(epoch.time for epoch in line)],
            "y": [positions[0], *positions],
            "mode": "lines",
            "line": {"color": _WINNER, "shape": "vh"},
            "hovertemplate": "%{y}<extra></extra>",
        }
        return _figure([trace], self._time_axis(), axis)

    def _trace(
        self, lines: Iterable[list[Point]], mode: str, colour: str, name: str = "", **style: Any
    ) -> Figure:
        """Any number of lines, with gaps between them. A trace for each would be slow to draw."""
        points = [point for line in lines if line for point in (*line, (None, None, line[-1][2]))]
        marker = {"size": style.pop("size", 5), "symbol": style.pop("symbol", "circle")}
        return {
            "x": [x for x, _, _ in points[:-1]],
            "y": [y for _, y, _ in points[:-1]],
            "customdata": [epoch.trial for _, _, epoch in points[:-1]],
            "text": [self._label_of(epoch) for _, _, epoch in points[:-1]],
            "hovertemplate": "%{text}<br><b>%{y:.5~g}</b> at %{x}<extra></extra>",
            "mode": mode,
            "name": name,
            "showlegend": bool(name),
            "line": {"color": colour, **style},
            "marker": {"color": colour, **marker},
        }

    def _label_of(self, epoch: EpochRecord, mean: Score | None = None) -> int:
        """A trial's epochs share one dict of values, until an exploit gives it another."""
        key = epoch.trial, id(mean or epoch.values)
        if key not in self._label_indices:
            self._label_indices[key], trial = len(self.labels), self._history.trials[epoch.trial]
            name, values = f"trial {trial.index}", self._history.repeats[trial.repeat]
            if mean is not None:
                name, values = f"config {trial.config}", {"runs": len(mean.values)}
            pairs = [*values.items(), *epoch.values.items()][:_MAX_VALUES_IN_LABEL]
            lines = [f"{_text(word)} {_text(value)}" for word, value in pairs]
            self.labels.append("<br>".join([f"<b>{name}</b>", *lines]))
        return self._label_indices[key]

    def _time_axis(self) -> Figure:
        length, end = self._history.length, max(epoch.time for epoch in self._history.epochs)
        return _axis(length.unit) | _whole_ticks(end - length.start)


def _figure(traces: list[Figure], x: Figure, y: Figure, has_legend: bool = False) -> Figure:
    layout = {
        "xaxis": x,
        "yaxis": y,
        "showlegend": has_legend,
        "legend": {"traceorder": "reversed"},
        "margin": {"l": 60, "r": 15, "t": 30, "b": 45},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#1d2733"},
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "#fff", "font": {"color": "#1d2733"}, "align": "left"},
        "uirevision": "kept",  # the zoom outlasts a change of the filter
    }
    return {"data": [trace for trace in traces if trace["x"]], "layout": layout}


def _axis(title: str) -> Figure:
    style = {"gridcolor": _GRID, "zeroline": False, "automargin": True, "exponentformat": "e"}
    return {"title": {"text": _text(title), "standoff": 8}, "type": "linear", **style}


def _whole_ticks(span: int) -> Figure:
    return {"dtick": 1} if span <= 10 else {}


def _logarithmic(low: float, high: float) -> Figure:
    """Left to itself, plotly labels the ticks between two powers of ten with one digit."""
    ticks = {"dtick": "D2"} if high <= 100 * low else {"dtick": 1} if high <= 1e6 * low else {}
    return {"type": "log", "tickformat": "~g", **ticks}


def _metric_axis(metric: str, values: list[float], winners: list[float]) -> Figure:
    """It begins without the values of trials that have blown up, which would flatten all others."""
    axis, values = _axis(metric), sorted(values)
    if not values:
        return axis
    low, median = values[0], values[len(values) // 2]
    limit = max([100 * median if median > 0 else math.inf, *winners])
    inside = [value for value in values if value <= limit]
    high = inside[-1]
    if low > 0 and high > 20 * low:
        axis |= _logarithmic(low, high)
        low, high = math.log10(low), math.log10(high)
    if num_outside := len(values) - len(inside):
        margin = (high - low) / 20 or abs(high) / 20
        axis["range"] = [low - margin, high + margin]
        axis["title"]["text"] += f" ({num_outside:,} off the scale)"
    return axis


def _placed(values: list[Any], facts: dict[str, Any]) -> tuple[list[Any], Figure]:
    """Where a searched key's values lie, and their axis."""
    axis = _axis(facts["name"])
    are_numbers = all(type(value) in (int, float) and math.isfinite(value) for value in values)
    if "opts" not in facts and are_numbers:
        low, high = min(values), max(values)
        if low == high != 0:  # plotly would show from one below it to one above
            axis["range"] = sorted([0, 2 * low])
        if facts.get("is_log") and high >= 5 * low > 0:
            return values, axis | _logarithmic(low, high)
        return values, axis | (_whole_ticks(high - low) if type(low) is int else {})
    options = {repr(value): value for value in [*facts.get("opts", []), *values]}
    places = {text: place for place, text in enumerate(options)}
    step = math.ceil(len(options) / _MAX_TICKS)
    axis["tickvals"] = list(range(0, len(options), step))
    axis["ticktext"] = [_text(value, 18) for value in options.values()][::step]
    axis["range"] = [-0.5, len(options) - 0.5]
    return [places[repr(value)] for value in values], axis


def _thinned(epochs: Sequence[EpochRecord], most: int, best: Any) -> Sequence[EpochRecord]:
    step = math.ceil(len(epochs) / most)
    return [e for i, e in enumerate(epochs) if i % step == 0 or e is best or e is epochs[-1]]


def _finite(value: float | None) -> float | None:
    return float(f"{value:.6g}") if value is not None and math.isfinite(value) else None


def _text(value: Any, length: int = 40) -> str:
    """plotly takes tags in a label for markup, and `%{` in a template for a variable."""
    text = shown(value)
    text = text if len(text) <= length else text[: length - 1] + "…"
    return html.escape(text, quote=False).replace("%", "&#37;")
