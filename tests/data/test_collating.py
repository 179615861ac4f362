"""Collators that drop samples or hold a generator, and batches that are objects."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from distrain import BATCH_SIZE, TrainingOperator
from distrain.data.counting import count_collated
from tests.parts import (
    SYNCS,
    PlainLoop,
    assert_same,
    assert_trained_like,
    dataset,
    learned,
    mean_loss,
)


def without_unreadable(rows):
    return default_collate([row for row in rows if row is not None])


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def with_unreadable(config):
    """In the second batch, all of rank 0's samples are."""
    rows = [None if i % 8 < 3 or i == 11 else row for i, row in enumerate(dataset(32))]
    rows = Stream(rows) if config.get("stream") else rows
    return DataLoader(rows, config[BATCH_SIZE], collate_fn=without_unreadable)


@pytest.mark.parametrize("sync", SYNCS)
@pytest.mark.parametrize("stream", [False, True])
def test_dropped_samples_weigh_nothing(make_trainer, sync, stream):
    config = {BATCH_SIZE: 8, "stream": stream}
    trainer = make_trainer(
        data_creator=lambda config: (with_unreadable(config), with_unreadable(config)),
        loss_creator=lambda config: nn.functional.cross_entropy,
        config=config,
        num_workers=2,
        **SYNCS[sync],
    )
    plain, result = PlainLoop(), trainer.train()
    assert result["train_loss"] == pytest.approx(mean_loss(plain.train(with_unreadable(config))))
    assert_trained_like(trainer, plain.model)
    assert result["num_samples"] == trainer.validate()["num_samples"] == 19


ROW = (torch.ones(4), 1)


@pytest.mark.parametrize(
    ("batch", "samples", "count"),
    [
        ((torch.ones(3, 4), torch.ones(3)), [ROW] * 4, 3),
        ((torch.ones(1, 4), torch.ones(1)), [ROW] * 4, 1),
        ((torch.ones(3, 4), torch.ones(3, 4)), [torch.ones(3)] * 4, 4),
        ({"ids": torch.ones(1, 16)}, [torch.ones(4)] * 4, 4),
        ((torch.ones(17), torch.ones(3), torch.ones(3, 1)), [ROW] * 4, 3),
        ((torch.ones(8, 4), torch.ones(8)), [ROW] * 4, 4),
        ((torch.ones(5, 16), torch.ones(80)), [torch.ones(5)] * 16, 16),
        ((torch.ones(90, 4), torch.ones(2, 200)), [(torch.ones(9, 4), torch.ones(2, 20))] * 10, 10),
        (["a", "b"], ["a", None, "b"], 2),
    ],
    ids=[
        "filtered",
        "one left",
        "time first",
        "packed",
        "bags",
        "two crops",
        "flat targets",
        "edges",
        "strings",
    ],
)
def test_a_batch_counts_as_smaller_only_if_it_shows_so(batch, samples, count):
    assert count_collated(batch, samples) == count


class Graphs:
    """As PyG's Batch: its tensors have a row for each node, and it knows its graphs."""

    def __init__(self, inputs, target):
        self.nodes, self.target, self.num_graphs = inputs.reshape(-1, 2), target, len(target)


class Pair:
    def __init__(self, inputs, target):
        self.nodes, self.target = inputs, target


@pytest.mark.parametrize("kind", [Graphs, Pair])
def test_batch_objects_are_weighted_by_their_samples(make_trainer, kind):
    class Unpacks(TrainingOperator):
        def train_batch(self, batch, batch_info):
            inputs = batch.nodes.reshape(-1, 8)
            loss = self.criterion(self.model(inputs), batch.target)
            self.backward(loss)
            self.step(self.optimizer)
            return {"train_loss": loss}

    def split(sizes):
        return list(zip(*(tensor.split(sizes) for tensor in dataset(19).tensors), strict=True))

    trainer = make_trainer(
        data_creator=lambda _: [kind(*batch) for batch in split([9, 3, 7])],
        training_operator_cls=Unpacks,
        num_workers=2,
    )
    plain, result = PlainLoop(), trainer.train()
    assert result["train_loss"] == pytest.approx(mean_loss(plain.train(split([12, 7]))))
    assert result["num_samples"] == 19
    assert_trained_like(trainer, plain.model)


class Masking:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(7)

    def __call__(self, rows):
        inputs, target = default_collate(rows)
        return inputs * (torch.rand(inputs.shape, generator=self.generator) > 0.4), target


class Noisy(Dataset):
    def __init__(self):
        self.rng, python = np.random.default_rng(7), random.Random(7)
        self.transforms = [lambda row: row + python.random()]

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return self.transforms[0](torch.tensor(self.rng.random(8), dtype=torch.float32)), index % 3


OWN_GENERATORS = {
    "collator": lambda size: DataLoader([(torch.ones(8), 0)] * 48, size, collate_fn=Masking()),
    "data set": lambda size: DataLoader(Noisy(), size),
    "in processes": lambda size: DataLoader(Noisy(), size, collate_fn=Masking(), num_workers=1),
    "stream": lambda size: DataLoader(
        Stream([(torch.ones(8), 0)] * 48), size, collate_fn=Masking()
    ),
}


@pytest.mark.parametrize("holder", OWN_GENERATORS)
def test_own_generators_differ_by_worker_and_batch_and_resume_exactly(make_trainer, holder):
    class Notes(TrainingOperator):
        seen = ()

        def train_batch(self, batch, batch_info):
            self.seen += (str(batch[0].tolist()),)
            return super().train_batch(batch, batch_info)

    keywords = {
        "data_creator": lambda config: OWN_GENERATORS[holder](config[BATCH_SIZE]),
        "training_operator_cls": Notes,
        "num_workers": 2,
    }
    whole, resumed = make_trainer(**keywords), make_trainer(**keywords)
    whole.train(), whole.train(num_steps=1)
    resumed.load_state_dict(whole.state_dict())
    whole.train(), resumed.train()
    assert_same(learned(resumed.state_dict()), learned(whole.state_dict()))
    assert len(set().union(*whole.apply_all_operators(lambda operator: operator.seen))) == 2 * 2 * 4
