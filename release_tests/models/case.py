"""One model with its data, as a plain loop and as a trainer take them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

from distrain import BATCH_SIZE

SEED, LR = 0, 0.01
# Two workers' shares are uneven, and in the fifth step one of them has no sample.
GLOBAL_BATCH, NUM_TRAINING = 9, 38
_RANDOM_RATE = re.compile(r"dropout|drop_prob|drop_rate|layerdrop|jitter|mask_\w+_prob")


def own_loss(model: nn.Module, batch: Any) -> Tensor:
    loss: Tensor = model(**batch).loss
    return loss


@dataclass(frozen=True)
class Case:
    kind: str
    name: str
    libraries: tuple[str, ...]
    build: Callable[[], nn.Module]
    draw_sample: Callable[[], Any]
    plain_loss: Callable[[Any, Any], Tensor] = own_loss
    keywords: Mapping[str, Any] = field(default_factory=dict)  # of the trainer
    is_sum: bool = False

    def model(self, config: Mapping[str, Any]) -> nn.Module:
        model = self.build()
        return model if config["as_it_comes"] else _without_chance(model)

    def optimizer(self, model: nn.Module, _: Any = None) -> torch.optim.Optimizer:
        """Adam would hide a gradient of the wrong size, and magnify rounding."""
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return torch.optim.SGD(trained, LR / 100 if self.is_sum else LR, momentum=0.9)

    def loaders(self, config: Mapping[str, Any]) -> tuple[DataLoader[Any], ...]:
        with torch.random.fork_rng():
            torch.manual_seed(1)
            sets: list[Any] = [
                [self.draw_sample() for _ in range(size)] for size in (NUM_TRAINING, GLOBAL_BATCH)
            ]
        return tuple(DataLoader(each, config[BATCH_SIZE], collate_fn=collate) for each in sets)

    def trainer_keywords(self, as_it_comes: bool, batch_size: int = GLOBAL_BATCH) -> dict[str, Any]:
        """Unless the model stays ``as_it_comes``, it has no dropout and frozen BatchNorm."""
        return {
            "model_creator": self.model,
            "data_creator": self.loaders,
            "optimizer_creator": self.optimizer,
            "config": {BATCH_SIZE: batch_size, "as_it_comes": as_it_comes},
            "seed": SEED,
            "use_gpu": False,
            "use_tqdm": False,
            **self.keywords,
        }


def collate(samples: list[Any]) -> Any:
    """Pads to the longest, as Hugging Face's collators do."""
    if not isinstance(samples[0], Mapping):
        return default_collate(samples)
    return {name: _joined(name, [each[name] for each in samples]) for name in samples[0]}


def _joined(name: str, values: list[Any]) -> Any:
    if isinstance(values[0], bool):  # an option of the forward pass
        return values[0]
    if isinstance(values[0], Mapping):  # a detector's boxes
        return values
    pad = partial(pad_sequence, batch_first=True, padding_value=-100 if name == "labels" else 0)
    return pad(values) if values[0].ndim else torch.stack(values)


def _without_chance(model: nn.Module) -> nn.Module:
    """Masks and batch statistics are each worker's own, so no plain loop could match them."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.eval().requires_grad_(False)
        for owner in filter(None, (vars(module), vars(vars(module).get("config", module)))):
            rates = (k for k, v in owner.items() if type(v) is float and _RANDOM_RATE.search(k))
            owner.update(dict.fromkeys(rates, 0.0))
    return model
