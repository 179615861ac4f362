"""What scripts for RaySGD 1.x need: operators that build and register their parts in ``setup``.

Such a ``setup`` stands for all the creators. It runs where ``data_creator`` would, and the session
then asks its ``Registration`` for each part.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, ValuesView
from typing import Any, ClassVar, NoReturn, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from distrain.config import Config
from distrain.constants import SCHEDULER_STEP
from distrain.context import Components, WorkerContext
from distrain.data.reader import Position
from distrain.distributed.communicator import Communicator
from distrain.errors import ArgumentError
from distrain.fast_paths.hooks import next_hook_id
from distrain.metrics.log_buffer import LogBuffer
from distrain.metrics.meters import is_dummy_batch
from distrain.metrics.step_log import StepMetricsLog
from distrain.metrics.timers import Timers
from distrain.parallel.half_weights import widen
from distrain.settings import NO_APEX, Creator, Settings

F = TypeVar("F", bound=Callable[..., Any])

REGISTERED_ROLES = ("data", "model", "optimizer", "scheduler", "loss")
NO_DATASET = (
    "train(dataset=...) is not supported. Return a ray.data.Dataset from data_creator, or pass one "
    "to self.register_data."
)
COUNT_UPDATES = (
    "To count an epoch's updates in setup, divide the data set's length by the global batch size "
    "times accumulate_batches, and round up."
)
NO_LOCAL_OPERATOR = (
    "There is no get_local_operator, since no worker need be in this process. Use "
    "trainer.apply_all_operators(fn), or trainer.get_model() for the model."
)
_TUNE_METHODS = {
    "_setup": "setup",
    "_train": "step",
    "_save": "save_checkpoint",
    "_restore": "load_checkpoint",
    "_stop": "cleanup",
}


class RegisteringOperator:
    """The methods of ``TrainingOperator`` that come from RaySGD 1.x."""

    _distrain_step: Any
    _distrain_is_registered = False
    _distrain_keywords: ClassVar[dict[str, Any]] = {}  # for the trainer, from `from_creators`

    def register(
        self,
        *,
        models: Any,
        optimizers: Any,
        criterion: Any = None,
        schedulers: Any = None,
        ddp_args: Mapping[str, Any] | None = None,
        apex_args: Any = None,
    ) -> tuple[Any, ...]:
        """In ``setup``, hand over the parts to train, so that the trainer needs no creators.

        Args:
            models: A module, or a list of them. They move to ``self.device``.
            optimizers: An optimizer, or a list of them.
            criterion: The loss function.
            schedulers: A scheduler, or a list of them.
            ddp_args: Added to the trainer's own ``ddp_args``.
            apex_args: An error under fp16, as there is no apex. Otherwise unused.

        Returns:
            ``models`` and ``optimizers``, then ``criterion`` and ``schedulers`` if they were given.
        """
        registration = _registration_of(self, "register")
        if apex_args and registration.context.settings.precision_name == "fp16":
            raise ArgumentError(NO_APEX)
        # Unused parameters need no option, so that one alone does not select the DDP path.
        if dict(ddp_args or {}).keys() - {"find_unused_parameters"}:
            registration.ddp_args = dict(ddp_args or {})
        models, optimizers, schedulers = (
            list(given) if isinstance(given, Iterator | ValuesView) else given
            for given in (models, optimizers, schedulers)
        )
        registration.add_parts(models, optimizers, criterion, schedulers)
        return models, optimizers, *(part for part in (criterion, schedulers) if part is not None)

    def register_data(self, *, train_loader: Any = None, validation_loader: Any = None) -> None:
        """In ``setup``, before or after ``register``, hand over the loaders.

        Args:
            train_loader: Over all the data. distrain splits it among the workers.
            validation_loader: The same, or a dict of them by name.
        """
        _registration_of(self, "register_data").add_loaders(train_loader, validation_loader)

    @classmethod
    def from_creators(
        cls,
        model_creator: Creator,
        optimizer_creator: Creator,
        data_creator: Creator | None = None,
        loss_creator: Creator | None = None,
        scheduler_creator: Creator | None = None,
        serialize_data_creation: bool = True,
    ) -> Any:
        """An operator class that brings its creators along, and that may be subclassed.

        Args:
            model_creator: As for ``TorchTrainer``, and so are the other arguments.
            data_creator: Without it, a subclass calls ``register_data`` in its ``setup``.
        """
        if data_creator is not None:
            keywords = {
                "model_creator": model_creator,
                "optimizer_creator": optimizer_creator,
                "data_creator": data_creator,
                "loss_creator": loss_creator,
                "scheduler_creator": scheduler_creator,
                "serialize_data_creation": serialize_data_creation,
            }
            return type("CreatorOperator", (cls,), {"_distrain_keywords": keywords})

        if isinstance(optimizer_creator, type) or isinstance(scheduler_creator, type):
            raise ArgumentError(
                "Without a data_creator, from_creators needs functions for the optimizer and the "
                "scheduler, and not classes."
            )

        def setup(self: Any, config: Config) -> None:
            models = model_creator(config)
            optimizers = optimizer_creator(models, config)
            schedulers = scheduler_creator(optimizers, config) if scheduler_creator else None
            is_class = isinstance(loss_creator, type)
            criterion = loss_creator and loss_creator(*(() if is_class else (config,)))
            self.register(
                models=models, optimizers=optimizers, criterion=criterion, schedulers=schedulers
            )
            cls.setup(self, config)  # type: ignore[attr-defined]

        return type("CreatorOperator", (cls,), {"setup": setup})

    @classmethod
    def from_ptl(cls, *args: Any, **keywords: Any) -> NoReturn:
        """Raises, and says how to train a LightningModule."""
        raise ArgumentError(
            "from_ptl is not supported. Return the LightningModule from model_creator, call its "
            "configure_optimizers in optimizer_creator, and move its training_step into the "
            "train_batch of a TrainingOperator."
        )


class _GivenSoFar(dict[str, Any]):
    def __missing__(self, name: str) -> NoReturn:
        raise ArgumentError(
            f"A setup that registers its loaders cannot know {name} yet. {COUNT_UPDATES}"
        )


class Registration:
    """Owns what one run of ``setup`` has registered. Meanwhile it is the operator's step."""

    position = Position()

    def __init__(self, context: WorkerContext) -> None:
        self.context, self.given, self.used = context, _GivenSoFar(), set[str]()
        self.operator: Any = None
        self.is_used = False  # by a session, so that the next one needs a new registration
        self.first_operator_hook_id = 0
        self.earlier_parameters: Mapping[int, torch.Tensor] = {}  # noted by whoever runs it
        self.ddp_args: dict[str, Any] = {}
        self._parts: dict[str, Any] = {}

    @classmethod
    def on_the_host(cls, settings: Settings) -> "Registration":
        """For parts that are only looked at."""
        cpu = torch.device("cpu")
        alone = Communicator(), Timers(cpu), LogBuffer(), StepMetricsLog()
        return cls(WorkerContext(settings, cpu, *alone))

    def run_setup(self, config: Config) -> None:
        kind: Any = self.context.settings.training_operator_cls
        self._parts, self.given = {}, _GivenSoFar(train_loader=None, validation_loader=None)
        self._show()
        self.operator = kind(config, self)
        self.operator.setup(config)
        for role, call in (("model", "register(...)"), ("data", "register_data(train_loader=...)")):
            if self.part(role) is None:
                raise ArgumentError(
                    f"{role}_creator is required, unless the operator's setup calls self.{call}."
                )
        # RaySGD's loop puts the model in training mode, and steps any self.scheduler.
        for model in self._trained_models():
            if not model.training:
                model.train()
        scheduler, registered = self.operator.scheduler, self._parts["scheduler"] or []
        is_stepped = self.context.settings.scheduler_step_freq in ("batch", "epoch")
        if is_stepped and hasattr(scheduler, "step") and scheduler not in registered:
            self._parts["scheduler"] = [*registered, scheduler]

    def part(self, role: str) -> Any:
        """What the creator of that role would have returned."""
        parts = self._parts
        if role == "data" and parts.get("train") is not None:
            return parts["train"], parts.get("validation")
        return parts.get(role)

    def add_parts(self, models: Any, optimizers: Any, criterion: Any, schedulers: Any) -> None:
        if "model" in self._parts:
            raise ArgumentError("setup calls self.register twice. Pass lists to one call.")
        for name, given, kind in (
            ("models", models, nn.Module),
            ("optimizers", optimizers, Optimizer),
        ):
            if not (items := _as_list(given)) or not all(isinstance(i, kind) for i in items):
                raise ArgumentError(
                    f"register needs {name} to be a torch {kind.__name__} or a list of them, not "
                    f"{given!r}."
                )
        for module in (*_as_list(models), criterion):
            if isinstance(module, nn.Module) and not any(p.is_cuda for p in module.parameters()):
                module.to(self.context.device)
        widen(_as_list(models), self.context.settings)  # before setup can copy them
        self._parts |= {"model": models, "optimizer": optimizers, "loss": criterion}
        self._parts["scheduler"] = _as_list(schedulers) or None
        for model in self._trained_models():
            model.train()  # now, so that the rest of setup can leave modules in eval mode
        self.first_operator_hook_id = next_hook_id()
        self._show()
        items = _as_list(optimizers)
        is_open = "optimizer" not in vars(self.operator) and self.operator.optimizer is items[0]
        if len(items) > 1 and is_open:
            self.operator.optimizer = items  # all of them, until the operator chooses one

    def add_loaders(self, train: Any, validation: Any) -> None:
        given = {"train": train, "validation": validation}
        self._parts |= {name: loader for name, loader in given.items() if loader is not None}
        self.given.update({f"{name}_loader": self._parts.get(name) for name in given})

    def finished_operator(self, step: Any) -> Any:
        """Where it holds a model or a loader, it gets the compiled model and its rank's batches."""
        self.is_used, operator = True, self.operator
        train, validation = self.part("data")
        pairs = list(zip(_as_list(self._parts["model"]), step.given["models"], strict=True))
        if validation is not None and not isinstance(validation, Mapping):
            pairs.append((validation, step.given["validation_loader"]))
        pairs.append((train, step.given["train_loader"]))  # last, to win if one loader serves both
        swaps = {id(original): view for original, view in pairs}
        for name in vars(operator).keys() - {"config"}:
            vars(operator)[name] = _swapped(vars(operator)[name], swaps)
        operator._distrain_step, operator._distrain_is_registered = step, True
        if step.context.settings.precision_name != self.context.settings.precision_name:
            operator.use_fp16 = step.context.settings.precision_name == "fp16"
        return operator

    def _trained_models(self) -> list[nn.Module]:
        """Those that an optimizer updates. A teacher keeps the mode that it came in."""
        optimizers = _as_list(self._parts["optimizer"])
        updated = {p for item in optimizers for group in item.param_groups for p in group["params"]}
        return [
            model
            for model in _as_list(self._parts["model"])
            if any(p.requires_grad and p in updated for p in model.parameters())
        ]

    def _show(self) -> None:
        """Give the rest of ``setup`` what it has registered so far."""
        models, *others = (
            _as_list(self.part(role)) for role in ("model", "optimizer", "scheduler")
        )
        components = Components(models, models, others[0], others[1], self.part("loss"), {})
        self.given.update(components.by_attribute())


class AverageMeter:
    """One worker's running mean, in ``avg``, beside ``val``, ``sum`` and ``count``."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.val: Any = 0
        self.sum: Any = 0
        self.avg: Any = 0
        self.count = 0

    def update(self, val: Any, n: int = 1) -> None:
        """Add a mean over ``n`` samples. A dummy batch is ignored."""
        if n and not is_dummy_batch.get():
            self.val, self.sum, self.count = val, self.sum + val * n, self.count + n
            self.avg = self.sum / self.count


def override(base: type) -> Callable[[F], F]:
    """A decorator for a method, which checks that ``base`` has one of the same name."""

    def checked(method: F) -> F:
        if not hasattr(base, method.__name__):
            raise ArgumentError(f"{base.__name__} has no method `{method.__name__}` to override.")
        return method

    return checked


def with_operators_creators(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The trainer's keywords, with those that ``from_creators`` has put into its operator."""
    own = getattr(keywords.get("training_operator_cls"), "_distrain_keywords", {})
    for name in own:
        if name.endswith("_creator") and own[name] and keywords.get(name) not in (None, own[name]):
            raise ArgumentError(f"{name} is given both to TorchTrainer and to from_creators.")
    is_serial = own.get("serialize_data_creation", True)
    creators = {name: value for name, value in own.items() if callable(value)}
    return dict(keywords) | creators | ({} if is_serial else {"serialize_data_creation": False})


def chosen_optimizers(operator: Any) -> list[Any]:
    """What the default step updates: all, or as in RaySGD the choice of one that registers."""
    return _as_list(operator.optimizer if operator._distrain_is_registered else operator.optimizers)


def later_arguments(operator: Any, num_steps: int | None, epoch: int) -> dict[str, Any]:
    """Those keywords of ``train_epoch``'s later signature that it has."""
    later = {"num_steps": num_steps, "epoch_idx": epoch}
    names = inspect.signature(operator.train_epoch).parameters.keys()
    return {name: value for name, value in later.items() if name in names}


def with_scheduler_step(operator: Any, info: dict[str, Any] | None) -> dict[str, Any]:
    """In 1.x the schedulers step whatever ``info`` an override passes on. In 0.8 it decides."""
    if info is not None and not _is_of_1x(operator):
        return info
    return {SCHEDULER_STEP: operator._distrain_step.updater.schedulers.frequency, **(info or {})}


def refuse_old_tune_methods(trainable: type) -> None:
    for old, new in _TUNE_METHODS.items():
        if old in vars(trainable) and new not in vars(trainable):
            raise ArgumentError(
                f"Tune no longer calls `{old}`, which {trainable.__name__} defines. Rename it to "
                f"`{new}`, or to another name if it is a helper of your own."
            )


def _registration_of(operator: RegisteringOperator, method: str) -> Registration:
    if not isinstance(step := operator._distrain_step, Registration):
        raise ArgumentError(
            f"self.{method} is for the setup of an operator that builds all its parts. Take the "
            "creators out of TorchTrainer, or data_creator out of from_creators, or drop the call."
        )
    return step


def _is_of_1x(operator: RegisteringOperator) -> bool:
    return operator._distrain_is_registered or bool(operator._distrain_keywords)


def _swapped(value: Any, swaps: Mapping[int, Any]) -> Any:
    """Its replacement, or a list, tuple or dict with its items' replacements."""
    if id(value) in swaps or type(value) not in (list, tuple, dict):
        return swaps.get(id(value), value)
    items = list(value.values() if type(value) is dict else value)
    if not any(id(item) in swaps for item in items):
        return value
    items = [swaps.get(id(item), item) for item in items]
    return dict(zip(value, items, strict=True)) if type(value) is dict else type(value)(items)


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
