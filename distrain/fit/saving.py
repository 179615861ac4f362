"""Write a fit's checkpoints into its run folder.

A store at a URL may be away for a while. A file's state is on the driver, so ``Uploads`` sends
the same one again. Workers do not keep their shards of a failed save, so a new save is made.
"""

import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from distrain.checkpoint.format import State
from distrain.data.reader import Position
from distrain.errors import CheckpointError, RunError
from distrain.fit.best import BestCheckpoints, SavedBest
from distrain.fit.options import FitOptions
from distrain.fit.record import Record
from distrain.fit.run_folder import RunFolder
from distrain.fit.uploads import Uploads, Write
from distrain.runtime.controller import Controller
from distrain.runtime.stores import BackgroundSave, CheckpointStore, write_file

_NON_FINITE_FILE = "non-finite.pt"
_SAVE_EVERY_S = 600.0
_RETRY_S = 5.0  # after a failed sharded save, once training is over
_RETRY_IN_TRAINING_S = 60.0


class Saver:
    """Owns which checkpoints are due, and the saves that are under way."""

    def __init__(
        self,
        controller: Controller,
        options: FitOptions,
        folder: RunFolder,
        state_dict: Callable[[], State],
    ) -> None:
        self._controller, self._options, self._folder = controller, options, folder
        self._state_dict, self._store = state_dict, controller.stores.default
        timeout_s = controller.settings.stall_timeout_s
        self._uploads = Uploads(folder.location_of(""), timeout_s, folder.check_claim)
        self._is_unranked = False  # whether the last row has yet to be compared with the best
        self._earned: list[str] = []  # the best checkpoints that the next save must write
        self._best = BestCheckpoints(options, [], SavedBest({}))
        self._has_lost_save = False  # since `_best` was last told what the folder holds
        self._failure: CheckpointError | None = None  # of the latest sharded save to a URL
        self._has_finite_checkpoint = self._has_diverged = False
        self.step: int | None = None  # of the latest save that was begun
        self._due_at = time.monotonic() + _SAVE_EVERY_S

    @property
    def is_due(self) -> bool:
        """By time alone. Under a launcher the processes may differ on that."""
        return time.monotonic() > self._due_at

    def choose_store(self) -> None:
        controller = self._controller
        # A file cannot take the place of a folder in one move.
        if controller.group.read_once(self._folder.has_sharded_checkpoints):
            self._store = controller.stores.folders
        if self._store is controller.stores.folders:
            controller.stores.folders.check(self._folder.location_of(""))

    def begin(self, state: State | None, record: Record, left: dict[str, Write] | None) -> None:
        """``state`` is the folder's. ``left`` is from an earlier fit that has failed to save."""
        if left:
            self._uploads.submit(left)
            self._uploads.wait()
        saved = self._controller.group.read_once(self._folder.saved_best)
        self._best = BestCheckpoints(self._options, record.history.rows, saved)
        self._has_finite_checkpoint = state is not None and not state.get("non_finite")
        self._has_lost_save = left is not None

    def note_row(self) -> None:
        self._is_unranked = True

    def catch_up(self) -> None:
        """Wait for the save before, so that the logs are one row ahead at most."""
        try:
            self._controller.stores.wait()
        except CheckpointError as error:
            self._outlast(error)

    def save(self, record: Record) -> None:
        controller, folder = self._controller, self._folder
        if self._is_unranked:
            self._is_unranked = False  # first, so that the save after an unknown metric works
            self._earned += self._names_earned(record)
        stores, self._due_at = controller.stores, time.monotonic() + _SAVE_EVERY_S
        # While no worker can be asked, the driver has a state, but only for a file.
        store = stores.files if controller.group.awaits_workers else self._store
        state = store.prepare(self._state_dict)
        position = Position(state["epoch"], global_step=state["position"]["global_step"])
        self.step = step = position.global_step
        is_final = self._options.limit.is_reached(position) or record.ended is not None
        own = {"fit": {"run_id": controller.run_id} | record.for_checkpoint(is_final)}
        names, outranked = self._names_to_write(state.get("non_finite"), step)
        if folder.is_remote and store is stores.files:
            self._upload(state | own, names, outranked)
        else:
            self._write_in_background(store, state, own, names, outranked)
        self._earned = []

    def finish(self, record: Record) -> None:
        """Return once the latest save is whole. One that is lost is made again."""
        controller = self._controller
        end = time.monotonic() + controller.settings.stall_timeout_s
        while not self._is_whole():
            if self._failure is not None:
                if controller.group.any_of(time.monotonic() > end):
                    raise self._failure
                time.sleep(_RETRY_S)
            self.save_at_end(record)
        if controller.group.is_lost:
            self.wait_for_files()
        else:
            controller.group.write_once(self.wait_for_files)

    def save_at_end(self, record: Record) -> None:
        """Also as a best checkpoint, if the trainer's state has earned one that was lost."""
        is_validated = bool(record.history.rows) and not (record.calls or record.round)
        self._is_unranked |= is_validated and self._has_lost_save
        self.save(record)

    def wait_for_files(self) -> None:
        """For what this process writes, so it needs no other."""
        self._controller.stores.files.wait()
        if self._folder.is_remote and self._controller.group.is_leader:
            self._uploads.wait()
            self._uploads.submit({"logs": self._folder.join_logs})
            self._uploads.wait()

    def give_up(self) -> dict[str, Write]:
        """The best checkpoints that still wait, whose states the trainer has left behind."""
        left = self._uploads.close()
        return {name: write for name, write in left.items() if "best" in name}

    def summary(self) -> str | None:
        if self.step is None or self._has_diverged:
            return None
        line = f"Saved step {self.step} in {self._folder.location_of('last.pt')}."
        return f"{line} best.pt has {self._best.summary}." if self._best.summary else line

    def close(self) -> None:
        self._uploads.close()
        self._controller.stores.settle()
        with suppress(CheckpointError):  # `finish` has raised it, or a second signal has come
            self._controller.stores.files.wait()

    def _names_earned(self, record: Record) -> list[str]:
        """The best checkpoints to write for the history's last row."""
        *earlier, result = record.history.rows
        if self._has_lost_save:
            if (saved := self._controller.group.read_once(self._saved_best)) is None:
                return []
            rows = [row for row in earlier if row["global_step"] in saved.steps]
            self._best, self._has_lost_save = BestCheckpoints(self._options, rows, saved), False
        return self._best.update(result)

    def _names_to_write(
        self, non_finite: list[str] | None, step: int
    ) -> tuple[list[str], list[str]]:
        """And those to delete afterwards."""
        outranked = self._best.take_outranked()
        if non_finite and self._has_finite_checkpoint:
            self._warn_of_divergence(non_finite[0], step)
            return [_NON_FINITE_FILE], []
        self._has_finite_checkpoint, self._has_diverged = not non_finite, False
        # last.pt comes last, so that a run that is killed in between repeats the interval.
        return [*dict.fromkeys(self._earned), "last.pt"], outranked

    def _write_in_background(
        self,
        store: CheckpointStore,
        state: State,
        own: State,
        names: list[str],
        outranked: list[str],
    ) -> None:
        """A local file, or shards anywhere."""
        folder = self._folder
        self.catch_up()
        self._upload({}, [], [])  # only the logs
        paths = list(map(folder.location_of, names))
        try:
            if folder.is_remote:
                self._controller.group.read_once(folder.check_claim)
            save = BackgroundSave(paths, partial(folder.delete, outranked), self._note_lost_save)
            store.save_in_background(state, own, save)
            self._failure = None
        except CheckpointError as error:
            self._outlast(error)

    def _is_whole(self) -> bool:
        try:
            return self._controller.stores.folders.wait() and self._failure is None
        except CheckpointError as error:
            self._outlast(error)
            return False

    def _upload(self, state: State, names: list[str], outranked: list[str]) -> None:
        folder = self._folder
        if folder.is_remote and self._controller.group.is_leader:
            writes: dict[str, Write] = {"logs": folder.upload_logs}
            writes |= {name: partial(write_file, state, folder.location_of(name)) for name in names}
            writes |= {f"delete {name}": partial(self._try_to_delete, name) for name in outranked}
            self._uploads.submit(writes, outranked)

    def _try_to_delete(self, name: str) -> None:
        with suppress(CheckpointError, OSError):  # some buckets allow only writes
            self._folder.delete([name])

    def _saved_best(self) -> SavedBest | None:
        try:
            return self._folder.saved_best()
        except (CheckpointError, RunError):
            if not self._folder.is_remote:
                raise
            return None

    def _outlast(self, error: CheckpointError) -> None:
        """The workers have failed to write. A store at a URL may come back, and a disk will not."""
        if not self._folder.is_remote:
            self._note_lost_save()
            raise error
        if not self._has_lost_save:
            warnings.warn(
                f"Training goes on, and the save will be tried again. {error}", stacklevel=1
            )
        self._failure, self._due_at = error, time.monotonic() + _RETRY_IN_TRAINING_S
        self._note_lost_save()

    def _note_lost_save(self) -> None:
        self._has_lost_save, self._best.summary = True, ""

    def _warn_of_divergence(self, name: str, step: int) -> None:
        if not self._has_diverged:
            self._has_diverged = True
            warnings.warn(
                f"At step {step}, `{name}` is not finite. last.pt and best.pt keep their finite "
                f"weights, and later states go to {self._folder.location_of(_NON_FINITE_FILE)}.",
                stacklevel=1,
            )
