"""Let a new session take over the models of the old one, or else clear the device for its own.

The models are taken over only if building them again would give the same, apart from the weights.
"""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from distrain.config import Key, overlapping
from distrain.containers import leaves
from distrain.distributed.communicator import Communicator
from distrain.distributed.shards import is_sharded
from distrain.engine.config_tracker import ConfigTracker
from distrain.engine.creators import Created
from distrain.fast_paths import hooks
from distrain.operator import TrainingOperator, overrides

# What an operator is given that a change of config replaces, even if the models stay.
_REPLACED = frozenset(
    (
        *("optimizer", "optimizers", "scheduler", "schedulers", "criterion", "metrics"),
        *("train_loader", "validation_loader", "updates_per_epoch", "__dict__"),
    )
)


@dataclass
class BuiltModels:
    """The models, what ``setup`` made beside them, and all that the two depended on."""

    created: Created
    wrapped: list[Any]
    seed: int
    place: tuple[int, int]  # rank and world size
    trackers: dict[str, ConfigTracker]
    written: dict[Key, Any]  # what model_creator wrote into the config
    are_new: bool  # false if model_creator may return the same modules again
    requires_grad: dict[Tensor, bool]  # as model_creator left it
    ran_collectives: bool
    modes: dict[nn.Module, bool]  # whether each module was in training mode, before setup
    digests: dict[Tensor, int]  # of the weights as they were made, if frozen ones are not saved
    # The session fills in the rest as it goes on building.
    is_entangled: bool = False  # with something that is built anew, so they cannot be taken over
    requires_grad_by_setup: dict[Tensor, bool] = field(default_factory=dict)
    operator: TrainingOperator | None = None  # only one that has a setup
    operator_attributes: dict[str, Any] = field(default_factory=dict)
    always_in_eval: list[nn.Module] = field(default_factory=list)
    first_operator_hook_id: int = 0
    num_hooks: int = 0

    def fit(self, changed: set[Key], seed: int, comm: Communicator) -> bool:
        """Whether a session that differs in these config keys can take them over."""
        reads = set().union(*(tracker.reads for tracker in self.trackers.values()))
        is_moved = self.operator is not None and self.place != (comm.rank, comm.size)
        if self.is_entangled or is_moved or seed != self.seed or overlapping(changed, reads):
            return False
        models = nn.ModuleList(self.created.items)
        has_same_parameters = set(models.parameters()) == self.requires_grad.keys()
        return has_same_parameters and count_hooks(self.created.items) == self.num_hooks


class WeightReads(TorchDispatchMode):
    """Notes whether the block computes with a parameter. Shapes and flags do not count."""

    found = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found |= any(isinstance(leaf, nn.Parameter) for leaf in leaves(list(args)))
        return func(*args, **(kwargs or {}))


def has_setup(operator: TrainingOperator) -> bool:
    return overrides(operator, "setup") or overrides(operator, "__init__")


def count_hooks(models: list[nn.Module]) -> int:
    return sum(map(hooks.count_hooks, nn.ModuleList(models).modules()))


def requires_grad_of(parameters: Iterable[Tensor]) -> dict[Tensor, bool]:
    return {parameter: parameter.requires_grad for parameter in parameters}


def set_requires_grad(flags: dict[Tensor, bool]) -> None:
    for parameter, flag in flags.items():
        if parameter.requires_grad != flag:
            parameter.requires_grad = flag


def count_collectives(comm: Communicator) -> int:
    """A number that grows when the user's code runs a collective or makes a process group."""
    group: Any = comm.group
    if not dist.is_initialized() or comm.group is not dist.group.WORLD:
        return 0
    # Private torch API, with no public equivalent.
    return int(group._get_sequence_number_for_group() + dist.get_pg_count())


@contextmanager
def noting_new_modules() -> Iterator[weakref.WeakValueDictionary[int, nn.Module]]:
    """Collects the modules that are given a parameter, copied or unpickled in the block, by id."""
    found: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
    set_state = nn.Module.__setstate__  # a copy runs no hook

    def noting(module: nn.Module, state: Any) -> None:
        set_state(module, state)
        found[id(module)] = module

    nn.Module.__setstate__ = noting  # type: ignore[method-assign]
    try:
        with nn.modules.module.register_module_parameter_registration_hook(
            lambda module, *_: found.update({id(module): module})
        ):
            yield found
    finally:
        nn.Module.__setstate__ = set_state  # type: ignore[method-assign]


def are_among(models: list[nn.Module], new_modules: Mapping[int, nn.Module]) -> bool:
    """Whether all modules that have parameters are. Otherwise the creator has found them made."""
    modules = nn.ModuleList(models).modules()
    return all(id(m) in new_modules for m in modules if any(True for _ in m.parameters(False)))


@contextmanager
def noting_replaced_reads(operator: TrainingOperator) -> Iterator[set[str]]:
    """Collects which of its optimizers, loaders and the like the operator uses in the block."""
    kind, used = type(operator), set[str]()
    if kind is TrainingOperator:
        yield used
        return
    own, lookup = vars(kind).get("__getattribute__"), kind.__getattribute__

    def noting(instance: Any, name: str) -> Any:
        if instance is operator and name in _REPLACED:
            used.add(name)
        return lookup(instance, name)

    kind.__getattribute__ = noting  # type: ignore[method-assign]
    try:
        yield used
    finally:
        del kind.__getattribute__
        if own is not None:
            kind.__getattribute__ = own  # type: ignore[method-assign]


def move_to_host(tensors: Iterable[Tensor]) -> None:
    """In place, so that whatever refers to a tensor no longer holds the device's memory.

    Shards stay, since FSDP refers to their memory.
    """
    for tensor in tensors:
        if not (nn.parameter.is_lazy(tensor) or tensor.is_cpu or is_sharded(tensor)):
            tensor.data = tensor.data.cpu()


@contextmanager
def on_the_host(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Move the tensors off their devices, and back if the block fails."""
    places = [(tensor, tensor.device) for tensor in tensors if not tensor.is_cpu]
    try:
        move_to_host(tensor for tensor, _ in places)
        yield
    except BaseException:
        for tensor, device in places:
            if tensor.device != device:
                tensor.data = tensor.data.to(device)
        raise
