"""Watch a worker's batches and updates from outside its step, which knows nothing of this.

A probe replaces methods of one session's objects. They end with the check's processes.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distrain.check import variables
from distrain.check.batches import is_random, named_parts
from distrain.check.variables import Variables
from distrain.commands import command
from distrain.data.loader import batch_size_of, is_indexed, is_presplit
from distrain.data.ray_data import Stream
from distrain.data.reader import LocalBatch
from distrain.distributed.shards import local
from distrain.optimizers import StepHooks, parameters_of
from distrain.state.digest import content_digest, tensor_digest
from distrain.state.weights import plain_name
from distrain.worker import Worker

T = TypeVar("T")

_NUM_SAMPLED = 2**16  # elements of a large tensor whose order a checksum minds
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size

_attached: list["Probe"] = []


def attach(worker: Worker, kind: type["Probe"], *arguments: Any) -> None:
    _attached[:] = [kind(worker, *arguments)]


@command(carries_state=True, has_timeout=True)
def ask(worker: Worker, method: Callable[..., T], *arguments: Any) -> T:
    return method(attached(), *arguments)


def attached() -> "Probe":
    return _attached[0]


class Facts(NamedTuple):
    """Of one rank's training data, and of what it trains."""

    batch_size: int | None  # None if its batches stay whole
    is_random: bool
    is_presplit: bool
    is_from_ray: bool
    num_optimizers: int


class Probe:
    """Calls ``on_batch`` for each training batch, and ``on_update`` with the final gradients."""

    def __init__(self, worker: Worker) -> None:
        self.session = session = worker.session
        self.strategy, self.rank = session.step.strategy, worker.context.comm.rank
        wrap(session.training, "read", lambda read, *where: map(self.on_batch, read(*where)))
        wrap(self.strategy, "agree_on_update", self._agree_on_update)
        wrap(self.strategy, "global_closure", self._global_closure)
        for name, optimizer in session.inventory.optimizers.items():
            if name in session.inventory.held:
                StepHooks(optimizer, lambda own, *_: self._updating([own]), lambda *_: None)

    def on_batch(self, batch: LocalBatch) -> LocalBatch:
        return batch

    def on_update(self, parameters: dict[str, Tensor], options: dict[str, Any]) -> None:
        """``options`` are those of the optimizers' groups, such as ``lr``."""

    def facts(self) -> Facts:
        """It loads a batch, so ask it last."""
        session, loader = self.session, self.session.training.loader
        return Facts(
            batch_size_of(loader),
            is_random(loader, session.step.seed),
            is_presplit(session.context, loader),
            isinstance(loader, Stream),
            len(session.inventory.optimizers),
        )

    def variables(self) -> Variables:
        return variables.capture(self.session)

    def set_variables(self, by_rank: Sequence[Variables]) -> None:
        variables.assign(self.session, by_rank[self.rank])

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        for prefix, root in self.session.inventory.modules().items():
            for name, module in root.named_modules(prefix=prefix):
                yield self._short(name), module

    def weights(self) -> dict[str, Tensor]:
        """The parameters, and the buffers that are not caches."""
        inventory = self.session.inventory
        inventory.refresh()
        found = dict(inventory.names())
        for prefix, module in inventory.modules().items():
            saved = set(map(plain_name, module.state_dict(keep_vars=True)))
            for name, buffer in module.named_buffers():
                if plain_name(name) in saved:
                    found.setdefault(buffer, f"{prefix}.{name}")
        lazy = nn.parameter.is_lazy
        return {self._short(name): tensor for tensor, name in found.items() if not lazy(tensor)}

    def checksums(self) -> dict[str, int]:
        return {name: checksum(tensor) for name, tensor in self.weights().items()}

    def _short(self, name: str) -> str:
        name = plain_name(name)
        if len(self.session.components.models) > 1:
            return name
        return "model" if name == "models.0" else name.removeprefix("models.0.")

    def _agree_on_update(self, agree: Callable[..., None], optimizers: Any) -> None:
        agree(optimizers)
        if optimizers:
            self._updating(optimizers)

    def _global_closure(self, build: Callable[..., Any], closure: Any, optimizer: Any) -> Any:
        synced = build(closure, optimizer)

        def watched() -> Any:
            loss = synced()
            self._updating([optimizer])
            return loss

        return watched

    def _updating(self, optimizers: Sequence[Optimizer]) -> None:
        self.strategy.wait_for_reduction()
        names, options = self.session.inventory.names(), dict[str, Any]()
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        for index, group in enumerate(groups):
            suffix = f" of group {index}" * (len(groups) > 1)
            numbers = {key: value for key, value in group.items() if _is_option(value)}
            options |= {f"`{key}`{suffix}": float(value) for key, value in numbers.items()}
        with torch.no_grad():
            self.on_update({self._short(names[p]): p for p in parameters_of(optimizers)}, options)


@dataclass
class Step:
    """Checksums of what one rank has seen in one step. The keys name them to the user."""

    batches: dict[str, int] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    gradients: dict[str, int] = field(default_factory=dict)
    weights: dict[str, int] = field(default_factory=dict)
    num_updates: int = 0


class Checksums(Probe):
    """For runs that must agree bit for bit."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self._step = Step()

    def on_batch(self, batch: LocalBatch) -> LocalBatch:
        found = {name: content_digest(value) for name, value in named_parts(batch.data)}
        _fold(self._step.batches, found)
        return batch

    def on_update(self, parameters: dict[str, Tensor], options: dict[str, Any]) -> None:
        # The last layers come first, as in the backward pass.
        found = ((name, p.grad) for name, p in reversed(parameters.items()))
        _fold(self._step.gradients, {name: checksum(g) for name, g in found if g is not None})
        self._step.options = options | self._step.options
        self._step.num_updates += 1

    def end_step(self) -> Step:
        step, self._step = self._step, Step()
        step.weights = self.checksums()
        return step

    def end_epoch(self) -> None:
        """Skip the rest of it, as an operator may. A stream's own position could not follow."""
        step = self.session.step
        if step.position.batch and is_indexed(self.session.training.loader):
            self.session.loop.close_batches()
            step.transaction.is_at_epoch_end = True
            step.end_epoch_if_done(step_schedulers=step.updater.schedulers.frequency == "epoch")


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Have calls of one object's method go to ``around(method, ...)``."""
    setattr(owner, name, functools.partial(around, getattr(owner, name)))


def checksum(tensor: Tensor) -> int:
    """Of this rank's rows. A large tensor is added up where it is, which is far quicker."""
    tensor = local(tensor).detach()
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized
    if not is_plain or tensor.numel() <= _NUM_SAMPLED or tensor.element_size() not in _INTEGERS:
        return tensor_digest(tensor)
    flat = tensor.reshape(-1)
    bits = flat.view(_INTEGERS[tensor.element_size()])
    return hash(
        (tensor_digest(flat[:: len(flat) // _NUM_SAMPLED]), int(bits.sum(dtype=bits.dtype)))
    )


def _fold(checksums: dict[str, int], more: dict[str, int]) -> None:
    for name, value in more.items():
        checksums[name] = hash((checksums.get(name, 0), value))


def _is_option(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, Tensor) and value.numel() == 1)
