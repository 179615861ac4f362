"""The creators of tables.yaml: a classifier for any of scikit-learn's small tables."""

from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

optimizer_creator = torch.optim.AdamW
loss_creator = nn.CrossEntropyLoss


def model_creator(config: dict[str, Any]) -> nn.Module:
    sizes = [config["num_features"], *config["hidden"]]
    layers = [m for pair in pairwise(sizes) for m in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(sizes[-1], config["num_classes"]))


def data_creator(config: dict[str, Any]) -> tuple[DataLoader[Any], DataLoader[Any]]:
    from sklearn import datasets

    features, labels = getattr(datasets, f"load_{config['dataset']}")(return_X_y=True)
    config.update(num_features=features.shape[1], num_classes=int(labels.max()) + 1)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    inputs, targets = torch.tensor(features).float()[order], torch.tensor(labels)[order]
    cut = len(labels) * 2 // 3
    inputs = (inputs - inputs[:cut].mean(0)) / inputs[:cut].std(0)
    training = TensorDataset(inputs[:cut], targets[:cut])
    validation = TensorDataset(inputs[cut:], targets[cut:])
    return DataLoader(training, 16, shuffle=True), DataLoader(validation, 256)
