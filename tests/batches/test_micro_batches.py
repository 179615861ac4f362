"""micro_batch_size changes what goes through the model at once, and not the step."""

import os
import signal
from collections import namedtuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

from distrain import BATCH_SIZE, ArgumentError, TrainingOperator
from distrain.data.micro_batches import BySize, take_rows
from tests.batches.parts import pad, plain_loop, text_parts, texts, watch_shapes
from tests.parts import (
    PlainBackward,
    PlainLoop,
    assert_same,
    assert_trained_like,
    learned,
    mean_loss,
)


class OwnStep(TrainingOperator):
    def train_batch(self, batch, batch_info):
        labels = batch.pop("labels")
        loss = self.model(**batch, labels=labels)["loss"]
        self.backward(loss)
        self.step(self.optimizer)
        return {"train_loss": loss}


SPREADS = [
    *({"micro_batch_size": size} for size in (1, 2, 5, 11, 12, 100)),
    *({"micro_batch_size": size, "num_workers": 2} for size in (1, 5)),
    *({"micro_batch_size": size, "num_workers": 3, "ddp_args": {}} for size in (1, 3)),
    {"micro_batch_size": 2, "num_workers": 3, "strategy": "fsdp"},
    {"micro_batch_size": 2, "num_workers": 2, "training_operator_cls": OwnStep},
    {"micro_batch_size": 3, "fast_paths": False},
]


@pytest.mark.parametrize("keywords", SPREADS, ids=lambda k: "-".join(map(str, k.values()))[:24])
def test_the_weights_are_those_of_a_plain_loop_over_whole_batches(make_trainer, keywords):
    trainer = make_trainer(**text_parts(), **keywords)
    shapes = watch_shapes(trainer)
    result = [trainer.train() for _ in range(3)][-1]
    model, loss = plain_loop(epochs=3)
    assert_same(trainer.state_dict()["models"][0], model.state_dict(), 1e-5)
    assert result["train_loss"] == pytest.approx(loss, rel=1e-5)
    assert (result["batch_count"], result["num_samples"], result["num_updates"]) == (3, 29, 3)

    scores, whole = trainer.validate(), pad(texts(seed=1))
    assert scores["val_loss"] == pytest.approx(model(**whole)["loss"].item(), rel=1e-5)
    assert (scores["batch_count"], scores["num_samples"]) == (3, 29)
    rows = trainer.predict(DataLoader(texts(seed=1), 7, collate_fn=pad))["logits"]
    for row, expected, sample in zip(rows, model(**whole)["logits"], texts(seed=1), strict=True):
        assert_same(row[: len(sample["labels"])], expected[: len(sample["labels"])], 1e-4)
    assert max(size for own in shapes() for size, _ in own) <= keywords["micro_batch_size"]


@pytest.mark.parametrize(
    ("loader", "num_workers"), [("processes", 2), ("stream", 2), ("ready-made", 1)]
)
def test_each_kind_of_loader(make_trainer, loader, num_workers):
    trainer = make_trainer(**text_parts(loader=loader), micro_batch_size=4, num_workers=num_workers)
    shapes = watch_shapes(trainer)
    trainer.fit(2)
    assert_trained_like(trainer, plain_loop(epochs=2)[0])
    assert max(size for own in shapes() for size, _ in own) <= 4


def test_samples_of_like_length_go_together(make_trainer):
    lengths = [2, 16, 3, 2, 15, 3, 3, 2, 3, 2]
    samples = [dict.fromkeys(("input_ids", "labels"), torch.ones(n).long()) for n in lengths]
    parts = text_parts() | {"data_creator": lambda config: DataLoader(samples, 10, collate_fn=pad)}
    trainer = make_trainer(**parts, micro_batch_size=4)
    shapes = watch_shapes(trainer)
    trainer.train()
    assert shapes() == [[(2, 16), (4, 3), (4, 2)]]


@given(st.lists(st.integers(0, 200), min_size=1, max_size=40), st.integers(1, 12))
@settings(derandomize=True, deadline=None)
def test_each_sample_is_in_one_micro_batch_that_is_not_too_large(lengths, size):
    groups = BySize(size=size).groups(lengths) or [list(range(len(lengths)))]
    assert sorted(row for rows in groups for row in rows) == list(range(len(lengths)))
    assert all(min(len(lengths), 1 + (size > 2)) <= len(rows) <= size for rows in groups)


def test_it_adds_to_accumulate_batches(make_trainer):
    parts = text_parts(**{BATCH_SIZE: 6})
    trainer = make_trainer(**parts, micro_batch_size=5, accumulate_batches=2)
    assert trainer.train()["num_updates"] == 3
    assert_trained_like(trainer, plain_loop(12)[0])


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_tensors_are_cut_by_rows(make_trainer, reduction):
    criterion = nn.CrossEntropyLoss(torch.tensor([0.1, 0.2, 0.3]), reduction=reduction)
    trainer = make_trainer(loss_creator=lambda config: criterion, micro_batch_size=5)
    reference = PlainLoop(criterion=criterion)
    assert trainer.train()["train_loss"] == pytest.approx(mean_loss(reference.train()), rel=1e-5)
    assert_trained_like(trainer, reference.model)


def test_one_set_of_gradients_is_held(make_trainer):
    trainer, held = make_trainer(**text_parts(), micro_batch_size=4), []

    def watch(operator):
        operator.model.head.weight.register_post_accumulate_grad_hook(lambda p: held.append(p.grad))

    trainer.apply_all_operators(watch)
    trainer.train(num_steps=1)
    assert len(held) >= 3 and len({gradient.data_ptr() for gradient in held}) == 1


def test_resuming_and_recovery_are_exact(make_trainer, tmp_path):
    parts = text_parts(dropout=0.3) | {"micro_batch_size": 2, "num_workers": 2}
    trainer = make_trainer(**parts)
    trainer.train(num_steps=1)
    state = trainer.state_dict()
    unbroken = trainer.train(), learned(trainer.state_dict())

    def die_in_the_second_step(operator):
        calls = []

        def hook(*_):
            calls.extend([None] * (operator.global_step == 2))
            if len(calls) == 2 and operator.world_rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)

        operator.model.register_forward_hook(hook)

    resumed = make_trainer(**parts)
    resumed.load_state_dict(state)
    resumed.apply_all_operators(die_in_the_second_step)
    with pytest.warns(UserWarning, match="Worker 1 died"):
        result = resumed.train()
    assert_same(learned(resumed.state_dict()), unbroken[1])
    assert result == pytest.approx(unbroken[0])


def test_predictions_keep_their_order_where_the_collator_drops_samples(make_trainer):
    def without_short(samples):
        return pad([sample for sample in samples if sample is not None])

    samples = [None if len(sample["labels"]) < 4 else sample for sample in texts()]
    trainer = make_trainer(**text_parts(), micro_batch_size=3)
    rows = trainer.predict(DataLoader(samples, 12, collate_fn=without_short))["logits"]
    expected = trainer.get_model()(**without_short(samples))["logits"]
    assert_same(torch.stack([row[:4] for row in rows]), expected[:, :4], 1e-5)


def test_an_own_validate_batch_gets_its_samples_in_order(make_trainer):
    seen = []

    class Collecting(TrainingOperator):
        def validate_batch(self, batch, batch_info):
            seen.append(batch["attention_mask"].sum(1).tolist())

    make_trainer(**text_parts(), micro_batch_size=4, training_operator_cls=Collecting).validate()
    assert [n for part in seen for n in part] == [len(sample["labels"]) for sample in texts(seed=1)]
    assert max(map(len, seen)) == 4


class OwnEpoch(TrainingOperator):
    def train_epoch(self, iterator, info):
        return super().train_epoch(iterator, info)


class TwoUpdates(TrainingOperator):
    def train_batch(self, batch, batch_info):
        for _ in range(2):
            self.backward(self.criterion(self.model(batch[0]), batch[1]))
            self.step(self.optimizer)


class UnweighedBackward(TrainingOperator):
    def train_batch(self, batch, batch_info):
        self.criterion(self.model(batch[0]), batch[1]).backward()
        self.step(self.optimizer)


class Gathering(TrainingOperator):
    def train_batch(self, batch, batch_info):
        self.all_gather(self.model(batch[0]))


@pytest.mark.parametrize(
    "keywords",
    [
        *({"training_operator_cls": c} for c in (OwnEpoch, TwoUpdates, Gathering, PlainBackward)),
        {"training_operator_cls": UnweighedBackward},
        {"optimizer_creator": torch.optim.LBFGS},
        {"loss_creator": lambda config: lambda output, target: output.square().mean().sqrt()},
    ],
)
def test_what_cannot_be_split_is_refused_before_an_update(make_trainer, keywords):
    trainer = None
    with pytest.raises(ArgumentError, match="micro_batch_size"):
        trainer = make_trainer(micro_batch_size=4, **keywords)
        trainer.train()
    if trainer is not None:
        assert_trained_like(trainer, PlainLoop().model, atol=0)


def test_rows_of_a_collated_batch():
    pair = namedtuple("pair", ["images", "names"])
    batch = {"pair": pair(torch.arange(2), ["a", "b"]), "views": [torch.eye(2)] * 2, "step": 3}
    taken = take_rows(batch, [1], 2)
    assert (taken["pair"].images.tolist(), taken["pair"].names, taken["step"]) == ([1], ["b"], 3)
    assert [view.tolist() for view in taken["views"]] == [[[0, 1]]] * 2
    with pytest.raises(ArgumentError, match=r"cannot be cut .* shape \(5,\)"):
        take_rows([torch.eye(2), torch.zeros(5)], [1], 2)


def test_padding_on_the_left_stays_as_the_whole_batch_has_it(make_trainer):
    def pad_left(samples):
        return {name: rows.flip(1) for name, rows in pad(samples).items()}

    parts = text_parts() | {"data_creator": lambda _: DataLoader(texts(), 12, collate_fn=pad_left)}
    whole, cut = make_trainer(**parts), make_trainer(**parts, micro_batch_size=4)
    shapes = watch_shapes(cut)
    whole.train(), cut.train()
    assert_trained_like(cut, whole.get_model())
    assert max(size for size, _ in shapes()[0]) == 4
