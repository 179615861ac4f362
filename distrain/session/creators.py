"""Call the user's creators, and check what they return."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from distrain.compat.raysgd import REGISTERED_ROLES, Registration
from distrain.config import Config
from distrain.config_reads import ConfigTracker, needs_plain, untracked
from distrain.errors import ArgumentError
from distrain.optimizers import is_scheduler
from distrain.session import class_creators
from distrain.settings import Settings

_UPDATES = "updates_per_epoch"


@dataclass(frozen=True)
class Created:
    """What a creator returned, both unchanged and as a list."""

    returned: Any
    items: list[Any]


class Creators:
    """Owns one config and its trackers. A creator sees what earlier ones wrote into the config."""

    def __init__(
        self, settings: Settings, config: Config, registration: Registration | None = None
    ) -> None:
        if registration is None and settings.is_registered:
            registration = Registration.on_the_host(settings)
        self.registration = registration
        self._settings = settings
        self.config = config
        self.trackers: dict[str, ConfigTracker] = defaultdict(ConfigTracker)
        self._updates_per_epoch: int | None = None

    def data(self) -> Any:
        return self._call("data")

    def models(self) -> Created:
        created = _listed("model", self._call("model"), "a torch.nn.Module", _is_module)
        if not any(True for model in created.items for _ in model.parameters()):
            raise ArgumentError("model_creator returned a model with no parameters to train.")
        if self._settings.sync_batchnorm:
            items = [nn.SyncBatchNorm.convert_sync_batchnorm(model) for model in created.items]
            return Created(items[0] if _is_module(created.returned) else items, items)
        return created

    def optimizers(self, models: Created) -> Created:
        parameters = list(nn.ModuleList(models.items).parameters())
        is_class = class_creators.is_class(self._settings.optimizer_creator)
        returned = self._call("optimizer", model=parameters if is_class else models.returned)
        created = _listed("optimizer", returned, "a torch.optim.Optimizer", _is_optimizer)
        own = set(parameters)
        for optimizer in created.items:
            if not any(p in own for group in optimizer.param_groups for p in group["params"]):
                raise ArgumentError(
                    "A registered optimizer holds none of the models' parameters. Add the module "
                    "that it trains to `models`."
                    if self.registration
                    else "optimizer_creator returned an optimizer that holds none of the model's "
                    "parameters. Build it from the model that it is given."
                )
        return created

    def schedulers(self, optimizers: Created, updates_per_epoch: int | None) -> list[Any]:
        self._updates_per_epoch = updates_per_epoch
        if not self._has("scheduler"):
            return []
        if class_creators.is_class(self._settings.scheduler_creator):
            returned = [self._call("scheduler", optimizer=item) for item in optimizers.items]
        else:
            returned = self._call("scheduler", optimizer=optimizers.returned)
        return _listed("scheduler", returned, "a learning-rate scheduler", is_scheduler).items

    def criterion(self) -> Any:
        if not self._has("loss"):
            return None
        criterion = self._call("loss")
        if not callable(criterion) or isinstance(criterion, type):
            raise ArgumentError(
                "loss_creator must return a callable such as nn.MSELoss(), "
                f"but returned {describe(criterion)}."
            )
        return criterion

    def metrics(self) -> dict[str, Any]:
        if self._settings.metrics_creator is None:
            return {}
        returned = self._call("metrics")
        metrics = dict(returned.items()) if hasattr(returned, "items") else {}
        functions = {name: each for name, each in metrics.items() if not is_metric(each)}
        if not metrics or any(isinstance(f, type) or not callable(f) for f in functions.values()):
            raise ArgumentError(
                "metrics_creator must return a dict of torchmetrics metrics or functions by name, "
                f"but returned {describe(list(metrics.values()) or returned)}."
            )
        for name, function in functions.items():
            check_signature(f"metrics[{name!r}]", function, ["outputs", "targets"])
        return metrics

    def _has(self, role: str) -> bool:
        if self.registration is not None:
            return self._call(role) is not None
        return getattr(self._settings, f"{role}_creator") is not None

    def _call(self, role: str, **leading: Any) -> Any:
        tracker = self.trackers[role]
        try:
            return self._call_with(tracker.view(self.config), role, leading)
        except Exception as error:
            if not needs_plain(error):
                raise
        return self._call_with(tracker.plain(self.config), role, leading)

    def _call_with(self, view: Config, role: str, leading: dict[str, Any]) -> Any:
        if self.registration is not None and role in REGISTERED_ROLES:
            if role == "data" or self.registration.operator is None:
                self.registration.run_setup(view)
                self.config = untracked(view)
            return self.registration.part(role)
        name = f"{role}_creator"
        creator = getattr(self._settings, name)
        if role in class_creators.ROLES and class_creators.is_class(creator):
            args = [*leading.values()]
            keywords = class_creators.keywords_for(
                role, self._settings, view, self._steps_per_epoch
            )
        elif role == "scheduler" and _UPDATES in (signature := _signature(creator)).parameters:
            args, keywords = self._with_updates(signature, [*leading.values(), view])
        else:
            args, keywords = [*leading.values(), view], {}
            check_signature(name, creator, [*leading, "config"])
        try:
            returned = creator(*args, **keywords)
        except Exception as error:
            error.add_note(f"It was raised by {name}.")
            raise
        self.config = untracked(view)
        return returned

    def _with_updates(
        self, signature: inspect.Signature, args: list[Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """``updates_per_epoch`` may stand anywhere, and then the config may be left out."""
        wanted = signature.parameters[_UPDATES]
        others = [p for p in signature.parameters.values() if p is not wanted]
        try:
            bound = signature.replace(parameters=others).bind(*args[: max(len(others), 1)])
        except TypeError:
            raise ArgumentError(
                f"scheduler_creator is called as scheduler_creator(optimizer, config, {_UPDATES}), "
                f"but it takes {signature}."
            ) from None
        call = signature.bind_partial()
        call.arguments |= bound.arguments
        if (updates := self._steps_per_epoch(wanted.default is wanted.empty)) is not None:
            call.arguments[_UPDATES] = updates
        return list(call.args), call.kwargs

    def _steps_per_epoch(self, is_required: bool) -> int | None:
        if self._updates_per_epoch is None and is_required:
            raise ArgumentError(
                "The scheduler needs the updates in an epoch, but the training loader has no "
                "length. Size the schedule in steps, from the config."
            )
        # So a change of the data is a change of the schedule.
        self.trackers["scheduler"].reads.update(self.trackers["data"].reads)
        return self._updates_per_epoch


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # some built-in functions have none
        return inspect.Signature()


def check_signature(name: str, function: Callable[..., Any], arguments: list[str]) -> None:
    try:
        signature = inspect.signature(function)
    except ValueError:  # some built-in functions have none
        return
    try:
        signature.bind(*arguments)
    except TypeError:
        raise ArgumentError(
            f"{name} is called as {name}({', '.join(arguments)}), but it takes {signature}."
        ) from None


def describe(value: Any) -> str:
    if isinstance(value, type):
        return f"the class {value.__name__}"
    if isinstance(value, list | tuple):
        kinds = ", ".join(dict.fromkeys(type(item).__name__ for item in value))
        return f"a {type(value).__name__} of {len(value)}" + (f" ({kinds})" if kinds else "")
    return "None" if value is None else f"a {type(value).__name__}"


def _listed(role: str, returned: Any, kind: str, fits: Callable[[Any], bool]) -> Created:
    items = list(returned) if isinstance(returned, list | tuple) else [returned]
    if not items or not all(map(fits, items)):
        raise ArgumentError(
            f"{role}_creator must return {kind}, or a tuple or list of them, "
            f"but returned {describe(returned)}."
        )
    return Created(returned, items)


def _is_module(value: Any) -> bool:
    return isinstance(value, nn.Module)


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, Optimizer)


def is_metric(value: Any) -> bool:
    return _is_module(value) and all(
        hasattr(value, name) for name in ("update", "compute", "update_count")
    )
