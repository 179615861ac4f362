"""The models, and the position in the data, as parts of the state."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from torch import nn

from distrain.checkpoint.format import State
from distrain.data.reader import BatchReader, Position
from distrain.parallel.resharding import Take
from distrain.state.inventory import Inventory, set_requires_grad
from distrain.state.part import Scope, StatePart, fitting
from distrain.state.weights import load_weights, with_plain_names

if TYPE_CHECKING:
    from distrain.step.context import StepContext
    from distrain.step.loop import TrainLoop


class Models(StatePart):
    name, scope = "model", Scope.SHARDED

    def __init__(self, step: "StepContext", inventory: Inventory) -> None:
        self._step, self._inventory = step, inventory
        self._models: Sequence[nn.Module] = step.components.models

    def state_dict(self) -> State:
        built, weights_of = self._inventory.requires_grad, self._step.strategy.model_state
        flags = {name: p.requires_grad for p, name in self._inventory.names().items()}
        return {
            "models": [with_plain_names(weights_of(model)) for model in self._models],
            "requires_grad": {name: on for name, on in flags.items() if on != built.get(name)},
        }

    def load_state_dict(self, state: State, take: Take) -> None:
        for model, saved in zip(self._models, state["models"], strict=True):
            with fitting(self.name):
                load_weights(model, saved)
        if (changed := state["requires_grad"]) is not None:
            parameters = self._inventory.parameters()
            flags = self._inventory.requires_grad | changed
            set_requires_grad({parameters[name]: flags[name] for name in flags.keys() & parameters})


class DataPosition(StatePart):
    name, scope = "position", Scope.REPLICATED

    def __init__(self, step: "StepContext", loop: "TrainLoop", reader: BatchReader) -> None:
        self._step, self._loop, self._reader = step, loop, reader

    def state_dict(self) -> State:
        position = asdict(self._step.position) | {
            "global_batch_size": self._reader.global_batch_size,
            "batches_per_epoch": self._reader.num_batches_left(Position()),
        }
        return {"seed": self._step.seed, "epoch": position.pop("epoch"), "position": position}

    def load_state_dict(self, state: State, take: Take) -> None:
        with fitting(self.name):
            saved, size = state["position"], self._reader.global_batch_size
            counts = {key: saved[key] for key in ("batch", "sample", "global_step", "global_batch")}
            position = Position(state["epoch"], **counts, stream=saved.get("stream"))
            if size is not None and size != saved["global_batch_size"]:
                position = replace(position, batch=position.sample // size)
        self._step.seed = state["seed"]
        self._loop.seek(position)
