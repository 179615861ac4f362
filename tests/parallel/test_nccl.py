"""The step as GPUs take it, on the stand-in for NCCL: it does not block, and it is never wrong."""

from collections import Counter
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from distrain import BATCH_SIZE, RunError, TrainingOperator
from tests import parts
from tests.parallel import nccl
from tests.parallel.test_equality import Awkward
from tests.parts import (
    SYNCS,
    PlainBackward,
    PlainLoop,
    assert_same,
    assert_trained_like,
    dataset,
    learned,
    mean_loss,
)
from tests.runtime.test_recovery import die, everything, once, run_twice

ON_NCCL = {"num_workers": 2, "ddp_args": {}, "initialization_hook": nccl.install}


class MarksForward(TrainingOperator):
    def setup(self, config):
        first = self.model[0]
        first.register_forward_hook(lambda *_: nccl.device.events.append("forward"))
        first.weight.register_hook(lambda _: nccl.device.events.append("last gradient"))


def events_by_batch(trainer):
    trainer.apply_all_workers(lambda: nccl.device.events.clear())
    profile = trainer.train(profile=True)["profile"]
    events = trainer.apply_all_workers(lambda: nccl.device.events)[1]
    starts = [place for place, event in enumerate(events) if event == "forward"]
    return [events[start + 1 : stop] for start, stop in pairwise(starts)], profile


def presplit(config):
    data = dataset(config["size"])
    return DataLoader(data, 6, sampler=DistributedSampler(data))


@pytest.mark.parametrize(
    ("config", "keywords", "num_collectives"),
    [
        ({}, {}, 1 + 1),
        ({"batch_norm": True}, {}, 1 + 3),
        ({"ignore_index": 1}, {"clip_grad_norm": 1, "optimizer_creator": torch.optim.AdamW}, 2),
        ({}, {"data_creator": presplit}, 2),
    ],
    ids=["plain", "BatchNorm", "counted and clipped", "presplit"],
)
def test_a_step_has_one_collective_more_than_ddp_and_waits_only_for_the_step_before(
    make_trainer, config, keywords, num_collectives
):
    config = {BATCH_SIZE: 12, "size": 240} | config
    trainer = make_trainer(**ON_NCCL, **keywords, config=config, training_operator_cls=MarksForward)
    trainer.train()
    batches, profile = events_by_batch(trainer)
    assert {"overlap", "run_ahead"} <= set(profile["fast_paths"])
    for events in batches[1:]:
        # The wait comes with this step's forward pass queued, and before its own collectives.
        assert events == ["wait", "last gradient", *["collective"] * num_collectives]


@pytest.mark.parametrize(
    "keywords",
    [
        {"training_operator_cls": MarksForward},
        {"training_operator_cls": MarksForward, "accumulate_batches": 3},
        {"training_operator_cls": type("Plain", (MarksForward, PlainBackward), {})},
    ],
    ids=["default", "accumulating", "plain backward"],
)
def test_buckets_are_sent_while_backward_runs(make_trainer, keywords):
    config = {BATCH_SIZE: 12, "size": 108}
    buckets = {"ddp_args": {"bucket_cap_mb": 1e-4}}
    trainer, plain = make_trainer(**ON_NCCL | buckets, config=config, **keywords), PlainLoop(config)
    trainer.train()
    batches, _ = events_by_batch(trainer)
    events = batches[5]
    assert "collective" in events[: events.index("last gradient")]
    for _ in range(2):
        plain.train(DataLoader(dataset(108), 12 * keywords.get("accumulate_batches", 1)))
    assert_trained_like(trainer, plain.model)


@pytest.mark.slow
def test_a_compiled_graph_is_cut_at_the_buckets(make_trainer):
    def make_model(config):
        return nn.Sequential(nn.Linear(8, 600), nn.Linear(600, 600), nn.Linear(600, 3))

    class CountsGraphs(nn.CrossEntropyLoss):
        def forward(self, output, target):
            nodes, self.num_graphs = [output.grad_fn], 0
            for node in nodes:
                self.num_graphs += "Compiled" in node.name()
                nodes += [parent for parent, _ in node.next_functions if parent is not None]
            return super().forward(output, target)

    config = {BATCH_SIZE: 12, "size": 48, "lr": 0.001}
    trainer = make_trainer(
        model_creator=make_model,
        loss_creator=lambda config: CountsGraphs(),
        config=config,
        compile=True,
        num_workers=2,
        ddp_args={"bucket_cap_mb": 0.5},
    )
    plain = PlainLoop(config, make_model)
    plain.train()
    assert "overlap" in trainer.train(profile=True)["profile"]["fast_paths"]
    assert min(trainer.apply_all_operators(lambda op: op.criterion.num_graphs)) > 1
    assert_same(trainer.get_model().state_dict(), plain.model.state_dict(), atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"ignore_index": 1}, {"reduction": "sum"}])
@pytest.mark.parametrize("make_model", [parts.model_creator, Awkward])
def test_three_workers_match_a_plain_loop(make_trainer, make_model, options):
    config = {"size": 121, BATCH_SIZE: 8, "lr": 0.02}
    trainer = make_trainer(
        **ON_NCCL | {"num_workers": 3}, model_creator=make_model, config=config | options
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
            nccl.abort_next_collective()


@pytest.mark.parametrize(
    ("ranks", "step", "keywords"),
    [
        ([1], 5, {}),
        ([0, 1], 5, {}),
        ([0, 1], 0, {}),
        ([0, 1], 8, {"optimizer_creator": torch.optim.Adam}),
        ([0, 1], 7, {"accumulate_batches": 2}),
        ([0, 1], 5, {"optimizer_creator": torch.optim.RMSprop}),
        ([0, 1], 5, {"use_fp16": True}),
        ([0, 1], 5, {"training_operator_cls": type("Plain", (Aborts, PlainBackward), {})}),
    ],
    ids=["one", "both", "first", "last", "accumulating", "not fused", "fp16", "plain backward"],
)
@pytest.mark.filterwarnings("error:In step . the gradients")
def test_an_aborted_reduction_is_never_applied(make_trainer, tmp_path, ranks, step, keywords):
    usual = everything(tmp_path) | ON_NCCL | {"training_operator_cls": Aborts}
    usual["config"] |= {BATCH_SIZE: 12, "step": step, "lr": 0.01}
    trainer = make_trainer(**usual | keywords)
    start = trainer.state_dict()
    expected, expected_state = trainer.train(), trainer.state_dict()
    trainer.load_state_dict(start)
    for rank in ranks:
        (tmp_path / str(rank)).touch()
    with pytest.warns(UserWarning, match="aborted"):
        assert trainer.train() == pytest.approx(expected, rel=1e-12)
    state = trainer.state_dict()
    assert_same(learned(state), learned(expected_state))
    assert state["schedulers"] == expected_state["schedulers"]
    assert_trained_like(trainer, trainer.get_model(), atol=0)


def test_a_death_costs_no_step_and_no_metric_although_the_host_runs_ahead(make_trainer, tmp_path):
    class DiesInForward(TrainingOperator):
        def setup(self, config):
            def check(*_):
                once(config["folder"] / f"{self.world_rank} {self.global_step}", die)

            self.model.register_forward_hook(check)

    keywords = everything(tmp_path) | {"training_operator_cls": DiesInForward}
    trainer = make_trainer(**keywords, **ON_NCCL | {"num_workers": 3})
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

    trainer = make_trainer(**ON_NCCL, training_operator_cls=Stops)
    result = trainer.train()
    assert result["batch_count"] == 7
    assert trainer.apply_all_operators(lambda operator: operator.global_step) == [7, 7]


def test_sparse_gradients_bypass_nccl(make_trainer):
    def make_model(config):
        return nn.Sequential(nn.EmbeddingBag(40, 4, sparse=True), nn.Linear(4, 3))

    def make_loader(config):
        words = torch.randint(40, (85, 3), generator=torch.Generator().manual_seed(0))
        return DataLoader(TensorDataset(words, words[:, 0] % 3), config[BATCH_SIZE])

    trainer = make_trainer(**ON_NCCL, model_creator=make_model, data_creator=make_loader)
    plain = PlainLoop(make_model=make_model)
    trainer.train(), plain.train(make_loader({BATCH_SIZE: 12}))
    assert_trained_like(trainer, plain.model)
    events = Counter(trainer.apply_all_workers(lambda: nccl.device.events)[0])
    assert events["host collective"] >= 8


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
    trainer = make_trainer(**ON_NCCL, model_creator=SharesWeights, config=config)
    plain = PlainLoop(config, SharesWeights)
    trainer.train(), plain.train()
    assert_trained_like(trainer, plain.model)

    late = make_trainer(**ON_NCCL, model_creator=SharesWeights, config=config | {"from": 6})
    late.apply_all_operators(lambda op: op.world_rank or setattr(op.model, "first_shared", 99))
    with pytest.raises(RunError, match=r"In step 6 a gradient changed.*use_reentrant=False"):
        late.train()
    assert late.state_dict()["position"]["global_step"] == 6


def with_batch_norm(layer):
    return lambda config: nn.Sequential(nn.Linear(8, 6), layer(6), nn.Tanh(), nn.Linear(6, 3))


@pytest.mark.parametrize("sync", [*SYNCS, "nccl"])
@pytest.mark.parametrize(
    ("size", "options", "accumulate_batches"),
    [(41, {}, 1), (39, {}, 1), (48, {"ignore_index": 1}, 1), (63, {"ignore_index": 1}, 3)],
    ids=["3 + 2", "a dummy batch", "ignore_index", "accumulating"],
)
def test_sync_batchnorm_is_exact(make_trainer, sync, size, options, accumulate_batches):
    def install():
        nccl.install_batchnorm()
        if sync == "nccl":
            nccl.install()

    config = {"size": size, BATCH_SIZE: 12}
    trainer = make_trainer(
        **SYNCS.get(sync, SYNCS["ddp"]),
        num_workers=2,
        initialization_hook=install,
        model_creator=with_batch_norm(nccl.CpuSyncBatchNorm),
        config=config | options,
        accumulate_batches=accumulate_batches,
    )
    plain = PlainLoop(config, with_batch_norm(nn.BatchNorm1d))
    batches = list(DataLoader(dataset(size), 12))
    for start in range(0, len(batches), accumulate_batches):
        inputs, targets = zip(*batches[start : start + accumulate_batches], strict=True)
        output = torch.cat([plain.model(part) for part in inputs])
        nn.functional.cross_entropy(output, torch.cat(targets), **options).backward()
        plain.optimizer.step(), plain.optimizer.zero_grad()
    trainer.train()
    assert_trained_like(trainer, plain.model)
