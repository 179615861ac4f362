"""Checkpoint formats, and how they are written and read."""

from typing import Any

from distrain.checkpoint import file, folder
from distrain.checkpoint.atomic import PathLike
from distrain.checkpoint.file import write

__all__ = ["PathLike", "read", "write"]


def read(path: PathLike, weights_only: bool = True) -> Any:
    """The state in a file or a sharded folder. A folder's tensors are read when they are used."""
    location = file.location_of(path)
    location = folder.lone_file(location) or location
    if folder.is_folder(location):
        return folder.read(location)
    return file.read(location, weights_only)
