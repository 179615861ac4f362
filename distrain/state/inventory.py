"""A name for everything in a session that training can change."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distrain.context import Components
from distrain.operator import TrainingOperator, overrides
from distrain.optimizers import is_scheduler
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
        self.components, self._operator = components, operator
        found = dict(self._stateful_attributes())
        self.held = {name: value for name, value in found.items() if _can_be_saved(value)}
        self.saves_held = not overrides(operator, "state_dict")
        self._reported = set(self.held)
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

    def own_state(self, module: nn.Module) -> dict[str, Any]:
        """A held module's state, without the tensors that it shares with the models."""
        models = nn.ModuleList(self.components.models)
        shared = {id(tensor) for tensor in (*models.parameters(), *models.buffers())}
        entries = module.state_dict(keep_vars=True).items()
        return {name: value for name, value in entries if id(value) not in shared}

    def warn_of_unsaved(self) -> None:
        """Once for each attribute that has a state, which nothing saves."""
        for name, value in self._stateful_attributes() if self.saves_held else ():
            if name in self._reported or (
                isinstance(value, nn.Module) and not self.own_state(value)
            ):
                continue
            self._reported.add(name)
            advice = "Create it in setup, or give" if _can_be_saved(value) else "Give"
            warnings.warn(
                f"The operator's `{name.removeprefix('operator.')}` has a state that is not saved, "
                f"so a load, a recovery or a change of config resets it. {advice} the operator a "
                "state_dict and a load_state_dict.",
                stacklevel=1,
            )

    def _stateful_attributes(self) -> Iterator[tuple[str, Any]]:
        parts, operator = self.components, self._operator
        given = [*parts.models, *parts.wrapped_models, *parts.optimizers, *parts.schedulers]
        given += [parts.criterion, *parts.metrics.values()]
        seen = set(map(id, [*given, operator.train_loader, operator.validation_loader]))
        # It may have added to a list that it was given.
        lists: dict[str, Any] = {name: operator._distrain_step.given[name] for name in _LISTS}
        for attribute, value in (lists | vars(operator)).items():
            members: Any = [("", value)]
            if type(value) in (list, tuple, dict):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                members = ((f".{key}", item) for key, item in items)
            for suffix, item in members:
                has_state = hasattr(type(item), "load_state_dict") or _can_be_saved(item)
                if has_state and id(item) not in seen:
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
