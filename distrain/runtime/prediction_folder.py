"""The folder of ``predict(out=)``: its parts, and until the last is written, how far they go."""

import json
import re
import uuid
from typing import Any, NamedTuple

from distrain.checkpoint.atomic import opened, replacing
from distrain.checkpoint.file import torch_save
from distrain.checkpoint.storage import explained, names_in, resolve
from distrain.errors import ArgumentError, CheckpointError, RunError

_RECORD = "UNFINISHED.json"
_OWN_FILE = re.compile(rf"part-(\d+)\.pt|(part-\d+\.pt|{_RECORD})\.\w+\.partial")


class Written(NamedTuple):
    """The first parts of a prediction."""

    source: int = 0  # a checksum of all that decides the outputs, except for the data
    num_parts: int = 0
    num_batches: int = 0
    batches: int = 0  # their checksum


class PredictionFolder:
    """One call's use of it. If a later call takes it over, this one fails."""

    def __init__(self, location: str) -> None:
        self._location, self._writer = location.rstrip("/"), uuid.uuid4().hex
        self._is_cleared = False

    def begin(self) -> Written:
        """Mark it as unfinished. Return what an earlier call has left."""
        try:
            with explained("Cannot write predictions to", self._location):
                names = set(names_in(self._location))
            if _RECORD not in names and any(name.startswith("part-") for name in names):
                raise ArgumentError(
                    f"{self._location} holds the parts of an earlier prediction. Choose another."
                )
            found = self._read()[1] if _RECORD in names else Written()
            if not names.issuperset(map(_name_of, range(found.num_parts))):
                found = Written()
            self._record(found)
        except CheckpointError as error:
            raise ArgumentError(str(error)) from error
        return found

    def add(self, outputs: Any, before: Written, after: Written) -> None:
        try:
            self._prepare(before)
            torch_save(outputs, f"{self._location}/{_name_of(before.num_parts)}")
            self._check_writer()
            self._record(after)
        except CheckpointError as error:
            raise RunError(f"{error}\nThe same call will finish the prediction.") from error

    def finish(self, written: Written) -> None:
        try:
            self._prepare(written)
            self._delete(_RECORD)
        except CheckpointError as error:
            raise RunError(f"{error}\nThe same call will finish the prediction.") from error

    def _prepare(self, kept: Written) -> None:
        """An earlier call's other parts stay until this one has something to put in their place."""
        self._check_writer()
        if self._is_cleared:
            return
        self._record(kept)
        with explained("Cannot write predictions to", self._location):
            for name in filter(None, map(_OWN_FILE.fullmatch, names_in(self._location))):
                if name[1] is None or int(name[1]) >= kept.num_parts:
                    self._delete(name[0])
        self._is_cleared = True

    def _check_writer(self) -> None:
        if self._read()[0] != self._writer:
            raise RunError(f"Another prediction has taken over {self._location}.")

    def _read(self) -> tuple[str | None, Written]:
        with explained("Cannot read", path := f"{self._location}/{_RECORD}"):
            try:
                with opened(path) as file:
                    text = file.read()
            except FileNotFoundError:
                text = b""
        try:
            record = json.loads(text)
            return record["writer"], Written(*(int(record[name]) for name in Written._fields))
        except (ValueError, KeyError, TypeError):
            return None, Written()

    def _record(self, written: Written) -> None:
        record = {"format": 1, "writer": self._writer, **written._asdict()}
        with (
            explained("Cannot write predictions to", self._location),
            replacing(f"{self._location}/{_RECORD}") as file,
        ):
            file.write(json.dumps(record).encode() + b"\n")

    def _delete(self, name: str) -> None:
        with explained("Cannot delete", location := f"{self._location}/{name}"):
            filesystem, path = resolve(location)
            filesystem.rm_file(path)


def _name_of(number: int) -> str:
    return f"part-{number:06d}.pt"
