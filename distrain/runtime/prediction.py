"""Collect the workers' predictions in the data's order, in memory or in a folder."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import fsspec
import torch

from distrain.checkpoint.atomic import PathLike, replacing
from distrain.containers import leaves
from distrain.data.reader import Position
from distrain.errors import ArgumentError, RunError
from distrain.metrics.outputs import Output, join_outputs
from distrain.runtime.group import WorkerGroup
from distrain.runtime.retries import Retries
from distrain.session.loaders import GivenData
from distrain.worker import Worker

_PIECE_BYTES = 16 * 2**20
_MAX_BATCHES = 1024  # in a piece, since the size of objects other than arrays is not known


def predict(group: WorkerGroup, data: GivenData, ema: bool) -> Any:
    outputs: list[Output] = []
    for piece in _pieces(group, data, ema):
        if not outputs:
            join_outputs(piece)  # so that outputs that cannot be joined fail at once
        outputs += piece
    return join_outputs(outputs)


def predict_to(folder: PathLike, group: WorkerGroup, data: GivenData, ema: bool) -> None:
    folder = os.path.expanduser(folder)
    group.write_once(partial(_prepare, folder))
    for number, piece in enumerate(_pieces(group, data, ema)):
        joined = join_outputs(piece, as_plain_data=True)
        group.write_once(partial(_write, joined, f"{folder}/part-{number:06d}.pt"))


def _pieces(group: WorkerGroup, data: GivenData, ema: bool) -> Iterator[list[Output]]:
    """The data is sent once, and again after a recovery, which goes on with the same piece."""
    retries, position, limit, is_last = Retries(group), Position(), 1, False
    while not is_last:
        given = (data, position, limit, ema)
        first_try = (None, *given[1:]) if position.batch else given
        pieces = retries.repeat(Worker.predict, *first_try, after_failure=given)
        indices = sorted({index for piece in pieces for index in piece.outputs})
        outputs = [piece.outputs[i] for i in indices for piece in pieces if i in piece.outputs]
        if outputs:
            yield outputs
        size = sum(getattr(leaf, "nbytes", 0) for leaf in leaves(outputs))
        limit = max(1, min(_MAX_BATCHES, 32 * limit, limit * _PIECE_BYTES // (size or 1)))
        _, position, is_last = pieces[0]


def _prepare(folder: str) -> None:
    try:
        filesystem, path = fsspec.core.url_to_fs(folder, skip_instance_cache=True)
        filesystem.makedirs(path, exist_ok=True)
        names = [name.rpartition("/")[2] for name in filesystem.find(path, maxdepth=1)]
    except (OSError, ImportError, ValueError) as error:
        raise ArgumentError(f"Cannot write predictions to {folder}: {error}") from error
    if any(name.startswith("part-") for name in names):
        raise ArgumentError(f"{folder} holds the parts of an earlier prediction. Choose another.")


def _write(outputs: Any, path: str) -> None:
    try:
        with replacing(path) as file:
            torch.save(outputs, file)
    except (OSError, RuntimeError) as error:
        raise RunError(f"Cannot write {path}: {error.__context__ or error}") from error
