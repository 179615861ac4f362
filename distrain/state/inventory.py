"""A name for everything in a session that training can change."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distrain.context import Components
from distrain.errors import ArgumentError
from distrain.operator import TrainingOperator, overrides
from distrain.optimizers import is_scheduler, parameters_of
from distrain.state.attributes import Attributes
from distrain.state.optimizers import Layout, layout_of, membership
from distrain.state.weights import plain_name

_LISTS = ("models", "optimizers", "schedulers")


class Inventory:
    """Owns those names, and what the named objects were like at the end of ``setup``.

    Names look like ``models.0.head.weight``, ``optimizers.0`` and ``operator.teacher``. What an
    operator *holds* is a module, parameter, optimizer or scheduler of its own, in an attribute.
    """

    def __init__(
        self, components: Components, operator: TrainingOperator, device: torch.device
    ) -> None:
        self.components, self.operator, self._device = components, operator, device
        self.held = dict(self._held_now())
        self.saves_held = not overrides(operator, "state_dict")
        self._held_by_setup = set(self.held)
        self.optimizers: dict[str, Any] = _numbered("optimizers", components.optimizers)
        self.optimizers |= {k: v for k, v in self.held.items() if isinstance(v, Optimizer)}
        self.schedulers: dict[str, Any] = _numbered("schedulers", components.schedulers)
        self.schedulers |= {k: v for k, v in self.held.items() if is_scheduler(v)}
        self._unnamed: dict[Tensor, str] = {}
        names = self.names()
        self._unnamed = {p: name for p, name in names.items() if name.startswith("unnamed.")}
        self.requires_grad = {name: p.requires_grad for p, name in names.items()}
        self.built_parameters = {name: membership(found) for name, found in self.layouts().items()}
        self.attributes = {
            name: Attributes(item, names, device)
            for name, item in (self.optimizers | self.schedulers).items()
        }

    def is_saved(self, name: str) -> bool:
        """An operator that has a ``state_dict`` saves what it holds by itself."""
        return self.saves_held or name not in self.held

    def modules(self) -> dict[str, nn.Module]:
        modules = _numbered("models", self.components.models)
        if isinstance(self.components.criterion, nn.Module):
            modules["criterion"] = self.components.criterion
        return modules | {k: v for k, v in self.held.items() if isinstance(v, nn.Module)}

    def names(self) -> dict[Tensor, str]:
        """Each parameter's name. One that only an optimizer refers to gets a number."""
        names: dict[Tensor, str] = {}
        for prefix, module in self.modules().items():
            for name, parameter in module.named_parameters(prefix):
                names.setdefault(parameter, plain_name(name))
        for name, value in self.held.items():
            if isinstance(value, Tensor):
                names.setdefault(value, name)
        names = self._unnamed | names
        groups = (group for item in self.optimizers.values() for group in item.param_groups)
        others = dict.fromkeys(p for group in groups for p in group["params"] if p not in names)
        return names | {p: f"unnamed.{i}" for i, p in enumerate(others, len(self._unnamed))}

    def parameters(self) -> dict[str, Tensor]:
        return {name: parameter for parameter, name in self.names().items()}

    def layouts(self) -> dict[str, Layout]:
        names = self.names()
        return {name: layout_of(optimizer, names) for name, optimizer in self.optimizers.items()}

    def refuse_replaced(self, created: Collection[Tensor]) -> None:
        """``created`` has the models' parameters from which the optimizers were built."""
        optimized = set(parameters_of(list(self.optimizers.values())))
        if not any(p in created for p in self._unnamed):
            return
        for name, parameter in nn.ModuleList(self.components.models).named_parameters():
            if parameter.requires_grad and parameter not in created and parameter not in optimized:
                raise ArgumentError(
                    f"`{plain_name(name).partition('.')[2]}` would never be trained: setup has "
                    "replaced weights of the model, and the optimizer still holds the old ones. "
                    "Resize or replace layers in model_creator."
                )

    def own_state(self, module: nn.Module) -> dict[str, Any]:
        """A held module's state, without the tensors that it shares with the models."""
        models = nn.ModuleList(self.components.models)
        shared = {id(tensor) for tensor in (*models.parameters(), *models.buffers())}
        entries = module.state_dict(keep_vars=True).items()
        return {name: value for name, value in entries if id(value) not in shared}

    @property
    def made_later(self) -> list[str]:
        """What the operator holds, and a new one would not."""
        return sorted(self.held.keys() - self._held_by_setup)

    def refresh(self) -> None:
        """Follow the operator, which may have replaced or added what it holds."""
        if not self.saves_held:
            return
        found = dict(self._held_now())
        for name in self.made_later:
            if name not in found:
                for items in (self.held, self.optimizers, self.schedulers, self.attributes):
                    items.pop(name, None)
        for name, item in found.items():
            if self.held.get(name) is item or (name not in self.held and not self._owns(item)):
                continue
            self.held[name] = item
            if not isinstance(item, nn.Module | Tensor):
                (self.optimizers if isinstance(item, Optimizer) else self.schedulers)[name] = item
                self.attributes[name] = Attributes(item, self.names(), self._device)

    def ids_of_parts(self) -> set[int]:
        """Of the objects that are saved as what they are, or not at all."""
        return self._ids_of_given() | set(map(id, self.held.values()))

    def _owns(self, item: Any) -> bool:
        """Whether it has a state that the models do not have."""
        if isinstance(item, Tensor):
            return item not in set(nn.ModuleList(self.components.models).parameters())
        return not isinstance(item, nn.Module) or bool(self.own_state(item))

    def _ids_of_given(self) -> set[int]:
        parts, given = self.components, self.operator._distrain_step.given
        found = [*parts.models, *parts.wrapped_models, *parts.optimizers, *parts.schedulers]
        found += [parts.criterion, *parts.metrics.values()]
        found += [given["train_loader"], given["validation_loader"]]
        return {id(item) for item in found if item is not None}

    def _held_now(self) -> Iterator[tuple[str, Any]]:
        operator, seen = self.operator, self._ids_of_given()
        # It may have added to a list that it was given.
        lists: dict[str, Any] = {name: operator._distrain_step.given[name] for name in _LISTS}
        for attribute, value in (lists | vars(operator)).items():
            members: Any = [("", value)]
            if type(value) in (list, tuple, dict):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                members = ((f".{key}", item) for key, item in items)
            for suffix, item in members:
                if _can_be_saved(item) and id(item) not in seen:
                    seen.add(id(item))
                    yield f"operator.{attribute}{suffix}", item


def set_requires_grad(flags: dict[Tensor, bool]) -> None:
    for parameter, flag in flags.items():
        if parameter.requires_grad != flag:
            parameter.requires_grad = flag


def _can_be_saved(value: Any) -> bool:
    drives = isinstance(getattr(value, "__dict__", {}).get("optimizer"), Optimizer)
    return isinstance(value, nn.Module | nn.Parameter | Optimizer) or (
        drives and not isinstance(value, TrainingOperator) and is_scheduler(value)
    )


def _numbered(prefix: str, items: list[Any]) -> dict[str, Any]:
    return {f"{prefix}.{index}": item for index, item in enumerate(items)}
