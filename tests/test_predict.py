"""predict, validate(data=...), and named validation sets, against one plain process."""

import os
import signal
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from distrain import BATCH_SIZE, ArgumentError, TorchTrainer, TrainingOperator
from distrain.metrics.outputs import Output, join_outputs
from distrain.runtime import prediction
from tests.parts import PARTS, assert_same, data_creator, dataset

Pair = namedtuple("Pair", "first second")


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def named_sets(config):
    train, clean = data_creator(config)
    return train, {"clean": clean, "noisy": DataLoader(dataset(23, seed=5), config[BATCH_SIZE])}


@pytest.fixture(scope="module", params=[1, 2, 3])
def trainer(request):
    keywords = {
        "num_workers": request.param,
        "launcher": "local" if request.param > 1 else "auto",
        "data_creator": named_sets,
        "config": {BATCH_SIZE: 12, "dropout": 0.3, "batch_norm": True},
    }
    with TorchTrainer(**PARTS | keywords) as trainer:
        trainer.train(num_steps=3)
        yield trainer


def outputs_of(trainer, data):
    with torch.no_grad():
        return trainer.get_model().eval()(data.tensors[0])


def loss_of(trainer, data):
    return nn.functional.cross_entropy(outputs_of(trainer, data), data.tensors[1]).item()


@pytest.mark.parametrize("size", [1001, 1])
def test_predictions_are_those_of_one_process_in_order(trainer, size):
    data = dataset(size, seed=3)
    inputs = data.tensors[0]
    loaders = [
        DataLoader(data, 7),
        DataLoader(data, 7, shuffle=True, drop_last=True),
        DataLoader(TensorDataset(inputs), 7),
        DataLoader(Stream(inputs), 7, drop_last=True),
        list(inputs.split(50)),
        lambda config: DataLoader(dataset(size, seed=3), config[BATCH_SIZE]),
    ]
    for loader in loaders:
        assert_same(trainer.predict(loader), outputs_of(trainer, data), atol=1e-6)


def test_no_sampler_shuffles_the_predictions(trainer):
    class Prefetching(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    class Own(RandomSampler):
        pass

    data = dataset(20, seed=3)
    expected = outputs_of(trainer, data)
    for loader in [
        DataLoader(data, 6, sampler=SubsetRandomSampler(range(20))),
        DataLoader(data, 6, sampler=WeightedRandomSampler([1] * 20, 30)),
        DataLoader(data, 6, sampler=DistributedSampler(data, 1, 0)),
        DataLoader(data, None, sampler=BatchSampler(RandomSampler(data), 6, drop_last=True)),
        DataLoader(data.tensors[0].split(6), None, shuffle=True),
        Prefetching(data, 6, shuffle=True, drop_last=True),
    ]:
        assert_same(trainer.predict(loader), expected, atol=1e-6)
    backwards = DataLoader(data, 6, sampler=range(19, -1, -1))
    assert_same(trainer.predict(backwards), expected.flip(0), atol=1e-6)
    with pytest.raises(ArgumentError, match="Own draws at random"):
        trainer.predict(DataLoader(data, 6, sampler=Own(data)))


def test_parts_are_written_as_they_come(trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(prediction, "_PIECE_BYTES", 1200)
    data = dataset(1001, seed=3)
    assert trainer.predict(DataLoader(data, 7), out=tmp_path) == tmp_path
    parts = [torch.load(path) for path in sorted(tmp_path.iterdir())]
    assert max(part.nbytes for part in parts) <= 1200
    assert_same(torch.cat(parts), outputs_of(trainer, data), atol=1e-6)
    with pytest.raises(ArgumentError, match="earlier prediction"):
        trainer.predict(DataLoader(data, 7), out=tmp_path)


def test_a_test_set_is_scored_once_for_each_sample(trainer):
    data = dataset(37, seed=4)
    for given in (DataLoader(data, 5), lambda config: DataLoader(data, config[BATCH_SIZE])):
        result = trainer.validate(data=given)
        assert result["num_samples"] == 37
        assert result["val_loss"] == pytest.approx(loss_of(trainer, data), abs=1e-6)
        assert "val_loss/clean" not in result


def test_named_sets_are_scored_one_by_one(trainer):
    result = trainer.validate()
    assert (result["num_samples/clean"], result["num_samples/noisy"]) == (101, 23)
    assert result["val_loss"] == result["val_loss/clean"]
    assert result["val_loss"] == pytest.approx(loss_of(trainer, dataset(101, seed=1)), abs=1e-6)
    noisy = loss_of(trainer, dataset(23, seed=5))
    assert result["val_loss/noisy"] == pytest.approx(noisy, abs=1e-6)
    by_rank = trainer.validate(reduce_results=False)
    assert sum(own["num_samples/noisy"] for own in by_rank) == 23


def test_data_that_cannot_be_used_is_named(trainer):
    for bad in (dataset(3), torch.zeros(3, 8), (x for x in ()), "file.csv", lambda config: None):
        with pytest.raises(ArgumentError, match="data must be one loader"):
            trainer.predict(bad)
    with pytest.raises(ArgumentError, match=r"`data` is .* empty"):
        trainer.predict(DataLoader(Stream([]), 2))
    with pytest.raises(ArgumentError, match="ema_decay"):
        trainer.validate(ema=True)
    if trainer.num_workers > 1:
        split = DataLoader(dataset(9), 2, sampler=DistributedSampler(dataset(9), 2, 0))
        with pytest.raises(ArgumentError, match="already split"):
            trainer.predict(split)


def test_predicting_does_not_disturb_training(make_trainer):
    config = {BATCH_SIZE: 12, "dropout": 0.3, "shuffle": True, "batch_norm": True}
    plain, busy = make_trainer(config=config), make_trainer(config=config)
    plain.train()
    for num_steps in (4, None):
        busy.predict(DataLoader(dataset(5), 2))
        busy.train(num_steps)
    assert_same(busy.state_dict()["models"], plain.state_dict()["models"])


def test_fit_chooses_by_a_named_set_and_an_own_loop_sees_each(make_trainer, tmp_path):
    class OwnLoop(TrainingOperator):
        def validate(self, val_iterator, info):
            seen = sum(len(target) for _, target in self.validation_loader)
            return {"seen": seen, "set": info["validation_set"]}

    trainer = make_trainer(data_creator=named_sets, training_operator_cls=OwnLoop)
    (row,) = trainer.fit(1, run_dir=tmp_path, metric="seen/noisy", mode="max")
    assert (row["seen/clean"], row["seen/noisy"], row["set/noisy"]) == (101, 23, "noisy")
    assert (row["num_samples"], row["val_num_samples/noisy"]) == (101, 23)
    assert (tmp_path / "best.pt").exists()


@pytest.mark.filterwarnings("ignore:Worker 1 died")
def test_a_worker_that_dies_costs_no_prediction(make_trainer, tmp_path):
    class Dying(TrainingOperator):
        def predict_batch(self, batch, batch_info):
            if batch_info["batch_idx"] == 40 and self.world_rank and not (tmp_path / "x").exists():
                (tmp_path / "x").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return {"y": super().predict_batch(batch, batch_info), "ids": batch[1].tolist()}

    trainer, data = make_trainer(num_workers=2, training_operator_cls=Dying), dataset(301)
    result = trainer.predict(DataLoader(data, 2))
    assert (tmp_path / "x").exists()
    assert_same(result["y"], outputs_of(trainer, data), atol=1e-6)
    assert result["ids"] == data.tensors[1].tolist()


def test_predictions_in_a_validation_result_are_not_cut_in_silence(make_trainer):
    class Returning(TrainingOperator):
        def validate_batch(self, batch, batch_info):
            return {"classes": self.model(batch[0]).argmax(1)}

    class Collecting(TrainingOperator):
        def validate(self, val_iterator, info):
            return {"classes": [c for _, target in val_iterator for c in target.tolist()]}

    with pytest.raises(ArgumentError, match=r"`classes`.*trainer\.predict"):
        make_trainer(training_operator_cls=Returning).validate()
    scores = make_trainer(training_operator_cls=Collecting, num_workers=2).validate()
    assert scores["classes"] == data_creator({})[1].dataset.tensors[1].tolist()


def test_outputs_keep_their_nesting():
    def output(rows, width):
        return {"pair": Pair(rows, None), "heads": [rows, rows], "wide": rows.expand(-1, width)}

    rows = torch.arange(3.0)[:, None]
    joined = join_outputs([Output(output(rows[:2], 2), 2), Output(output(rows[2:], 4), 1)])
    assert_same(joined["pair"].first, rows)
    assert joined["pair"].second is None
    assert_same(joined["heads"], [rows, rows])
    assert [row.tolist() for row in joined["wide"]] == [[0, 0], [1, 1], [2, 2, 2, 2]]
    assert join_outputs([Output(("a", "b"), 2), Output(("c",), 1)]) == ["a", "b", "c"]
    with pytest.raises(ArgumentError, match=r"output\[1\] has shape \(1, 3, 4\) for 3 samples"):
        join_outputs([Output((rows, torch.zeros(1, 3, 4)), 3)])


def test_numpy_outputs_are_written_so_that_torch_loads_them(make_trainer, tmp_path):
    class AsNumpy(TrainingOperator):
        def predict_batch(self, batch, batch_info):
            return batch[0].numpy()

    make_trainer(training_operator_cls=AsNumpy).predict(DataLoader(dataset(9), 4), out=tmp_path)
    parts = [torch.load(path) for path in sorted(tmp_path.iterdir())]
    assert torch.equal(torch.cat(parts), dataset(9).tensors[0])
