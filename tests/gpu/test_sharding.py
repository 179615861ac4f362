"""FSDP and HSDP on GPUs."""

import pytest
import safetensors.torch
import torch
from torch.utils.data import DataLoader

from distrain import ArgumentError, WorkerError
from tests.gpu.parts import ATOL, FOUR, HALVES, TWO, nccl, needs, on, plain_amp, weights
from tests.parts import assert_same, dataset, learned
from tests.runtime.test_failures import Faulty, divide_by_zero
from tests.runtime.test_recovery import die, everything, once, run_twice
from tests.sharding.parts import (
    CONFIG,
    HAS_FSDP,
    HSDP,
    SHARDED,
    Net,
    assert_weights,
    needs_fsdp,
    plain_run,
)

LAYOUTS = [
    pytest.param(SHARDED | TWO, id="2", marks=nccl(2)),
    pytest.param(SHARDED | FOUR, id="4", marks=nccl(4)),
    pytest.param(HSDP | FOUR, id="2 by 2", marks=nccl(4)),
]


@needs(1)
def test_fsdp_works_on_this_torch_or_names_the_version_that_it_needs(make_trainer):
    if not HAS_FSDP:
        with pytest.raises(ArgumentError, match=r"needs torch 2\.13 or later, not 2\.1[12]"):
            make_trainer(**SHARDED | HALVES)
        return
    trainer = make_trainer(**SHARDED | HALVES)
    trainer.train()
    assert_weights(trainer, plain_run()[0], ATOL)


@needs_fsdp
@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_predictions_and_the_export_are_a_plain_loops(make_trainer, tmp_path, layout):
    trainer, (plain, _) = make_trainer(**layout, accumulate_batches=2), plain_run(group=2)
    trainer.train()
    assert_weights(trainer, plain, ATOL)
    data = dataset(23, seed=1)
    assert_same(trainer.predict(DataLoader(data, 5)), plain(data.tensors[0]).detach(), ATOL)
    trainer.export(tmp_path)
    exported = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert_same(exported, dict(plain.state_dict()), ATOL)


@needs_fsdp
@nccl(2)
@pytest.mark.parametrize(("precision", "atol"), [("fp16", 1e-3), ("bf16", 5e-3)])
def test_shards_in_half_precision_match_a_plain_amp_loop(make_trainer, precision, atol):
    def sgd(model, config):  # Adam would blow a gradient's rounding up to a whole step
        return torch.optim.SGD(model.parameters(), lr=0.05)

    trainer = make_trainer(**SHARDED | TWO | {"optimizer_creator": sgd}, precision=precision)
    trainer.train()
    assert_same(weights(trainer), plain_amp(CONFIG, precision, 1, Net, sgd).state_dict(), atol)


@needs_fsdp
@on("cpu", "halves", "two")
def test_sharded_workers_match_a_plain_loop_and_resume(make_trainer, tmp_path, place):
    keywords = {"clip_grad_norm": 0.3, "ema_decay": 0.7, "activation_checkpointing": True}
    trainer = make_trainer(
        **SHARDED | place | keywords, training_operator_cls=Faulty, deterministic=True
    )
    with pytest.raises(WorkerError, match="Worker 1 raised"):
        trainer.train(info={"fault": divide_by_zero, "when": "before"})
    paths = trainer.save(tmp_path / "file.pt"), trainer.save(tmp_path / "folder", sharded=True)
    trainer.train(), trainer.validate()
    assert_weights(trainer, plain_run(clip=0.3)[1], ATOL)
    expected = learned(trainer.state_dict())
    for path in paths:
        trainer.load(path)
        trainer.reconfigure({"lr": 0.01})
        trainer.train()
        assert_same(learned(trainer.state_dict()), expected)


@needs_fsdp
@pytest.mark.parametrize("use_gpu", [False, pytest.param(True, marks=nccl(4))], ids=["cpu", "four"])
def test_a_lost_shard_comes_from_the_other_copy_in_fp16(make_trainer, tmp_path, use_gpu):
    keywords = {"use_gpu": use_gpu, "deterministic": True, "use_fp16": True}
    trainer = make_trainer(**HSDP | everything(tmp_path) | keywords | {"model_creator": Net})
    with pytest.warns(UserWarning, match="Worker 0 died"):
        (_, expected), (_, state) = run_twice(trainer, tmp_path, ["0 3 forward"])
    assert_same(state, expected)


@needs_fsdp
@nccl(4)
@pytest.mark.parametrize("victim", [0, 3])
def test_hsdp_recovers_while_its_survivors_have_stuck_collectives(
    make_trainer, tmp_path, monkeypatch, victim
):
    def die_in_a_collective():
        """After the ranks have agreed on the host, so that the others' kernels are queued."""
        reduce_scatter, calls = torch.distributed.reduce_scatter_single, []

        def mortal(*args, **keywords):
            calls.append(None)
            once(tmp_path / f"{torch.distributed.get_rank()} {len(calls)}", die)
            return reduce_scatter(*args, **keywords)

        torch.distributed.reduce_scatter_single = mortal

    monkeypatch.setenv("FAKE_ABORT_SYNCS", "1")
    keywords = HSDP | everything(tmp_path) | FOUR | {"model_creator": Net, "deterministic": True}
    trainer = make_trainer(**keywords, initialization_hook=die_in_a_collective)
    # The unbroken run has 8 steps of 3 reductions each.
    with pytest.warns(UserWarning, match=rf"Worker {victim} died"):
        (_, expected), (_, state) = run_twice(trainer, tmp_path, [f"{victim} {24 + 11}"])
    assert_same(state, expected)
