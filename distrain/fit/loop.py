"""The loop behind ``TorchTrainer.fit``: train, validate, report, checkpoint, resume."""

import signal
import time
import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from distrain.callbacks import Callback, EarlyStopping
from distrain.config import changed_keys, name_keys, to_storable
from distrain.constants import NUM_SAMPLES
from distrain.engine.creators import check_signature
from distrain.engine.worker import TrainingStatus, Worker
from distrain.errors import ArgumentError, ResourceError
from distrain.fit.run_folder import RunFolder, as_plain_data
from distrain.fit.signals import Interrupts
from distrain.metrics.best import BestMetric, check_mode
from distrain.metrics.meters import to_plain
from distrain.metrics.progress import Progress, ProgressBar, ProgressCallback
from distrain.metrics.reduction import Result, join_calls, join_validation
from distrain.runtime.failures import StateLost
from distrain.runtime.retries import DEFAULT_RETRIES, Retries

if TYPE_CHECKING:
    from distrain.trainer import TorchTrainer

_UNSHOWN = ("epoch", "global_step", "seconds", "samples_per_second", "batch_count", "num_samples")


@dataclass(frozen=True)
class _Function(Callback):
    function: Callable[..., Any]

    def on_epoch_end(self, trainer: Any, result: Result) -> bool:
        return to_plain(self.function(trainer, result)) is True


class Fit:
    def __init__(
        self,
        trainer: "TorchTrainer",
        folder: RunFolder | None,
        checkpoint_every: int | None,
        callbacks: Sequence[Callback],
        goal: tuple[str | None, str],
    ) -> None:
        self._trainer, self._folder, self._every = trainer, folder, checkpoint_every
        self._callbacks, self._goal = callbacks, goal
        self._history: list[Result] = []
        self._unfinished: list[Result] = []  # the calls of an epoch that is under way
        self._interrupts = Interrupts()
        self._first_step: int | None = None

    def run(self, epochs: int, shows_bar: bool) -> list[Result]:
        with self._interrupts, ProgressBar(shows_bar) as bar:
            for restarts_left in reversed(range(DEFAULT_RETRIES + 1)):
                try:
                    if self._first_step is None:
                        self._first_step = self._status().position.global_step
                    if self._folder is not None:
                        self._resume(self._folder)
                    self._run_epochs(epochs, bar)
                    if self._folder is not None:
                        self._trainer._workers.write_once(self._folder.finish_saving)
                    break
                except ResourceError:  # no replacement is to be had, but the state is whole
                    if self._folder is not None:
                        self._folder.save(self._state())
                    raise
                except StateLost:
                    if self._folder is None or not restarts_left:
                        raise
                    self._restart(self._folder)
                except Exception as error:
                    if self._trainer._group is not None:
                        self._trainer._group.announce(error)
                    raise
                finally:
                    if self._folder is not None:
                        self._folder.close()
        return self._history

    def _restart(self, folder: RunFolder) -> None:
        """Get new workers, which ``_resume`` then brings to the last checkpoint."""
        folder.close()
        if not folder.last.exists() and self._first_step != 0:
            raise StateLost()
        warnings.warn("All workers have died. Going on from the last checkpoint.", stacklevel=4)
        trainer = self._trainer
        Retries(trainer._workers).repeat(Worker.start, trainer.config, trainer._seed, set())
        self._history, self._unfinished = [], []

    def _run_epochs(self, epochs: int, bar: ProgressBar) -> None:
        trainer = self._trainer
        if self._folder is not None:
            self._folder.open_logs(self._history, self._status().position.global_step)
        stops = [callback.on_fit_start(trainer, self._history) for callback in self._callbacks]
        if self._every and not self._status().is_divisible:
            warnings.warn(
                "With checkpoint_every, the operator's train_epoch is called several times an "
                "epoch. What it does once an epoch, such as stepping a scheduler, belongs under "
                "`if iterator.has_ended_epoch:`.",
                stacklevel=4,
            )
        any_of = trainer._workers.any_of
        while not any_of(any(stops)) and (
            self._unfinished or self._status().position.epoch < epochs
        ):
            result = self._run_epoch(epochs, bar)
            if result is None:
                return
            self._history.append(result)
            if trainer._workers.is_leader:
                bar.print(_summary(result, epochs))
            try:
                stops = [callback.on_epoch_end(trainer, result) for callback in self._callbacks]
            finally:  # a callback's error must not cost the epoch
                if self._folder is not None:
                    self._keep(self._folder, result)
            if len(self._history) == 1:
                trainer._warn_of_unstepped_scheduler("a callback")

    def _run_epoch(self, epochs: int, bar: ProgressBar) -> Result | None:
        """Returns None if a signal has come, once the run is saved."""
        status = self._status()
        # If its validation has failed, an epoch is unfinished though its training is done.
        epoch = self._unfinished[0]["epoch"] - 1 if self._unfinished else status.position.epoch
        while status.position.epoch == epoch:
            if self._trainer._workers.any_of(self._interrupts.received is not None):
                self._interrupts.received = self._interrupts.received or signal.SIGTERM
                return None
            step, start = status.position.global_step, time.perf_counter()
            num_steps = self._every and self._every - step % self._every
            on_progress = self._on_progress(bar, status, epochs)
            result = self._logging(self._trainer._train, num_steps, on_progress)
            self._unfinished.append(
                as_plain_data(result) | {"seconds": time.perf_counter() - start}
            )
            status = self._status()
            if status.position.epoch == epoch and self._folder is not None:
                self._folder.save(self._state())
        seconds = sum(call["seconds"] for call in self._unfinished)
        result = join_calls(self._unfinished)
        if self._trainer._has_validation:
            try:
                scores = self._logging(self._trainer.validate)
            except BaseException as error:
                if self._folder is not None and not isinstance(error, StateLost):
                    self._folder.save(self._state())
                raise
            result = join_validation(result, as_plain_data(scores))
        self._unfinished = []
        return result | {
            "global_step": status.position.global_step,
            "seconds": seconds,
            "samples_per_second": result[NUM_SAMPLES] / seconds,
        }

    def _logging(self, call: Callable[..., Result], *args: Any) -> Result:
        """Make a call, and write down what rank 0's operator logs in it."""
        if self._folder is None:
            return call(*args)
        retries = Retries(self._trainer._workers)
        retries.repeat(Worker.collect_logs, True)
        result = call(*args)
        self._folder.log_entries(retries.repeat(Worker.collect_logs, False)[0])
        return result

    def _keep(self, folder: RunFolder, result: Result) -> None:
        metric, mode = self._goal
        metric = metric or next(
            (name for name in ("val_loss", "train_loss") if name in result), None
        )
        folder.finish_saving()  # so that the logs are never two epochs ahead
        folder.log_epoch(as_plain_data(result))
        is_best = False
        try:
            if metric is not None:
                is_best = BestMetric(metric, mode, history=self._history[:-1]).update(result)
        finally:
            folder.save(self._state(), is_best)

    def _on_progress(
        self, bar: ProgressBar, status: TrainingStatus, epochs: int
    ) -> ProgressCallback:
        """Shows a call's progress as a part of the whole, so that the time left is the fit's."""
        position, length = status.position, status.batches_per_epoch
        left = length and (epochs - position.epoch) * length - position.batch
        total = left and position.global_step + left

        def watch(progress: Progress) -> bool:
            if bar.is_shown:
                done = position.global_step + progress.num_batches_done
                bar.show(progress._replace(num_batches_done=done, num_batches=total))
            return self._interrupts.received is not None

        return watch

    def _state(self) -> dict[str, Any]:
        own = {
            "run_id": self._trainer._run_id,
            "history": as_plain_data(self._history),
            "unfinished": list(self._unfinished),
        }
        return self._trainer.state_dict() | {"fit": own}

    def _resume(self, folder: RunFolder) -> None:
        trainer, read_once = self._trainer, self._trainer._workers.read_once
        state, new_id = read_once(lambda: (folder.read_last(), uuid.uuid4().hex))
        if state is None:
            trainer._run_id = new_id
            return
        step = self._status().position.global_step
        if step == 0:
            trainer._load(Worker.load, state, folder.last)
            self._warn_of_changes(state)
            step = self._status().position.global_step
        elif trainer._run_id is None or trainer._run_id != run_id_of(state):
            raise ArgumentError(
                f"{folder.last} is from another run, and resuming it would discard what this "
                "trainer has learned. Choose another run_dir, or use a new trainer."
            )
        if step < state["position"]["global_step"]:
            raise ArgumentError(
                f"This trainer is at step {step}, behind {folder.last}. Load that to resume it, "
                "or choose another run_dir to go on from here."
            )
        trainer._run_id = trainer._run_id or new_id
        own = state.get("fit", {})
        self._history = own.get("history", [])
        self._unfinished = (
            own.get("unfinished", []) if step == state["position"]["global_step"] else []
        )

    def _warn_of_changes(self, state: dict[str, Any]) -> None:
        if changed := changed_keys(state["origin"]["config"], to_storable(self._trainer.config)):
            warnings.warn(
                f"The run is resumed with its saved optimizer and scheduler settings, though the "
                f"config differs in {name_keys(changed)}. To apply that, load last.pt and call "
                "reconfigure before fit.",
                stacklevel=5,
            )

    def _status(self) -> TrainingStatus:
        return self._trainer._status()


def run_id_of(state: Any) -> str | None:
    """What tells a checkpoint's run from others, even from those with the same seed."""
    return state.get("fit", {}).get("run_id") if isinstance(state, Mapping) else None


def checked_callbacks(callbacks: Any) -> list[Callback]:
    if not isinstance(callbacks, list | tuple):
        raise ArgumentError(f"callbacks must be a list, not {type(callbacks).__name__}.")
    checked = []
    for callback in callbacks:
        if not isinstance(callback, Callback):
            if not callable(callback) or isinstance(callback, type):
                raise ArgumentError(
                    f"A callback must be an instance of Callback or a function, not {callback!r}."
                )
            check_signature("A callback", callback, ["trainer", "result"])
            callback = _Function(callback)
        checked.append(callback)
    return checked


def goal_of(metric: str | None, mode: str, callbacks: Sequence[Callback]) -> tuple[str | None, str]:
    """What makes an epoch the best: the given metric, or else that of early stopping."""
    check_mode(mode)
    if metric is None and mode == "max":
        raise ArgumentError('mode="max" needs a metric, since the default is a loss.')
    stoppers = [(c.metric, c.mode) for c in callbacks if isinstance(c, EarlyStopping)]
    return stoppers[0] if stoppers and metric is None else (metric, mode)


def _summary(result: Result, epochs: int) -> str:
    metrics = [
        f"{name} {value:.4g}"
        for name, value in result.items()
        if isinstance(value, int | float)
        and name.removeprefix("val_") not in _UNSHOWN
        and not name.startswith(("last_", "val_last_"))
    ]
    speed = f"{result['samples_per_second']:,.0f} samples/s"
    return f"epoch {result['epoch']}/{epochs}: " + ", ".join([*metrics, speed])
