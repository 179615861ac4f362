"""Take a whole batch from a TensorDataset in one indexing operation for each tensor."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate


def can_take_whole_batches(loader: DataLoader[Any]) -> bool:
    is_plain = loader.collate_fn is default_collate and loader.batch_sampler is not None
    is_plain = is_plain and type(loader) is DataLoader and not loader.num_workers
    return is_plain and _tensors_of(loader.dataset) is not None


def whole_batch(dataset: Any, indices: list[Any]) -> Any:
    """The same batch as ``default_collate`` would give."""
    tensors = _tensors_of(dataset)  # looked up each time, since an operator may replace them
    inner, rows = dataset, indices
    if tensors is not None and set(map(type, indices)) == {int}:
        while type(inner) is Subset:
            rows = [inner.indices[row] for row in rows]
            inner = inner.dataset
        array = np.array(rows)
        if array.dtype == np.int64 and array.ndim == 1 and array.min() >= 0:
            index = torch.from_numpy(array)
            return [t.index_select(0, index.to(t.device)).contiguous() for t in tensors]
    return default_collate([dataset[index] for index in indices])


def _tensors_of(dataset: Any) -> Any:
    """Exact types only, since a subclass may change its samples."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    if type(dataset) is not TensorDataset:
        return None
    return dataset.tensors if all(map(_is_plain, dataset.tensors)) else None


def _is_plain(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
        return False
    is_rare = tensor.dtype in (torch.uint16, torch.uint32, torch.uint64)  # few kernels take these
    return not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized or is_rare)
