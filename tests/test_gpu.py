"""The device path. Each test also runs with the CPU as its device, so that its code is checked."""

import os

import cloudpickle
import pytest
import torch

from distrain import BATCH_SIZE, ResourceError, TorchTrainer, WorkerError
from distrain.engine.creators import Creators
from distrain.runtime.hardware import RankView, choose_gpu
from distrain.runtime.serialization import Serializer, unpack
from distrain.settings import Settings
from tests.engine.test_precision import NotesTypes, Overflows
from tests.parts import PARTS, SEED, PlainLoop, assert_same, learned
from tests.runtime.test_failures import Faulty, divide_by_zero
from tests.runtime.test_recovery import everything, run_twice
from tests.sharding.parts import HSDP, SHARDED, Net, assert_weights, needs_fsdp, plain_run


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


TWO_WORKERS = pytest.mark.parametrize(
    ("gpus", "backend"),
    [
        (0, "gloo"),
        pytest.param(0.5, "gloo", marks=needs_gpus(1)),
        pytest.param(1, "nccl", marks=needs_gpus(2)),
    ],
)


@TWO_WORKERS
def test_two_workers_match_a_plain_loop_through_an_exception(make_trainer, gpus, backend):
    keywords = {"use_gpu": "auto", "num_gpus_per_worker": gpus, "training_operator_cls": Faulty}
    trainer, plain = make_trainer(**keywords, num_workers=2, ddp_args={}), PlainLoop()
    with pytest.raises(WorkerError, match="Worker 1 raised"):
        trainer.train(info={"fault": divide_by_zero, "when": "before"})
    trainer.train(), plain.train()
    assert_same(trainer.get_model().state_dict(), plain.model.state_dict(), atol=1e-4)
    assert trainer.apply_all_workers(torch.distributed.get_backend) == [backend] * 2


@TWO_WORKERS
def test_a_run_that_loses_a_worker_has_the_same_bits(make_trainer, tmp_path, gpus, backend):
    keywords = {"use_gpu": "auto", "num_gpus_per_worker": gpus, "deterministic": True}
    trainer = make_trainer(**everything(tmp_path), **keywords, num_workers=2, ddp_args={})
    with pytest.warns(UserWarning, match="Worker 0 died"):
        (_, expected), (_, state) = run_twice(trainer, tmp_path, ["0 3 forward"])
    assert_same(state, expected)


@needs_fsdp
@TWO_WORKERS
def test_sharded_workers_match_a_plain_loop_and_resume(make_trainer, tmp_path, gpus, backend):
    keywords = {"use_gpu": "auto", "num_gpus_per_worker": gpus, "deterministic": True}
    keywords |= {"clip_grad_norm": 0.3, "ema_decay": 0.7, "activation_checkpointing": True}
    trainer = make_trainer(**SHARDED | keywords, training_operator_cls=Faulty)
    with pytest.raises(WorkerError, match="Worker 1 raised"):
        trainer.train(info={"fault": divide_by_zero, "when": "before"})
    paths = trainer.save(tmp_path / "file.pt"), trainer.save(tmp_path / "folder", sharded=True)
    trainer.train(), trainer.validate()
    assert_weights(trainer, plain_run(clip=0.3)[1], atol=1e-4)
    expected = learned(trainer.state_dict())
    for path in paths:
        trainer.load(path)
        trainer.reconfigure({"lr": 0.01})
        trainer.train()
        assert_same(learned(trainer.state_dict()), expected)


@needs_fsdp
@pytest.mark.parametrize("use_gpu", [False, pytest.param(True, marks=needs_gpus(4))])
def test_a_lost_shard_comes_from_its_twin_in_fp16(make_trainer, tmp_path, use_gpu):
    keywords = {"use_gpu": use_gpu, "deterministic": True, "use_fp16": True}
    trainer = make_trainer(**HSDP | everything(tmp_path) | keywords | {"model_creator": Net})
    with pytest.warns(UserWarning, match="Worker 0 died"):
        (_, expected), (_, state) = run_twice(trainer, tmp_path, ["0 3 forward"])
    assert_same(state, expected)


def test_deterministic_kernels_are_on_in_a_call_and_not_beside_it(device):
    def look():
        return torch.are_deterministic_algorithms_enabled(), os.getenv("CUBLAS_WORKSPACE_CONFIG")

    with on(device, deterministic=True) as trainer:
        assert trainer.train()["num_samples"] == 101
        assert trainer.apply_all_workers(look) == [(True, ":4096:8")]
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_reader_without_a_gpu_gets_tensors_on_the_cpu(device):
    class Claims(torch.Tensor):  # to be on a GPU, and cannot be read back as it is
        is_cuda = True

        def detach(self):
            return self.as_subclass(torch.Tensor)

    model = torch.nn.Linear(2, 2).to(device)
    tensor = torch.ones(2, device=device)
    sent = [model, tensor.as_subclass(Claims) if device == "cpu" else tensor]
    copy, ones = unpack(Serializer(cloudpickle, reader_has_gpu=False).dumps(sent))
    assert (type(ones), ones.device.type, ones.tolist()) == (torch.Tensor, "cpu", [1, 1])
    assert_same(copy.state_dict(), model.cpu().state_dict())


def view(gpus, current=0):
    return RankView("127.0.0.1", tuple(gpus), current)


@pytest.mark.parametrize(
    ("views", "num_gpus", "expected"),
    [
        ([view("ab"), view("ab"), view("cd"), view("cd")], 1, [0, 1, 0, 1]),
        ([view("ab"), view("cd"), view("ab"), view("cd")], 1, [0, 0, 1, 1]),
        ([view("a"), view("b"), view("c")], 1, [0, 0, 0]),
        ([view("abc", 2), view("abc", 0)], 1, [2, 0]),
        ([view("ab")] * 4, 0.5, [0, 1, 0, 1]),
        ([view("abcd")] * 2, 2, [0, 2]),
    ],
    ids=["two hosts", "cyclic", "one GPU shown", "set by the script", "halves", "two each"],
)
def test_under_a_launcher_the_ranks_that_see_the_same_gpus_share_them(views, num_gpus, expected):
    assert [choose_gpu(views, rank, num_gpus) for rank in range(len(views))] == expected


def test_more_processes_than_gpus_are_named():
    with pytest.raises(ResourceError, match=r"3 processes with 1 GPU each.*see 2"):
        choose_gpu([view("ab")] * 3, 0, 1)


def test_sync_batchnorm_converts_the_layers_and_keeps_the_weights():
    settings = Settings.from_keywords(PARTS | {"use_gpu": True, "sync_batchnorm": True})
    torch.manual_seed(SEED)
    model = Creators(settings, {"batch_norm": True}).models().returned
    assert type(model[1]) is torch.nn.SyncBatchNorm
    assert_same(model.state_dict(), PlainLoop({"batch_norm": True}).model.state_dict())


@needs_gpus(2)
def test_with_sync_batchnorm_two_workers_match_a_plain_loop(make_trainer):
    config = {BATCH_SIZE: 12, "batch_norm": True}
    trainer = make_trainer(use_gpu=True, config=config, num_workers=2, sync_batchnorm=True)
    plain = PlainLoop(config)
    trainer.train(), plain.train()
    assert_same(trainer.get_model().state_dict(), plain.model.state_dict(), atol=1e-4)
