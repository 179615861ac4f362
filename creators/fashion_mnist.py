"""A two-layer perceptron for Zalando Research's Fashion-MNIST, read from a folder of idx files.

``config["data_dir"]`` names the folder. The default is where Debian's package
``dataset-fashion-mnist`` puts the files. ``config["num_images"]`` keeps only so many of each set.
"""

import gzip
import math
import struct
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from distrain import BATCH_SIZE

DEFAULT_DIR = "/usr/share/datasets/fashion-mnist"
_UNSIGNED_BYTES = b"\0\0\x08"


def read_idx(folder: Path, name: str) -> torch.Tensor:
    """Read the file ``name`` or ``name.gz``."""
    path = next((p for p in (folder / name, folder / f"{name}.gz") if p.is_file()), None)
    if path is None:
        raise FileNotFoundError(
            f"{folder} holds neither {name} nor {name}.gz. Set config['data_dir'] to the folder "
            "of the four Fashion-MNIST files, or install Debian's dataset-fashion-mnist."
        )
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):  # browsers unpack some files and keep their names
        content = gzip.decompress(content)
    if len(content) < 8 or not content.startswith(_UNSIGNED_BYTES):
        raise ValueError(f"{path} is not an idx file of bytes.")
    shape = struct.unpack_from(f">{content[3]}I", content, 4)
    values = bytearray(memoryview(content)[4 + 4 * len(shape) :])
    if len(values) != math.prod(shape):
        raise ValueError(f"{path} holds {len(values)} values, but its header promises {shape}.")
    return torch.frombuffer(values, dtype=torch.uint8).view(shape)


def load(folder: str | Path, prefix: str, num_images: int | None = None) -> TensorDataset:
    """The set "train" or "t10k", with images of shape 1 x 28 x 28 in [0, 1]."""
    folder = Path(folder).expanduser()
    images = read_idx(folder, f"{prefix}-images-idx3-ubyte")[:num_images]
    labels = read_idx(folder, f"{prefix}-labels-idx1-ubyte")[:num_images]
    return TensorDataset(images.unsqueeze(1).float().div_(255), labels.long())


def model_creator(config: dict[str, Any]) -> nn.Module:
    width, dropout = config.get("width", 512), config.get("dropout", 0.0)
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(784, width),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(width, 10),
    )


def data_creator(config: dict[str, Any]) -> tuple[DataLoader[Any], DataLoader[Any]]:
    folder, num_images = config.get("data_dir", DEFAULT_DIR), config.get("num_images")
    train, test = (load(folder, prefix, num_images) for prefix in ("train", "t10k"))
    return (
        DataLoader(train, batch_size=config.get(BATCH_SIZE, 64), shuffle=True),
        DataLoader(test, batch_size=512),
    )


optimizer_creator = torch.optim.Adam
loss_creator = nn.CrossEntropyLoss
