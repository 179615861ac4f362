"""What a step costs on a GPU: its waits, its collectives and its memory.

The counts are exact, so that a change which adds one fails.
"""

import gc
from collections import defaultdict
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import gpu_emulator
from distrain import BATCH_SIZE, TrainingOperator
from gpu_emulator import Counts
from tests import parts
from tests.gpu.parts import FOUR, ONE, TWO, emulated, nccl, needs, on
from tests.parts import PlainBackward, PlainLoop, assert_trained_like, dataset
from tests.sharding.parts import Net, needs_fsdp


class Counting(TrainingOperator):
    def setup(self, config):
        self.counts = defaultdict(list)
        self.model.register_forward_pre_hook(lambda *_: self.note("forward"))
        if not config.get("is_sharded"):
            self.model[0].weight.register_hook(lambda _: self.note("last gradient"))

    def note(self, moment):
        self.counts[moment].append(gpu_emulator.counts())


class CountingPlainBackward(Counting, PlainBackward):
    pass


def between(first, second):
    return Counts(*(after - before for before, after in zip(first, second, strict=True)))


def presplit(config):
    data = dataset(config["size"])
    return DataLoader(data, 6, sampler=DistributedSampler(data))


MIB = 2**20


def with_frozen_weights(config):
    """64 MiB of them, in 32 tensors: in buffers, as when they are quantised, or in parameters."""
    model = parts.model_creator(config)
    for index in range(32):
        values = torch.zeros(MIB // 2, dtype=config["dtype"])
        if config["are_buffers"]:
            model[0].register_buffer(f"packed{index}", values)
        else:
            model[0].register_parameter(f"frozen{index}", nn.Parameter(values, False))
    return model


def masked_loss(output, target):
    mask = (target != 0).float()
    losses = nn.functional.cross_entropy(output, target, reduction="none")
    return (losses * mask).sum() / mask.sum()


def cost(waits=0, events=0, nccl=0, host=0):
    return Counts(waits, 0, events, nccl, host)


ADAMW = {"optimizer_creator": torch.optim.AdamW}
BUSY = ADAMW | {
    "clip_grad_norm": 1,
    "ema_decay": 0.9,
    "scheduler_creator": lambda optimizer, config: torch.optim.lr_scheduler.StepLR(optimizer, 5),
    "scheduler_step_freq": "batch",
    "config": {"ignore_index": 2},
}
MASKED = {"loss_creator": lambda _: masked_loss}
BATCH_NORM = {"config": {"batch_norm": True}}
OWN = {"training_operator_cls": CountingPlainBackward}
SHARDED = {"strategy": "fsdp", "model_creator": Net, "config": {"is_sharded": True}}
QUANTISED = {
    "model_creator": with_frozen_weights,
    "config": {"dtype": torch.int32, "are_buffers": True},
}
# For an update. Each wait for an event is for the step or the batch before, or else for a status.
# With on_nan="warn" nothing is skipped, so the host need not learn how an update has gone.
WARN = {"on_nan": "warn"}
COSTS = {
    "one": (ONE, cost(events=1)),
    "one, bf16": (ONE | {"precision": "bf16"}, cost(events=1)),
    "one, fp16": (ONE | {"precision": "fp16"}, cost(events=1)),
    "one, counted, clipped, averaged, scheduled": (ONE | BUSY, cost(events=1)),
    "one, the same with warn": (ONE | BUSY | WARN, cost()),
    "one, a masked loss of the user's": (ONE | MASKED, cost(events=1)),
    "one, BatchNorm": (ONE | BATCH_NORM, cost(events=1)),
    "one, accumulating": (ONE | {"accumulate_batches": 2}, cost(events=1)),
    "one, fp16, accumulating": (
        ONE | {"precision": "fp16", "accumulate_batches": 2},
        cost(events=1),
    ),
    "one, not fused": (ONE | {"optimizer_creator": torch.optim.RMSprop}, cost(waits=1)),
    "one, fp16, not fused": (
        ONE | {"precision": "fp16", "optimizer_creator": torch.optim.RMSprop},
        cost(waits=1),
    ),
    "one, own step": (ONE | OWN, cost(waits=1)),
    "one, own step, warn": (ONE | OWN | WARN, cost()),
    "two": (TWO, cost(events=2, nccl=2)),
    "two, bf16": (TWO | {"precision": "bf16"}, cost(events=2, nccl=2)),
    "two, fp16": (TWO | {"precision": "fp16"}, cost(events=2, nccl=2)),
    "two, counted, clipped, averaged, scheduled": (TWO | BUSY, cost(events=2, nccl=2)),
    "two, the same with warn": (TWO | BUSY | WARN, cost(events=1, nccl=2)),
    "two, a masked loss of the user's": (TWO | MASKED, cost(events=3, nccl=2)),
    "two, BatchNorm": (TWO | BATCH_NORM, cost(events=2, nccl=4)),
    "two, accumulating": (TWO | {"accumulate_batches": 2}, cost(events=2, nccl=2)),
    "two, presplit": (TWO | {"data_creator": presplit}, cost(events=2, nccl=2)),
    "two, own step": (TWO | OWN, cost(waits=2, events=2, nccl=3, host=4)),
    "one, quantised": (ONE | QUANTISED, cost(waits=2)),
    "two, quantised": (TWO | QUANTISED, cost(waits=4, events=1, nccl=2, host=1)),
    "four": (FOUR, cost(events=2, nccl=2)),
    "FSDP": (TWO | SHARDED, cost(waits=3, nccl=12, host=2)),
    "FSDP, warn": (TWO | SHARDED | WARN, cost(waits=2, nccl=10, host=2)),
    "FSDP, clipped": (TWO | SHARDED | {"clip_grad_norm": 1}, cost(waits=4, nccl=13, host=2)),
    "HSDP": (FOUR | SHARDED | {"shard_size": 2}, cost(waits=3, nccl=17, host=2)),
}


@emulated
@needs(4)
@pytest.mark.parametrize(("keywords", "expected"), COSTS.values(), ids=COSTS)
def test_the_waits_and_collectives_of_a_step(make_trainer, keywords, expected):
    size = keywords.get("accumulate_batches", 1)
    config = {BATCH_SIZE: 12, "size": 12 * 15 * size} | keywords.get("config", {})
    trainer = make_trainer(**{"training_operator_cls": Counting} | keywords | {"config": config})
    trainer.train()
    for counts in trainer.apply_all_operators(lambda operator: operator.counts["forward"]):
        # The replicas are compared after steps 1, 4 and 16.
        assert {between(*pair) for pair in pairwise(counts[6 * size :: size])} == {expected}


@needs(1)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_torch_itself_sees_no_wait_in_a_step(make_trainer, precision):
    class Strict(TrainingOperator):
        def setup(self, config):
            self.model.register_forward_pre_hook(self.set_mode)

        def set_mode(self, *_):
            torch.cuda.set_sync_debug_mode("error" if 2 <= self.global_step < 7 else "default")

    trainer = make_trainer(**ONE, training_operator_cls=Strict, precision=precision, **ADAMW)
    try:
        assert trainer.train()["batch_count"] == 9
    finally:
        torch.cuda.set_sync_debug_mode("default")


@emulated
@needs(2)
def test_the_host_waits_for_the_step_before_once_this_ones_forward_pass_is_queued(make_trainer):
    trainer = make_trainer(**TWO, training_operator_cls=Counting)
    trainer.train()
    assert {"overlap", "run_ahead"} <= set(trainer.train(profile=True)["profile"]["fast_paths"])
    counts = trainer.apply_all_operators(lambda operator: operator.counts)[1]
    # For its reduction, and for whether its update was skipped.
    assert between(counts["forward"][6], counts["last gradient"][6]) == cost(events=2)


@emulated
@needs(2)
@pytest.mark.parametrize(
    "keywords", [{}, {"accumulate_batches": 3}, OWN], ids=["default", "accumulating", "own step"]
)
def test_buckets_are_sent_while_backward_runs(make_trainer, keywords):
    config = {BATCH_SIZE: 12, "size": 108}
    usual = TWO | {"ddp_args": {"bucket_cap_mb": 1e-4}, "training_operator_cls": Counting}
    trainer, plain = make_trainer(**usual | keywords, config=config), PlainLoop(config)
    for _ in range(2):
        trainer.train()
        plain.train(DataLoader(dataset(108), 12 * keywords.get("accumulate_batches", 1)))
    counts = trainer.apply_all_operators(lambda operator: operator.counts)[1]
    assert between(counts["forward"][14], counts["last gradient"][14]).nccl_collectives > 0
    assert_trained_like(trainer, plain.model)


@on("one", "two")
@pytest.mark.parametrize(
    ("dtype", "are_buffers"),
    [(torch.int32, True), (torch.float32, True), (torch.float32, False)],
    ids=["quantised", "buffers", "parameters"],
)
def test_nothing_copies_the_model_on_the_device(make_trainer, tmp_path, place, dtype, are_buffers):
    def peak_above_start(call):
        def restart():
            torch.cuda.reset_peak_memory_stats()
            return torch.cuda.memory_allocated()

        before = trainer.apply_all_workers(restart)
        call()
        peaks = trainer.apply_all_workers(torch.cuda.max_memory_allocated)
        return max(peak - start for peak, start in zip(peaks, before, strict=True)) // MIB

    config = {BATCH_SIZE: 12, "dtype": dtype, "are_buffers": are_buffers, "batch_norm": True}
    trainer = make_trainer(**place, model_creator=with_frozen_weights, config=config, ema_decay=0.9)
    trainer.train(num_steps=1), trainer.validate()  # in which cuBLAS takes its workspace
    calls = {
        "train": lambda: trainer.train(num_steps=3),
        "validate": trainer.validate,
        "predict": lambda: trainer.predict(DataLoader(dataset(9), 4)),
        "get_model": trainer.get_model,
        "export": lambda: trainer.export(tmp_path / "export"),
        "save": lambda: trainer.save(tmp_path / "saved.pt"),
        "load": lambda: trainer.load(tmp_path / "saved.pt"),
        "train after a load": lambda: trainer.train(num_steps=3),
        "a new rate": lambda: trainer.reconfigure({"lr": 0.01}),
        "a new model": lambda: trainer.reconfigure({"dropout": 0.1}),
    }
    trainer.apply_all_workers(gc.disable)  # or it would be luck whether a cycle shows
    try:
        peaks = {name: peak_above_start(call) for name, call in calls.items()}
    finally:
        gc.enable()
    assert {name: peak for name, peak in peaks.items() if peak >= 8} == {}


@on("one", "two")
def test_a_load_or_a_new_config_needs_no_more_memory_than_a_step(make_trainer, tmp_path, place):
    def peak(call):
        trainer.apply_all_workers(torch.cuda.reset_peak_memory_stats)
        call()
        return max(trainer.apply_all_workers(torch.cuda.max_memory_allocated)) // MIB

    def make_model(config):
        layers = [nn.Linear(512, 512) for _ in range(16)]  # 16 MiB
        return nn.Sequential(nn.Linear(8, 512), *layers, nn.Dropout(config["p"]), nn.Linear(512, 3))

    config = {BATCH_SIZE: 12, "p": 0.0, "lr": 1e-3}
    trainer = make_trainer(**place, **ADAMW, model_creator=make_model, config=config, ema_decay=0.9)
    trainer.train(num_steps=1)
    calls = {
        "save": lambda: trainer.save(tmp_path / "saved.pt"),
        "load": lambda: trainer.load(tmp_path / "saved.pt"),
        "a new rate": lambda: trainer.reconfigure({"lr": 1e-4}),
        "a new model": lambda: trainer.reconfigure({"p": 0.1}),
        "a step after these": lambda: trainer.train(num_steps=2),
    }
    trainer.apply_all_workers(gc.disable)
    try:
        limit = peak(lambda: trainer.train(num_steps=1)) + 2
        peaks = {name: peak(call) for name, call in calls.items()}
    finally:
        gc.enable()
    assert {name: found for name, found in peaks.items() if found > limit} == {}, limit


@needs_fsdp
@nccl(4)
def test_a_gpu_never_holds_a_sharded_model_whole_nor_its_old_shards(make_trainer):
    def make_model(config):
        layers = [nn.Sequential(nn.Linear(256, 256), nn.Dropout(config["p"])) for _ in range(32)]
        return nn.Sequential(nn.Linear(8, 256), *layers, nn.Linear(256, 3))  # 8 MiB

    def most(measure):
        return max(trainer.apply_all_workers(measure)) / MIB

    config = {BATCH_SIZE: 12, "p": 0.0}
    trainer = make_trainer(**FOUR, strategy="fsdp", model_creator=make_model, config=config)
    assert most(torch.cuda.max_memory_allocated) < 4
    trainer.apply_all_workers(gc.disable)
    held = []
    for p in (0.0, 0.1, 0.2):
        trainer.reconfigure({"p": p})
        trainer.train(num_steps=1)
        held.append(most(torch.cuda.memory_allocated))
    assert max(held) < held[0] + 0.5
