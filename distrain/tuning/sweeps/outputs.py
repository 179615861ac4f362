"""A sweep's results: best/, trials.csv and report.html."""

import csv
import io
import json
from pathlib import Path
from typing import Any

from distrain import checkpoint
from distrain.checkpoint.export import as_safetensors
from distrain.constants import CHECKPOINT_FILE
from distrain.tuning.schedule import Schedule, schedule_json
from distrain.tuning.sweeps import page, salvage
from distrain.tuning.sweeps.folder import BEST, SweepFolder
from distrain.tuning.sweeps.recorder import as_json


def write_all(folder: SweepFolder) -> None:
    source = salvage.best_file(folder)
    folder.write_text("trials.csv", _as_csv(folder))
    folder.write_text("report.html", page.render(folder.manifest, folder.history))
    if source is not None:
        _write_best(folder, source)
    elif folder.history.best is not None:
        raise salvage.no_weights(folder)


def _write_best(folder: SweepFolder, source: Path) -> None:
    state = checkpoint.read(source)
    config = json.dumps(as_json(state["origin"]["config"]), indent=2, ensure_ascii=False)
    folder.write_text("best/config.json", config + "\n")
    if source.parent != folder.path / BEST:  # as it is once trials/ has been deleted
        folder.copy(source, f"best/{CHECKPOINT_FILE}")
    with folder.replacing("best/model.safetensors") as file:
        file.write(as_safetensors(state["models"]))
    if "stages" in state:
        folder.write_text("best/schedule.json", schedule_json(Schedule.of(source)))


def _as_csv(folder: SweepFolder) -> str:
    """A row for each trial, best first, with the values and metrics of its best epoch."""
    rows = []
    for trial in folder.history.ranking():
        best = trial.best
        row = {"trial": trial.index, "status": trial.status, "epochs": trial.num_epochs}
        row |= {"best_epoch": best and best.number, folder.manifest["metric"]: best and best.value}
        row |= {f"config.{name}": value for name, value in (best or trial).values.items()}
        row |= {name: v for name, v in (best.metrics if best else {}).items() if name not in row}
        rows.append(row | {"error": trial.cause})
    names = list({name: None for row in rows for name in row})
    writer = csv.writer(text := io.StringIO())
    writer.writerow(map(_cell, names))
    writer.writerows([_cell(row.get(name)) for name in names] for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value  # or a spreadsheet would run it
