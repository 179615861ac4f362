"""Bring the workers' weights to an export piece by piece, so that no process copies them all."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from distrain.checkpoint import PathLike, outline
from distrain.checkpoint.export import Key, export, export_weights
from distrain.errors import ArgumentError
from distrain.runtime.group import WorkerGroup
from distrain.runtime.retries import Retries
from distrain.session.export import Span
from distrain.session.models import rebuild_models
from distrain.settings import Settings
from distrain.state.weights import plain_name
from distrain.worker import Worker

_MIN_PIECE_BYTES = 2**22
_MAX_PIECES = 64  # since each takes a call, which looks at the whole state


class Export:
    """One call of ``export``."""

    def __init__(self, group: WorkerGroup, settings: Settings, ema: bool) -> None:
        self._group, self._settings, self._ema = group, settings, ema
        self._is_sharded = settings.num_shards > 1
        self._retries = Retries(group)
        self._layout = group.call_leader(Worker.export_layout)

    def write(self, folder: PathLike) -> None:
        group, layout = self._group, self._layout
        held = group.call_leader(Worker.preprocessor_files)
        # Under a launcher only one process writes, but all must first supply their shards.
        is_collective = self._is_sharded and group.runs_the_script
        if layout.saves_itself:
            models = self._models() if is_collective else None
            group.write_once(lambda: export(models or self._models(), folder, held))
            return
        tensors = {key: torch.empty(0) for key in layout.tensors}
        if is_collective:
            self._fill(tensors)
        shapes = {
            key: torch.empty(shape, dtype=dtype, device="meta")
            for key, (shape, dtype) in layout.tensors.items()
        }

        def read(keys: list[Key]) -> Iterable[Tensor]:
            if is_collective:
                return map(tensors.__getitem__, keys)
            return (values for _, _, values in self._pieces(keys))

        group.write_once(lambda: export_weights(shapes, read, layout.num_models, folder, held))

    def _models(self) -> list[Any]:
        (model,) = self._models_without(self._layout.registered)
        named = (
            *model.named_parameters(remove_duplicate=False),
            *model.named_buffers(remove_duplicate=False),
        )
        own = {plain_name(name): tensor for name, tensor in named}
        by_id = {id(own[plain_name(key[1])]): key for key in sorted(self._layout.registered)}
        self._fill({key: own[plain_name(key[1])] for key in by_id.values()})  # tied ones once
        return [model]

    def _models_without(self, left_out: set[Key]) -> list[Any]:
        # The averages need not change places with the weights if all of those come later.
        group, ema = self._group, self._ema and left_out != self._layout.tensors.keys()
        if self._is_sharded:
            found = self._retries.repeat(Worker.model_recipe_part, ema, left_out)
            configs, parts = zip(*found, strict=True)
            return rebuild_models(self._settings, configs[0], outline.join(parts)[0])
        try:
            return group.call_leader(Worker.copy_models, True, ema, left_out)
        except ArgumentError:  # torch refuses to pickle some modules, such as parametrized ones
            config, recipes = group.call_leader(Worker.model_recipe, ema, left_out)
            return rebuild_models(self._settings, config, recipes)

    def _fill(self, tensors: Mapping[Key, Tensor]) -> None:
        """Give each its values, if this process writes."""
        for key, tensor in tensors.items():
            shape, dtype = self._layout.tensors[key]
            if self._group.is_leader and (tensor.shape, tensor.dtype) != (shape, dtype):
                tensor.data = torch.empty(shape, dtype=dtype)
        for key, first, values in self._pieces(list(tensors)):
            if self._group.is_leader:
                torch.atleast_1d(tensors[key].data)[first : first + len(values)] = values

    def _pieces(self, keys: list[Key]) -> Iterator[tuple[Key, int, Tensor]]:
        """Consecutive rows, each with their tensor's key and the number of the first."""
        for spans in _plan({key: self._layout.tensors[key] for key in keys}):
            if self._is_sharded:
                by_rank = self._retries.repeat(Worker.shard_rows, spans, self._ema)
            else:
                by_rank = [self._group.call_leader(Worker.whole_rows, spans, self._ema)]
            for span, *parts in zip(spans, *by_rank, strict=True):
                first = span.rows.start
                for values in (part for part in parts if part is not None):
                    yield span.key, first, values
                    first += len(values)


def _plan(tensors: Mapping[Key, tuple[torch.Size, torch.dtype]]) -> Iterator[list[Span]]:
    """What to ask for in each call."""
    total = sum(math.prod(shape) * dtype.itemsize for shape, dtype in tensors.values())
    room = piece_bytes = max(_MIN_PIECE_BYTES, total // _MAX_PIECES)
    spans: list[Span] = []
    for key, (shape, dtype) in tensors.items():
        num_rows, row_bytes = shape[0] if shape else 1, math.prod(shape[1:]) * dtype.itemsize
        start = 0
        while start < num_rows and row_bytes:
            rows = range(start, min(num_rows, start + math.ceil(room / row_bytes)))
            spans.append(Span(key, rows))
            start, room = rows.stop, room - len(rows) * row_bytes
            if room <= 0:
                yield spans
                spans, room = [], piece_bytes
    if spans:
        yield spans
