"""Train one config into a sweep's folder, and score a folder's best weights. No Tune is needed."""

import time
from typing import Any

from distrain import checkpoint
from distrain.checkpoint.format import State
from distrain.config import from_storable, name_keys
from distrain.constants import CHECKPOINT_FILE, NUM_SAMPLES
from distrain.errors import ArgumentError, CheckpointError
from distrain.fit.interval import train_and_validate
from distrain.metrics.reduction import Result
from distrain.trainer import TorchTrainer, controller_of
from distrain.tuning.schedule import Schedule, apply_schedule, config_at
from distrain.tuning.sweeps import recorder
from distrain.tuning.sweeps.folder import SweepFolder
from distrain.tuning.sweeps.spec import apply_setting
from distrain.tuning.sweeps.table import ProgressTable


def train(
    keywords: dict[str, Any],
    after_epoch: Any,
    folder: SweepFolder,
    schedule: Schedule | None,
    table: ProgressTable,
) -> None:
    trial, run = folder.history.trials[0], folder.new_run()
    saved = trial.checkpoint and folder.path / trial.checkpoint / CHECKPOINT_FILE
    config = keywords["config"]
    if schedule is not None:
        step = checkpoint.read(saved)["position"]["global_step"] if saved else 0
        config = config_at(schedule, max(0, step - 1), config)

    def finish_epoch(trainer: TorchTrainer, result: Result) -> bool:
        own = after_epoch(trainer, result) if after_epoch else None
        result = result | (own if isinstance(own, dict) else {})
        path = run / "train" / f"checkpoint_{result['epoch']:06}"
        trainer.save(path / CHECKPOINT_FILE)
        recorder.record_epoch(folder, 0, result["epoch"], recorder.numbers_in(result), path, [])
        if is_done := bool(result.get("done")):
            folder.record("stop", trial=0)
        return is_done

    with TorchTrainer(**keywords | {"config": config}) as trainer:
        if saved:
            trainer.load(saved)
        if schedule is None:
            trainer.fit(folder.manifest["epochs"], callbacks=[finish_epoch])
            return
        while result := _replay_epoch(schedule, trainer):
            is_done = finish_epoch(trainer, result)
            table.show_epoch(trial)
            if is_done:
                return
        folder.record("stop", trial=0)


def _replay_epoch(schedule: Schedule, trainer: TorchTrainer) -> Result | None:
    """Train to the end of the epoch or the schedule, and validate. None if nothing is left.

    ``fit`` cannot do this, since it offers no place to change the config inside an epoch.
    """
    controller, start = controller_of(trainer), time.perf_counter()
    epoch, seconds = controller.status().position.epoch, 0.0
    if not apply_schedule(schedule, trainer):
        return None

    def train() -> Result:
        nonlocal seconds
        call = trainer.train(apply_schedule(schedule, trainer))
        seconds = time.perf_counter() - start
        return call

    def is_trained() -> bool:
        position = controller.status().position
        return position.epoch > epoch or position.global_step >= schedule.num_steps

    validate = trainer.validate if controller.has_validation else None
    result = train_and_validate(train, is_trained, validate, [])
    return result and result | {
        "global_step": controller.status().position.global_step,
        "seconds": seconds,
        "samples_per_second": result[NUM_SAMPLES] / seconds,
    }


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
    with TorchTrainer(
        **keywords | alone | entries["trainer"] | {"config": entries["config"]}
    ) as trainer:
        _load_for_scoring(trainer, state)
        result: Result = trainer.validate()
        if unread := controller_of(trainer).unread(keys):
            raise ArgumentError(f"--set has no effect, since nothing reads {name_keys(unread)}.")
    return result


def _load_for_scoring(trainer: TorchTrainer, state: State) -> None:
    """All that a score can depend on: the models, the loss, the operator and the epoch."""
    own = trainer.state_dict()
    # Other data may be shorter, and a key that only training has read has no effect here.
    position = state["position"] | {"batch": 0, "sample": 0}
    state = state | {"position": position, "accumulation": None, "keys_read": own["keys_read"]}
    try:
        trainer.load_state_dict(state)
    except CheckpointError:  # the optimizer may have changed since, which does not affect a score
        unneeded = ("optimizers", "schedulers", "scheduler_history", "origin")
        trainer.load_state_dict(state | {key: own[key] for key in unneeded})
