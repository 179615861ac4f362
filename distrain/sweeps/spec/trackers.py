"""A sweep's ``loggers``: a run in MLflow or Weights & Biases for each trial."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from operator import methodcaller
from typing import Any

import numpy as np

from distrain.config import Config, to_storable
from distrain.errors import ArgumentError, require
from distrain.fit.run_logs import BackgroundLogger
from distrain.loggers import Logger, MLflowLogger, WandbLogger
from distrain.metrics.log_buffer import Entry
from distrain.sweeps.spec.entries import as_mapping, check_keys, located, one_of

Tracker = dict[str, Any] | Logger  # a `kind` with its `options`, or a logger to copy for each trial

_KINDS: dict[str, Any] = {"mlflow": MLflowLogger, "wandb": WandbLogger}


def parse(entry: Any) -> list[Tracker]:
    """From ``mlflow``, ``{name: mlflow, ...}``, ``{mlflow: {...}}`` or a list of those."""
    if isinstance(entry, list | tuple):
        return [tracker for item in entry for tracker in parse(item)]
    if entry is None or isinstance(entry, Logger):
        return [entry] if entry else []
    if not isinstance(entry, Mapping):
        return [_checked(entry, {})]
    if "name" in entry:
        return [_checked(entry["name"], {k: v for k, v in entry.items() if k != "name"})]
    check_keys(entry, ["name", *_KINDS])
    return [_checked(name, options) for name, options in entry.items()]


def build(tracker: Tracker, sweep: str, trial: int | None = None) -> Logger:
    """The logger of one trial, or without ``trial`` of a single run."""
    if isinstance(tracker, Logger):
        return copy.deepcopy(tracker)
    options = dict(tracker["options"])
    key = "run_name" if tracker["kind"] == "mlflow" else "name"
    options[key] = f"{options.get(key, sweep)}{'' if trial is None else f' trial {trial}'}"
    if tracker["kind"] == "mlflow":
        options["tags"] = {"distrain.sweep": sweep} | (options.get("tags") or {})
    else:
        options.setdefault("group", sweep)
    logger: Logger = _KINDS[tracker["kind"]](**options)
    return logger


class TrialRuns:
    """Owns each trial's open loggers.

    All trials share one thread for each tracker, so that they do not race to create its experiment.
    """

    def __init__(self, trackers: Sequence[Tracker], sweep: str, run_id: str) -> None:
        self._trackers, self._sweep, self._run_id = trackers, sweep, run_id
        self._threads = [BackgroundLogger(build(tracker, sweep)) for tracker in trackers]
        self._open: dict[int, list[Logger]] = {}

    def open(self, trial: int, config: Config) -> bool:
        """Whether its runs have been opened just now."""
        if trial in self._open or not self._trackers:
            return False
        self._open[trial] = [build(tracker, self._sweep, trial) for tracker in self._trackers]
        self._send(trial, methodcaller("open", f"{self._run_id}-{trial}", to_storable(config)))
        return True

    def log_scalars(self, trial: int, scalars: Mapping[str, float], step: int) -> None:
        self._send(trial, methodcaller("log_scalars", dict(scalars), step))

    def log_entries(self, trial: int, entries: Sequence[Entry]) -> None:
        by_step: dict[int, dict[str, float]] = {}
        for name, step, value in entries:
            if isinstance(value, np.ndarray):
                self._send(trial, methodcaller("log_images", name, value, step))
            else:
                by_step.setdefault(step, {})[name] = value
        for step, scalars in sorted(by_step.items()):
            self.log_scalars(trial, scalars, step)

    def end(self, trial: int, is_finished: bool) -> None:
        self._send(trial, methodcaller("close", is_finished))
        self._open.pop(trial, None)

    def close(self) -> None:
        for trial in list(self._open):
            self.end(trial, is_finished=False)
        for thread in self._threads:
            thread.wait()

    def _send(self, trial: int, call: Callable[[Logger], Any]) -> None:
        for thread, logger in zip(self._threads, self._open.get(trial, ()), strict=False):
            thread.submit(lambda _, logger=logger: call(logger))  # type: ignore[misc]


def _checked(name: Any, given: Any) -> Tracker:
    kind = one_of(name, _KINDS)
    require(kind, kind, extra=kind)
    with located(kind):
        options = as_mapping(given)
        if kind == "mlflow":
            check_keys(options, list(inspect.signature(MLflowLogger).parameters))
            for key, value in options.items():
                if not isinstance(value, Mapping if key == "tags" else str):
                    expected = "keys with values" if key == "tags" else "text"
                    raise ArgumentError(f"{key}: expected {expected}, not {value!r:.60}.")
            if "tags" in options:
                options["tags"] = {str(key): str(tag) for key, tag in options["tags"].items()}
        elif options:
            import wandb

            if "id" in options:
                raise ArgumentError("id: each trial has a run of its own, so it cannot be set.")
            check_keys(options, list(inspect.signature(wandb.init).parameters))
    return {"kind": kind, "options": options}
