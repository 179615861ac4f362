"""Wrap a user's ``collate_fn``: seed its generators, and count the samples that it keeps."""

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from distrain.data.counting import count_collated
from distrain.data.generators import generators_in, generators_of_samplers, seed_generators
from distrain.data.micro_batches import Part, Parts, length_of_sample
from distrain.data.reader import BatchReader, Cut, clone_loader


class CountingCollate:
    """Returns the batch with its number of samples. It may run in a loader's process."""

    def __init__(self, loader: DataLoader[Any], is_split: bool) -> None:
        self._collate: Any = loader.collate_fn
        self._is_split = is_split
        self._excluded = generators_of_samplers(loader)
        self._generators: list[Any] | None = None  # found in the process that uses them
        self.cut: Cut | None = None

    def __call__(self, samples: Any, *seed_path: int) -> tuple[Any, int | None]:
        """A count of None stands for all that were asked for. At 0 there may be no batch."""
        if self._collate is not default_collate:
            if self._generators is None:
                self._generators = generators_in(self._collate, self._excluded)
            # The global generator has been seeded for this batch.
            seed_generators(self._generators, torch.initial_seed(), "collate", *seed_path)
        if self.cut and type(samples) is list and (parts := self._in_parts(samples, self.cut)):
            return Parts(parts), sum(part.num_samples for part in parts)
        return self._counted(samples)

    def whole(self, samples: list[Any]) -> Any:
        """A dummy batch, for a rank whose own samples were all dropped."""
        return self._collate(samples)

    def _in_parts(self, samples: list[Any], cut: Cut) -> list[Part]:
        """Each is collated by itself, and so is padded only to its own longest sample."""
        lengths = list(map(length_of_sample, samples)) if cut.sorts else [1] * len(samples)
        copied = copy.deepcopy if cut.repeats else _shallow_copy  # collators pop and pad in place
        parts, start = [], 0
        for rows in cut.groups(lengths) or ():
            batch, size = self._kept([copied(samples[row]) for row in rows])
            if size != len(rows) and cut.sorts:  # the order of the rest could not be restored
                return self._in_parts(samples, replace(cut, sorts=False))
            offsets = [row - place for place, row in enumerate(rows, start)]
            start += len(rows)
            if size:
                parts.append(Part(batch, size, offsets if any(offsets) else None))
        # Padding on the left moves a sample's positions, so it must stay as the whole batch has it.
        return [] if parts and self._pads_on_the_left(samples, parts[0].data) else parts

    def _pads_on_the_left(self, samples: list[Any], example: Any) -> bool:
        if not (isinstance(example, Mapping) and "attention_mask" in example):
            return False
        real = [sample for sample in samples if sample is not None]
        pair = [pick(real, key=length_of_sample) for pick in (min, max)]
        batch = self._collate(copy.deepcopy(pair[:1]) + copy.deepcopy(pair[1:]))
        mask = batch["attention_mask"] if batch else None
        return isinstance(mask, torch.Tensor) and mask.ndim == 2 and not mask[:, 0].all()

    def _kept(self, samples: list[Any]) -> tuple[Any, int]:
        if all(sample is None for sample in samples):
            return None, 0
        batch, size = self._counted(samples)
        if batch is None:
            return None, 0
        return batch, len(samples) if size is None else size

    def _counted(self, samples: Any) -> tuple[Any, int | None]:
        if self._collate is default_collate:
            return default_collate(samples), None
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


class CollatingReader(BatchReader):
    """Owns a clone of a DataLoader, and the ``CountingCollate`` through which that collates."""

    _clone: DataLoader[Any]
    _collate: CountingCollate

    def collate_in_parts(self, cut: Cut | None) -> None:
        if cut != self._collate.cut:
            self._collate.cut = cut
            self.close()  # persistent processes have their own copy

    def close(self) -> None:
        self._clone = clone_loader(self._clone)


def _shallow_copy(sample: Any) -> Any:
    return copy.copy(sample) if isinstance(sample, MutableMapping) else sample
