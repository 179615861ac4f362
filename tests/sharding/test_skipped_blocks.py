"""Sharded workers may skip different blocks, and those that part ways otherwise are named."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from distrain import BATCH_SIZE, RunError, TrainingOperator
from tests.parts import assert_same
from tests.sharding.parts import (
    CONFIG,
    HSDP,
    SHARDED,
    Block,
    Net,
    assert_weights,
    learned,
    needs_fsdp,
    plain_run,
)

pytestmark = needs_fsdp

ALL = (1, 1, 1)
# The blocks that each half of a batch takes. The first steps are alike, so that a plan is made.
ROUTES = [(ALL, ALL)] * 3 + [
    (ALL, (0, 1, 1)),
    ((1, 1, 0), ALL),
    ((1, 0, 1), (0, 1, 0)),
    ((0, 0, 0), (1, 1, 0)),
    ((1, 0, 1), (1, 0, 1)),
]
WITH_THE_LAST = [halves for halves in ROUTES if all(route[-1] for route in halves)]
LATE_BLOCK = [((1, 0, 1), (1, 0, 1))] * 4 + [(ALL, (1, 0, 1))]


class Routed(nn.Module):
    """It skips a block that none of the samples takes."""

    def __init__(self, config):
        super().__init__()
        self.stem, self.head = nn.Linear(8, 8), nn.Linear(8, 3)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.stem.requires_grad_(not config.get("has_frozen_stem"))
        self.has_own_collective = config.get("has_own_collective") and dist.is_initialized()

    def forward(self, inputs, route, labels):
        hidden = self.stem(inputs)
        for block, takes in zip(self.blocks, route.T, strict=True):
            if takes.any():
                hidden = torch.where(takes[:, None], block(hidden), hidden)
        if self.has_own_collective:
            dist.all_reduce(torch.zeros(1))
        return {"loss": nn.functional.cross_entropy(self.head(hidden), labels).view(())}


def routed_data(config):
    generator = torch.Generator().manual_seed(0)
    rows = [
        {
            "inputs": torch.randn(8, generator=generator),
            "route": torch.tensor(route, dtype=torch.bool),
            "labels": torch.tensor(-100 if (half, index) == (0, 0) else index % 3),
        }
        for halves in config["routes"]
        for half, route in enumerate(halves)
        for index in range(4)
    ]
    return DataLoader(rows, config[BATCH_SIZE]), DataLoader(rows[:-4], config[BATCH_SIZE])


def with_momentum(model, config):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


class OwnStep(TrainingOperator):
    def train_batch(self, batch, batch_info):
        self.backward(self.model(**batch)["loss"])
        self.step(self.optimizer)


@pytest.mark.parametrize(
    ("config", "keywords"),
    [
        ({}, SHARDED),
        ({}, HSDP | {"activation_checkpointing": True}),
        ({"has_frozen_stem": True}, SHARDED | {"training_operator_cls": OwnStep}),
        ({"has_own_collective": True, "routes": WITH_THE_LAST}, SHARDED),
        ({}, SHARDED | {"fsdp_args": {"reshard_after_forward": False}}),
        ({"routes": LATE_BLOCK}, SHARDED),
    ],
    ids=["planned", "HSDP", "frozen stem", "own collective", "kept whole", "late block"],
)
def test_workers_that_skip_different_blocks_match_a_plain_loop(make_trainer, config, keywords):
    config = {BATCH_SIZE: 8, "routes": ROUTES} | config
    own = {"model_creator": Routed, "data_creator": routed_data, "optimizer_creator": with_momentum}
    trainer = make_trainer(**keywords | own | {"config": config}, loss_creator=None, timeout_s=60)
    model = trainer.get_model()
    optimizer, (training, validation) = with_momentum(model, config), routed_data(config)
    for batch in training:
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()

    trainer.train(max_retries=0)
    assert_same(trainer.get_model().state_dict(), model.state_dict(), 1e-5)
    if not config.get("has_own_collective"):  # which a worker without a last batch would miss
        whole = next(iter(DataLoader(validation.dataset, 1000)))
        assert trainer.validate()["val_loss"] == pytest.approx(model(**whole)["loss"].item(), 1e-5)


class Ignoring(Block):
    def forward(self, inputs, positions):
        return super().forward(inputs)


class WithIgnoredInput(Net):
    def __init__(self, config):
        super().__init__(config)
        self.blocks, self.positions = nn.ModuleList([Ignoring(), Ignoring()]), nn.Embedding(4, 8)

    def forward(self, inputs):
        for block in self.blocks:
            inputs = block(inputs, positions=self.positions.weight)
        return self.head(inputs)


def test_a_weight_that_the_blocks_are_given_and_ignore_does_not_decay(make_trainer):
    trainer = make_trainer(**SHARDED | {"model_creator": WithIgnoredInput})
    trainer.train()
    assert_weights(trainer, plain_run(make_model=WithIgnoredInput)[0])


class Detaching(Net):
    """From the given call on, the second worker's backward pass ends before the first block."""

    def __init__(self, config):
        super().__init__(config)
        self.calls_left = config["calls"]

    def forward(self, inputs):
        hidden = self.blocks[0](inputs)
        self.calls_left -= 1
        is_cut = self.calls_left < 0 and dist.get_rank() == 1
        return self.head(self.blocks[1](hidden.detach() if is_cut else hidden))


@pytest.mark.parametrize("calls", [0, 3], ids=["at once", "under a plan"])
def test_workers_that_part_ways_in_backward_are_named(make_trainer, calls):
    config = CONFIG | {"calls": calls}
    trainer = make_trainer(**SHARDED | {"model_creator": Detaching, "config": config})
    for _ in range(calls):
        trainer.train(num_steps=1)
    before = learned(trainer)
    with pytest.raises(RunError, match=r"out of step: worker 0 .*`blocks.\d`.*worker 1"):
        trainer.train()
    assert_same(learned(trainer), before)
