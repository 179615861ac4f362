"""How long each trial of a sweep trains, and where it validates."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

MAX_VALIDATIONS = 10_000


@dataclass(frozen=True)
class Length:
    """A length in epochs, or with ``validate_every`` in steps. Schedulers count its validations."""

    ends: tuple[int, ...]  # the length that the sweep began with, and that of each extension
    validate_every: int | None = None
    own_unit: str | None = None  # for Tune's experiments, whose iterations may be anything

    @classmethod
    def of(cls, manifest: Mapping[str, Any]) -> "Length":
        return cls((manifest["steps"] or manifest["epochs"],), manifest["validate_every"])

    @property
    def unit(self) -> str:
        return self.own_unit or ("step" if self.validate_every else "epoch")

    @property
    def total(self) -> int:
        return self.ends[-1]

    @cached_property
    def stops(self) -> Sequence[int]:
        """The epoch or step of each validation.

        Each earlier end is one, so that a trial that is added later is scored at the same steps.
        """
        every = self.validate_every
        if every is None:
            return range(1, self.total + 1)
        return sorted({*range(every, self.total, every), *self.ends})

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
        return self.stops[min(number, len(self.stops)) - 1] if number else 0

    def number_at(self, time: float) -> int:
        """The validation, from 1, that ends the stretch in which this epoch or step lies."""
        return bisect.bisect_left(self.stops, time) + 1 if time else 0

    def __str__(self) -> str:
        text = f"{self.total:,} {self.unit}{'s' * (self.total != 1)}"
        return f"{text}, validated every {self.validate_every:,}" if self.validate_every else text
