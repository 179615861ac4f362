"""What samplers and data sets change in themselves is saved, so a resumed run keeps its order."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from distrain import BATCH_SIZE, TorchTrainer, TrainingOperator
from tests.defaults.support import (
    batches_of,
    by_hand,
    linear,
    mse,
    points,
    regression,
    same_update,
    weights,
)
from tests.parts import assert_same


class OwnGenerator:
    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)

    def __iter__(self):
        return iter(self.rng.permutation(32).tolist())

    def __len__(self):
        return 32


class CountsPasses(OwnGenerator):
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        yield from random.Random(self.passes).sample(range(32), 32)


class ShufflesInPlace:
    def __init__(self):
        self.batches = [list(range(start, start + 8)) for start in range(0, 32, 8)]
        self.dice = random.Random(1)

    def __iter__(self):
        self.dice.shuffle(self.batches)
        return iter(self.batches)


class Passes(IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return (
            TensorDataset(*points())[i] for i in random.Random(self.passes).sample(range(32), 32)
        )


class OwnBatches:
    def __init__(self):
        self.samples, self.rng = points(), np.random.RandomState(0)

    def __iter__(self):
        for rows in self.rng.permutation(32).reshape(4, 8):
            yield [tensor[rows] for tensor in self.samples]


class LoadsLate:
    def __init__(self):
        self.num_loaded, self.batches = 0, None

    def __iter__(self):
        if not self.num_loaded:
            self.num_loaded, self.batches = 4, batches_of(points())
        return iter(self.batches)


LOADERS = {
    "cache": LoadsLate,
    "generator": lambda: DataLoader(TensorDataset(*points()), 8, sampler=OwnGenerator()),
    "counter": lambda: DataLoader(TensorDataset(*points()), 8, sampler=CountsPasses()),
    "in place": lambda: DataLoader(TensorDataset(*points()), batch_sampler=ShufflesInPlace()),
    "stream": lambda: DataLoader(Passes(), 8),
    "own batches": OwnBatches,
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_sampler_that_changes_itself_resumes_in_the_order_of_a_plain_loop(tmp_path, name):
    loader, parts = LOADERS[name](), regression(data_creator=lambda config: LOADERS[name]())
    wanted = by_hand(linear, [batch for _ in range(4) for batch in loader], mse)
    with TorchTrainer(**parts) as first, TorchTrainer(**parts) as resumed:
        paths = [first.save(tmp_path / "start.pt")]
        first.train(), first.train()
        paths.append(first.save(tmp_path / "between.pt"))
        first.train(2)
        paths.append(first.save(tmp_path / "within.pt"))
        first.reconfigure({"momentum": 0.0})
        first.train(), first.train()
        same_update(linear, wanted, weights(first), 1e-5)
        for path in reversed(paths):
            resumed.load(path)
            while resumed.train()["epoch"] < 4:
                pass
            assert_same(weights(resumed), weights(first))


def test_a_sampler_that_nobody_has_seeded_resumes_too():
    def make_loader(config):
        return DataLoader(TensorDataset(*points()), 8, sampler=OwnGenerator(seed=None))

    parts = regression(data_creator=make_loader)
    with TorchTrainer(**parts) as first, TorchTrainer(**parts) as resumed:
        first.train(2)
        resumed.load_state_dict(first.state_dict())
        for trainer in (first, resumed):
            trainer.train(), trainer.train()
        assert_same(weights(resumed), weights(first))


class Recording(TrainingOperator):
    def setup(self, config):
        self.seen = []

    def train_batch(self, batch, batch_info):
        self.seen += batch[1].flatten().tolist()
        return super().train_batch(batch, batch_info)


def seen(trainer):
    return trainer.apply_all_operators(lambda operator: operator.seen)[0]


class ByEpoch(Dataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.ones(4), torch.tensor([float(self.epoch)])


class StreamByEpoch(IterableDataset, ByEpoch):
    def __iter__(self):
        return (ByEpoch.__getitem__(self, index) for index in range(4))


class OwnIteration(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize(
    ("kind", "make_data"),
    [
        (DataLoader, ByEpoch),
        (DataLoader, lambda: Subset(ByEpoch(), range(4))),
        (DataLoader, StreamByEpoch),
        (OwnIteration, ByEpoch),
    ],
)
def test_set_epoch_reaches_persistent_loader_processes(kind, make_data):
    parts = regression(
        data_creator=lambda config: kind(make_data(), 2, num_workers=1, persistent_workers=True),
        training_operator_cls=Recording,
    )
    with TorchTrainer(**parts) as whole, TorchTrainer(**parts) as resumed:
        whole.train()
        resumed.load_state_dict(whole.state_dict())
        for _ in range(2):
            whole.train(), resumed.train()
        assert [seen(whole)[::4], seen(resumed)[::4]] == [[0, 1, 2], [1, 2]]


@pytest.mark.parametrize("is_ready_made", [False, True])
def test_whole_batches_of_another_size_go_on_at_the_same_sample(is_ready_made):
    def make_loader(config):
        if is_ready_made:
            return batches_of(points(), config[BATCH_SIZE])
        rows = [part.tolist() for part in torch.arange(32).split(config[BATCH_SIZE])]
        return DataLoader(TensorDataset(*points()), batch_sampler=rows)

    parts = regression(data_creator=make_loader, training_operator_cls=Recording)
    with TorchTrainer(**parts) as trainer:
        trainer.train(1)
        trainer.reconfigure({BATCH_SIZE: 6})
        assert trainer.train()["num_samples"] == 24
        assert seen(trainer)[-24:] == points()[1].flatten().tolist()[8:]
