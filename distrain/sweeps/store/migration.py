"""Resume a sweep folder from when a step was a batch. A kill on the way does no harm.

Its file's ``steps`` and ``validate_every`` go on counting batches, so that all trials are scored
at the same places. All that it logs counts updates.
"""

import contextlib
import json
from dataclasses import replace
from typing import Any

from distrain import checkpoint
from distrain.checkpoint.migration import StepNumbers
from distrain.constants import CHECKPOINT_FILE
from distrain.errors import CheckpointError
from distrain.fit.log_files import METRICS_FILE
from distrain.fit.migration import ORIGINALS
from distrain.sweeps.store import recorder
from distrain.sweeps.store.folder import BEST, JOURNAL, SweepFolder


def is_due(folder: SweepFolder, accumulate_batches: int) -> bool:
    return folder.manifest["format_version"] < 3 and accumulate_batches > 1


def step_numbers(folder: SweepFolder, accumulate_batches: int) -> StepNumbers | None:
    """None if its steps are updates, or if no training is left that has counted otherwise."""
    if not is_due(folder, accumulate_batches):
        return folder.history.length.numbers
    places = [*(trial.checkpoint for trial in folder.history.trials), BEST]
    for name in ("last.pt", *(f"{place}/{CHECKPOINT_FILE}" for place in places if place)):
        with contextlib.suppress(CheckpointError, LookupError, TypeError):
            state = checkpoint.read(folder.path / name)
            position, epochs = state["position"], state["epoch"]
            mean = round((position["global_step"] - position["batch"]) / epochs) if epochs else None
            return StepNumbers(accumulate_batches, position["batches_per_epoch"] or mean)
    return None


def renumber_results(folder: SweepFolder, numbers: StepNumbers) -> None:
    """A result that is already renumbered has a ``global_batch``, and stays as it is."""

    def renumbered(metrics: dict[str, Any]) -> dict[str, Any]:
        if (batches := metrics.get("global_batch", metrics.get("global_step"))) is None:
            return metrics
        marks = [(batches, metrics["progress"])] if "progress" in metrics else []
        step = replace(numbers, marks=marks).done_after(int(batches))
        return metrics | {"global_step": step, "global_batch": batches}

    for name in (JOURNAL, METRICS_FILE):
        rows = [json.loads(line) for line in folder.whole_lines(name).splitlines() if line.strip()]
        for row in rows:
            metrics = row["metrics"] if name == JOURNAL and "metrics" in row else row
            metrics |= renumbered(metrics)
        if rows:
            folder.write_text(name, "".join(json.dumps(row) + "\n" for row in rows))


def renumber_boards(folder: SweepFolder) -> None:
    """After the manifest is in today's format. ``fit`` sees to its own."""
    boards, kept = folder.path / "tensorboard", folder.path / ORIGINALS / "tensorboard"
    if folder.is_fit or kept.exists() or not boards.exists():
        return
    with folder.writing(ORIGINALS):
        kept.parent.mkdir(exist_ok=True)
        boards.rename(kept)
    for epoch in folder.history.epochs:
        scalars = epoch.metrics | recorder.searched_numbers(epoch.values)
        folder.log_scalars(epoch.trial, epoch.time, scalars)
