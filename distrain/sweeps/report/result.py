"""What ``sweep`` and ``report`` return."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from distrain.config import Config
from distrain.constants import CHECKPOINT_FILE
from distrain.errors import RunError
from distrain.metrics.reduction import Result
from distrain.sweeps.report import certainty
from distrain.sweeps.store.folder import SweepFolder


@dataclass(frozen=True)
class SweepResult:
    """The best epoch of any trial in a sweep. With ``repeat``, the last repeat's at the best mean.

    Attributes:
        folder: The sweep's folder.
        config: That epoch's whole config, as best/config.json holds it.
        value: Its value of the sweep's metric. With ``repeat``, the mean.
        metrics: All its numbers, with ``global_step``.
        trial: The trial's index, from 0.
        epoch: The epoch's number, from 1. In a sweep that counts steps, the validation's.
        failures: The cause of each failed trial, by index.
        spread: The standard deviation over the repeats, or None if the value is of one run.
        rivals: The searched values of each config that the repeats cannot tell from the winner.
        test_metrics: Its numbers on the data of ``test_creator``, such as ``test_loss``.
    """

    folder: Path
    config: Config
    value: float
    metrics: Result
    trial: int
    epoch: int
    failures: dict[int, str]
    spread: float | None = None
    rivals: list[dict[str, Any]] = field(default_factory=list)
    test_metrics: Result | None = None

    @property
    def checkpoint(self) -> Path:
        """That epoch's checkpoint, for ``TorchTrainer.load``."""
        return self.folder / "best" / CHECKPOINT_FILE


def result_of(folder: SweepFolder) -> SweepResult:
    history = folder.history
    failures = {t.index: t.cause for t in history.trials if t.status == "failed"}
    if failures and len({history.trials[index].config for index in failures}) == len(
        history.configs
    ):
        what = "trials" if len(failures) == len(history.trials) else "configs"
        raise RunError(
            f"All {what} in {folder.path} have failed. The first: {failures[min(failures)]}"
        )
    if (winner := history.winner) is None and history.is_out_of_time:
        raise RunError("time_limit has ended the sweep before any config had a score. Raise it.")
    if winner is None:
        raise RunError(f"No trial in {folder.path} has a finite {folder.manifest['metric']}.")
    best = winner.epoch
    return SweepResult(
        folder=folder.path,
        config=json.loads((folder.path / "best/config.json").read_bytes()),
        value=winner.value,
        metrics=best.metrics,
        trial=best.trial,
        epoch=best.number if history.length.validate_every else best.time,
        failures=failures,
        spread=certainty.spread_of(winner),
        rivals=[config.values for config in certainty.rivals_of(history)],
        test_metrics=history.test_metrics,
    )
