"""A sweep's Trainable. It runs in each trial's actor, so it imports little."""

import contextlib
import gc
import logging
import math
import sys
import time
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from distrain.sweeps.run.head_start import collector_paused

with collector_paused():
    from distrain import checkpoint
    from distrain.checkpoint.migration import StepNumbers
    from distrain.config import MISSING, Config, Key, dotted, name_keys, nested, value_at
    from distrain.constants import CHECKPOINT_FILE
    from distrain.errors import ArgumentError, CheckpointError
    from distrain.metrics.best import numbers_in
    from distrain.metrics.reduction import Result
    from distrain.sweeps.report.best_model import has_save_pretrained
    from distrain.sweeps.spec.length import Length
    from distrain.sweeps.spec.repeats import SEED
    from distrain.sweeps.spec.scores import SCORE, metric_in, worst
    from distrain.trainer import controller_of
    from distrain.tuning.schedule import Stage
    from distrain.tuning.searched_keys import value_keys
    from distrain.tuning.trainable import TorchTrainable

METRICS, UNREAD, READS_ON = "sweep_metrics", "sweep_unread", "sweep_may_read_later"
LOGS, PRETRAINED = "sweep_logs", "sweep_has_save_pretrained"


def report_unless_exit(unraisable: Any) -> None:
    """Ray ends an actor by raising ``SystemExit`` on SIGTERM, which may land in a finalizer."""
    if not issubclass(unraisable.exc_type, SystemExit):
        sys.__unraisablehook__(unraisable)


class CannotStart(ArgumentError):
    """The checkpoint of ``start_from`` does not fit. That is the file's mistake, not a trial's."""


class Goal(NamedTuple):
    metric: str
    mode: str
    keeps_nan: bool  # or else such a score becomes the worst value


def _without_seed(config: Config) -> Config:
    return {name: value for name, value in config.items() if (name,) != SEED}


class SweepTrainable(TorchTrainable):
    """Adds to each result what the journal, the logs and the scheduler need."""

    _goal: ClassVar[Goal]
    _searched: ClassVar[set[Key]]
    _length: ClassVar[Length]
    _other_values: dict[Key, list[Any]]  # of searched keys, which start_from must fit too
    _setup_error: Exception | None = None

    def __init__(self, *args: Any, **keywords: Any) -> None:
        logging.getLogger("ray").setLevel(logging.ERROR)  # or each restore prints two lines
        sys.unraisablehook = report_unless_exit
        gc.freeze()  # the modules, which each collection would walk again. No model exists yet.
        super().__init__(*args, **keywords)

    def setup(self, config: Config, **stored: bytes) -> None:
        """An error waits for the next call. From here, Ray would print it over the table."""
        try:
            super().setup(config, **stored)
        except Exception as error:
            self._setup_error = error

    def load_checkpoint(self, folder: Any) -> None:
        if self._setup_error is not None:
            raise self._setup_error
        if self.iteration:
            super().load_checkpoint(folder)
        else:
            self._start_from(folder)

    def reset_config(self, new_config: Config) -> bool:
        if (seed := value_at(new_config, SEED)) is not None:
            controller = controller_of(self._trainer)
            controller.settings = replace(controller.settings, seed=seed)
        return super().reset_config(new_config)

    def train(self) -> Result:
        """The logs join the result only here, so that Tune stores none with a checkpoint."""
        if self._setup_error is not None:
            raise self._setup_error
        return super().train() | {LOGS: self._logs}

    def _ranked_by(self) -> tuple[str, str]:
        return SCORE, self._goal.mode

    def _start_from(self, folder: str) -> None:
        """Another run's checkpoint, whose creators and config may differ in any way."""
        others, self._other_values = self._other_values, {}  # once in each actor
        if others and (keys := self.keys_that_change_shapes(others)):
            raise CannotStart(
                f"start_from: trained weights fit only one value of {name_keys(keys)}. Move that "
                "from the space to config."
            )
        own, self._next_config = self._stages[-1], self._merged(self.config)
        try:
            super().load_checkpoint(folder)
        except (ArgumentError, CheckpointError) as error:
            raise CannotStart(f"start_from: {error}") from None
        self._unconfirmed = set()
        state = checkpoint.read(f"{folder}/{CHECKPOINT_FILE}")
        status = controller_of(self.trainer).status()
        earlier = [s for s in self._stages if s.global_step < status.position.global_step]
        if earlier and "stages" not in state:
            had = {
                k: value_at(state["origin"]["config"], k, MISSING) for k in value_keys(own.config)
            }
            earlier = [Stage(0, 0.0, nested({k: v for k, v in had.items() if v is not MISSING}))]
        self._stages = [*earlier, Stage(status.position.global_step, status.progress, own.config)]

    def _keywords(self, config: Config) -> dict[str, Any]:
        seed = value_at(config, SEED)
        return super()._keywords(config) | ({} if seed is None else {"seed": seed})

    def _merged(self, config: Config) -> Config:
        """A `seed` in the config follows a repeat's too, or what it seeds would not vary."""
        merged, seed = super()._merged(_without_seed(config)), value_at(config, SEED)
        follows = seed is not None and "seed" in merged and "seed" not in config
        return merged | {"seed": seed} if follows else merged

    def _begin(self, config: Config) -> None:
        super()._begin(_without_seed(config))
        self._unchecked = set()  # the driver judges those, since it sees all trials

    def _watched_keys(self) -> set[Key]:
        return super()._watched_keys() | self._searched

    def _num_steps(self) -> int | None:
        if self._length.validate_every is None:
            return None
        status = controller_of(self.trainer).status()
        if self._length.numbers is None:
            return self._length.time_of(self.iteration + 1) - status.position.global_step
        # By this trial's own epochs, since the batch size may be searched.
        done, stop = status.position.global_batch, self._length.stops_as_given[self.iteration]
        own = StepNumbers(
            status.accumulate_batches, status.batches_per_epoch, [(done, status.progress)]
        )
        return own.done_after(stop) - own.done_after(done)

    def _train_and_validate(self) -> Result:
        controller = controller_of(self.trainer)
        controller.collect_logs(keep_going=True)
        start = time.perf_counter()
        result = super()._train_and_validate()
        seconds = time.perf_counter() - start
        self._logs = controller.collect_logs(keep_going=False)
        metrics = numbers_in(result)
        metrics.setdefault("progress", controller.status().progress)
        metrics.setdefault("seconds", seconds)
        metric, mode, keeps_nan = self._goal
        score = math.nan
        with contextlib.suppress(ArgumentError):  # the driver stops the whole sweep for that
            score = metric_in(metrics, metric)
        if not math.isfinite(score) and not keeps_nan:
            score = worst(mode)
        return result | {
            SCORE: score,
            METRICS: metrics,
            UNREAD: sorted(map(dotted, self._unread(self._searched))),
            READS_ON: controller.keys.may_be_read_later or self._spec.after_epoch is not None,
            PRETRAINED: has_save_pretrained(self.trainer),
        }
