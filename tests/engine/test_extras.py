import pytest
import torch
from torch import nn

from distrain import TrainingOperator
from tests.parts import SYNCS, PlainLoop, assert_same, assert_trained_like


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, output, target):
        return nn.functional.cross_entropy(output * self.temperature, target)


class TrainsTheLoss(TrainingOperator):
    def setup(self, config):
        self.optimizer.add_param_group({"params": self.criterion.parameters()})


@pytest.mark.parametrize("sync", SYNCS)
def test_a_parameter_outside_the_model_is_synced_and_saved(make_trainer, sync):
    trainer = make_trainer(
        loss_creator=Tempered, training_operator_cls=TrainsTheLoss, num_workers=2, **SYNCS[sync]
    )
    plain = PlainLoop(criterion=Tempered())
    plain.optimizer.add_param_group({"params": plain.criterion.parameters()})
    trainer.train(num_steps=4)
    trainer.reconfigure({})
    trainer.train(), plain.train()
    assert_trained_like(trainer, plain.model)
    for temperature in trainer.apply_all_operators(lambda o: o.criterion.temperature.item()):
        assert temperature == pytest.approx(plain.criterion.temperature.item())


class Centred(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3))
        self.register_buffer("gain", torch.tensor(gain))

    def forward(self, output, target):
        if self.training:
            self.centre.lerp_(output.detach().mean(0), 0.5)
        return self.gain * nn.functional.cross_entropy(output - self.centre, target)


def test_a_loss_keeps_what_it_has_learned_and_takes_new_settings(make_trainer):
    trainer, plain = (
        make_trainer(loss_creator=Centred),
        PlainLoop(criterion=Centred(), is_fused=True),
    )
    trainer.train(), plain.train()
    trainer.validate()
    trainer.reconfigure({"gain": 0.5})
    plain.criterion.gain.fill_(0.5)
    trainer.train(), plain.train()
    assert_same(trainer.get_model().state_dict(), plain.model.state_dict())
