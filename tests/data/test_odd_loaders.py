"""Loaders that split, share or refill their data by themselves."""

import contextlib
import os
import random
import types

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
)

from distrain import ArgumentError
from tests.data.parts import Notes
from tests.data.test_loaders import ALL, Stream, flat, global_batches


class Files(Dataset):
    def __init__(self, names):
        self.paths = [f"/scratch/{os.getpid()}/{name}.png" for name in names]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return int(os.path.basename(self.paths[index]).removesuffix(".png"))


@pytest.mark.parametrize(
    ("make_loader", "is_split", "message"),
    [
        (lambda _: DataLoader(Files(ALL), 2), False, None),
        (lambda _: DataLoader(Subset(Files(ALL), random.sample(ALL, 20)), 2), False, None),
        (lambda _: DataLoader(Files(random.Random().sample(ALL, 23)), 2), False, "other samples"),
        (
            lambda _: DataLoader(Subset(ALL, random.Random().sample(ALL, 20)), 2),
            False,
            "other samples",
        ),
        (lambda _: DataLoader(torch.arange(9) + dist.get_rank(), 2), False, "other samples"),
        (lambda _: DataLoader(torch.arange(9) + dist.get_rank(), 2), True, None),
        (lambda _: DataLoader(Stream(is_shuffled=True), 2), True, "same batches"),
    ],
)
def test_data_that_is_split_twice_or_not_at_all_is_refused(
    make_trainer, make_loader, is_split, message
):
    with pytest.raises(ArgumentError, match=message) if message else contextlib.nullcontext():
        make_trainer(
            data_creator=make_loader,
            training_operator_cls=Notes,
            add_dist_sampler=not is_split,
            num_workers=2,
        ).train()


def test_validation_leaves_the_epoch_of_a_shared_data_set_alone(make_trainer):
    class ByEpoch(list):
        def set_epoch(self, epoch):
            self[:] = [epoch] * 6

    class Validates(Notes):
        def validate_batch(self, batch, batch_info):
            pass

    samples = ByEpoch([0] * 6)
    trainer = make_trainer(
        data_creator=lambda _: (DataLoader(samples, 2), DataLoader(samples, 2)),
        training_operator_cls=Validates,
    )
    trainer.train(), trainer.train(num_steps=1), trainer.validate()
    assert flat(global_batches(trainer)) == [1] * 4


class Refilling:
    """Starts over in __iter__, and yields the same tensor each time."""

    def __iter__(self):
        self.batch = torch.tensor([-2, -1])
        return self

    def __next__(self):
        if self.batch[0] == 8:
            raise StopIteration
        return self.batch.add_(2)


@pytest.mark.parametrize("num_workers", [1, 2])
def test_a_loader_may_be_its_own_iterator_and_refill_its_batch(make_trainer, num_workers):
    trainer = make_trainer(
        data_creator=lambda _: [Refilling(), Refilling()],
        training_operator_cls=Notes,
        num_workers=num_workers,
    )
    assert flat(global_batches(trainer)) == flat(global_batches(trainer)) == list(range(10))


def test_a_stream_of_objects_that_splits_itself_is_not_split_again(make_trainer):
    class Own(IterableDataset):
        def __iter__(self):
            return (types.SimpleNamespace(index=i) for i in range(dist.get_rank(), 16, 2))

    trainer = make_trainer(
        data_creator=lambda _: DataLoader(Own(), 2, collate_fn=lambda own: [s.index for s in own]),
        training_operator_cls=Notes,
        num_workers=2,
    )
    with pytest.raises(ArgumentError, match="add_dist_sampler=False"):
        trainer.train()
