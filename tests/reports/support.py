"""These tests follow faults that users of other trainers have reported, each on a small input."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from distrain import BATCH_SIZE
from tests.parts import SEED, assert_same, dataset, optimizer_creator, weights_by_rank

SIZE = 48  # four batches


def batches(epochs=1, size=12):
    return list(DataLoader(dataset(SIZE), size)) * epochs


def task(**keywords):
    """Keywords for a trainer whose batches are those of ``batches``."""
    return keywords | {"config": {BATCH_SIZE: 12, "size": SIZE} | keywords.get("config", {})}


def cross_entropy(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def by_hand(
    make_model, data=None, loss_of=cross_entropy, make_optimizer=optimizer_creator, each=None
):
    """A plain loop. ``each(model, step)`` runs before the step."""
    torch.manual_seed(SEED)
    model = make_model({}).train()
    optimizer = make_optimizer(model, {})
    for step, batch in enumerate(batches() if data is None else data):
        if each is not None:
            each(model, step)
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    return model


def resumed(make_trainer, trainer, path, **keywords):
    trainer.save(path / "state.pt")
    successor = make_trainer(**keywords)
    successor.load(path / "state.pt")
    return successor


def assert_resumes(make_trainer, path, validates=False, **keywords):
    """Break off after two steps. Return the resumed trainer, at the end of the epoch."""
    unbroken, broken = make_trainer(**keywords), make_trainer(**keywords)
    unbroken.train()
    broken.train(num_steps=2)
    if validates:
        broken.validate()
    successor = resumed(make_trainer, broken, path, **keywords)
    successor.train()
    assert_same(weights_by_rank(successor), weights_by_rank(unbroken))
    return successor
