"""Planted faults, each of another kind. ``check`` must find each, and name its cause."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, default_collate

from distrain import TrainingOperator
from tests.check.parts import (
    NUM_CLASSES,
    VOCABULARY,
    WIDTH,
    Step,
    check,
    loaders,
    masked,
    mlp,
    padded,
    points,
    training_only,
    with_layer,
    with_text,
)

num_calls = 0
LOG = []
TICKS = itertools.count()


def unseeded_weights(config):
    model = mlp(config)
    model[0].weight.data = torch.tensor(np.random.default_rng().normal(size=(WIDTH, 4))).float()
    return model


def labels_from_a_set(config):
    names = ["cat", "dog", "eel"]
    index = {name: place for place, name in enumerate(set(names))}
    return DataLoader([(torch.randn(4), index[names[n % 3]]) for n in range(64)], 8)


class UnseededNoise(Step):
    def setup(self, config):
        self.rng = np.random.default_rng()

    def loss(self, inputs, target):
        return super().loss(inputs * self.rng.normal(), target)


class CountsInAGlobal(Step):
    def loss(self, inputs, target):
        global num_calls
        num_calls += 1
        LOG.append("step")  # no checkpoint holds this either, but it does no harm
        return super().loss(inputs * min(1, num_calls / 10), target)


class Curriculum(Dataset):
    def __init__(self):
        self.samples = points()

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        inputs, target = self.samples[index]
        return inputs * (1 + next(TICKS) / 100), target


class ForgetsItsTeacher(Step):
    def setup(self, config):
        self.teacher, self.best = mlp(config).requires_grad_(False), 0.0

    def loss(self, inputs, target):
        for theirs, own in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
            theirs.lerp_(own.detach(), 0.5)
        return F.mse_loss(self.model(inputs), self.teacher(inputs))

    def state_dict(self):
        return {"best": self.best}


class Ramp(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("age", torch.ones(()), persistent=False)

    def forward(self, inputs):
        if self.training:
            self.age = self.age + 1
        return inputs * self.age


def in_batch_negatives(config):
    """Its count keeps the trainer from refusing it."""
    return lambda out, _: (F.cross_entropy(out @ (out + 0.1).T, torch.arange(len(out))), len(out))


class Centre(nn.Module):
    def forward(self, inputs):
        return inputs - inputs.mean(0) * self.training


class DividesByWorkers(Step):
    def loss(self, inputs, target):
        return super().loss(inputs, target) / self.world_size


class Tagger(nn.Module):
    def __init__(self, config, looks_ahead=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.looks_ahead = looks_ahead

    def forward(self, tokens):
        states = self.embed(tokens)
        return self.head(states + states.mean(1, keepdim=True) * self.looks_ahead).transpose(1, 2)


def counts_sentences(config):
    return lambda output, target: (F.cross_entropy(output, target), len(target))


def standardised(samples):
    inputs, target = default_collate(samples)
    return inputs - inputs.mean(0), target


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(WIDTH))

    def forward(self, inputs):
        output = inputs - self.centre
        if self.training:
            self.centre = self.centre.lerp(inputs.detach().mean(0), 0.1)
        return output


class Baseline(Step):
    def setup(self, config):
        self.last_loss, self.scale = 0.0, 1.0  # the first differs by worker too, but does no harm

    def loss(self, inputs, target):
        loss = super().loss(inputs * self.scale, target)
        self.last_loss, self.scale = loss.item(), inputs.abs().max().item()
        return loss


class NanInShares(Step):
    def loss(self, inputs, target):
        return super().loss(inputs if len(inputs) == 8 else inputs * torch.nan, target)


def schedule_by_workers(optimizer, config):
    workers = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9 ** (step * workers))


class RootOfAMean(TrainingOperator):
    def validate_batch(self, batch, batch_info):
        errors = self.model(batch[0]) - F.one_hot(batch[1], NUM_CLASSES)
        return {"rmse": errors.square().mean().sqrt().item()}


class KeepsItsTotals(TrainingOperator):
    def setup(self, config):
        self.total = 0.0

    def validate(self, batches, info):
        for inputs, target in batches:
            self.total += F.cross_entropy(self.model(inputs), target, reduction="sum").item()
        return {"val_error": self.total}


class AlwaysDrops(nn.Module):
    def forward(self, inputs):
        return F.dropout(inputs, 0.5)


def dice(config):
    def loss(output, target):
        guess, truth = output.softmax(1), F.one_hot(target, NUM_CLASSES)
        return 1 - (guess * truth).sum() / (guess.square().sum() + truth.sum())

    return loss


def operator(kind, validates=False):
    data = {} if validates else {"data_creator": training_only}
    return {"training_operator_cls": kind} | data


# The keywords, and for each experiment that fails, words of its finding.
FAULTS = {
    "weights drawn without a seed": (
        {"model_creator": unseeded_weights},
        {"seed": ["Before step 1, `0.weight`", "model_creator", "fixed seed"]},
    ),
    "labels numbered by a set": (
        {"data_creator": labels_from_a_set},
        {"seed": ["In step 1, `batch[1]`", "order of a set", "sorted("]},
    ),
    "a generator without a seed": (
        operator(UnseededNoise),
        {"seed": ["In step 1, the gradient of", "`operator.rng` has no seed"]},
    ),
    "a counter in a global": (
        operator(CountsInAGlobal),
        {"resume": ["In step 3, the gradient", "changed the variable `num_calls`, which"]},
    ),
    "a data set that counts its reads": (
        {"data_creator": lambda config: DataLoader(Curriculum(), 8)},
        {"resume": ["In step 3, `batch[0]`", "`TICKS`"], "workers": ["`batch[0]`", "worker that"]},
    ),
    "a state_dict that leaves a module out": (
        operator(ForgetsItsTeacher),
        {"resume": ["`operator.teacher.0.weight` has another value", "state_dict"]},
    ),
    "a buffer that is not saved": (
        with_layer(Ramp),
        {"resume": ["`model.1.age`", "persistent=False"]},
    ),
    "in-batch negatives": (
        operator(None) | {"loss_creator": in_batch_negatives},
        {"workers": ["In step 1, the gradient", "compares the samples of a batch", "all_gather"]},
    ),
    "a layer that mixes samples in training": (
        with_layer(Centre) | {"num_workers": 2},
        {"workers": ["`1` mixes the samples"]},
    ),
    "a loss that is divided by the workers": (
        operator(DividesByWorkers) | {"clip_grad_norm": 1e-3},
        {"workers": ["differs by 50%", "self.world_size"]},
    ),
    "a wrong count, under bf16": (
        with_text(padded)
        | {"model_creator": Tagger, "loss_creator": counts_sentences, "precision": "bf16"},
        {"workers": ["true count"], "validation": ["`val_loss`", "no mean over the samples"]},
    ),
    "padding that is not masked, under a masking collator": (
        with_text(masked) | {"model_creator": partial(Tagger, looks_ahead=True)},
        {"workers": ["`batch[0]` is padded"], "validation": ["`batch[0]` is padded"]},
    ),
    "a collator that standardises its batch": (
        {"data_creator": partial(loaders, collate_fn=standardised)},
        {"workers": ["others in its batch", "collate_fn"], "validation": ["others in its batch"]},
    ),
    "a buffer that follows one worker's samples": (
        with_layer(Codebook),
        {"workers": ["In step 1, the change to `1.centre`", "own samples"]},
    ),
    "a variable that follows one worker's samples": (
        operator(Baseline),
        {"workers": ["In step 2", "`operator.scale` follows"]},
    ),
    "a schedule that depends on the workers": (
        {"scheduler_creator": schedule_by_workers, "scheduler_step_freq": "batch"},
        {"workers": ["In step 2, `lr` is 0.009 on one worker, and 0.0081 on two"]},
    ),
    "NaN in a worker's share alone": (
        operator(NanInShares) | {"on_nan": "warn"},
        {"workers": ["In step 1", "not finite"]},
    ),
    "a score that is no mean": (
        operator(RootOfAMean, validates=True),
        {"validation": ["`rmse`", "no mean over the samples", "metrics_creator"]},
    ),
    "totals that are never reset": (
        operator(KeepsItsTotals, validates=True),
        {"validation": ["`val_error`", "from one call to the next"]},
    ),
    "dropout in validation": (with_layer(AlwaysDrops), {"validation": ["training=self.training"]}),
    "a validation loader with drop_last": (
        {"data_creator": partial(loaders, drop_last=True)},
        {"validation": ["The last 4 validation samples", "drop_last"]},
    ),
}


@pytest.mark.slow  # each experiment starts its own workers
@pytest.mark.filterwarnings("ignore:.*Training goes on")
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_with_its_cause(name):
    keywords, expected = FAULTS[name]
    findings = {finding.experiment: finding for finding in check(**keywords)}
    assert findings.keys() == expected.keys()
    for experiment, words in expected.items():
        assert not findings[experiment].is_refusal
        for each in words:
            assert each in str(findings[experiment])


@pytest.mark.parametrize("num_workers", [1, 2])
def test_a_refusal_on_two_workers_is_a_finding_and_the_rest_is_still_tried(num_workers):
    findings = check(loss_creator=dice, num_workers=num_workers)
    (refusal,) = (finding for finding in findings if finding.is_refusal)
    assert refusal.experiment == "workers"
    assert "`(loss, count)`" in refusal.cause
    assert findings.passed[:2] == ["seed", "resume"]
