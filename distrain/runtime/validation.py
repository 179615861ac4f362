"""One worker's scores from several: by joining their means, or else by scoring the whole set."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from distrain.constants import BATCH_COUNT
from distrain.metrics.reduction import Result
from distrain.runtime.results import RankResults


class _WholeSet(NamedTuple):
    num_local_batches: int  # of all ranks
    num_global_batches: int


class Validations:
    """Owns the sizes of the sets whose scores cannot be joined from the workers' parts."""

    def __init__(self) -> None:
        self._sets: dict[Hashable, _WholeSet] = {}

    def reduced(self, validate: Callable[[int | None], list[Result]], key: Hashable) -> Result:
        """``validate`` gives each rank's result: of its part, or of so many batches of all ranks.

        Calls with one ``key``, other than None, have the same batches.
        """

        def score(whole: _WholeSet) -> Result:
            result = RankResults([validate(whole.num_local_batches)[:1]]).reduced()
            return result | {BATCH_COUNT: whole.num_global_batches}

        if key is not None and key in self._sets:
            return score(self._sets[key])
        parts = RankResults([validate(None)])
        joined = parts.reduced()
        if not (partial := parts.partial_scores()):
            return joined
        whole = _WholeSet(parts.num_local_batches, joined[BATCH_COUNT])
        if parts.has_communicated:  # what the operator has added up itself would count repeatedly
            return joined | {name: value for name, value in score(whole).items() if name in partial}
        self._sets[key] = whole
        return score(whole)
