"""An exponential moving average of the weights, as torch's ``AveragedModel`` keeps one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from distrain.distributed.shards import local
from distrain.state.weights import plain_name


class WeightAverage:
    """Owns the averages. A parameter that has never been trained needs none."""

    def __init__(self, decay: float, models: Sequence[nn.Module]) -> None:
        self._models, self._lerp = models, get_ema_multi_avg_fn(decay)
        self._in_models = set(nn.ModuleList(models).parameters())
        self.averages: dict[Tensor, Tensor] = {}

    def prepare(self, parameters: Sequence[Tensor]) -> None:
        """Before an update. The average of a parameter that was frozen so far is its value."""
        if (new := self._new(parameters)) and any(p in self.averages for p in parameters):
            self._start(new)

    @torch.no_grad()
    def update(self, parameters: Sequence[Tensor]) -> None:
        """After an update. The first one is copied."""
        if known := [p for p in parameters if p in self.averages]:
            averages = [local(self.averages[p]) for p in known]
            weights = [local(p).to(a.dtype) for p, a in zip(known, averages, strict=True)]
            self._lerp(averages, weights, None)
        self._start(self._new(parameters))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The models hold the averages in this block. They change places, to need no more room."""
        with ExitStack() as undo:
            for parameter, average in self.averages.items():
                weights, average = local(parameter).detach(), local(average)
                if weights.dtype == average.dtype:
                    _swap(weights, average)
                    undo.callback(_swap, weights, average)
                else:
                    undo.callback(weights.copy_, weights.clone())
                    weights.copy_(average)
            yield

    def state_dict(self) -> list[dict[str, Tensor]]:
        """For each model, the entries of its state dict that have an average."""
        return [
            {name: self.averages[p] for name, p in _named(model).items() if p in self.averages}
            for model in self._models
        ]

    def load_state_dict(self, state: Sequence[Any] | None, take: Callable[[Any], Any]) -> None:
        """Without a saved average, it starts anew."""
        self.averages = {}
        for model, saved in zip(self._models, state or (), strict=False):
            parameters = _named(model)
            for name, average in saved.items():
                if (parameter := parameters[name]) not in self.averages:
                    self.averages[parameter] = take(average).to(parameter.device, _dtype(parameter))

    def _new(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        missing = (p for p in parameters if p.requires_grad and p not in self.averages)
        return [p for p in missing if p in self._in_models and not nn.parameter.is_lazy(p)]

    def _start(self, parameters: Sequence[Tensor]) -> None:
        self.averages |= {p: p.detach().to(_dtype(p), copy=True) for p in parameters}


def _dtype(parameter: Tensor) -> torch.dtype:
    """At least float32: half precision would round a step of 0.1% away."""
    return torch.promote_types(parameter.dtype, torch.float32)


def _named(model: nn.Module) -> dict[str, Tensor]:
    return {plain_name(name): p for name, p in model.named_parameters(remove_duplicate=False)}


def _swap(first: Tensor, second: Tensor) -> None:
    held = first.clone()
    first.copy_(second)
    second.copy_(held)
