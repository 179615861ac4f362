"""Checkpoint formats, and how they are written and read."""

from distrain.checkpoint.file import PathLike, read, write

__all__ = ["PathLike", "read", "write"]
