"""The loop behind ``TorchTrainer.fit``: train, validate, report, checkpoint, resume."""

import contextlib
import signal
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from distrain.callbacks import Callback, EarlyStopping
from distrain.checkpoint.format import run_id_of
from distrain.config import changed_keys, name_keys, to_storable
from distrain.constants import NUM_SAMPLES
from distrain.engine.creators import check_signature
from distrain.engine.worker import TrainingStatus
from distrain.errors import ArgumentError, ResourceError
from distrain.fit.history import History, as_plain_data
from distrain.fit.interval import Interval
from distrain.fit.run_folder import RunFolder
from distrain.fit.signals import Interrupts
from distrain.metrics.best import BestMetric, check_mode
from distrain.metrics.meters import to_plain
from distrain.metrics.progress import Progress, ProgressBar, ProgressCallback
from distrain.metrics.reduction import Result
from distrain.runtime.controller import Controller
from distrain.runtime.failures import StateLost, WorkerFailure
from distrain.runtime.retries import DEFAULT_RETRIES

if TYPE_CHECKING:
    from distrain.trainer import TorchTrainer

_UNSHOWN = ("epoch", "global_step", "seconds", "samples_per_second", "batch_count", "num_samples")


@dataclass(frozen=True)
class _Function(Callback):
    function: Callable[..., Any]

    def on_epoch_end(self, trainer: Any, result: Result) -> bool:
        return to_plain(self.function(trainer, result)) is True


class Fit:
    """One call of ``fit``. It owns the history, and the calls of the epoch that is under way."""

    def __init__(
        self,
        trainer: "TorchTrainer",
        controller: Controller,
        folder: RunFolder | None,
        checkpoint_every: int | None,
        callbacks: Sequence[Callback],
        goal: tuple[str | None, str],
    ) -> None:
        self._trainer, self._controller = trainer, controller
        self._folder, self._every = folder, checkpoint_every
        self._callbacks, self._goal = callbacks, goal
        self._history = History()
        self._best: BestMetric | None = None  # made once a result has shown which metrics there are
        self._best_row: Result = {}
        self._unfinished: list[Result] = []
        self._interrupts = Interrupts()
        self._first_step: int | None = None

    def run(self, epochs: int) -> list[Result]:
        controller = self._controller
        with self._interrupts, ProgressBar(controller.shows_progress) as bar:
            for restarts_left in reversed(range(DEFAULT_RETRIES + 1)):
                try:
                    if self._first_step is None:
                        self._first_step = controller.status().position.global_step
                    if self._folder is not None:
                        self._resume(self._folder)
                    self._run_epochs(epochs, bar)
                    if self._folder is not None:
                        controller.group.write_once(controller.checkpointer.finish_writing)
                    break
                except (ResourceError, WorkerFailure):  # it cannot go on, but the state is whole
                    with contextlib.suppress(StateLost):
                        self._save()
                    raise
                except StateLost:
                    if self._folder is None or not restarts_left:
                        raise
                    self._restart(self._folder)
                except Exception as error:
                    controller.announce(error)
                    raise
                finally:
                    if self._folder is not None:
                        with contextlib.closing(self._folder):  # which holds the lock until then
                            controller.checkpointer.finish_writing()
        return self._history.rows

    def _restart(self, folder: RunFolder) -> None:
        """Start new workers, which ``_resume`` then brings to the last checkpoint."""
        self._controller.checkpointer.finish_writing()
        if not folder.last.exists() and self._first_step != 0:
            raise StateLost()
        warnings.warn("All workers have died. Going on from the last checkpoint.", stacklevel=4)
        self._controller.restart()
        self._history, self._unfinished, self._best = History(), [], None

    def _run_epochs(self, epochs: int, bar: ProgressBar) -> None:
        trainer, controller = self._trainer, self._controller
        if self._folder is not None:
            self._folder.open_logs(self._history.rows, controller.status().position.global_step)
        stops = [callback.on_fit_start(trainer, self._history.rows) for callback in self._callbacks]
        if self._every and not controller.status().is_divisible:
            warnings.warn(
                "With checkpoint_every, the operator's train_epoch is called several times an "
                "epoch. What it does once an epoch, such as stepping a scheduler, belongs under "
                "`if iterator.has_ended_epoch:`.",
                stacklevel=4,
            )
        while not controller.group.any_of(any(stops)) and (
            self._unfinished or controller.status().position.epoch < epochs
        ):
            result = self._run_epoch(epochs, bar)
            if result is None:
                return
            if controller.group.is_leader:
                bar.print(_summary(result, epochs))
            try:
                stops = [callback.on_epoch_end(trainer, result) for callback in self._callbacks]
            finally:  # a callback's error must not cost the epoch
                self._history.append(result)
                if self._folder is not None:
                    self._log_and_save(self._folder, result)
            if len(self._history.rows) == 1:
                controller.warn_of_unstepped_scheduler("a callback")

    def _run_epoch(self, epochs: int, bar: ProgressBar) -> Result | None:
        """Returns None if a signal has come, once the run is saved."""
        controller, calls = self._controller, self._unfinished
        # If its validation has failed, an epoch is unfinished though its training is done.
        epoch = calls[0]["epoch"] - 1 if calls else controller.status().position.epoch

        def train(_: int | None) -> Result:
            status, start = controller.status(), time.perf_counter()
            num_steps = self._every and self._every - status.position.global_step % self._every
            with self._logging():
                on_progress = self._on_progress(bar, status, epochs)
                result = controller.train(num_steps, on_progress=on_progress).reduced()
            return as_plain_data(result) | {"seconds": time.perf_counter() - start}

        def should_stop() -> bool:
            """Asked before each call of ``train``, so the call before is saved here."""
            if len(calls) > num_saved:
                self._save()
            is_interrupted = controller.group.any_of(self._interrupts.received is not None)
            if is_interrupted:
                self._interrupts.received = self._interrupts.received or signal.SIGTERM
            return is_interrupted

        num_saved = len(calls)
        interval = Interval(controller, train, self._validate, calls)
        if (result := interval.run(epoch=epoch, should_stop=should_stop)) is None:
            return None
        seconds, self._unfinished = sum(call["seconds"] for call in calls), []
        return result | {
            "global_step": controller.status().position.global_step,
            "seconds": seconds,
            "samples_per_second": result[NUM_SAMPLES] / seconds,
        }

    def _validate(self) -> Result:
        try:
            with self._logging():
                scores: Result = as_plain_data(self._trainer.validate())
        except BaseException as error:
            if not isinstance(error, StateLost):
                self._save()
            raise
        return scores

    @contextlib.contextmanager
    def _logging(self) -> Iterator[None]:
        """Write down what rank 0's operator logs in the block."""
        if self._folder is not None:
            self._controller.collect_logs(keep_going=True)
        yield
        if self._folder is not None:
            self._folder.log_entries(self._controller.collect_logs(keep_going=False))

    def _log_and_save(self, folder: RunFolder, result: Result) -> None:
        self._controller.checkpointer.finish_writing()  # so the logs are never two epochs ahead
        is_best = False
        try:
            is_best = self._is_best(result)
        finally:  # an unknown metric must not cost the epoch
            folder.log_result(as_plain_data(result))
            self._save(is_best)

    def _is_best(self, result: Result) -> bool:
        if self._best is None:
            metric, mode = self._goal
            losses = (name for name in ("val_loss", "train_loss") if name in result)
            if (metric := metric or next(losses, None)) is None:
                return False
            earlier = [*self._history.rows[:-1], self._best_row]
            self._best = BestMetric(metric, mode, history=earlier)
        return self._best.update(result)

    def _save(self, is_best: bool = False) -> None:
        if (folder := self._folder) is None:
            return
        own = {
            "run_id": self._controller.run_id,
            "history_jsonl": self._history.text,
            "unfinished": list(self._unfinished),
        }
        # last.pt comes last, so that a run that is killed in between repeats the epoch.
        paths = [folder.best, folder.last] if is_best else [folder.last]
        state = self._trainer.state_dict() | {"fit": own}
        self._controller.checkpointer.write_in_background(state, paths)

    def _on_progress(
        self, bar: ProgressBar, status: TrainingStatus, epochs: int
    ) -> ProgressCallback:
        """Shows a call's progress as a part of the whole, so that the time left is the fit's."""
        position, length = status.position, status.batches_per_epoch
        left = length and (epochs - position.epoch) * length - position.batch
        total = left and position.global_step + left

        def on_progress(progress: Progress) -> bool:
            if bar.is_shown:
                done = position.global_step + progress.num_batches_done
                bar.show(progress._replace(num_batches_done=done, num_batches=total))
            return self._interrupts.received is not None

        return on_progress

    def _resume(self, folder: RunFolder) -> None:
        controller = self._controller
        state, self._best_row, new_id = controller.group.read_once(
            lambda: (folder.open(), folder.best_row(), uuid.uuid4().hex)
        )
        if state is None:
            controller.begin_run(new_id)
            return
        step = controller.status().position.global_step
        if step == 0:
            controller.load(state, folder.last)
            self._warn_of_changes(state)
            step = controller.status().position.global_step
        elif controller.run_id is None or controller.run_id != run_id_of(state):
            raise ArgumentError(
                f"{folder.last} is from another run, and resuming it would discard what this "
                "trainer has learned. Choose another run_dir, or use a new trainer."
            )
        if step < state["position"]["global_step"]:
            raise ArgumentError(
                f"This trainer is at step {step}, behind {folder.last}. Load that to resume it, "
                "or choose another run_dir to go on from here."
            )
        controller.begin_run(controller.run_id or new_id)
        own = state.get("fit", {})
        self._history = History.of(state)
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
