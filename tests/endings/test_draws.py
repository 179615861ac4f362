"""Real jobs that are signalled or killed. `python -m release_tests.endings` draws many more."""

import signal

import pytest
import torch

from distrain import TorchTrainer
from release_tests.endings.draws import Draw, faults_of
from tests.defaults.support import regression
from tests.sharding.parts import needs_fsdp


@pytest.mark.slow
@pytest.mark.parametrize(
    "draw",
    [
        Draw("none", loader_processes=2, ending="SIGTERM to all", step=3),
        Draw("none", ending="Ctrl-C under tee", step=12),
        Draw("local", loader_processes=1, ending="SIGTERM to all", step=14),
        Draw("local", ending="SIGUSR1 to all", step=5),
        Draw("torchrun", loader_processes=2, ending="SIGTERM", step=11),
        pytest.param(Draw("torchrun", "fsdp", ending="callback", step=8), marks=needs_fsdp),
    ],
    ids=lambda draw: f"{draw.launcher}, {draw.ending}",
)
def test_no_finished_step_runs_twice_and_nothing_is_left(draw):
    assert faults_of(draw, url=None) == []


def test_an_own_handler_runs_after_the_save_and_a_later_sigterm_waits_for_that(tmp_path):
    def warn_then_end(trainer, row):
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGTERM)

    def requeue(number, frame):
        epochs.append(torch.load(tmp_path / "last.pt")["epoch"])

    epochs, before = [], signal.signal(signal.SIGUSR1, requeue)
    try:
        with TorchTrainer(**regression()) as trainer, pytest.raises(SystemExit) as caught:
            trainer.fit(3, run_dir=tmp_path, callbacks=[warn_then_end])
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert epochs == [1] and caught.value.code == 128 + signal.SIGUSR1
