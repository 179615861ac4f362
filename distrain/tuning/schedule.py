"""The hyperparameter schedule behind a trial's weights, and its replay."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distrain import checkpoint
from distrain.checkpoint import PathLike, atomic
from distrain.checkpoint.folder import exists
from distrain.checkpoint.format import State
from distrain.checkpoint.migration import StepNumbers, counts_batches
from distrain.config import Config, changed_keys, from_storable, merge, name_keys, nested, value_at
from distrain.constants import CHECKPOINT_FILE
from distrain.errors import ArgumentError, CheckpointError
from distrain.trainer import TorchTrainer, controller_of
from distrain.tuning import restart

if TYPE_CHECKING:
    from ray.tune import Checkpoint

FORMAT_VERSION = 3  # 2 has added restarts, and 3 counts updates in place of batches


@dataclass(frozen=True)
class Stage:
    global_step: int  # the steps done when this config took over
    progress: float  # the same in epochs
    config: Config  # the trial's own, without the base that it is merged over
    restart: float | None = None  # the share of its training that was kept then, if not all

    def as_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class Schedule:
    """A trial's hyperparameters over time, through all the trials that it has copied.

    Attributes:
        seed: The seed of the trainer that began it.
        stages: Each config, with the step at which it took over.
        num_steps: Its length in steps.
        num_epochs: Its length in epochs, rounded up.
        counts_batches: True if it was stored when a step was a batch. A replay converts it.

    Example::

        schedule = Schedule.of(best.checkpoint)
        config = schedule.first_config(parts["config"])
        with TorchTrainer(**parts | {"config": config, "seed": schedule.seed}) as trainer:
            schedule.replay(trainer)
    """

    seed: int
    stages: list[Stage]
    num_steps: int
    num_epochs: int
    counts_batches: bool = False

    @classmethod
    def of(cls, saved: "Checkpoint | PathLike") -> "Schedule":
        """Read the schedule in a trial's checkpoint.

        Args:
            saved: Tune's ``Checkpoint``, its folder, or the checkpoint.pt in that.
        """
        if hasattr(saved, "as_directory"):
            with saved.as_directory() as folder:
                return cls.of(folder)
        is_tunes = os.path.isdir(saved) and not exists(os.fspath(saved))  # and no sharded folder
        path = os.path.join(saved, CHECKPOINT_FILE) if is_tunes else saved
        state = checkpoint.read(path)
        if not isinstance(state, dict) or "stages" not in state:
            raise CheckpointError(f"{path} holds no schedule: no Tune trial has saved it.")
        stages = [Stage(**stage) for stage in state["stages"]]
        length = state["position"]["global_step"], epochs_begun(state)
        return cls(state["seed"], stages, *length, counts_batches(state))

    @classmethod
    def load(cls, path: PathLike) -> "Schedule":
        """Read the JSON file that ``save`` or a sweep has written to ``path``."""
        try:
            stored = json.loads(Path(path).read_bytes())
            if stored["format_version"] > FORMAT_VERSION:
                raise ValueError("it is from a later release, so upgrade distrain")
            stages = [Stage(**stage) for stage in stored["stages"]]
            if not stages or stages[0].global_step:
                raise ValueError("it has no stage that begins at step 0")
            return cls(
                stored["seed"],
                stages,
                stored["num_steps"],
                stored["num_epochs"],
                counts_batches(stored),
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ArgumentError(f"Cannot read the schedule {path}: {error}") from error

    def save(self, path: PathLike) -> None:
        """Write it to ``path`` as JSON, atomically."""
        with atomic.replacing(path) as file:
            file.write(schedule_json(self).encode())

    def first_config(self, base: Config | None = None) -> Config:
        """The config to build the trainer with.

        Args:
            base: The config that was given to ``as_trainable``. The trial's is merged over it.
        """
        return config_at(self, 0, base or {})

    def replay(self, trainer: TorchTrainer) -> None:
        """Train to the schedule's end, and change the config at the very same steps.

        Args:
            trainer: One that was built with ``first_config`` and ``seed``.
        """
        _prepare_restarts(self, trainer)
        while num_steps := apply_schedule(self, trainer):
            trainer.train(num_steps)


def epochs_begun(state: State) -> int:
    return int(state["epoch"] + bool(state["position"]["batch"]))


def schedule_json(schedule: Schedule) -> str:
    stored = asdict(schedule) | {"stages": [stage.as_dict() for stage in schedule.stages]}
    version = 2 if stored.pop("counts_batches") else FORMAT_VERSION
    return json.dumps({"format_version": version, **stored}, indent=2) + "\n"


def step_numbers(schedule: Schedule, trainer: TorchTrainer) -> StepNumbers:
    """For one that counts batches. Its last stage is taken to have the trainer's epochs."""
    status = controller_of(trainer).status()
    marks = [(stage.global_step, stage.progress) for stage in schedule.stages]
    return StepNumbers(status.accumulate_batches, status.batches_per_epoch, marks)


def in_updates(schedule: Schedule, numbers: StepNumbers | None) -> Schedule:
    """A config that took over in the middle of an accumulation has made that update."""
    if not schedule.counts_batches or numbers is None:
        return replace(schedule, counts_batches=False)
    stages = [replace(s, global_step=numbers.done_after(s.global_step)) for s in schedule.stages]
    return Schedule(
        schedule.seed, stages, numbers.done_after(schedule.num_steps), schedule.num_epochs
    )


def config_at(schedule: Schedule, global_step: int, base: Config) -> Config:
    stage = [stage for stage in schedule.stages if stage.global_step <= global_step][-1]
    try:
        return merge(base, from_storable(stage.config, base))
    except LookupError as error:
        raise ArgumentError(
            f"The schedule has a value that a file cannot hold: {error}. Put it in the config."
        ) from None


@contextlib.contextmanager
def following(schedule: Schedule | None, trainer: TorchTrainer) -> Iterator[None]:
    """In the block, each call that trains ends with its stage, and begins with that stage's config.

    ``fit`` makes as many calls as an epoch takes, so it follows the schedule inside an epoch too.
    """
    if schedule is None:
        yield
        return
    controller = controller_of(trainer)
    train = controller.train

    def train_stage(num_steps: int | None, *args: Any, **keywords: Any) -> Any:
        left = apply_schedule(schedule, trainer)
        return train(min(left, num_steps or left), *args, **keywords)

    _prepare_restarts(schedule, trainer)
    vars(controller)["train"] = train_stage
    try:
        yield
    finally:
        del vars(controller)["train"]


def _prepare_restarts(schedule: Schedule, trainer: TorchTrainer) -> None:
    controller = controller_of(trainer)
    has_restart = any(stage.restart is not None for stage in schedule.stages)
    if has_restart and not controller.status().position.global_step:
        controller.remember_initial_weights()


def apply_schedule(schedule: Schedule, trainer: TorchTrainer) -> int:
    """Give the trainer the config for its position, and return for how many steps it holds.

    That is 0 at the schedule's end.
    """
    if schedule.counts_batches:
        schedule = in_updates(schedule, step_numbers(schedule, trainer))
    step = controller_of(trainer).status().position.global_step
    config = config_at(schedule, step, trainer.config)
    if changed := changed_keys(trainer.config, config):
        if not step:  # the initial weights may depend on it
            raise ArgumentError(
                f"The trainer differs from the schedule's start in {name_keys(changed)}. "
                "Build it with schedule.first_config(config)."
            )
        trainer.reconfigure(nested({key: value_at(config, key) for key in changed}))
    for stage in schedule.stages:
        if stage.global_step == step and stage.restart is not None:
            restart.shrink(controller_of(trainer), stage.restart)
    edges = [stage.global_step for stage in schedule.stages] + [schedule.num_steps]
    return min(edge for edge in edges if edge > step) - step if step < schedule.num_steps else 0
