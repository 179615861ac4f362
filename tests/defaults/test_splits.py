"""Workers that disagree about the data are refused, and a sampler's padding reaches no score."""

import os
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

from distrain import ArgumentError, TorchTrainer, TrainingOperator
from tests.defaults.support import (
    TWO,
    batches_of,
    built,
    by_hand,
    close,
    linear,
    mse,
    points,
    regression,
    same_update,
    weights,
)


class Table:
    """A data set that is no Dataset, with its rows in a dict."""

    def __init__(self, rows):
        self.columns = dict(zip("xy", (tensor[rows] for tensor in points(200)), strict=True))

    def __len__(self):
        return len(self.columns["y"])

    def __getitem__(self, index):
        return self.columns["x"][index], self.columns["y"][index]


def subset(rows):
    return Subset(TensorDataset(*points(200)), rows)


def with_own_sampler(rows):
    return DataLoader(subset(rows), 10, sampler=DistributedSampler(rows))


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda rows: DataLoader(subset(rows), 10),
        lambda rows: DataLoader(Table(sorted(rows)), 10),
        with_own_sampler,
    ],
)
def test_a_split_that_differs_by_worker_is_refused(make_loader):
    def make_loaders(config):
        order = np.random.default_rng().permutation(200).tolist()
        return make_loader(order[:100]), make_loader(order[100:])

    with pytest.raises(ArgumentError, match=r"on each worker.*fixed seed"):
        TorchTrainer(**regression(data_creator=make_loaders), **TWO)


def test_data_sets_that_differ_only_in_their_scratch_space_are_the_same():
    class Noisy(TensorDataset):
        def __init__(self):
            super().__init__(*points())
            self.scratch = [f"cache-{os.getpid()}", torch.tensor([dist.get_rank()])]

        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + random.random() * 1e-9, y

    parts = regression(data_creator=lambda config: DataLoader(Noisy(), 4))
    with TorchTrainer(**parts, **TWO) as trainer:
        trainer.train()
        same_update(linear, by_hand(linear, batches_of(points()), mse), weights(trainer))


def test_loaders_that_claim_to_be_split_and_are_not_are_refused_before_a_step():
    with TorchTrainer(**regression(add_dist_sampler=False), **TWO) as trainer:
        with pytest.raises(ArgumentError, match="same batches"):
            trainer.train()
        assert trainer.state_dict()["position"]["global_step"] == 0


def test_a_loader_that_only_sets_the_pace_may_be_the_same_on_all_workers():
    class OwnData(TrainingOperator):
        def train_batch(self, batch, batch_info):
            return super().train_batch((torch.randn(2, 4), torch.randn(2, 1)), batch_info)

    parts = regression(
        data_creator=lambda config: DataLoader(range(6), 2), training_operator_cls=OwnData
    )
    with TorchTrainer(**parts, **TWO, add_dist_sampler=False) as trainer:
        assert trainer.train()["batch_count"] == 3


def in_blocks(data):
    """Consecutive rows for each worker, padded to whole batches."""
    rows = [*range(len(data)), *range(16 - len(data))]
    return DataLoader(data, 4, sampler=rows[8 * dist.get_rank() :][:8])


def test_a_samplers_padding_counts_for_no_score():
    def make_loaders(config):
        def sampled(size, **options):
            data = TensorDataset(*points(size))
            return DataLoader(data, 4, sampler=DistributedSampler(data, **options))

        own_rows = [tensor[4 * dist.get_rank() :][:4] for tensor in points(8)]
        return sampled(9), {
            "9": sampled(9, shuffle=False),
            "11": sampled(11),
            "1": sampled(1),
            "7": sampled(7, drop_last=True),
            "13": in_blocks(TensorDataset(*points(13))),
            "8": DataLoader(TensorDataset(*own_rows), 4),
        }

    parts = regression(data_creator=make_loaders, add_dist_sampler=False)
    with TorchTrainer(**parts, **TWO) as trainer:
        result = trainer.validate()
    for size in (9, 11, 1, 7, 13, 8):
        close(size, mse(built(linear), points(size)).item(), result[f"val_loss/{size}"])
