"""A step that runs out of memory runs again in halves. The allocations really fail."""

import contextlib
import resource

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from distrain import BATCH_SIZE, TrainingOperator, WorkerError
from tests.batches.parts import Tagger, pad, plain_loop, text_parts, texts
from tests.parts import assert_same, learned

SAMPLE_BYTES = 2**29  # of address space, which costs nothing while it is not touched


class Hungry(Tagger):
    def forward(self, input_ids, attention_mask, labels):
        output = super().forward(input_ids, attention_mask, labels)
        size = SAMPLE_BYTES // (1 if torch.is_grad_enabled() else 2)
        activations = [torch.empty(size, dtype=torch.uint8) for _ in input_ids]
        if output["loss"].requires_grad:  # held by the graph
            output["loss"].register_hook(lambda _: activations.clear())
        return output


def allow(num_samples):
    """Limit this process's address space, to what it has and so many samples. None lifts that."""
    limit = resource.RLIM_INFINITY
    if num_samples is not None:
        limit = psutil.Process().memory_info().vms + int((num_samples + 0.9) * SAMPLE_BYTES)
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))


@contextlib.contextmanager
def room_for(num_samples):
    allow(num_samples)
    try:
        yield
    finally:
        allow(None)


def hungry(**config):
    return text_parts(**config) | {"model_creator": Hungry}


@pytest.mark.parametrize("fast_paths", [True, False])
def test_a_batch_four_times_too_large_trains_to_the_same_weights(make_trainer, capsys, fast_paths):
    trainer = make_trainer(**hungry(), fast_paths=fast_paths)
    with room_for(3):
        result = trainer.train()
    model, loss = plain_loop()
    assert_same(trainer.state_dict()["models"][0], model.state_dict(), 1e-5)
    assert result["train_loss"] == pytest.approx(loss, rel=1e-5)
    assert capsys.readouterr().out.splitlines() == [
        f"Worker 0 has run out of memory. Training goes on with micro-batches of at most {size}."
        for size in (6, 3)
    ]


def test_the_steps_before_the_failure_count_and_the_state_keeps_the_size(make_trainer, capsys):
    def growing(config):
        samples = texts()
        return DataLoader(samples, batch_sampler=[[1, 2], [3, 4, 5], range(6, 18)], collate_fn=pad)

    parts = hungry(dropout=0.2) | {"data_creator": growing}
    expected = make_trainer(**parts | {"model_creator": Tagger}).train(num_steps=2)
    trainer = make_trainer(**parts)
    with room_for(3):
        result = trainer.train()
        assert (result["batch_count"], result["num_samples"], result["num_updates"]) == (3, 17, 3)
        counts = [int((pad(texts()[a:b])["labels"] > 0).sum()) for a, b in ((1, 6), (6, 18))]
        total = expected["train_loss"] * counts[0] + result["last_train_loss"] * counts[1]
        assert result["train_loss"] == pytest.approx(total / sum(counts))
        resumed = make_trainer(**parts)
        resumed.load_state_dict(trainer.state_dict())
        capsys.readouterr()
        assert resumed.train() == trainer.train()
    assert not capsys.readouterr().out
    assert_same(learned(resumed.state_dict()), learned(trainer.state_dict()))


@pytest.mark.parametrize("spread", [{}, {"ddp_args": {}}, {"strategy": "fsdp"}], ids=str)
def test_only_one_rank_runs_out(make_trainer, spread):
    trainer = make_trainer(**hungry(), num_workers=2, **spread)
    trainer.train(num_steps=1)
    trainer.apply_all_operators(lambda operator: allow(2 if operator.world_rank else None))
    rows = trainer.fit(2)
    model, loss = plain_loop(epochs=2)
    assert trainer.state_dict()["micro_batches"]["found"] == {"train": 2, "validate": 3}
    assert_same(trainer.state_dict()["models"][0], model.state_dict(), 1e-5)
    expected = loss, model(**pad(texts(seed=1)))["loss"].item()
    assert (rows[-1]["train_loss"], rows[-1]["val_loss"]) == pytest.approx(expected, rel=1e-5)


def test_predict_goes_on_in_halves(make_trainer):
    trainer, loader = make_trainer(**hungry()), DataLoader(texts(), 12, collate_fn=pad)
    expected = trainer.get_model().eval()(**pad(texts()))["logits"][:, 0]
    with room_for(2):
        rows = trainer.predict(loader)["logits"]
    assert_same(torch.stack([row[0] for row in rows]), expected, 1e-5)


def test_a_collator_that_draws_at_random_or_pops_is_no_obstacle(make_trainer):
    def masking(samples):
        batch = pad([{name: sample.pop(name) for name in list(sample)} for sample in samples])
        return batch | {"input_ids": batch["input_ids"] * torch.randint_like(batch["labels"], 2)}

    class Fresh(list):
        def __getitem__(self, index):
            return dict(super().__getitem__(index))

    loader = DataLoader(Fresh(texts()), 12, collate_fn=masking)
    parts = hungry() | {"data_creator": lambda config: loader}
    trainer = make_trainer(**parts)
    with room_for(3):
        assert trainer.train()["num_updates"] == 3


class Contrastive(Hungry):
    def forward(self, input_ids, attention_mask, labels):
        first = super().forward(input_ids, attention_mask, labels)["logits"][:, 0]
        return {"loss": F.cross_entropy(first @ first.T, torch.arange(len(first)))}


class CountsPadding(Hungry):
    def forward(self, input_ids, attention_mask, labels):
        return (
            super().forward(input_ids, attention_mask, labels.clamp(min=0))["logits"][:, -1].mean()
        )


class BarelySeesPadding(Hungry):
    """As an untrained model does, it has nearly one loss for any input."""

    def forward(self, input_ids, attention_mask, labels):
        logits = super().forward(input_ids, attention_mask, labels)["logits"]
        logits = 1e-5 * (logits + logits.mean(1, keepdim=True))
        return {"loss": F.cross_entropy(logits.movedim(-1, 1), labels), "logits": logits}


class BalancesInTraining(Hungry):
    def forward(self, input_ids, attention_mask, labels):
        output = super().forward(input_ids, attention_mask, labels)
        return output["loss"] + self.training * output["logits"][:, 0].mean(0).square().sum()


class WithCodebook(Hungry):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, input_ids, attention_mask, labels):
        self.mean.lerp_(input_ids.float().mean(), 0.1 * self.training)
        return super().forward(input_ids, attention_mask, labels)


class WithBatchNorm(Hungry):
    def __init__(self, config):
        super().__init__(config)
        self.norm = nn.BatchNorm1d(1)


class OwnStep(TrainingOperator):
    def train_batch(self, batch, batch_info):
        self.backward(self.model(**batch)["loss"])
        self.step(self.optimizer)


@pytest.mark.parametrize(
    ("keywords", "room", "words"),
    [
        ({"model_creator": Contrastive}, 3, "compares samples.*pass micro_batch_size"),
        ({"model_creator": CountsPadding}, 3, "counts padding.*pass micro_batch_size"),
        ({"model_creator": BarelySeesPadding}, 3, "counts padding.*pass micro_batch_size"),
        ({"model_creator": BalancesInTraining}, 3, "compares samples.*pass micro_batch_size"),
        ({"model_creator": WithCodebook}, 3, "a buffer learns.*pass micro_batch_size"),
        ({"model_creator": WithBatchNorm}, 3, "BatchNorm.*pass micro_batch_size"),
        ({"training_operator_cls": OwnStep}, 3, "train_batch.*pass micro_batch_size"),
        ({"micro_batch_size": 4}, 0, "Not even one sample fits"),
        ({}, 0, "Not even a forward pass.*micro_batch_size=1"),
    ],
)
def test_what_halving_cannot_mend_is_named_and_nothing_is_lost(
    make_trainer, tmp_path, keywords, room, words
):
    trainer, unbroken = (make_trainer(**hungry() | keywords) for _ in range(2))
    trainer.train(num_steps=1)
    with room_for(room), pytest.raises(WorkerError, match=words) as caught:
        trainer.fit(1, run_dir=tmp_path)
    assert "can't allocate memory" in str(caught.value.__cause__)
    trainer.train(), unbroken.train()
    assert_same(learned(trainer.state_dict()), learned(unbroken.state_dict()))


def test_an_edited_keyword_wins_over_the_size_that_was_found(make_trainer):
    trainer = make_trainer(**hungry(**{BATCH_SIZE: 8}))
    with room_for(2):
        trainer.train(num_steps=1)
    edited = make_trainer(**hungry(**{BATCH_SIZE: 8}), micro_batch_size=4)
    edited.load_state_dict(trainer.state_dict())
    assert trainer.state_dict()["micro_batches"] == {"given": None, "found": {"train": 2}}
    assert edited.state_dict()["micro_batches"] is None
