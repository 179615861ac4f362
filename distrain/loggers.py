"""Where ``fit`` sends its numbers and images: ``trainer.fit(3, loggers=[MLflowLogger()])``."""

import json
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from distrain.checkpoint.atomic import PathLike, replacing
from distrain.errors import require

__all__ = ["Logger", "MLflowLogger", "WandbLogger"]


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

    Args:
        experiment: Its name. It is created if it is missing.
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
        found = client.get_experiment_by_name(self._experiment)
        experiment = found.experiment_id if found else client.create_experiment(self._experiment)
        runs = client.search_runs([experiment], f"tags.`distrain.run_id` = '{run_id}'")
        tags = self._tags | {"distrain.run_id": run_id}
        run = runs[0] if runs else client.create_run(experiment, None, tags, self._run_name)
        self._id, self._metric_cls = run.info.run_id, Metric
        self._logged = {
            name: {metric.step for metric in client.get_metric_history(self._id, name)}
            for name in run.data.metrics
        }
        client.update_run(self._id, "RUNNING")
        for name, value in _flattened(config).items():
            if _mlflow_name(name) not in run.data.params:  # MLflow lets no parameter change
                client.log_param(self._id, _mlflow_name(name), value)
            elif _mlflow_name(name) in run.data.tags or run.data.params[_mlflow_name(name)] != str(
                value
            ):
                client.set_tag(self._id, _mlflow_name(name), value)

    def log_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        named, now_ms = {_mlflow_name(n): v for n, v in scalars.items()}, int(time.time() * 1000)
        new = [name for name in named if step not in self._logged.setdefault(name, set())]
        if new:
            metrics = [self._metric_cls(name, named[name], now_ms, step) for name in new]
            self._client.log_batch(self._id, metrics)
        for name in new:
            self._logged[name].add(step)

    def log_images(self, name: str, images: np.ndarray, step: int) -> None:
        self._client.log_image(self._id, _side_by_side(images), f"{_mlflow_name(name)}/{step}.png")

    def close(self, is_finished: bool = True) -> None:
        self._client.set_terminated(self._id, "FINISHED" if is_finished else "FAILED")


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
        purge_step: TensorBoard hides what those files hold from this step on.
    """

    def __init__(self, folder: Path, purge_step: int | None = None) -> None:
        from tensorboardX import event_file_writer, summary  # takes a while to import
        from tensorboardX.proto import event_pb2

        self._summary, self._event = summary, event_pb2.Event
        folder.mkdir(parents=True, exist_ok=True)
        # Without a suffix, two loggers that start in the same second would share a file name.
        self._writer = event_file_writer.EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        if purge_step is not None:
            start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
            self._write(purge_step, session_log=start)

    def log_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        for name, value in scalars.items():
            self._write(step, summary=self._summary.scalar(name, value))

    def log_images(self, name: str, images: np.ndarray, step: int) -> None:
        self._write(step, summary=self._summary.image(name, images, dataformats="NCHW"))

    def close(self, is_finished: bool = True) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        self._writer.write_event(self._event(wall_time=time.time(), step=step, **content))
        self._writer.flush()


def _flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in config.items():
        is_section = isinstance(value, Mapping)
        flat |= _flattened(value, f"{prefix}{name}.") if is_section else {f"{prefix}{name}": value}
    return flat


def _mlflow_name(name: str) -> str:
    return re.sub(r"[^\w\-./ ]", "_", name.removeprefix("*"))


def _side_by_side(images: np.ndarray) -> np.ndarray:
    """One image of shape H x (N * W) x 3."""
    return np.concatenate(list(images.transpose(0, 2, 3, 1)), axis=1)
