"""What the contenders train, and the clock that times them all alike, from inside the loss."""

import contextlib
import json
import os
import resource
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from release_tests import fashion

GLOBAL_BATCH_SIZE = 128
VOCABULARY, LENGTH = 1000, 16


def mlp(width: int = 512) -> nn.Module:
    layers = [nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(width, 10))


def cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def small() -> nn.Module:
    """Its step is nearly all overhead, as a short step on a GPU is."""
    return nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))


class Residual(nn.Module):
    """Two residual blocks, with no ``nn.Sequential`` for the channels-last fast path to take."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.stem = nn.Conv2d(1, width, 4, stride=4)
        self.convs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(4))
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for _ in range(4))
        self.head = nn.Linear(width * 7 * 7, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        value = self.stem(images)
        for first in (0, 2):
            inner = self.norms[first](self.convs[first](value)).relu()
            value = (value + self.norms[first + 1](self.convs[first + 1](inner))).relu()
        return self.head(value.flatten(1))


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.narrow, self.middle = _conv(inputs, width, 1), _conv(width, width, 3, stride)
        self.widen = _conv(width, 4 * width, 1)
        self.shortcut = (
            nn.Identity() if inputs == 4 * width else _conv(inputs, 4 * width, 1, stride)
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        inner = self.middle(self.narrow(images).relu_()).relu_()
        return (self.widen(inner) + self.shortcut(images)).relu_()


def resnet(depths: tuple[int, ...] = (3, 4, 6, 3), width: int = 64) -> nn.Module:
    """By default ResNet-50, for ten classes."""
    layers, inputs = [_conv(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(_Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
            inputs = 4 * width << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10))


class Transformer(nn.Module):
    def __init__(
        self, width: int = 64, depth: int = 2, length: int = LENGTH, heads: int = 4
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.zeros(length, width))
        layer = nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=depth)
        self.head = nn.Linear(width, 10)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(self.tokens(tokens) + self.positions).mean(1))


class Sentences(Dataset[tuple[torch.Tensor, int]]):
    """Lists of tokens, in which about every fifth ends in the digit that is the label."""

    def __init__(self, size: int) -> None:
        generator = torch.Generator().manual_seed(0)
        labels = torch.randint(10, (size, 1), generator=generator)
        tokens = torch.randint(VOCABULARY, (size, LENGTH), generator=generator)
        is_telling = torch.rand(size, LENGTH, generator=generator) < 0.2
        self._tokens = torch.where(is_telling, tokens // 10 * 10 + labels, tokens).tolist()
        self._labels = labels.flatten().tolist()

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.tensor(self._tokens[index]), self._labels[index]


def images(size: int) -> TensorDataset:
    """Beyond Fashion-MNIST's 60,000, the images repeat."""
    tensors = fashion.load("train", size).tensors
    return TensorDataset(*(tensor[torch.arange(size) % len(tensor)] for tensor in tensors))


@dataclass(frozen=True)
class Workload:
    make_model: Callable[[], nn.Module]
    make_data: Callable[[int], Any]
    steps_per_epoch: int
    epochs: int = 2
    warm_up_steps: int = 20


WORKLOADS = {
    "MLP": Workload(mlp, images, 150),
    "CNN": Workload(cnn, images, 60),
    "residual": Workload(Residual, images, 60),
    "transformer": Workload(Transformer, Sentences, 60),
    "MLP, 10 times the data": Workload(mlp, images, 1500, epochs=1),
    "MLP, 10 times the parameters": Workload(partial(mlp, 2220), images, 150, epochs=1),
}


@dataclass(frozen=True)
class Job:
    """One workload, as one contender is to run it."""

    name: str
    num_workers: int
    device: str
    folder: str  # for the clocks' readings
    root_pid: int  # of the contender's first process
    share: float = 1.0  # of the workload's steps, for a quick look

    @property
    def epochs(self) -> int:
        return WORKLOADS[self.name].epochs

    @property
    def steps_per_epoch(self) -> int:
        return max(2, round(WORKLOADS[self.name].steps_per_epoch * self.share))

    @property
    def batch_size(self) -> int:
        return GLOBAL_BATCH_SIZE // self.num_workers

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return WORKLOADS[self.name].make_model()

    def dataset(self) -> Any:
        return WORKLOADS[self.name].make_data(self.steps_per_epoch * GLOBAL_BATCH_SIZE)

    def criterion(self) -> nn.Module:
        return _ClockedLoss(self)


class _ClockedLoss(nn.CrossEntropyLoss):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job, self._num_steps = job, job.epochs * job.steps_per_epoch
        self._num_untimed = max(1, int(WORKLOADS[job.name].warm_up_steps * job.share))
        self._losses: list[torch.Tensor] = []
        self._times: list[float] = []

    def forward(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        loss = super().forward(output, target)
        self._losses.append(loss.detach())
        if len(self._losses) - 1 in (0, self._num_untimed, self._num_steps - 1):
            loss.item()  # which waits for a GPU
            self._times.append(time.time())
        if len(self._losses) == self._num_steps:
            self._write(len(target))
        return loss

    def _write(self, batch_size: int) -> None:
        first, start, end = self._times[0], self._times[-2], self._times[-1]
        root, total_bytes = psutil.Process(self._job.root_pid), 0
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total_bytes += process.memory_full_info().pss
        reading = {
            "name": self._job.name,
            "first_step_at": first,
            "samples": (self._num_steps - 1 - self._num_untimed) * batch_size,
            "seconds": end - start,
            "loss": torch.stack(self._losses[-self._job.steps_per_epoch :]).mean().item(),
            "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
            "total_mb": total_bytes / 2**20,
        }
        Path(self._job.folder, f"{self._job.name}-{os.getpid()}").write_text(json.dumps(reading))
