"""A sweep's ranking, retention and results, from journals that the tests write. No Ray runs."""

import math
import resource

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from distrain import CheckpointError, RunError
from distrain.sweeps.report import table
from distrain.sweeps.run.trial import report_unless_exit
from distrain.sweeps.store import recorder
from distrain.sweeps.store.folder import SweepFolder

MANIFEST = {"metric": "score", "mode": "max", "epochs": 3, "samples": 3}


@pytest.fixture
def folder(tmp_path):
    folder = SweepFolder(tmp_path)
    with folder.locked():
        folder.begin(MANIFEST)
        folder.record("trials", values=[{"lr": 0.1}, {"lr": 0.2}, {"lr": 0.3}])
        yield folder


def checkpoint(folder, trial, name):
    path = folder.path / "trials/run-1" / str(trial) / name
    path.mkdir(parents=True)
    return path


def add_epochs(folder, trial, scores):
    for score in scores:
        number = folder.history.trials[trial].num_epochs + 1
        path = checkpoint(folder, trial, f"checkpoint_{number}")
        recorder.record_epoch(folder, trial, number, {"score": score}, path, [])


def on_disk(folder):
    return sorted(f"{path.parent.name}/{path.name}" for path in folder.path.glob("trials/*/*/*"))


def reopened(folder):
    other = SweepFolder(folder.path)
    other.read()
    return other


def test_the_best_epoch_keeps_its_checkpoint_beside_each_trials_latest(folder):
    add_epochs(folder, 0, [0.1, 0.6, 0.2])
    add_epochs(folder, 1, [0.6, math.inf, math.nan])
    add_epochs(folder, 2, [math.nan])
    folder.record("stop", trial=2)
    history = reopened(folder).history
    assert (history.best.trial, history.best.number) == (0, 2)
    assert [trial.best and trial.best.value for trial in history.ranking()] == [0.6, 0.6, None]
    assert [trial.status for trial in history.trials] == ["finished", "finished", "stopped"]
    assert on_disk(folder) == [f"{t}/checkpoint_{n}" for t, n in [(0, 2), (0, 3), (1, 3), (2, 1)]]


def test_an_exploit_revives_a_failed_trial_in_its_donors_lineage(folder):
    add_epochs(folder, 0, [0.1])
    add_epochs(folder, 1, [0.3, 0.4])
    folder.record("error", trial=0, cause="killed", details="")
    copy = folder.relative(checkpoint(folder, 0, "copied_a"))
    folder.record("exploit", trial=0, donor=1, values={"lr": 0.24}, checkpoint=copy)
    assert on_disk(folder) == ["0/copied_a", "1/checkpoint_2"]
    assert folder.history.trials[0].status == "unfinished"
    add_epochs(folder, 0, [0.9])
    history = reopened(folder).history
    lineage = [(epoch.trial, epoch.values["lr"]) for epoch in history.best.lineage()]
    assert lineage == [(1, 0.2), (1, 0.2), (0, 0.24)]
    assert "0.9, from trial 0 at epoch 3" in table.summary(MANIFEST, history)


def test_what_a_kill_has_left_is_ignored_and_then_removed(folder):
    add_epochs(folder, 0, [0.1, 0.2])
    checkpoint(folder, 0, "checkpoint_3")
    with (folder.path / "journal.jsonl").open("a") as journal:
        journal.write('{"event": "epo')
    resumed = reopened(folder)
    assert resumed.history.trials[0].num_epochs == 2
    resumed.drop_partial_line()
    resumed.delete_leftovers()
    assert on_disk(folder) == ["0/checkpoint_2"]
    resumed.record("stop", trial=0)
    assert reopened(folder).history.trials[0].status == "stopped"


def test_a_damaged_line_is_named(folder):
    with (folder.path / "journal.jsonl").open("a") as journal:
        journal.write('{"event": "stop", "trial": 7}\n')
    with pytest.raises(CheckpointError, match="Line 2 of"):
        reopened(folder)


def test_blank_lines_change_nothing(folder):
    add_epochs(folder, 0, [0.1, 0.2])
    journal = folder.path / "journal.jsonl"
    journal.write_bytes(b"\n" + journal.read_bytes().replace(b"\n", b"\r\n \r\n"))
    assert [epoch.value for epoch in reopened(folder).history.epochs] == [0.1, 0.2]


def test_a_trials_only_checkpoint_is_no_leftover(folder):
    """As in a copy whose journal is older than its trials/."""
    checkpoint(folder, 0, "checkpoint_2")
    folder.delete_leftovers()
    assert on_disk(folder) == ["0/checkpoint_2"]


def test_a_write_that_is_cut_short_leaves_the_journal_whole(folder):
    journal = folder.path / "journal.jsonl"
    before, limits = journal.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 5, limits[1]))
    try:
        with pytest.raises(RunError, match="Cannot write"):
            folder.record("stop", trial=0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert journal.read_bytes() == before


def test_more_trials_than_open_loggers_lose_no_curve(tmp_path, monkeypatch):
    monkeypatch.setattr("distrain.sweeps.store.folder._MAX_OPEN_LOGGERS", 2)
    folder = SweepFolder(tmp_path)
    with folder.locked():
        for epoch in (1, 2):
            for trial in range(3):
                folder.log_scalars(trial, epoch, {"score": trial + epoch})
    for trial in range(3):
        events = EventAccumulator(str(tmp_path / f"tensorboard/trial-{trial}")).Reload()
        assert [event.value for event in events.Scalars("score")] == [trial + 1, trial + 2]


def test_an_extension_revives_only_the_trials_that_ran_out_of_epochs(folder):
    add_epochs(folder, 0, [0.1, 0.2, 0.3])
    add_epochs(folder, 1, [0.1])
    add_epochs(folder, 2, [0.1, 0.2])
    recorder.record_epoch(folder, 2, 3, {"score": 0}, checkpoint(folder, 2, "last"), [], True)
    for trial in range(3):
        folder.record("stop", trial=trial)
    assert folder.history.is_over
    folder.record("extend", samples=4, length=5, notes=[])
    history = reopened(folder).history
    assert [trial.status for trial in history.trials] == ["unfinished", "stopped", "stopped"]
    assert history.num_epochs_left == 2 + 5


def test_a_score_stands_beside_the_values_that_earned_it_in_whole_lines(
    folder, capsys, monkeypatch
):
    add_epochs(folder, 0, [0.5])
    add_epochs(folder, 1, [0.6])
    folder.record("exploit", trial=0, donor=1, values={"lr": 0.24}, checkpoint="copy")
    add_epochs(folder, 0, [0.4])
    folder.manifest |= {"command": "tune", "space": [{"name": "lr"}], "columns": ["scor", "a" * 90]}
    folder.manifest["scheduler"] = {"name": "pbt"}
    _, rows = table.ranking_rows(folder, folder.history.trials, running={0})
    assert [row[:6] for row in rows] == [
        [0, "running", 2, 0.5, 1, 0.1],
        [1, "waiting", 1, 0.6, 1, 0.2],
        [2, "queued", 0, None, None, 0.3],
    ]
    monkeypatch.setenv("COLUMNS", "40")
    table.ProgressTable(folder, table.TimeLeft()).show_results([])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].split()[-3:] == ["lr", "scor", "a" * 90] and lines[1].split()[:1] == ["1"]
    assert "warning: columns: the results have no `scor`. Did you mean `score`?" in lines


@pytest.mark.parametrize(("error", "is_shown"), [(SystemExit, False), (OSError, True)])
def test_an_actor_that_is_ended_in_a_finalizer_prints_no_traceback(
    monkeypatch, capsys, error, is_shown
):
    class Finalized:
        def __del__(self):
            raise error

    monkeypatch.setattr("sys.unraisablehook", report_unless_exit)
    Finalized()
    assert ("Traceback" in capsys.readouterr().err) == is_shown
