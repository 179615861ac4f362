"""Write a trial's results to the journal and to TensorBoard, and read its config back."""

import struct
import time
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c
from tensorboardX.summary import scalar

from distrain.config import Config, dotted, nested, to_storable, value_at
from distrain.fit.run_folder import as_plain_data
from distrain.metrics.best import unknown_metric
from distrain.metrics.meters import to_plain
from distrain.metrics.reduction import Result
from distrain.tuning.sweeps import space
from distrain.tuning.sweeps.folder import SweepFolder
from distrain.tuning.sweeps.history import Values
from distrain.tuning.sweeps.spec import Spec


def numbers_in(result: Mapping[str, Any], prefix: str = "") -> Result:
    """A nested metric is named ``outer/inner``."""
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
    """What a value reads back as from the folder."""
    return as_plain_data(to_storable(value))


def values_of(spec: Spec, config: Config) -> Values:
    return {dotted(key): as_json(value_at(config, key)) for key in spec.space}


def config_from(spec: Spec, values: Values, drawn: Config) -> Config:
    """A tuple, a class or a function is found again among what the space offers."""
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
    _log(folder.path / "tensorboard" / f"trial-{trial}", epoch, metrics | searched)


def _log(directory: Path, epoch: int, scalars: Result) -> None:
    """Appends and closes, since a writer for each of many trials would hold a thread and a file."""
    directory.mkdir(parents=True, exist_ok=True)
    records = bytearray()
    path = directory / "events.out.tfevents.0.distrain"
    events = [] if path.exists() else [Event(wall_time=time.time(), file_version="brain.Event:2")]
    events += [
        Event(wall_time=time.time(), step=epoch, summary=scalar(name, value))
        for name, value in scalars.items()
    ]
    for event in events:
        data = event.SerializeToString()
        length = struct.pack("<Q", len(data))
        for part in (length, data):
            records += part + struct.pack("<I", masked_crc32c(part))
    with path.open("ab") as file:
        file.write(records)
