"""Jobs that keep the promises, though their runs differ: ``check`` must pass them."""

import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from distrain import BATCH_SIZE, ArgumentError, WorkerError
from tests.check.parts import (
    NUM_CLASSES,
    VOCABULARY,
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
from tests.sharding.parts import needs_fsdp

ALL = ["seed", "resume", "validation", "workers"]


class Augmented(Dataset):
    def __init__(self):
        self.samples = points()

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        inputs, target = self.samples[index]
        return inputs + np.random.normal(), target


def normalised(config):
    norms = nn.BatchNorm1d(8), nn.Dropout(0.3), nn.BatchNorm1d(8)
    return mlp(config, *norms)


class Encoder(nn.Module):
    """The bias of its attention's keys has a gradient that is only rounding."""

    def __init__(self, config):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.2, batch_first=True)

    def forward(self, tokens):
        states = self.block(self.embed(tokens), src_key_padding_mask=tokens == 0)
        return self.head(states).transpose(1, 2)


TEXT = with_text(padded) | {"model_creator": Encoder}


class Denoises(Step):
    def loss(self, inputs, target):
        noise, level = torch.randn_like(inputs), torch.randint(1, 9, (len(inputs), 1))
        return F.mse_loss(self.model(inputs + noise / level), noise[:, :NUM_CLASSES])

    def validate_batch(self, batch, batch_info):
        return {"val_loss": self.loss(*batch), "val_time": time.time()}


class NumpyMask(nn.Module):
    def forward(self, inputs):
        return inputs * torch.tensor(np.random.rand(*inputs.shape) > 0.2 * self.training)


class InBf16(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)

    def forward(self, inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(inputs).float()


class Gathers(Step):
    def loss(self, inputs, target):
        queries, keys = (self.all_gather(self.model(view)) for view in (inputs, inputs + 0.1))
        return F.cross_entropy(queries @ keys.T, torch.arange(len(keys)))


class AccumulatesByHand(Step):
    def train_batch(self, batch, batch_info):
        (loss := self.loss(*batch)).backward()
        if batch_info["batch_idx"] % 3 == 2:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return {"train_loss": loss}


class Stream(IterableDataset):
    def __init__(self):
        self.samples = points()

    def __iter__(self):
        return iter(self.samples)


def own_batches(config):
    batches = [list(range(start, start + 5 + start % 3)) for start in range(0, 56, 7)]
    return DataLoader(points(), batch_sampler=batches), list(DataLoader(points(), 9))


def sized(config):
    return [DataLoader(points(), config[BATCH_SIZE]) for _ in range(2)]


def presplit(config):
    samples = points()
    return DataLoader(samples, 8, sampler=DistributedSampler(samples)), loaders(config)[1]


class ScoresOnlyAll(Step):
    def validate(self, batches, info):
        result = super().validate(batches, info)
        assert len(batches) > 2, "too few samples"
        return result


class RoundsByBatch(nn.Module):
    """As a kernel that is chosen by the batch's size: it puts one unit on either side of 0."""

    def __init__(self):
        super().__init__()
        self.terms = nn.Parameter(torch.ones(2))

    def forward(self, inputs):
        tie = self.terms[0] - self.terms[1] + (1e-7 if len(inputs) == 8 else -1e-7)
        return inputs + 0.02 * F.relu(tie) * torch.arange(8.0) / 8


SOUND = {
    "BatchNorm, dropout, augmentation and loader processes": {
        "model_creator": normalised,
        "data_creator": lambda config: (
            DataLoader(Augmented(), 8, shuffle=True, num_workers=1),
            DataLoader(Augmented(), 8),
        ),
    },
    "attention, a masking collator, label smoothing and accumulation": TEXT
    | with_text(masked)
    | {
        "config": {"lr": 0.1, "label_smoothing": 0.1},
        "accumulate_batches": 2,
        "activation_checkpointing": True,
        "block_classes": [nn.TransformerEncoderLayer],
    },
    "a layer that insists on bf16": with_layer(InBf16),
    "fp16, and a sum for a loss": {"precision": "fp16", "config": {"reduction": "sum"}},
    "noise in the step": {"training_operator_cls": Denoises},
    "masks from NumPy": with_layer(NumpyMask),
    "gathered negatives": {"training_operator_cls": Gathers, "num_workers": 2},
    "accumulation by hand": {"training_operator_cls": AccumulatesByHand},
    "a stream": {"data_creator": lambda config: [DataLoader(Stream(), 7) for _ in range(2)]},
    "batches of its own": {"data_creator": own_batches},
    "micro-batches, for eight GPUs": {
        "data_creator": sized,
        "config": {BATCH_SIZE: 67},
        "micro_batch_size": 4,
        "num_workers": 8,
        "use_gpu": True,
    },
    "a DistributedSampler": {"data_creator": presplit, "num_workers": 2},
    "a closure": {"optimizer_creator": torch.optim.LBFGS, "config": {"max_iter": 3, "lr": 0.1}},
    "a ReLU that rounding decides": with_layer(RoundsByBatch),
}


@pytest.mark.slow  # each experiment starts its own workers
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_job_passes_every_experiment(name):
    findings = check(**SOUND[name])
    assert (findings, findings.not_run, findings.passed) == ([], {}, ALL)


@pytest.mark.slow  # each experiment starts its own workers
@needs_fsdp
def test_shards_pass_too():
    in_bf16 = {"model_creator": lambda config: Encoder(config).bfloat16()}
    findings = check(**TEXT | in_bf16, strategy="fsdp", num_workers=2, ema_decay=0.9)
    assert (findings, findings.passed) == ([], ALL)


def test_it_prints_a_line_for_each_experiment_and_leaves_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    findings = check(data_creator=training_only)
    verdicts = [line[:8].strip() for line in capsys.readouterr().out.splitlines()[1:-1]]
    assert list(filter(None, verdicts)) == ["passed", "passed", "not run", "passed"]
    assert list(findings.not_run) == ["validation"]
    assert not list(tmp_path.iterdir())


def test_a_score_that_needs_the_whole_set_is_no_finding():
    findings = check(training_operator_cls=ScoresOnlyAll, num_workers=2)
    assert (findings, list(findings.not_run)) == ([], ["validation"])


def test_gradients_of_zero_are_not_shown_as_equal():
    findings = check(loss_creator=lambda config: lambda output, _: (output * 0).mean())
    assert list(findings.not_run) == ["workers"]


def test_a_job_that_cannot_run_raises_as_the_trainer_does():
    with pytest.raises(ArgumentError, match="Did you mean `num_workers`"):
        check(num_worker=2)
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        check(model_creator=lambda config: 1 / 0)
