"""Signals and kills, sent to real processes."""

import os
import re
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import torch

from distrain import BATCH_SIZE, CheckpointError, checkpoint
from tests.parts import assert_same, learned
from tests.scripts import ROOT

CONFIG = {BATCH_SIZE: 12, "size": 12 * 300, "dropout": 0.2, "shuffle": True}
FIT = f"""
import pathlib, sys, time
from distrain import TorchTrainer, TrainingOperator
from tests.parts import PARTS

marker = pathlib.Path(sys.argv[1], "under way")

class Slow(TrainingOperator):
    def train_batch(self, batch, batch_info):
        if self.global_step >= 5:
            marker.touch()
            time.sleep(0.1)
        return super().train_batch(batch, batch_info)

keywords = dict(config={CONFIG}, training_operator_cls=Slow, num_workers=int(sys.argv[2]))
try:
    TorchTrainer(**PARTS | keywords).fit(1, run_dir=sys.argv[1])
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.mark.slow  # each case starts a script
@pytest.mark.parametrize(
    ("number", "num_workers", "status"),
    [(signal.SIGINT, 2, 130), (signal.SIGTERM, 1, 128 + signal.SIGTERM)],
)
def test_a_signal_saves_at_a_step_and_leaves_nothing_running(
    make_trainer, tmp_path, number, num_workers, status
):
    script = psutil.Popen(
        [sys.executable, "-c", FIT, tmp_path, str(num_workers)],
        cwd=ROOT,
        stderr=(errors := tmp_path.with_suffix(".err").open("w+")),
        start_new_session=True,
    )
    while not (tmp_path / "under way").exists():
        assert not psutil.wait_procs([script], timeout=0.05)[0]
    family = script.children(recursive=True)
    os.killpg(script.pid, number)  # as a terminal does
    assert script.wait(120) == status
    assert psutil.wait_procs(family, timeout=20)[1] == []
    with errors:
        errors.seek(0)
        assert not re.search("frame #|terminate called|Traceback", errors.read())
    assert 5 < torch.load(tmp_path / "last.pt")["position"]["global_step"] < 300

    states = []
    for run_dir in (tmp_path, None):
        with make_trainer(config=CONFIG, num_workers=num_workers) as trainer:
            assert trainer.fit(1, run_dir=run_dir)[0]["num_samples"] == 3600
            states.append(learned(trainer.state_dict()))
    assert_same(*states)


def test_a_kill_while_saving_leaves_the_earlier_file_and_no_debris(tmp_path):
    script = """
import os, sys, torch
from distrain import checkpoint
checkpoint.write({"weights": torch.ones(3)}, sys.argv[1])
os.fsync = lambda _: os.kill(os.getpid(), 9)
checkpoint.write({"weights": torch.zeros(3)}, sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "run.pt"]).returncode == -9
    assert os.listdir(tmp_path) == ["run.pt"]
    assert checkpoint.read(tmp_path / "run.pt")["weights"].tolist() == [1, 1, 1]


def test_fit_trains_on_while_it_writes_and_reports_a_write_that_fails(
    make_trainer, tmp_path, monkeypatch
):
    second_epoch_has_ended = threading.Event()

    def slow_failing_write(state, path):
        assert second_epoch_has_ended.wait(60)
        raise CheckpointError("No space left")

    def note(trainer, result):
        if result["epoch"] == 2:
            second_epoch_has_ended.set()

    monkeypatch.setattr(checkpoint, "write", slow_failing_write)
    trainer = make_trainer()
    with pytest.raises(CheckpointError, match="No space left"):
        trainer.fit(5, run_dir=tmp_path, callbacks=[note])
    assert trainer.state_dict()["epoch"] == 2
