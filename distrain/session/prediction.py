"""One rank's part of ``predict``, which the driver asks for piece by piece."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distrain.containers import map_leaves
from distrain.data.loader import DistributedLoader
from distrain.data.reader import LocalBatch, Position
from distrain.session.session import Session
from distrain.step.calls import Call


class Piece(NamedTuple):
    outputs: dict[int, tuple[Any, int]]  # with the number of their samples, by global batch
    position: Position
    is_last: bool


class Prediction:
    """Owns the open loader."""

    def __init__(self, session: Session, loader: DistributedLoader, start: Position) -> None:
        self._session, self._loader, self._position = session, loader, start
        self._is_over = False
        session.learn_inputs()
        seed = session.step.seed
        batches = loader.read(seed, start) if start.batch else loader.read_nonempty(seed)
        self._batches = self._following(batches)

    def next_piece(self, limit: int, ema: bool) -> Piece:
        session, outputs = self._session, {}
        call = Call(self._position, limit, None, self._batches)
        with (
            session.evaluating(ema),
            session.step.evaluating(session.operator, call, "predict") as batches,
            torch.no_grad(),
        ):
            for batch in batches:
                index = self._position.batch - 1
                info = {"batch_idx": index, "global_step": session.step.position.global_step}
                output = session.operator.predict_batch(batch, info)
                if num_samples := session.step.batch.num_samples:
                    outputs[index] = (map_leaves(_to_host, output), num_samples)
        return Piece(outputs, self._position, self._is_over)

    def close(self) -> None:
        self._batches = iter(())
        self._loader.reader.close()

    def _following(self, batches: Iterator[LocalBatch]) -> Iterator[LocalBatch]:
        for batch in batches:
            self._position, self._is_over = self._position.after(batch), batch.is_last
            yield batch
        self._is_over = True


def _to_host(leaf: Any) -> Any:
    """A copy, since a view would take the whole data set along, or be overwritten."""
    return leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf
