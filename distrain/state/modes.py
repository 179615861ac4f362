"""Training and eval mode, where they hold more than a call of ``model.train`` sets again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from distrain.checkpoint.format import State
from distrain.config import Config
from distrain.distributed.shards import local
from distrain.optimizers import parameters_of
from distrain.parallel.resharding import Take
from distrain.state.digest import digest
from distrain.state.inventory import Inventory
from distrain.state.part import Scope, StatePart
from distrain.state.weights import plain_name


class Modes(StatePart):
    """Owns the modes that training has given to parts of the models.

    As in a plain loop they last to the end of the epoch, however many calls that takes. A change
    of config ends them too, since it may be what they followed.
    """

    name, scope = "modes of the layers", Scope.REPLICATED

    def __init__(self, inventory: Inventory, config: Config) -> None:
        self._inventory, self._config = inventory, digest(config)
        self._changed: dict[str, bool] = {}

    @contextmanager
    def training(self) -> Iterator[None]:
        """Wraps a call of ``train``, once the models have the modes in which an epoch begins."""
        for optimizer in self.optimizers:
            optimizer.train()
        usual, changed = {}, self._still_changed()
        for name, module in self._modules():
            usual[name], module.training = module.training, changed.get(name, module.training)
        try:
            yield
        finally:
            self._changed = {
                name: module.training
                for name, module in self._modules()
                if module.training != usual.get(name, module.training)
            }

    @property
    def optimizers(self) -> list[Any]:
        """Those that have modes, as schedule-free ones do: ``eval`` moves the weights."""
        found = self._inventory.optimizers.values()
        return [item for item in found if hasattr(item, "train") and hasattr(item, "eval")]

    @contextmanager
    def optimizers_in_eval(self) -> Iterator[None]:
        """The weights then get their very bits back, which the optimizer's way back would round."""
        weights = _weights_of(optimizers := self.optimizers)
        before = [tensor.to("cpu", copy=True) for tensor in weights]
        for optimizer in optimizers:
            optimizer.eval()
        pairs = list(zip(_weights_of(optimizers), before, strict=True))
        # If nothing has moved, the user's code has called it already, and goes on from there.
        has_moved = not all(torch.equal(now.cpu(), old) for now, old in pairs)
        try:
            yield
        finally:
            if has_moved:
                for optimizer in optimizers:
                    optimizer.train()
                for now, old in zip(_weights_of(optimizers), before, strict=True):
                    now.copy_(old)

    def state_dict(self) -> State:
        changed = self._still_changed()
        return {"modes": {"config": self._config, "training": changed} if changed else None}

    def load_state_dict(self, state: State, take: Take) -> None:
        saved = state.get("modes")
        self._changed = dict(saved["training"]) if saved and saved["config"] == self._config else {}

    def _still_changed(self) -> dict[str, bool]:
        return self._changed if self._inventory.operator._distrain_step.position.batch else {}

    def _modules(self) -> Iterator[tuple[str, nn.Module]]:
        """A model that is in eval mode as a whole was left so by a pass that only looked."""
        for index, model in enumerate(self._inventory.components.models):
            for name, module in model.named_modules() if model.training else ():
                yield f"{index}.{plain_name(name)}", module


def _weights_of(optimizers: Sequence[Any]) -> list[Tensor]:
    return [local(p).detach() for p in parameters_of(optimizers) if p.requires_grad]
