"""What reading a loader may load, hold in memory and start."""

import os
import time
import tracemalloc
import weakref

import pytest
import torch
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    get_worker_info,
)

from distrain.data import order
from tests.data.parts import Notes
from tests.data.test_loaders import ALL, flat, global_batches
from tests.parts import data_creator


def test_resuming_does_not_load_the_samples_that_it_skips(make_trainer):
    loaded = []

    class Logged(list):
        def __getitem__(self, index):
            loaded.append(index)
            return index

    keywords = {
        "data_creator": lambda _: DataLoader(Logged(ALL), 5),
        "training_operator_cls": Notes,
    }
    first, second = make_trainer(**keywords), make_trainer(**keywords)
    first.train(num_steps=3)
    second.load_state_dict(first.state_dict())
    second.train()
    assert loaded == ALL


def test_one_worker_creates_the_data_before_the_others(make_trainer, tmp_path):
    def download(config):
        if not (tmp_path / "done").exists():
            (tmp_path / f"downloaded by {os.getpid()}").touch()
            time.sleep(0.3)
            (tmp_path / "done").touch()
        return data_creator(config)

    make_trainer(data_creator=download, num_workers=3)
    assert len(list(tmp_path.glob("downloaded*"))) == 1


def test_a_huge_shuffle_is_a_permutation_that_can_start_anywhere():
    size = 2**20 + 3
    sampler = RandomSampler(range(size))
    shuffled = torch.tensor(list(order.indices(sampler, seed=1, epoch=0, start=0)))
    assert torch.equal(shuffled.sort().values, torch.arange(size))
    assert list(order.indices(sampler, 1, 0, size - 5)) == shuffled[-5:].tolist()
    assert list(order.indices(sampler, 1, 1, size - 5)) != shuffled[-5:].tolist()
    pairs = torch.stack([torch.arange(size - 1), shuffled[:-1], shuffled[1:]]).double()
    assert (torch.corrcoef(pairs) - torch.eye(3)).abs().max() < 0.01


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_order_of_100_million_samples_takes_little_memory(make_trainer, shuffle):
    trainer = make_trainer(
        data_creator=lambda _: DataLoader(range(10**8), 50, shuffle=shuffle),
        training_operator_cls=Notes,
    )
    state = trainer.state_dict()
    tracemalloc.start()
    try:
        first = flat(global_batches(trainer, num_steps=4))
        trainer.load_state_dict(state | {"position": state["position"] | {"sample": 10**8 - 70}})
        last = flat(global_batches(trainer))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(set(first + last)) == 270 and (max(first) > 10**7) == shuffle
    assert peak < 2 * 2**20


@pytest.mark.parametrize("is_in_a_loader", [False, True])
def test_a_stream_is_never_held_in_memory(make_trainer, is_in_a_loader):
    class Counted(IterableDataset):
        most_alive = 0

        def __iter__(self):
            alive = weakref.WeakSet()
            for _ in range(300):
                alive.add(item := torch.zeros(1))
                self.most_alive = max(self.most_alive, len(alive))
                yield item

    trainer = make_trainer(
        data_creator=lambda _: DataLoader(Counted(), 2) if is_in_a_loader else Counted(),
        training_operator_cls=Notes,
        num_workers=2,
    )
    assert trainer.train()["num_samples"] == 300
    found = trainer.apply_all_operators(
        lambda o: getattr(o.train_loader, "dataset", o.train_loader).most_alive
    )
    assert 0 < max(found) <= 12


def test_worker_init_fn_and_persistent_workers_are_kept(make_trainer):
    class WhoLoads(list):
        def __getitem__(self, index):
            return os.getpid() * self.sign

    def start(worker_id):
        get_worker_info().dataset.sign = -1

    trainer = make_trainer(
        data_creator=lambda _: DataLoader(
            WhoLoads(ALL), 4, num_workers=1, worker_init_fn=start, persistent_workers=True
        ),
        training_operator_cls=Notes,
        num_workers=2,
    )
    first, second = (set(flat(global_batches(trainer))) for _ in range(2))
    assert first == second and len(first) == 2 and max(first) < 0
