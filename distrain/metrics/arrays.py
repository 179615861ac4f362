"""What ``validate_batch`` returns besides numbers, such as a score for each class."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrain.errors import ArgumentError


@dataclass(slots=True)
class _Mean:
    total: Any  # None if it cannot be averaged
    num_samples: int = 0
    num_batches: int = 0
    has_rows: bool = True  # whether it has had an entry for each sample in every batch


class ArrayMeans:
    """Owns the sample-weighted means of one validation's tensors and arrays."""

    def __init__(self) -> None:
        self._means: dict[str, _Mean] = {}

    def update(self, metrics: Mapping[str, Any], num_samples: int) -> None:
        for name, value in metrics.items() if num_samples else ():
            is_array = isinstance(value, Tensor | np.ndarray) and np.prod(value.shape) != 1
            if not (is_array or type(value) is list):
                continue
            part = _as_floats(value) * num_samples if is_array and _is_numeric(value) else None
            if (mean := self._means.get(name)) is None:
                mean = self._means[name] = _Mean(part)
            elif part is None or mean.total is None or part.shape != mean.total.shape:
                mean.total = None
            else:
                mean.total = mean.total + part
            mean.num_samples += num_samples
            mean.num_batches += 1
            mean.has_rows &= len(value) == num_samples

    def summary(self) -> dict[str, Any]:
        several = {name: mean for name, mean in self._means.items() if mean.num_batches > 1}
        for name, mean in several.items():
            if mean.has_rows:
                raise ArgumentError(
                    f"validate_batch returns `{name}` with an entry for each sample, which is no "
                    "metric. For each sample's output, use trainer.predict; for a score over all "
                    "of them, metrics_creator or your own validate. Give scores a name each."
                )
        return {k: m.total / m.num_samples for k, m in several.items() if m.total is not None}


def _is_numeric(value: Tensor | np.ndarray) -> bool:
    return isinstance(value, Tensor) or value.dtype.kind in "biuf"


def _as_floats(value: Tensor | np.ndarray) -> Any:
    if isinstance(value, np.ndarray):
        return value.astype(np.result_type(value, np.float32))
    return value.detach().to(torch.promote_types(value.dtype, torch.float32))
