"""Fashion-MNIST for the long runs, from Debian's package or the folder FASHION_MNIST_DIR."""

import os

from torch.utils.data import TensorDataset

from creators import fashion_mnist


def folder() -> str:
    return os.environ.get("FASHION_MNIST_DIR", fashion_mnist.DEFAULT_DIR)


def load(prefix: str, num_images: int | None = None) -> TensorDataset:
    return fashion_mnist.load(folder(), prefix, num_images)
