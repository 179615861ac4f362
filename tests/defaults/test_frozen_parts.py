"""A part that comes frozen and in eval mode stays so, unless that says nothing of what is meant."""

import pytest
import torch
from torch import nn

from distrain import TorchTrainer
from tests.defaults.support import regression, weights


def backbone():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout())


def modes_in_training(model):
    """Those of the backbone's BatchNorm and dropout, in two epochs with a validation between."""
    seen = set()
    layers = [m for m in model.modules() if isinstance(m, nn.BatchNorm1d | nn.Dropout)]

    def note(*_):
        if torch.is_grad_enabled():
            seen.add(tuple(layer.training for layer in layers))

    model.register_forward_pre_hook(note)
    with TorchTrainer(**regression(model_creator=lambda _: model)) as trainer:
        trainer.fit(2)
    return seen


def with_head(part):
    return nn.Sequential(part, nn.Linear(6, 1))


@pytest.mark.parametrize(
    ("make_model", "wanted"),
    [
        (lambda: with_head(backbone().requires_grad_(False).eval()), (False, False)),
        (lambda: with_head(backbone().requires_grad_(False)), (True, True)),
        (lambda: with_head(backbone().eval()), (True, True)),
        (lambda: with_head(backbone().requires_grad_(False)).eval(), (False, True)),
    ],
    ids=["frozen in eval", "frozen", "pretrained", "pretrained whole, then frozen"],
)
def test_the_modes_that_a_backbone_trains_in(make_model, wanted):
    assert modes_in_training(make_model()) == {wanted}


def test_its_statistics_stay_until_it_is_thawed():
    def make_model(config):
        return with_head(backbone().requires_grad_(False).eval())

    with TorchTrainer(**regression(model_creator=make_model)) as trainer:
        trainer.train()
        assert not weights(trainer)["0.1.running_mean"].any()
        trainer.apply_all_operators(lambda operator: operator.model.requires_grad_() and None)
        trainer.train()
        assert weights(trainer)["0.1.running_mean"].all()
