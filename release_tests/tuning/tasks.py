"""Three small tasks of different kinds, each with a training, a validation and a test split."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
from ray import tune
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from distrain import TorchTrainer
from release_tests import fashion

Splits = tuple[TensorDataset, TensorDataset, TensorDataset]

STEPS_PER_ITERATION = 25

_CONTEXT, _ALPHABET = 8, 128
_SGD_SPACE = {
    "lr": tune.loguniform(1e-3, 1.0),
    "momentum": tune.uniform(0.0, 0.95),
    "weight_decay": tune.loguniform(1e-6, 1e-2),
}
_ADAMW_SPACE = {
    "lr": tune.loguniform(1e-4, 1e-1),
    "weight_decay": tune.loguniform(1e-4, 1.0),
    "dropout": tune.uniform(0.0, 0.5),
}


@dataclass(frozen=True)
class Task:
    splits: Callable[[], Splits]
    model_creator: Callable[[dict[str, Any]], nn.Module]
    optimizer: type[torch.optim.Optimizer]
    loss: type[nn.Module]
    batch_size: int
    space: dict[str, Any]
    score: str  # "accuracy" or "loss"

    @property
    def metric(self) -> str:
        return f"val_{self.score}"

    @property
    def mode(self) -> str:
        return "max" if self.score == "accuracy" else "min"

    def data_creator(self, config: dict[str, Any]) -> tuple[DataLoader[Any], DataLoader[Any]]:
        training, validation, _ = self.splits()
        loader = DataLoader(training, self.batch_size, shuffle=True, drop_last=True)
        return loader, DataLoader(validation, len(validation))

    def trainable(self, seed: int) -> Any:
        """``cost`` is the validation score, with lower better. Nothing is chosen by ``test``."""
        lowest = math.inf

        def iterate(trainer: TorchTrainer, info: dict[str, Any]) -> dict[str, Any]:
            nonlocal lowest
            left = STEPS_PER_ITERATION
            while left:
                left -= trainer.train(left)["batch_count"]
            value = trainer.validate()[self.metric]
            cost = (value if self.mode == "min" else -value) if math.isfinite(value) else 1e30
            if cost >= lowest:  # it cannot win, so its test score is never looked at
                return {"cost": cost}
            lowest = cost
            return {"cost": cost, "test": self.score_of(trainer.get_model(), self.splits()[2])}

        return TorchTrainer.as_trainable(
            iterate,
            model_creator=self.model_creator,
            data_creator=self.data_creator,
            optimizer_creator=self.optimizer,
            loss_creator=self.loss,
            use_gpu=False,
            seed=seed,
        )

    @torch.no_grad()
    def score_of(self, model: nn.Module, split: TensorDataset) -> float:
        inputs, targets = split.tensors
        outputs = model.eval()(inputs)
        if self.score == "accuracy":
            return float((outputs.argmax(1) == targets).double().mean())
        return float(self.loss()(outputs, targets))


def _split(inputs: Tensor, targets: Tensor, sizes: list[int]) -> Splits:
    first, second, third = map(TensorDataset, inputs.split(sizes), targets.split(sizes))
    return first, second, third


@functools.cache
def images() -> Splits:
    """Fashion-MNIST at 14 x 14: 10,000 to train on, 2,000 more to validate on, and its test set."""
    parts = fashion.load("train", 12_000).tensors, fashion.load("t10k").tensors
    pixels, labels = map(torch.cat, zip(*parts, strict=True))
    return _split(nn.functional.avg_pool2d(pixels, 2).flatten(1), labels, [10_000, 2_000, 10_000])


@functools.cache
def patients() -> Splits:
    """The diabetes study of Efron and others, from scikit-learn, in standard units."""
    from sklearn.datasets import load_diabetes

    features, outcome = map(torch.tensor, load_diabetes(return_X_y=True))
    table = torch.column_stack([features, outcome]).float()
    table = table[torch.randperm(len(table), generator=torch.Generator().manual_seed(0))]
    table = (table - table[:222].mean(0)) / table[:222].std(0)
    return _split(table[:, :-1], table[:, -1:], [222, 110, 110])


@functools.cache
def characters() -> Splits:
    """The next character of Python's language reference, which Python ships for ``help``."""
    lines = dict.fromkeys(" ".join(line.split()) for t in topics.values() for line in t.split("\n"))
    order = torch.randperm(len(lines), generator=torch.Generator().manual_seed(0))
    text = "\n".join(map(list(lines).__getitem__, order.tolist())).encode("ascii", "replace")
    windows = torch.tensor(list(text[: 92_000 + _CONTEXT])).unfold(0, _CONTEXT + 1, 1)
    return _split(windows[:, :-1].clone(), windows[:, -1].clone(), [80_000, 2_000, 10_000])


def _perceptron(inputs: int, outputs: int, config: dict[str, Any]) -> nn.Sequential:
    dropout = [nn.Dropout(config["dropout"])] if "dropout" in config else []
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), *dropout, nn.Linear(64, outputs))


def _language_model(config: dict[str, Any]) -> nn.Module:
    head = _perceptron(_CONTEXT * 12, _ALPHABET, config)
    return nn.Sequential(nn.Embedding(_ALPHABET, 12), nn.Flatten(), *head)


TASKS = {
    "fashion": Task(
        images,
        functools.partial(_perceptron, 196, 10),
        torch.optim.SGD,
        nn.CrossEntropyLoss,
        64,
        _SGD_SPACE,
        "accuracy",
    ),
    "diabetes": Task(
        patients,
        functools.partial(_perceptron, 10, 1),
        torch.optim.AdamW,
        nn.MSELoss,
        16,
        _ADAMW_SPACE,
        "loss",
    ),
    "text": Task(
        characters,
        _language_model,
        torch.optim.AdamW,
        nn.CrossEntropyLoss,
        64,
        _ADAMW_SPACE,
        "loss",
    ),
}
