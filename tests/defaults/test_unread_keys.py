"""A key that was meant to take effect does, or is refused. The script's own keys may stay."""

from functools import partial

import pytest
import torch
from ray import tune
from ray.tune.search import Searcher
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from distrain import BATCH_SIZE, ArgumentError, TorchTrainer, TrainingOperator
from distrain.tuning import sweep
from tests.defaults.support import TWO, linear, points, regression
from tests.tuning.sweeps.conftest import history_of


def asking(read):
    def make_model(config):
        read(config)
        return linear(config)

    return make_model


def without_lr(**config):
    return regression() | {"config": {BATCH_SIZE: 8, **config}}


class ReadsLate(TrainingOperator):
    def train_batch(self, batch, batch_info):
        return super().train_batch(batch, batch_info) | {"alpha": self.config.get("alpha", 0.0)}


class ReadsInValidation(TrainingOperator):
    def validate_batch(self, batch, batch_info):
        return {"val_scale": self.config.get("learning_rate", 0.0)}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"learning_rate": 0.05}, "`learning_rate`.*`lr`"),
        ({"LR": 0.05}, "`LR`.*`lr`"),
        ({"optim": {"lr": 0.05}}, "`optim.lr`.*`lr`"),
        ({"lr": 0.05, "wd": 0.1, "momemtum": 0.9}, "`momentum`.*`weight_decay`"),
    ],
)
def test_a_key_for_an_optimizer_class_is_not_dropped(config, message):
    with pytest.raises(ArgumentError, match=message):
        TorchTrainer(**without_lr(**config))


@pytest.mark.parametrize(
    ("config", "read", "meant"),
    [
        ({"dropuot": 0.5}, lambda c: c.get("dropout", 0.0), "dropout"),
        ({"dropout_rate": 0.5}, lambda c: "dropout" in c, "dropout"),
        ({"n_layer": 2}, lambda c: getattr(c, "num_layers", 1), "num_layers"),
        ({"net": {"hiddenSize": 2}}, lambda c: c["net"].get("hidden_size"), "net.hidden_size"),
        ({"modle": {"width": 2}}, lambda c: c.get("model", {}), "model"),
        ({"width": 8, "widht": 16}, lambda c: c["width"], "width"),
    ],
)
def test_a_misspelt_key_does_not_fall_to_its_default(config, read, meant):
    with pytest.raises(ArgumentError, match=f"Did you mean `{meant}`"):
        TorchTrainer(**regression(model_creator=asking(read), config=config))


def test_a_misspelt_key_of_a_step_is_refused_by_the_first_call():
    parts = regression(training_operator_cls=ReadsLate, config={"alhpa": 0.5})
    with TorchTrainer(**parts, **TWO) as trainer, pytest.raises(ArgumentError, match="`alhpa`"):
        trainer.train(num_steps=1)


def test_the_scripts_own_keys_are_no_misspellings():
    asked = ["patch_size", "model", "epoch", "dropout1", "lr_d", "lr_delay", "seed", "sampler"]
    flags = {"batch_size": 8, "mode": "train", "epochs": 3, "dropout2": 0.1, "lr_g": 0.1}
    flags |= {"lr_decay": 0.9, "seeds": [1, 2], "samples": 5, "run_name": "a", "beta": 4.0}
    flags |= {"epsilon": 0.03, "weights": "start.pt", "learning_rate": 0.01, "wandb": {"seed": 1}}
    parts = without_lr(**flags) | {
        "model_creator": asking(lambda config: list(map(config.get, [*asked, "weight"]))),
        "optimizer_creator": partial(torch.optim.Adam, lr=flags["learning_rate"]),
    }
    with TorchTrainer(**parts) as trainer:
        assert trainer.fit(1)[0]["lr"] == 0.01


def test_a_key_may_be_read_only_in_validation():
    parts = without_lr(learning_rate=0.5) | {"training_operator_cls": ReadsInValidation}
    with TorchTrainer(**parts) as trainer:
        assert [row["val_scale"] for row in trainer.fit(2)] == [0.5, 0.5]


@pytest.mark.parametrize("num_processes", [0, 1])
def test_a_key_may_be_read_only_by_a_data_set(num_processes):
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            inputs, target = super().__getitem__(index)
            return inputs * (1 - self.config["dropout_prob"]), target

    def make_loader(config):
        data = Noisy(*points())
        data.config = config
        return DataLoader(data, 8, num_workers=num_processes)

    make_model = asking(lambda config: config.get("dropout", 0.0))
    parts = regression(model_creator=make_model, data_creator=make_loader)
    with TorchTrainer(**parts | {"config": {"dropout_prob": 0.5}}) as trainer:
        assert trainer.train()["num_samples"] == 32


def test_a_change_that_an_operator_could_read_is_judged_by_the_next_call():
    with TorchTrainer(**regression(training_operator_cls=ReadsLate)) as trainer:
        trainer.reconfigure({"alpha": 2.0})
        assert trainer.train()["alpha"] == 2.0
        trainer.reconfigure({"beta": 2.0})
        with pytest.raises(ArgumentError, match="Changing `beta` has had no effect"):
            trainer.train()
    with TorchTrainer(**regression(training_operator_cls=ReadsInValidation)) as trainer:
        trainer.reconfigure({"learning_rate": 2.0})
        assert trainer.fit(1)[0]["val_scale"] == 2.0


@pytest.fixture
def run_sweep(cluster, tmp_path, monkeypatch):
    return partial(sweep, out=tmp_path, max_concurrent=1)


def test_a_sweep_refuses_a_searched_key_that_nothing_reads(run_sweep, tmp_path):
    space = {"dropout": [0.0, 0.5], "lr": [0.01, 0.02]}
    with pytest.raises(ArgumentError, match="reads `dropout`, so"):
        run_sweep(creators=regression(), space=space, epochs=9)
    assert not list(tmp_path.glob("*.json"))  # so the mended sweep needs no --overwrite


def test_a_sweep_may_search_keys_that_are_read_sometimes_or_late(run_sweep, tmp_path):
    def make_optimizer(model, config):
        if config["kind"] == "adam":
            return torch.optim.Adam(model.parameters())
        return torch.optim.SGD(model.parameters(), 0.01, momentum=config["momentum"])

    def after_epoch(trainer, result):
        return {"bonus": trainer.config["bonus"]} if result["epoch"] == 2 else {}

    creators = regression(optimizer_creator=make_optimizer, after_epoch=after_epoch)
    space = {"kind": ["adam", "sgd"], "momentum": tune.uniform(0.1, 0.9)}
    best = run_sweep(creators=creators, space=space | {"bonus": tune.uniform(1, 2)}, epochs=2)
    assert not best.failures and history_of(tmp_path).unread == set()


def test_tune_run_fails_a_searched_key_that_nothing_reads(run_tune):
    space = {"net": {"dropout": tune.uniform(0, 1)}, "lr": tune.uniform(0.01, 0.1), "epochs": 3}
    (trial,) = run_tune(TorchTrainer.as_trainable(**regression()), space).trials
    assert trial.status == "ERROR" and "searches `net.dropout`, but" in str(trial.get_error())


def test_under_another_searcher_it_shows_at_the_second_trial(run_tune):
    class Counting(Searcher):
        count = 0

        def suggest(self, trial_id):
            self.count += 1
            return {"dropout": self.count / 10, "epochs": 3}

        def on_trial_complete(self, trial_id, result=None, error=False):
            pass

    trainable = TorchTrainer.as_trainable(**regression())
    first, second = run_tune(trainable, {}, search_alg=Counting(), num_samples=2).trials
    assert first.status == "TERMINATED" and "searches `dropout`, but" in str(second.get_error())


def test_tune_run_keeps_the_best_weights_of_keys_that_its_own_step_reads(run_tune):
    def step(trainer, info):
        trainer.train()
        penalty = trainer.config["penalty"] * (info["iteration"] == 2)
        return {"val_loss": trainer.validate()["val_loss"] + penalty}

    space = {"lr": tune.grid_search([0.01, 0.05]), "penalty": tune.uniform(5, 6), "run_name": "a"}
    analysis = run_tune(TorchTrainer.as_trainable(step, **regression()), space, iterations=3)
    assert {trial.status for trial in analysis.trials} == {"TERMINATED"}
    best = analysis.get_best_trial(scope="all")
    assert best.config["lr"] == 0.05
    with best.checkpoint.as_directory() as folder:
        state = torch.load(f"{folder}/checkpoint.pt")
    model, (inputs, target) = linear({}), points()
    model.load_state_dict(state["models"][0])
    loss = nn.functional.mse_loss(model(inputs), target).item()
    assert state["epoch"] == 2 and loss == pytest.approx(best.metric_analysis["val_loss"]["min"])
