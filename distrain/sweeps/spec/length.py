"""How long each trial of a sweep trains, and where it validates."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from distrain.checkpoint.migration import StepNumbers

MAX_VALIDATIONS = 10_000


@dataclass(frozen=True)
class Length:
    """A length in epochs, or with ``validate_every`` in steps. Schedulers count its validations."""

    ends: tuple[int, ...]  # the length that the sweep began with, and that of each extension
    validate_every: int | None = None
    own_unit: str | None = None  # for Tune's experiments, whose iterations may be anything
    numbers: StepNumbers | None = None  # if the ends and validate_every count batches
    start: int = 0  # what the checkpoint of start_from has behind it

    @classmethod
    def of(cls, manifest: Mapping[str, Any]) -> "Length":
        ends, stored = (manifest["steps"] or manifest["epochs"],), manifest.get("step_numbers")
        numbers, start = stored and StepNumbers(**stored), manifest.get("start", 0)
        return cls(ends, manifest["validate_every"], numbers=numbers, start=start)

    @property
    def unit(self) -> str:
        return self.own_unit or ("step" if self.validate_every else "epoch")

    @property
    def total(self) -> int:
        return self.ends[-1]

    @cached_property
    def stops(self) -> Sequence[int]:
        """The epoch or step of each validation."""
        if self.numbers is None or self.validate_every is None:
            return self.stops_as_given
        return list(map(self.numbers.done_after, self.stops_as_given))

    @cached_property
    def stops_as_given(self) -> Sequence[int]:
        """In the unit of the ``ends``.

        Each earlier end is one, so that a trial that is added later is scored at the same steps.
        """
        every = self.validate_every
        if every is None:
            return range(self.start + 1, self.total + 1)
        first = (self.start // every + 1) * every
        return sorted({*range(first, self.total, every), *self.ends})

    @property
    def num_validations(self) -> int:
        return len(self.stops)

    @property
    def at_first(self) -> "Length":
        return replace(self, ends=self.ends[:1])

    def extended(self, total: int) -> "Length":
        return self if total == self.total else replace(self, ends=(*self.ends, total))

    def time_of(self, number: int) -> int:
        """The epoch or step that so many validations come to."""
        return self.stops[min(number, len(self.stops)) - 1] if number else self.start

    def number_at(self, time: float) -> int:
        """The validation, from 1, that ends the stretch in which this epoch or step lies."""
        return bisect.bisect_left(self.stops, time) + 1 if time else 0

    def __str__(self) -> str:
        plural = "batches" if self.numbers and self.validate_every else f"{self.unit}s"
        text = f"{self.total:,} {self.unit if self.total == 1 else plural}"
        text += f", from {self.start:,}" * bool(self.start)
        return f"{text}, validated every {self.validate_every:,}" if self.validate_every else text
