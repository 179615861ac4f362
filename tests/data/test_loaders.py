"""Whatever the loader, each sample is used once an epoch."""

import collections
import dataclasses
import random

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

from distrain import BATCH_SIZE, ArgumentError, TrainingOperator
from distrain.data.batches import count_samples, move
from tests.data.parts import Notes
from tests.parts import SYNCS, PlainLoop, assert_trained_like, data_creator, dataset


def global_batches(trainer, num_steps=None):
    result = trainer.train(num_steps)
    by_rank = trainer.apply_all_operators(lambda operator: operator.seen)
    batches = [[s for part in parts for s in part] for parts in zip(*by_rank, strict=True)]
    assert (result["batch_count"], result["num_samples"]) == (len(batches), len(flat(batches)))
    return batches


def flat(batches):
    return [sample for batch in batches for sample in batch]


class Stream(IterableDataset):
    def __init__(self, size=23, is_shuffled=False):
        self.size, self.is_shuffled = size, is_shuffled

    def __iter__(self):
        samples, worker = list(range(self.size)), get_worker_info()
        if self.is_shuffled:
            random.shuffle(samples)
        return iter(samples[worker.id :: worker.num_workers] if worker else samples)


class LazySampler:
    """Draws from a global generator between two batches."""

    def __iter__(self):
        left = list(range(23))
        while left:
            yield left.pop(random.randrange(len(left)))


class Negating(DataLoader):
    def __iter__(self):
        return (-batch for batch in super().__iter__())


class Preset(DataLoader):
    def __init__(self, size):
        super().__init__(range(23), size, shuffle=True)


ALL = list(range(23))
UNEVEN = [[0], [1, 2, 3], [4, 5], list(range(6, 15)), list(range(15, 23))]
# These are cut into the same global batches whatever the number of workers.
CUT = {
    "in order": lambda b: DataLoader(ALL, b),
    "shuffled": lambda b: DataLoader(ALL, b, shuffle=True),
    "own generator": lambda b: DataLoader(ALL, b, shuffle=True, generator=torch.Generator()),
    "drop_last": lambda b: DataLoader(ALL, b, shuffle=True, drop_last=True),
    "weighted": lambda b: DataLoader(ALL, b, sampler=WeightedRandomSampler([0, 1] * 11, 17)),
    "subset": lambda b: DataLoader(ALL, b, sampler=SubsetRandomSampler(ALL[5:])),
    "lazy sampler": lambda b: DataLoader(ALL, b, sampler=LazySampler()),
    "stock batch_sampler": lambda b: DataLoader(
        ALL, batch_sampler=BatchSampler(RandomSampler(ALL), b, False)
    ),
    "batches as indices": lambda b: DataLoader(
        torch.arange(23), None, sampler=BatchSampler(RandomSampler(ALL), b, False)
    ),
    "collate_fn": lambda b: DataLoader(
        ALL, b, collate_fn=lambda samples: torch.tensor(samples) * 2
    ),
    "processes": lambda b: DataLoader(ALL, b, shuffle=True, num_workers=2, persistent_workers=True),
    "subclass": Preset,
    "stream": lambda b: DataLoader(Stream(), b),
    "shuffled stream": lambda b: DataLoader(Stream(is_shuffled=True), b, drop_last=True),
    "stream in processes": lambda b: DataLoader(Stream(), b, num_workers=2),
}
# These make their own batches, which go to the ranks whole, round-robin.
ROUND_ROBIN = {
    "batch_sampler": lambda: DataLoader(ALL, batch_sampler=UNEVEN),
    "batch_size=None": lambda: DataLoader(
        [torch.tensor(batch) for batch in UNEVEN], None, shuffle=True
    ),
    "list": lambda: [torch.tensor(batch) for batch in UNEVEN],
    "own __iter__": lambda: Negating([-sample for sample in ALL], 3, shuffle=True),
}


@pytest.mark.parametrize("name", CUT)
def test_three_workers_see_the_global_batches_of_one(make_trainer, name):
    one, three = (
        make_trainer(
            data_creator=lambda config: CUT[name](config[BATCH_SIZE]),
            training_operator_cls=Notes,
            config={BATCH_SIZE: 7},
            num_workers=num_workers,
        )
        for num_workers in (1, 3)
    )
    plain = [batch.tolist() for batch in CUT[name](7)]
    for _ in range(2):
        expected = global_batches(one)
        assert list(map(len, expected)) == list(map(len, plain))
        first = global_batches(three, num_steps=1)
        three.load_state_dict(three.state_dict())
        assert first + global_batches(three) == expected
    if name == "weighted":
        assert all(sample % 2 for sample in flat(expected))
    elif name in ("drop_last", "shuffled stream"):
        assert len(set(flat(expected))) == 21
    else:
        assert sorted(flat(expected)) == sorted(flat(plain))


@pytest.mark.parametrize("name", ROUND_ROBIN)
def test_ready_made_batches_go_round_robin_once(make_trainer, name):
    keywords = {"data_creator": lambda _: ROUND_ROBIN[name](), "training_operator_cls": Notes}
    one, two = make_trainer(**keywords), make_trainer(num_workers=2, **keywords)
    first = global_batches(two, num_steps=1)
    three = make_trainer(num_workers=3, **keywords)
    three.load_state_dict(two.state_dict())
    expected = flat(global_batches(one))
    assert sorted(expected) == ALL
    assert flat(first + global_batches(two)) == flat(first + global_batches(three)) == expected


def test_shuffling_gives_a_new_order_each_epoch_and_no_shuffling_the_datas_own(make_trainer):
    shuffled, ordered = (
        make_trainer(data_creator=lambda _, n=name: CUT[n](5), training_operator_cls=Notes)
        for name in ("shuffled", "in order")
    )
    assert len({tuple(flat(global_batches(shuffled))) for _ in range(3)} - {tuple(ALL)}) == 3
    assert flat(global_batches(ordered)) == flat(global_batches(ordered)) == ALL


def test_a_loaders_batch_size_is_per_worker(make_trainer):
    trainer = make_trainer(
        data_creator=lambda _: DataLoader(ALL, 5), training_operator_cls=Notes, num_workers=2
    )
    assert global_batches(trainer) == [ALL[:10], ALL[10:20], ALL[20:]]


def test_a_users_distributed_sampler_is_not_split_again(make_trainer):
    trainer = make_trainer(
        data_creator=lambda _: DataLoader(range(24), 4, sampler=DistributedSampler(range(24))),
        training_operator_cls=Notes,
        num_workers=2,
    )
    for epoch in range(2):
        samplers = [DistributedSampler(range(24), 2, rank) for rank in range(2)]
        for sampler in samplers:
            sampler.set_epoch(epoch)
        parts = zip(*(BatchSampler(sampler, 4, False) for sampler in samplers), strict=True)
        first = global_batches(trainer, num_steps=1)
        trainer.load_state_dict(trainer.state_dict())
        assert first + global_batches(trainer) == [a + b for a, b in parts]


def own_batches(config):
    """Nine batches, of which worker 0 has two and worker 1 seven."""
    batches = list(data_creator({})[0])
    own = batches[2:] if dist.get_rank() else batches[:2]
    return own, own


@pytest.mark.parametrize("sync", SYNCS)
def test_loaders_that_split_themselves_may_end_unevenly(make_trainer, sync):
    trainer = make_trainer(
        data_creator=own_batches, add_dist_sampler=False, num_workers=2, **SYNCS[sync]
    )
    batches, plain = list(data_creator({})[0]), PlainLoop()
    joined = [map(torch.cat, zip(batches[i], batches[i + 2], strict=True)) for i in range(2)]
    plain.train(joined + batches[4:])
    result = trainer.train(num_steps=7)
    assert (result["batch_count"], result["num_samples"]) == (7, 101)
    assert_trained_like(trainer, plain.model)
    assert trainer.validate()["num_samples"] == 101
    assert trainer.train(num_steps=1)["epoch"] == 2


def test_a_list_of_nine_batches_trains_like_their_pairs(make_trainer):
    batches = list(data_creator({})[0])
    trainer, plain = make_trainer(data_creator=lambda _: batches, num_workers=2), PlainLoop()
    trainer.train()
    plain.train(DataLoader(dataset(101), 24))
    assert_trained_like(trainer, plain.model)


@pytest.mark.parametrize(
    ("make_loader", "message"),
    [
        (own_batches, "add_dist_sampler=False"),
        (lambda _: DataLoader(ALL, 2, sampler=random.Random().sample(ALL, 23)), "another order"),
        (lambda c: Negating(ALL, c[BATCH_SIZE]), "BATCH_SIZE that 2 workers divide"),
        (lambda _: DataLoader(Stream(0), 2), "training loader that is empty"),
    ],
)
def test_a_loader_that_cannot_be_split_says_what_to_do(make_trainer, make_loader, message):
    with pytest.raises(ArgumentError, match=message):
        make_trainer(
            data_creator=make_loader,
            training_operator_cls=Notes,
            config={BATCH_SIZE: 5},
            num_workers=2,
        ).train()


@pytest.mark.parametrize(("size", "num_workers"), [(5, 2), (1, 3)])
def test_a_tiny_validation_set_scores_as_on_one_worker(make_trainer, size, num_workers):
    config = {"val_size": size, BATCH_SIZE: 4}
    expected = make_trainer(config=config).validate()
    assert expected["num_samples"] == size
    assert make_trainer(config=config, num_workers=num_workers).validate() == pytest.approx(
        expected
    )


def test_an_empty_validation_loader_is_named(make_trainer):
    with pytest.raises(ArgumentError, match="validation loader that is empty"):
        make_trainer(config={"val_size": 0}, num_workers=2).validate()


def test_a_stream_keeps_its_sample_position_when_the_batch_size_changes(make_trainer):
    trainer = make_trainer(
        data_creator=lambda c: CUT["stream"](c[BATCH_SIZE]),
        training_operator_cls=Notes,
        config={BATCH_SIZE: 7},
    )
    trainer.train(num_steps=1)
    trainer.reconfigure({BATCH_SIZE: 5})
    assert global_batches(trainer) == [ALL[7:12], ALL[12:17], ALL[17:22], ALL[22:]]


@pytest.mark.slow  # each example starts several groups of workers
@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    size=st.integers(1, 60),
    batch_size=st.integers(3, 17),
    num_workers=st.integers(1, 3),
    resumed_on=st.integers(1, 3),
    drop_last=st.booleans(),
    accumulate_batches=st.integers(1, 4),
    stop=st.integers(1, 12),
)
def test_any_split_and_any_stop_give_the_batches_and_weights_of_one_process(
    make_trainer, size, batch_size, num_workers, resumed_on, drop_last, accumulate_batches, stop
):
    assume(size >= batch_size or not drop_last)
    inputs, target = dataset(size).tensors

    class Trains(Notes):
        def train_batch(self, batch, batch_info):
            super().train_batch(batch, batch_info)
            return TrainingOperator.train_batch(self, (inputs[batch], target[batch]), batch_info)

    keywords = {
        "data_creator": lambda c: DataLoader(
            range(size), c[BATCH_SIZE], shuffle=True, drop_last=drop_last
        ),
        "training_operator_cls": Trains,
        "accumulate_batches": accumulate_batches,
        "config": {BATCH_SIZE: batch_size},
    }
    with make_trainer(**keywords) as one:
        epochs = [global_batches(one), global_batches(one)]
    plain = PlainLoop()
    for batches in epochs:
        lengths = [len(batch) for batch in DataLoader(range(size), batch_size, drop_last=drop_last)]
        assert list(map(len, batches)) == lengths and len(set(flat(batches))) == sum(lengths)
        updates = map(flat, BatchSampler(batches, accumulate_batches, drop_last=False))
        plain.train((inputs[update], target[update]) for update in updates)

    with make_trainer(num_workers=num_workers, **keywords) as stopped:
        seen, state = global_batches(stopped, num_steps=stop), stopped.state_dict()
    with make_trainer(num_workers=resumed_on, **keywords) as resumed:
        resumed.load_state_dict(state)
        for _ in range(state["epoch"], 2):
            seen += global_batches(resumed)
        assert seen == flat(epochs)
        assert_trained_like(resumed, plain.model)


Pair = collections.namedtuple("Pair", "inputs names")


@dataclasses.dataclass(frozen=True)
class Record:
    names: list
    inputs: torch.Tensor


def test_tensors_move_and_containers_keep_their_type():
    tensor, names = torch.ones(3, 2), ["a", "b", "c"]
    batch = collections.OrderedDict(
        record=Record(names, tensor), rest=[Pair(tensor, names), (tensor,)]
    )
    moved = move(batch, torch.device("meta"))
    record, (pair, single) = moved.values()
    assert [type(x) for x in (moved, record, pair, single)] == [type(batch), Record, Pair, tuple]
    assert record.inputs.is_meta and pair.inputs.is_meta and single[0].is_meta
    assert record.names == pair.names == names
    assert not batch["record"].inputs.is_meta
    assert count_samples(batch) == count_samples({"text": names}) == count_samples(names) == 3


def test_a_length_that_the_creator_writes_is_the_same_on_uneven_local_batches(make_trainer):
    def make_data(config):
        loader, _ = data_creator(config)
        config["gamma"] = 1 - 1 / len(loader)
        return loader

    trainer = make_trainer(
        data_creator=make_data,
        scheduler_creator=torch.optim.lr_scheduler.ExponentialLR,
        scheduler_step_freq="batch",
        config={BATCH_SIZE: 21},
        num_workers=2,
    )
    trainer.train()
    assert_trained_like(trainer, trainer.get_model(), atol=0)
