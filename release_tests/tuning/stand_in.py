"""Tune starts an actor for each search, and to import torch there takes as long as the search.

So Tune gets a stand-in that imports none, and one lasting actor holds the real trainable.
"""

import os
from collections.abc import Callable
from typing import Any

import ray
from ray import tune


class Host:
    """Owns the trainable of the current search."""

    _trainable: Any = None

    def prepare(self, create: Callable[[], Any]) -> None:
        self._class = create()

    def build(self, config: dict[str, Any]) -> None:
        if self._trainable is not None:
            self._trainable.stop()
        self._trainable = self._class(config)
        os.rmdir(self._trainable.logdir)  # outside an experiment, Tune makes it in the home folder

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._trainable, method)(*args)


class StandIn(tune.Trainable):
    """Only one may live at a time. The benchmark's Ray has one CPU, which sees to that."""

    def setup(self, config: dict[str, Any], **parameters: Any) -> None:
        self._host = parameters["host"]
        ray.get(self._host.build.remote(config))

    def step(self) -> Any:
        return self._call("step")

    def save_checkpoint(self, folder: str) -> None:
        self._call("save_checkpoint", folder)

    def load_checkpoint(self, folder: Any) -> None:
        self._call("load_checkpoint", folder)

    def reset_config(self, config: dict[str, Any]) -> Any:
        return self._call("reset_config", config)

    def _call(self, method: str, *args: Any) -> Any:
        return ray.get(self._host.call.remote(method, *args))
