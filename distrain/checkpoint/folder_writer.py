"""One rank's part in writing sharded folders, in the background or not."""

import concurrent.futures
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

from distrain.checkpoint import folder
from distrain.checkpoint.folder import Save
from distrain.checkpoint.shard_file import ShardFile
from distrain.distributed.communicator import Communicator
from distrain.errors import CheckpointError


class FolderWriter:
    """Owns the thread that writes. It runs no collective: whoever finds all files commits."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._saves: list[Save] = []
        self._is_shared = True
        self._writing: Future[None] | None = None

    def write(
        self, contents: ShardFile, locations: list[str], in_background: bool, is_shared: bool
    ) -> None:
        """Collective. Unless it ``is_shared``, each rank has a folder of its own."""
        comm = self._comm
        self.wait()
        for location in locations if comm.rank == 0 else ():
            folder.make_room(location)
        if in_background:
            contents.stage()
        # Also a barrier: no rank is still at an earlier save, whose commit would delete this one.
        subfolder = comm.all_gather_object(folder.new_subfolder())[0]
        self._saves = [Save(location, subfolder, comm.size) for location in locations]
        self._is_shared = is_shared
        writer = ThreadPoolExecutor(max_workers=1)
        self._writing = writer.submit(self._write, contents, comm.rank)
        writer.shutdown(wait=False)
        if not in_background:
            self.wait()

    def wait(self) -> None:
        """For this rank's file. An error is left for ``finish``."""
        concurrent.futures.wait([self._writing] if self._writing else [])

    def finish(self) -> bool:
        """Collective. Return whether the saves count, which a replaced worker can prevent."""
        if self._writing is not None:
            self._writing.result()
        by_rank = self._comm.all_gather_object(self._saves)
        saves = next(filter(None, by_rank), None)
        if saves is None or not self._is_shared:
            return saves is not None
        is_done = self._comm.rank == 0 and all(map(_commit, saves))
        is_done = self._comm.broadcast_object(is_done, 0)
        if not is_done and all(by_rank):
            raise CheckpointError(
                f"Cannot write {saves[-1].location}: worker 0 does not see the others' files."
            )
        return is_done

    def _write(self, contents: ShardFile, rank: int) -> None:
        with closing(contents):
            for save in self._saves:
                folder.write_file(save, rank, contents)
                if folder.is_whole(save) if self._is_shared else rank == 0:
                    folder.commit(save)


def _commit(save: Save) -> bool:
    """A network's file system may have shown no rank all files at the time."""
    if not folder.is_committed(save) and folder.is_whole(save):
        folder.commit(save)
    return folder.is_committed(save)
