"""Write a trial's results to the journal and to TensorBoard, and read its config back."""

from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from distrain.config import Config, dotted, nested, to_storable, value_at
from distrain.fit.history import as_plain_data
from distrain.metrics.best import unknown_metric
from distrain.metrics.meters import to_plain
from distrain.metrics.reduction import Result
from distrain.tuning.sweeps import space
from distrain.tuning.sweeps.folder import SweepFolder
from distrain.tuning.sweeps.history import Values
from distrain.tuning.sweeps.spec import Spec


def numbers_in(result: Mapping[str, Any], prefix: str = "") -> Result:
    """The numbers in a result. A nested one is named ``outer/inner``."""
    found: Result = {}
    for name, value in to_plain(dict(result)).items():
        if isinstance(value, Mapping):
            found |= numbers_in(value, f"{prefix}{name}/")
        elif isinstance(value, Real) and not isinstance(value, bool):
            found[f"{prefix}{name}"] = value
    return found


def metric_in(metrics: Result, metric: str) -> float:
    names = [metric] if metric in metrics else [n for n in metrics if n.lower() == metric.lower()]
    if not names:
        raise unknown_metric(metric, metrics)
    return float(metrics[names[0]])


def as_json(value: Any) -> Any:
    """The value as it comes back from a JSON file."""
    return as_plain_data(to_storable(value))


def values_of(spec: Spec, config: Config) -> Values:
    return {dotted(key): as_json(value_at(config, key)) for key in spec.space}


def config_from(spec: Spec, values: Values, drawn: Config) -> Config:
    """Undo ``values_of``. What JSON cannot hold is looked up among the space's options."""
    found = {}
    for key, domain in spec.space.items():
        stored, offered = values[dotted(key)], [value_at(drawn, key), *space.options_of(domain)]
        found[key] = next((v for v in offered if repr(as_json(v)) == repr(stored)), stored)
    return nested(found)


def record_epoch(
    folder: SweepFolder,
    trial: int,
    epoch: int,
    metrics: Result,
    saved: str | Path,
    unread: list[str],
) -> None:
    folder.record(
        "epoch",
        trial=trial,
        epoch=epoch,
        value=metric_in(metrics, folder.manifest["metric"]),
        metrics=metrics,
        checkpoint=folder.relative(saved),
        unread=unread,
    )
    searched = numbers_in(folder.history.trials[trial].values, "config/")
    folder.log_scalars(trial, epoch, metrics | searched)
