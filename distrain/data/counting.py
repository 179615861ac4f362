"""How many samples a batch holds, when a ``collate_fn`` may have dropped some."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from distrain.containers import leaves
from distrain.data.batches import begins_with_tensor, count_samples

_ARRAYS = (torch.Tensor, np.ndarray)


def count_ready_made(batch: Any) -> int:
    """As ``count_samples``, but it also looks into batch objects such as PyG's."""
    for leaf in () if begins_with_tensor(batch) else leaves(batch):
        if isinstance(leaf, _ARRAYS) and leaf.ndim:
            return len(leaf)
        if (size := _declared_size(leaf)) is not None:
            return size
        if shapes := _shapes(getattr(leaf, "__dict__", {})):
            return len(leaf) if hasattr(leaf, "__len__") else _commonest_length(shapes)
    return count_samples(batch)


def count_collated(batch: Any, samples: Sequence[Any]) -> int:
    """The number of ``samples``, unless the batch shows that it holds fewer."""
    size, shapes = len(samples), []
    for leaf in leaves(batch):
        if isinstance(leaf, _ARRAYS):
            shapes += [tuple(leaf.shape)] * bool(leaf.ndim)
        elif (declared := _declared_size(leaf)) is not None:
            return min(declared, size)
        else:
            shapes += _shapes(getattr(leaf, "__dict__", {}))
    if not shapes:
        return sum(sample is not None for sample in samples)
    if any(shape[0] == size for shape in shapes) or (kept := _commonest_length(shapes)) > size:
        return size
    if any(sample is None for sample in samples):
        return kept
    # Otherwise only a stack of the samples' own shapes shows it: time or edges may come first.
    of_samples = {
        tuple(getattr(leaf, "shape", ())) for leaf in leaves(samples) if _is_numeric(leaf)
    }
    are_stacks = [shape[0] == kept and shape[1:] in of_samples for shape in shapes]
    may_be_packed = kept == 1 or all(shape[1:2] == (size,) for shape in shapes)
    return kept if (all if may_be_packed else any)(are_stacks) else size


def _declared_size(leaf: Any) -> int | None:
    for name in ("num_graphs", "batch_size"):
        if type(size := getattr(leaf, name, None)) is int:
            return size
    return None


def _shapes(value: Any) -> list[tuple[int, ...]]:
    return [tuple(leaf.shape) for leaf in leaves(value) if isinstance(leaf, _ARRAYS) and leaf.ndim]


def _commonest_length(shapes: Sequence[tuple[int, ...]]) -> int:
    """Of equally common ones the shortest, since the others count words, nodes or boxes."""
    counts = Counter(shape[0] for shape in shapes)
    return min(counts, key=lambda length: (-counts[length], length))


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, (*_ARRAYS, int, float, np.generic))
