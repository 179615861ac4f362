"""A resumed run has the values that it had reached, and those that have been edited since."""

import argparse
import shutil

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    TensorDataset,
)

from distrain import BATCH_SIZE, ArgumentError, CheckpointError, TorchTrainer, TrainingOperator
from distrain.loggers import Logger
from tests.defaults.support import (
    TWO,
    batches_of,
    built,
    deep,
    linear,
    lr_of,
    mse,
    points,
    regression,
    weights,
)
from tests.fixtures.released import write as released
from tests.parts import assert_same
from tests.test_released import RELEASED


def fit(folder, epochs, callbacks=(), loggers=(), **more):
    """One start of a script. Returns its rows, and its trainer's config and weights."""
    with TorchTrainer(**regression(**more)) as trainer:
        rows = trainer.fit(epochs, run_dir=folder, callbacks=callbacks, loggers=loggers)
        return rows, trainer.config, weights(trainer)


def state_after(num_steps, changes=None, **more):
    with TorchTrainer(**regression(**more)) as trainer:
        trainer.train(num_steps)
        if changes:
            trainer.reconfigure(changes)
        return trainer.state_dict()


def at_rates(rates, make_model=linear, momentum=0.0):
    """A plain loop with a rate for each step."""
    model, batches = built(make_model), batches_of(points())
    optimizer = torch.optim.SGD(model.parameters(), momentum=momentum)
    for step, rate in enumerate(rates):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        mse(model, batches[step % len(batches)]).backward()
        optimizer.step()
    return model.state_dict()


def after_epoch(epoch, changes):
    return lambda trainer, row: row["epoch"] == epoch and trainer.reconfigure(changes)


class Records(Logger):
    def open(self, run_id, config):
        self.config = config


@pytest.mark.parametrize(
    ("workers", "sharded"), [({}, False), (TWO, False), (TWO | {"strategy": "fsdp"}, True)]
)
def test_a_load_trains_with_the_lr_that_the_config_shows(tmp_path, capsys, workers, sharded):
    with TorchTrainer(**regression(config={"momentum": 0.9}), **workers) as first:
        first.train(3)
        path = first.save(tmp_path / "saved", sharded=sharded)
    with TorchTrainer(**regression(config={"lr": 0.001, "momentum": 0.9}), **workers) as trainer:
        trainer.load(path)
        assert trainer.train()["lr"] == trainer.config["lr"] == 0.001
        assert_same(weights(trainer), at_rates([0.05] * 3 + [0.001], momentum=0.9), 1e-6)
    assert capsys.readouterr().out == f"Changed since {path}, and in effect from here: `lr`.\n"


def test_an_edit_takes_effect_once_and_the_run_changes_it_further(tmp_path, capsys):
    def halve(trainer, row):
        trainer.reconfigure({"lr": trainer.config["lr"] / 2})

    logger = Records()
    for epochs, lr in (1, 0.04), (2, 0.04), (3, 0.1), (4, 0.1), (5, 0.04):
        rows, config, found = fit(tmp_path, epochs, [halve], [logger], config={"lr": lr})
        assert logger.config["lr"] == rows[-1]["lr"] == 2 * config["lr"]
    rates = [0.04, 0.02, 0.1, 0.05, 0.04]
    assert [row["lr"] for row in rows] == rates
    assert_same(found, at_rates(np.repeat(rates, 4).tolist()), 1e-6)
    assert capsys.readouterr().out.count("Changed since") == 2


def sgd_with(**options):
    return lambda model, config: torch.optim.SGD(model.parameters(), **options)


def test_a_rate_edited_in_the_creator_takes_effect(tmp_path, capsys):
    for epochs, lr in (1, 0.05), (2, 0.001), (3, 0.001):
        with TorchTrainer(
            **regression(optimizer_creator=sgd_with(lr=lr)) | {"config": {BATCH_SIZE: 8}}
        ) as trainer:
            trainer.fit(epochs, run_dir=tmp_path)
            found = weights(trainer)
    assert_same(found, at_rates([0.05] * 4 + [0.001] * 8), 1e-6)
    assert capsys.readouterr().out.count("in effect from here: `lr`.") == 1


def inverse(scale):
    return lambda optimizer, _: lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (1 + scale * n))


def exponential(gamma):
    return lambda optimizer, _: lr_scheduler.ExponentialLR(optimizer, gamma)


def in_phases(scale):
    return lambda optimizer, _: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.ConstantLR(optimizer, 1.0), inverse(scale)(optimizer, _)], [1]
    )


@pytest.mark.parametrize(
    ("old", "new", "factor"),
    [
        (exponential(0.9), exponential(0.5), 0.25),
        (inverse(1), inverse(2), 0.2),
        (in_phases(1), in_phases(3), 0.25),
        (exponential(0.9), inverse(2), 0.2),
    ],
)
def test_a_schedule_edited_in_the_creator_takes_effect(tmp_path, capsys, old, new, factor):
    for epochs, make in (1, old), (2, old), (3, new):
        assert "Changed since" not in capsys.readouterr().out
        rows, _, _ = fit(tmp_path, epochs, scheduler_creator=make, scheduler_step_freq="epoch")
    assert rows[-1]["lr"] == pytest.approx(0.05 * factor)
    assert "in effect from here: the schedule." in capsys.readouterr().out


def test_an_edit_leaves_a_rate_that_was_set_by_hand():
    with TorchTrainer(**regression()) as first:
        first.train()
        first.apply_all_operators(lambda op: op.optimizer.param_groups[0].update(lr=0.002))
        state = first.state_dict()
    with TorchTrainer(**regression(config={"weight_decay": 0.1})) as trainer:
        trainer.load_state_dict(state)
        group = trainer.state_dict()["optimizers"][0]["param_groups"][0]
    assert (group["lr"], group["weight_decay"]) == (0.002, 0.1)


def half_frozen(config):
    model = deep(config)
    model[0].requires_grad_(not config["frozen"])
    return model


@pytest.mark.parametrize("workers", [{}, TWO])
def test_a_resume_keeps_what_a_callback_has_reconfigured(tmp_path, capsys, workers):
    more = dict(model_creator=half_frozen, config={"frozen": True}, **workers)
    more["callbacks"] = [after_epoch(1, {"frozen": False, BATCH_SIZE: 16})]
    fit(tmp_path, 2, **more)
    assert_same(fit(tmp_path, 4, **more)[1:], fit(None, 4, **more)[1:])
    assert "Changed since" not in capsys.readouterr().out


@pytest.mark.parametrize("section", [dict, argparse.Namespace])
def test_a_section_has_both_what_was_reached_and_what_was_edited(section):
    def entries(config):
        return config["sgd"] if section is dict else vars(config["sgd"])

    def parts(momentum):
        return regression(
            optimizer_creator=lambda m, config: torch.optim.SGD(m.parameters(), **entries(config))
        ) | {"config": {BATCH_SIZE: 8, "sgd": section(lr=0.05, momentum=momentum)}}

    with TorchTrainer(**parts(0.5)) as first, TorchTrainer(**parts(0.9)) as trainer:
        first.train()
        first.reconfigure({"sgd": {"lr": 0.01}})
        trainer.load_state_dict(first.state_dict())
        group = trainer.state_dict()["optimizers"][0]["param_groups"][0]
        assert entries(trainer.config) == {"lr": 0.01, "momentum": 0.9}
    assert (group["lr"], group["momentum"]) == (0.01, 0.9)


def test_going_back_to_a_state_goes_back_to_its_config():
    with TorchTrainer(**regression()) as trainer:
        trainer.train()
        state = trainer.state_dict()
        trainer.reconfigure({"lr": 0.5, "momentum": 0.9})
        trainer.train()
        trainer.load_state_dict(state)
        trainer.train()
        assert trainer.config == regression()["config"]
        assert_same(weights(trainer), at_rates([0.05] * 8), 1e-6)


def sized(config):
    width = config.get("width", 6)
    return nn.Sequential(nn.Linear(4, width), config.get("kind", nn.Tanh)(), nn.Linear(width, 1))


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_winner_brings_its_searched_values(tmp_path, is_recorded):
    parts = regression(model_creator=sized)
    trial = TorchTrainer.as_trainable(**parts)({"lr": 0.01, "width": 3})
    try:
        score = trial.step()["val_loss"]
        trial.save_checkpoint(tmp_path)
    finally:
        trial.stop()
    state = torch.load(tmp_path / "checkpoint.pt")
    if not is_recorded:
        del state["config_changes"], state["data"]
    with TorchTrainer(**parts) as trainer:
        trainer.load_state_dict(state)
        assert trainer.config == {"lr": 0.01, "width": 3, BATCH_SIZE: 8}
        assert (trainer.validate()["val_loss"], trainer.train()["lr"]) == (score, 0.01)


@pytest.mark.parametrize("workers", [{}, TWO])
def test_an_edit_that_cannot_take_effect_is_named_and_changes_nothing(workers):
    state = state_after(2, {"lr": 0.01}, model_creator=sized, config={"width": 3, "momentum": 0.9})
    parts = regression(model_creator=sized, config={"momentum": 0.9})
    with TorchTrainer(**parts, **workers) as trainer:
        trainer.train(1)
        with pytest.raises(CheckpointError, match="the edit of `width` cannot take effect"):
            trainer.load_state_dict(state)
        trainer.train()
        assert trainer.config == parts["config"]
        assert_same(weights(trainer), at_rates([0.05] * 4, sized, momentum=0.9), 1e-6)


def test_a_reached_value_that_no_file_holds_must_be_given():
    state = state_after(2, {"kind": nn.ReLU}, model_creator=sized, config={"kind": nn.Tanh})
    with (
        TorchTrainer(**regression(model_creator=sized, config={"kind": nn.Tanh})) as trainer,
        pytest.raises(CheckpointError, match="has set `kind` to a value that a file cannot hold"),
    ):
        trainer.load_state_dict(state)
    with TorchTrainer(**regression(model_creator=sized, config={"kind": nn.ReLU})) as trainer:
        trainer.load_state_dict(state)
        assert isinstance(trainer.get_model()[1], nn.ReLU)


def test_a_masked_value_is_neither_restored_nor_an_edit(capsys):
    def make_model(config):
        assert config["hub"]["token"] != "<secret>"
        return linear(config)

    more = {"model_creator": make_model}
    state = state_after(2, {"hub": {"token": "b"}}, config={"hub": {"token": "a"}}, **more)
    for stored in (state["origin"]["config"], *state["config_changes"].values()):
        stored["hub"]["token"] = "<secret>"
    with TorchTrainer(**regression(config={"hub": {"token": "c"}}, **more)) as trainer:
        trainer.load_state_dict(state)
        assert trainer.config["hub"] == {"token": "c"}
    assert not capsys.readouterr().out


def test_a_released_run_takes_an_edit(tmp_path):
    folder = shutil.copytree(RELEASED / "run", tmp_path / "run")
    rates = []
    for factor in (1, 0.5):
        config = released.PARTS["config"] | {"lr": released.PARTS["config"]["lr"] * factor}
        with TorchTrainer(**released.PARTS | {"config": config}) as trainer:
            trainer.load(folder / "last.pt")
            rates.append(lr_of(trainer))
    assert rates[1] == pytest.approx(rates[0] / 2)


def test_a_change_that_would_miss_an_added_group_is_refused():
    def add(operator):
        operator.optimizer.add_param_group({"params": operator.model[0].parameters(), "lr": 0.005})

    def for_head(model, config):
        return torch.optim.SGD(model[2].parameters(), config["lr"])

    with TorchTrainer(**regression(model_creator=deep, optimizer_creator=for_head)) as trainer:
        trainer.apply_all_operators(add)
        with pytest.raises(ArgumentError, match=r"`lr`.*group 1 was added during training"):
            trainer.reconfigure({"lr": 0.01})
        groups = trainer.state_dict()["optimizers"][0]["param_groups"]
        assert [group["lr"] for group in groups] == [0.05, 0.005]


def cosine(optimizer, config, updates_per_epoch):
    return lr_scheduler.CosineAnnealingLR(optimizer, 4 * updates_per_epoch)


@pytest.mark.parametrize("edit", [{"config": {BATCH_SIZE: 16}}, {"accumulate_batches": 2}])
def test_a_schedule_in_epochs_finishes_with_larger_steps(tmp_path, edit):
    more = {"scheduler_creator": cosine, "scheduler_step_freq": "batch"}
    fit(tmp_path, 1, **more)
    with TorchTrainer(**regression(**more | edit)) as trainer:
        trainer.fit(4, run_dir=tmp_path)
        assert lr_of(trainer) == pytest.approx(0, abs=1e-12)


def test_averaged_weights_are_not_dropped_in_silence(tmp_path, capsys):
    rows, _, _ = fit(tmp_path, 2, ema_decay=0.9)
    with TorchTrainer(**regression()) as trainer, pytest.raises(CheckpointError, match="ema_decay"):
        trainer.load(tmp_path / "best.pt")
    with TorchTrainer(**regression(), ema_decay=0.9) as trainer:
        trainer.load(tmp_path / "best.pt")
        assert trainer.validate()["val_loss"] == min(row["val_loss"] for row in rows)
    assert_same(fit(tmp_path, 3)[2], at_rates([0.05] * 12), 1e-6)
    assert "in effect from here: `ema_decay`." in capsys.readouterr().out


def first_rows(config):
    return DataLoader(TensorDataset(*(each[: config["rows"]] for each in points())), 8)


@pytest.mark.parametrize("is_loaded", [True, False])
def test_data_that_ends_before_the_position_has_ended_the_epoch(is_loaded):
    parts = regression(data_creator=first_rows, scheduler_creator=exponential(0.5))
    parts |= {"scheduler_step_freq": "epoch", "config": {"lr": 0.05, "rows": 32}}
    with TorchTrainer(**parts) as trainer:
        trainer.train(3)
        if not is_loaded:
            trainer.reconfigure({"rows": 16})
        with TorchTrainer(**parts | {"config": {"lr": 0.05, "rows": 16}}) as other:
            other.load_state_dict(trainer.state_dict())
            (row,) = (other if is_loaded else trainer).fit(2)
    assert (row["epoch"], row["num_samples"], row["lr"]) == (2, 16, 0.025)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return zip(*(each[: self.rows] for each in points()), strict=True)


def test_a_stream_that_ends_before_the_position_gives_no_empty_row():
    state = state_after(3, data_creator=lambda c: DataLoader(Stream(32), c[BATCH_SIZE]))
    parts = regression(data_creator=lambda c: DataLoader(Stream(16), c[BATCH_SIZE]))
    with TorchTrainer(**parts) as trainer:
        trainer.load_state_dict(state)
        assert [(row["epoch"], row["num_samples"]) for row in trainer.fit(2)] == [(2, 16)]


def test_an_operator_and_a_loss_see_what_the_run_had_reached(tmp_path):
    class Weighted(TrainingOperator):
        def setup(self, config):
            self.weight = config["weight"]

        def train_batch(self, batch, batch_info):
            self.backward(self.weight * mse(self.model, batch))
            self.step(self.optimizer)

    more = {"training_operator_cls": Weighted, "config": {"weight": 1.0}}
    for epochs in (1, 2):
        _, _, found = fit(tmp_path, epochs, [after_epoch(1, {"weight": 0.5})], **more)
    assert_same(found, at_rates([0.05] * 4 + [0.025] * 4), 1e-6)


def test_a_reconfigure_before_a_resumed_fit_takes_effect(tmp_path):
    with TorchTrainer(**regression()) as trainer:
        trainer.fit(1, run_dir=tmp_path)
    with TorchTrainer(**regression()) as trainer:
        trainer.reconfigure({"lr": 0.001})
        assert trainer.fit(2, run_dir=tmp_path)[-1]["lr"] == trainer.config["lr"] == 0.001
