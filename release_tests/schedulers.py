"""PBT beside random search and ASHA, on one budget of epochs. No outcome is expected."""

import functools
import math
import statistics
from typing import Any

import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import BasicVariantGenerator
from torch.utils.data import DataLoader, Subset

from distrain import BATCH_SIZE, TorchTrainer
from distrain.tuning import PBT
from release_tests import fashion
from release_tests.context import Context, expect

SPACE = {
    "lr": tune.loguniform(1e-3, 1.0),
    "momentum": tune.uniform(0.0, 0.95),
    "weight_decay": tune.loguniform(1e-6, 1e-2),
}
NUM_TRIALS, EPOCHS, SEEDS = 8, 9, (0, 1, 2)
BUDGET = NUM_TRIALS * EPOCHS
NUM_TRAINING, NUM_VALIDATION = 10_000, 5_000


def data_creator(config: dict[str, Any]) -> tuple[DataLoader[Any], DataLoader[Any]]:
    images = fashion.load("train", NUM_TRAINING + NUM_VALIDATION)
    train, held_out = (
        Subset(images, range(NUM_TRAINING)),
        Subset(images, range(NUM_TRAINING, len(images))),
    )
    return DataLoader(train, config[BATCH_SIZE], shuffle=True), DataLoader(held_out, 1000)


@functools.cache
def _test_set() -> tuple[torch.Tensor, ...]:
    return fashion.load("t10k").tensors


def step(trainer: TorchTrainer, info: dict[str, Any]) -> dict[str, Any]:
    """The test score is only carried along. Nothing is chosen by it."""
    result = trainer.train() | trainer.validate()
    images, labels = _test_set()
    with torch.no_grad():
        is_right = trainer.get_model().eval()(images).argmax(1) == labels
    return result | {"test_accuracy": is_right.double().mean()}


class Budget(tune.Stopper):
    def __init__(self) -> None:
        self.results: list[dict[str, Any]] = []

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        self.results.append(result)
        return bool(result["training_iteration"] >= EPOCHS)

    def stop_all(self) -> bool:
        return len(self.results) >= BUDGET


def search(context: Context, name: str, seed: int) -> float:
    """The test accuracy of the epoch that was best on the validation split."""
    keywords: dict[str, Any] = fashion.mlp_parts() | {"data_creator": data_creator, "seed": seed}
    schedulers = {
        "random": None,
        "asha": ASHAScheduler(max_t=EPOCHS, grace_period=1, reduction_factor=3),
        "pbt": PBT(SPACE, seed=seed, max_concurrent=2),
    }
    budget = Budget()
    tune.run(
        TorchTrainer.as_trainable(step, **keywords, use_gpu=context.use_gpu),
        config=SPACE,
        num_samples=BUDGET if name == "asha" else NUM_TRIALS,
        search_alg=BasicVariantGenerator(random_state=seed, max_concurrent=2 * (name != "pbt")),
        scheduler=schedulers[name],
        metric="val_accuracy",
        mode="max",
        stop=budget,
        reuse_actors=True,
        storage_path=context.storage,
        verbose=0,
    )
    expect(len(budget.results) >= BUDGET, f"{name} has not used its budget")
    best = max(budget.results[:BUDGET], key=lambda result: result["val_accuracy"])
    return float(best["test_accuracy"])


def comparison(context: Context) -> None:
    context.need_gpus(1)
    for name in ("random", "asha", "pbt"):
        scores = [search(context, name, seed) for seed in SEEDS]
        context.figures |= {name: statistics.mean(scores), f"{name} by seed": scores}
        expect(
            all(math.isfinite(score) and score > 0.7 for score in scores), f"{name} has not learned"
        )
    context.figures["epochs each"] = BUDGET
