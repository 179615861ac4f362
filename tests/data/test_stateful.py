"""Streams that resume by their own state."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, default_collate

from distrain import BATCH_SIZE, TrainingOperator
from tests.parts import PlainLoop, assert_same, assert_trained_like, dataset


class Restarting(IterableDataset):
    """It stays at its end, and starts over unless a state has just been loaded."""

    def __init__(self, samples):
        self.samples, self.index, self.is_loaded, self.num_reads = samples, 0, False, 0

    def __iter__(self):
        self.index, self.is_loaded = self.index * self.is_loaded, False
        while self.index < len(self.samples):
            self.index, self.num_reads = self.index + 1, self.num_reads + 1
            yield self.samples[self.index - 1]

    def state_dict(self):
        return {"index": self.index}

    def load_state_dict(self, state):
        self.index, self.is_loaded = state["index"], True


class Sticky(Restarting):
    """Every pass begins at the state that was last loaded."""

    start = 0

    def __iter__(self):
        self.index, self.is_loaded = self.start, True
        return super().__iter__()

    def load_state_dict(self, state):
        self.start = state["index"]


class Window(Restarting):
    """Each epoch takes the next 48 samples of an endless stream."""

    def __iter__(self):
        for _ in range(48 - self.index % 48):
            self.index, self.num_reads = self.index + 1, self.num_reads + 1
            yield self.samples[(self.index - 1) % len(self.samples)]


class Lagging(Restarting):
    def state_dict(self):
        return {"index": max(self.index - 1, 0)}


class Counting(TrainingOperator):
    def num_reads(self):
        return getattr(self.train_loader, "dataset", self.train_loader).num_reads


def samples_of(kind):
    return lambda config: DataLoader(kind(list(dataset(101))), config[BATCH_SIZE])


def batches_of(config):
    return Restarting(list(DataLoader(dataset(96), config[BATCH_SIZE])))


def split_by_rank(config):
    own = list(dataset(101))[: 30 if dist.get_rank() else None]
    return DataLoader(Restarting(own), config[BATCH_SIZE])


def batches_split_by_rank(config):
    return Restarting([default_collate(batch) for batch in batched(split_by_rank(config).dataset)])


def batched(samples):
    samples = iter(samples)
    return iter(lambda: list(itertools.islice(samples, 6)), [])


def train_to(trainer, step):
    while left := step - trainer.state_dict()["position"]["global_step"]:
        trainer.train(left)


@pytest.mark.filterwarnings("error:After load_state_dict")
@pytest.mark.parametrize(
    ("creator", "keywords", "per_step"),
    [
        (samples_of(Restarting), {}, 12),
        (samples_of(Sticky), {}, 12),
        (samples_of(Window), {}, 12),
        (batches_of, {}, 1),
        (samples_of(Restarting), {"num_workers": 2}, 12),
        (batches_of, {"num_workers": 2}, 2),
        (split_by_rank, {"num_workers": 2, "add_dist_sampler": False}, 6),
        (batches_split_by_rank, {"num_workers": 2, "add_dist_sampler": False}, 1),
    ],
)
def test_a_resume_reads_nothing_again(make_trainer, tmp_path, creator, keywords, per_step):
    keywords = keywords | {"data_creator": creator, "training_operator_cls": Counting}
    unbroken = make_trainer(**keywords)
    for step in (3, 4, 7, 8, 9, 15, 17):
        train_to(unbroken, step)
        unbroken.save(tmp_path / f"{step}.pt")
    train_to(unbroken, 22)
    resumed = make_trainer(**keywords)
    for step in (7, 17, 3, 9, 8, 15, 4):
        resumed.load(tmp_path / f"{step}.pt")
        before = resumed.apply_all_operators(Counting.num_reads)[0]
        resumed.train(1)
        assert resumed.apply_all_operators(Counting.num_reads)[0] - before <= 4 * per_step
        train_to(resumed, 22)
        assert_same(resumed.state_dict()["models"], unbroken.state_dict()["models"])


@pytest.mark.parametrize("kind", [Restarting, Sticky, Window])
def test_the_epochs_are_those_of_a_plain_loop(make_trainer, kind):
    trainer, plain = make_trainer(data_creator=samples_of(kind)), PlainLoop()
    loader = samples_of(kind)({BATCH_SIZE: 12})
    trainer.predict([torch.zeros(1, 8)])  # which looks at the first training batch
    for _ in range(3):
        trainer.train()
        plain.train(loader)
    assert_trained_like(trainer, plain.model)


def test_a_state_that_does_not_work_is_noticed(make_trainer):
    unbroken, resumed = (make_trainer(data_creator=samples_of(Lagging)) for _ in range(2))
    unbroken.train(3)
    resumed.load_state_dict(unbroken.state_dict())
    unbroken.train()
    with pytest.warns(UserWarning, match="Lagging does not go on with the batch that was next"):
        resumed.train()
    assert_same(resumed.state_dict()["models"], unbroken.state_dict()["models"])


class Endless(Restarting):
    def __iter__(self):
        while True:
            self.index += 1
            yield self.samples[(self.index - 1) % len(self.samples)]


class ThreeSteps(TrainingOperator):
    def train_epoch(self, iterator, info):
        return [self.train_batch(batch, {}) for batch in itertools.islice(iterator, 3)][-1]


class Rotating(Restarting):
    """Ready-made batches, which begin one later in each epoch."""

    drop_last, turn = True, 0

    def __iter__(self):
        while self.index < len(self.samples):
            self.index += 1
            yield self.samples[(self.index + self.turn) % len(self.samples)]
        self.index, self.turn = 0, self.turn + 1

    def state_dict(self):
        return {"index": self.index, "turn": self.turn}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize(
    "keywords",
    [
        {"data_creator": samples_of(Endless), "training_operator_cls": ThreeSteps},
        {"data_creator": lambda _: Rotating(list(DataLoader(dataset(60), 12))), "num_workers": 2},
    ],
)
def test_it_resumes_after_an_epoch_that_left_batches_over(make_trainer, keywords):
    unbroken, resumed = (make_trainer(**keywords) for _ in range(2))
    unbroken.train()
    resumed.load_state_dict(unbroken.state_dict())
    for trainer in (unbroken, resumed):
        trainer.train(), trainer.train()
    assert_same(resumed.state_dict()["models"], unbroken.state_dict()["models"])


@pytest.mark.parametrize("kind", [Restarting, Sticky])
def test_a_source_that_starts_over_does_so_after_an_unfinished_epoch(make_trainer, kind):
    trainer = make_trainer(data_creator=samples_of(kind), training_operator_cls=ThreeSteps)
    plain, loader = PlainLoop(), samples_of(kind)({BATCH_SIZE: 12})
    for _ in range(3):
        trainer.train()
        plain.train(itertools.islice(loader, 3))
    assert_trained_like(trainer, plain.model)
