"""The samples, their order and the random draws are those that the user's code means."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, SequentialSampler

from distrain import BATCH_SIZE, TrainingOperator
from tests.parts import assert_same, assert_trained_like, dataset, model_creator, weights_by_rank
from tests.reports.support import SIZE, batches, by_hand, cross_entropy, task


class Recording(TrainingOperator):
    def train_batch(self, batch, batch_info):
        self.__dict__.setdefault("seen", []).append(batch[0])
        return super().train_batch(batch, batch_info)


def test_epochs_may_grow_and_shrink(make_trainer):
    class Curriculum:
        """Its length is always that of the epoch before."""

        def __init__(self):
            self.epoch, self.length = 0, 2

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return self.length

        def __iter__(self):
            self.length = (3, 4, 1)[self.epoch]
            return iter(torch.arange(12 * self.length).view(-1, 12).tolist())

    trainer = make_trainer(
        data_creator=lambda config: DataLoader(dataset(SIZE), batch_sampler=Curriculum()),
        accumulate_batches=2,
    )
    trainer.fit(3)
    (first, second), whole = batches(size=24), batches()
    plain = by_hand(model_creator, [first, whole[2], first, second, whole[0]])
    assert_trained_like(trainer, plain)


def test_a_batch_sampler_may_index_the_data_set_with_lists(make_trainer):
    def by_lists(config):
        lists = BatchSampler(SequentialSampler(range(SIZE)), config[BATCH_SIZE], drop_last=False)
        return DataLoader(dataset(SIZE), sampler=lists, batch_size=None)

    trainer = make_trainer(data_creator=by_lists, num_workers=2)
    assert trainer.train()["num_samples"] == SIZE
    assert_trained_like(trainer, by_hand(model_creator))


def test_validation_does_not_move_the_draws_of_training(make_trainer):
    class LayerDrop(nn.Sequential):
        def forward(self, x):
            is_dropped = np.random.rand() + random.random() + torch.rand(()) < 1.5
            return self[1](x if is_dropped and self.training else self[0](x))

    keywords = task(
        model_creator=lambda config: LayerDrop(nn.Linear(8, 8), nn.Linear(8, 3)),
        config={"shuffle": True},
    )
    validated, unbroken = make_trainer(**keywords), make_trainer(**keywords)
    validated.fit(2, validate_every=1)
    unbroken.train()
    unbroken.train()
    assert_same(weights_by_rank(validated), weights_by_rank(unbroken))


def test_a_seed_in_the_users_code_does_not_repeat_the_order(make_trainer):
    class Seeding(Recording):
        def validate(self, val_iterator, info):
            torch.manual_seed(0)
            np.random.seed(0)
            return super().validate(val_iterator, info)

    trainer = make_trainer(**task(training_operator_cls=Seeding, config={"shuffle": True}))
    trainer.fit(3)
    (seen,) = trainer.apply_all_operators(lambda operator: torch.cat(operator.seen)[:, 0])
    assert len({tuple(epoch.tolist()) for epoch in seen.view(3, SIZE)}) == 3


def test_loader_processes_augment_anew_in_each_epoch(make_trainer):
    class Noise(Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            draws = torch.distributions.Normal(0.0, 1.0).sample([6]).tolist()
            return torch.tensor([*draws, np.random.rand(), random.random()]), 0

    trainer = make_trainer(
        data_creator=lambda config: DataLoader(Noise(), 2, num_workers=2),
        training_operator_cls=Recording,
    )
    trainer.fit(2)
    (seen,) = trainer.apply_all_operators(lambda operator: torch.cat(operator.seen))
    assert len(seen.unique()) == 2 * 8 * 8


def test_validation_with_drop_last_scores_the_same_samples_on_two_workers(make_trainer):
    def dropping(config):
        return [DataLoader(dataset(31), config[BATCH_SIZE], drop_last=True) for _ in range(2)]

    result = make_trainer(data_creator=dropping, num_workers=2).validate()
    loss = cross_entropy(by_hand(model_creator, []), dataset(31)[:24])
    assert (result["num_samples"], result["val_loss"]) == (24, pytest.approx(loss.item()))


def test_workers_compute_under_the_flags_that_the_script_has_set(make_trainer):
    def flags(operator=None):
        return (
            torch.get_default_dtype(),
            torch.get_float32_matmul_precision(),
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.cudnn.allow_tf32,
        )

    def set_flags(dtype, precision, is_deterministic, allows_tf32):
        torch.set_default_dtype(dtype)
        torch.set_float32_matmul_precision(precision)
        torch.use_deterministic_algorithms(is_deterministic)
        torch.backends.cudnn.allow_tf32 = allows_tf32

    before, chosen = flags(), (torch.float64, "high", True, False)
    set_flags(*chosen)
    try:
        trainer = make_trainer(**task(num_workers=2))
        trainer.train()
        assert trainer.apply_all_operators(flags) == [chosen] * 2
        assert_trained_like(trainer, by_hand(model_creator), atol=1e-12)
    finally:
        set_flags(*before)
