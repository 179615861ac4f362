"""Checkpoint formats, and how they are written and read."""

from distrain.checkpoint.atomic import PathLike
from distrain.checkpoint.file import read, write

__all__ = ["PathLike", "read", "write"]
