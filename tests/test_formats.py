"""Files that were written once and must load for good. Never write them again."""

import json
import re
import shutil
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from distrain import BATCH_SIZE, cli
from tests.parts import PlainLoop, assert_trained_like, dataset

FIXTURES = Path(__file__).parent / "fixtures"

# format-1.pt holds this run on two workers, after one epoch and three batches of the next.
FORMAT_1 = {
    "scheduler_creator": torch.optim.lr_scheduler.ExponentialLR,
    "scheduler_step_freq": "epoch",
    "accumulate_batches": 2,
    "config": {BATCH_SIZE: 12, "gamma": 0.5},
}


@pytest.mark.parametrize("num_workers", [1, 2])
def test_format_1_goes_on_like_a_plain_loop(make_trainer, num_workers):
    trainer, plain = make_trainer(num_workers=num_workers, seed=None, **FORMAT_1), PlainLoop()
    trainer.load(FIXTURES / "format-1.pt")
    result = trainer.train()
    assert (result["epoch"], result["num_samples"], result["lr"]) == (2, 101 - 36, 0.05)
    for lr in (0.1, 0.05):
        plain.optimizer.param_groups[0]["lr"] = lr
        plain.train(DataLoader(dataset(101), 24))
    assert_trained_like(trainer, plain.model)
    trainer.reconfigure({"lr": 0.8})
    assert trainer.train(num_steps=1)["lr"] == 0.2


@pytest.mark.parametrize("num_workers", [1, 2])
def test_a_file_from_raysgd_loads(make_trainer, num_workers):
    layers = {"hidden": nn.Linear(4, 8), "relu": nn.ReLU(), "out": nn.Linear(8, 2)}
    trainer = make_trainer(
        model_creator=lambda _: nn.Sequential(OrderedDict(layers)),
        data_creator=lambda _: DataLoader([(torch.ones(4), 1)] * 8, 2),
        scheduler_creator=torch.optim.lr_scheduler.StepLR,
        scheduler_step_freq="epoch",
        config={"step_size": 2, "gamma": 0.5},
        num_workers=num_workers,
    )
    trainer.load(FIXTURES / "raysgd-0.8.4.pt")
    assert trainer.get_model()(torch.ones(4)).tolist() == pytest.approx([-6.842415, 7.396925])
    assert len(trainer.state_dict()["optimizers"][0]["state"]) == 4
    results = [trainer.train(), trainer.train()]
    assert [(r["epoch"], r["lr"]) for r in results] == [(4, 0.05), (5, 0.025)]
    trainer.reconfigure({"lr": 0.4})
    assert trainer.train()["lr"] == 0.1


def test_a_sweep_of_format_1_reports_evaluates_replays_and_resumes(cluster, tmp_path, capsys):
    """Two trials under PBT, killed in their third epoch of four."""
    project = shutil.copytree(FIXTURES / "sweep-1", tmp_path / "moved")
    out, file = str(project / "run"), str(project / "sweep.yaml")
    assert cli.main(["report", out]) == cli.main(["eval", out]) == 0
    summary, scores = capsys.readouterr().out.split("{")
    best = float(re.search(r"\(min\): ([\d.]+)", summary)[1])
    assert json.loads("{" + scores)["val_loss"] == pytest.approx(best, abs=1e-5)
    replay = ["--schedule", str(project / "schedule.json"), "--out", str(tmp_path / "replayed")]
    assert cli.main(["train", file, *replay]) == 0
    replayed = float(re.search(r"\(min\): ([\d.]+)", capsys.readouterr().out)[1])
    assert replayed == pytest.approx(best, abs=1e-5)
    assert cli.main(["tune", file, "--out", out, "--resume", "--max-concurrent", "1"]) == 0
    assert sorted(re.findall(r"epoch (\d)/4", capsys.readouterr().out)) == ["3", "3", "4", "4"]
