"""The loop behind ``TorchTrainer.fit``: train, validate, report, checkpoint, resume."""

import contextlib
import math
import signal
import time
import uuid
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from distrain.callbacks import EarlyStopping
from distrain.checkpoint.format import run_id_of
from distrain.constants import BATCH_COUNT
from distrain.data.reader import Position
from distrain.errors import ArgumentError, ResourceError, RunError
from distrain.fit.callback_round import CallbackRound, name_of
from distrain.fit.console import Console
from distrain.fit.costs import Stopwatch, training_costs
from distrain.fit.history import as_plain_data
from distrain.fit.interval import train_and_validate
from distrain.fit.options import FitOptions, Limit
from distrain.fit.record import Record
from distrain.fit.run_folder import RunFolder
from distrain.fit.run_logs import RunLogs
from distrain.fit.saving import Saver
from distrain.fit.signals import Interrupts
from distrain.fit.uploads import Write
from distrain.metrics.progress import Progress, ProgressBar
from distrain.metrics.reduction import Result, join_calls
from distrain.pipes import ignoring_closed_pipes
from distrain.runtime.controller import Controller
from distrain.runtime.failures import StateLost, WorkerFailure
from distrain.runtime.results import RankResults
from distrain.runtime.retries import DEFAULT_RETRIES

if TYPE_CHECKING:
    from distrain.trainer import TorchTrainer

_GO_BY_STEPS = ("max_steps", "validate_every", "loggers")
_MAX_CALL_S = 30.0  # logs and warnings reach the driver at the end of each call of `train`


class _Unsaved(NamedTuple):
    """What a fit has failed to save, for the next one."""

    place: tuple[str, str | None]  # the folder and the run's id
    step: int | None
    record: Record
    writes: dict[str, Write]


class Fit:
    """One call of ``fit``. It owns the record of the run, and knows how much of that is saved."""

    def __init__(
        self, trainer: "TorchTrainer", controller: Controller, options: FitOptions
    ) -> None:
        self._trainer, self._controller, self._options = trainer, controller, options
        self._is_leader = controller.group.is_leader
        self._folder = None
        if options.run_dir is not None:
            self._folder = RunFolder(options.run_dir, controller.settings.accumulate_batches)
        self._logs = RunLogs(options.loggers if self._is_leader else (), options.run_dir)
        self._bar = ProgressBar(controller.shows_progress)
        self._console = Console(self._bar, options, self._is_leader)
        self._interrupts = Interrupts()
        self._record, self._stopwatch = Record(), Stopwatch()
        self._new_run_id = uuid.uuid4().hex  # the same if the run must start over
        self._saver: Saver | None = None
        self._saved: Any = None  # the record's version in the latest save
        self._is_stopping = False  # because a callback has said so
        self._call_start: float | None = None  # while the workers train
        self._is_validating = False
        self._keeps_logs = self._folder is not None or bool(options.loggers)

    def run(self) -> list[Result]:
        self._options.check_metrics(self._controller.settings, self._controller.validation_sets)
        self._options.goal({})  # which refuses a metric without a mode, before any training
        with ignoring_closed_pipes(), self._interrupts, self._bar, contextlib.closing(self._logs):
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
                    if self._interrupts.received is not None:
                        break
                    self._controller.restart()
                    warnings.warn(_describe_loss(loss, folder), stacklevel=3)
                    self._record, self._call_start = Record(), None
            if self._interrupts.received is None:
                for callback in self._options.callbacks:
                    callback.on_fit_end(self._trainer, self._record.history.rows)
                self._logs.mark_finished()
        return self._record.history.rows

    def _attempt(self) -> None:
        """The end, a signal and an exception all leave through ``_wind_up``."""
        with contextlib.ExitStack() as held:
            with self._announcing_errors():
                self._resume(held)
            try:
                self._run_intervals()
            except BaseException as error:
                self._wind_up_after(error)
                raise
            with self._announcing_errors():
                self._wind_up()

    @contextlib.contextmanager
    def _announcing_errors(self) -> Iterator[None]:
        """Under a launcher, the other processes would wait for this one."""
        try:
            yield
        except Exception as error:
            self._controller.announce(error)
            raise

    def _wind_up(self) -> None:
        if (saver := self._saver) is None or self._folder is None:
            return
        controller, record = self._controller, self._record
        group, is_new = controller.group, record.version != self._saved
        try:
            if is_new if group.is_lost else group.any_of(is_new):
                saver.save_at_end(record)
                self._saved = record.version
            saver.finish(record)
        except Exception:
            place = (self._folder.location_of(""), controller.run_id)
            controller.unsaved_fit = _Unsaved(place, saver.step, record, saver.give_up())
            raise
        if line := saver.summary():
            self._console.print(line)

    def _wind_up_after(self, error: BaseException) -> None:
        """Save the finished steps. If that fails too, the first error is the one to raise."""
        has_workers = not isinstance(error, ResourceError | WorkerFailure)
        if not isinstance(error, Exception) and self._interrupts.received is not None:
            if not self._is_validating:  # a second signal
                return
        elif has_workers:
            told = error if isinstance(error, Exception) else RunError(f"fit has got {error!r}.")
            self._controller.announce(told)
        if self._saver is not None:
            if self._is_worth_saving(error):
                with _noting_failure_on(error):
                    self._save_finished_steps(has_workers)
            with _noting_failure_on(error):
                self._saver.wait_for_files()  # earlier checkpoints may still be on their way

    def _is_worth_saving(self, error: BaseException) -> bool:
        if self._call_start is None:
            return not isinstance(error, StateLost)
        # A refusal says that those steps were not what was asked for. An exit may come anywhere.
        return isinstance(error, Exception) and not isinstance(error, ArgumentError | StateLost)

    def _save_finished_steps(self, has_workers: bool) -> None:
        controller, group = self._controller, self._controller.group
        if self._call_start is not None:
            self._add_call(controller.salvage(has_workers))
            if has_workers:
                self._collect_logs(keep_going=False)
        elif group.runs_the_script:
            with contextlib.suppress(RunError):
                group.recover()
        if controller.settings.num_shards == 1 or not (group.awaits_workers or group.is_lost):
            self._wind_up()

    def _run_intervals(self) -> None:
        controller, options, record = self._controller, self._options, self._record
        for callback in options.callbacks:
            rows, round_ = record.history.rows, record.round
            if round_ is not None and round_.has_reached(callback, options.callbacks):
                rows = [*rows, round_.result]
            self._is_stopping |= bool(callback.on_fit_start(self._trainer, rows))
        if options.epochs and not options.max_steps:
            controller.check_schedule(options.epochs)
        if record.ended != self._ending_by((record.ended or {}).get("by", ())):
            record.ended = None
        if record.round is not None:
            self._call_back(record.round)
        elif self._is_over():
            why = "a callback has ended the run" if self._is_stopping else "the limit is reached"
            self._console.print(
                f"Nothing left to do at step {self._position().global_step}: {why}."
            )
        while not self._is_over() and (result := self._run_interval()) is not None:
            if result:
                self._console.show_result(result)
                self._call_back(CallbackRound(result, self._position().batch == 0, True))

    def _ending_by(self, stoppers: Iterable[str]) -> dict[str, Any] | None:
        """A run stays ended while it has that callback and that limit.

        ``EarlyStopping`` tells from the history, so that more patience lets the run go on.
        """
        others = [c for c in self._options.callbacks if not isinstance(c, EarlyStopping)]
        names = sorted(set(stoppers) & set(map(name_of, others)))
        limit = [self._options.epochs, self._options.max_steps]
        return {"by": names, "limit": limit} if names else None

    def _is_over(self) -> bool:
        is_stopping = self._is_stopping or self._record.ended is not None
        self._is_stopping = self._controller.group.any_of(is_stopping)
        if self._record.calls:  # which a run that has ended must still validate
            return self._is_stopping and self._record.ended is None
        return self._is_stopping or self._options.limit.is_reached(self._position())

    def _run_interval(self) -> Result | None:
        """Returns None if a signal has come. An empty result is no row."""
        options, calls, position = self._options, self._record.calls, self._position()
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
            if end.is_reached(now) or options.limit.is_reached(now) or self._record.ended:
                return True
            if len(calls) > num_saved:
                if now.batch == 0:  # an epoch has ended between two validations
                    own = [call for call in calls if call["epoch"] == calls[-1]["epoch"]]
                    self._call_back(CallbackRound(self._timed(join_calls(own), own), True, False))
                    if self._controller.group.any_of(self._is_stopping):
                        return True
                is_due = now.global_step % (options.checkpoint_every or math.inf) == 0
                if now.batch == 0 or is_due or self._is_save_due():
                    self._save()
            return False

        validate = self._validate if self._controller.has_validation else None
        result = train_and_validate(lambda: self._train(end), is_trained, validate, calls)
        if result is None:
            return None
        if position.batch and not any(call[BATCH_COUNT] for call in calls):
            self._record.calls = []
            self._save()  # a stream has turned out to end before the position
            return {}
        return self._timed(result, calls) | self._stopwatch.take()

    def _refuse_epoch_without_steps(self, start: Position) -> None:
        """A limit in steps would never come, and all rows would have the same step."""
        if start.batch:  # it had its steps before
            return
        options = self._options
        cause = "train_epoch takes no batch from its `iterator`, and only those are steps"
        names = [name for name in _GO_BY_STEPS if getattr(options, name)]
        if names := names + ["keep_best"] * (options.keep_best > 1):
            raise ArgumentError(f"{names[0]} goes by steps, but the operator's {cause}.")

    def _train(self, end: Limit) -> bool:
        """Make one call, unless a signal has come."""
        controller, every = self._controller, self._options.checkpoint_every
        if controller.group.any_of(self._interrupts.received is not None):
            self._interrupts.share(signal.SIGTERM)
            return False
        status = controller.status()
        step = status.position.global_step
        stops = [end.steps, self._options.max_steps, every and (step // every + 1) * every]
        stop = min(filter(None, stops), default=None)

        def on_progress(progress: Progress) -> bool:
            self._console.show_progress(status, progress)
            is_long = progress.is_divisible and time.perf_counter() - start > _MAX_CALL_S
            return is_long or self._interrupts.received is not None

        log_every = self._options.log_every if self._keeps_logs else None
        self._collect_logs(keep_going=True)
        start = self._call_start = time.perf_counter()
        results = controller.train(
            stop and stop - step, on_progress=on_progress, log_every=log_every
        )
        if not status.is_divisible:
            self._refuse_step_at_cut()
        self._add_call(results)
        self._collect_logs(keep_going=False)
        return True

    def _add_call(self, results: RankResults) -> None:
        assert self._call_start is not None
        seconds, self._call_start = time.perf_counter() - self._call_start, None
        if results:
            call = as_plain_data(results.reduced(is_final=False)) | {"seconds": seconds}
            self._record.calls.append(call | results.costs())
            if self._keeps_logs:
                self._logs.log_entries(results.step_logs())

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
        self._is_validating = True
        self._collect_logs(keep_going=True)
        with self._stopwatch.timing("validation_seconds"):
            scores: Result = as_plain_data(self._trainer.validate())
        self._collect_logs(keep_going=False)
        self._is_validating = False
        return scores

    def _call_back(self, round_: CallbackRound) -> None:
        """A validated result becomes a row once all callbacks have had it."""
        record, result = self._record, round_.result
        record.round, record.calls = round_, [] if round_.is_validated else record.calls
        round_.run(self._trainer, self._options.callbacks, lambda: self._controller.num_changes)
        # Under a launcher, this is also where a process learns that another's callback has raised.
        self._is_stopping |= self._controller.group.any_of(bool(round_.stoppers))
        if round_.is_validated:
            self._controller.step_plateaus(result, self._options.goal(result))
        record.round, record.ended = None, self._ending_by(round_.stoppers) or record.ended
        if not round_.is_validated:
            return
        record.history.append(result)
        if self._saver is not None:
            self._saver.note_row()
            self._saver.catch_up()
        self._logs.log_result(as_plain_data(result))
        self._save()

    def _timed(self, result: Result, calls: list[Result]) -> Result:
        step = self._position().global_step
        return result | {"global_step": step} | training_costs(result, calls)

    def _collect_logs(self, keep_going: bool) -> None:
        """Write down what rank 0 has logged since the call with ``keep_going``."""
        group = self._controller.group
        if self._keeps_logs and not (group.awaits_workers or group.is_lost):
            entries = self._controller.collect_logs(keep_going)
            self._logs.log_entries([] if keep_going else entries)

    def _is_save_due(self) -> bool:
        return self._saver is not None and self._controller.group.any_of(self._saver.is_due)

    def _save(self) -> None:
        if self._saver is not None:
            with self._stopwatch.timing("save_seconds"):
                self._saver.save(self._record)
            self._saved = self._record.version

    def _resume(self, held: contextlib.ExitStack) -> None:
        controller, folder, self._saver = self._controller, self._folder, None
        new_id = controller.group.read_once(lambda: self._new_run_id)
        goes_on = folder is None or self._open_folder(folder, held)
        run_id = (controller.run_id or new_id) if goes_on else new_id
        controller.begin_run(run_id)
        files = folder.logs if folder is not None and self._is_leader else None
        step, rows = self._position().global_step, self._record.history.rows
        is_renumbered = folder is not None and folder.is_renumbered
        self._logs.open(files, run_id, controller.config, rows, step, is_renumbered)

    def _open_folder(self, folder: RunFolder, held: contextlib.ExitStack) -> bool:
        """Return whether it belongs to a run that has begun."""
        controller = self._controller
        held.callback(folder.close)  # last, since it holds the lock
        state = controller.group.read_once(folder.open)
        saver = Saver(controller, self._options, folder, self._trainer.state_dict)
        held.callback(saver.close)
        saver.choose_store()
        if state is not None:
            self._go_on_from(state, folder)
        self._saved, left = self._record.version, None
        unsaved, controller.unsaved_fit = controller.unsaved_fit, None
        if unsaved is not None and unsaved.place == (folder.location_of(""), controller.run_id):
            is_at_its_step = unsaved.step == self._position().global_step
            self._record = unsaved.record if is_at_its_step else Record(unsaved.record.history)
            self._saved, left = None, unsaved.writes
        saver.begin(state, self._record, left)
        self._saver = saver
        return state is not None or left is not None

    def _go_on_from(self, state: dict[str, Any], folder: RunFolder) -> None:
        source = folder.location_of("last.pt")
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
        self._record = Record.of(state, is_at_its_step=step == saved_step)
        self._console.print(f"Resuming {source} at step {step}.")
        if folder.is_renumbered:
            self._console.print(
                "It has counted batches, and now counts updates, as max_steps does."
            )

    def _position(self) -> Position:
        return self._controller.status().position


@contextlib.contextmanager
def _noting_failure_on(error: BaseException) -> Iterator[None]:
    try:
        yield
    except Exception as second:
        note = f"The steps since the last checkpoint were not saved. {second}"
        if str(second) != str(error) and note not in getattr(error, "__notes__", ()):
            error.add_note(note)


def _describe_loss(loss: StateLost, folder: RunFolder) -> str:
    if not loss.step:
        return f"{loss.why} Going on from the last checkpoint."
    step = folder.last_step()
    return (
        f"{loss.why} Going on from the last checkpoint, at step {step}: "
        f"{loss.step - step} step(s) are lost, and will be repeated."
    )
