"""A sweep's report and best/ folder, for an experiment that ``tune.run`` or a Tuner has run."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow.fs
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.utils import flatten_dict

from distrain.checkpoint import PathLike
from distrain.constants import CHECKPOINT_FILE
from distrain.errors import ArgumentError, CheckpointError, RunError
from distrain.metrics.best import check_mode, numbers_in, required_mode, sort_key
from distrain.metrics.reduction import Result
from distrain.sweeps.report import outputs, table
from distrain.sweeps.report.result import SweepResult, result_of
from distrain.sweeps.spec.file import checked_columns
from distrain.sweeps.spec.length import Length
from distrain.sweeps.spec.scores import metric_in
from distrain.sweeps.store.folder import SweepFolder
from distrain.sweeps.store.history import SweepHistory, Values
from distrain.sweeps.store.recorder import as_json
from distrain.tuning import _tune_internals
from distrain.tuning._tune_internals import CheckpointRegistry
from distrain.tuning.trainable import COPIED_FROM, RESTART, WRITTEN_CONFIG
from distrain.tuning.trial_checkpoints import results_of

_NOT_METRICS = ("config", WRITTEN_CONFIG, RESTART, "pid", "timestamp")
_LOG_SPAN = 20  # positive values that lie this factor apart get a logarithmic axis


def report(
    analysis: tune.ExperimentAnalysis | tune.ResultGrid,
    out: PathLike | None = None,
    *,
    metric: str | None = None,
    mode: str | None = None,
    columns: list[str] | None = None,
    model_creator: Callable[..., Any] | None = None,
) -> SweepResult:
    """Write report.html, trials.csv and best/ as a sweep does, and return the best result.

    The best is that of any iteration whose checkpoint Tune has kept.

    Args:
        analysis: What ``tune.run`` or ``Tuner.fit`` has returned, for ``as_trainable``'s trials.
        out: A local folder. Left out: the experiment's own.
        metric: Left out: the experiment's, or else ``val_loss``.
        mode: ``"min"`` or ``"max"``. Left out: the experiment's, or else by the metric's name.
        columns: More metrics for the table and the charts.
        model_creator: For a model with ``save_pretrained``, to write best/pretrained/ too.

    Example::

        best = report(tune.run(trainable, config=space, ...))
    """
    if not isinstance(analysis, tune.ExperimentAnalysis | tune.ResultGrid):
        raise ArgumentError(
            f"report takes what tune.run or Tuner.fit returns, not {type(analysis).__name__}."
        )
    analysis = _tune_internals.analysis_of(analysis)
    trials: list[Trial] = analysis.trials
    metric, mode = _goal(analysis, metric, mode)
    results = [results_of(trial) for trial in trials]
    if not any(results):
        raise RunError("No trial of the experiment has a result.")
    folder = _folder(analysis, out)
    space = _space_of(trials, results)
    folder.history = _history(trials, results, space, metric, mode)
    folder.history.has_save_pretrained = model_creator is not None
    folder.manifest = {
        "command": "tune",
        "name": Path(analysis.experiment_path).name,
        "space": space,
        "scheduler": {
            "name": "population based" if folder.history.num_exploits else "not recorded"
        },
        "searcher": None,
        "metric": metric,
        "mode": mode,
        "seed": None,
        "columns": [name for name in checked_columns(columns or []) if name != metric],
    }
    saved = _best_kept(trials, folder.history, mode)
    outputs.write_report(folder)
    if saved is None:
        raise CheckpointError(
            f"{folder.path / 'report.html'} is written, but no result with a finite {metric} has "
            "a checkpoint for best/. Run the experiment with checkpoint_at_end=True."
        )
    keywords: outputs.Keywords = None
    if model_creator is not None:  # the trainer's keywords need the other two
        keywords = dict.fromkeys(("data_creator", "optimizer_creator"), lambda *_: None)
        keywords["model_creator"] = model_creator
    with saved.as_directory() as place:
        warnings = outputs.write_best(folder, Path(place, CHECKPOINT_FILE), keywords)
    table.ProgressTable(folder, table.TimeLeft()).show_results(warnings)
    return result_of(folder)


def _goal(analysis: Any, metric: str | None, mode: str | None) -> tuple[str, str]:
    metric = metric or analysis.default_metric or "val_loss"
    own = analysis.default_mode if metric == analysis.default_metric else None
    mode = mode or own or required_mode(metric)
    check_mode(mode)
    return metric, mode


def _folder(analysis: tune.ExperimentAnalysis, out: PathLike | None) -> SweepFolder:
    filesystem = CheckpointRegistry(analysis.trials[0]).filesystem
    if out is None and not isinstance(filesystem, pyarrow.fs.LocalFileSystem):
        raise ArgumentError("The experiment is not on a local disk. Give a local folder as out.")
    folder = SweepFolder(analysis.experiment_path if out is None else out)
    if folder.holds_run:
        raise ArgumentError(f"{folder.path} holds a sweep, whose results it would replace.")
    return folder


def _flat(config: dict[str, Any]) -> Values:
    """As result.json has it, where an object is its description."""
    return dict(flatten_dict(as_json(config), delimiter="."))


def _space_of(trials: list[Trial], results: list[list[Result]]) -> list[dict[str, Any]]:
    """Tune keeps no search space, so this describes the keys that were drawn or that differ."""
    configs = [_flat(result["config"]) for own in results for result in own]
    drawn = {name.replace("/", ".") for trial in trials for name in trial.evaluated_params}
    space = []
    for name in dict.fromkeys(name for config in configs for name in config):
        values = [config.get(name) for config in configs]
        are_numbers = all(type(value) in (int, float) for value in values)
        differ = len({repr(v) for v in values if not isinstance(v, str) or "<" not in v}) > 1
        if name in drawn or differ:
            is_log = are_numbers and min(values) > 0 and max(values) >= _LOG_SPAN * min(values)  # type: ignore[type-var, operator]
            space.append({"name": name, "is_log": is_log})
    return space


def _history(
    trials: list[Trial], results: list[list[Result]], space: list[Any], metric: str, mode: str
) -> SweepHistory:
    def values_of(config: dict[str, Any]) -> Values:
        flat = _flat(config)
        return {facts["name"]: flat.get(facts["name"]) for facts in space}

    everything = [result for own in results for result in own]
    total = max(result["training_iteration"] for result in everything)
    are_epochs = all(r.get("progress") == r["training_iteration"] for r in everything)
    history = SweepHistory(mode, Length((total,), own_unit=None if are_epochs else "iteration"), 0)
    first = [own[0]["config"] if own else t.config for t, own in zip(trials, results, strict=True)]
    history.add({"event": "trials", "values": list(map(values_of, first))})
    indices = {trial.trial_id: index for index, trial in enumerate(trials)}
    for index, result in _in_order(results):
        number, known = result["training_iteration"], history.trials[index]
        values, donor = values_of(result["config"]), indices.get(result.get(COPIED_FROM))
        if donor is not None or result.get(RESTART) is not None:
            facts = {"values": values, "checkpoint": None, "restart": result.get(RESTART)}
            facts |= {"donor": index if donor is None else donor, "epoch": number - 1}
            history.add({"event": "exploit", "trial": index, **facts})
        known.values = values
        metrics = numbers_in({k: v for k, v in result.items() if k not in _NOT_METRICS})
        metrics.setdefault("seconds", result.get("time_this_iter_s", 0))
        facts = {"epoch": number, "metrics": metrics, "checkpoint": _label(index, result)}
        facts |= {"value": _value(result, metrics, metric), "unread": []}
        history.add({"event": "epoch", "trial": index, **facts})
    for index, trial in enumerate(trials):
        if trial.status == Trial.ERROR:
            history.add(
                {"event": "error", "trial": index, "cause": _tune_internals.cause_of(trial)}
            )
        elif trial.status == Trial.TERMINATED:
            history.add({"event": "stop", "trial": index})
    return history


def _label(index: int | None, result: Result) -> str:
    """With the time, since asynchronous PBT may send a trial back to an earlier iteration."""
    return f"{index}/{result.get('training_iteration')}/{result.get('timestamp')}"


def _value(result: Result, metrics: Result, metric: str) -> float:
    return math.nan if result.get(metric, 0) is None else metric_in(metrics, metric)


def _in_order(results: list[list[Result]]) -> Iterator[tuple[int, Result]]:
    """Each trial's in its own order, and a donor's result before that of its recipient."""
    queues = {index: list(own) for index, own in enumerate(results) if own}
    while queues:
        index = min(queues, key=lambda index: queues[index][0]["training_iteration"])
        yield index, queues[index].pop(0)
        if not queues[index]:
            del queues[index]


def _best_kept(trials: list[Trial], history: SweepHistory, mode: str) -> Any:
    """The best checkpoint that is still there. If a better result has none, the history is told."""
    indices = {trial.trial_id: index for index, trial in enumerate(trials)}
    kept = {}
    for registry in map(CheckpointRegistry, trials):
        for saved in registry.all:
            info = registry.filesystem.get_file_info(f"{saved.checkpoint.path}/{CHECKPOINT_FILE}")
            if info.type != pyarrow.fs.FileType.NotFound:
                index = indices.get(saved.metrics.get("trial_id"))
                kept[_label(index, saved.metrics)] = saved.checkpoint
    epochs = {epoch.checkpoint: epoch for epoch in history.epochs if epoch.checkpoint in kept}
    scored = [epoch for epoch in epochs.values() if math.isfinite(epoch.value)]
    best = min(scored, key=lambda epoch: sort_key(epoch.value, mode), default=None)
    if best is not None and history.best is not None and best is not history.best:
        if best.value != history.best.value:
            history.notes.append(
                f"Trial {history.best.trial} reached {history.best.value:.6g} at "
                f"{history.length.unit} {history.best.time}, but Tune has kept no checkpoint of "
                "that. The best that has one takes its place."
            )
        history.crown(best)
    return best and kept[best.checkpoint]
