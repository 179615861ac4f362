"""Population based training that explores within a search space."""

import math
from collections.abc import Callable, Iterable, Mapping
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
from distrain.metrics.best import sort_key
from distrain.metrics.reduction import Result
from distrain.tuning import auto_interval, mutation
from distrain.tuning.auto_interval import AutoInterval
from distrain.tuning.policy import MemberStatus
from distrain.tuning.population import Population
from distrain.tuning.trainable import COPIED_FROM, WRITTEN_CONFIG


class PBT(Population):
    """Ray's ``PopulationBasedTraining``, with exploits that keep a trial's processes.

    Args:
        space: The search space. Its ranges and choices are mutated, within their bounds. Those
            that change the weights' shapes, such as a LoRA rank, are passed on from the donor.
        seed: Fixes the choice of donors and the mutations.
        max_concurrent: How many members run at a time. Left out: as many as fit.
        max_t: The iterations that a trial runs for, which ``perturbation_interval="auto"`` needs
            in order to restart. Left out: those of the experiment's ``stop``, if that is a dict.
        **options: The keywords of Ray's class. Here it is by default synchronous, and perturbs
            after every ``training_iteration``. docs/tuning.md lists all that differs.

    Example::

        space = {"lr": tune.loguniform(1e-4, 1e-1), "momentum": tune.uniform(0.5, 0.99)}
        tune.run(trainable, config=space, scheduler=PBT(space), reuse_actors=True, ...)
    """

    # On the class, for the pickles of earlier releases.
    _auto: AutoInterval | None = None
    _max_t: int | None = None
    _shifts = False  # it moves a value by a share of its range, and not by a factor
    _resamples_all = False  # while it draws a restarted member's values

    def __init__(
        self,
        space: Mapping[str, Any] | None = None,
        *,
        seed: int | None = None,
        max_concurrent: int | None = None,
        max_t: int | None = None,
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
        if isinstance(options.get("perturbation_interval"), str):
            self._auto, self._max_t = AutoInterval(), max_t
            self._shifts = "perturbation_factors" not in options
            options = _auto_options(options)
        super().__init__(
            seed, max_concurrent, hyperparam_mutations=nested(self._domains), **options
        )

    def recall(self, results: Iterable[tuple[int, float]], restarts: set[int]) -> None:
        best: dict[int, float] = {}
        for time, value in results:
            score = value * self._options.metric_op if math.isfinite(value) else -math.inf
            best[time] = max(best.get(time, score), score)
        if self._auto is not None:
            self._auto.recall(best, restarts)

    def _round_of(self, result: Result) -> int:
        if self._auto is None:
            return super()._round_of(result)
        return self._auto.round_of(result.get("training_iteration", 0))

    def _needs_all(self, round: int) -> bool:
        may_restart = self._auto is not None and self._auto.may_restart(round, self._end())
        return may_restart or super()._needs_all(round)

    def _restart_if_stagnant(self, round: int, members: Mapping[Trial, MemberStatus]) -> bool:
        ranking = sorted(members, key=lambda trial: sort_key(members[trial].score, "max"))
        donor, best = ranking[0], -sort_key(members[ranking[0]].score, "max")
        end = self._end() if members[donor].can_donate and math.isfinite(best) else None
        if self._auto is None or not self._auto.observe(round, best, end):
            return False
        # The donor comes last, since the others start from its checkpoint and its config.
        for trial, how in reversed(auto_interval.plan_restart(ranking).items()):
            self._resamples_all = how.is_resampled
            try:
                self._exploit_donor(trial, donor, how.kept)
            finally:
                self._resamples_all = False
        return True

    def _end(self) -> float | None:
        """None if it is unknown, or if the trainable is not distrain's and so cannot restart."""
        trial = next((trial for trial in self._members if COPIED_FROM in trial.last_result), None)
        if trial is None:
            return None
        return self._max_t or trial.stopping_criterion.get("training_iteration")

    def _explore(self, trial: Trial, donor: Trial) -> Config:
        old = donor.config
        mutated = {
            key: self._mutated(value_at(old, key, MISSING), domain)
            for key, domain in self._mutable(donor).items()
        }
        config = with_values(old, mutated)
        if (explore := self._options.custom_explore_fn) is not None:
            result = donor.last_result
            seen = merge(merge(old, result.get("config", {})), result.get(WRITTEN_CONFIG, {}))
            config = _custom_explore(explore, config, with_values(seen, mutated))
        return config

    def _mutated(self, value: Any, domain: Any) -> Any:
        generator, options = self._generator, self._options
        if (
            value is MISSING
            or self._resamples_all
            or generator.random() < options.resample_probability
        ):
            return mutation.resampled(domain, generator)
        if self._shifts:
            share = generator.choice([-1, 1]) * generator.uniform(0.5, 1.5) * auto_interval.STEP
            return mutation.shifted(value, domain, float(share), generator)
        factor = float(generator.choice(options.perturbation_factors))
        return mutation.perturbed(value, domain, factor, generator)


def _auto_options(options: dict[str, Any]) -> dict[str, Any]:
    if (interval := options["perturbation_interval"]) != "auto":
        raise ArgumentError(f'perturbation_interval must be a number or "auto", not {interval!r}.')
    fixed = {"synch": True, "time_attr": "training_iteration", "burn_in_period": 0}
    for name, value in fixed.items():
        if options.get(name, value) != value:
            raise ArgumentError(
                f'perturbation_interval="auto" compares all members at the same iterations, from '
                f"the first on, so {name} cannot be {options[name]!r}."
            )
    defaults = {"resample_probability": auto_interval.RESAMPLE_PROBABILITY}
    return defaults | options | {"perturbation_interval": 1}


def _custom_explore(explore: Callable[[Config], Any], config: Config, seen: Config) -> Config:
    """``seen`` adds what the donor wrote into its config, which is passed on only if changed."""
    explored = explore(copy_config(seen))
    if not isinstance(explored, dict):
        raise ArgumentError(f"custom_explore_fn must return the config, not {explored!r}.")
    changed = changed_keys(seen, explored)
    return with_values(config, {key: value_at(explored, key, MISSING) for key in changed})
