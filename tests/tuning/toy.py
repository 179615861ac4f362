"""A trainable that climbs by its rate at each step, and remembers every rate."""

import json
import math
import os
import time
from pathlib import Path

import ray
from ray import tune

SPACE = {"rate": tune.uniform(0.1, 1)}


class Toy(tune.Trainable):
    def setup(self, config):
        self.reset_config(config)

    def reset_config(self, config):
        self.rates, self.has_copied = [], False
        return True

    def step(self):
        fate = self.config.get("fate")
        if fate == "crash":
            os._exit(1)
        self.rates.append(self.config["rate"])
        if folder := self.config.get("folder"):
            if os.environ.get("TOY_HANGS_AT") == str(len(self.rates)):
                Path(folder, f"hangs-{self.trial_id}").touch()
                time.sleep(300)
            with Path(folder, "steps").open("a") as file:
                file.write(f"{len(self.rates)}\n")
            time.sleep(0.1)
        has_copied, self.has_copied = self.has_copied, False
        return {
            "height": math.nan if fate == "nan" else sum(self.rates),
            "rates": list(self.rates),
            "has_copied": has_copied,
            "done": fate == "end",
        }

    def save_checkpoint(self, folder):
        Path(folder, "state.json").write_text(json.dumps([self.trial_id, self.rates]))

    def load_checkpoint(self, folder):
        author, self.rates = json.loads(Path(folder, "state.json").read_text())
        self.has_copied = author != self.trial_id


class Collect(tune.Callback):
    def __init__(self):
        self.results = []

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.results.append(result)


def fit(folder):
    from distrain.tuning import PBT

    ray.init("local", num_cpus=2, include_dashboard=False)
    tune.Tuner(
        Toy,
        param_space=SPACE | {"folder": folder},
        tune_config=tune.TuneConfig(
            metric="height", mode="max", scheduler=PBT(SPACE), num_samples=2, reuse_actors=True
        ),
        run_config=tune.RunConfig(
            name="toy", storage_path=folder, stop={"training_iteration": 10}, verbose=0
        ),
    ).fit()
