"""Options of DDP and FSDP take effect or are refused, and no worker's part passes for the whole."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.data import DataLoader, TensorDataset

from distrain import ArgumentError, RunError, TorchTrainer, TrainingOperator
from tests.defaults.support import (
    TWO,
    batches_of,
    built,
    by_hand,
    deep,
    mse,
    points,
    regression,
    same_update,
    weights,
)
from tests.sharding.parts import needs_fsdp

SHARDED = TWO | {"strategy": "fsdp"}


def with_batchnorm(config):
    return nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))


def with_constant_buffer(config):
    (model := deep(config)).register_buffer("mask", torch.ones(3))
    return model


def test_broadcast_buffers_false_is_refused_only_where_it_would_matter():
    options = {"broadcast_buffers": False, "init_sync": False, "static_graph": True}
    parts = regression(ddp_args=options, **TWO)
    with TorchTrainer(**parts | {"model_creator": with_constant_buffer}) as trainer:
        trainer.train()
        same_update(deep, by_hand(deep, batches_of(points()), mse), weights(trainer))

    class Registers(TrainingOperator):
        def setup(self, config):
            model = with_batchnorm(config)
            optimizer, loss = torch.optim.SGD(model.parameters()), nn.MSELoss()
            self.register(models=model, optimizers=optimizer, criterion=loss, ddp_args=options)
            self.register_data(train_loader=DataLoader(TensorDataset(*points()), 4))

    registered = TWO | {"training_operator_cls": Registers}
    for keywords in (parts | {"model_creator": with_batchnorm}, registered):
        with (
            TorchTrainer(**keywords) as trainer,
            pytest.raises(ArgumentError, match=r"broadcast_buffers=False.*`0\.running_mean`"),
        ):
            trainer.train()


@pytest.mark.parametrize("name", ["mixed_precision", "process_group", "device_mesh", "bucket_mb"])
def test_an_option_that_cannot_be_applied_is_refused_on_one_worker_too(name):
    with pytest.raises(ArgumentError, match=f"ddp_args has `{name}`"):
        TorchTrainer(**regression(ddp_args={name: object()}))


def test_an_mp_policy_takes_effect_on_one_worker():
    policy = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
    with TorchTrainer(**regression(strategy="fsdp", fsdp_args=policy)) as trainer:
        assert trainer.predict([points()]).dtype == torch.bfloat16
    with pytest.raises(ArgumentError, match="mp_policy"):
        TorchTrainer(**regression(strategy="fsdp", fsdp_args=policy, precision="fp32"))


def numbers_of(model):
    gradients = [p.grad for p in model.parameters()]
    return {
        "norm": sum(g.norm().item() ** 2 for g in gradients) ** 0.5,
        "clipped": float(nn.utils.clip_grad_norm_(model.parameters(), 1e9)),
        "largest": gradients[0].abs().max().item(),
        "mean": model[1].weight.mean().item(),
        "positive": int((model[1].weight > 0).sum()),
        "has_largest": float(bool((model[0].bias == model[0].bias.max()).any())),
        "bias": model[2].bias.item(),
    }


@needs_fsdp
def test_a_number_from_shards_is_that_of_the_whole():
    class Logs(TrainingOperator):
        def train_batch(self, batch, batch_info):
            self.backward(mse(self.model, batch))
            if batch_info.get("alone") and self.world_rank == 0:
                self.model[0].weight.norm().item()
            numbers = {} if batch_info.get("alone") else numbers_of(self.model)
            self.step(self.optimizer)
            return numbers

    mse(model := built(deep), batches_of(points())[0]).backward()
    expected = numbers_of(model)
    parts = regression(model_creator=deep, training_operator_cls=Logs)
    with TorchTrainer(**parts, **SHARDED) as trainer:
        result = trainer.train(num_steps=1)
        assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-5)
        with pytest.raises(RunError, match="worker 0 reads a number from all shards"):
            trainer.train(info={"alone": True})


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def with_terms(model, batch):
    inputs, size = batch[0], whole(model[1].weight.square().sum())
    projected = inputs @ whole(model[0].weight).T
    return mse(model, batch) + projected.square().mean() + size * inputs.abs().mean() + size


@needs_fsdp
@pytest.mark.parametrize("accumulate_batches", [1, 2])
def test_a_full_tensor_term_may_depend_on_the_batch(accumulate_batches):
    class Extra(TrainingOperator):
        def train_batch(self, batch, batch_info):
            self.backward(with_terms(self.model, batch), len(batch[0]))
            self.step(self.optimizer)

    size = 33 if accumulate_batches == 1 else 27  # a dummy batch, or shares of 2 and 1
    expected = by_hand(deep, batches_of(points(size), 8 * accumulate_batches), with_terms)
    parts = regression(size, model_creator=deep, training_operator_cls=Extra)
    with TorchTrainer(**parts, **SHARDED, accumulate_batches=accumulate_batches) as trainer:
        trainer.train()
        same_update(deep, expected, weights(trainer))


class Writes(nn.Linear):
    way = None

    def forward(self, inputs):
        if self.way == "copy":
            self.weight.data.copy_(self.weight.data.renorm(2, 0, 0.3))
        elif self.way == "assign":
            self.weight.data = self.weight.data.renorm(2, 0, 0.3)
        elif self.way == "last row":
            self.bias.data[-1] = 0
        return super().forward(inputs)


@needs_fsdp
@pytest.mark.parametrize("way", ["copy", "assign", "last row"])
def test_a_forward_that_writes_through_data_is_refused(way):
    def make_model(config):
        return nn.Sequential(nn.Linear(4, 6), Writes(6, 6), nn.Linear(6, 1))

    with TorchTrainer(**regression(model_creator=make_model), **SHARDED) as trainer:
        trainer.train(num_steps=3)
        trainer.apply_all_operators(lambda operator: setattr(operator.model[1], "way", way))
        with pytest.raises(ArgumentError, match=r"writes to `(1\.)?(weight|bias)`"):
            trainer.train()


def rewrite(model):
    for parameter in model.parameters():
        parameter.grad.data = parameter.grad.data * 2
        parameter.data = parameter.data.clamp(-0.3, 0.3)
        parameter.data.mul_(0.9)


@needs_fsdp
def test_a_write_through_data_outside_forward_reaches_the_shards():
    class Rewrites(TrainingOperator):
        def train_batch(self, batch, batch_info):
            self.backward(mse(self.model, batch))
            rewrite(self.model)
            self.step(self.optimizer)

    expected = by_hand(deep, batches_of(points()), mse, before_step=rewrite)
    parts = regression(model_creator=deep, training_operator_cls=Rewrites)
    with TorchTrainer(**parts, **SHARDED) as trainer:
        trainer.train()
        same_update(deep, expected, weights(trainer))


def wide(config):
    return nn.Linear(4, 2500)


class Noisy(TrainingOperator):
    def train_batch(self, batch, batch_info):
        weight, way = self.model.weight, batch_info["way"]
        loss = self.model(batch[0]).mean() * 0
        loss.backward() if way == "after a plain backward" else self.backward(loss)
        if way == "alike":
            generator = torch.Generator(self.device).manual_seed(self.global_step)
            weight.grad += torch.randn(weight.shape, generator=generator)
        elif way == "in place":
            weight.grad += torch.randn_like(weight)
        else:
            weight.grad = torch.normal(weight.grad, 1.0)
        self.step(self.optimizer)


@pytest.mark.parametrize("accumulate_batches", [1, 2])
def test_gradient_noise_keeps_its_size_or_is_refused(accumulate_batches):
    parts = regression(model_creator=wide, training_operator_cls=Noisy, config={"lr": 1.0})
    with TorchTrainer(**parts, **TWO, accumulate_batches=accumulate_batches) as trainer:
        for way in ("in place", "assigned", "after a plain backward")[: 4 - accumulate_batches]:
            with pytest.raises(ArgumentError, match=r"`weight`.*shrink that noise"):
                trainer.train(num_steps=1, info={"way": way})
        trainer.train(num_steps=1, info={"way": "alike"})
        moved = weights(trainer)["weight"] - built(wide).weight
        assert moved.std().item() == pytest.approx(1, rel=0.05)
