"""Population based bandits, with the scheduling of distrain's PBT."""

import math
from collections.abc import Mapping
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import pb2
from ray.tune.search import sample

from distrain.config import Config, nested, value_at, with_values
from distrain.errors import ArgumentError, require
from distrain.tuning import mutation
from distrain.tuning.population import Population


class PB2(Population, pb2.PB2):
    """Ray's ``PB2``, scheduled like distrain's ``PBT``: ``PB2({"lr": tune.uniform(0.001, 0.1)})``.

    Args:
        space: The search space. Only its bounded ranges are mutated.
        seed: Fixes the choice of donors.
        max_concurrent: How many members run at a time. Left out: as many as fit.
        **options: The keywords of Ray's class, with the defaults of distrain's ``PBT``.
    """

    def __init__(
        self,
        space: Mapping[str, Any],
        *,
        seed: int | None = None,
        max_concurrent: int | None = None,
        **options: Any,
    ) -> None:
        if isinstance(options.get("perturbation_interval"), str):
            raise ArgumentError("PB2 needs a number as its perturbation_interval.")
        require("sklearn", "PB2", extra="pb2")
        self._domains = {
            key: domain
            for key, domain in mutation.leaves(space).items()
            if isinstance(domain, sample.Float | sample.Integer) and math.isfinite(domain.upper)
        }
        if not self._domains:
            raise ArgumentError("PB2 has nothing to mutate. It needs a range with low and high.")
        bounds = {key: list(mutation.bounds_of(domain)) for key, domain in self._domains.items()}
        super().__init__(seed, max_concurrent, hyperparam_bounds=nested(bounds), **options)

    def _explore(self, trial: Trial, donor: Trial) -> Config:
        chosen = super()._explore(trial, donor)
        domains = self._mutable(donor)
        values = {key: mutation.fitted(value_at(chosen, key), domains[key]) for key in domains}
        return with_values(donor.config, values)
