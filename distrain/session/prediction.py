"""One rank's part of ``predict``, which the driver asks for piece by piece."""

import enum
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import nn

from distrain.checkpoint.format import State
from distrain.config import to_storable
from distrain.config_reads import untracked
from distrain.containers import map_leaves
from distrain.data.loader import DistributedLoader
from distrain.data.reader import LocalBatch, Position
from distrain.metrics.outputs import Output, to_host
from distrain.session.session import Session
from distrain.state.digest import content_digest, digest
from distrain.step.calls import Call

_DECISIVE = ("models", "held", "extras", "operator", "attributes", "seed")  # in a state


class Task(enum.Flag):
    """What is wanted of each batch."""

    OUTPUTS = enum.auto()
    CHECKSUMS = enum.auto()


class Piece(NamedTuple):
    outputs: dict[int, list[Output]]  # by global batch
    position: Position
    is_last: bool
    checksums: dict[int, list[int]]  # of this rank's inputs, by global batch


class Prediction:
    """Owns the open loader."""

    def __init__(self, session: Session, loader: DistributedLoader, start: Position) -> None:
        self._session, self._loader, self._position = session, loader, start
        self._is_over = False
        self._checksums: dict[int, list[int]] | None = None
        session.learn_inputs()
        seed, cut = session.step.seed, session.micro_batching.cut("predict")
        batches = loader.read(seed, start, cut) if start.batch else loader.read_nonempty(seed, cut)
        self._cut, self._batches = cut, self._following(batches)

    def next_piece(self, limit: int, ema: bool, task: Task) -> Piece:
        self._checksums = {} if Task.CHECKSUMS in task else None
        if Task.OUTPUTS in task:
            outputs = self._outputs(limit, ema)
        else:
            outputs = {}
            for _ in islice(self._batches, limit):
                self._session.context.comm.begin_batch()  # or it would seem to have stalled
        return Piece(outputs, self._position, self._is_over, self._checksums or {})

    def close(self) -> None:
        self._batches = iter(())
        self._loader.reader.close()

    def _outputs(self, limit: int, ema: bool) -> dict[int, list[Output]]:
        outputs: dict[int, list[Output]] = {}
        call = Call(self._position, limit, None, self._batches, self._cut)
        with predicting(self._session, call, ema, {}) as (batches, predict):
            for batch in batches:
                if (output := predict(batch)).num_samples:
                    outputs.setdefault(self._session.step.batch.index, []).append(output)
        return outputs

    def _following(self, batches: Iterator[LocalBatch]) -> Iterator[LocalBatch]:
        for batch in batches:
            if self._checksums is not None and batch.num_samples:
                self._checksums[self._position.batch] = [content_digest(batch.data)]
            self._position, self._is_over = self._position.after(batch), batch.is_last
            yield batch
        self._is_over = True


@contextmanager
def predicting(
    session: Session, call: Call, ema: bool, info: dict[str, Any]
) -> Iterator[tuple[Iterable[Any], Callable[[Any], Output]]]:
    """The call's batches, and a function that gives the outputs of the one at hand, on the CPU."""
    step = session.step

    def predict(batch: Any) -> Output:
        place = {"batch_idx": step.batch.index, "global_step": step.position.global_step}
        output = session.operator.predict_batch(batch, info | place)
        return step.as_output(map_leaves(to_host, output))

    with (
        session.micro_batching.watching("predict"),
        session.evaluating(ema),
        step.evaluating(session.operator, call, "predict") as batches,
        torch.no_grad(),
    ):
        yield batches, predict


def source_checksum(session: Session, state: State, ema: bool) -> int:
    """Of what decides this rank's outputs besides the data: its state, its config and its code."""
    models = nn.ModuleList(session.components.models)
    code = [
        type(session.operator).predict_batch,
        *dict.fromkeys(type(m).forward for m in models.modules()),
    ]
    config = untracked(session.config)
    learned = [state[key] for key in _DECISIVE]
    return content_digest(
        [
            learned,
            list(models.buffers()),  # also those that no checkpoint has
            ema and state["ema"],
            session.step.position.global_step,
            session.context.settings.precision,
            [to_storable(config), digest(config), *map(digest, code)],
        ]
    )
