"""Fashion-MNIST for the long runs, from Debian's package or the folder FASHION_MNIST_DIR."""

import os
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

from creators import fashion_mnist
from distrain import BATCH_SIZE


def folder() -> str:
    return os.environ.get("FASHION_MNIST_DIR", fashion_mnist.DEFAULT_DIR)


def load(prefix: str, num_images: int | None = None) -> TensorDataset:
    return fashion_mnist.load(folder(), prefix, num_images)


def data_creator(config: dict[str, Any]) -> tuple[DataLoader[Any], DataLoader[Any]]:
    train, test = (load(prefix, config.get("num_images")) for prefix in ("train", "t10k"))
    return DataLoader(train, config[BATCH_SIZE], shuffle=True), DataLoader(test, 250)


def mlp_parts(**config: Any) -> dict[str, Any]:
    """A trainer's keywords for the MLP of creators/fashion_mnist.py."""
    return {
        "model_creator": fashion_mnist.model_creator,
        "data_creator": data_creator,
        "optimizer_creator": torch.optim.SGD,
        "loss_creator": torch.nn.CrossEntropyLoss,
        "config": {BATCH_SIZE: 128, "width": 64, "lr": 0.05, "momentum": 0.9} | config,
        "seed": 0,
        "use_tqdm": False,
    }
