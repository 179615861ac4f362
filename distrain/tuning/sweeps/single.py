"""Train one config into a sweep's folder, and score a folder's best weights. No Tune is needed."""

from typing import Any

from distrain import checkpoint
from distrain.config import from_storable, name_keys
from distrain.constants import CHECKPOINT_FILE
from distrain.errors import ArgumentError
from distrain.metrics.reduction import Result
from distrain.trainer import TorchTrainer, controller_of
from distrain.tuning.schedule import Schedule, apply_schedule, config_at
from distrain.tuning.sweeps import recorder
from distrain.tuning.sweeps.folder import SweepFolder
from distrain.tuning.sweeps.spec import apply_setting


def train(
    keywords: dict[str, Any], after_epoch: Any, folder: SweepFolder, schedule: Schedule | None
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
        if is_done := bool(result.get("done")) or is_over(trainer):
            folder.record("stop", trial=0)
        return is_done

    def is_over(trainer: TorchTrainer) -> bool:
        return schedule is not None and apply_schedule(schedule, trainer) >= schedule.num_steps

    with TorchTrainer(**keywords | {"config": config}) as trainer:
        if saved:
            trainer.load(saved)
        if is_over(trainer):
            folder.record("stop", trial=0)
        else:
            trainer.fit(folder.manifest["epochs"], callbacks=[finish_epoch])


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
        # Position and optimizers are left out, since they need not fit other data.
        trainer.load_state_dict(
            trainer.state_dict() | {k: state[k] for k in ("models", "operator")}
        )
        result: Result = trainer.validate()
        if unread := controller_of(trainer).unread(keys):
            raise ArgumentError(f"--set has no effect, since nothing reads {name_keys(unread)}.")
    return result
