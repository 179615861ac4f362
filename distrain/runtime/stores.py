"""Where checkpoints go: a file, through the driver, or a folder that the workers write."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from distrain import checkpoint
from distrain.checkpoint import PathLike, folder, outline, ranks
from distrain.checkpoint.file import location_of
from distrain.checkpoint.format import State
from distrain.data.stateful import ALL_RANKS
from distrain.errors import CheckpointError, DistrainError, ResourceError, RunError
from distrain.runtime.failures import WorkerFailure
from distrain.runtime.group import WorkerGroup
from distrain.runtime.retries import Retries
from distrain.settings import Settings
from distrain.worker import Worker


class BackgroundSave(NamedTuple):
    paths: Sequence[PathLike]  # written in turn
    then: Callable[[], None]
    if_lost: Callable[[], None]  # since a worker has died


class CheckpointStore(ABC):
    """Owns one kind of checkpoint, and the save of that kind that is under way.

    ``entries`` gives those of each state that the driver holds, and not the workers.
    """

    def __init__(self, group: Callable[[], WorkerGroup], entries: Callable[[], State]) -> None:
        self._group, self._entries = group, entries

    @abstractmethod
    def save(self, path: PathLike, metadata: Mapping[str, Any]) -> int:
        """Write the state with further entries that hold no tensors. Returns its global step."""

    @abstractmethod
    def prepare(self, state_dict: Callable[[], State]) -> State:
        """What the driver needs of a state to save: at least its position and ``non_finite``."""

    @abstractmethod
    def save_in_background(self, prepared: State, metadata: State, save: BackgroundSave) -> None:
        """The caller must first ``wait`` for any earlier save."""

    @abstractmethod
    def wait(self) -> bool:
        """Raise what the background save has raised. Return whether it is whole."""

    def _refuse_drift(self) -> None:
        group = self._group()
        if not group.awaits_workers and (drift := group.call_leader(Worker.drift)):
            raise RunError(f"Nothing was saved. {drift}")


class FileStore(CheckpointStore):
    def __init__(
        self, group: Callable[[], WorkerGroup], entries: Callable[[], State], settings: Settings
    ) -> None:
        super().__init__(group, entries)
        self._needs_all_ranks = settings.num_shards > 1
        self._is_for_writing = False
        self._writing: Future[None] | None = None

    def gather(self) -> State:
        """One rank's state, with what each holds for itself. It may share their memory."""
        return self._from_workers() | self._entries()

    def _from_workers(self) -> State:
        group = self._group()
        if self._needs_all_ranks:
            states = outline.join(Retries(group).repeat(Worker.checkpoint_part))
            return ranks.joined(states[0], list(map(ranks.own_entries, states, range(len(states)))))
        is_needed = group.is_leader or not self._is_for_writing
        state = group.call_leader(Worker.checkpoint_view if is_needed else Worker.state_outline)
        may_differ = state["operator"] is not None or bool(state["by_rank"])
        may_differ |= group.may_have_rank_state
        may_differ |= any(key != ALL_RANKS for key in state["position"]["stream"] or ())
        if group.num_workers == 1 or not may_differ or group.awaits_workers:
            return state
        try:
            return ranks.joined(state, group.call_all(Worker.own_entries))
        except (WorkerFailure, ResourceError) as error:  # it is still a state, and better than none
            message = f"The state lacks what each worker holds for itself. {error}"
            warnings.warn(message, stacklevel=1)
            return state

    def save(self, path: PathLike, metadata: Mapping[str, Any]) -> int:
        state = self.prepare(self.gather) | dict(metadata)
        self._refuse_drift()
        self._group().write_once(lambda: checkpoint.write(state, path))
        return int(state["position"]["global_step"])

    def prepare(self, state_dict: Callable[[], State]) -> State:
        """Meanwhile, a process that writes no files gathers no weights and moments."""
        self._is_for_writing = True
        try:
            return state_dict()
        finally:
            self._is_for_writing = False

    def save_in_background(self, prepared: State, metadata: State, save: BackgroundSave) -> None:
        def write(state: State) -> None:
            for path in save.paths:
                write_file(state, location_of(path))
            save.then()

        if self._group().is_leader:
            writer = ThreadPoolExecutor(max_workers=1)
            self._writing = writer.submit(write, prepared | metadata)
            writer.shutdown(wait=False)

    def wait(self) -> bool:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()
        return True


class FolderStore(CheckpointStore):
    _saving: BackgroundSave | None = None

    def save(self, path: PathLike, metadata: Mapping[str, Any], is_shared: bool = True) -> int:
        """Unless it ``is_shared``, the caller joins the workers' own folders later."""
        group, location = self._group(), _location(path)
        if is_shared:  # under a launcher, the leader's path counts
            location = group.read_once(lambda: location)
            group.write_once(lambda: folder.make_room(location))
            self.check(location)
        self._refuse_drift()
        is_whole = False
        while not is_whole:  # each round that fails has cost a worker
            Retries(group).repeat(
                Worker.write_folders, [location], self._entries() | dict(metadata), False, is_shared
            )
            is_whole = Retries(group).repeat(Worker.finish_writing)[0]
        return group.call_leader(Worker.status).position.global_step

    def check(self, path: PathLike) -> None:
        """Raise unless all workers see what this process writes into that folder."""
        group, location = self._group(), _location(path)
        probe = group.read_once(lambda: folder.new_probe(location))
        try:
            seen = Retries(group).repeat(Worker.sees, probe)
        finally:
            if group.is_leader:
                folder.delete(probe)
        if not all(seen):
            raise CheckpointError(
                f"Worker {seen.index(False)} does not see {location}. Each worker writes its own "
                "file of a sharded checkpoint, so that must be at a URL, or on a disk that all "
                "nodes have mounted at the same path."
            )

    def prepare(self, state_dict: Callable[[], State]) -> State:
        non_finite = Retries(self._group()).repeat(Worker.non_finite_weights)[0]
        now = self._group().call_leader(Worker.status).position
        position = {"global_step": now.global_step}
        return {"epoch": now.epoch, "position": position, "non_finite": non_finite}

    def save_in_background(self, prepared: State, metadata: State, save: BackgroundSave) -> None:
        locations = self._group().read_once(lambda: list(map(_location, save.paths)))
        metadata = self._entries() | metadata
        Retries(self._group()).repeat(Worker.write_folders, locations, metadata, True, True)
        self._saving = save._replace(paths=locations)

    def wait(self) -> bool:
        save, self._saving = self._saving, None
        if save is None:
            return True
        group = self._group()
        is_whole = not group.awaits_workers  # or else none can be asked
        if is_whole and not (is_whole := Retries(group).repeat(Worker.finish_writing)[0]):
            message = f"A worker has died while it wrote {' and '.join(map(str, save.paths))}."
            warnings.warn(f"{message} What was saved there before is kept.", stacklevel=1)
        if not is_whole:
            save.if_lost()
        elif group.is_leader:
            save.then()
        return is_whole


class Stores:
    """Owns a trainer's store of each kind, of which only one writes at a time."""

    def __init__(
        self, group: Callable[[], WorkerGroup], entries: Callable[[], State], settings: Settings
    ) -> None:
        self._group = group
        self.files, self.folders = FileStore(group, entries, settings), FolderStore(group, entries)
        # For what distrain saves by itself: in fit, in a trial and under Ray Train.
        self.default: CheckpointStore = self.folders if settings.strategy == "fsdp" else self.files

    def read(self, path: PathLike, weights_only: bool = True) -> Any:
        self.settle()
        return self._group().read_once(lambda: checkpoint.read(path, weights_only))

    def wait(self) -> bool:
        """Under a launcher, all processes call it."""
        return self.files.wait() and self.folders.wait()

    def settle(self) -> None:
        """After an error, let the workers finish their write if they still can."""
        with suppress(DistrainError):
            self.folders.wait()


def write_file(state: State, location: str) -> None:
    """A checkpoint in one file, also where there has been a sharded one."""
    if folder.is_folder(location):
        folder.write_lone_file(state, location)
    else:
        checkpoint.write(state, location)


def _location(path: PathLike) -> str:
    return folder.absolute(location_of(path))
