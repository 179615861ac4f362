"""Where ``fit`` sends its numbers and images: ``trainer.fit(3, loggers=[MLflowLogger()])``."""

import hashlib
import itertools
import json
import posixpath
import re
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from distrain.checkpoint.atomic import PathLike, replacing
from distrain.errors import require

__all__ = ["Logger", "MLflowLogger", "WandbLogger"]

_MAX_NAME, _MAX_PARAMETER, _MAX_TAG = 250, 6000, 8000  # MLflow's limits


class Logger:
    """The base of ``fit``'s loggers. Override what you need.

    The methods run in order, in a thread of their own on the driver. What they raise becomes one
    warning, and never ends training.
    """

    def open(self, run_id: str, config: Mapping[str, Any]) -> None:
        """Called first.

        Args:
            run_id: It is the same each time that a run is resumed.
            config: The trainer's, as plain data, with ``"<secret>"`` for each credential.
        """

    def log_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        """Log numbers by name. A resumed run sends earlier steps again, which may be skipped."""

    def log_images(self, name: str, images: np.ndarray, step: int) -> None:
        """Log bytes of shape N x 3 x H x W."""

    def close(self, is_finished: bool = True) -> None:
        """Called last. ``is_finished`` is False if the fit has raised or was interrupted."""


class MLflowLogger(Logger):
    """Logs to one MLflow run, which a resumed fit finds again by its tag ``distrain.run_id``.

    MLflow lets no parameter change, so a value that differs on resuming becomes a tag. Names are
    changed where MLflow would refuse them, and values are cut at 6,000 characters.

    Args:
        experiment: Its name. It is created if it is missing. A deleted one stays deleted and keeps
            its name, so the runs then go to ``"NAME (2)"``.
        run_name: Left out, MLflow makes one up.
        tracking_uri: Left out, MLflow's own default, which follows ``MLFLOW_TRACKING_URI``.
        tags: For the run.
    """

    def __init__(
        self,
        experiment: str = "distrain",
        *,
        run_name: str | None = None,
        tracking_uri: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        require("mlflow", "MLflowLogger", extra="mlflow")
        self._experiment, self._run_name = experiment, run_name
        self._tracking_uri, self._tags = tracking_uri, dict(tags or {})

    def open(self, run_id: str, config: Mapping[str, Any]) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Metric

        client = self._client = MlflowClient(self._tracking_uri)
        experiment = self._live_experiment()
        runs = client.search_runs([experiment], f"tags.`distrain.run_id` = '{run_id}'")
        tags = {_mlflow_name(name): _cut(tag, _MAX_TAG) for name, tag in self._tags.items()}
        run_name = self._run_name and _cut(self._run_name, _MAX_NAME)
        tags["distrain.run_id"] = run_id
        run = runs[0] if runs else client.create_run(experiment, None, tags, run_name)
        self._id, self._metric_cls = run.info.run_id, Metric
        self._names = _MLflowNames()
        self._logged = {
            name: {metric.step for metric in client.get_metric_history(self._id, name)}
            for name in run.data.metrics
        }
        client.update_run(self._id, "RUNNING")
        names, stored, calls = _MLflowNames(), run.data.params, []
        values = _flattened(config)
        for key, name in names.of(values).items():
            text = _cut(values[key], _MAX_PARAMETER)
            if name not in stored:
                calls.append(partial(client.log_param, self._id, name, text))
            elif name in run.data.tags or stored[name] != text:  # MLflow lets no parameter change
                calls.append(partial(client.set_tag, self._id, name, text))
        _call_each(calls)

    def log_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        named = {name: float(scalars[key]) for key, name in self._names.of(scalars).items()}
        now_ms = int(time.time() * 1000)

        def send(names: list[str]) -> None:
            metrics = [self._metric_cls(name, named[name], now_ms, step) for name in names]
            self._client.log_batch(self._id, metrics)
            for name in names:
                self._logged[name].add(step)

        if new := [name for name in named if step not in self._logged.setdefault(name, set())]:
            try:
                send(new)
            except Exception as error:  # a store may have rules of its own, and refuses all for one
                if len(new) == 1 or not _is_refusal(error):
                    raise
                _call_each([partial(send, [name]) for name in new])

    def log_images(self, name: str, images: np.ndarray, step: int) -> None:
        self._client.log_image(
            self._id, _side_by_side(images), f"{self._names.of([name])[name]}/{step}.png"
        )

    def close(self, is_finished: bool = True) -> None:
        self._client.set_terminated(self._id, "FINISHED" if is_finished else "FAILED")

    def _live_experiment(self) -> str:
        name = self._experiment
        for number in itertools.count(2):
            found = self._client.get_experiment_by_name(name)
            if found is None or found.lifecycle_stage == "active":
                break
            name = f"{self._experiment} ({number})"
        return str(found.experiment_id if found else self._client.create_experiment(name))


class _MLflowNames:
    """Owns the name that each key has in MLflow. Keys that would share one are kept apart."""

    def __init__(self) -> None:
        self._keys: dict[str, str] = {}  # by name

    def of(self, keys: Iterable[str]) -> dict[str, str]:
        names = {}
        for key in sorted(keys, key=lambda key: _mlflow_name(key) != key):  # plain ones go first
            name = _mlflow_name(key)
            names[key] = name if self._keys.setdefault(name, key) == key else _marked(name, key)
        return names


class WandbLogger(Logger):
    """Logs to one Weights & Biases run, whose id is the fit's. Charts go by ``global_step``.

    Args:
        project: Its name.
        dir: Where wandb keeps its files. A record of the steps that were sent lies beside them.
        **options: Further keywords for ``wandb.init``, such as ``name`` or ``mode="offline"``.
    """

    def __init__(self, project: str = "distrain", *, dir: PathLike = ".", **options: Any) -> None:
        require("wandb", "WandbLogger", extra="wandb")
        self._folder = Path(dir).expanduser().absolute()
        self._options: dict[str, Any] = {
            "project": project,
            "dir": self._folder,
            "resume": "allow",
        } | options

    def open(self, run_id: str, config: Mapping[str, Any]) -> None:
        import wandb

        self._folder.mkdir(parents=True, exist_ok=True)
        defaults: dict[str, Any] = {"id": run_id, "config": dict(config), "reinit": "create_new"}
        self._run, self._image_cls = wandb.init(**defaults | self._options), wandb.Image
        self._run.define_metric("*", step_metric="global_step")
        # An offline run cannot be asked what it holds, and another machine lacks the record.
        self._record = self._folder / "wandb" / f"distrain-{self._run.id}.json"
        has_record = self._record.exists()
        self._last_steps = json.loads(self._record.read_bytes()) if has_record else {}
        self._resumed_at = -1 if has_record else self._run.summary.get("global_step", -1)

    def log_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        self._log(scalars, step)

    def log_images(self, name: str, images: np.ndarray, step: int) -> None:
        self._log({name: self._image_cls(_side_by_side(images))}, step)

    def close(self, is_finished: bool = True) -> None:
        self._run.finish(exit_code=0 if is_finished else 1)

    def _log(self, values: Mapping[str, Any], step: int) -> None:
        new = {n: v for n, v in values.items() if step > self._last_steps.get(n, self._resumed_at)}
        if new:
            self._run.log(new | {"global_step": step})
            self._last_steps |= dict.fromkeys(new, step)
            with replacing(self._record) as file:
                file.write(json.dumps(self._last_steps).encode())


class TensorBoardLogger(Logger):
    """Owns one new event file in ``folder``.

    It writes in the caller's thread, so a full disk raises. ``SummaryWriter`` would lose its
    background thread to that error, and then block for ever.

    Args:
        folder: It is made if it is missing, and may hold the files of earlier loggers.
    """

    def __init__(self, folder: Path) -> None:
        from tensorboardX import summary  # takes a while to import
        from tensorboardX.proto import event_pb2

        self._summary, self._event = summary, event_pb2.Event
        self._writer = self._new_writer(folder)

    def log_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        for name, value in scalars.items():
            self._write(step, summary=self._summary.scalar(name, value))

    def log_images(self, name: str, images: np.ndarray, step: int) -> None:
        self._write(step, summary=self._summary.image(name, images, dataformats="NCHW"))

    def close(self, is_finished: bool = True) -> None:
        self._writer.close()

    def _new_writer(self, folder: Path) -> Any:
        from tensorboardX.event_file_writer import EventsWriter

        folder.mkdir(parents=True, exist_ok=True)
        # Without a suffix, two loggers that start in the same second would share a file name.
        return EventsWriter(str(folder / "events"), f".{time.time_ns()}")

    def _write(self, step: int, **content: Any) -> None:
        self._writer.write_event(self._event(wall_time=time.time(), step=step, **content))
        self._writer.flush()


def _flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in config.items():
        is_section = isinstance(value, Mapping)
        flat |= _flattened(value, f"{prefix}{name}.") if is_section else {f"{prefix}{name}": value}
    return flat


def _mlflow_name(key: str) -> str:
    """MLflow takes only short names that are also plain relative paths."""
    name = re.sub(r"[^\w\-./ ]", "_", key.removeprefix("*"))
    if name != posixpath.normpath(name) or name == "." or name.startswith(("..", "/")):
        name = "/".join(re.sub(r"^\.+|^$", "_", part) for part in name.split("/"))
    return name if len(name) <= _MAX_NAME else _marked(name, key)


def _marked(name: str, key: str) -> str:
    digest = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()[:8]
    return f"{name[: _MAX_NAME - 9]}-{digest}"


def _cut(value: Any, limit: int) -> str:
    """As text that a database can hold."""
    return str(value).encode(errors="backslashreplace").decode().replace("\0", "\\0")[:limit]


def _is_refusal(error: Exception) -> bool:
    """Whether it is about what was sent. After any other error, the next call would wait too."""
    return getattr(error, "error_code", None) in ("INVALID_PARAMETER_VALUE", "BAD_REQUEST")


def _call_each(calls: Iterable[Callable[[], Any]]) -> None:
    """A refusal is raised only once the other calls are made."""
    refusals = []
    for call in calls:
        try:
            call()
        except Exception as error:
            if not _is_refusal(error):
                raise
            refusals.append(error)
    if refusals:
        raise refusals[0]


def _side_by_side(images: np.ndarray) -> np.ndarray:
    """One image of shape H x (N * W) x 3."""
    return np.concatenate(list(images.transpose(0, 2, 3, 1)), axis=1)
