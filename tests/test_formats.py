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
from distrain.tuning import Schedule
from tests.fixtures.accumulating import write as accumulating
from tests.parts import PlainLoop, assert_trained_like, dataset
from tests.sharding.parts import needs_fsdp

FIXTURES = Path(__file__).parent / "fixtures"
ACCUMULATING = json.loads((accumulating.HERE / "expected.json").read_text())

# format-1.pt holds this run on two workers, after one epoch and three batches of the next.
# The third was half an accumulation, so it runs again.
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
    assert (result["epoch"], result["num_samples"], result["lr"]) == (2, 101 - 24, 0.05)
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


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("checkpoint.pt", "half-full.pt"),
        pytest.param("sharded", "half-full-sharded", marks=needs_fsdp),
    ],
)
def test_format_3_trains_on(make_trainer, name, source):
    """The files in format-3/ go on from those in accumulating/, so they end as those do."""
    trainer = make_trainer(**accumulating.PARTS | accumulating.CHECKPOINTS[source] | {"seed": None})
    trainer.load(FIXTURES / "format-3" / name)
    assert trainer.train()["batch_count"] == 1
    trainer.train()
    assert accumulating.weights(trainer) == pytest.approx(ACCUMULATING[source], abs=2e-6)


def test_a_sweep_of_format_3_reports_and_its_schedule_replays(make_trainer, tmp_path, capsys):
    shutil.copytree(accumulating.HERE, tmp_path / "accumulating")
    folder = shutil.copytree(FIXTURES / "format-3", tmp_path / "format-3")
    assert cli.main(["report", str(folder / "sweep")]) == 0
    best = min(value for *_, value in ACCUMULATING["sweep"])
    assert re.search(rf"{best:.6g}, from trial \d at step 8", capsys.readouterr().out)
    schedule = Schedule.load(folder / "schedule.json")
    config = schedule.first_config({"momentum": 0.5, "gamma": 0.9})
    trainer = make_trainer(**accumulating.PARTS | {"config": config, "seed": schedule.seed})
    schedule.replay(trainer)
    assert accumulating.weights(trainer) == pytest.approx(ACCUMULATING["schedule"], abs=2e-6)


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
