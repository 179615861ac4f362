"""What a Tune trial reports under default settings."""

import math

import pytest
import torch
from ray import tune
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from distrain import TorchTrainer
from tests.defaults.support import built, points, regression, sentences


def test_a_trial_that_skips_25_steps_in_a_row_has_diverged_and_not_crashed(run_tune):
    def make_loaders(config):
        x, y = points(30)
        spoilt = y.index_fill(0, torch.arange(config["num_bad"]) + 1, math.nan)
        return DataLoader(TensorDataset(x, spoilt)), DataLoader(TensorDataset(x, y))

    trainable = TorchTrainer.as_trainable(**regression(data_creator=make_loaders) | {"config": {}})
    trials = run_tune(trainable, {"num_bad": tune.grid_search([24, 29])}).trials
    assert [trial.status for trial in trials] == ["TERMINATED"] * 2
    assert [trial.last_result["skipped_steps"] for trial in trials] == [24, 29]
    assert [math.isnan(trial.last_result["val_loss"]) for trial in trials] == [False, True]


def test_an_iteration_across_epochs_reports_a_total_over_a_count(run_tune):
    def make_model(config):
        return nn.Embedding(7, 7)

    def loss(output, target):
        return nn.functional.cross_entropy(output.flatten(0, 1), target.flatten())

    tokens, labels = sentences(3)
    loader = DataLoader(TensorDataset(tokens, labels))
    parts = regression(model_creator=make_model, data_creator=lambda _: (loader, loader))
    parts |= {"loss_creator": lambda _: loss, "config": {"lr": 0.0}}
    (trial,) = run_tune(TorchTrainer.as_trainable(**parts, steps_per_iteration=4), {}).trials
    rows = [0, 1, 2, 0]
    wanted = loss(built(make_model)(tokens[rows]), labels[rows]).item()
    assert trial.last_result["train_loss"] == pytest.approx(wanted, rel=1e-6)
