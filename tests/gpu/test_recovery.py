"""Exceptions, deaths, failed GPUs and slow workers."""

import time

import pytest
import torch

import gpu_emulator
from distrain import TrainingOperator, WorkerError
from tests import parts
from tests.gpu.parts import ATOL, ONE, TWO, emulated, nccl, needs, on, weights
from tests.parts import PlainLoop, assert_same, learned
from tests.runtime.test_failures import Faulty, divide_by_zero
from tests.runtime.test_recovery import doom, everything, once, run_twice


@on("cpu", "halves", "two")
def test_two_workers_match_a_plain_loop_through_an_exception(make_trainer, place):
    trainer, plain = make_trainer(**place, training_operator_cls=Faulty, ddp_args={}), PlainLoop()
    with pytest.raises(WorkerError, match="Worker 1 raised"):
        trainer.train(info={"fault": divide_by_zero, "when": "before"})
    trainer.train(), plain.train()
    assert_same(weights(trainer), plain.model.state_dict(), ATOL)
    backend = "nccl" if place == TWO else "gloo"
    assert trainer.apply_all_workers(torch.distributed.get_backend) == [backend] * 2


@on("cpu", "halves", "two")
@pytest.mark.parametrize(
    ("keywords", "deaths"),
    [
        ({}, ["0 3 forward"]),
        ({"precision": "bf16"}, ["1 2 update", "0 8 validate"]),
        ({"precision": "fp16", "accumulate_batches": 3}, ["1 1 later forward"]),
    ],
    ids=["in forward", "after its update, and in validation", "while accumulating"],
)
def test_a_run_that_loses_a_worker_has_the_same_bits(
    make_trainer, tmp_path, place, keywords, deaths
):
    trainer = make_trainer(
        **everything(tmp_path), **place, **keywords, deterministic=True, ddp_args={}
    )
    with pytest.warns(UserWarning, match=r"Worker \d died"):
        (_, expected), (_, state) = run_twice(trainer, tmp_path, deaths)
    assert_same(state, expected)


@nccl(2)
def test_a_slow_creator_is_waited_for(make_trainer):
    def make_model(config):
        time.sleep(11 * (torch.distributed.get_rank() == 0))
        return parts.model_creator(config)

    with pytest.warns(UserWarning, match="Still waiting"):
        trainer = make_trainer(**TWO, model_creator=make_model, timeout_s=8)
    plain = PlainLoop()
    trainer.train(), plain.train()
    assert_same(weights(trainer), plain.model.state_dict(), ATOL)


@nccl(2)
def test_a_worker_that_stalls_in_a_step_is_replaced(make_trainer, tmp_path, monkeypatch):
    class Stalls(TrainingOperator):
        def setup(self, config):
            def check(*_):
                once(tmp_path / f"{self.world_rank} {self.global_step}", lambda: time.sleep(999))

            self.model.register_forward_hook(check)

    monkeypatch.setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "10")
    trainer, plain = make_trainer(**TWO, training_operator_cls=Stalls, timeout_s=8), PlainLoop()
    doom(tmp_path, "1 5")
    with pytest.warns(UserWarning, match="Worker 1 has stalled"):
        trainer.train(), plain.train()
    assert_same(weights(trainer), plain.model.state_dict(), ATOL)


class LosesGpu(TrainingOperator):
    """A file named "<rank> <step> <moment>" in config["folder"] has the CUDA error that it gets."""

    def setup(self, config):
        self.model.register_forward_hook(
            lambda m, *_: self.check("forward" if m.training else "validate")
        )
        self.model[0].weight.register_hook(lambda _: self.check("backward"))

    def check(self, moment):
        path = self.config["folder"] / f"{self.world_rank} {self.global_step} {moment}"
        once(path, self.fail)

    def fail(self):
        # NCCL's watchdog ends the process if it meets the error first, in work that it still
        # holds. That would be a plain death, so it is left none.
        if self.world_size > 1 and torch.distributed.get_backend() == "nccl":
            torch.distributed.group.WORLD._wait_for_pending_works()
        gpu_emulator.fail_device(self.config["code"])


def losing_a_gpu(folder, code):
    keywords = everything(folder) | {"training_operator_cls": LosesGpu}
    keywords["config"]["code"] = code
    return keywords


@emulated
@needs(3)
@pytest.mark.parametrize(
    ("keywords", "fault"),
    [
        ({"spare_workers": 1}, "1 3 forward"),
        ({}, "0 6 backward"),
        ({}, "0 8 validate"),
        ({"num_gpus_per_worker": 0.5}, "1 3 forward"),
        ({"fast_paths": False}, "1 3 forward"),
    ],
    ids=["with a spare", "in backward", "in validation", "over gloo", "without fast paths"],
)
def test_a_failed_gpu_is_a_lost_worker(make_trainer, tmp_path, keywords, fault):
    trainer = make_trainer(**TWO, **keywords, **losing_a_gpu(tmp_path, gpu_emulator.ECC_ERROR))
    with pytest.warns(UserWarning, match=rf"Worker {fault[0]} has lost its GPU.*ECC"):
        (_, expected), (_, state) = run_twice(trainer, tmp_path, [fault])
    assert_same(state, expected)


@emulated
@needs(2)
@pytest.mark.parametrize("is_seen_by_nccl", [False, True])
def test_a_failed_assertion_is_raised_and_its_worker_replaced(
    make_trainer, tmp_path, is_seen_by_nccl
):
    class InNccl(LosesGpu):
        def check(self, moment):
            super().check(moment)
            if gpu_emulator.native.emulator_sticky_error():
                raise torch.distributed.DistBackendError("NCCL error: unhandled cuda error")

    keywords = TWO | losing_a_gpu(tmp_path, gpu_emulator.FAILED_ASSERTION)
    trainer = make_trainer(
        **keywords | ({"training_operator_cls": InNccl} if is_seen_by_nccl else {})
    )
    start = trainer.state_dict()
    trainer.train()
    expected = learned(trainer.state_dict())
    trainer.load_state_dict(start)
    doom(tmp_path, "0 3 forward")
    with pytest.raises(WorkerError, match=r"Worker 0 raised.*device-side assert"):
        trainer.train()
    trainer.train()
    assert_same(learned(trainer.state_dict()), expected)


@emulated
@needs(1)
def test_fit_goes_on_from_its_checkpoint_when_its_only_gpu_has_failed(make_trainer, tmp_path):
    keywords = ONE | losing_a_gpu(tmp_path, gpu_emulator.ECC_ERROR) | {"launcher": "local"}
    unbroken = make_trainer(**keywords)
    unbroken.fit(2)
    expected = learned(unbroken.state_dict())
    unbroken.shutdown()
    trainer = make_trainer(**keywords)
    doom(tmp_path, "0 11 forward")
    with pytest.warns(UserWarning, match="checkpoint"):
        trainer.fit(2, run_dir=tmp_path / "run")
    assert_same(learned(trainer.state_dict()), expected)
