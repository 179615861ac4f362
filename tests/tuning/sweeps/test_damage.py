"""Folders that were copied while they ran, damaged, full or read-only. Only slow tests use Ray."""

import errno
import json
import os
import resource
import shutil

import pytest
import torch

from distrain import TorchTrainer
from distrain.sweeps.report import outputs
from distrain.sweeps.spec import file as spec
from distrain.sweeps.store import recorder, salvage
from distrain.sweeps.store.folder import SweepFolder
from tests import parts
from tests.parts import PlainLoop, assert_same
from tests.scripts import ROOT
from tests.tuning.sweeps.conftest import history_of

pytestmark = pytest.mark.usefixtures("no_plots")

# It copies the folder as it is after each epoch but the last, to moment-1, moment-2, ...
CREATORS = """
import os, shutil
from distrain.trainer import controller_of
from my_parts import *
def after_epoch(trainer, result):
    if (out := os.environ.get("COPIES")) and result["epoch"] > 1:
        controller_of(trainer).stores.wait()
        shutil.copytree(out, f"{out}/../fit-{result['epoch'] - 1}")
"""


@pytest.fixture
def file(write_sweep):
    write_sweep(CREATORS, "copying.py", head="")
    head = "creators: copying.py\nconfig: {TRAIN: {LR: 1e-2}}\n"
    return write_sweep(f"epochs: 4\nseed: {parts.SEED}\ntrainer: {{use_gpu: false}}", head=head)


@pytest.fixture
def fits(file, tmp_path, command, monkeypatch):
    """The folder of a run that gets better in each epoch, after 1, 2, 3 and 4 of them."""
    with monkeypatch.context() as patch:
        patch.setenv("COPIES", str(tmp_path / "fit-4"))
        command("train", file, "--out", tmp_path / "fit-4")
    return {epoch: tmp_path / f"fit-{epoch}" for epoch in (1, 2, 3, 4)}


@pytest.fixture
def moments(file, tmp_path):
    """The same in format 1, where ``distrain train`` kept a journal and trials/ as a sweep does."""
    folder = SweepFolder(tmp_path / "released")
    manifest = json.loads((ROOT / "tests/fixtures/sweep-1/run/sweep.json").read_text())
    manifest |= {"command": "train", "creators": "copying.py", "directories": [str(file.parent)]}
    manifest |= {"config": {"TRAIN": {"LR": 1e-2}}, "space": [], "scheduler": {"name": "none"}}

    def record(trainer, result):
        epoch = result["epoch"]
        path = folder.path / f"trials/run-1/train/checkpoint_{epoch:06}"
        trainer.save(path / "checkpoint.pt")
        recorder.record_epoch(folder, 0, epoch, result, path, [])
        shutil.copytree(folder.path, tmp_path / f"moment-{epoch}")

    with folder.locked(), spec.load(file, {}).keywords() as (keywords, _):
        folder.begin(manifest | {"samples": 1, "seed": parts.SEED})
        folder.record("trials", values=[{}])
        with TorchTrainer(**keywords) as trainer:
            trainer.fit(4, callbacks=[record])
    return {epoch: tmp_path / f"moment-{epoch}" for epoch in (1, 2, 3, 4)}


def plain_model(epochs):
    plain = PlainLoop({"lr": 1e-2, "size": 60})
    for _ in range(epochs):
        plain.train()
    return plain.model


def plain_loss(epochs):
    inputs, target = parts.dataset(60, seed=1).tensors
    loss = torch.nn.functional.cross_entropy(plain_model(epochs)(inputs), target)
    return pytest.approx(loss.item(), abs=1e-5)


def assert_best_is(out, epochs):
    saved = torch.load(out / "best/checkpoint.pt")["models"][0]
    assert_same(saved, plain_model(epochs).state_dict(), atol=1e-5)


def take_trials(out, source):
    shutil.rmtree(out / "trials")
    shutil.copytree(source / "trials", out / "trials")


def damage(out):
    for path in out.glob("trials/*/*/*/checkpoint.pt"):
        os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(("journal", "trials", "start"), [(1, 3, 3), (3, 2, 2), (2, 4, 0)])
def test_a_copy_of_a_running_folder_goes_on_from_what_is_whole(
    file, moments, command, journal, trials, start
):
    out = moments[journal]
    take_trials(out, moments[trials])
    (only,) = out.glob("trials/*/*/*/checkpoint.pt")
    assert "is missing or damaged, so trial 0" in command("train", file, "--out", out, "--resume")
    history = history_of(out)
    assert [e.number for e in history.epochs] == [
        *range(1, min(journal, start) + 1),
        *range(start + 1, 5),
    ]
    assert history.best.value == plain_loss(4) and history.lost_best is None
    assert_best_is(out, 4)
    assert start or only.exists()


def test_a_released_run_is_resumed_and_extended_as_a_fit(file, moments, command):
    out = moments[2]
    command("train", file, "--out", out, "--resume", "--set", "epochs=5")
    assert json.loads((out / "sweep.json").read_text())["format_version"] == 3
    rows = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
    assert [row["val_loss"] for row in rows] == [plain_loss(epoch) for epoch in range(1, 6)]
    assert_best_is(out, 5)


def test_a_fit_that_was_killed_before_it_saved_its_best_result_says_so(file, fits, command):
    out = fits[2]
    shutil.copy(fits[3] / "metrics.jsonl", out)
    assert "at epoch 3, but that checkpoint is missing" in command("report", out)
    assert_best_is(out, 2)
    assert "warning" not in command("train", file, "--out", out, "--resume")
    assert [epoch.number for epoch in history_of(out).epochs] == [1, 2, 3, 4]
    assert_best_is(out, 4)


def test_a_whole_best_stands_in_for_damaged_trials(file, moments, command):
    out = moments[2]
    command("report", out)
    damage(out)
    assert json.loads(command("eval", out))["val_loss"] == plain_loss(2)
    assert "warning" not in command("report", out)
    command("train", file, "--out", out, "--resume")
    assert [epoch.number for epoch in history_of(out).epochs] == [1, 2, 3, 4]
    assert_best_is(out, 4)


def test_an_earlier_best_is_not_passed_off_as_the_lost_one(moments, command):
    command("report", moments[2])
    out = moments[4]
    damage(out)
    shutil.copytree(moments[2] / "best", out / "best", dirs_exist_ok=True)
    output = command("report", out)
    assert "at epoch 4, but that checkpoint is missing" in output and "0 at epoch 2." in output
    assert_best_is(out, 2)
    shutil.rmtree(out / "best")
    for name in ("report", "eval"):
        assert "No checkpoint of a scored epoch is whole" in command(name, out, status=2)


def test_a_resume_that_fails_at_once_deletes_nothing(file, moments, command):
    out = moments[2]
    journal = out / "journal.jsonl"
    journal.write_text(journal.read_text().splitlines(keepends=True)[0])
    (file.parent / "size.txt").unlink()
    assert "size.txt" in command("train", file, "--out", out, "--resume", status=1)
    assert len(list(out.glob("trials/*/*/*/checkpoint.pt"))) == 1


def test_an_exploits_copy_stands_in_for_its_donor(tmp_path):
    folder = SweepFolder(shutil.copytree(ROOT / "tests/fixtures/sweep-1/run", tmp_path / "run"))
    folder.read()
    best = folder.history.best
    weights = torch.load(folder.path / best.checkpoint / "checkpoint.pt")["models"]
    shutil.rmtree(folder.path / best.checkpoint)
    assert not list(salvage.prepare_resume(folder))
    outputs.write_all(folder, keywords=None)
    assert folder.history.best is best
    for place in ("best", best.checkpoint):
        assert_same(torch.load(folder.path / place / "checkpoint.pt")["models"], weights)


@pytest.mark.slow
def test_a_population_goes_on_without_one_members_checkpoint(cluster, tmp_path, command):
    project = shutil.copytree(ROOT / "tests/fixtures/sweep-1", tmp_path / "project")
    shutil.rmtree(next(project.glob("run/trials/*/*/copied_*")))
    output = command("tune", project / "sweep.yaml", "--out", project / "run", "--resume")
    assert "trial 1 goes on from epoch 2" in output and "2 finished" in output
    assert sorted(epoch.number for epoch in history_of(project / "run").epochs[4:]) == [3, 3, 4, 4]


@pytest.mark.parametrize("limit", [0, 100, 2000])
def test_a_full_disk_gives_one_message_and_the_run_resumes(file, tmp_path, command, limit):
    out, limits = tmp_path / "out", resource.getrlimit(resource.RLIMIT_FSIZE)
    command("train", file, "--out", tmp_path / "warm", "--set", "epochs=1")  # imports write files
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        message = command("train", file, "--out", out, status=1 + (limit in (0, 2000)))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert message.startswith("distrain: Cannot write") and message.count("\n") == 1
    command("train", file, "--out", out, "--resume")
    assert_best_is(out, 4)


@pytest.mark.parametrize("target", ["os.truncate", "distrain.loggers.TensorBoardLogger._write"])
def test_a_folder_that_turns_read_only_is_named(file, fits, command, monkeypatch, target):
    def refuse(*args, **keywords):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(target, refuse)
    message = command("train", file, "--out", fits[2], "--resume", status=1)
    assert (
        "Cannot write" in message and str(fits[2]) in message and "Read-only file system" in message
    )


def test_text_that_is_not_utf8_reaches_the_results(write_sweep, tmp_path, command):
    name, out = os.fsdecode(b"caf\xe9"), tmp_path / "out"
    assert "is not UTF-8" in command("train", write_sweep(), "--out", tmp_path / name, status=2)
    command("train", write_sweep("epochs: 1"), "--out", out, "--set", f"config.data={name}")
    assert json.loads((out / "best/config.json").read_text())["data"] == name
    out = shutil.copytree(ROOT / "tests/fixtures/sweep-1/run", tmp_path / "sweep")
    folder = SweepFolder(out)
    folder.read()
    folder.record("error", trial=0, cause=f"OSError: no {name}", details="")
    assert r"no caf\udce9" in command("report", out)
    assert r"no caf\udce9" in (out / "trials.csv").read_text()


@pytest.mark.parametrize("key", ["a." * 5000 + "a", "." * 5000], ids=["deep", "empty"])
def test_a_key_of_5000_dots_gets_a_short_message(write_sweep, tmp_path, command, key):
    plain = write_sweep()
    in_file = write_sweep(f"space:\n  ? {key}\n  : [1, 2]", "deep.yaml")
    for arguments in ([plain, "--set", f"{key}=1"], [plain, "--space", f"{key}=[1]"], [in_file]):
        message = command("tune", *arguments, "--out", tmp_path / "out", status=2)
        assert ("more than 32 levels" in message or "is empty" in message) and len(message) < 400
