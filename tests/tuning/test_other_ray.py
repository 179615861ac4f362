"""What still works on a Ray whose private names have changed."""

import pytest
from ray import tune
from ray.train._internal import session
from ray.tune.execution import tune_controller

from distrain import RunError, TorchTrainer
from distrain.tuning import PBT, sweep
from tests.parts import PARTS, PlainLoop, mean_loss
from tests.tuning.toy import Toy


@pytest.fixture
def sealed_controller(monkeypatch):
    """Tune gives schedulers only what its own need."""

    class Sealed:
        def __init__(self, controller, runner_whitelist_attr, **others):
            vars(self).update({name: getattr(controller, name) for name in runner_whitelist_attr})

    monkeypatch.setattr(tune_controller, "TrialRunnerWrapper", Sealed)


def test_pbt_says_what_is_missing(cluster, sealed_controller, tmp_path):
    with pytest.raises(RunError, match=r"lacks the private .*_schedule_trial_train"):
        tune.run(
            Toy,
            config={"rate": tune.grid_search([0.1, 1.0])},
            scheduler=PBT({"rate": tune.uniform(0.9, 1)}),
            metric="height",
            mode="max",
            stop={"training_iteration": 2},
            storage_path=str(tmp_path),
            verbose=0,
        )


def test_a_pbt_sweep_says_what_is_missing_and_leaves_no_run(cluster, sealed_controller, tmp_path):
    space = {"lr": tune.uniform(0.1, 0.2)}
    with pytest.raises(RunError, match=r"lacks the private .*_trial_to_actor.*other than PBT"):
        sweep(creators=PARTS, space=space, scheduler="pbt", samples=2, out=tmp_path)
    assert not (tmp_path / "sweep.json").exists()


def test_without_tunes_checkpoint_record_only_sweeps_refuse(cluster, monkeypatch, tmp_path):
    monkeypatch.delattr(session, "_TrainingResult")
    with pytest.raises(RunError, match=r"lacks the private .*_TrainingResult"):
        sweep(creators=PARTS, out=tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))  # where a trial that is built by hand logs
    trial = TorchTrainer.as_trainable(**PARTS)({})
    assert trial.train()["train_loss"] == pytest.approx(mean_loss(PlainLoop().train()))
    trial.stop()
