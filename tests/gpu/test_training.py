"""N workers on GPUs against a plain loop. Some tests also run with the CPU as their device."""

import ctypes
import os

import cloudpickle
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader

from distrain import BATCH_SIZE, TrainingOperator
from distrain.runtime.serialization import Serializer, unpack
from distrain.session.creators import Creators
from distrain.settings import Settings
from tests.engine.test_precision import NotesTypes
from tests.gpu.parts import ATOL, HALF_TYPES, TWO, nccl, needs, on, plain_amp, weights
from tests.parts import (
    PARTS,
    SEED,
    PlainBackward,
    PlainLoop,
    assert_same,
    assert_trained_like,
    dataset,
    mean_loss,
    model_creator,
)


def test_one_worker_matches_a_plain_loop_on_the_cpu(make_trainer, device):
    trainer, plain = make_trainer(use_gpu=device == "cuda"), PlainLoop()
    trainer.train(), plain.train()
    assert trainer.get_model(to_cpu=False)[0].weight.device.type == device
    assert_same(trainer.get_model().state_dict(), plain.model.state_dict(), ATOL)
    assert_same(weights(trainer), plain.model.state_dict(), ATOL)


@pytest.mark.parametrize("precision", HALF_TYPES)
def test_the_forward_pass_has_the_precision(make_trainer, device, precision):
    trainer = make_trainer(
        use_gpu=device == "cuda", precision=precision, training_operator_cls=NotesTypes
    )
    trainer.train(), trainer.validate()
    dtype = HALF_TYPES[precision]
    assert trainer.apply_all_operators(lambda o: o.types) == [{(True, dtype), (False, dtype)}]


@on("one", "halves", "two", "four")
@pytest.mark.parametrize("accumulate_batches", [1, 4])
# The tolerances are a few roundings of a gradient. Training moves the weights by 0.2 and more.
@pytest.mark.parametrize(("precision", "atol"), [("fp32", 1e-5), ("fp16", 1e-3), ("bf16", 5e-3)])
def test_workers_match_a_plain_amp_loop(make_trainer, place, accumulate_batches, precision, atol):
    config = {BATCH_SIZE: 12, "size": 99}  # of four workers, one has no sample of the last batch
    trainer = make_trainer(
        **place, config=config, precision=precision, accumulate_batches=accumulate_batches
    )
    assert trainer.train()["num_samples"] == 99
    expected = plain_amp(config, precision, accumulate_batches).state_dict()
    assert_same(weights(trainer), expected, atol)


@on("one", "halves", "two")
@pytest.mark.parametrize("operator", [None, PlainBackward], ids=["default", "own"])
def test_results_predictions_and_the_export_are_a_plain_loops(
    make_trainer, tmp_path, place, operator
):
    trainer, plain = make_trainer(**place, training_operator_cls=operator), PlainLoop()
    assert trainer.train()["train_loss"] == pytest.approx(mean_loss(plain.train()), abs=ATOL)
    inputs, targets = dataset(101, seed=1).tensors
    outputs = plain.model(inputs).detach()
    loss = plain.criterion(outputs, targets).item()
    assert trainer.validate()["val_loss"] == pytest.approx(loss, abs=ATOL)
    assert_same(trainer.predict(DataLoader(dataset(101, seed=1), 7)), outputs, ATOL)
    trainer.export(tmp_path)
    exported = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert_same(exported, dict(plain.model.state_dict()), ATOL)


@on("one", "two")
def test_loader_processes_feed_a_gpu(make_trainer, place):
    def make_loader(config):
        return DataLoader(dataset(101), config[BATCH_SIZE], num_workers=1, pin_memory=True)

    trainer, plain = make_trainer(**place, data_creator=make_loader), PlainLoop()
    trainer.train(), plain.train()
    assert_same(weights(trainer), plain.model.state_dict(), ATOL)


@nccl(2)
def test_a_trained_parameter_may_stay_on_the_cpu(make_trainer):
    class Tempered(TrainingOperator):
        def setup(self, config):
            self.temperature = nn.Parameter(torch.tensor(1.0))
            self.optimizer.add_param_group({"params": [self.temperature]})
            self.model.register_forward_hook(lambda _, __, output: output / self.temperature)

    one = make_trainer(training_operator_cls=Tempered)
    two = make_trainer(**TWO, training_operator_cls=Tempered)
    one.train(), two.train()
    assert_same(*(trainer.state_dict()["extras"] for trainer in (two, one)), ATOL)
    assert_same(weights(two), weights(one), ATOL)


def test_deterministic_kernels_are_on_in_a_call_and_not_beside_it(make_trainer, device):
    def look():
        return torch.are_deterministic_algorithms_enabled(), os.getenv("CUBLAS_WORKSPACE_CONFIG")

    trainer = make_trainer(use_gpu=device == "cuda", deterministic=True)
    assert trainer.train()["num_samples"] == 101
    assert trainer.apply_all_workers(look) == [(True, ":4096:8")]
    assert not torch.are_deterministic_algorithms_enabled()


def nccl_algorithms():
    """torch sets the variable from C++, which ``os.environ`` does not see."""
    libc = ctypes.CDLL(None)
    libc.getenv.restype = ctypes.c_char_p
    return libc.getenv(b"NCCL_ALGO")


@nccl(2)
@pytest.mark.parametrize(("deterministic", "expected"), [(True, b"^NVLS"), (False, None)])
def test_deterministic_reaches_nccl(make_trainer, deterministic, expected):
    trainer = make_trainer(**TWO, deterministic=deterministic)
    assert trainer.apply_all_workers(nccl_algorithms) == [expected] * 2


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


def test_sync_batchnorm_converts_the_layers_and_keeps_the_weights():
    settings = Settings.from_keywords(PARTS | {"use_gpu": True, "sync_batchnorm": True})
    torch.manual_seed(SEED)
    model = Creators(settings, {"batch_norm": True}).models().returned
    assert type(model[1]) is torch.nn.SyncBatchNorm
    assert_same(model.state_dict(), PlainLoop({"batch_norm": True}).model.state_dict())


@on("halves", "two")
@pytest.mark.parametrize(
    ("size", "options", "accumulate_batches"),
    [(41, {}, 1), (39, {}, 1), (48, {"ignore_index": 1}, 1), (63, {"ignore_index": 1}, 3)],
    ids=["3 + 2", "a dummy batch", "ignore_index", "accumulating"],
)
def test_sync_batchnorm_is_exact(make_trainer, place, size, options, accumulate_batches):
    config = {"size": size, BATCH_SIZE: 12, "batch_norm": True}
    trainer = make_trainer(
        **place, sync_batchnorm=True, config=config | options, accumulate_batches=accumulate_batches
    )
    plain = PlainLoop(config)
    batches = list(DataLoader(dataset(size), 12))
    for start in range(0, len(batches), accumulate_batches):
        inputs, targets = zip(*batches[start : start + accumulate_batches], strict=True)
        output = torch.cat([plain.model(part) for part in inputs])
        nn.functional.cross_entropy(output, torch.cat(targets), **options).backward()
        plain.optimizer.step(), plain.optimizer.zero_grad()
    trainer.train()
    assert_trained_like(trainer, plain.model)


@on("cpu", "two")
def test_buffers_of_packed_types_are_synced_and_saved(make_trainer, tmp_path, place):
    dtypes = [torch.int16, torch.uint16, torch.uint32, torch.float8_e4m3fn]

    def make_model(config):
        model = nn.Linear(8, 3)
        for index, dtype in enumerate(dtypes):
            values = torch.tensor([1, 2 + torch.distributed.get_rank()]).to(dtype)
            model.register_buffer(f"packed{index}", values)
        return model

    trainer = make_trainer(**place, model_creator=make_model)
    trainer.train(num_steps=2)
    trainer.load(trainer.save(tmp_path / "saved.pt"))
    for buffers in trainer.apply_all_operators(lambda op: [b.cpu() for b in op.model.buffers()]):
        assert [(b.dtype, b.tolist()) for b in buffers] == [(dtype, [1, 2]) for dtype in dtypes]
    assert [buffer.dtype for buffer in trainer.get_model().buffers()] == dtypes


@needs(2)
@pytest.mark.parametrize(
    "loss_creator",
    [nn.CrossEntropyLoss, lambda config: lambda x, y: nn.functional.cross_entropy(x, y.cuda(1))],
    ids=["torch's", "own"],
)
def test_a_model_may_end_on_its_second_gpu(make_trainer, loss_creator):
    def make_model(config):
        model = model_creator(config).cuda(0)
        model[-1].cuda(1).register_forward_pre_hook(lambda _, inputs: inputs[0].cuda(1))
        return model

    trainer = make_trainer(
        use_gpu=True, num_gpus_per_worker=2, model_creator=make_model, loss_creator=loss_creator
    )
    on_cpu = make_trainer()
    trainer.train(), on_cpu.train()
    assert trainer.validate() == pytest.approx(on_cpu.validate(), abs=ATOL)


class OverflowsLate(TrainingOperator):
    """The last worker's gradients overflow in steps 5, 6 and 9, and its loss stays finite."""

    def setup(self, config):
        def spoil(gradient):
            is_due = self.global_step in (4, 5, 8) and self.world_rank == self.world_size - 1
            return gradient * torch.inf if is_due else gradient

        self.model[0].weight.register_hook(spoil)


@on("one", "two")
@pytest.mark.filterwarnings("error:In step")
def test_an_overflow_that_the_host_learns_of_a_step_late_is_skipped_in_full(make_trainer, place):
    """Without the fast paths, the host reads the flag before the update."""
    keywords = place | {
        "training_operator_cls": OverflowsLate,
        "precision": "fp16",
        "optimizer_creator": torch.optim.AdamW,
        "scheduler_creator": torch.optim.lr_scheduler.ExponentialLR,
        "scheduler_step_freq": "batch",
        "config": {BATCH_SIZE: 12, "lr": 0.01, "gamma": 0.9},
        "clip_grad_norm": 0.5,
        "ema_decay": 0.5,
    }
    late, at_once = make_trainer(**keywords), make_trainer(**keywords, fast_paths=False)
    result, expected = late.train(), at_once.train()
    assert (result["skipped_steps"], result["num_updates"]) == (3, 6)
    assert result == pytest.approx(expected, abs=1e-3)
    state, expected = late.state_dict(), at_once.state_dict()
    assert state["amp"]["scale"] == expected["amp"]["scale"] == 2**13
    assert state["schedulers"] == expected["schedulers"]
    assert state["optimizers"][0]["state"][0]["step"] == 6
    assert_same([state["models"], state["ema"]], [expected["models"], expected["ema"]], 1e-3)
