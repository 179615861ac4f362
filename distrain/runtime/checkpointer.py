"""Move a state between the workers and a file, or have them write a sharded folder."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from distrain import checkpoint
from distrain.checkpoint import PathLike, folder
from distrain.checkpoint.file import location_of
from distrain.checkpoint.format import State
from distrain.data.stateful import ALL_RANKS
from distrain.engine import outline
from distrain.engine.state import rank_state_in, with_rank_states
from distrain.engine.worker import Worker
from distrain.errors import CheckpointError, DistrainError, ResourceError, RunError
from distrain.runtime.failures import WorkerFailure
from distrain.runtime.group import WorkerGroup
from distrain.runtime.retries import Retries
from distrain.settings import Settings


class _FolderWrite(NamedTuple):
    """Folders that the workers are writing, and what is to follow."""

    locations: list[str]
    then: Callable[[], None]
    if_lost: Callable[[], None]


class Checkpointer:
    """A file passes through the driver, and a folder does not. It owns the background write."""

    def __init__(self, group: Callable[[], WorkerGroup], settings: Settings) -> None:
        self._group, self._is_sharded = group, settings.num_shards > 1
        self._is_for_writing = False
        self._writing: Future[None] | None = None
        self._folders: _FolderWrite | None = None

    @contextmanager
    def for_writing(self) -> Iterator[None]:
        """In this block, a process that writes no files gathers no weights and moments."""
        self._is_for_writing = True
        try:
            yield
        finally:
            self._is_for_writing = False

    def gather(self) -> State:
        """The leader's state, with what each rank holds for itself. It may share their memory."""
        group = self._group()
        if self._is_sharded:
            states = outline.join(Retries(group).repeat(Worker.checkpoint_part))
            return with_rank_states(states[0], list(map(rank_state_in, states, range(len(states)))))
        is_needed = group.is_leader or not self._is_for_writing
        state = group.call_leader(Worker.checkpoint_view if is_needed else Worker.state_outline)
        has_rank_state = state["accumulation"] is not None or state["operator"] is not None
        has_rank_state |= group.may_have_rank_state or bool(state["by_rank"])
        has_rank_state |= any(key != ALL_RANKS for key in state["position"]["stream"] or ())
        if group.num_workers == 1 or not has_rank_state or group.awaits_workers:
            return state
        try:
            return with_rank_states(state, group.call_all(Worker.rank_state))
        except (WorkerFailure, ResourceError) as error:  # it is still a state, and better than none
            message = f"The state lacks what each worker holds for itself. {error}"
            warnings.warn(message, stacklevel=1)
            return state

    def save(self, path: PathLike, metadata: Mapping[str, Any]) -> int:
        """Write the state with further entries that hold no tensors. Returns its global step."""
        with self.for_writing():
            state, group = self.gather() | dict(metadata), self._group()
        self._refuse_drift()
        group.write_once(lambda: checkpoint.write(state, path))
        return int(state["position"]["global_step"])

    def save_folder(
        self, path: PathLike, metadata: Mapping[str, Any], is_shared: bool = True
    ) -> int:
        """As ``save``. Unless it ``is_shared``, the caller joins the workers' own folders later."""
        group, location = self._group(), _location(path)
        self.finish_writing()
        if is_shared:  # under a launcher, the leader's path counts
            location = group.read_once(lambda: location)
            group.write_once(lambda: folder.make_room(location))
            self.check_storage(location)
        self._refuse_drift()
        is_whole = False
        while not is_whole:  # each round that fails has cost a worker
            Retries(group).repeat(
                Worker.write_folders, [location], dict(metadata), False, is_shared
            )
            is_whole = Retries(group).repeat(Worker.finish_writing)[0]
        return group.call_leader(Worker.status).position.global_step

    def check_storage(self, path: PathLike) -> None:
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

    def read(self, path: PathLike, weights_only: bool = True) -> Any:
        self.settle_folders()
        return self._group().read_once(lambda: checkpoint.read(path, weights_only))

    def write_in_background(
        self, snapshot: State, paths: Sequence[PathLike], then: Callable[[], None]
    ) -> None:
        """Write to each path in turn, once the write before has finished, and call ``then``."""

        def write() -> None:
            for location in map(location_of, paths):
                if folder.is_folder(location):
                    folder.write_lone_file(snapshot, location)
                else:
                    checkpoint.write(snapshot, location)
            then()

        if self._group().is_leader:
            self.finish_writing()
            writer = ThreadPoolExecutor(max_workers=1)
            self._writing = writer.submit(write)
            writer.shutdown(wait=False)

    def write_folders_in_background(
        self,
        metadata: State,
        paths: Sequence[PathLike],
        then: Callable[[], None],
        if_lost: Callable[[], None],
    ) -> None:
        """As ``write_in_background``, for the live state.

        ``finish_writing`` calls ``then``, or ``if_lost`` if a worker's death has cost the save.
        """
        self.finish_writing()
        locations = self._group().read_once(lambda: list(map(_location, paths)))
        Retries(self._group()).repeat(Worker.write_folders, locations, metadata, True, True)
        self._folders = _FolderWrite(locations, then, if_lost)

    def finish_writing(self) -> bool:
        """Wait for the background write, and raise what it has raised. Return whether it is whole.

        Under a launcher, all processes call it.
        """
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()
        folders, self._folders = self._folders, None
        if folders is None:
            return True
        if self._group().awaits_workers:  # so none can be asked
            folders.if_lost()
            return False
        if not Retries(self._group()).repeat(Worker.finish_writing)[0]:
            message = f"A worker has died while it wrote {' and '.join(folders.locations)}."
            warnings.warn(f"{message} What was saved there before is kept.", stacklevel=1)
            folders.if_lost()
            return False
        if self._group().is_leader:
            folders.then()
        return True

    def settle_folders(self) -> None:
        """After an error, let the workers finish their write if they still can."""
        with suppress(DistrainError):
            if self._folders is not None:
                self.finish_writing()

    def _refuse_drift(self) -> None:
        group = self._group()
        if not group.awaits_workers and (drift := group.call_leader(Worker.drift)):
            raise RunError(f"Nothing was saved. {drift}")


def _location(path: PathLike) -> str:
    return folder.absolute(location_of(path))
