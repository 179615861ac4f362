"""Keep two runs from writing to one URL, where there are no locks.

The holder renews a small file. A claim ends with its process, if that was on this machine, and
otherwise when it has not been renewed for a while.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from typing import Any

import psutil
from fsspec import AbstractFileSystem

from distrain.errors import ArgumentError, RunError

_FILE = ".claim"
_RENEW_S = 10.0
_LEASE_S = 60.0


class Claim:
    """Owns the file, and the thread that renews it."""

    def __init__(self, filesystem: AbstractFileSystem, root: str, location: str) -> None:
        self._filesystem, self._path, self._location = filesystem, f"{root}/{_FILE}", location
        self._own = {"id": uuid.uuid4().hex, "host": socket.gethostname(), "pid": os.getpid()}
        self._own["started"] = psutil.Process().create_time()
        self._is_released = threading.Event()
        self._writing = threading.Lock()
        filesystem.makedirs(root, exist_ok=True)
        if (held := self._read()) is not None:
            if self._is_alive(held):
                raise self._refusal(held)
            self._remove()
        try:  # a conditional write, where the store has those
            filesystem.pipe_file(self._path, self._content(), mode="create")
        except FileExistsError:
            if (held := self._read() or {}).get("id") != self._own["id"]:  # or it was sent twice
                raise self._refusal(held) from None
        threading.Thread(target=self._renew, name="distrain-claim", daemon=True).start()

    def check(self) -> None:
        """Before each write. The claim may have run out while the store was away."""
        if (self._read() or {}).get("id") != self._own["id"]:  # the other may have ended too
            raise RunError(
                f"Another fit has taken over {self._location}, or its {_FILE} was deleted. So "
                "this one writes no more there. trainer.save still works."
            )

    def release(self) -> None:
        """If the store does not answer, the claim is left to run out."""

        def remove() -> None:
            with self._writing, contextlib.suppress(Exception):  # each store has its own
                self.check()
                self._remove()

        self._is_released.set()
        _released.add(self._own["id"])
        removing = threading.Thread(target=remove, name="distrain-claim", daemon=True)
        removing.start()
        removing.join(_RENEW_S)

    def _is_alive(self, held: dict[str, Any]) -> bool:
        if held.get("host") == self._own["host"]:
            with contextlib.suppress(psutil.Error, KeyError):
                process = psutil.Process(held["pid"])
                is_same = abs(process.create_time() - held["started"]) < 2
                is_running = is_same and process.status() != psutil.STATUS_ZOMBIE
                return is_running and held["id"] not in _released
            return False
        wait_s = min(_LEASE_S, held.get("renewed", 0) + _LEASE_S - time.time())
        if wait_s > 0:
            print(f"Waiting up to {wait_s:.0f} s to see if the fit in {self._location} still runs.")
        end = time.monotonic() + wait_s
        while time.monotonic() < end:
            time.sleep(_RENEW_S / 5)
            if (now := self._read()) != held:
                return now is not None
        return False

    def _renew(self) -> None:
        while not self._is_released.wait(_RENEW_S):
            with self._writing, contextlib.suppress(Exception):  # a save reports such a failure
                self.check()
                if not self._is_released.is_set():
                    self._filesystem.pipe_file(self._path, self._content())

    def _content(self) -> bytes:
        return json.dumps(self._own | {"renewed": time.time()}).encode()

    def _read(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads(self._filesystem.cat_file(self._path)))
        except FileNotFoundError:
            return None
        except (json.JSONDecodeError, UnicodeError, TypeError):  # a kill has cut it short
            return {}

    def _remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._filesystem.rm_file(self._path)

    def _refusal(self, held: dict[str, Any]) -> ArgumentError:
        where = f", as process {held['pid']} on {held.get('host')}" if "pid" in held else ""
        return ArgumentError(f"Another fit is running in {self._location}{where}.")


_released: set[Any] = set()  # this process's own, whose files may have stayed
