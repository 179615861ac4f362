"""The device path. Each test also runs with the CPU as its device, so that its code is checked."""

import pytest
import torch

from distrain import TorchTrainer
from distrain.engine.creators import Creators
from distrain.settings import Settings
from tests.engine.test_precision import NotesTypes, Overflows
from tests.parts import PARTS, SEED, PlainLoop, assert_same, learned
from tests.scripts import run_python


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPU(s)")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpus(1))])
def device(request):
    return request.param


def on(device, **keywords):
    return TorchTrainer(**PARTS | {"use_gpu": device == "cuda"} | keywords)


def test_one_worker_matches_a_plain_loop_on_the_cpu(device):
    plain = PlainLoop()
    plain.train()
    with on(device) as trainer:
        trainer.train()
        assert trainer.get_model(to_cpu=False)[0].weight.device.type == device
        assert_same(trainer.get_model().state_dict(), plain.model.state_dict(), atol=1e-4)
        assert_same(trainer.state_dict()["models"][0], plain.model.state_dict(), atol=1e-4)


@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_the_forward_pass_has_the_precision(device, name, dtype):
    with on(device, precision=name, training_operator_cls=NotesTypes) as trainer:
        trainer.train(), trainer.validate()
        assert trainer.apply_all_operators(lambda o: o.types) == [{(True, dtype), (False, dtype)}]


def test_a_run_with_dropout_and_an_overflow_resumes_exactly(device):
    keywords = {
        "use_fp16": True,
        "training_operator_cls": Overflows,
        "config": {"at": [1], "dropout": 0.3, "shuffle": True},
    }
    with on(device, **keywords) as first, on(device, **keywords) as second:
        assert first.train(num_steps=3)["skipped_steps"] >= 1
        second.load_state_dict(first.state_dict())
        for trainer in (first, second):
            trainer.reconfigure({"lr": 0.05})
            trainer.train()
        assert_same(learned(second.state_dict()), learned(first.state_dict()))


@pytest.mark.parametrize(
    ("gpus", "backend"),
    [
        (0, "gloo"),
        pytest.param(0.5, "gloo", marks=needs_gpus(1)),
        pytest.param(1, "nccl", marks=needs_gpus(2)),
    ],
)
def test_two_workers_match_a_plain_loop_through_an_exception(gpus, backend):
    pytest.importorskip("ray")
    script = f"""
import pytest, torch
from distrain import TorchTrainer, WorkerError
from tests.parts import PARTS, PlainLoop, assert_same
from tests.runtime.test_failures import Faulty, divide_by_zero

keywords = dict(use_gpu="auto", num_gpus_per_worker={gpus}, training_operator_cls=Faulty)
with TorchTrainer(**PARTS | keywords, num_workers=2, ddp_args={{}}) as trainer:
    with pytest.raises(WorkerError, match="Worker 1 raised"):
        trainer.train(info=dict(fault=divide_by_zero, when="before"))
    trainer.train()
    plain = PlainLoop()
    plain.train()
    assert_same(trainer.get_model().state_dict(), plain.model.state_dict(), atol=1e-4)
    print("backends:", *trainer.apply_all_workers(torch.distributed.get_backend))
"""
    assert f"backends: {backend} {backend}" in run_python("-c", script)


def test_sync_batchnorm_converts_the_layers_and_keeps_the_weights():
    settings = Settings.from_keywords(PARTS | {"use_gpu": True, "sync_batchnorm": True})
    torch.manual_seed(SEED)
    model = Creators(settings, {"batch_norm": True}).models().returned
    assert type(model[1]) is torch.nn.SyncBatchNorm
    assert_same(model.state_dict(), PlainLoop({"batch_norm": True}).model.state_dict())


@needs_gpus(2)
def test_with_sync_batchnorm_two_workers_match_a_plain_loop():
    pytest.importorskip("ray")
    script = """
from distrain import BATCH_SIZE, TorchTrainer
from tests.parts import PARTS, PlainLoop, assert_same

config = {BATCH_SIZE: 12, "batch_norm": True}
keywords = dict(use_gpu=True, config=config, num_workers=2, sync_batchnorm=True)
with TorchTrainer(**PARTS | keywords) as t:
    t.train()
    plain = PlainLoop(config)
    plain.train()
    assert_same(t.get_model().state_dict(), plain.model.state_dict(), atol=1e-4)
print("equal")
"""
    assert "equal" in run_python("-c", script)
