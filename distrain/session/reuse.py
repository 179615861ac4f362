"""Let a new session take over the models of the old one, or else clear the device for its own.

The models are taken over only if building them again would give the same, apart from the weights.
That is judged by what the creators and ``setup`` have read, and by what they have left behind.
"""

import functools
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from distrain.checkpoint.snapshot import is_state_container
from distrain.config import Key, overlapping
from distrain.config_reads import ConfigTracker, TrackedConfig
from distrain.containers import map_leaves
from distrain.distributed.communicator import Communicator
from distrain.distributed.shards import is_sharded
from distrain.fast_paths import hooks
from distrain.operator import TrainingOperator
from distrain.session.creators import Created
from distrain.session.frozen_parts import FrozenPart
from distrain.state.inventory import set_requires_grad

_CACHE: Any = type(functools.cache(id))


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
    frozen_parts: list[FrozenPart]
    digests: dict[Tensor, int]  # of the weights as they were made, if frozen ones are not saved
    # The session fills in the rest as it goes on building.
    must_rebuild: bool = False  # since they depend on something that is built anew
    gives_same_optimizers: Callable[[], bool] = lambda: False  # from the weights as they are now
    requires_grad_by_setup: dict[Tensor, bool] = field(default_factory=dict)
    operator: TrainingOperator | None = None  # only one that has a setup
    operator_values: list[Any] = field(default_factory=list)  # in its attributes, after setup
    always_in_eval: list[nn.Module] = field(default_factory=list)
    first_operator_hook_id: int = 0
    num_hooks: int = 0

    def can_be_kept(self, changed: set[Key], seed: int, comm: Communicator) -> bool:
        """Whether a session that differs in these config keys can take them over."""
        reads = set().union(*(tracker.reads for tracker in self.trackers.values()))
        if self.must_rebuild or seed != self.seed or overlapping(changed, reads):
            return False
        is_moved = self.place != (comm.rank, comm.size)
        if self.operator is not None and (is_moved or self._may_be_stale(self.operator)):
            return False
        has_same_parameters = set(nn.ModuleList(self.created.items).parameters()) == set(
            self.requires_grad
        )
        if not has_same_parameters or count_hooks(self.created.items) != self.num_hooks:
            return False
        flags = requires_grad_of(self.requires_grad)
        try:
            set_requires_grad(self.requires_grad)
            return self.gives_same_optimizers()
        finally:
            set_requires_grad(flags)

    def _may_be_stale(self, operator: TrainingOperator) -> bool:
        """Whether training has given it a value that a new operator would not get from its state.

        That may stem from the old optimizer or loss, as a learning rate that it has cached does.
        """
        if _has_cached_results(operator):
            return True
        explained = {
            id(value) for value in (*self.operator_values, *values_in(operator.state_dict()))
        }
        return any(id(value) not in explained for value in values_of(operator))


def _has_cached_results(operator: TrainingOperator) -> bool:
    """``functools.cache`` keeps them outside the attributes, for as long as the operator lives."""
    members = [member for kind in type(operator).__mro__ for member in vars(kind).values()]
    members += [member.fget for member in members if isinstance(member, property)]
    found = (*members, *values_of(operator))
    return any(type(item) is _CACHE and item.cache_info().currsize for item in found)


def values_of(operator: TrainingOperator) -> list[Any]:
    return values_in([value for name, value in vars(operator).items() if name != "_distrain_step"])


def values_in(held: Any) -> list[Any]:
    """Without the config's, since walking it would count as reading every key."""
    found: list[Any] = []
    map_leaves(found.append, held, is_state_container)
    return [value for value in found if not isinstance(value, TrackedConfig)]


def count_hooks(models: list[nn.Module]) -> int:
    return sum(map(hooks.count_hooks, nn.ModuleList(models).modules()))


def requires_grad_of(parameters: Iterable[Tensor]) -> dict[Tensor, bool]:
    return {parameter: parameter.requires_grad for parameter in parameters}


def count_collectives(comm: Communicator) -> int:
    """A number that grows when the user's code runs a collective or makes a process group."""
    if not dist.is_initialized() or comm.group is not dist.group.WORLD:
        return 0
    return comm.count_collectives() + dist.get_pg_count()


def existing_parameters() -> Mapping[int, Tensor]:
    """All in this process, by id. Each instance refers to its class."""
    kinds = (nn.Parameter, *nn.Parameter.__subclasses__())
    return weakref.WeakValueDictionary(
        {id(found): found for found in gc.get_referrers(*kinds) if type(found) in kinds}
    )


def are_new(models: Sequence[nn.Module], earlier: Mapping[int, Tensor]) -> bool:
    """Whether a creator has made all their parameters, and has not found some made."""
    return not any(id(p) in earlier or is_sharded(p) for p in nn.ModuleList(models).parameters())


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
