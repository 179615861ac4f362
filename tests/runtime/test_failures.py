"""A failure on one worker is named, and costs no finished step."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from distrain import BATCH_SIZE, ArgumentError, RunError, TrainingOperator, WorkerError
from distrain.runtime.failures import Failure, Kind, blame
from tests.parts import (
    SYNCS,
    PlainBackward,
    PlainLoop,
    assert_same,
    assert_trained_like,
    dataset,
    learned,
    set_waits,
)


class Faulty(TrainingOperator):
    """The last worker does info["fault"] in batch 3 of the run, before or after its update."""

    def train_batch(self, batch, batch_info):
        is_due = (batch_info["epoch_idx"], batch_info["batch_idx"]) == (0, 3)
        is_due &= self.world_rank == self.world_size - 1
        fault = batch_info.get("fault") if is_due else None
        if fault and batch_info["when"] == "before":
            self.model(batch[0])  # moves BatchNorm's statistics
            fault()
        metrics = super().train_batch(batch, batch_info)
        if fault:
            fault()
        return metrics


def divide_by_zero():
    return 1 / 0


def with_loader_processes(config):
    return DataLoader(dataset(101), config[BATCH_SIZE], num_workers=1, persistent_workers=True)


STATEFUL = {
    "training_operator_cls": Faulty,
    "scheduler_creator": torch.optim.lr_scheduler.ExponentialLR,
    "scheduler_step_freq": "batch",
    "config": {BATCH_SIZE: 12, "batch_norm": True, "dropout": 0.2, "gamma": 0.9},
    "timeout_s": 60,
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("num_workers", "sync"), [(1, "ddp"), (2, "shared_memory"), (2, "ddp"), (4, "ddp")]
)
def test_after_an_exception_the_run_goes_on_as_if_unbroken(
    make_trainer, tmp_path, num_workers, sync, when
):
    keywords = STATEFUL | {"num_workers": num_workers, "data_creator": with_loader_processes}
    trainer = make_trainer(**keywords | SYNCS[sync])
    start = trainer.state_dict()
    trainer.train()
    expected = learned(trainer.state_dict())
    trainer.load_state_dict(start)

    with pytest.raises(
        WorkerError, match=f"Worker {num_workers - 1} raised ZeroDivisionError"
    ) as caught:
        trainer.train(info={"fault": divide_by_zero, "when": when})
    assert caught.value.rank == num_workers - 1
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert num_workers == 1 or "in divide_by_zero" in str(caught.value)
    saved = torch.load(trainer.save(tmp_path / "run.pt"))
    assert saved["position"]["global_step"] == (3 if when == "before" else 4)
    trainer.train()
    assert_same(learned(trainer.state_dict()), expected)
    assert_trained_like(trainer, trainer.get_model(), atol=0)


def test_a_worker_that_missed_an_update_takes_the_others_state(make_trainer):
    class FailsBeforeItsUpdate(TrainingOperator):
        def setup(self, config):
            self.optimizer.register_step_pre_hook(lambda *_: self.check())

        def check(self):  # past the step's last collective, so the other rank goes on
            assert not (self.fails and self.world_rank == 0 and self.global_step == 3)

        def train_batch(self, batch, batch_info):
            self.fails = batch_info["fail"]
            self.backward(self.criterion(self.model(batch[0]), batch[1]))
            self.step(self.optimizer)

    trainer, plain = (
        make_trainer(training_operator_cls=FailsBeforeItsUpdate, num_workers=2),
        PlainLoop(),
    )
    with pytest.raises(WorkerError, match="Worker 0 raised AssertionError"):
        trainer.train(info={"fail": True})
    assert trainer.train(info={"fail": False})["batch_count"] == 9 - 4
    plain.train()
    assert_trained_like(trainer, plain.model)


def test_a_worker_in_the_users_own_collective_is_freed(make_trainer):
    def fail_or_wait():
        assert dist.get_rank() == 0, "not today"
        dist.barrier()

    trainer = make_trainer(num_workers=2)
    pids = trainer.apply_all_workers(os.getpid)
    with pytest.raises(WorkerError, match="Worker 1 raised AssertionError: not today"):
        trainer.apply_all_workers(fail_or_wait)
    assert trainer.apply_all_workers(os.getpid) == pids
    assert trainer.train()["num_samples"] == 101


def test_the_users_own_ddp_wrapper_works_again_after_an_exception(make_trainer):
    class OwnDdp(Faulty, PlainBackward):
        def setup(self, config):
            self.model = nn.parallel.DistributedDataParallel(self.model)

    config = {"size": 96, BATCH_SIZE: 12}
    trainer = make_trainer(
        config=config, num_workers=2, wrap_ddp=False, training_operator_cls=OwnDdp
    )
    with pytest.raises(WorkerError, match="Worker 1 raised ZeroDivisionError"):
        trainer.train(info={"fault": divide_by_zero, "when": "before"})
    trainer.train()
    plain = PlainLoop(config)
    plain.train()
    assert_same(trainer.get_model().state_dict(), plain.model.state_dict(), atol=1e-5)


def test_the_weights_outlive_rank_0_but_not_all_workers(make_trainer, tmp_path):
    trainer, plain = make_trainer(num_workers=2), PlainLoop()
    trainer.train()
    plain.train()
    first, second = trainer.apply_all_workers(os.getpid)
    os.kill(first, signal.SIGKILL)
    assert_same(trainer.state_dict()["models"][0], plain.model.state_dict(), atol=1e-5)
    trainer.save(tmp_path / "run.pt")
    os.kill(second, signal.SIGKILL)
    with pytest.raises(RunError, match=r"All workers have died.*since step 9.*run\.pt is lost"):
        trainer.train()
    with pytest.raises(RunError, match="All workers have died"):
        trainer.state_dict()
    trainer.load(tmp_path / "run.pt")
    trainer.train(), plain.train()
    assert_trained_like(trainer, plain.model)


def test_an_exception_that_cannot_be_unpickled_is_still_reported(make_trainer):
    class Awkward(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def fail():
        raise Awkward("this", "that")

    with pytest.raises(WorkerError, match="Awkward: this and that"):
        make_trainer(num_workers=2).apply_all_workers(fail)


def test_what_cannot_be_pickled_is_named_and_the_trainer_goes_on(make_trainer):
    trainer, lock = make_trainer(num_workers=2), threading.Lock()

    def locked():
        return lock.locked()

    with pytest.raises(ArgumentError, match=r"fn cannot be sent.*`lock` \(lock\)"):
        trainer.apply_all_workers(locked)
    with pytest.raises(ArgumentError, match="`guard`"):
        trainer.train(info={"guard": lock})
    with pytest.raises(ArgumentError, match="result cannot be pickled"):
        trainer.apply_all_workers(lambda: threading.Lock())
    assert trainer.train()["num_samples"] == 101


def failure(rank, kind, is_first=False):
    return Failure(rank, kind, WorkerError("", rank), time=0 if is_first else 1)


@pytest.mark.parametrize(
    ("failures", "silent", "culprit"),
    [
        ([failure(0, Kind.LOST_CONTACT), failure(2, Kind.RAISED)], [1], 2),
        ([failure(0, Kind.RAISED), failure(1, Kind.RAISED, is_first=True)], [], 1),
        ([failure(0, Kind.LOST_CONTACT, is_first=True), failure(1, Kind.DIED)], [], 1),
        ([failure(0, Kind.LOST_CONTACT, is_first=True)], [1], 1),
        ([], [2], 2),
    ],
)
def test_the_cause_is_blamed_and_not_who_waited(failures, silent, culprit):
    assert blame(failures, dict.fromkeys(silent, ""), timeout_s=1).rank == culprit


def test_a_survivor_that_is_still_busy_is_waited_for(make_trainer):
    trainer, plain = make_trainer(num_workers=2), PlainLoop()
    set_waits(trainer, straggler_s=0.1)
    trainer.train(), plain.train()
    with pytest.raises(WorkerError, match="Worker 1 died"):
        trainer.apply_all_workers(lambda: os._exit(1) if dist.get_rank() else time.sleep(1.5))
    assert_same(trainer.state_dict()["models"][0], plain.model.state_dict(), atol=1e-5)


def test_an_exception_after_the_last_update_ends_the_epoch(make_trainer):
    trainer = make_trainer(
        **STATEFUL | {"config": {"size": 48, "gamma": 0.5}, "scheduler_step_freq": "epoch"}
    )
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        trainer.train(info={"fault": divide_by_zero, "when": "after"})
    result = trainer.train()
    assert (result["epoch"], result["batch_count"], result["lr"]) == (2, 4, 0.05)
