"""Population based training that explores within a search space."""

from collections.abc import Callable, Mapping
from typing import Any

from ray.tune.experiment import Trial

from distrain.config import (
    MISSING,
    Config,
    changed_keys,
    copy_config,
    merge,
    nested,
    value_at,
    with_values,
)
from distrain.errors import ArgumentError
from distrain.tuning import mutation
from distrain.tuning.population import Population
from distrain.tuning.trainable import WRITTEN_CONFIG


class PBT(Population):
    """Ray's ``PopulationBasedTraining``, with exploits that keep a trial's processes.

    Args:
        space: The search space. Its ranges and choices are mutated, within their bounds.
        seed: Fixes the choice of donors and the mutations.
        max_concurrent: How many members run at a time. Left out: as many as fit.
        **options: The keywords of Ray's class. Here it is by default synchronous, and perturbs
            after every ``training_iteration``. docs/tuning.md lists all that differs.

    Example::

        space = {"lr": tune.loguniform(1e-4, 1e-1), "momentum": tune.uniform(0.5, 0.99)}
        tune.run(trainable, config=space, scheduler=PBT(space), reuse_actors=True, ...)
    """

    def __init__(
        self,
        space: Mapping[str, Any] | None = None,
        *,
        seed: int | None = None,
        max_concurrent: int | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(space, Mapping | None):
            raise ArgumentError(f"PBT's first argument is the search space, not {space!r}.")
        found = mutation.leaves(space or {})
        self._domains = {
            key: domain for key, domain in found.items() if mutation.is_mutable(domain)
        }
        self._domains |= mutation.leaves(options.pop("hyperparam_mutations", None) or {})
        if not self._domains and not options.get("custom_explore_fn"):
            raise ArgumentError(
                "PBT has nothing to mutate. It needs a range or a choice in the space: grids, "
                "constants and sample_from are only inherited."
            )
        super().__init__(
            seed, max_concurrent, hyperparam_mutations=nested(self._domains), **options
        )

    def _explore(self, trial: Trial, donor: Trial) -> Config:
        old = donor.config
        mutated = {
            key: self._mutated(value_at(old, key, MISSING), domain)
            for key, domain in self._domains.items()
        }
        config = with_values(old, mutated)
        if (explore := self._options.custom_explore_fn) is not None:
            result = donor.last_result
            seen = merge(merge(old, result.get("config", {})), result.get(WRITTEN_CONFIG, {}))
            config = _custom_explore(explore, config, with_values(seen, mutated))
        return config

    def _mutated(self, value: Any, domain: Any) -> Any:
        generator, options = self._generator, self._options
        if value is MISSING or generator.random() < options.resample_probability:
            return mutation.resampled(domain, generator)
        factor = float(generator.choice(options.perturbation_factors))
        return mutation.perturbed(value, domain, factor, generator)


def _custom_explore(explore: Callable[[Config], Any], config: Config, seen: Config) -> Config:
    """``seen`` adds what the donor wrote into its config, which is passed on only if changed."""
    explored = explore(copy_config(seen))
    if not isinstance(explored, dict):
        raise ArgumentError(f"custom_explore_fn must return the config, not {explored!r}.")
    changed = changed_keys(seen, explored)
    return with_values(config, {key: value_at(explored, key, MISSING) for key in changed})
