"""A sweep's results: best/, trials.csv and report.html."""

import csv
import io
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from distrain import checkpoint
from distrain.checkpoint.export import as_safetensors, export, saves_itself
from distrain.checkpoint.folder import are_same
from distrain.checkpoint.format import State
from distrain.constants import CHECKPOINT_FILE
from distrain.errors import RunError
from distrain.sweeps.report import best_model, page, table
from distrain.sweeps.store import salvage
from distrain.sweeps.store.folder import BEST, PRETRAINED, SweepFolder
from distrain.sweeps.store.recorder import as_json
from distrain.tuning.schedule import Schedule, schedule_json

Keywords = dict[str, Any] | None  # the trainer's, or None if no creator may run

_WEIGHTS = f"{BEST}/model.safetensors"


def write_all(folder: SweepFolder, keywords: Keywords) -> list[str]:
    """Returns a warning for each file that it could not make."""
    source = salvage.best_file(folder)
    write_report(folder)
    if source is not None:
        return write_best(folder, source, keywords)
    if folder.history.best is not None:
        raise salvage.no_weights(folder)
    return []


def write_report(folder: SweepFolder) -> None:
    rows = list(_rows(folder))
    names = list(dict.fromkeys(name for row in rows for name in row))
    folder.write_text("trials.csv", as_csv(names, rows))
    folder.write_text("report.html", page.render(folder))


def write_best(folder: SweepFolder, source: Path, keywords: Keywords) -> list[str]:
    state, target = checkpoint.read(source), folder.path / BEST / CHECKPOINT_FILE
    config = json.dumps(as_json(state["origin"]["config"]), indent=2, ensure_ascii=False)
    folder.write_text("best/config.json", config + "\n")
    if not are_same(str(source), str(target)):
        # These are an earlier best's.
        shutil.rmtree(folder.path / PRETRAINED, ignore_errors=True)
        with folder.writing(_WEIGHTS):
            (folder.path / _WEIGHTS).unlink(missing_ok=True)
        folder.copy(source, f"best/{CHECKPOINT_FILE}")
    if "stages" in state:
        folder.write_text("best/schedule.json", schedule_json(Schedule.of(source)))
    return _write_weights(folder, state, keywords)


def _write_weights(folder: SweepFolder, state: State, keywords: Keywords) -> list[str]:
    """A file is written whole or not at all. Only the creator has the weights that are frozen."""
    is_partial = best_model.lacks_frozen(state)
    wanted = [PRETRAINED] * folder.history.has_save_pretrained
    if not (is_partial and wanted):  # or the frozen weights would lie beside a small adapter
        wanted.insert(0, _WEIGHTS)

    def missing() -> list[str]:
        return [name for name in wanted if not (folder.path / name).exists()]

    reason = f"That needs model_creator: load {BEST}/{CHECKPOINT_FILE} in a trainer, and export."
    try:
        if not is_partial:
            _write_safetensors(folder, best_model.scored_weights(state))
        if missing() and keywords is not None:
            models = best_model.rebuilt(keywords, state)
            if not saves_itself(models):
                if is_partial:
                    _write_safetensors(folder, [model.state_dict() for model in models])
                return []
            if PRETRAINED in missing():
                with tempfile.TemporaryDirectory(dir=folder.path / BEST, prefix=".") as staging:
                    export(models, f"{staging}/whole", best_model.preprocessors(keywords, state))
                    os.rename(f"{staging}/whole", folder.path / PRETRAINED)
    except RunError:  # the disk is full
        raise
    except Exception as error:  # the user's code runs here, and the other results are whole
        reason = f"{type(error).__name__}: {error}"
    return [f"{name} is not written. {reason}" for name in missing()]


def _write_safetensors(folder: SweepFolder, weights: best_model.Weights) -> None:
    with folder.replacing(_WEIGHTS) as file:
        file.write(as_safetensors(weights))


def as_csv(names: list[str], rows: Iterable[Mapping[str, Any]]) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(map(_cell, names))
    writer.writerows([_cell(row.get(name)) for name in names] for row in rows)
    return text.getvalue()


def _rows(folder: SweepFolder) -> Iterable[dict[str, Any]]:
    """One for each trial, best first, with the values and metrics of the epoch that ranks it."""
    history, length, metric = folder.history, folder.history.length, folder.manifest["metric"]
    for trial in history.ranking():
        best = history.ranked_epoch(trial)
        row: dict[str, Any] = {
            "trial": trial.index,
            "status": trial.status,
            f"{length.unit}s": length.time_of(trial.num_epochs),
            f"best_{length.unit}": best and best.time,
            metric: best and best.value,
        }
        if len(history.repeats) > 1:
            mean, spread = table.mean_and_spread(history.configs[trial.config])
            row |= {"config": trial.config, f"mean_{metric}": mean, "spread": spread}
        row |= {f"repeat.{name}": value for name, value in history.repeats[trial.repeat].items()}
        row |= {f"config.{name}": value for name, value in (best or trial).values.items()}
        row |= {name: v for name, v in (best.metrics if best else {}).items() if name not in row}
        yield row | {"error": trial.cause}


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value  # or a spreadsheet would run it
