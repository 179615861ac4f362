"""The creators of the timed sweep: 784-128-10 on 20,000 images of Fashion-MNIST."""

import os
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from creators import fashion_mnist

NUM_TRAINING, NUM_VALIDATION, BATCH_SIZE = 20_000, 2_000, 32


def model_creator(config: dict[str, Any]) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def data_creator(config: dict[str, Any]) -> tuple[DataLoader[Any], DataLoader[Any]]:
    folder = os.environ.get("FASHION_MNIST_DIR", fashion_mnist.DEFAULT_DIR)
    train: TensorDataset = fashion_mnist.load(folder, "train", NUM_TRAINING)
    held_out = fashion_mnist.load(folder, "t10k", NUM_VALIDATION)
    return DataLoader(train, BATCH_SIZE, shuffle=True), DataLoader(held_out, 500)


def optimizer_creator(model: nn.Module, config: dict[str, Any]) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=config["momentum"])


loss_creator = nn.CrossEntropyLoss
