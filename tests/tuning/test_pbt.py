"""distrain's PBT, and Tune's other parts, on real trainers."""

import os

import pytest
import torch
from ray import tune
from ray.tune.search.optuna import OptunaSearch

from distrain import TorchTrainer, TrainingOperator
from distrain.tuning import PBT, Schedule
from tests.parts import PARTS, assert_same, learned
from tests.tuning.test_trainable import observed_step
from tests.tuning.toy import Collect


class Noting(TrainingOperator):
    def setup(self, config):
        config["num_parameters"] = sum(p.numel() for p in self.model.parameters())


def test_exploits_keep_every_process_and_the_winner_replays_bit_for_bit(
    cluster, tmp_path, make_trainer
):
    space = {"lr": tune.loguniform(1e-3, 0.3), "dropout": tune.uniform(0, 0.5)}
    keywords = {"num_workers": 2, "training_operator_cls": Noting}
    collected = Collect()

    def explore(config):
        return config | {"lr": config["lr"] * (config["num_parameters"] == 195)}

    analysis = tune.run(
        TorchTrainer.as_trainable(override_tune_step=observed_step, **PARTS | keywords),
        config={"lr": tune.grid_search([1e-3, 0.1]), "dropout": 0.1},
        scheduler=PBT(space, seed=0, custom_explore_fn=explore),
        metric="val_loss",
        mode="min",
        stop={"training_iteration": 6},
        reuse_actors=True,
        checkpoint_at_end=True,
        callbacks=[collected],
        storage_path=str(tmp_path),
        verbose=0,
    )
    results = collected.results
    assert len({(result["trial_id"], *result["pids"]) for result in results}) == 2
    for iteration in range(1, 6):
        before = [r for r in results if r["training_iteration"] == iteration]
        donor = min(before, key=lambda result: result["val_loss"])
        for result in (r for r in results if r["training_iteration"] == iteration + 1):
            settings = result["config"]["lr"], result["config"]["dropout"]
            assert result["before"] == [(donor["after"][0], *settings)] * 2
            assert 1e-3 <= settings[0] <= 0.3

    saved = analysis.trials[0].checkpoint
    Schedule.of(saved).save(tmp_path / "schedule.json")
    schedule = Schedule.load(tmp_path / "schedule.json")
    assert len(schedule.stages) > 1
    config = schedule.first_config(PARTS["config"])
    trainer = make_trainer(**keywords, config=config, seed=schedule.seed)
    schedule.replay(trainer)
    state = torch.load(os.path.join(saved.path, "checkpoint.pt"))
    assert_same(learned(trainer.state_dict()), learned(state))


def test_a_subclass_under_optuna_reports_progress_and_ends_itself(cluster, tmp_path):
    class Own(TorchTrainer.as_trainable(steps_per_iteration=3, **PARTS)):
        def step(self):
            result = super().step()
            return result | {"done": result["progress"] >= 1, "lr_seen": self.trainer.config["lr"]}

    collected = Collect()
    analysis = tune.run(
        Own,
        config={"lr": tune.loguniform(1e-3, 1e-1)},
        search_alg=OptunaSearch(seed=0),
        scheduler=tune.schedulers.ASHAScheduler(time_attr="progress", max_t=5, grace_period=2),
        metric="val_loss",
        mode="min",
        num_samples=3,
        max_concurrent_trials=1,
        reuse_actors=True,
        callbacks=[collected],
        storage_path=str(tmp_path),
        verbose=0,
    )
    assert [r["progress"] for r in collected.results] == pytest.approx([1 / 3, 2 / 3, 1] * 3)
    assert all(r["lr"] == r["lr_seen"] == r["config"]["lr"] for r in collected.results)
    assert len({trial.config["lr"] for trial in analysis.trials}) == 3


def test_several_gpus_a_worker_are_reserved_as_asked(cluster):
    keywords = {"use_gpu": True, "num_gpus_per_worker": 2, "num_workers": 3, "timeout_s": 9}
    request = TorchTrainer.as_trainable(**PARTS | keywords).default_resource_request({})
    assert request.bundles == [{"CPU": 1, "GPU": 2}] * 3
