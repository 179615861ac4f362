"""Small jobs for ``check``. Each worker imports this file afresh, so its globals start anew."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from distrain import TorchTrainer, TrainingOperator

WIDTH, NUM_CLASSES, VOCABULARY = 8, 3, 20


def mlp(config, *middle):
    return nn.Sequential(nn.Linear(4, WIDTH), *middle, nn.ReLU(), nn.Linear(WIDTH, NUM_CLASSES))


def points(size=64):
    return TensorDataset(torch.randn(size, 4), torch.randint(NUM_CLASSES, (size,)))


def loaders(config, make=points, **options):
    return DataLoader(make(), 8, shuffle=True, **options), DataLoader(make(), 12, **options)


def training_only(config):
    return loaders(config)[0]


def sentences():
    return [torch.randint(1, VOCABULARY, (length,)) for length in torch.randint(2, 30, (64,))]


def padded(rows):
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return tokens, tokens.masked_fill(tokens == 0, -100)


def masked(rows):
    tokens, labels = padded(rows)
    return tokens, labels.masked_fill(torch.rand(labels.shape) > 0.4, -100)


class Step(TrainingOperator):
    """An ordinary step of one's own, for subclasses to spoil."""

    def loss(self, inputs, target):
        return F.cross_entropy(self.model(inputs), target)

    def train_batch(self, batch, batch_info):
        with self.autocast():
            loss = self.loss(*batch)
        self.backward(loss)
        self.step(self.optimizer)
        return {"train_loss": loss}


PARTS = {
    "model_creator": mlp,
    "data_creator": loaders,
    "optimizer_creator": torch.optim.Adam,
    "loss_creator": nn.CrossEntropyLoss,
    "config": {"lr": 0.01},
    "use_gpu": False,
    "launcher": "local",
}


def with_layer(layer):
    return {"model_creator": lambda config: mlp(config, layer())}


def with_text(collate_fn):
    return {"data_creator": partial(loaders, make=sentences, collate_fn=collate_fn)}


def check(**keywords):
    return TorchTrainer.check(**PARTS | keywords)
