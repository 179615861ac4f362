"""save_frozen=False."""

import pytest
import torch
from torch import nn

from distrain import BATCH_SIZE, CheckpointError, TrainingOperator, checkpoint
from distrain.trainer import controller_of
from tests.parts import assert_same, model_creator

CONFIG = {BATCH_SIZE: 12, "lr": 0.1}


def with_frozen_body(config):
    model = model_creator(config)
    model[0].requires_grad_(False)
    return model


def pretrained(value):
    def create(config):
        model = with_frozen_body(config)
        nn.init.constant_(model[0].weight, value)
        return model

    return create


@pytest.mark.parametrize("num_workers", [1, 2])
def test_a_run_resumes_without_them_even_under_another_seed(make_trainer, tmp_path, num_workers):
    keywords = {"model_creator": with_frozen_body, "save_frozen": False, "config": CONFIG}
    trainer = make_trainer(**keywords, num_workers=num_workers)
    trainer.train(4)
    path = trainer.save(tmp_path / "state.pt")
    assert list(checkpoint.read(path)["models"][0]) == ["4.weight", "4.bias"]
    trainer.train()
    expected = trainer.get_model().state_dict()

    other = make_trainer(**keywords | {"seed": 99, "save_frozen": True}, num_workers=num_workers)
    other.load(path)
    other.train()
    assert_same(other.get_model().state_dict(), expected)

    trainer.reconfigure({"lr": 0.5})
    controller_of(trainer).load_under_config(checkpoint.read(path), path, CONFIG)
    trainer.train()
    assert_same(trainer.get_model().state_dict(), expected)


def test_pretrained_weights_that_have_changed_are_named(make_trainer):
    state = make_trainer(model_creator=pretrained(0.1), save_frozen=False).state_dict()
    trainer = make_trainer(model_creator=pretrained(0.2))
    trainer.train(1)
    before = trainer.state_dict()
    with pytest.raises(CheckpointError, match=r"save_frozen=False.* another `0\.weight`"):
        trainer.load_state_dict(state)
    assert_same(trainer.state_dict()["models"], before["models"])


def test_what_the_creator_cannot_make_again_is_saved(make_trainer):
    class Editing(TrainingOperator):
        def train_batch(self, batch, batch_info):
            self.model[0].bias.data.add_(1)
            return super().train_batch(batch, batch_info)

    keywords = {"model_creator": pretrained(0.1), "save_frozen": False}
    trainer = make_trainer(**keywords, training_operator_cls=Editing)
    early = trainer.state_dict()
    trainer.train(2)
    assert list(trainer.state_dict()["models"][0]) == ["0.bias", "4.weight", "4.bias"]
    trainer.load_state_dict(early)
    assert_same(trainer.get_model()[0].bias, make_trainer(**keywords).get_model()[0].bias)

    trainer.load_state_dict(make_trainer(model_creator=pretrained(0.2)).state_dict())
    assert_same(trainer.state_dict()["models"][0]["0.weight"], torch.full((16, 8), 0.2))
