"""A file's ``early_stopping``, which ends a trial, and its ``time_limit``, which ends the sweep."""

import inspect
import math
import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from distrain.callbacks import EarlyStopping
from distrain.errors import ArgumentError
from distrain.metrics.best import BestMetric, mode_of, numbers_in
from distrain.metrics.reduction import Result
from distrain.sweeps.spec.entries import as_whole, check_keys, located, one_of
from distrain.sweeps.spec.scores import metric_in, number_in

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d{1,9}(?:\.\d+)?)\s*(d(?:ays?)?|h(?:(?:ou)?rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)"


def parse_early_stopping(entry: Any, metric: str, mode: str) -> dict[str, Any] | None:
    """All of ``EarlyStopping``'s options. The metric is by default the sweep's."""
    if entry is None or entry is False:
        return None
    if entry is not True and not isinstance(entry, Mapping):
        raise ArgumentError(
            f"expected true, or options such as {{patience: 3}}, not {entry!r:.60}."
        )
    defaults = {n: p.default for n, p in inspect.signature(EarlyStopping).parameters.items()}
    given = {} if entry is True else {k: v for k, v in entry.items() if v is not None}
    check_keys(given, defaults)
    options: dict[str, Any] = defaults | {"metric": metric} | given
    if not isinstance(name := options["metric"], str):
        raise ArgumentError(f"metric must be a name, such as val_loss, not {name!r:.60}.")
    own_mode = mode if name.strip().lower() == metric.lower() else mode_of(name)
    if not (options["mode"] or own_mode):
        raise ArgumentError(f"mode: say whether `{name:.60}` should be min or max.")
    with located("mode"):
        options["mode"] = one_of(options["mode"] or own_mode, ("min", "max"))
    options["patience"] = as_whole(options["patience"])
    EarlyStopping(**options)
    return options | {"metric": name.strip()}


def has_stalled(options: dict[str, Any] | None, results: Sequence[Result]) -> bool:
    """Whether ``EarlyStopping`` would end a run with these results."""
    if options is None:
        return False
    name = options["metric"]
    with located("early_stopping"):
        metric_in(numbers_in(results[-1]), name)
    values = [{name: math.nan if (v := number_in(r, name)) is None else v} for r in results]
    best = BestMetric(name, options["mode"], options["min_delta"], values)
    return bool(best.num_results_since >= options["patience"])


def parse_time_limit(entry: Any) -> float | None:
    """In seconds."""
    if entry is None:
        return None
    text, seconds = str(entry).strip().lower(), 0.0
    if isinstance(entry, timedelta):
        seconds = entry.total_seconds()
    elif clock := re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}):([0-5]\d):([0-5]\d)", text):  # SLURM's
        units = zip(clock.groups("0"), _UNITS.values(), strict=True)
        seconds = sum(int(number) * unit for number, unit in units)
    elif re.fullmatch(rf"(?:{_PART}\s*){{1,4}}", text):
        seconds = sum(float(number) * _UNITS[unit[0]] for number, unit in re.findall(_PART, text))
    if seconds <= 0:
        raise ArgumentError(
            f"expected a time with its unit, such as 2h, 90m, 1h30m or 1:30:00, not {entry!r:.60}."
        )
    return seconds
