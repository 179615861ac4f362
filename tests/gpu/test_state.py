"""A resumed run on GPUs equals an unbroken one, and its state comes back on the right device."""

import pytest
import torch
from torch import nn

import gpu_emulator
from distrain import BATCH_SIZE, TrainingOperator
from tests.engine.test_precision import Overflows
from tests.gpu.parts import ATOL, ONE, TWO, emulated, nccl, needs, on, weights
from tests.parts import assert_same, learned
from tests.runtime.test_recovery import Mortal, everything, run_twice
from tests.sharding.parts import Net, needs_fsdp


def test_a_run_with_dropout_and_an_overflow_resumes_exactly(make_trainer, device):
    keywords = {
        "use_gpu": device == "cuda",
        "use_fp16": True,
        "training_operator_cls": Overflows,
        "config": {"at": [1], "dropout": 0.3, "shuffle": True},
    }
    first, second = make_trainer(**keywords), make_trainer(**keywords)
    with pytest.warns(UserWarning, match="not finite"):
        assert first.train(num_steps=3)["skipped_steps"] >= 1
    second.load_state_dict(first.state_dict())
    for trainer in (first, second):
        trainer.reconfigure({"lr": 0.05})
        trainer.train()
    assert_same(learned(second.state_dict()), learned(first.state_dict()))


@on("one", "halves", "two")
@pytest.mark.parametrize(
    "keywords",
    [
        {"optimizer_creator": torch.optim.AdamW, "ema_decay": 0.8, "clip_grad_norm": 0.5},
        {"precision": "fp16", "accumulate_batches": 3},
        {"precision": "bf16", "optimizer_creator": torch.optim.RMSprop},
    ],
    ids=["fp32", "fp16", "bf16"],
)
def test_new_workers_resume_in_mid_epoch_with_the_same_bits(
    make_trainer, tmp_path, place, keywords
):
    keywords = everything(tmp_path) | place | keywords | {"deterministic": True}
    first = make_trainer(**keywords)
    first.train(num_steps=2)
    path = first.save(tmp_path / "saved.pt")
    first.train()
    expected = first.validate(), first.state_dict()
    first.shutdown()
    second = make_trainer(**keywords)
    second.load(path)
    second.train()
    assert second.validate() == expected[0]
    assert_same(learned(second.state_dict()), learned(expected[1]))


class Centres(TrainingOperator):
    """Its state has tensors on the device and on the host, and some that only training makes."""

    def setup(self, config):
        self.centre, self.bank = torch.zeros(8, device=self.device), []
        self.seen = torch.zeros(1)

    def train_batch(self, batch, batch_info):
        inputs, target = batch
        metrics = super().train_batch((inputs - sum(self.bank, self.centre), target), batch_info)
        self.centre = 0.9 * self.centre + 0.01
        self.seen = self.seen + torch.ones(1)
        if self.world_rank == self.config.get("keeps_bank"):
            self.bank = [*self.bank[-2:], self.centre / 8]
        return metrics

    def state_dict(self):
        return {"centre": self.centre, "more": (self.seen, self.bank)}

    def load_state_dict(self, state):
        self.centre, (self.seen, self.bank) = state["centre"], state["more"]


@pytest.mark.parametrize(
    ("keywords", "rank"),
    [
        pytest.param(ONE, 0, id="one", marks=needs(1)),
        pytest.param(TWO, 1, id="two", marks=nccl(2)),
        pytest.param(
            TWO | {"strategy": "fsdp", "model_creator": Net},
            1,
            id="fsdp",
            marks=[nccl(2), needs_fsdp],
        ),
    ],
)
def test_an_operators_state_comes_back_on_its_device(make_trainer, tmp_path, keywords, rank):
    config = {BATCH_SIZE: 12, "keeps_bank": rank}
    trainer = make_trainer(**keywords, training_operator_cls=Centres, config=config)
    start = trainer.state_dict()
    trainer.train(num_steps=4)
    paths = trainer.save(tmp_path / "file.pt"), trainer.save(tmp_path / "folder", sharded=True)
    trainer.train()
    expected = weights(trainer)
    for path in paths:
        trainer.load_state_dict(start)
        trainer.load(path)
        trainer.reconfigure({"dropout": 0})  # which builds all anew, from the live state
        trainer.train()
        assert_same(weights(trainer), expected, 1e-6)


@needs(1)
def test_an_operators_state_moves_between_the_cpu_and_a_gpu(make_trainer):
    on_cpu, on_gpu, unbroken = (
        make_trainer(use_gpu=use_gpu, training_operator_cls=Centres)
        for use_gpu in (False, True, False)
    )
    for source, target in (on_cpu, on_gpu), (on_gpu, on_cpu):
        source.train(num_steps=3)
        target.load_state_dict(source.state_dict())
    on_cpu.train(), unbroken.train()
    assert_same(weights(on_cpu), weights(unbroken), ATOL)


@nccl(2)
def test_an_operators_state_is_on_its_device_after_a_recovery(make_trainer, tmp_path):
    class MortalCentres(Centres, Mortal):
        def setup(self, config):
            Centres.setup(self, config), Mortal.setup(self, config)

    keywords = everything(tmp_path) | TWO | {"training_operator_cls": MortalCentres}
    keywords["config"]["keeps_bank"] = 1
    trainer = make_trainer(**keywords, deterministic=True)
    with pytest.warns(UserWarning, match="Worker 0 died"):
        results = list(run_twice(trainer, tmp_path, ["0 3 forward"]))
    # The new worker has taken the other's bank, so only the devices can be compared.
    assert [result[1]["epoch"] for result, _ in results] == [1, 1]
    devices = trainer.apply_all_operators(lambda op: (op.centre.is_cuda, op.seen.is_cuda))
    assert devices == [(True, False)] * 2


class Recurrent(nn.Module):
    """Notes each time that cuDNN would restart its dropout."""

    def __init__(self):
        super().__init__()
        self.rnn, self.restarts = nn.LSTM(8, 8, num_layers=2, dropout=0.5), []

    def forward(self, inputs):
        self.restarts.append(gpu_emulator.restarts_rnn_dropout())
        return self.rnn(inputs)[0]


@emulated
@needs(1)
@pytest.mark.parametrize(
    ("keywords", "first", "second"),
    [
        ({}, [True, False, False], [False] * 3),
        ({"deterministic": True}, [True] * 3, [False] * 3),
        ({"activation_checkpointing": True}, [True] * 6, [True] * 6),
    ],
    ids=["once a call", "for exact resuming, each step", "for a second pass, each block"],
)
def test_when_cudnns_rnn_dropout_restarts(make_trainer, keywords, first, second):
    def make_model(config):
        return nn.Sequential(Recurrent(), Recurrent(), nn.Linear(8, 3))

    trainer = make_trainer(**ONE, **keywords, model_creator=make_model)
    trainer.train(num_steps=3)
    found = trainer.apply_all_operators(lambda op: [block.restarts for block in op.model[:2]])
    assert found == [[first, second]]


@needs(1)
def test_each_step_draws_from_its_own_seed_and_leaves_the_callers_alone(make_trainer):
    class Draws(TrainingOperator):
        def train_batch(self, batch, batch_info):
            self.draws = [*getattr(self, "draws", []), torch.rand((), device=self.device).item()]
            return super().train_batch(batch, batch_info)

    before, found = torch.cuda.get_rng_state_all(), []
    for deterministic in (False, True):
        trainer = make_trainer(**ONE, training_operator_cls=Draws, deterministic=deterministic)
        trainer.train(num_steps=4)
        found += trainer.apply_all_operators(lambda operator: operator.draws)
    assert found[0] == found[1] and len(set(found[0])) == 4
    assert_same(torch.cuda.get_rng_state_all(), before)
