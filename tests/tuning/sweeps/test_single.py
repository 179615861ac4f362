"""``distrain train`` and ``distrain eval``, which need no Ray."""

import json
import os
import subprocess
import sys

import pytest
import torch

from distrain.tuning.schedule import Schedule, Stage
from tests import parts
from tests.parts import PlainLoop, assert_same, mean_loss
from tests.scripts import ROOT
from tests.tuning.sweeps.conftest import history_of

pytestmark = pytest.mark.usefixtures("no_plots")

LEARNED_LOSS = """
import torch
from my_parts import *

class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, output, target):
        return nn.functional.cross_entropy(output * self.scale, target)

class Operator(TrainingOperator):
    def setup(self, config):
        self.optimizer.add_param_group({"params": self.criterion.parameters()})

loss_creator, training_operator_cls = Tempered, Operator
"""


def test_eval_scores_with_the_learned_parameters_of_the_loss(write_sweep, tmp_path, command):
    code = f"from distrain import TrainingOperator\n{LEARNED_LOSS}"
    write_sweep(code, "tempered.py", head="")
    out, head = tmp_path / "out", "creators: tempered.py\nconfig: {TRAIN: {LR: 0.1}}\n"
    command("train", write_sweep(f"epochs: 2\nseed: {parts.SEED}", head=head), "--out", out)

    scale = torch.nn.Parameter(torch.ones(()))
    plain = PlainLoop(
        {"size": 60}, criterion=lambda x, y: torch.nn.functional.cross_entropy(x * scale, y)
    )
    plain.optimizer.add_param_group({"params": [scale]})
    plain.train(), plain.train()
    inputs, target = parts.dataset(60, seed=1).tensors
    expected = pytest.approx(plain.criterion(plain.model(inputs), target).item(), abs=1e-5)
    assert abs(scale.item() - 1) > 0.05 and history_of(out).best.value == expected
    assert json.loads(command("eval", out))["val_loss"] == expected

    # Neither shorter data nor another optimizer keeps the weights from being scored.
    write_sweep(f"{code}optimizer_creator = torch.optim.Adam", "tempered.py", head="")
    write_sweep("12", "size.txt", head="")
    inputs, target = parts.dataset(12, seed=1).tensors
    expected = pytest.approx(plain.criterion(plain.model(inputs), target).item(), abs=1e-5)
    assert json.loads(command("eval", out))["val_loss"] == expected


def test_a_schedule_changes_the_config_and_ends_inside_an_epoch(write_sweep, tmp_path, command):
    rates = {0: 0.01, 2: 0.05, 3: 0.02, 5: 0.03, 11: 0.01}  # an epoch has 5 batches
    stages = [Stage(step, step / 5, {"TRAIN": {"LR": lr}}) for step, lr in rates.items()]
    Schedule(parts.SEED, stages, 13, 3).save(tmp_path / "schedule.json")
    out = tmp_path / "out"
    command("train", write_sweep(), "--out", out, "--schedule", tmp_path / "schedule.json")

    plain, losses = PlainLoop(), []
    group = plain.optimizer.param_groups[0]
    for step, batch in enumerate((list(parts.data_creator({"size": 60})[0]) * 3)[:13]):
        group["lr"] = rates.get(step, group["lr"])
        losses += plain.train([batch])
    (trial,) = history_of(out).trials
    expected = [mean_loss(losses[start : start + 5]) for start in (0, 5, 10)]
    assert [epoch.metrics["train_loss"] for epoch in trial.epochs] == pytest.approx(expected)
    saved = torch.load(out / "last.pt")["models"][0]
    assert_same(saved, plain.model.state_dict(), atol=1e-6)
    assert trial.status == "finished"


@pytest.mark.slow
@pytest.mark.parametrize(("line", "is_on_ray"), [("", False), ("import ray", True)])
def test_train_takes_ray_only_if_the_creators_import_it(write_sweep, tmp_path, line, is_on_ray):
    code = f"""
import sys
from my_parts import *
{line}
def after_epoch(trainer, result):
    workers = trainer.apply_all_workers(lambda: "ray" in sys.modules)
    return {{"with_ray": sum(workers) + ("ray" in sys.modules)}}
"""
    write_sweep(code, "where-am-i.py", head="")
    file = write_sweep(
        "space: {TRAIN.LR: {low: 0.1, high: 0.2}}\nscheduler: pbt\nepochs: 1\n"
        "trainer: {num_workers: 2, use_gpu: false}"
    )
    arguments = ["train", file, "--out", tmp_path / "out", "--set", "creators=where-am-i.py"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-m", "distrain", *arguments], env=environment, check=True)
    assert history_of(tmp_path / "out").best.metrics["with_ray"] == 3 * is_on_ray
