"""The timed sweep without distrain: a Trainable under Ray's asynchronous PBT, with actor reuse."""

import os

os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("RAY_worker_niceness", "0")

import json
import logging
import sys
import time
from pathlib import Path
from typing import Any

import ray
import torch
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

from release_tests.tuning import mlp

SPACE: dict[str, Any] = {"lr": tune.loguniform(1e-3, 1e-1), "momentum": tune.uniform(0.5, 0.95)}


class ByHand(tune.Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        self.training, self.validation = mlp.data_creator(config)
        self.reset_config(config)

    def reset_config(self, config: dict[str, Any]) -> bool:
        self.model = mlp.model_creator(config)
        self.optimizer = mlp.optimizer_creator(self.model, config)
        return True

    def step(self) -> dict[str, Any]:
        start = time.perf_counter()
        for images, labels in self.training:
            self.optimizer.zero_grad()
            torch.nn.functional.cross_entropy(self.model(images), labels).backward()
            self.optimizer.step()
        with torch.no_grad():
            right = sum((self.model(x).argmax(1) == y).sum().item() for x, y in self.validation)
        return {"val_accuracy": right / mlp.NUM_VALIDATION, "seconds": time.perf_counter() - start}

    def save_checkpoint(self, folder: str) -> None:
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], f"{folder}/state.pt")

    def load_checkpoint(self, folder: Any) -> None:
        weights, moments = torch.load(f"{folder}/state.pt")
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(moments)
        self.optimizer.param_groups[0].update({name: self.config[name] for name in SPACE})


class Collect(tune.Callback):
    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **_: Any
    ) -> None:
        self.rows.append({name: result[name] for name in ("val_accuracy", "seconds")})


class Budget(tune.Stopper):
    """Asynchronous PBT sends trials back to a donor's epoch, and would train more than 64."""

    def __init__(self) -> None:
        self.num_epochs = 0

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        self.num_epochs += 1
        return bool(result["training_iteration"] >= 8)

    def stop_all(self) -> bool:
        return self.num_epochs >= 64


def main(out: Path) -> None:
    ray.init("local", include_dashboard=False, logging_level=logging.ERROR)
    collected = Collect()
    tune.run(
        ByHand,
        config=SPACE,
        num_samples=8,
        scheduler=PopulationBasedTraining(
            "training_iteration", perturbation_interval=1, hyperparam_mutations=SPACE
        ),
        metric="val_accuracy",
        mode="max",
        stop=Budget(),
        reuse_actors=True,
        callbacks=[collected],
        storage_path=str(out),
        verbose=0,
    )
    (out / "epochs.json").write_text(json.dumps(collected.rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
