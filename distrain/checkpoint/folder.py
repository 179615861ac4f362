"""A sharded checkpoint: a folder into which each worker writes a file. See docs/formats.md.

Each save has a subfolder of its own. The manifest names the one that counts, and is replaced only
once that has all its files. So a kill at any time leaves the old checkpoint or the new one.
"""

import contextlib
import filecmp
import json
import os
import re
import shutil
import uuid
from collections import defaultdict
from typing import Any, NamedTuple

from fsspec import AbstractFileSystem

from distrain.checkpoint import tree
from distrain.checkpoint.atomic import opened, replacing
from distrain.checkpoint.file import write
from distrain.checkpoint.format import RANK_STATES, State
from distrain.checkpoint.shard_file import Piece, Rows, ShardFile, read_header, read_if_stored
from distrain.checkpoint.storage import explained, kind_of, move, names_in, resolve
from distrain.containers import map_leaves
from distrain.distributed.shards import is_sharded, local, rows_of
from distrain.errors import CheckpointError

FOLDER_FORMAT = 1
MANIFEST = "checkpoint.json"

# The entries whose tensors stay in the files until they are used. Format 2 has `accumulation`.
_BULK = ("models", "optimizers", "ema", "attributes", "accumulation", "held", "operator", "by_rank")
# A one-file checkpoint that stands for the folder while that has no manifest.
_LONE_FILE = ".distrain-earlier.pt"
_SUBFOLDER = re.compile(r"shards-[0-9a-f]{12}")


class Save(NamedTuple):
    """One save into one folder."""

    location: str
    subfolder: str
    num_files: int

    def file_of(self, rank: int) -> str:
        return f"{self.location}/{self.subfolder}/{rank:05}-of-{self.num_files:05}.safetensors"


def new_subfolder() -> str:
    return f"shards-{uuid.uuid4().hex[:12]}"


def absolute(location: str) -> str:
    """As workers need it, which may have another working directory."""
    return location.rstrip("/") if "://" in location else os.path.abspath(location)


def is_folder(location: str) -> bool:
    return kind_of(location) == "directory"


def exists(location: str) -> bool:
    """Whether there is a checkpoint, of either kind. A first save that was cut short is none."""
    return _has_own_checkpoint(location) or _earlier_file(location) is not None


def make_room(location: str) -> None:
    """Move a one-file checkpoint into a folder of its name, where it counts until the commit."""
    with _writing(location):
        filesystem, path = resolve(location)
        aside = path + _LONE_FILE  # where `lone_file` finds it, if a kill comes between the moves
        if kind_of(location) == "file":
            move(filesystem, path, aside)
        if kind_of(location.rstrip("/") + _LONE_FILE) == "file":
            filesystem.makedirs(path, exist_ok=True)
            move(filesystem, aside, f"{path}/{_LONE_FILE}")


def lone_file(location: str) -> str | None:
    """The one-file checkpoint that stands for this folder, if any does."""
    return None if _has_own_checkpoint(location) else _earlier_file(location)


def write_lone_file(state: State, location: str) -> None:
    """A file cannot take a folder's place in one move, so it goes inside and unseats the shards."""
    make_room(location)
    write(state, f"{location}/{_LONE_FILE}")
    filesystem, path = resolve(location)
    with _writing(location), contextlib.suppress(FileNotFoundError):
        filesystem.rm_file(f"{path}/{MANIFEST}")


def contents_of(state: State, rank_state: Any, rank: int, is_first_copy: bool) -> ShardFile:
    """Rank 0 has all whole tensors, and the ranks of the first copy have their shards."""
    encoder = tree.Encoder()
    contents = {"state": encoder.encode(state, "")}
    if rank:
        contents = {}
        encoder.forget_whole_tensors()
    contents["rank_state"] = encoder.encode(rank_state, f"{RANK_STATES}.{rank}")
    tensors = {
        key: Rows(local(tensor), rows_of(tensor).start if is_sharded(tensor) else 0)
        for key, tensor in encoder.tensors.items()
        if not is_sharded(tensor) or (is_first_copy and rows_of(tensor))
    }
    return ShardFile(contents, tensors)


def write_file(save: Save, rank: int, contents: ShardFile) -> None:
    with _writing(save.location), replacing(save.file_of(rank)) as file:
        contents.write_to(file, save.subfolder)


def is_whole(save: Save) -> bool:
    with _writing(save.location):
        found = set(names_in(f"{save.location}/{save.subfolder}"))
    return all(os.path.basename(save.file_of(rank)) in found for rank in range(save.num_files))


def is_committed(save: Save) -> bool:
    try:
        return _committed(save.location) == save
    except CheckpointError:  # it is not known
        raise
    except ValueError:
        return False


def commit(save: Save) -> None:
    """Make it the one that counts, and delete the others. Several workers may do so at once."""
    manifest = {"format": FOLDER_FORMAT, "subfolder": save.subfolder, "num_files": save.num_files}
    with _writing(save.location):
        with replacing(f"{save.location}/{MANIFEST}") as file:
            file.write(json.dumps(manifest).encode() + b"\n")
        filesystem, path = resolve(save.location)
        for name in names_in(save.location):
            if name == _LONE_FILE or (_SUBFOLDER.fullmatch(name) and name != save.subfolder):
                _remove(filesystem, f"{path}/{name}")


def copy(source: str, target: str) -> None:
    """A checkpoint of either kind. Until the copy is whole, ``target`` keeps one of that kind."""
    source = lone_file(source) or source
    if not is_folder(source):
        if is_folder(target):
            delete(target)
        _copy_file(source, target)
        return
    save = _committed(source)
    copied = save._replace(location=target)
    make_room(target)
    for rank in range(save.num_files):
        _copy_file(save.file_of(rank), copied.file_of(rank))
    commit(copied)


def are_same(first: str, second: str) -> bool:
    """For local checkpoints of either kind. A manifest names one save, and no other."""
    paths = [f"{path}/{MANIFEST}" if is_folder(path) else path for path in (first, second)]
    return all(map(os.path.exists, paths)) and filecmp.cmp(paths[0], paths[1], shallow=False)


def delete(location: str) -> None:
    """A checkpoint of either kind. The manifest goes first, so that no part of one is left."""
    with explained("Cannot delete", location):
        filesystem, path = resolve(location)
        has_manifest = is_folder(location)
        _remove(filesystem, path + _LONE_FILE)
        if has_manifest:
            _remove(filesystem, f"{path}/{MANIFEST}")
        _remove(filesystem, path)


def new_probe(location: str) -> str:
    """A new file, to be deleted soon. Whoever ``sees`` it shares this storage."""
    probe = f"{location}/.probe-{uuid.uuid4().hex[:8]}"
    with _writing(location), replacing(probe) as file:
        file.write(b".")
    return probe


def sees(location: str) -> bool:
    return kind_of(location) is not None


def read(location: str) -> State:
    """The weights and moments are not read, until they are used."""
    try:
        save = _committed(absolute(location))
        headers = [read_header(save.file_of(rank)) for rank in range(save.num_files)]
        _refuse_other_saves(save, [contents.get("subfolder") for contents, _ in headers])
        pieces: dict[str, list[Piece]] = defaultdict(list)
        for _, found in headers:
            for key, piece in found.items():
                pieces[key].append(piece)
        decode = tree.decoder(pieces)
        state: State = decode(headers[0][0]["state"])
        state |= {k: map_leaves(read_if_stored, v) for k, v in state.items() if k not in _BULK}
        return state | {RANK_STATES: [decode(contents["rank_state"]) for contents, _ in headers]}
    except CheckpointError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise CheckpointError(f"Cannot read {location}: {error}") from error


def _refuse_other_saves(save: Save, subfolders: list[str | None]) -> None:
    """Each file says which save has written it, unless an earlier release has."""
    for rank, subfolder in enumerate(subfolders if any(subfolders) else ()):
        if subfolder != save.subfolder:
            raise ValueError(f"{save.file_of(rank)} is from another save.")


def _has_own_checkpoint(location: str) -> bool:
    kind = kind_of(location)
    return sees(f"{location.rstrip('/')}/{MANIFEST}") if kind == "directory" else kind is not None


def _earlier_file(location: str) -> str | None:
    places = (location.rstrip("/") + suffix for suffix in (f"/{_LONE_FILE}", _LONE_FILE))
    return next((place for place in places if kind_of(place) == "file"), None)


def _committed(location: str) -> Save:
    with explained("Cannot read", location):
        try:
            with opened(f"{location}/{MANIFEST}") as file:
                text = file.read()
        except FileNotFoundError:
            text = None
    if text is None:
        raise ValueError(f"it is a folder with no {MANIFEST}, so no save has ended in it.")
    try:
        manifest = json.loads(text)
        if (version := manifest["format"]) <= FOLDER_FORMAT:
            save = Save(location, manifest["subfolder"], manifest["num_files"])
            if not (_SUBFOLDER.fullmatch(save.subfolder) and save.num_files > 0):
                raise ValueError
            return save
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"its {MANIFEST} is damaged.") from None
    raise ValueError(f"it has folder format {version}. Upgrade distrain.")


def _copy_file(source: str, target: str) -> None:
    """A failure between local files stays an ``OSError``."""
    is_local = "://" not in source + target
    with (
        contextlib.nullcontext() if is_local else explained(f"Cannot copy {source} to", target),
        opened(source) as original,
        replacing(target) as file,
    ):
        shutil.copyfileobj(original, file)


def _remove(filesystem: AbstractFileSystem, path: str) -> None:
    """Not with ``rm``, which reads `?` and `[` as a pattern. Another worker may be at it too."""
    with contextlib.suppress(OSError):
        entries = {path: filesystem.info(path)} | filesystem.find(path, withdirs=True, detail=True)
        for name, entry in sorted(entries.items(), reverse=True):
            with contextlib.suppress(OSError):
                (filesystem.rmdir if entry["type"] == "directory" else filesystem.rm_file)(name)


def _writing(location: str) -> contextlib.AbstractContextManager[None]:
    return explained("Cannot write", location)
