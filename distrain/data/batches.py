"""Move, copy, count and checksum batches of any structure."""

import functools
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from distrain.containers import leaves, map_leaves


def move(batch: Any, device: torch.device, on_side_stream: bool = False) -> Any:
    """The batch with its tensors on ``device``, in containers of the same types."""

    def moved(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf
        is_plain = type(leaf) is torch.Tensor and leaf.layout == torch.strided
        if (
            on_side_stream
            and is_plain
            and leaf.is_cpu
            and leaf.is_contiguous()
            and not leaf.requires_grad
        ):
            return _copy_on_side_stream(leaf, device)
        return leaf.to(device, non_blocking=True)

    return map_leaves(moved, batch)


def _copy_on_side_stream(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The host runs ahead of the GPU, so this copy overlaps with the previous steps' kernels."""
    side, main = _side_stream(device), torch.cuda.current_stream(device)
    pinned = tensor.pin_memory()
    with torch.cuda.stream(side):
        copied = pinned.to(device, non_blocking=True)
    main.wait_stream(side)
    copied.record_stream(main)  # otherwise its memory could be reused while a step still reads it
    return copied


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def clone_batch(batch: Any) -> Any:
    """A copy that is unaffected if the loader reuses the memory that it has yielded."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.clone()
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return map_leaves(copied, batch)


def begins_with_tensor(batch: Any) -> bool:
    """The usual ``(inputs, target)``, which is counted without a walk through the batch."""
    is_sequence = type(batch) in (list, tuple) and len(batch) > 0
    return is_sequence and type(batch[0]) is torch.Tensor and batch[0].ndim > 0


def count_samples(batch: Any) -> int:
    """The length of the batch's first tensor or array, or else of its first list of values."""
    if begins_with_tensor(batch):
        return int(batch[0].shape[0])
    for leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor | np.ndarray) and leaf.ndim:
            return len(leaf)
    while isinstance(batch, Mapping | list | tuple) and batch:
        first = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
        if not isinstance(first, Mapping | list | tuple):
            return 1 if isinstance(batch, Mapping) else len(batch)
        batch = first
    return 1


def fingerprint(value: Any, depth: int = 2) -> int:
    """A checksum of the tensors, arrays, numbers and strings in ``value``."""
    checksum = 0
    for leaf in leaves(value):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
            leaf = leaf.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
        if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype != object:
            checksum = zlib.crc32(leaf.tobytes(), checksum)
        elif isinstance(leaf, int | float | str | bytes):
            checksum = zlib.crc32(repr(leaf).encode(), checksum)
        elif hasattr(leaf, "tobytes") and not isinstance(leaf, np.ndarray):  # a PIL image
            checksum = zlib.crc32(leaf.tobytes(), checksum)
        elif depth and not callable(leaf):  # an instance of a custom class
            checksum ^= fingerprint(getattr(leaf, "__dict__", {}), depth - 1)
    return checksum
