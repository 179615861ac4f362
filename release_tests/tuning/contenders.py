"""One search of one task, on a fixed number of training steps."""

import functools
import random
import tempfile
from typing import Any

import numpy as np
import optuna
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining
from ray.tune.search import BasicVariantGenerator
from ray.tune.search.optuna import OptunaSearch

from distrain.tuning import PBT
from release_tests.tuning.stand_in import Host, StandIn
from release_tests.tuning.tasks import STEPS_PER_ITERATION, TASKS, Task

NUM_TRIALS, NUM_ITERATIONS = 8, 12
BUDGET = NUM_TRIALS * NUM_ITERATIONS
CONTENDERS = ("random", "asha", "optuna+asha", "ray pbt", "pbt", "pbt auto")


class Budget(tune.Stopper):
    """Owns the results that count."""

    def __init__(self) -> None:
        self.results: list[dict[str, Any]] = []

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        if not self.stop_all():
            kept = ("cost", "test", "restart_kept", "pid")
            self.results.append({key: result.get(key) for key in kept})
        return bool(result["training_iteration"] >= NUM_ITERATIONS)

    def stop_all(self) -> bool:
        return len(self.results) >= BUDGET


def search(name: str, contender: str, seed: int) -> dict[str, Any]:
    """The scores of the iteration that was best on the validation split. Trials run in turn."""
    task, budget = TASKS[name], Budget()
    random.seed(seed)  # Ray's PBT draws from these
    np.random.seed(seed)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    ray.get(_host().prepare.remote(functools.partial(task.trainable, seed)))
    stops_early = "asha" in contender
    first_draws = BasicVariantGenerator(random_state=seed, max_concurrent=int(stops_early))
    with tempfile.TemporaryDirectory() as storage:
        tune.run(
            tune.with_parameters(StandIn, host=_host()),
            config=task.space,
            num_samples=BUDGET if stops_early else NUM_TRIALS,
            search_alg=OptunaSearch(seed=seed) if "optuna" in contender else first_draws,
            max_concurrent_trials=1 if "optuna" in contender else None,
            scheduler=_scheduler(contender, task, seed),
            metric="cost",
            mode="min",
            stop=budget,
            reuse_actors=True,
            storage_path=storage,
            verbose=0,
        )
    best = min(budget.results, key=lambda result: result["cost"])
    restarted = sum(result["restart_kept"] is not None for result in budget.results)
    return {
        "validation": abs(best["cost"]),
        "test": best["test"],
        "steps": len(budget.results) * STEPS_PER_ITERATION,
        "restarts": restarted // NUM_TRIALS,
        "actors": len({result["pid"] for result in budget.results}),
    }


@functools.cache
def _host() -> Any:
    return ray.remote(num_cpus=0)(Host).remote()


def _scheduler(contender: str, task: Task, seed: int) -> Any:
    """Each with the defaults that a sweep file of this length gives it."""
    if "asha" in contender:
        return ASHAScheduler(max_t=NUM_ITERATIONS, grace_period=1, reduction_factor=3)
    if contender == "ray pbt":

        def clipped(config: dict[str, Any]) -> dict[str, Any]:
            """Ray's mutations leave the ranges, and a dropout above 1 would end the trial."""
            return {k: min(max(config[k], d.lower), d.upper) for k, d in task.space.items()}

        return PopulationBasedTraining(
            "training_iteration",
            perturbation_interval=1,
            hyperparam_mutations=task.space,
            custom_explore_fn=clipped,
            log_config=False,
        )
    if contender == "random":
        return None
    interval = "auto" if contender == "pbt auto" else 1
    options = {"max_concurrent": 1, "max_t": NUM_ITERATIONS, "log_config": False}
    return PBT(task.space, seed=seed, perturbation_interval=interval, **options)
