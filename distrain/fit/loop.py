"""The loop behind ``TorchTrainer.fit``: train, validate, report, checkpoint, resume."""

import contextlib
import math
import signal
import time
import uuid
import warnings
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from distrain.callbacks import EarlyStopping
from distrain.checkpoint.format import run_id_of
from distrain.constants import BATCH_COUNT, NUM_SAMPLES
from distrain.data.reader import Position
from distrain.errors import ArgumentError, ResourceError
from distrain.fit.console import Console
from distrain.fit.history import History, as_plain_data
from distrain.fit.interval import train_and_validate
from distrain.fit.options import FitOptions, Limit
from distrain.fit.run_folder import BestCheckpoints, RunFolder, SavedBest
from distrain.fit.run_logs import RunLogs
from distrain.fit.signals import Interrupts
from distrain.metrics.progress import Progress, ProgressBar
from distrain.metrics.reduction import Result, join_calls
from distrain.runtime.controller import Controller
from distrain.runtime.failures import StateLost, WorkerFailure
from distrain.runtime.retries import DEFAULT_RETRIES
from distrain.runtime.stores import BackgroundSave

if TYPE_CHECKING:
    from distrain.trainer import TorchTrainer

_NON_FINITE_FILE = "non-finite.pt"
_GO_BY_STEPS = ("max_steps", "validate_every", "loggers")
_MAX_CALL_S = 30.0  # logs and warnings reach the driver at the end of each call of `train`


class Fit:
    """One call of ``fit``. It owns the history, and the calls since the last validation."""

    def __init__(
        self, trainer: "TorchTrainer", controller: Controller, options: FitOptions
    ) -> None:
        self._trainer, self._controller, self._options = trainer, controller, options
        self._is_leader = controller.group.is_leader
        self._folder = None
        if options.run_dir is not None:
            self._folder = RunFolder(options.run_dir, controller.settings.accumulate_batches)
        self._logs = RunLogs(options.loggers if self._is_leader else ())
        self._bar = ProgressBar(controller.shows_progress)
        self._console = Console(self._bar, options, self._is_leader)
        self._interrupts = Interrupts()
        self._history = History()
        self._new_run_id = uuid.uuid4().hex  # the same if the run must start over
        self._calls: list[Result] = []
        self._best = BestCheckpoints(options, [], SavedBest({}))
        self._has_lost_save = False  # since `_best` was last told what the folder holds
        self._is_stopping = False  # because a callback has said so
        self._saved_step: int | None = None
        self._keeps_logs = self._folder is not None or bool(options.loggers)
        self._has_finite_checkpoint = self._has_diverged = False
        self._store = controller.stores.default

    def run(self) -> list[Result]:
        self._options.check_metrics(self._controller.settings, self._controller.validation_sets)
        self._options.goal({})  # which refuses a metric without a mode, before any training
        with self._interrupts, self._bar, contextlib.closing(self._logs):
            first_step = None
            for restarts_left in reversed(range(DEFAULT_RETRIES + 1)):
                try:
                    if first_step is None:
                        first_step = self._position().global_step
                    self._attempt()
                    break
                except StateLost as loss:
                    folder = self._folder
                    if not (folder and restarts_left and (first_step == 0 or folder.has_last())):
                        raise
                    self._controller.restart()
                    warnings.warn(_describe_loss(loss, folder), stacklevel=3)
                    self._history, self._calls = History(), []
            if self._interrupts.received is None:
                for callback in self._options.callbacks:
                    callback.on_fit_end(self._trainer, self._history.rows)
                self._logs.mark_finished()
        return self._history.rows

    def _attempt(self) -> None:
        controller, stores = self._controller, self._controller.stores
        try:
            self._resume()
            self._run_intervals()
            if self._folder is not None:
                while not stores.folders.wait():
                    is_validated = bool(self._history.rows) and not self._calls
                    self._save(self._names_earned(self._history.rows[-1]) if is_validated else [])
                controller.group.write_once(stores.wait)
                if self._saved_step is not None and not self._has_diverged:
                    self._console.print(self._folder.describe(self._saved_step, self._best))
        except (ResourceError, WorkerFailure):  # it cannot go on, but the state is whole
            with contextlib.suppress(StateLost):
                if not (controller.settings.num_shards > 1 and controller.group.awaits_workers):
                    self._save()
            raise
        except Exception as error:
            controller.announce(error)
            raise
        finally:
            if self._folder is not None:
                with contextlib.closing(self._folder):  # which holds the lock until then
                    self._logs.close_files()
                    stores.settle()
                    stores.wait()

    def _run_intervals(self) -> None:
        controller, options = self._controller, self._options
        stops = [c.on_fit_start(self._trainer, self._history.rows) for c in options.callbacks]
        self._is_stopping = any(stops)
        if options.epochs and not options.max_steps:
            controller.check_schedule(options.epochs)
        if self._is_over():
            why = "a callback has ended the run" if self._is_stopping else "the limit is reached"
            self._console.print(
                f"Nothing left to do at step {self._position().global_step}: {why}."
            )
            return
        while (result := self._run_interval()) is not None:
            if result:
                self._finish_interval(result)
            if self._is_over():
                return

    def _is_over(self) -> bool:
        self._is_stopping = self._controller.group.any_of(self._is_stopping)
        is_done = not self._calls and self._options.limit.is_reached(self._position())
        return self._is_stopping or is_done

    def _run_interval(self) -> Result | None:
        """Returns None if a signal has come, once the run is saved. An empty result is no row."""
        options, calls, position = self._options, self._calls, self._position()
        # If its validation has failed, an interval is unfinished though its training is done.
        if every := options.validate_every:
            start = position.global_step - any(call[BATCH_COUNT] for call in calls)
            end = Limit(None, (start // every + 1) * every)
        else:
            end = Limit(calls[0]["epoch"] if calls else position.epoch + 1, None)
        num_saved = len(calls)

        def is_trained() -> bool:
            now = self._position()
            if now.epoch > position.epoch and now.global_step == position.global_step:
                self._refuse_epoch_without_steps(position)
            if end.is_reached(now) or options.limit.is_reached(now):
                return True
            if len(calls) > num_saved:
                if now.batch == 0:  # an epoch has ended between two validations
                    own = [call for call in calls if call["epoch"] == calls[-1]["epoch"]]
                    self._call_back(self._timed(join_calls(own), own), True, is_validated=False)
                    if self._controller.group.any_of(self._is_stopping):
                        return True
                if now.batch == 0 or now.global_step % (options.checkpoint_every or math.inf) == 0:
                    self._save()
            return False

        validate = self._validate if self._controller.has_validation else None
        result = train_and_validate(lambda: self._train(end), is_trained, validate, calls)
        if result is None:
            if len(calls) > num_saved and self._saved_step != self._position().global_step:
                self._save()
            return None
        self._calls = []
        if position.batch and not any(call[BATCH_COUNT] for call in calls):
            self._save()  # a stream has turned out to end before the position
            return {}
        return self._timed(result, calls)

    def _refuse_epoch_without_steps(self, start: Position) -> None:
        """A limit in steps would never come, and all rows would have the same step."""
        if start.batch:  # it had its steps before
            return
        options = self._options
        cause = "train_epoch takes no batch from its `iterator`, and only those are steps"
        names = [name for name in _GO_BY_STEPS if getattr(options, name)]
        if names := names + ["keep_best"] * (options.keep_best > 1):
            self._save()
            raise ArgumentError(f"{names[0]} goes by steps, but the operator's {cause}.")

    def _train(self, end: Limit) -> Result | None:
        controller, every = self._controller, self._options.checkpoint_every
        if controller.group.any_of(self._interrupts.received is not None):
            self._interrupts.share(signal.SIGTERM)
            return None
        status = controller.status()
        step = status.position.global_step
        stops = [end.steps, self._options.max_steps, every and (step // every + 1) * every]
        stop = min(filter(None, stops), default=None)

        def on_progress(progress: Progress) -> bool:
            self._console.show_progress(status, progress)
            is_long = progress.is_divisible and time.perf_counter() - start > _MAX_CALL_S
            return is_long or self._interrupts.received is not None

        log_every = self._options.log_every if self._keeps_logs else None
        with self._logging():
            start = time.perf_counter()
            results = controller.train(
                stop and stop - step, on_progress=on_progress, log_every=log_every
            )
            seconds = time.perf_counter() - start
            if not status.is_divisible:
                self._refuse_step_at_cut()
            if log_every:
                self._logs.log_entries(results.step_logs())
            return as_plain_data(results.reduced(is_final=False)) | {"seconds": seconds}

    def _refuse_step_at_cut(self) -> None:
        """What ``train_epoch`` means to do once an epoch, it would do in each call."""
        cutters = [n for n in ("checkpoint_every", "validate_every") if getattr(self._options, n)]
        if cutters and (name := self._controller.status().stepped_mid_epoch):
            raise ArgumentError(
                f"With {cutters[0]}, the operator's train_epoch is called several times an epoch, "
                f"and steps its {name} each time. Step that scheduler under "
                "`if iterator.has_ended_epoch:`."
            )

    def _validate(self) -> Result:
        try:
            with self._logging():
                scores: Result = as_plain_data(self._trainer.validate())
        except BaseException as error:
            if not isinstance(error, StateLost):
                self._save()
            raise
        return scores

    def _finish_interval(self, result: Result) -> None:
        self._console.show_result(result)
        best_paths = []
        try:
            self._call_back(result, self._position().batch == 0, is_validated=True)
            self._controller.step_plateaus(result, self._options.goal(result))
        finally:  # a callback's error must not cost the interval
            self._history.append(result)
            self._controller.stores.wait()  # so the logs are one row ahead at most
            try:
                best_paths = self._names_earned(result)
            finally:  # nor must an unknown metric
                self._logs.log_result(as_plain_data(result))
                self._save(best_paths)

    def _names_earned(self, result: Result) -> list[str]:
        """The best checkpoints to write for the history's last row."""
        if self._folder is None:
            return []
        if self._has_lost_save:
            saved = self._controller.group.read_once(self._folder.saved_best)
            rows = [row for row in self._history.rows[:-1] if row["global_step"] in saved.steps]
            self._best, self._has_lost_save = BestCheckpoints(self._options, rows, saved), False
        return self._best.update(result)

    def _note_lost_save(self) -> None:
        self._has_lost_save, self._best.summary = True, ""

    def _call_back(self, result: Result, ends_epoch: bool, is_validated: bool) -> None:
        for callback in self._options.callbacks:
            # EarlyStopping calls its own on_epoch_end, for each validation.
            if ends_epoch and not isinstance(callback, EarlyStopping):
                self._is_stopping |= bool(callback.on_epoch_end(self._trainer, result))
            if is_validated:
                self._is_stopping |= bool(callback.on_validation_end(self._trainer, result))

    def _timed(self, result: Result, calls: list[Result]) -> Result:
        seconds = sum(call["seconds"] for call in calls)
        return result | {
            "global_step": self._position().global_step,
            "seconds": seconds,
            "samples_per_second": result[NUM_SAMPLES] / seconds,
        }

    @contextlib.contextmanager
    def _logging(self) -> Iterator[None]:
        """Write down what rank 0 logs in the block."""
        if self._keeps_logs:
            self._controller.collect_logs(keep_going=True)
        yield
        if self._keeps_logs:
            self._logs.log_entries(self._controller.collect_logs(keep_going=False))

    def _save(self, best_names: list[str] | None = None) -> None:
        if (folder := self._folder) is None:
            return
        stores = self._controller.stores
        # While no worker can be asked, the driver has a state, but only for a file.
        store = stores.files if self._controller.group.awaits_workers else self._store
        state = store.prepare(self._trainer.state_dict)
        position = Position(state["epoch"], global_step=state["position"]["global_step"])
        self._saved_step = step = position.global_step
        is_final = self._options.limit.is_reached(position)
        own: Result = {"run_id": self._controller.run_id, "unfinished": list(self._calls)}
        own |= self._history.for_checkpoint(is_final or self._is_stopping)
        if self._is_leader:
            folder.upload_logs()
        # last.pt comes last, so that a run that is killed in between repeats the interval.
        paths = [folder.location_of(name) for name in (*(best_names or ()), "last.pt")]
        outranked = self._best.take_outranked()
        if state.get("non_finite") and self._has_finite_checkpoint:
            paths, outranked = [folder.location_of(_NON_FINITE_FILE)], []
            self._warn_of_divergence(state["non_finite"][0], step, paths[0])
        else:
            self._has_finite_checkpoint, self._has_diverged = not state.get("non_finite"), False
        stores.wait()
        save = BackgroundSave(paths, partial(folder.delete, outranked), self._note_lost_save)
        store.save_in_background(state, {"fit": own}, save)

    def _warn_of_divergence(self, name: str, step: int, path: str) -> None:
        if not self._has_diverged:
            self._has_diverged = True
            warnings.warn(
                f"At step {step}, `{name}` is not finite. last.pt and best.pt keep their finite "
                f"weights, and later states go to {path}.",
                stacklevel=1,
            )

    def _resume(self) -> None:
        controller, folder = self._controller, self._folder
        state, saved_best, new_id = controller.group.read_once(
            lambda: (
                folder.open() if folder else None,
                folder.saved_best() if folder else SavedBest({}),
                self._new_run_id,
            )
        )
        if folder is not None:
            # A file cannot take the place of a folder in one move.
            if controller.group.read_once(folder.has_sharded_checkpoints):
                self._store = controller.stores.folders
            if self._store is controller.stores.folders:
                controller.stores.folders.check(folder.location_of(""))
        if folder is not None and state is not None:
            self._go_on_from(state, folder.location_of("last.pt"))
        is_new = folder is not None and state is None
        run_id = new_id if is_new else controller.run_id or new_id
        controller.begin_run(run_id)
        self._best = BestCheckpoints(self._options, self._history.rows, saved_best)
        logs_dir = folder.logs_dir if folder is not None and self._is_leader else None
        step = self._position().global_step
        is_renumbered = folder is not None and folder.is_renumbered
        self._logs.open(
            logs_dir, run_id, controller.config, self._history.rows, step, is_renumbered
        )

    def _go_on_from(self, state: dict[str, Any], source: str) -> None:
        controller, saved_step = self._controller, state.get("position", {}).get("global_step", 0)
        if self._position().global_step == 0:
            # One that has lost its workers' state already is that run, perhaps through a load.
            is_own = controller.run_id is not None and controller.run_id == run_id_of(state)
            controller.resume(state, source, as_same_run=not is_own)
        elif controller.run_id is None or controller.run_id != run_id_of(state):
            raise ArgumentError(
                f"{source} is from another run, and resuming it would discard what this "
                "trainer has learned. Choose another run_dir, or use a new trainer."
            )
        if (step := self._position().global_step) < saved_step:
            raise ArgumentError(
                f"This trainer is at step {step}, behind {source}. Load that to resume it, "
                "or choose another run_dir to go on from here."
            )
        self._has_finite_checkpoint = not state.get("non_finite")
        self._history = History.of(state)
        self._calls = state.get("fit", {}).get("unfinished", []) if step == saved_step else []
        self._console.print(f"Resuming {source} at step {step}.")
        if self._folder is not None and self._folder.is_renumbered:
            self._console.print(
                "It has counted batches, and now counts updates, as max_steps does."
            )

    def _position(self) -> Position:
        return self._controller.status().position


def _describe_loss(loss: StateLost, folder: RunFolder) -> str:
    if not loss.step:
        return f"{loss.why} Going on from the last checkpoint."
    step = folder.last_step()
    return (
        f"{loss.why} Going on from the last checkpoint, at step {step}: "
        f"{loss.step - step} step(s) are lost, and will be repeated."
    )
