"""A run folder's logs, which only grow: on a disk, or in an object store, which cannot append."""

import io
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from fsspec import AbstractFileSystem

from distrain.checkpoint.atomic import replacing

METRICS_FILE, SCALARS_FILE, BOARDS = "metrics.jsonl", "scalars.jsonl", "tensorboard"
_PARTS = "log-parts"


class LogFiles(ABC):
    """Each is named by its path within the folder."""

    are_only_parts = False  # whether fits have logged here, and none has ended

    @abstractmethod
    def read(self, name: str) -> bytes:
        """Nothing, if there is no such file."""

    @abstractmethod
    def replace(self, name: str, content: bytes) -> None: ...

    @abstractmethod
    def append(self, name: str, content: bytes) -> None: ...


class LocalLogFiles(LogFiles):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self, name: str) -> bytes:
        path = self._folder / name
        return path.read_bytes() if path.exists() else b""

    def replace(self, name: str, content: bytes) -> None:
        with replacing(self._folder / name) as file:
            file.write(content)

    def append(self, name: str, content: bytes) -> None:
        (path := self._folder / name).parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.write(content)


class RemoteLogFiles(LogFiles):
    """Owns the logs' bytes in memory, where a kill leaves nothing behind.

    ``upload`` sends only what is new, as a part that is named by its offset. TensorBoard reads such
    parts as they are, and ``join`` makes one file of the others.
    """

    def __init__(self, filesystem: AbstractFileSystem, root: str) -> None:
        self._filesystem, self._root = filesystem, root
        self._contents: dict[str, io.BytesIO] = defaultdict(io.BytesIO)
        self._num_sent: dict[str, int] = defaultdict(int)
        self._replaced: set[str] = set()
        self._lock = threading.Lock()  # since another thread uploads
        self._parts = self._stored_parts()
        for name in (METRICS_FILE, SCALARS_FILE):
            content = self._contents[name]
            with suppress(FileNotFoundError):
                content.write(self._download(name))
            self.are_only_parts |= name == METRICS_FILE and bool(self._parts) and not content.tell()
            while (part := _part_name(name, content.tell())) in self._parts:
                content.write(self._download(part))
            self._num_sent[name] = content.tell()

    def read(self, name: str) -> bytes:
        with self._lock:
            return self._contents[name].getvalue()

    def replace(self, name: str, content: bytes) -> None:
        with self._lock:
            if content != self._contents[name].getvalue():
                self._contents[name] = io.BytesIO()
                self._contents[name].write(content)
                self._replaced.add(name)

    def append(self, name: str, content: bytes) -> None:
        with self._lock:
            self._contents[name].write(content)

    def upload(self) -> None:
        for name in sorted(self._replaced):
            self._send_whole(name)
        with self._lock:
            new = {name: self._unsent(name) for name in self._contents}
        for name, content in new.items():
            if content:
                self._send(part := _part_name(name, self._num_sent[name]), content)
                self._parts.add(part)
                self._mark_sent(name, len(content))

    def join(self) -> None:
        self.upload()
        for name in (SCALARS_FILE, METRICS_FILE):
            if any(part.startswith(f"{_PARTS}/{name}") for part in self._parts):
                self._send_whole(name)
        with suppress(OSError):  # most stores have no folders to remove
            self._filesystem.rmdir(f"{self._root}/{_PARTS}")

    def _unsent(self, name: str) -> bytes:
        with self._contents[name].getbuffer() as view:
            return bytes(view[0 if name.startswith(BOARDS) else self._num_sent[name] :])

    def _mark_sent(self, name: str, size: int) -> None:
        with self._lock:
            self._num_sent[name] += size
            if name.startswith(BOARDS):  # never needed again, and large if they hold images
                rest = self._contents[name].getvalue()[size:]
                self._contents[name] = io.BytesIO()
                self._contents[name].write(rest)

    def _send_whole(self, name: str) -> None:
        self._send(name, content := self.read(name))
        for part in sorted(p for p in self._parts if p.startswith(f"{_PARTS}/{name}")):
            with suppress(FileNotFoundError):
                self._filesystem.rm_file(f"{self._root}/{part}")
            self._parts.discard(part)
        self._num_sent[name] = len(content)
        self._replaced.discard(name)

    def _send(self, name: str, content: bytes) -> None:
        path = f"{self._root}/{name}"
        self._filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        self._filesystem.pipe_file(path, content)

    def _download(self, name: str) -> bytes:
        content: bytes = self._filesystem.cat_file(f"{self._root}/{name}")
        return content

    def _stored_parts(self) -> set[str]:
        with suppress(FileNotFoundError):
            paths = self._filesystem.ls(f"{self._root}/{_PARTS}", detail=False)
            return {f"{_PARTS}/{path.rpartition('/')[2]}" for path in paths}
        return set()


def _part_name(name: str, offset: int) -> str:
    return f"{name}.{offset:012}" if name.startswith(BOARDS) else f"{_PARTS}/{name}.{offset:012}"
