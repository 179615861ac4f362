"""A run folder with another seed, other first weights, batches or data is not resumed."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    random_split,
)

from distrain import BATCH_SIZE, ArgumentError, CheckpointError, TorchTrainer
from tests.defaults.support import (
    TWO,
    batches_of,
    built,
    linear,
    lr_of,
    points,
    regression,
    weights,
)
from tests.defaults.test_resuming import at_rates, cosine, fit
from tests.parts import assert_same


def test_a_folder_of_another_seed_is_refused_until_it_is_loaded(tmp_path):
    fit(tmp_path, 1, seed=0)
    with TorchTrainer(**regression(seed=1)) as trainer:
        for _ in range(2):
            with pytest.raises(ArgumentError, match=r"its seed is 0, and not 1.*trainer\.load"):
                trainer.fit(1, run_dir=tmp_path)
        trainer.load(tmp_path / "last.pt")
        assert len(trainer.fit(2, run_dir=tmp_path)) == 2
    assert_same(fit(tmp_path, 3, seed=None)[2], at_rates([0.05] * 12), 1e-6)


def test_a_folder_that_began_with_other_weights_is_refused(tmp_path):
    def make_model(config):
        torch.manual_seed(config["init_seed"])
        return nn.Sequential(nn.Linear(4, 1), nn.Dropout(config["dropout"]))

    def run(epochs, **config):
        return fit(tmp_path, epochs, model_creator=make_model, config=config)[0]

    run(1, init_seed=1, dropout=0.0)
    with pytest.raises(ArgumentError, match="began with other weights than `init_seed` now gives"):
        run(1, init_seed=2, dropout=0.0)
    assert len(run(2, init_seed=1, dropout=0.5)) == 2


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda _: DataLoader(TensorDataset(*points(64)), 4),
        lambda _: DataLoader(batches_of(points(64), 4), None),
    ],
)
def test_a_batch_that_has_grown_with_the_workers_needs_a_load(tmp_path, make_loader):
    parts = regression(data_creator=make_loader, scheduler_creator=cosine)
    parts |= {"config": {"lr": 0.05}, "scheduler_step_freq": "batch"}
    with TorchTrainer(**parts) as first:
        first.fit(1, run_dir=tmp_path)
    with TorchTrainer(**parts, **TWO) as trainer:
        with pytest.raises(ArgumentError, match=r"had 1 worker\(s\), and 2 make another global"):
            trainer.fit(4, run_dir=tmp_path)
        trainer.load(tmp_path / "last.pt")
        assert lr_of(trainer) == pytest.approx(0.025 * (1 + 0.5**0.5))
        trainer.fit(4, run_dir=tmp_path)
        assert lr_of(trainer) == pytest.approx(0, abs=1e-12)


def test_more_workers_with_the_same_global_batch_are_the_same_run(tmp_path):
    fit(tmp_path, 1)
    assert_same(fit(tmp_path, 2, **TWO)[2], at_rates([0.05] * 8), 1e-6)


class Files(Dataset):
    """Has only names, in a folder that differs each time, and a cache."""

    def __init__(self, numbers):
        folder = f"/data/{random.Random().random()}"
        self.paths, self.cache = [f"{folder}/{n}.png" for n in numbers], [None] * len(numbers)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        number = int(self.paths[index].rpartition("/")[2].removesuffix(".png"))
        self.cache[index] = tuple(each[number] for each in points(200))
        return self.cache[index]


def in_a_table(numbers, size):
    class Table(Dataset):
        def __init__(self):
            import pandas as pd

            self.frame = pd.DataFrame(torch.cat(points(200), 1).numpy()).iloc[numbers]

        def __len__(self):
            return len(self.frame)

        def __getitem__(self, index):
            return torch.tensor(self.frame.iloc[index].to_numpy()).split(4)

    return DataLoader(Table(), size)


SIDES = {
    "subset": lambda side, size: DataLoader(Subset(TensorDataset(*points(200)), side), size),
    "tensors": lambda side, size: DataLoader(TensorDataset(*(t[side] for t in points(200))), size),
    "sampler": lambda side, size: DataLoader(
        TensorDataset(*points(200)), size, sampler=SubsetRandomSampler(side)
    ),
    "files": lambda side, size: DataLoader(Files(side), size),
    "table": in_a_table,
}


def split_by(make_side, seed):
    def make_loaders(config):
        order = np.random.default_rng(seed).permutation(200).tolist()
        return tuple(make_side(side, config[BATCH_SIZE]) for side in (order[:100], order[100:]))

    return {"data_creator": make_loaders, "config": {BATCH_SIZE: 50}}


@pytest.mark.parametrize("kind", SIDES)
def test_a_folder_with_another_split_is_refused(tmp_path, kind):
    fit(tmp_path, 1, **split_by(SIDES[kind], 1))
    with TorchTrainer(**regression(**split_by(SIDES[kind], 2))) as trainer:
        with pytest.raises(ArgumentError, match="other data, or another split"):
            trainer.fit(2, run_dir=tmp_path)
        assert_same(weights(trainer), built(linear).state_dict())
        trainer.load(tmp_path / "last.pt")
    assert len(fit(tmp_path, 2, **split_by(SIDES[kind], 1))[0]) == 2


def test_a_split_without_a_seed_is_refused_by_a_load_too(tmp_path):
    more = split_by(SIDES["subset"], None)
    fit(tmp_path, 1, **more)
    with TorchTrainer(**regression(**more)) as trainer:
        with pytest.raises(CheckpointError, match="fixed seed"):
            trainer.fit(2, run_dir=tmp_path)
        with pytest.raises(CheckpointError, match="fixed seed"):
            trainer.load(tmp_path / "last.pt")


def test_a_folder_with_more_data_is_refused(tmp_path):
    fit(tmp_path, 1)
    with pytest.raises(ArgumentError, match="its training data was other data"):
        fit(tmp_path, 2, n=40)


def test_a_split_from_the_global_generator_and_other_rounding_are_the_same_data(tmp_path):
    def make_loaders(config):
        data = TensorDataset(*(each * config["scale"] for each in points()))
        return tuple(DataLoader(side, config[BATCH_SIZE]) for side in random_split(data, [24, 8]))

    for epochs, scale in (1, 1.0), (2, 1 + 2e-7):
        more = {"data_creator": make_loaders, "config": {"scale": scale}, "seed": None}
        assert len(fit(tmp_path, epochs, **more)[0]) == epochs
