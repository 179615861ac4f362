"""The old results stay until the new run has one of its own."""

import csv
import os
import shutil

import pytest
import torch

from distrain import RunError
from distrain.sweeps.store import replacement
from distrain.tuning import sweep
from tests.parts import PARTS
from tests.tuning.sweeps.conftest import PARTS_FILE, history_of

pytestmark = pytest.mark.usefixtures("no_plots")

# It copies the folder before each epoch's result, as a kill would leave it.
CREATORS = """
import os, shutil
from distrain.trainer import controller_of
from my_parts import *
def after_epoch(trainer, result):
    if out := os.environ.get("COPIES"):
        controller_of(trainer).stores.wait()
        shutil.copytree(out, f"{out}-{result['epoch'] - 1}")
    return {"val_loss": float("nan")} if os.environ.get("DIVERGES") else {}
"""
BROKEN_IF_FALSE = """
def model_creator(config):
    assert config["fails"] is not False
    return parts.model_creator(config)
"""


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def train(write_sweep, command, out):
    """The earlier run has one epoch. A new one has three, and another seed."""
    write_sweep(CREATORS, "copying.py", head="")
    file = write_sweep("epochs: 3", head="creators: copying.py\nconfig: {TRAIN: {LR: 1e-2}}\n")
    command("train", file, "--out", out, "--seed", 1, "--set", "epochs=1")

    def run(folder, *flags, seed=2, status=0):
        return command("train", file, "--out", folder, "--seed", seed, *flags, status=status)

    return run


def files_in(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path: (folder / path).read_bytes() for path in paths if path.parts[0] != "distrain-new"}


def run_in(folder):
    state = torch.load(folder / "best/checkpoint.pt")
    return state["seed"], len(history_of(folder).epochs)


def test_a_sweep_stays_if_every_new_trial_fails_and_goes_once_they_are_mended(cluster, out):
    entries = {"space": {"lr": [0.01]}, "epochs": 1, "out": out}
    sweep(creators=PARTS | {"seed": 1}, **entries)
    before, broken = files_in(out), {"model_creator": lambda config: torch.nn.Relu()}
    with pytest.raises(RunError, match=r"All trials.*Relu"):
        sweep(creators=PARTS | broken | {"seed": 2}, overwrite=True, **entries)
    assert files_in(out) == before
    best = sweep(creators=PARTS | {"seed": 2}, resume=True, **entries)
    assert best.folder == out and run_in(out) == (2, 1) and not (out / "distrain-new").exists()
    assert (out / history_of(out).best.checkpoint / "checkpoint.pt").exists()
    assert len(list(out.glob("trials/*/*/*/checkpoint.pt"))) == 1


def test_a_run_without_a_finite_score_replaces_nothing(train, out, monkeypatch):
    before = files_in(out)
    monkeypatch.setenv("DIVERGES", "1")
    assert "finite" in train(out, "--overwrite", status=1)
    assert files_in(out) == before


def test_a_kill_while_the_new_run_trains_leaves_both_to_go_on_with(
    train, out, monkeypatch, command
):
    before = files_in(out)
    with monkeypatch.context() as patch:
        patch.setenv("COPIES", str(out))
        train(out, "--overwrite")
    early, middle, late = (out.with_name(f"out-{epochs}") for epochs in range(3))
    assert files_in(early) == files_in(middle) == files_in(late) == before

    train(early, "--resume", "--set", "epochs=2", seed=1)  # the settings of the earlier run
    assert run_in(early) == (1, 2)
    assert "Resuming" in train(middle, "--resume")
    assert [e.value for e in history_of(middle).epochs] == [e.value for e in history_of(out).epochs]
    assert not (middle / "distrain-new").exists()
    train(late, "--overwrite", "--set", "fails=1", seed=3, status=1)  # which must not cost its two
    assert run_in(late) == (2, 2)


def test_a_kill_at_any_moment_of_the_exchange_leaves_one_run_whole(train, out, monkeypatch):
    (out / "best/mine.txt").write_text("mine")
    old, moments, take_over = files_in(out), [], replacement.take_over

    def with_a_copy_before(function):
        def call(*args, **keywords):
            moments.append(shutil.copytree(out, out.with_name(f"moment-{len(moments)}")))
            return function(*args, **keywords)

        return call

    def watched(home):
        with monkeypatch.context() as patch:
            for name in ("replace", "rename", "link", "unlink", "rmdir"):
                patch.setattr(os, name, with_a_copy_before(getattr(os, name)))
            take_over(home)

    monkeypatch.setattr(replacement, "take_over", watched)
    train(out, "--overwrite")
    new = files_in(out)
    assert run_in(out) == (2, 3) and len(moments) > 20 and files_in(moments[0]) == old
    for moment in moments[1:]:
        assert run_in(moment if (moment / "sweep.json").exists() else moment / "distrain-new") == (
            2,
            3,
        )
        replacement.settled(moment)  # as each command does
        assert files_in(moment) == new and not (moment / "distrain-new/sweep.json").exists()


def test_a_run_that_an_earlier_release_had_set_aside_comes_back(train, out, command, tmp_path):
    shutil.move(shutil.move(out, tmp_path / "aside"), out / ".distrain-replaced")
    shutil.copy(out / ".distrain-replaced/sweep.json", out)
    assert "1 finished" in command("report", out) and run_in(out) == (1, 1)


def test_for_each_keeps_each_sweep_and_the_summary_until_it_has_better(write_sweep, out, command):
    def run(entry, *flags, status=0):
        command(
            "train",
            write_sweep(f"for_each: {entry}\nepochs: 1"),
            "--out",
            out,
            *flags,
            status=status,
        )
        return {row["sweep"]: row["trials"] for row in csv.DictReader((out / "summary.csv").open())}

    run("{fails: [0, false]}")
    before = files_in(out)
    run("{fails: [1]}", "--overwrite", status=1)
    command("report", out)
    assert {p.name for p, content in files_in(out).items() if content != before[p]} == {
        "for_each.json"
    }

    write_sweep(BROKEN_IF_FALSE, "my_parts.py", head=PARTS_FILE)
    rows = run("{fails: [0, false]}", "--overwrite", status=1)
    assert rows == {"fails=0": "1 finished", "fails=False": "not replaced yet"}
    changed = {p.parts[0] for p, content in files_in(out).items() if content != before.get(p)}
    assert "fails=0" in changed and "fails=False" not in changed
