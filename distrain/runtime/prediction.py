"""Collect the workers' predictions in the data's order, in memory or in a folder."""

import os
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from distrain.checkpoint.atomic import PathLike
from distrain.containers import leaves
from distrain.data.reader import Position
from distrain.metrics.outputs import Output, in_batch_order, join_outputs
from distrain.runtime.group import WorkerGroup
from distrain.runtime.prediction_folder import PredictionFolder, Written
from distrain.runtime.retries import Retries
from distrain.session.loaders import GivenData
from distrain.session.prediction import Task
from distrain.worker import Worker

_PIECE_BYTES = 16 * 2**20
_MAX_BATCHES = 1024  # in a piece, since the size of objects other than arrays is not known


def predict(group: WorkerGroup, data: GivenData, ema: bool) -> Any:
    outputs: list[Output] = []
    for piece in _Pass(group, data, ema).outputs(Task.OUTPUTS):
        if not outputs:
            join_outputs(piece)  # so that outputs that cannot be joined fail at once
        outputs += piece
    return join_outputs(outputs)


def predict_to(location: PathLike, group: WorkerGroup, data: GivenData, ema: bool) -> None:
    """An unfinished folder's parts are kept if they came from the same weights and batches."""
    folder = PredictionFolder(os.path.expanduser(location))
    source = zlib.crc32(repr(Retries(group).repeat(Worker.prediction_source, ema)).encode())
    done, run = group.read_once(folder.begin), _Pass(group, data, ema)
    if done.source == source:
        run.skip(done.num_batches)
    if done != Written(source, done.num_parts, run.position.batch, run.checksum):
        done, run = Written(source), _Pass(group, data, ema)
    for outputs in run.outputs(Task.OUTPUTS | Task.CHECKSUMS):
        before, done = done, Written(source, done.num_parts + 1, run.position.batch, run.checksum)
        group.write_once(
            partial(folder.add, join_outputs(outputs, as_plain_data=True), before, done)
        )
    group.write_once(partial(folder.finish, done))


class _Pass:
    """The data is sent once, and again after a recovery, which goes on with the same piece."""

    def __init__(self, group: WorkerGroup, data: GivenData, ema: bool) -> None:
        self._retries, self._data, self._ema = Retries(group), data, ema
        self._is_over = False
        self.position, self.checksum = Position(), 0  # of the batches so far

    def skip(self, num_batches: int) -> None:
        """Read them, without running the model."""
        while not self._is_over and (left := num_batches - self.position.batch) > 0:
            self._next(min(left, _MAX_BATCHES), Task.CHECKSUMS)

    def outputs(self, task: Task) -> Iterator[list[Output]]:
        limit = 1
        while not self._is_over:
            if outputs := self._next(limit, task):
                yield outputs
            size = sum(getattr(leaf, "nbytes", 0) for leaf in leaves(outputs))
            limit = max(1, min(_MAX_BATCHES, 32 * limit, limit * _PIECE_BYTES // (size or 1)))

    def _next(self, limit: int, task: Task) -> list[Output]:
        given = (self._data, self.position, limit, self._ema, task)
        first_try = (None, *given[1:]) if self.position.batch else given
        pieces = self._retries.repeat(Worker.predict, *first_try, after_failure=given)
        self.position, self._is_over = pieces[0].position, pieces[0].is_last
        for checksum in in_batch_order([piece.checksums for piece in pieces]):
            self.checksum = zlib.crc32(checksum.to_bytes(4), self.checksum)
        return in_batch_order([piece.outputs for piece in pieces])
