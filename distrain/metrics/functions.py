"""Plain functions as metrics. Each gets the outputs and the targets of the whole set."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrain.containers import Columns, map_leaves, target_in
from distrain.distributed.communicator import Communicator
from distrain.errors import ArgumentError
from distrain.metrics.meters import to_plain
from distrain.metrics.outputs import Output, in_batch_order, join_outputs, to_host

MetricFunction = Callable[[Any, Any], Any]


class ScoredSet:
    """Owns one rank's outputs and targets. They move to the CPU batch by batch."""

    def __init__(self) -> None:
        self._batches: dict[int, list[tuple[Output, Output]]] = {}

    def add(self, index: int, output: Output, target: Any) -> None:
        """``output`` is of the global batch ``index``, or of a micro-batch of that."""
        on_host = output._replace(value=map_leaves(_as_scored, output.value))
        self._batches.setdefault(index, []).append((on_host, output._replace(value=target)))

    def scores(self, functions: Mapping[str, MetricFunction], comm: Communicator) -> dict[str, Any]:
        """Collective. Rank 0 alone holds the whole set, and calls the functions."""
        by_rank, self._batches = comm.gather_object(self._batches), {}
        found: dict[str, Any] = {}
        if comm.rank == 0:
            for name, function in functions.items():
                # Joined anew, since a function may change its arguments.
                pair = list(map(join_outputs, zip(*in_batch_order(by_rank), strict=True)))
                found |= _named(f"val_{name}", _call(name, function, *pair))
        shared: dict[str, Any] = comm.broadcast_object(found, 0)
        return shared


def target_of(batch: Any) -> Any:
    """A copy on the CPU, or None if the batch has none."""
    if isinstance(batch, Mapping):
        name = batch.target_name if isinstance(batch, Columns) else target_in(batch)
        return name and map_leaves(_as_scored, batch[name])
    is_pair = isinstance(batch, list | tuple) and len(batch) > 1
    return map_leaves(_as_scored, batch[-1]) if is_pair else None


def _as_scored(leaf: Any) -> Any:
    """In fp32, since NumPy has no bf16."""
    leaf = to_host(leaf)
    is_half = isinstance(leaf, Tensor) and leaf.dtype in (torch.float16, torch.bfloat16)
    return leaf.float() if is_half else leaf


def _call(name: str, function: MetricFunction, outputs: Any, targets: Any) -> Any:
    try:
        if _takes_targets_first(function):
            return function(targets, outputs)
        return function(outputs, targets)
    except Exception as error:
        keys = f" with {', '.join(map(str, outputs))}" if isinstance(outputs, Mapping) else ""
        error.add_note(
            f"The metric `{name}` gets what predict_batch returns, here a {type(outputs).__name__}"
            f"{keys}. Take what it needs from that, such as the argmax of the logits."
        )
        raise


def _takes_targets_first(function: MetricFunction) -> bool:
    """As those of scikit-learn do, some of which would give a wrong score the other way round."""
    with suppress(ValueError, TypeError):
        return next(iter(inspect.signature(function).parameters), "") in ("y_true", "labels_true")
    return False


def _named(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {k: v for part in value for k, v in _named(f"{name}_{part}", value[part]).items()}
    value = to_plain(value)
    value = value.tolist() if isinstance(value, Tensor | np.ndarray) else value
    if not isinstance(value, int | float | Sequence):
        raise ArgumentError(
            f"A function of metrics_creator must return a number or a dict of them, but `{name}` "
            f"is {type(value).__name__}."
        )
    return {name: value}
