import csv
import json
import math
import os
import subprocess
import sys
import time
from dataclasses import replace
from unittest.mock import Mock

import pytest
import safetensors.torch
import torch
from ray import tune
from ray.train import ScalingConfig
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from distrain import ArgumentError
from distrain.runtime.launchers.ray import placement
from distrain.sweeps.run.commands import Job
from distrain.sweeps.spec import file as spec
from distrain.sweeps.spec import schedulers
from distrain.trainer import checked_settings
from distrain.tuning import _tune_internals, sweep
from tests import parts
from tests.parts import PARTS, assert_same
from tests.scripts import ROOT, kill_tree
from tests.tuning.sweeps.conftest import history_of
from tests.tuning.versions import needs_pb2


def slow(name):
    return pytest.param(name, marks=pytest.mark.slow)


def rows_of(path):
    return list(csv.DictReader((path / "trials.csv").open(encoding="utf-8")))


def test_a_sweep_leaves_the_best_epoch_of_any_trial(cluster, write_sweep, tmp_path, command):
    """Trials that fail, diverge and get worse do not disturb it."""
    path = write_sweep(
        "space:\n  TRAIN.LR: [0.7, .nan]\n  fails: [false, true]\n"
        "  '<i>$unused': ['=1+<script>']\nepochs: 6\nseed: 3\n"
    )
    out = tmp_path / "the run"
    output = command("tune", path, "--out", out, "--max-concurrent", 1)
    assert "failed: Worker 0 raised OSError: <b>no such thing</b>" in output and " left" in output
    assert "has read" not in output and "Traceback" not in output
    assert "creation task" not in output

    history = history_of(out)
    losses = [epoch.value for epoch in history.trials[0].epochs]
    assert history.best.value == min(losses) < losses[-1]
    assert json.loads((out / "best/config.json").read_text()) == {
        "TRAIN": {"LR": 0.7, "DECAY": 1e-5},
        "fails": False,
        "<i>$unused": "=1+<script>",
    }
    model = parts.model_creator({})
    model.load_state_dict(safetensors.torch.load_file(out / "best/model.safetensors"))
    inputs, target = parts.dataset(60, seed=1).tensors
    loss = torch.nn.functional.cross_entropy(model(inputs), target).item()
    assert loss == pytest.approx(min(losses), abs=1e-6)
    assert_same(torch.load(out / "best/checkpoint.pt")["models"][0], model.state_dict())
    assert json.loads(command("eval", out))["val_loss"] == pytest.approx(loss, abs=1e-6)

    rows = rows_of(out)
    assert sorted(row["status"] for row in rows) == ["failed"] * 2 + ["finished"] * 2
    assert (float(rows[0]["val_loss"]), rows[0]["config.<i>$unused"]) == (
        min(losses),
        "'=1+<script>",
    )
    page = (out / "report.html").read_text()
    assert "<b>no such" not in page and "&lt;b&gt;no such thing" in page
    board = EventAccumulator(str(out / "tensorboard/trial-0")).Reload()
    assert [event.value for event in board.Scalars("val_loss")] == pytest.approx(losses)


@pytest.mark.parametrize("name", ["asha", slow("hyperband"), slow("median")])
def test_early_stopping_ends_the_bad_trials(cluster, tmp_path, name):
    in_turns = ScalingConfig(resources_per_worker={"seat": 4})
    result = sweep(
        creators=PARTS,
        space={"lr": [0.1, 0.05, 0.03, 0.02, 0.04, 1e-5, math.nan]},
        scheduler=name,
        epochs=9,
        out=tmp_path,
        trainer={"use_gpu": "auto", "scaling_config": in_turns},
    )
    trials = history_of(tmp_path).trials
    assert {trial.status for trial in trials} == {"finished", "stopped"}
    assert trials[5].num_epochs < 9 and trials[6].num_epochs < 9
    assert result.config["lr"] >= 0.02 and not result.failures


@pytest.mark.parametrize("name", ["pbt", pytest.param("pb2", marks=[pytest.mark.slow, needs_pb2])])
def test_a_populations_winner_is_replayed_from_its_schedule(
    cluster, write_sweep, tmp_path, command, name
):
    path = write_sweep(
        f"scheduler: {name}\nspace: {{TRAIN.LR: {{low: 1e-3, high: 1e-2}}}}\n"
        "samples: 3\nepochs: 6\nseed: 0\n"
    )
    out, again = tmp_path / "tuned", tmp_path / "again"
    command("tune", path, "--out", out, "--max-concurrent", 1)
    history = history_of(out)
    assert history.num_exploits == 5 and len(history.epochs) == 18
    assert all(
        1e-3 <= epoch.values["TRAIN.LR"] == epoch.metrics["lr"] <= 1e-2 for epoch in history.epochs
    )
    assert len(list(out.glob("trials/*/*/*/checkpoint.pt"))) <= 4
    assert "Family tree" in (out / "report.html").read_text()

    command("train", path, "--out", again, "--schedule", out / "best/schedule.json")
    replayed = history_of(again).trials[0].epochs
    assert [epoch.value for epoch in replayed] == [epoch.value for epoch in history.best.lineage()]


@pytest.mark.slow
def test_a_killed_sweep_reports_and_resumes_and_repeats_no_epoch(
    cluster, write_sweep, tmp_path, command
):
    path = write_sweep("space: {width: [4, 8, 12]}\nepochs: 4\n")
    arguments = ["tune", str(path), "--out", str(tmp_path / "out"), "--max-concurrent", "1"]
    environment = os.environ | {"HANGS_AT": "8,3", "PYTHONPATH": str(ROOT)}
    process = subprocess.Popen([sys.executable, "-m", "distrain", *arguments], env=environment)
    try:
        while not (path.parent / "hangs").exists():
            assert process.poll() is None
            time.sleep(0.1)
        assert "Another sweep is running" in command(*arguments, "--resume", status=2)
    finally:
        kill_tree(process)
    with (tmp_path / "out/journal.jsonl").open("a") as journal:
        journal.write('{"event": "epo')

    assert "1 finished, 1 queued, 1 unfinished" in command("report", tmp_path / "out")
    assert "val_loss" in command("eval", tmp_path / "out")
    assert "--resume" in command(*arguments, status=2)
    assert "`epochs`" in command(*arguments, "--resume", "--set", "epochs=3", status=2)
    assert "3 finished" in command(*arguments, "--resume")
    assert "3 finished" in command(*arguments, "--resume")
    expected = [f"{width} {epoch}" for width in (4, 8, 12) for epoch in range(1, 5)]
    assert (path.parent / "epochs.log").read_text().splitlines() == expected

    seed = json.loads((tmp_path / "out/sweep.json").read_text())["seed"]
    command("train", path, "--out", tmp_path / "whole", "--set", "width=8", "--seed", seed)
    resumed, whole = (
        history_of(tmp_path / "out").trials[1],
        history_of(tmp_path / "whole").trials[0],
    )
    assert [epoch.value for epoch in resumed.epochs] == [epoch.value for epoch in whole.epochs]


def test_overwrite_removes_only_what_distrain_wrote(write_sweep, tmp_path, command):
    path, out = write_sweep("epochs: 3"), tmp_path / "out"
    command("train", path, "--out", out)
    mine = [out / "notes.txt", out / "best/mine.pt", out / "trials/run-1.bak/mine.txt"]
    for file in mine:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    assert "--overwrite" in command("train", path, "--out", out, status=2)
    command("train", path, "--out", out, "--overwrite", "--set", "metric=a_loss", status=2)
    assert "1 finished" in command("report", out) and rows_of(out)[0]["epochs"] == "3"
    command("train", path, "--out", out, "--overwrite", "--set", "epochs=1")
    assert not list(out.glob(".*"))
    assert [row["epochs"] for row in rows_of(out)] == ["1"]
    assert [file.read_text() for file in mine] == ["mine"] * 3

    (tmp_path / "report.html").write_text("mine")
    assert "in the way" in command("train", path, "--out", tmp_path, "--overwrite", status=2)


def test_if_all_trials_fail_the_status_says_so_and_the_next_sweep_still_runs(
    cluster, write_sweep, tmp_path, command
):
    files = write_sweep("space: {fails: [1]}", "bad.yaml"), write_sweep("epochs: 1", "good.yaml")
    message = command("tune", *files, "--out", tmp_path, status=1)
    assert "All trials" in message and "no such thing" in message
    assert "OSError: <b>no such thing</b>" in rows_of(tmp_path / "bad")[0]["error"]
    assert (tmp_path / "good/best/checkpoint.pt").exists()


def test_an_unknown_metric_stops_the_sweep_at_its_first_result(cluster, write_sweep, tmp_path):
    path = write_sweep("metric: val_los\nmode: min\nsamples: 5\nepochs: 50")
    with pytest.raises(ArgumentError, match=r"val_accuracy.*Did you mean `val_loss`"):
        sweep(path, out=tmp_path / "out", max_concurrent=1)
    assert len((path.parent / "epochs.log").read_text().splitlines()) <= 2


def test_a_space_from_python_holds_any_object(cluster, tmp_path):
    def model_creator(config):
        return torch.nn.Sequential(torch.nn.Linear(*config["shape"]), config["activation"]())

    space = {
        "activation": tune.grid_search([torch.nn.Tanh, torch.nn.Identity]),
        "shape": tune.choice([(8, 3)]),
        "lr": tune.sample_from(lambda config: config["shape"][1] / 30),
    }
    creators = PARTS | {"model_creator": model_creator}
    result = sweep(creators=creators, space=space, epochs=2, out=tmp_path, max_concurrent=1)
    assert not result.failures and result.metrics["lr"] == 0.1 and result.checkpoint.exists()
    assert len({row["val_loss"] for row in rows_of(tmp_path)}) == 2


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("creators/[a-z]*.py")), ids=lambda path: path.stem
)
def test_each_ready_made_module_has_a_valid_sweep_file_that_fits_one_gpu(path, tmp_path):
    loaded = spec.load(path.with_suffix(".yaml"), {})
    Job(loaded, "tune", tmp_path, resume=False, overwrite=False)
    with loaded.keywords() as (keywords, _):
        settings = checked_settings(keywords)
    one_gpu = [{"CPU": 2, "GPU": 1}]
    assert placement.fits(settings, placement.bundle_for(settings, gpus_exist=True), one_gpu)
    assert all(f'"{key[-1]}"' in path.read_text() or key == ("lr",) for key in loaded.space)


def test_what_the_creators_bring_reaches_the_results(write_sweep, tmp_path, command):
    code = """
import numpy, torch
from my_parts import *
from tests.parts import data_creator
trainer_keywords = {"seed": 7, "config": {"limit": float("inf")}}
def after_epoch(trainer, result):
    return {"f1": torch.tensor(0.5), "count": numpy.int64(3), "done": result["epoch"] == 2}
"""
    write_sweep(code, "more.py", head="")
    path, out = write_sweep("metric: F1"), tmp_path / "out"
    command("train", path, "--out", out, "--set", "creators=more.py")
    assert [rows_of(out)[0][key] for key in ("f1", "count", "epochs")] == ["0.5", "3", "2"]
    assert torch.load(out / "best/checkpoint.pt")["seed"] == 7
    assert json.loads((out / "best/config.json").read_text())["limit"] == math.inf
    assert json.loads(command("eval", out, "--set", "config.val_size=9"))["num_samples"] == 9
    assert "nothing reads `unheard`" in command("eval", out, "--set", "unheard=9", status=2)


@pytest.mark.parametrize("name", ["asha", "median"])
def test_a_resumed_trial_is_compared_with_the_earlier_ones(write_sweep, name):
    loaded = spec.load(write_sweep(f"scheduler: {name}\nepochs: 5"), {})
    scheduler = schedulers.build(replace(loaded, promotes=False))
    earlier = {"training_iteration": 1, schedulers.SCORE: 0.1}
    # One that was let go on, though it would be stopped if it were judged now.
    lucky = [("d", {"training_iteration": n, schedulers.SCORE: 5.0}) for n in (1, 2)]
    _tune_internals.replay_results(scheduler, [(name, earlier) for name in "abc"] + lucky)
    trial = Mock(trial_id="new")
    scheduler.on_trial_add(None, trial)
    result = {"training_iteration": 1, schedulers.SCORE: 9.0}
    assert scheduler.on_trial_result(None, trial, result) == "STOP"
