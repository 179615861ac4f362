"""The step under NCCL, in which the host runs ahead of the device: it is never wrong."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import gpu_emulator
from distrain import BATCH_SIZE, RunError, TrainingOperator
from tests import parts
from tests.gpu.parts import TWO, emulated, nccl, needs, weights
from tests.parallel.test_equality import Awkward
from tests.parts import (
    PlainBackward,
    PlainLoop,
    assert_same,
    assert_trained_like,
    learned,
    mean_loss,
)
from tests.runtime.test_recovery import die, everything, once, run_twice

pytestmark = nccl(2)


@nccl(3)
@pytest.mark.parametrize("options", [{}, {"ignore_index": 1}, {"reduction": "sum"}])
@pytest.mark.parametrize("make_model", [parts.model_creator, Awkward])
def test_three_workers_match_a_plain_loop(make_trainer, make_model, options):
    config = {"size": 121, BATCH_SIZE: 8, "lr": 0.02}
    trainer = make_trainer(
        **TWO | {"num_workers": 3}, model_creator=make_model, config=config | options
    )
    plain = PlainLoop(config, make_model, nn.CrossEntropyLoss(**options))
    expected = pytest.approx(mean_loss(plain.train()), abs=1e-5, nan_ok=True)
    assert trainer.train()["train_loss"] == expected
    assert_trained_like(trainer, plain.model)


class Aborts(TrainingOperator):
    """The fabric fails on config["ranks"] in the first collective of step config["step"]."""

    def setup(self, config):
        self.model.register_forward_hook(self.abort_if_due)

    def abort_if_due(self, *_):
        fate = self.config["folder"] / str(self.world_rank)
        if self.global_step == self.config["step"] and fate.exists():
            fate.unlink()
            gpu_emulator.break_next_collective()


@emulated
@pytest.mark.parametrize(
    ("ranks", "step", "keywords"),
    [
        ([1], 5, {}),
        ([0, 1], 5, {}),
        ([0, 1], 0, {}),
        ([0, 1], 8, {"optimizer_creator": torch.optim.Adam}),
        ([0, 1], 3, {"accumulate_batches": 2}),
        ([0, 1], 5, {"optimizer_creator": torch.optim.RMSprop}),
        ([0, 1], 5, {"use_fp16": True}),
        ([0, 1], 5, {"training_operator_cls": type("Plain", (Aborts, PlainBackward), {})}),
    ],
    ids=["one", "both", "first", "last", "accumulating", "not fused", "fp16", "plain backward"],
)
@pytest.mark.filterwarnings("error:In step . the gradients")
def test_an_aborted_reduction_is_never_applied(
    make_trainer, tmp_path, ranks, step, keywords, monkeypatch
):
    monkeypatch.setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "10")
    usual = everything(tmp_path) | TWO | {"training_operator_cls": Aborts}
    usual["config"] |= {BATCH_SIZE: 12, "step": step, "lr": 0.01}
    trainer = make_trainer(**usual | keywords)
    start = trainer.state_dict()
    expected, expected_state = trainer.train(), trainer.state_dict()
    trainer.load_state_dict(start)
    for rank in ranks:
        (tmp_path / str(rank)).touch()
    with pytest.warns(UserWarning, match="cannot go on"):
        assert trainer.train() == pytest.approx(expected, rel=1e-12)
    state = trainer.state_dict()
    assert_same(learned(state), learned(expected_state))
    assert state["schedulers"] == expected_state["schedulers"]
    assert_trained_like(trainer, trainer.get_model(), atol=0)


@nccl(3)
def test_a_death_costs_no_step_and_no_metric_although_the_host_runs_ahead(make_trainer, tmp_path):
    class DiesInForward(TrainingOperator):
        def setup(self, config):
            def check(*_):
                once(config["folder"] / f"{self.world_rank} {self.global_step}", die)

            self.model.register_forward_hook(check)

    keywords = everything(tmp_path) | {
        "training_operator_cls": DiesInForward,
        "deterministic": True,
    }
    trainer = make_trainer(**keywords, **TWO | {"num_workers": 3})
    with pytest.warns(UserWarning, match=r"Worker \d died"):
        (expected, expected_state), (results, state) = run_twice(trainer, tmp_path, ["0 3", "2 7"])
    assert_same(state, expected_state)
    assert results == [pytest.approx(result, rel=1e-12) for result in expected]


def test_a_request_to_stop_ends_all_workers_at_one_step(make_trainer):
    class Stops(TrainingOperator):
        def setup(self, config):
            def ask(*_):
                if (self.world_rank, self.global_step) == (0, 5):
                    self._distrain_step.context.step_log.request_stop()

            self.model.register_forward_hook(ask)

    trainer = make_trainer(**TWO, training_operator_cls=Stops)
    result = trainer.train()
    assert result["batch_count"] == 7
    assert trainer.apply_all_operators(lambda operator: operator.global_step) == [7, 7]


def test_sparse_gradients_bypass_nccl(make_trainer):
    def make_model(config):
        return nn.Sequential(nn.EmbeddingBag(40, 4, sparse=True), nn.Linear(4, 3))

    def make_loader(config):
        words = torch.randint(40, (85, 3), generator=torch.Generator().manual_seed(0))
        return DataLoader(TensorDataset(words, words[:, 0] % 3), config[BATCH_SIZE])

    trainer = make_trainer(**TWO, model_creator=make_model, data_creator=make_loader)
    plain = PlainLoop(make_model=make_model)
    trainer.train(), plain.train(make_loader({BATCH_SIZE: 12}))
    assert_trained_like(trainer, plain.model)


class SharesWeights(nn.Module):
    """From batch config["from"] on, reentrant checkpointing runs one layer twice."""

    def __init__(self, config):
        super().__init__()
        self.shared, self.out = nn.Linear(8, 8), nn.Linear(8, 3)
        self.num_calls, self.first_shared = 0, config["from"]

    def forward(self, inputs):
        value, self.num_calls = inputs.requires_grad_(), self.num_calls + 1
        for _ in range(2 if self.num_calls > self.first_shared else 1):
            value = checkpoint(self.shared, value, use_reentrant=True)
        return self.out(value)


def test_a_gradient_that_changes_after_it_was_sent_is_reduced_again_or_named(make_trainer):
    config = {BATCH_SIZE: 12, "from": 0, "lr": 0.01}
    trainer = make_trainer(**TWO, model_creator=SharesWeights, config=config)
    plain = PlainLoop(config, SharesWeights)
    trainer.train(), plain.train()
    assert_trained_like(trainer, plain.model)

    late = make_trainer(**TWO, model_creator=SharesWeights, config=config | {"from": 6})
    late.apply_all_operators(lambda op: op.world_rank or setattr(op.model, "first_shared", 99))
    with pytest.raises(RunError, match=r"In step 6 a gradient changed.*use_reentrant=False"):
        late.train()
    assert late.state_dict()["position"]["global_step"] == 6


class Split(nn.Module):
    """Two branches, whose backward passes run at the same time if they are on two GPUs."""

    def __init__(self, config):
        super().__init__()
        self.devices = config.get("devices", ["cpu", "cpu"])
        self.branches = nn.ModuleList(
            nn.Sequential(*[nn.Linear(8, 8) for _ in range(6)], nn.Linear(8, 3)).to(device)
            for device in self.devices
        )
        self.dropout = nn.Dropout(config.get("dropout", 0.0))

    def forward(self, inputs):
        pairs = zip(self.branches, self.devices, strict=True)
        return sum(self.dropout(branch(inputs.to(own))).to(inputs.device) for branch, own in pairs)


ON_TWO_GPUS = TWO | {"num_gpus_per_worker": 2, "model_creator": Split, "timeout_s": 30}
DEVICES = {BATCH_SIZE: 12, "devices": ["cuda:0", "cuda:1"]}


@needs(4)
@pytest.mark.parametrize("operator", [None, PlainBackward], ids=["default", "own"])
def test_a_model_on_two_gpus_sends_its_buckets_in_one_order(make_trainer, operator):
    trainer = make_trainer(
        **ON_TWO_GPUS,
        config=DEVICES,
        ddp_args={"bucket_cap_mb": 0.0002},
        training_operator_cls=operator,
    )
    plain = PlainLoop(make_model=Split)
    trainer.train(max_retries=0), plain.train()
    assert_same(weights(trainer), plain.model.state_dict(), 1e-5)


@needs(4)
def test_a_model_on_two_gpus_outlasts_a_death_with_the_same_dropout(make_trainer, tmp_path):
    keywords = everything(tmp_path) | ON_TWO_GPUS | {"deterministic": True}
    keywords["config"] |= DEVICES
    trainer = make_trainer(**keywords)
    with pytest.warns(UserWarning, match="Worker 1 died"):
        (_, expected), (_, state) = run_twice(trainer, tmp_path, ["1 3 forward"])
    assert_same(state, expected)
