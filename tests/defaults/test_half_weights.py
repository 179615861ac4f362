"""Weights that come in half precision learn as fp32 ones do under autocast."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from distrain import ArgumentError, TorchTrainer, TrainingOperator
from tests.defaults.support import TWO, batches_of, built, points, regression, weights
from tests.sharding.parts import needs_fsdp

LR = 1e-4


def normed(config):
    return nn.Sequential(nn.Linear(4, 32), nn.LayerNorm(32), nn.Tanh(), nn.Linear(32, 1))


def in_bf16(config):
    return normed(config).bfloat16()


def parts_of(make_model, **more):
    given = {"model_creator": make_model, "optimizer_creator": torch.optim.AdamW}
    return regression(**given, config={"lr": LR}) | more


def plain(model, dtype):
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR)
    scaler = torch.amp.GradScaler("cpu", enabled=dtype == torch.float16)
    for inputs, target in batches_of(points()) * 3:
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = F.mse_loss(model(inputs), target)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return model.state_dict()


def assert_trains_like(parts, expected, atol=LR / 10):
    with TorchTrainer(**parts) as trainer:
        trainer.fit(3)
        torch.testing.assert_close(trainer.get_model().state_dict(), expected, rtol=0, atol=atol)


@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "fp16")])
def test_they_learn_at_a_small_lr(dtype, name, is_given):
    parts = parts_of(lambda config: normed(config).to(dtype), precision=name if is_given else None)
    assert_trains_like(parts, plain(built(normed).to(dtype).float(), dtype))


@needs_fsdp
def test_so_they_do_in_shards():
    expected = plain(built(in_bf16).float(), torch.bfloat16)
    assert (expected["1.weight"] - 1).abs().max() > 5 * LR
    assert_trains_like(parts_of(in_bf16, strategy="fsdp", **TWO), expected, atol=2 * LR)


def test_so_they_do_if_setup_registers_them():
    class Registers(TrainingOperator):
        def setup(self, config):
            model = in_bf16(config)
            optimizer = torch.optim.AdamW(model.parameters(), lr=LR)
            self.register(models=model, optimizers=optimizer, criterion=nn.MSELoss())
            self.register_data(train_loader=DataLoader(TensorDataset(*points()), 8))

    parts = {"training_operator_cls": Registers, "seed": 0}
    assert_trains_like(parts, plain(built(in_bf16).float(), torch.bfloat16))


def test_bf16_true_trains_them_as_they_are():
    expected = plain(built(in_bf16), torch.bfloat16)
    assert_trains_like(parts_of(in_bf16, precision="bf16-true"), expected, atol=2e-3)
    with pytest.raises(ArgumentError, match="the model has none"):
        TorchTrainer(**parts_of(normed, precision="bf16-true"))


def with_frozen_base(config):
    model = in_bf16(config)
    model[:2].requires_grad_(False)
    return model


def test_frozen_ones_stay_as_they_are_unless_fp32_is_asked_for():
    expected = built(with_frozen_base)
    expected[3].float()
    assert_trains_like(parts_of(with_frozen_base), plain(expected, torch.bfloat16))
    with TorchTrainer(**parts_of(with_frozen_base, precision="fp32")) as trainer:
        trainer.train()
        assert {value.dtype for value in weights(trainer).values()} == {torch.float32}


def test_norms_run_beside_what_is_cast():
    def make_model(config):
        layers = [nn.Embedding(2, 3), nn.LayerNorm(3).requires_grad_(False), nn.Flatten()]
        return nn.Sequential(*layers, nn.BatchNorm1d(12), nn.Linear(12, 1)).bfloat16()

    inputs, target = points()
    batches = batches_of(((inputs > 0).long(), target))
    with TorchTrainer(**parts_of(make_model, data_creator=lambda config: batches)) as trainer:
        trainer.train()
        assert (weights(trainer)["3.weight"] != 1).all()


def test_one_that_setup_thaws_learns_and_one_that_training_thaws_is_refused():
    class InSetup(TrainingOperator):
        def setup(self, config):
            self.model.requires_grad_()

    expected = plain(built(in_bf16).float(), torch.bfloat16)
    assert_trains_like(parts_of(with_frozen_base, training_operator_cls=InSetup), expected)
    with TorchTrainer(**parts_of(with_frozen_base)) as trainer:
        trainer.apply_all_operators(lambda operator: operator.model[1].weight.requires_grad_())
        with pytest.raises(ArgumentError, match=r"`1\.weight` was frozen"):
            trainer.train()


def test_the_precision_outlasts_a_change_of_config_and_an_older_state_loads():
    with (
        TorchTrainer(**parts_of(in_bf16, precision="bf16-true")) as old,
        TorchTrainer(**parts_of(in_bf16)) as trainer,
    ):
        old.train()
        trainer.load_state_dict(old.state_dict())
        assert weights(trainer)["0.weight"].equal(weights(old)["0.weight"].float())
        trainer.reconfigure({"lr": 2 * LR})
        trainer.train()
        assert trainer.predict([points()]).dtype == torch.bfloat16


def test_a_state_without_frozen_weights_loads_although_those_are_now_widened():
    def make_model(config):
        layers = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1)
        return nn.Sequential(*layers).bfloat16()

    parts = regression(model_creator=make_model, save_frozen=False)
    with TorchTrainer(**parts, precision="bf16-true") as trainer:  # which widens none, as format 2
        state = trainer.state_dict()
    assert "0.weight" not in state["models"][0]
    with TorchTrainer(**parts, precision="fp32") as trainer:
        trainer.load_state_dict(state)
        assert torch.equal(trainer.get_model()[0].weight, built(make_model)[0].weight.float())
