"""No wait depends on one worker: each has a deadline or a report."""

import os
import signal
import subprocess
import sys
import time
import warnings

import pytest
import torch
import torch.distributed as dist

from distrain import TrainingOperator, WorkerError
from tests import parts
from tests.parts import SYNCS, PlainLoop, assert_trained_like, mean_loss, set_waits
from tests.runtime.test_recovery import die, doom, once
from tests.scripts import ROOT, is_running


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


class Freezes(TrainingOperator):
    """A file named "<rank> <step>" in config["folder"] freezes that worker."""

    def train_batch(self, batch, batch_info):
        once(self.config["folder"] / f"{self.world_rank} {self.global_step}", freeze)
        return super().train_batch(batch, batch_info)


@pytest.mark.slow  # it waits for timeouts
@pytest.mark.parametrize(
    ("launcher", "sync"),
    [
        ("local", "shared_memory"),
        ("local", "ddp"),
        pytest.param("ray", "ddp", marks=pytest.mark.slow),
    ],
)
def test_each_rank_may_freeze(make_trainer, tmp_path, launcher, sync):
    trainer = make_trainer(
        training_operator_cls=Freezes,
        config=parts.PARTS["config"] | {"folder": tmp_path},
        num_workers=2,
        launcher=launcher,
        timeout_s=2,
        **SYNCS[sync],
    )
    plain, pids = PlainLoop(), trainer.apply_all_workers(os.getpid)
    doom(tmp_path, "0 2", "1 6")
    with pytest.warns(UserWarning) as caught:
        result = trainer.train()
    stalls = [str(w.message)[:20] for w in caught if "Going on" in str(w.message)]
    assert stalls == ["Worker 0 has stalled", "Worker 1 has stalled"]
    assert result["train_loss"] == pytest.approx(mean_loss(plain.train()))
    assert_trained_like(trainer, plain.model)
    assert not any(map(is_running, pids))


def test_the_state_comes_from_another_rank_if_rank_0_is_frozen(make_trainer):
    trainer, plain = make_trainer(num_workers=2, timeout_s=1), PlainLoop()
    trainer.train(), plain.train()
    os.kill(trainer.apply_all_workers(os.getpid)[0], signal.SIGSTOP)
    set_waits(trainer, straggler_s=1)
    parts.assert_same(trainer.state_dict()["models"][0], plain.model.state_dict(), atol=1e-5)


@pytest.mark.parametrize("num_workers", [1, 2])
def test_when_all_workers_block_a_warning_shows_their_stacks(make_trainer, tmp_path, num_workers):
    def deadlock():
        while not (tmp_path / "seen").exists():
            time.sleep(0.02)

    class Blocks(TrainingOperator):
        def train_batch(self, batch, batch_info):
            if self.global_step == 3:
                deadlock()
            return super().train_batch(batch, batch_info)

    def see(message, *_):
        if str(message).count("in deadlock") == num_workers:
            (tmp_path / "seen").write_text(str(message))

    trainer = make_trainer(training_operator_cls=Blocks, num_workers=num_workers, timeout_s=1)
    pids = trainer.apply_all_workers(os.getpid)
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = see
        assert trainer.train()["num_samples"] == 101
    assert "Still waiting" in (tmp_path / "seen").read_text()
    assert trainer.apply_all_workers(os.getpid) == pids


def test_a_worker_that_is_slow_to_start_or_to_save_is_not_replaced(make_trainer):
    def slow_on_rank_0(config):
        time.sleep(0 if dist.get_rank() else 2)
        return parts.data_creator(config)

    class SlowToSave(TrainingOperator):
        def state_dict(self):
            time.sleep(2 * getattr(self, "is_slow", 0))

    with pytest.warns(UserWarning, match="(?s)Still waiting.*in slow_on_rank_0"):
        trainer = make_trainer(
            data_creator=slow_on_rank_0,
            training_operator_cls=SlowToSave,
            num_workers=2,
            timeout_s=1,
        )
    set_waits(trainer, straggler_s=1)
    pids = trainer.apply_all_operators(lambda o: setattr(o, "is_slow", True) or os.getpid())
    with pytest.warns(UserWarning, match="(?s)Still waiting.*in state_dict"):
        assert trainer.state_dict()["epoch"] == 0
    assert trainer.apply_all_workers(os.getpid) == pids


def test_fit_saves_before_it_gives_up_on_a_step_that_always_kills(make_trainer, tmp_path):
    class Doomed(TrainingOperator):
        def train_batch(self, batch, batch_info):
            if (self.world_rank, self.global_step) == (1, 5):
                die()
            return super().train_batch(batch, batch_info)

    trainer = make_trainer(training_operator_cls=Doomed, num_workers=2)
    with pytest.warns(UserWarning, match="Going on"), pytest.raises(WorkerError, match="1 died"):
        trainer.fit(1, run_dir=tmp_path)
    assert torch.load(tmp_path / "last.pt")["position"]["global_step"] == 5
    resumed, plain = make_trainer(), PlainLoop()
    resumed.fit(1, run_dir=tmp_path), plain.train()
    assert_trained_like(resumed, plain.model)


def test_an_error_with_text_that_is_no_utf_8_can_be_printed(make_trainer):
    def fail():
        raise OSError(os.fsdecode(b"no file \xff.png"))

    with pytest.raises(WorkerError, match="no file") as caught:
        make_trainer(num_workers=2).apply_all_workers(fail)
    assert rb"\udcff.png" in str(caught.value).encode()


def test_a_second_sigterm_ends_a_fit_that_is_stuck(tmp_path):
    script = """
import pathlib, sys, time
from distrain import TorchTrainer, TrainingOperator
from distrain.fit import signals
from tests.parts import PARTS

class Stuck(TrainingOperator):
    def train_batch(self, batch, batch_info):
        print("stuck", flush=True)
        time.sleep(600)

signals._ECHO_S = 0
TorchTrainer(**PARTS, training_operator_cls=Stuck).fit(1)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, **pipes) as process:
        for expected in ("stuck", "Stopping"):
            assert any(expected in line for line in process.stdout)
            process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
