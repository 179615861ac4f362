"""A small classifier for scikit-learn's 1,797 handwritten digits, which need no download."""

from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from distrain import BATCH_SIZE

NUM_VALIDATION = 360


def model_creator(config: dict[str, Any]) -> nn.Module:
    width = config.get("width", 64)
    return nn.Sequential(
        nn.Linear(64, width),
        nn.ReLU(),
        nn.Dropout(config.get("dropout", 0.0)),
        nn.Linear(width, 10),
    )


def data_creator(config: dict[str, Any]) -> tuple[DataLoader[Any], DataLoader[Any]]:
    from sklearn.datasets import load_digits  # slow to import, and only workers need it

    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(pixels, dtype=torch.float32)[order] / 16
    targets = torch.tensor(labels)[order]
    train = TensorDataset(images[NUM_VALIDATION:], targets[NUM_VALIDATION:])
    validation = TensorDataset(images[:NUM_VALIDATION], targets[:NUM_VALIDATION])
    return (
        DataLoader(train, batch_size=config.get(BATCH_SIZE, 32), shuffle=True),
        DataLoader(validation, batch_size=256),
    )


def optimizer_creator(model: nn.Module, config: dict[str, Any]) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=config.get("lr", 0.1), momentum=0.9)


loss_creator = nn.CrossEntropyLoss
