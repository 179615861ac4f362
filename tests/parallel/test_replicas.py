"""However an operator makes its gradients, the workers stay equal, or the call says where not."""

import pickle
import types

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from distrain import (
    BATCH_SIZE,
    ArgumentError,
    AverageMeterCollection,
    RunError,
    TrainingOperator,
    WorkerError,
)
from distrain.metrics import step_log
from distrain.metrics.meters import Ratio
from distrain.metrics.reduction import join_calls, reduce_ranks
from tests.parts import (
    SYNCS,
    PlainBackward,
    PlainLoop,
    assert_same,
    assert_trained_like,
    data_creator,
    dataset,
    learned,
    mean_loss,
)

either_sync = pytest.mark.parametrize("sync", SYNCS)


def by_hand(model, loss, way):
    parameters = list(model.parameters())
    if way == "assigned":
        for parameter, gradient in zip(
            parameters, torch.autograd.grad(loss, parameters), strict=True
        ):
            parameter.grad = gradient
        return
    loss.backward(retain_graph=True)
    if way == "added":
        parameters[0].grad += torch.autograd.grad(loss, parameters[0])[0]
    else:
        nn.utils.clip_grad_norm_(parameters, 0.1)


@either_sync
@pytest.mark.parametrize(
    ("way", "has_own_step"), [("assigned", False), ("added", True), ("clipped", True)]
)
def test_gradients_made_by_hand_are_synced(make_trainer, sync, way, has_own_step):
    class ByHand(TrainingOperator):
        def train_batch(self, batch, batch_info):
            self.optimizer.zero_grad()
            by_hand(self.model, self.criterion(self.model(batch[0]), batch[1]), way)
            self.optimizer.step() if has_own_step else self.step(self.optimizer)

    config = {"size": 49, BATCH_SIZE: 8}  # 3 + 3 + 2, and at last two dummy batches
    trainer = make_trainer(
        training_operator_cls=ByHand, config=config, num_workers=3, **SYNCS[sync]
    )
    plain = PlainLoop(config)
    for inputs, target in data_creator(config)[0]:
        plain.optimizer.zero_grad()
        by_hand(plain.model, plain.criterion(plain.model(inputs), target), way)
        plain.optimizer.step()
    trainer.train()
    assert_trained_like(trainer, plain.model)


@either_sync
def test_one_rank_alone_may_touch_its_gradients(make_trainer, sync):
    class LogsTheNorm(TrainingOperator):
        def train_batch(self, batch, batch_info):
            self.backward(self.criterion(self.model(batch[0]), batch[1]))
            if self.world_rank == 0:
                nn.utils.clip_grad_norm_(self.model.parameters(), torch.inf)
            self.step(self.optimizer)

    trainer = make_trainer(training_operator_cls=LogsTheNorm, num_workers=2, **SYNCS[sync])
    plain = PlainLoop()
    trainer.train(), plain.train()
    assert_trained_like(trainer, plain.model)


def test_gradients_that_differ_only_in_their_signs_are_synced(make_trainer):
    class Signs(TrainingOperator):
        def train_batch(self, batch, batch_info):
            for parameter in self.model.parameters():
                parameter.grad = torch.ones_like(parameter)
                parameter.grad.view(-1)[self.world_rank] = -1
            self.step(self.optimizer)

    trainer = make_trainer(training_operator_cls=Signs, num_workers=2)
    before = trainer.get_model()[4].bias
    trainer.train(num_steps=1)
    assert (trainer.get_model()[4].bias - before).tolist() == pytest.approx([0, 0, -0.1])


def test_a_parameter_that_is_made_during_training_is_named(make_trainer):
    class Grows(TrainingOperator):
        def train_batch(self, batch, batch_info):
            if self.global_step == 2:
                self.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
            return super().train_batch(batch, batch_info)

    with pytest.raises(ArgumentError, match="made after setup"):
        make_trainer(training_operator_cls=Grows, num_workers=2).train()


class KeepsItsGradients(torch.optim.SGD):
    """It applies each gradient one step late."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            late, self.state[parameter]["kept"] = self.state[parameter].get("kept"), parameter.grad
            parameter.data -= 0 if late is None else 0.1 * late


def clamping(model, config):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(self):
        torch.optim.SGD.step(self)
        model[0].weight.data.clamp_(-0.1, 0.1)

    optimizer.step = types.MethodType(step, optimizer)
    return optimizer


@pytest.mark.parametrize(
    "make_optimizer", [clamping, lambda model, _: KeepsItsGradients(model.parameters())]
)
def test_an_optimizer_may_keep_a_gradient_or_have_its_step_patched(make_trainer, make_optimizer):
    trainer = make_trainer(
        optimizer_creator=make_optimizer,
        scheduler_creator=lambda optimizer, _: torch.optim.lr_scheduler.StepLR(optimizer, 99),
        scheduler_step_freq="batch",
        num_workers=2,
        **SYNCS["ddp"],
    )
    plain = PlainLoop()
    plain.optimizer = make_optimizer(plain.model, {})
    trainer.train(), plain.train()
    assert_trained_like(trainer, plain.model)


def test_ranks_on_different_branches_may_gather(make_trainer):
    def make_model(config):
        return nn.ModuleList(nn.Linear(8, 3) for _ in range(3))

    def outputs(model, inputs, rank, step):
        return model[0](inputs) * model[1 + (rank + step) % 2](inputs)

    class Routes(TrainingOperator):
        def train_batch(self, batch, batch_info):
            own = outputs(self.model, batch[0], self.world_rank, self.global_step)
            hidden = self.all_gather(own)
            self.backward(self.criterion(hidden, self.all_gather(batch[1])))
            self.step(self.optimizer)

    config = {BATCH_SIZE: 12, "size": 48}
    trainer = make_trainer(
        model_creator=make_model,
        training_operator_cls=Routes,
        config=config,
        num_workers=2,
        ddp_args={"bucket_cap_mb": 1e-6},
    )
    plain = PlainLoop(config, make_model)
    for step, (inputs, target) in enumerate(data_creator(config)[0]):
        plain.optimizer.zero_grad()
        halves = [
            outputs(plain.model, half, rank, step) for rank, half in enumerate(inputs.chunk(2))
        ]
        plain.criterion(torch.cat(halves), target).backward()
        plain.optimizer.step()
    trainer.train()
    assert_trained_like(trainer, plain.model)


def lbfgs(model, config):
    return torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")


def search(model, optimizer, inputs, target):
    def closure():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), target)
        loss.backward()
        return loss

    return optimizer.step(closure)


class Searches(TrainingOperator):
    def train_batch(self, batch, batch_info):
        return {"train_loss": search(self.model, self.optimizer, *batch)}


def in_double(config):
    return nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Linear(4, 3)).double()


def doubles(config):
    return DataLoader([(x.double(), y) for x, y in dataset(57)], config[BATCH_SIZE])


LBFGS = {"model_creator": in_double, "data_creator": doubles, "optimizer_creator": lbfgs}


@pytest.mark.parametrize("operator", [None, Searches])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 2, **SYNCS["ddp"]}])
def test_a_line_search_sees_the_global_loss(make_trainer, workers, operator):
    config = {BATCH_SIZE: 27}
    trainer = make_trainer(**LBFGS, **workers, config=config, training_operator_cls=operator)
    model = PlainLoop(make_model=in_double).model
    optimizer = lbfgs(model, {})
    losses = [(search(model, optimizer, x, y).item(), len(x)) for x, y in doubles(config)]
    assert trainer.train()["train_loss"] == pytest.approx(mean_loss(losses))
    assert_trained_like(trainer, model, atol=1e-8)


def test_a_failure_inside_a_line_search_is_rolled_back(make_trainer):
    class Fails(TrainingOperator):
        def setup(self, config):
            self.calls_left = -1
            self.model.register_forward_hook(self.count_down)

        def count_down(self, *_):
            self.calls_left -= 1
            assert self.calls_left or self.world_rank == 0

    trainer = make_trainer(**LBFGS, training_operator_cls=Fails, num_workers=2)
    trainer.train(num_steps=1)
    start = trainer.state_dict()
    trainer.train()
    expected = learned(trainer.state_dict())[0]
    trainer.load_state_dict(start)
    trainer.apply_all_operators(lambda operator: setattr(operator, "calls_left", 3))
    with pytest.raises(WorkerError, match="AssertionError"):
        trainer.train()
    trainer.train()
    assert_same(learned(trainer.state_dict())[0], expected)


def test_what_a_closure_cannot_be_combined_with_is_named(make_trainer):
    with pytest.raises(ArgumentError, match=r"LBFGS.*accumulate_batches"):
        make_trainer(**LBFGS, accumulate_batches=2).train()


@either_sync
@pytest.mark.parametrize(("first_step", "found_at"), [(0, 1), (5, 9)])
def test_weights_that_drift_apart_are_named(make_trainer, sync, first_step, found_at):
    class AddsNoise(PlainBackward):
        def train_batch(self, batch, batch_info):
            super().train_batch(batch, batch_info)
            if self.global_step >= first_step:
                self.model[4].bias.data += torch.randn(3) / 100

    trainer = make_trainer(training_operator_cls=AddsNoise, num_workers=2, **SYNCS[sync])
    with pytest.raises(RunError, match=rf"after {found_at} step.*`4.bias`.*workers 0 and 1.*noise"):
        trainer.train()


def test_a_difference_in_the_last_bit_is_no_fault(make_trainer):
    def round_otherwise(operator):
        weight = operator.model[0].weight.data
        weight.copy_(weight.nextafter(weight + operator.world_rank))

    trainer = make_trainer(num_workers=2)
    trainer.apply_all_operators(round_otherwise)
    assert trainer.train()["num_samples"] == 101


def test_weights_that_differ_are_not_saved(make_trainer, tmp_path):
    trainer = make_trainer(num_workers=2)
    trainer.save(tmp_path / "run.pt")
    trainer.apply_all_operators(lambda op: op.model[0].bias.data.add_(op.world_rank).tolist())
    with pytest.raises(RunError, match=r"`0\.bias` is up to 1 apart"):
        trainer.save(tmp_path / "run.pt")
    trainer.load(tmp_path / "run.pt")
    trainer.save(tmp_path / "run.pt")


def contrastive(model, inputs, gather, is_local):
    """Each query's key is its own input, and the other samples' inputs are the negatives."""
    queries, keys = model(inputs), gather(model(inputs.flip(1)))
    if is_local:
        return ((queries @ keys.T).logsumexp(1) - (queries * model(inputs.flip(1))).sum(1)).mean()
    return nn.functional.cross_entropy(gather(queries) @ keys.T, torch.arange(len(keys)))


@either_sync
@pytest.mark.parametrize(
    ("is_local", "is_plain"), [(False, False), (False, True), (True, False), (True, True)]
)
def test_a_gathering_loss_is_that_of_one_worker(make_trainer, sync, is_local, is_plain):
    class Contrastive(TrainingOperator):
        def train_batch(self, batch, batch_info):
            loss = contrastive(self.model, batch[0], self.all_gather, is_local)
            loss.backward() if is_plain else self.backward(loss)
            self.step(self.optimizer)
            return {"train_loss": loss}

    config = {"size": 37, BATCH_SIZE: 8}  # 3 + 3 + 2, and at last 3 + 2 and a dummy batch
    trainer = make_trainer(
        training_operator_cls=Contrastive, config=config, num_workers=3, **SYNCS[sync]
    )
    plain, losses = PlainLoop(config), []
    for inputs, _ in data_creator(config)[0]:
        loss = contrastive(plain.model, inputs, lambda rows: rows, is_local)
        loss.backward()
        plain.optimizer.step(), plain.optimizer.zero_grad()
        losses.append((loss.item(), len(inputs)))
    assert trainer.train()["train_loss"] == pytest.approx(mean_loss(losses), abs=1e-5)
    assert_trained_like(trainer, plain.model)


def test_all_gather_refuses_what_it_cannot_join(make_trainer):
    class Gathers(TrainingOperator):
        def validate_batch(self, batch, batch_info):
            self.all_gather(batch[0])

    trainer = make_trainer(training_operator_cls=Gathers, num_workers=2)
    with pytest.raises(ArgumentError, match="all_gather is for training"):
        trainer.validate()
    with pytest.raises(ArgumentError, match="only in their first dimension"):
        trainer.apply_all_operators(lambda op: op.all_gather(torch.ones(2, 1 + op.world_rank)))


@pytest.mark.parametrize("has_meters", [False, True])
@pytest.mark.parametrize("num_workers", [1, 3])
def test_a_loop_over_the_operators_loader_is_counted(make_trainer, num_workers, has_meters):
    class IgnoresIterator(PlainBackward):
        def train_epoch(self, iterator, info):
            assert self.world_size > 1 or isinstance(self.train_loader, DataLoader)
            meters = AverageMeterCollection()
            for batch in self.train_loader:
                meters.update(self.train_batch(batch, {}), n=len(batch[0]))
            return meters.summary() if has_meters else {"rank": float(self.world_rank)}

    config = {"size": 49, BATCH_SIZE: 8}
    trainer = make_trainer(
        training_operator_cls=IgnoresIterator, config=config, num_workers=num_workers
    )
    plain, result = PlainLoop(config), trainer.train()
    expected = {"train_loss": mean_loss(plain.train())}
    if not has_meters:
        expected = {"rank": (18 * 1 + 12 * 2) / 49 if num_workers > 1 else 0}
    assert (result["num_samples"], result["batch_count"]) == (49, 7)
    assert {name: result[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert_trained_like(trainer, plain.model)


def test_step_says_whether_it_updated(make_trainer):
    updates = []

    class Notes(TrainingOperator):
        def train_batch(self, batch, batch_info):
            loss = self.criterion(self.model(batch[0]), batch[1])
            self.backward(loss * (torch.inf if batch_info["batch_idx"] == 2 else 1e-3))
            updates.append(self.step(self.optimizer))

    make_trainer(training_operator_cls=Notes, accumulate_batches=2, use_fp16=True).train(3)
    assert updates == [False, True, False, False, False, True]


def test_the_log_of_a_long_call_on_many_ranks_is_small_and_gives_the_same_result():
    num_ranks, num_steps = 64, 400
    logs = [step_log.StepMetricsLog() for _ in range(num_ranks)]
    meters = [AverageMeterCollection() for _ in logs]
    for log in logs:
        log.open(is_kept=True)
    sizes = []
    for step in range(num_steps):
        for rank, log in enumerate(logs):
            n = (step + rank) % 4
            metrics = {"loss": Ratio.of(step / (rank + 1), rank % 3), "sum": Ratio.of(rank, None)}
            log.record(step, n, metrics | {"mean": rank / 7} if n else {})
            meters[rank].update(metrics | {"mean": rank / 7}, n)
        messages = [log.serialize_unsent(may_block=True) for log in logs]
        logs[0].receive(messages, one_wants_stop=False)
        for log in logs[1:]:
            log.open(is_kept=True)
        sizes.append(len(pickle.dumps(logs[0])) if step % 10 == 0 else 0)
    salvaged = step_log.results_of(logs[0].records(0), range(num_steps), num_ranks)
    expected = join_calls([reduce_ranks([meter.summary() for meter in meters])])
    assert join_calls([reduce_ranks(salvaged)]) == pytest.approx(expected)
    assert max(sizes[300:]) - max(sizes[:100]) < 300 * 200  # bytes: under 20 MB in 100,000 steps
