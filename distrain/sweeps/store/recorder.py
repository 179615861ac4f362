"""Write a trial's results to the journal and to TensorBoard, and read its config back."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distrain.config import Config, dotted, nested, to_storable, value_at
from distrain.fit.history import as_plain_data
from distrain.metrics.best import numbers_in
from distrain.metrics.log_buffer import Entry
from distrain.metrics.reduction import Result
from distrain.sweeps.spec import space
from distrain.sweeps.spec.file import Spec
from distrain.sweeps.spec.scores import metric_in
from distrain.sweeps.store.folder import SweepFolder
from distrain.sweeps.store.history import Values


def as_json(value: Any) -> Any:
    """The value as it comes back from a JSON file, which holds no secrets."""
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


def searched_numbers(values: Values) -> Result:
    return numbers_in(values, "config/")


def record_epoch(
    folder: SweepFolder,
    trial: int,
    epoch: int,
    metrics: Result,
    saved: str | Path,
    unread: list[str],
    is_done: bool = False,
    logs: Sequence[Entry] = (),
) -> None:
    folder.record(
        "epoch",
        trial=trial,
        epoch=epoch,
        value=metric_in(metrics, folder.manifest["metric"]),
        metrics=metrics,
        checkpoint=folder.relative(saved),
        unread=unread,
        done=is_done,
    )
    record = folder.history.epochs[-1]
    folder.log_scalars(trial, record.time, metrics | searched_numbers(record.values))
    folder.log_entries(trial, logs)
