"""repeat, finalists, early_stopping, time_limit, start_from and test_creator, in real sweeps."""

import json
import re
import statistics
from datetime import timedelta

import pytest
import torch
from ray.tune.schedulers import ASHAScheduler

from distrain import ArgumentError, TorchTrainer
from distrain.sweeps.run import for_each, job
from distrain.sweeps.run.commands import Plan
from distrain.sweeps.run.deadline import Deadline
from distrain.sweeps.run.job import Job
from distrain.sweeps.spec import file as spec
from distrain.sweeps.spec import schedulers
from distrain.sweeps.store.folder import SweepFolder
from distrain.tuning import sweep
from tests import parts
from tests.parts import PARTS, assert_same
from tests.tuning.sweeps.conftest import HEAD, history_of

pytestmark = pytest.mark.usefixtures("no_plots")

FOLDED = """
import torch
from torch.utils.data import DataLoader, Subset
from my_parts import *

def data_creator(config):
    data, fold = parts.dataset(60, seed=1), config["fold"]
    print("a line from a trial")
    return [
        DataLoader(Subset(data, [n for n in range(60) if (n % 2 == fold) == held]), 10, not held)
        for held in (False, True)
    ]

def test_creator(config):
    with open("tests.log", "a") as file:
        print(config["fold"], file=file)
    return DataLoader(parts.dataset(30, seed=2), 7)
"""


class Killed(BaseException):
    pass


def killed_at(monkeypatch, is_fatal, *args, **keywords):
    """Runs a sweep until it is about to write such an event."""
    record = SweepFolder.record

    def guarded(folder, event, **facts):
        if is_fatal(event, facts):
            raise Killed
        record(folder, event, **facts)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(SweepFolder, "record", guarded)
        sweep(*args, **keywords)


def test_asha_over_folds_and_seeds_is_killed_resumed_and_tested_once(
    cluster, write_sweep, tmp_path, command, monkeypatch
):
    write_sweep(FOLDED, "more.py", head="")
    file = write_sweep(
        "  seed: 0\nspace: {TRAIN.LR: [1e-4, 0.05, 1e-3]}\nscheduler: asha\nepochs: 3\n"
        "repeat: {fold: [0, 1], seed: [5, 6]}\n",
        head=HEAD.replace("my_parts", "more"),
    )
    out = tmp_path / "out"
    promoted = {"trial": 5, "epoch": 3}.items()
    killed_at(monkeypatch, lambda _, f: promoted <= f.items(), file, out=out, max_concurrent=1)
    assert not (file.parent / "tests.log").exists()
    log = command("tune", file, "--out", out, "--resume", "--max-concurrent", 1)
    assert "trial 0 was stopped at epoch 1" in log and "\x1b" not in log
    assert "mean of 4 repeats" in log and "no part in the choice: test_loss" in log
    best = sweep(file, out=out, resume=True)
    assert [trial.num_epochs for trial in history_of(out).trials] == [1] * 4 + [3] * 4 + [1] * 4
    assert (file.parent / "tests.log").read_text() == "1\n"
    assert len(list(out.glob("trials/*/*/*/checkpoint.pt"))) <= 5

    curves = []
    with spec.load(file, {}).keywords() as (keywords, _):
        for fold, seed in [(0, 5), (0, 6), (1, 5), (1, 6)]:
            own = {"config": {"TRAIN": {"LR": 0.05}, "fold": fold}, "seed": seed}
            with TorchTrainer(**keywords | own) as trainer:
                curves.append([row["val_loss"] for row in trainer.fit(3)])
    assert [[e.value for e in t.epochs] for t in history_of(out).trials[4:8]] == curves
    losses = min(zip(*curves, strict=True), key=sum)
    assert (best.value, best.spread) == pytest.approx((sum(losses) / 4, statistics.stdev(losses)))
    assert (best.trial, best.config["fold"], best.metrics["val_loss"]) == (7, 1, losses[-1])
    assert best.config["seed"] == 6
    model, (inputs, target) = parts.model_creator({}), parts.dataset(30, seed=2).tensors
    model.load_state_dict(torch.load(best.checkpoint)["models"][0])
    loss = torch.nn.functional.cross_entropy(model(inputs), target).item()
    assert best.test_metrics["test_loss"] == pytest.approx(loss, abs=1e-6)


def test_a_trial_from_start_from_has_the_bits_of_its_own_unbroken_run(
    cluster, tmp_path, make_trainer, monkeypatch
):
    def begun():
        trainer = make_trainer(config={"lr": 0.01, "note": "unread"})
        trainer.train(num_steps=3)
        return trainer

    begun().save(start := tmp_path / "start.pt")
    entries = {"creators": PARTS, "space": {"lr": [0.01, 0.02, 0.05]}, "start_from": start}
    entries |= {"scheduler": "asha", "steps": 13, "validate_every": 4, "out": tmp_path / "out"}
    entries |= {"max_concurrent": 1}
    killed_at(monkeypatch, lambda _, facts: facts.get("trial") == 1, **entries)
    (later := begun()).train(num_steps=1)
    later.save(start)
    (copy := tmp_path / "out/trials/run-0/checkpoint.pt").rename(tmp_path / "aside.pt")
    with pytest.raises(ArgumentError, match="has changed since"):
        sweep(**entries, resume=True)
    (tmp_path / "aside.pt").rename(copy)
    best = sweep(**entries, resume=True)
    trials = history_of(tmp_path / "out").trials
    assert sorted([e.time for e in trial.epochs] for trial in trials) == [[4], [4], [4, 8, 12, 13]]
    for trial in trials:
        (unbroken := begun()).reconfigure(trial.values)
        for epoch in trial.epochs:
            while left := epoch.time - unbroken.state_dict()["position"]["global_step"]:
                unbroken.train(num_steps=left)
            assert unbroken.validate()["val_loss"] == epoch.value
            if (trial.index, epoch.number) == (best.trial, best.epoch):
                assert_same(torch.load(best.checkpoint)["models"], unbroken.state_dict()["models"])
    stages = json.loads((best.folder / "best/schedule.json").read_text())["stages"]
    assert [(s["global_step"], s["config"]["lr"]) for s in stages] == [
        (0, 0.01),
        (3, best.config["lr"]),
    ]


@pytest.mark.slow
def test_a_searched_key_that_start_from_cannot_fit_is_refused_before_training(
    cluster, tmp_path, make_trainer
):
    make_trainer(config={"width": 4}).save(tmp_path / "start.pt")
    entries = {"creators": PARTS, "start_from": tmp_path / "start.pt", "out": tmp_path / "out"}
    with pytest.raises(ArgumentError, match=r"start_from: .* only one value of `width`"):
        sweep(**entries, space={"width": [4, 8], "lr": "uniform(0.1, 0.2)"}, max_concurrent=1)
    assert not (tmp_path / "out/sweep.json").exists()


@pytest.mark.slow
def test_a_population_that_runs_out_of_time_lets_its_best_finish_and_resumes(
    cluster, tmp_path, monkeypatch
):
    class MinuteAnEpoch(Deadline):
        def __init__(self, history, limit_s, began, has_test):
            super().__init__(history, limit_s, 0, clock=lambda: 60 * len(history.epochs))

        def begin_epoch(self, trial, seconds_ago):
            super().begin_epoch(trial)

    monkeypatch.setattr(job, "Deadline", MinuteAnEpoch)
    entries = {"creators": PARTS, "space": {"lr": "loguniform(1e-3, 1e-2)"}, "scheduler": "pbt"}
    entries |= {"samples": 3, "epochs": 6, "seed": 0, "out": tmp_path, "max_concurrent": 1}
    best, history = sweep(**entries, time_limit="13m"), history_of(tmp_path)
    assert len(history.epochs) < 13 and history.is_out_of_time
    assert history.trials[best.trial].status == "finished"
    sweep(**entries, resume=True)
    assert history_of(tmp_path).is_over and len(history_of(tmp_path).epochs) == 18


@pytest.mark.slow
def test_finalists_follow_one_of_rays_schedulers_and_a_searcher(cluster, tmp_path):
    best = sweep(
        creators=PARTS,
        space={"lr": "loguniform(1e-3, 1e-1)"},
        scheduler="median",
        searcher="optuna",
        repeat={"seed": range(3)},
        finalists=2,
        early_stopping={"min_delta": 100, "patience": 2},
        samples=3,
        seed=0,
        out=tmp_path,
        max_concurrent=1,
    )
    history = history_of(tmp_path)
    assert sorted(len(config.trials) for config in history.configs) == [1, 3, 3]
    assert {trial.num_epochs for trial in history.trials} == {3} and best.spread > 0


def test_train_starts_from_a_checkpoint_stops_early_and_tests(write_sweep, tmp_path, command):
    write_sweep(FOLDED, "more.py", head="")
    head = HEAD.replace("my_parts", "more")
    file = write_sweep("seed: 1\nrepeat: {fold: [1, 0]}", head=head)
    command("train", file, "--out", tmp_path / "whole", "--set", "epochs=5")
    command("train", file, "--out", tmp_path / "first", "--set", "epochs=2")
    file = write_sweep(
        f"  fold: 1\nstart_from: {tmp_path}/first/last.pt\n"
        "early_stopping: {patience: 2, min_delta: 100}",
        head=head,
    )
    assert "test_loss" in command("train", file, "--out", tmp_path / "on")
    assert "1 stopped" in command("train", file, "--out", tmp_path / "on", "--resume")
    on, whole = (history_of(tmp_path / name).epochs for name in ("on", "whole"))
    assert [(e.time, e.value) for e in on] == [(e.time, e.value) for e in whole[2:]]
    for changes, message in [
        (["--set", "epochs=2"], "start_from: it has trained for 2 epochs"),
        (["--set", f"start_from={tmp_path}/first"], "first/last.pt"),
        (["--set", "start_from=size.txt"], "start_from: "),
        (
            ["--set", "early_stopping.metric=val_los", "--set", "early_stopping.mode=min"],
            "`val_loss`",
        ),
    ]:
        assert message in command("train", file, "--out", tmp_path / "bad", *changes, status=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("space: {fold: [0, 1, 2]}", "Write `repeat: {fold: [0, 1, 2]}`"),
        ("space: {seed: [1, 2, 3]}", "Write `repeat: {seed: [1, 2, 3]}`"),
        ("space: {data.split_seed: 'randint(0, 9)'}", "Write `repeat: {data.split_seed:"),
        ("repeat: 3", "repeat: expected keys with lists"),
        ("repeat: {seed: 3}", "repeat: seed: expected a list"),
        ("repeat: {seed: [1, 1.0]}", "comes twice"),
        ("repeat: {seed: [a, b]}", "whole numbers"),
        ("repeat: {a: [1, 2]}\nspace: {a: [1, 2]}", "`a` is in the space too"),
        ("repeat: {seed: [1, 2]}\nsamples: 6000", "more than 10,000 trials"),
        ("finalists: 2", "finalists get the other repeats"),
        ("repeat: {seed: [1, 2]}\nfinalists: 0", "finalists"),
        ("repeat: {seed: [1, 2]}\nscheduler: pbt", "no config to `repeat`"),
        ("repeat: {seed: [1, 2]}\nscheduler: median", "add `finalists`"),
        ("repeat: {seed: [1, 2]}\nstart_from: a.pt", "repeat cannot go with start_from"),
        ("early_stopping: true\nscheduler: pbt", "`early_stopping` would end them"),
        ("early_stopping: 3", "such as {patience: 3}"),
        ("early_stopping: {patients: 3}", "Did you mean `patience`"),
        ("early_stopping: {metric: bleu}", "say whether `bleu`"),
        ("time_limit: 90", "with its unit"),
        ("time_limit: 1:30", "with its unit"),
        ("time_limit: 0h", "with its unit"),
        ("start_from: absent.pt", "absent.pt"),
        ("start_from: [a]", "a checkpoint's path"),
    ],
)
def test_what_makes_no_sense_is_refused_before_training(write_sweep, tmp_path, text, message):
    with pytest.raises(ArgumentError, match=re.escape(message)):
        Job(spec.load(write_sweep(text), {}), "tune", tmp_path / "out", False, False)
    assert not (tmp_path / "out").exists()


def test_a_number_of_folds_or_a_switch_may_be_searched(write_sweep, tmp_path):
    file = write_sweep(
        "space: {n_fold: [3, 5], reseed: [1, 2], own_seed: [true, false], fold: [0]}"
    )
    assert Job(spec.load(file, {}), "tune", tmp_path, False, False).spec.num_trials == 8


@pytest.mark.parametrize(
    "entry", ["1.5h", "90 Min", "1h 30m", "5400s", "1:30:00", "0-01:30:00", timedelta(minutes=90)]
)
def test_a_time_limit_reads_as_meant(entry):
    assert spec.load(None, {"creators": PARTS, "time_limit": entry}).time_limit == 5400


def test_a_stored_sweep_keeps_rays_asha_and_its_searched_folds(tmp_path):
    entries = {"creators": PARTS, "scheduler": "asha", "space": {"fold": [0, 1]}, "seed": 0}
    loaded = spec.load(None, entries | {"epochs": 30})
    manifest = job._manifest(loaded, "tune", tmp_path) | {"format_version": 2, "run_id": "a"}
    for key in ("promotes", "repeat", "finalists", "early_stopping", "start_from", "start"):
        del manifest[key]
    SweepFolder(tmp_path).begin(manifest)
    for _ in range(2):  # the second time, the folder has today's format
        resumed = Job(loaded, "tune", tmp_path, True, False)
        scheduler = schedulers.build(resumed.spec)
        assert type(scheduler) is ASHAScheduler and "Iter 3.000" in scheduler.debug_string()
        assert "Iter 1.000" not in scheduler.debug_string()
        assert schedulers.rungs(resumed.spec) is None
        resumed.folder.update_manifest(job._manifest(resumed.spec, "tune", tmp_path))


def test_the_sweeps_that_a_stored_for_each_has_not_begun_keep_its_rules(tmp_path):
    entries = {"creators": PARTS, "scheduler": "asha", "space": {"fold": [0, 1]}, "seed": 0}
    first, _ = specs = for_each.load(None, entries | {"for_each": {"width": [4, 8]}})
    manifest = job._manifest(first, "tune", tmp_path) | {"format_version": 2, "run_id": "a"}
    del manifest["promotes"]
    SweepFolder(tmp_path / first.label).begin(manifest)
    for_each.Summary(tmp_path).write_index("sweep", [each.label for each in specs], [])
    jobs = Plan(specs, "tune", tmp_path, True, False).jobs
    assert [each.spec.promotes for each in jobs] == [False, False]
