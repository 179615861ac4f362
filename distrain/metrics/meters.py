"""Metrics kept for each batch, so that reducing over the ranks gives one process's result."""

import math
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch

from distrain.constants import BATCH_COUNT, NUM_SAMPLES
from distrain.containers import is_dict_or_list, map_leaves
from distrain.distributed.shards import is_partial
from distrain.errors import ArgumentError

_MAX_DEFERRED = 512

# Set while a rank runs a dummy batch, so that users' meters skip it too.
is_dummy_batch: ContextVar[bool] = ContextVar("is_dummy_batch", default=False)
# Set during each micro-batch but a batch's first, so that meters count the batch once.
continues_batch: ContextVar[bool] = ContextVar("continues_batch", default=False)
# Called on every meter update, so that a batch's metrics survive the failure of their rank.
listener: ContextVar[Callable[[dict[str, Any], int], None] | None] = ContextVar(
    "listener", default=None
)


class Ratio(float):
    """A batch's metric that is a mean over ``count`` items, or a sum if ``count`` is None."""

    count: float | None

    @classmethod
    def of(cls, value: float, count: float | None) -> "Ratio":
        ratio = cls(value)
        ratio.count = count
        return ratio


class Deferred(NamedTuple):
    """A ``Ratio`` that is still on its device, since reading it would block the host."""

    value: torch.Tensor
    denominator: float | torch.Tensor | None

    def read(self) -> Ratio:
        return Ratio.of(self.value.item(), to_plain(self.denominator))


def with_count(value: float | torch.Tensor, count: Any) -> Deferred | Ratio:
    if isinstance(value, torch.Tensor):
        return Deferred(value.detach().clone(), count)
    return Ratio.of(value, to_plain(count))


def resolve(value: Any) -> Any:
    return value.read() if isinstance(value, Deferred) else value


def join_parts(first: Any, first_samples: int, second: Any, second_samples: int) -> Any:
    """One metric of two micro-batches together. A value on a device stays there."""
    pairs = [(first, first_samples), (second, second_samples)]
    (a, count_a), (b, count_b) = (
        value if isinstance(value, Deferred) else (float(value), getattr(value, "count", samples))
        for value, samples in pairs
    )
    if count_a is None or count_b is None:
        return with_count(a + b, None)
    if not (count_a and count_b):  # a mean over nothing is NaN
        return with_count(a, count_a) if count_a else with_count(b, count_b)
    return with_count((a * count_a + b * count_b) / (count_a + count_b), count_a + count_b)


class Series:
    """One rank's part of one metric, with a row for each batch."""

    def __init__(self) -> None:
        self._rows = array("d")
        self._is_sum = False
        self.total = self.count = 0.0
        self.last, self._last_batch = float("nan"), 0

    def add(self, batch: int, value: float, num_samples: float) -> None:
        count = value.count if isinstance(value, Ratio) else num_samples
        self._is_sum = count is None
        count = 1.0 if count is None else count
        # A mean over nothing is NaN, and must not spoil the other ranks' parts.
        self._rows.extend((batch, value * count if count else 0.0, count, num_samples))
        weight = num_samples if self._is_sum else count
        self.total += value * weight if weight else 0.0
        self.count += weight
        if batch >= self._last_batch:  # deferred values arrive late
            self.last, self._last_batch = float(value), batch

    def leave_out(self, batches: Collection[int]) -> None:
        rows = Series._all_rows([self])
        self._rows = array("d", rows[~np.isin(rows[:, 0], list(batches))].tobytes())

    @staticmethod
    def join(parts: Sequence["Series"]) -> tuple[float, float, float]:
        """The total over the count, the last global batch's value, and that count.

        A metric that is a sum is averaged over the global batches, by their samples.
        """
        rows = Series._all_rows(parts)
        if not len(rows := rows[rows[:, 2] != 0]):
            return math.nan, math.nan, 0.0
        _, values, samples = parts[0]._grouped(rows[:, 0], rows)
        with np.errstate(invalid="ignore"):
            if parts[0]._is_sum:
                total, count = values @ samples, samples.sum()
            else:
                total, count = rows[:, 1].sum(), rows[:, 2].sum()
        return float(total / count), float(values[-1]), float(count)

    @staticmethod
    def by_step(parts: Sequence["Series"], steps: Mapping[int, range]) -> dict[int, float]:
        """The value of each step's batches, as if they were one. The first batch is number 1."""
        step_of = {batch: step for step, batches in steps.items() for batch in batches}
        rows = Series._all_rows(parts)
        rows = rows[np.isin(rows[:, 0], list(step_of))]
        found, values, _ = parts[0]._grouped([step_of[batch] for batch in rows[:, 0]], rows)
        return dict(zip(found.tolist(), values.tolist(), strict=True))

    def by_batch(self) -> dict[int, tuple[int, Ratio]]:
        """The samples and the value of each."""
        rows = Series._all_rows([self])
        batches, values, samples = self._grouped(rows[:, 0], rows)
        counts = np.bincount(rows[:, 0].astype(int), rows[:, 2])
        return {
            int(batch): (int(n), Ratio.of(value, None if self._is_sum else counts[int(batch)]))
            for batch, value, n in zip(batches, values, samples, strict=True)
        }

    @staticmethod
    def _all_rows(parts: Sequence["Series"]) -> np.ndarray:
        return np.concatenate([np.array(part._rows) for part in parts]).reshape(-1, 4)

    def _grouped(self, keys: Any, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each key that occurs, with the value and the samples of its rows."""
        found, group = np.unique(keys, return_inverse=True)
        totals, counts, samples = (np.bincount(group, rows[:, column]) for column in (1, 2, 3))
        with np.errstate(invalid="ignore"):
            return found, totals if self._is_sum else totals / counts, samples


class Summary(float):
    """A rank's mean or last value of a metric, with the series that the reduction needs."""

    series: Series
    is_last: bool

    @classmethod
    def of(cls, series: Series, is_last: bool) -> "Summary":
        summary = cls(series.last if is_last else _mean(series.total, series.count))
        summary.series, summary.is_last = series, is_last
        return summary


class AverageMeterCollection:
    """Weighted means of named metrics, for operators with their own loop.

    Example::

        meters = AverageMeterCollection()
        for inputs, target in iterator:
            meters.update({"train_loss": loss}, n=len(target))
        return meters.summary()
    """

    def __init__(self) -> None:
        self._batch_count = 0
        self._num_samples = 0
        self._series: dict[str, Series] = {}
        self._others: dict[str, Any] = {}
        self._deferred: list[tuple[Series, int, Deferred, int]] = []

    def update(self, metrics: Mapping[str, Any], n: int = 1) -> None:
        """Add the metrics of one batch. A dummy batch is ignored.

        Args:
            metrics: Numbers or one-element tensors by name. Of other values the latest is kept.
                ``x_loss_count`` says how many items, such as tokens, ``x_loss`` is a mean over.
            n: The number of samples in this rank's batch.
        """
        self._batch_count += not continues_batch.get()
        if is_dummy_batch.get() or not n:
            return
        n = n if type(n) is int else to_plain(n)
        self._num_samples += n
        numbers = {}
        for name, value in metrics.items():
            if name == NUM_SAMPLES and type(value) is int:
                continue
            if str(name).endswith("loss_count") and name.removesuffix("_count") in metrics:
                continue
            count = metrics.get(f"{name}_count") if str(name).endswith("loss") else None
            value = _as_metric(value, n, count)
            if not isinstance(value, (int, float, Deferred)):
                self._others[name] = value
            elif name != NUM_SAMPLES:
                self._add(name, value, n)
                numbers[name] = value
        if (notify := listener.get()) is not None:
            notify(numbers, n)

    def summary(self) -> dict[str, Any]:
        """Return ``batch_count``, ``num_samples``, and each metric's mean ``m`` and ``last_m``."""
        self._read_deferred()
        result = {BATCH_COUNT: self._batch_count, NUM_SAMPLES: self._num_samples, **self._others}
        for name, series in self._series.items():
            result[name] = Summary.of(series, is_last=False)
            result[f"last_{name}"] = Summary.of(series, is_last=True)
        return result

    def _add(self, name: str, value: float | Deferred, n: int) -> None:
        if name not in self._series:
            self._series[name] = Series()
        if len(self._deferred) >= _MAX_DEFERRED:
            self._read_deferred()
        if isinstance(value, Deferred):
            self._deferred.append((self._series[name], self._batch_count, value, n))
        else:
            self._series[name].add(self._batch_count, value, n)

    def _read_deferred(self) -> None:
        for series, batch, value, n in self._deferred:
            series.add(batch, value.read(), n)
        self._deferred = []


def _mean(total: float, count: float) -> float:
    return total / count if count else math.nan


def _as_metric(value: Any, n: int, count: Any) -> Any:
    if type(value) is Deferred and count is None:
        return value
    if isinstance(value, torch.Tensor) and value.is_cuda and value.numel() == 1:
        return Deferred(value.detach().clone(), n if count is None else to_plain(count))
    if count is not None:
        return Ratio.of(to_plain(resolve(value)), to_plain(count))
    return value if isinstance(value, Ratio | Deferred) else to_plain(value)


def to_plain(value: Any) -> Any:
    """A Python number for a tensor or NumPy value that holds one number."""
    if isinstance(value, torch.Tensor):
        if type(value) is not torch.Tensor and is_partial(value):
            raise ArgumentError(
                "A metric was computed from sharded weights, and holds only this worker's part. "
                "Report its full_tensor(), which all workers must call."
            )
        return value.item() if value.numel() == 1 else value.detach().cpu()
    if isinstance(value, np.generic | np.ndarray) and value.size == 1:
        return value.item()
    if is_dict_or_list(type(value)):
        return map_leaves(to_plain, value, is_dict_or_list)
    return float(value) if isinstance(value, float) else value
