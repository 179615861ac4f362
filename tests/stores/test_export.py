"""An export that comes in pieces holds the model's weights, and needs little memory."""

import pytest
import safetensors.torch
import torch
from torch import nn

from distrain import CheckpointError
from distrain.runtime import export
from release_tests import export_memory
from tests.parts import assert_same


def add_product(module, state, prefix, metadata):
    if module.has_product:
        state["product"] = module.head.weight.detach() * 2


class Odd(nn.Module):
    """Tied weights, rows that the workers do not divide, a scalar, an empty and a narrow tensor."""

    def __init__(self, has_product):
        super().__init__()
        self.has_product = has_product
        self.layers = nn.Sequential(nn.Linear(8, 7), nn.Linear(7, 7), nn.Linear(7, 7))
        self.layers[2].weight = self.layers[1].weight
        self.norm, self.head = nn.BatchNorm1d(7), nn.Linear(7, 3)
        self.register_buffer("mask", torch.tensor([True, False, True]))
        self.register_buffer("empty", torch.zeros(0, 2))
        self.register_buffer("turned", torch.arange(6.0).view(2, 3).t())
        self.register_state_dict_post_hook(add_product)

    def forward(self, inputs):
        return self.head(self.norm(self.layers(inputs)))


class SavesItself(Odd):
    def save_pretrained(self, folder):
        assert self.layers[2].weight is self.layers[1].weight
        weights = {name: value.contiguous().clone() for name, value in self.state_dict().items()}
        safetensors.torch.save_file(weights, f"{folder}/model.safetensors")
        self.head.weight.data.zero_()  # which must not reach the trainer's


@pytest.mark.parametrize("kind", [Odd, SavesItself])
@pytest.mark.parametrize("keywords", [{}, {"num_workers": 2, "strategy": "fsdp"}], ids=len)
def test_the_pieces_make_the_model(make_trainer, tmp_path, monkeypatch, kind, keywords):
    monkeypatch.setattr(export, "_MIN_PIECE_BYTES", 50)
    trainer = make_trainer(model_creator=lambda _: kind(not keywords), ema_decay=0.9, **keywords)
    trainer.train(num_steps=3)
    for ema in (True, False):
        path = trainer.export(tmp_path, ema=ema) / "model.safetensors"
        wanted = dict(trainer.get_model(ema=ema).state_dict())
        found = safetensors.torch.load_file(path)
        assert found.keys() == wanted.keys()
        assert_same({name: found[name] for name in wanted}, wanted)


def test_a_dtype_that_safetensors_lacks_is_named(make_trainer, tmp_path):
    def model_creator(config):
        model = nn.Linear(8, 3)
        model.register_buffer("phase", torch.zeros(2, dtype=torch.complex128))
        return model

    with pytest.raises(CheckpointError, match="cannot hold `phase`"):
        make_trainer(model_creator=model_creator).export(tmp_path)
    assert not list(tmp_path.iterdir())


def test_no_process_copies_all_of_a_plain_model():
    assert max(export_memory.copies(2, "replicated", export_memory.Plain, num_layers=6)) < 1
