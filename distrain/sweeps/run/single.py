"""Train one config with ``fit``, and score a folder's best weights. No Tune is needed."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from distrain import checkpoint
from distrain.callbacks import Callback
from distrain.checkpoint.folder import exists
from distrain.checkpoint.format import State, run_id_of
from distrain.config import Config, dotted, from_storable, keys_in, name_keys, value_at
from distrain.constants import CHECKPOINT_FILE
from distrain.errors import ArgumentError, CheckpointError
from distrain.fit.history import History, json_line
from distrain.fit.log_files import METRICS_FILE
from distrain.metrics.best import numbers_in
from distrain.metrics.reduction import Result
from distrain.redaction import SECRET
from distrain.sweeps.report.best_model import has_save_pretrained
from distrain.sweeps.report.certainty import name_in_test
from distrain.sweeps.spec import stopping, trackers
from distrain.sweeps.spec.file import Spec, apply_setting
from distrain.sweeps.spec.scores import metric_in
from distrain.sweeps.store import salvage, start
from distrain.sweeps.store.folder import SweepFolder
from distrain.sweeps.store.history import EpochRecord
from distrain.trainer import TorchTrainer, checked_settings, controller_of
from distrain.tuning.schedule import Schedule, config_at, following, in_updates, step_numbers


class _AfterEpoch(Callback):
    """Joins what ``after_epoch`` returns to fit's result, and ends the run if that says so.

    ``early_stopping`` ends it in the same way, so that the folder shows it as stopped.
    """

    def __init__(self, after_epoch: Any, folder: SweepFolder) -> None:
        self._after_epoch, self._folder = after_epoch, folder
        self._results: list[Result] = []

    def on_fit_start(self, trainer: TorchTrainer, history: Sequence[Result]) -> bool:
        self._results = [numbers_in(row) for row in history]
        return bool(history and history[-1].get("done"))

    def on_validation_end(self, trainer: TorchTrainer, result: Result) -> bool:
        own = self._after_epoch(trainer, dict(result)) if self._after_epoch else None
        if isinstance(own, dict):
            result |= own | numbers_in(own)
        metric = self._folder.manifest["metric"]
        result[metric] = metric_in(numbers_in(result), metric)  # fit knows only this spelling
        step = result["global_step"]  # after an error, fit calls again with the same row
        self._results = [*(r for r in self._results if r["global_step"] < step), numbers_in(result)]
        if stopping.has_stalled(self._folder.manifest["early_stopping"], self._results):
            result["done"] = True
        return bool(result.get("done"))


def train(
    spec: Spec,
    keywords: dict[str, Any],
    after_epoch: Any,
    folder: SweepFolder,
    schedule: Schedule | None,
) -> None:
    config, last = keywords["config"], folder.path / "last.pt"
    if schedule is not None:
        schedule = in_updates(schedule, spec.step_numbers)
        step = 0  # whose config the trainer is built with
        if exists(str(last)):
            step = max(0, folder.read_checkpoint(last.name)["position"]["global_step"] - 1)
        elif spec.start_from is not None:
            state = start.read(spec, checked_settings(keywords).accumulate_batches)
            step = state["position"]["global_step"]
        config = config_at(schedule, step, config)
    total = spec.length.stops[-1]  # which an earlier extension may have raised above the file's
    if (every := spec.length.validate_every) and spec.step_numbers is not None:
        every = max(spec.step_numbers.done_after(every), 1)
    with TorchTrainer(**keywords | {"config": config}) as trainer:
        if has_save_pretrained(trainer) and not folder.history.has_save_pretrained:
            folder.record("pretrained")
        if spec.start_from is not None and not exists(str(last)):
            controller = controller_of(trainer)
            state = start.read(spec, controller.settings.accumulate_batches)
            controller.load_under_config(state, spec.start_from, config)
        with folder.lent_to_fit(), following(schedule, trainer):
            trainer.fit(
                spec.epochs and total,
                max_steps=schedule.num_steps if schedule else spec.steps and total,
                validate_every=every,
                run_dir=folder.path,
                callbacks=[_AfterEpoch(after_epoch, folder)],
                loggers=[trackers.build(tracker, spec.title) for tracker in spec.loggers],
                metric=spec.metric,
                mode=spec.mode,
            )


def following_schedule(spec: Spec, schedule: Schedule) -> Spec:
    """The run that replays it. If it counts batches, a trainer must show an epoch's length."""
    numbers = None
    with spec.keywords() as (keywords, _):
        if schedule.counts_batches and checked_settings(keywords).accumulate_batches > 1:
            last = config_at(schedule, schedule.num_steps, keywords["config"])
            keywords = keywords | {"config": last}
            with TorchTrainer(**keywords) as trainer:
                numbers = step_numbers(schedule, trainer)
    return replace(
        spec,
        seed=schedule.seed,
        config=schedule.first_config(spec.config),
        epochs=spec.epochs and schedule.num_epochs,
        steps=spec.steps and schedule.num_steps,
        validate_every=spec.length.validate_every,
        step_numbers=numbers,
        early_stopping=None,
    )


def has_saved_steps(folder: SweepFolder) -> bool:
    """Whether fit was interrupted before its first result, with training that is worth resuming."""
    metrics = folder.path / METRICS_FILE
    has_rows = metrics.exists() and bool(metrics.stat().st_size)
    return folder.is_fit and (folder.path / "last.pt").exists() and not has_rows


def migrate(folder: SweepFolder) -> list[str]:
    """Write fit's files from the journal and checkpoints of format 1. Returns warnings."""
    warnings = list(salvage.prepare_resume(folder))
    if not folder.history.trials or (trial := folder.history.trials[0]).checkpoint is None:
        return warnings

    def write(name: str, source: Any, epoch: EpochRecord | None) -> list[Result]:
        state = checkpoint.read(source)
        rows = [dict(earlier.metrics) for earlier in (epoch.lineage() if epoch else ())]
        for row in rows:
            row[metric] = metric_in(row, metric)
        if rows and epoch is trial.latest and trial.status == "stopped":
            rows[-1]["done"] = True
        own: Result = {"run_id": run_id_of(state), "unfinished": []} | History(rows).for_checkpoint(
            True
        )
        checkpoint.write(state | {"fit": own}, folder.path / name)
        return rows

    metric = folder.manifest["metric"]
    if (best := salvage.best_file(folder)) is not None:
        write("best.pt", best, folder.history.best)
    rows = write("last.pt", folder.path / trial.checkpoint / CHECKPOINT_FILE, trial.latest)
    folder.write_text(METRICS_FILE, "".join(map(json_line, rows)))
    return warnings


def evaluate(keywords: dict[str, Any], path: Any, changes: list[tuple[str, Any]]) -> Result:
    """Validate on one worker, which gives the same scores as any number of them."""
    state = checkpoint.read(path)
    try:
        config = from_storable(state["origin"]["config"], keywords["config"])
    except LookupError as error:
        raise ArgumentError(f"The best config has a value that no file holds: {error}.") from None
    alone = {"num_workers": 1, "spare_workers": 0, "scaling_config": None, "seed": state["seed"]}
    entries: dict[str, Any] = {"config": config, "trainer": {}}
    keys = {key for name, value in changes if (key := apply_setting(entries, name, value))}
    if others := entries.keys() - {"config", "trainer"}:
        raise ArgumentError(f"--set {min(others)}: eval takes only keys of config and of trainer.")
    _check_secrets(state, entries["config"])
    with TorchTrainer(
        **keywords | alone | entries["trainer"] | {"config": entries["config"]}
    ) as trainer:
        _load_for_scoring(trainer, state)
        result: Result = trainer.validate()
        if unread := controller_of(trainer).unread(keys):
            raise ArgumentError(f"--set has no effect, since nothing reads {name_keys(unread)}.")
    return result


def score_on_test(keywords: dict[str, Any], path: Any, test_creator: Any) -> Result:
    """Score a checkpoint on the test data, with a trial's workers and where those would run."""
    state = checkpoint.read(path)
    config = from_storable(state["origin"]["config"], keywords["config"])
    own = {"config": config, "seed": state["seed"], "use_tqdm": False}
    own |= {"launcher": "ray"} if _trials_run_elsewhere() else {}
    with TorchTrainer(**keywords | own) as trainer:
        _load_for_scoring(trainer, state)
        result = numbers_in(trainer.validate(data=test_creator))
    return {name_in_test(name): value for name, value in result.items()}


def _trials_run_elsewhere() -> bool:
    """Or on GPUs, of which this process should hold none during the next sweep."""
    if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
        return False
    from distrain.runtime.launchers.ray import placement

    return placement.cluster_has_gpus() or not placement.is_cluster_fixed()


def _check_secrets(state: State, config: Config) -> None:
    stored = state["origin"]["config"]
    secrets = [key for key in keys_in(stored) if value_at(stored, key) == SECRET]
    for key in sorted(set(secrets) & set(map(tuple, state["keys_read"])), key=dotted):
        if value_at(config, key) is None:
            raise ArgumentError(
                f"The creators read `{dotted(key)}`, and no file holds a secret. "
                f"Add --set config.{dotted(key)}=..."
            )


def _load_for_scoring(trainer: TorchTrainer, state: State) -> None:
    """All that a score can depend on: the models, the loss, the operator and the epoch."""
    own = trainer.state_dict()
    # Other data may be shorter, and a key that only training has read has no effect here.
    position = state["position"] | {"batch": 0, "sample": 0}
    state = state | {"position": position, "keys_read": own["keys_read"]}
    try:
        controller_of(trainer).load(state, "the state")
    except CheckpointError:  # the optimizer may have changed since, which does not affect a score
        unneeded = ("optimizers", "schedulers", "scheduler_history", "origin")
        controller_of(trainer).load(state | {key: own[key] for key in unneeded}, "the state")
