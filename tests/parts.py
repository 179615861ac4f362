"""A small task, and a plain torch loop that knows nothing of distrain to compare it with."""

from dataclasses import replace

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from distrain import BATCH_SIZE, TrainingOperator
from distrain.trainer import controller_of

SEED = 7
SYNCS = {"shared_memory": {}, "ddp": {"ddp_args": {}}}


def dataset(size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(size, 8, generator=generator)
    noise = torch.randn(size, 3, generator=generator)
    return TensorDataset(inputs, (inputs[:, :3] + noise / 2).argmax(1))


def model_creator(config):
    width = config.get("width", 16)
    return nn.Sequential(
        nn.Linear(8, width),
        nn.BatchNorm1d(width) if config.get("batch_norm") else nn.Identity(),
        nn.Tanh(),
        nn.Dropout(config.get("dropout", 0.0)),
        nn.Linear(width, 3),
    )


def data_creator(config):
    size, batch_size = config.get("size", 101), config.get(BATCH_SIZE, 12)
    return (
        DataLoader(dataset(size), batch_size, shuffle=config.get("shuffle", False)),
        DataLoader(dataset(config.get("val_size", size), seed=1), batch_size),
    )


def optimizer_creator(model, config):
    return torch.optim.SGD(model.parameters(), lr=config.get("lr", 0.1), momentum=0.9)


PARTS = {
    "model_creator": model_creator,
    "data_creator": data_creator,
    "optimizer_creator": optimizer_creator,
    "loss_creator": nn.CrossEntropyLoss,
    "config": {BATCH_SIZE: 12},
    "seed": SEED,
    "use_gpu": False,
}


class PlainLoop:
    def __init__(self, config=None, make_model=model_creator, criterion=None, is_fused=False):
        self.config = config or {}
        torch.manual_seed(SEED)
        self.model = make_model(self.config)
        self.optimizer = optimizer_creator(self.model, self.config)
        # distrain takes the fused kernel, which rounds otherwise.
        self.optimizer.param_groups[0]["fused"] = is_fused or None
        self.criterion = criterion or nn.CrossEntropyLoss()

    def train(self, batches=None):
        """Returns the loss of each batch, with its count."""
        losses = []
        self.model.train()
        for inputs, target in data_creator(self.config)[0] if batches is None else batches:
            self.optimizer.zero_grad()
            loss = self.criterion(self.model(inputs), target)
            loss.backward()
            self.optimizer.step()
            losses.append((loss.item(), self.count(target)))
        return losses

    def count(self, target):
        """What the loss is a mean over: a mask's items, the labels' weights, or the samples."""
        criterion = self.criterion
        if target.dtype == torch.bool:
            return target.sum().item()
        if not isinstance(criterion, nn.CrossEntropyLoss) or criterion.reduction == "sum":
            return len(target)
        labels = target[target != criterion.ignore_index]
        return len(labels) if criterion.weight is None else criterion.weight[labels].sum().item()


def mean_loss(losses):
    return sum(loss * count for loss, count in losses if count) / sum(n for _, n in losses)


def weights_by_rank(trainer):
    def on_the_cpu(operator):
        return {name: value.cpu() for name, value in operator.model.state_dict().items()}

    return trainer.apply_all_operators(on_the_cpu)


def assert_same(actual, expected, atol=0.0):
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol)


def assert_trained_like(trainer, model, atol=1e-5):
    """All workers hold the very same weights, and those are close to the model's."""
    first, *others = weights_by_rank(trainer)
    assert_same(first, model.state_dict(), atol)
    for weights in others:
        assert_same(weights, first)


def set_waits(trainer, **seconds):
    group = controller_of(trainer).group
    group.waits = replace(group.waits, **seconds)


def learned(state):
    return state["models"], [optimizer["state"] for optimizer in state["optimizers"]]


class PlainBackward(TrainingOperator):
    def train_batch(self, batch, batch_info):
        inputs, target = batch
        self.optimizer.zero_grad()
        loss = self.criterion(self.model(inputs), target)
        loss.backward()
        self.optimizer.step()
        return {"train_loss": loss}
