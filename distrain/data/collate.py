"""Wrap a user's ``collate_fn``: seed its generators, and count the samples that it keeps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from distrain.data.counting import count_collated
from distrain.data.generators import generators_in, generators_of_samplers, seed_generators


class CountingCollate:
    """Returns the batch with its number of samples. It may run in a loader's process."""

    def __init__(self, loader: DataLoader[Any], is_split: bool) -> None:
        self._collate: Any = loader.collate_fn
        self._is_split = is_split
        self._excluded = generators_of_samplers(loader)
        self._generators: list[Any] | None = None  # found in the process that uses them

    def __call__(self, samples: Any, *seed_path: int) -> tuple[Any, int | None]:
        """A count of None stands for all that were asked for. At 0 there may be no batch."""
        if self._collate is default_collate:
            return default_collate(samples), None
        if self._generators is None:
            self._generators = generators_in(self._collate, self._excluded)
        # The global generator has been seeded for this batch.
        seed_generators(self._generators, torch.initial_seed(), "collate", *seed_path)
        if not isinstance(samples, Sequence):  # from a data set's own __getitems__
            return self._collate(samples), None
        # One process would not see this: the rest of the global batch may well have samples.
        if self._is_split and all(sample is None for sample in samples):
            return None, 0
        given = list(samples)
        batch = self._collate(samples)
        if batch is None:
            return None, 0 if self._is_split else None
        return batch, count_collated(batch, given)

    def whole(self, samples: list[Any]) -> Any:
        """A dummy batch, for a rank whose own samples were all dropped."""
        return self._collate(samples)
