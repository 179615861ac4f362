"""Trained state outside the models: in the loss, and in parameters that an operator adds."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from distrain.checkpoint.format import State
from distrain.checkpoint.snapshot import snapshot
from distrain.config import same
from distrain.context import Components
from distrain.parallel.resharding import Take
from distrain.state.part import Scope, StatePart, fitting


class Extras(StatePart):
    """Build it after the operator's ``setup``."""

    name, scope = "loss or added parameter", Scope.REPLICATED

    def __init__(self, components: Components) -> None:
        self._components = components
        # The buffers of torch's own losses, such as class weights, never change.
        is_torchs = type(components.criterion).__module__ == nn.MSELoss.__module__
        is_stateful = isinstance(components.criterion, nn.Module) and not is_torchs
        self.loss: nn.Module = components.criterion if is_stateful else nn.Module()
        self._initial = snapshot(dict(self.loss.named_buffers()))

    @property
    def parameters(self) -> list[Tensor]:
        """Those that the optimizers hold now, and the models do not."""
        components = self._components
        in_models = set(nn.ModuleList(components.models).parameters())
        groups = [group for optimizer in components.optimizers for group in optimizer.param_groups]
        optimized = dict.fromkeys(p for group in groups for p in group["params"])
        return [p for p in optimized if p not in in_models]

    def state_dict(self) -> State:
        """A buffer that training has not changed is a hyperparameter, so it is not saved."""
        buffers = self.loss.named_buffers()
        moved = {name: b for name, b in buffers if not same(b, self._initial.get(name))}
        return {"extras": {"parameters": self.parameters, "loss_buffers": moved}}

    @torch.no_grad()
    def load_state_dict(self, state: State, take: Take) -> None:
        own = state["extras"]
        with fitting(self.name):
            for parameter, saved in zip(self.parameters, own["parameters"], strict=True):
                parameter.copy_(saved.view(parameter.shape))
            for name, buffer in self.loss.named_buffers():
                buffer.copy_(own["loss_buffers"].get(name, self._initial.get(name, buffer)))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        # Restore each module's mode, since a loss may hold a network that is always in eval mode.
        modes = [(module, module.training) for module in self.loss.modules()]
        self.loss.eval()
        try:
            yield
        finally:
            for module, was_training in modes:
                module.training = was_training
