"""Whatever the loader, each sample is used once an epoch."""

import collections
import dataclasses
import os
import random
import time
import tracemalloc
import types
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

from distrain import BATCH_SIZE, ArgumentError, TrainingOperator
from distrain.replica.data import order
from distrain.replica.data.batches import count_samples, move
from tests.parts import SYNCS, PlainLoop, assert_trained_like, data_creator, dataset


class Notes(TrainingOperator):
    """Reports the samples that count, by batch."""

    def train_epoch(self, iterator, info):
        self.seen = []
        return super().train_epoch(iterator, info)

    def train_batch(self, batch, batch_info):
        is_own = self._distrain_stepper.num_samples > 0
        self.seen.append(torch.as_tensor(batch).tolist() if is_own else [])


def global_batches(trainer, num_steps=None):
    result = trainer.train(num_steps)
    by_rank = trainer.apply_all_operators(lambda operator: operator.seen)
    batches = [[s for share in shares for s in share] for shares in zip(*by_rank, strict=True)]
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
# These make their own batches, which are dealt out whole.
DEALT = {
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


@pytest.mark.parametrize("name", DEALT)
def test_ready_made_batches_are_dealt_out_once(make_trainer, name):
    keywords = {"data_creator": lambda _: DEALT[name](), "training_operator_cls": Notes}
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
        shares = zip(*(BatchSampler(sampler, 4, False) for sampler in samplers), strict=True)
        first = global_batches(trainer, num_steps=1)
        trainer.load_state_dict(trainer.state_dict())
        assert first + global_batches(trainer) == [a + b for a, b in shares]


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


def test_a_length_that_the_creator_writes_is_the_same_on_uneven_shares(make_trainer):
    def make_data(config):
        loader, _ = data_creator(config)
        config["T_max"] = len(loader)
        return loader

    trainer = make_trainer(
        data_creator=make_data,
        scheduler_creator=torch.optim.lr_scheduler.CosineAnnealingLR,
        scheduler_step_freq="batch",
        config={BATCH_SIZE: 21},
        num_workers=2,
    )
    trainer.train()
    assert_trained_like(trainer, trainer.get_model(), atol=0)


def record_warnings():
    warnings.resetwarnings()
    warnings.shown = []
    warnings.showwarning = lambda message, *_: warnings.shown.append(str(message))


class Files(Dataset):
    def __init__(self, names):
        self.paths = [f"/scratch/{os.getpid()}/{name}.png" for name in names]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return index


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
        (lambda _: DataLoader(Stream(is_shuffled=True), 2), True, "same first batch"),
    ],
)
def test_data_that_seems_to_be_split_twice_or_not_at_all_gets_a_warning(
    make_trainer, make_loader, is_split, message
):
    trainer = make_trainer(
        data_creator=make_loader,
        training_operator_cls=Notes,
        initialization_hook=record_warnings,
        add_dist_sampler=not is_split,
        num_workers=2,
    )
    trainer.train()
    shown = [
        text for text in trainer.apply_all_workers(lambda: warnings.shown)[0] if "worker" in text
    ]
    assert [message in text for text in shown] == ([True] if message else [])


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
