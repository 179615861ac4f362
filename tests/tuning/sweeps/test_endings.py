"""However a sweep is ended, it loses no finished epoch, and the same command finishes it."""

import contextlib
import io
import os
import signal
import subprocess
import sys

import pytest

from distrain.sweeps.run.job import Job
from distrain.sweeps.run.search import Search
from distrain.sweeps.spec import file as spec
from distrain.sweeps.store.folder import SweepFolder
from distrain.tuning import sweep
from tests.parts import PARTS
from tests.scripts import ROOT, kill_tree, wait_until
from tests.tuning.sweeps.conftest import history_of

pytestmark = pytest.mark.usefixtures("no_plots")


def epochs_in(out):
    return sorted((epoch.trial, epoch.number, epoch.value) for epoch in history_of(out).epochs)


class Closed(io.StringIO):
    def write(self, text):
        raise BrokenPipeError


def test_a_closed_pipe_is_ignored_and_a_signal_waits_for_the_save(cluster, tmp_path, monkeypatch):
    on_trial_result, requeued = Search.on_trial_result, []

    def signalled(*args, **keywords):
        on_trial_result(*args, **keywords)
        signal.raise_signal(signal.SIGUSR1)

    def requeue(*_):
        requeued.append(len(epochs_in(tmp_path)))

    monkeypatch.setattr(Search, "on_trial_result", signalled)
    before = signal.signal(signal.SIGUSR1, requeue)
    try:
        with contextlib.redirect_stdout(Closed()), pytest.raises(SystemExit) as caught:
            sweep(creators=PARTS, epochs=50, out=tmp_path)
    finally:
        assert signal.signal(signal.SIGUSR1, before) is requeue
    assert caught.value.code == 128 + signal.SIGUSR1 and requeued == [1]
    assert history_of(tmp_path).trials[0].status == "unfinished"
    assert (tmp_path / "best/checkpoint.pt").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1], ids=lambda number: number.name
)
def test_a_signal_behind_a_closed_pipe_leaves_the_results_so_far(write_sweep, tmp_path, number):
    path, out = write_sweep("space: {width: [4]}\nepochs: 4\n"), tmp_path / "out"
    process = subprocess.Popen(
        [sys.executable, "-m", "distrain", "tune", path, "--out", out],
        env=os.environ | {"HANGS_AT": "4,3", "PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        process.stdout.close()
        wait_until(lambda: (path.parent / "hangs").exists() or process.poll() is not None, 200)
        os.killpg(process.pid, number)
        assert process.wait(200) == 128 + number
    finally:
        kill_tree(process)
    assert (out / "best/checkpoint.pt").exists() and history_of(out).trials[
        0
    ].status == "unfinished"
    assert [number for _, number, _ in epochs_in(out)] == [1, 2]


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_an_extension_that_is_cut_short_anywhere_ends_like_an_unbroken_sweep(
    cluster, write_sweep, tmp_path, monkeypatch
):
    path = write_sweep("space: {width: [4, 8], TRAIN.LR: {low: 0.01, high: 0.1}}\nseed: 1\n")
    out, whole, record = tmp_path / "out", tmp_path / "whole", SweepFolder.record
    larger = {"epochs": 2, "samples": 2, "max_concurrent": 1}
    sweep(path, out=whole, **larger)
    sweep(path, out=out, epochs=1, max_concurrent=1)

    def die_before(fatal, **budget):
        def guarded(folder, event, **facts):
            if event == fatal:
                raise Killed
            record(folder, event, **facts)

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(SweepFolder, "record", guarded)
            sweep(path, out=out, resume=True, **budget)

    die_before("trials", epochs=1, samples=2)
    assert Job(spec.load(path, {"epochs": 1, "samples": 2}), "tune", out, True, False).has_work
    die_before("extend", **larger)
    die_before("trials", **larger)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            Search, "on_trial_complete", lambda *_, **__: signal.raise_signal(signal.SIGINT)
        )
        sweep(path, out=out, resume=True, **larger)
    assert 2 < len(epochs_in(out)) < 8
    sweep(path, out=out, resume=True, **larger)
    assert epochs_in(out) == epochs_in(whole)
