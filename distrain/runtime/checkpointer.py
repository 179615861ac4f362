"""Move a state between the workers and a file."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from distrain import checkpoint
from distrain.checkpoint import PathLike
from distrain.checkpoint.format import State
from distrain.data.stateful import ALL_RANKS
from distrain.engine.state import with_rank_states
from distrain.engine.worker import Worker
from distrain.errors import ResourceError, RunError
from distrain.runtime.failures import WorkerFailure
from distrain.runtime.group import WorkerGroup


class Checkpointer:
    """Passes one file through the driver. It owns the write that runs in the background."""

    def __init__(self, group: Callable[[], WorkerGroup]) -> None:
        self._group = group
        self._is_for_writing = False
        self._writing: Future[None] | None = None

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
        if not group.awaits_workers and (drift := group.call_leader(Worker.drift)):
            raise RunError(f"Nothing was saved. {drift}")
        self._group().write_once(lambda: checkpoint.write(state, path))
        return int(state["position"]["global_step"])

    def read(self, path: PathLike, weights_only: bool = True) -> Any:
        return self._group().read_once(lambda: checkpoint.read(path, weights_only))

    def write_in_background(
        self, snapshot: State, paths: Sequence[PathLike], then: Callable[[], None]
    ) -> None:
        """Write to each path in turn, once the write before has finished, and call ``then``."""

        def write() -> None:
            for path in paths:
                checkpoint.write(snapshot, path)
            then()

        if self._group().is_leader:
            self.finish_writing()
            writer = ThreadPoolExecutor(max_workers=1)
            self._writing = writer.submit(write)
            writer.shutdown(wait=False)

    def finish_writing(self) -> None:
        """Wait for the background write, and raise what it has raised."""
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()
