"""A model with blocks whose rows do not divide evenly, and plain loops to compare with."""

import pytest
import torch
from torch import nn

from distrain import BATCH_SIZE
from tests.parts import SEED, assert_same, data_creator

HAS_FSDP = torch.__version__ >= "2.13"
needs_fsdp = pytest.mark.skipif(not HAS_FSDP, reason="FSDP needs torch 2.13")

CONFIG = {BATCH_SIZE: 12, "size": 49}  # the last batch has one sample


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 13), nn.Linear(13, 8)
        self.dropout = nn.Dropout(dropout)

    def forward(self, inputs):
        return inputs + self.down(self.dropout(self.up(self.norm(inputs)).tanh()))


class Net(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(config.get("dropout", 0.0)) for _ in range(2)))
        self.head = nn.Linear(8, 3)  # of four workers, one has none of its rows

    def forward(self, inputs):
        return self.head(self.blocks(inputs))


def adamw(model, config):
    return torch.optim.AdamW(model.parameters(), lr=config.get("lr", 0.01))


SHARDED = {
    "model_creator": Net,
    "optimizer_creator": adamw,
    "config": CONFIG,
    "strategy": "fsdp",
    "num_workers": 2,
}
HSDP = SHARDED | {"num_workers": 4, "shard_size": 2}
REPLICATED = SHARDED | {"strategy": "replicated"}


def plain_run(epochs=1, make_model=Net, make_optimizer=adamw, group=1, clip=None, steps=None):
    """Returns the model and its average. ``group`` batches make one update."""
    torch.manual_seed(SEED)
    model = make_model(CONFIG)
    optimizer = make_optimizer(model, CONFIG)
    utils = torch.optim.swa_utils
    average = utils.AveragedModel(model, multi_avg_fn=utils.get_ema_multi_avg_fn(0.7))
    batches = list(data_creator(CONFIG)[0])[:steps]
    for start in [*range(0, len(batches), group)] * epochs:
        inputs, target = map(torch.cat, zip(*batches[start : start + group], strict=True))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), target).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        average.update_parameters(model)
    return model, average.module


def assert_weights(trainer, model, atol=1e-5, **keywords):
    assert_same(trainer.get_model(**keywords).state_dict(), model.state_dict(), atol)


def learned(trainer):
    state = trainer.state_dict()
    return state["models"], [o["state"] for o in state["optimizers"]], state["ema"] or []
