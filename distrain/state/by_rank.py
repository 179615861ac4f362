"""Notice optimizers and held modules whose state differs by rank, as with ZeRO or Muon."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from distrain.containers import leaves
from distrain.context import WorkerContext
from distrain.metrics.progress import Progress, ProgressCallback
from distrain.optimizers import is_from_torch, is_zero_redundancy
from distrain.state.digest import tensor_digest
from distrain.state.inventory import Inventory
from distrain.state.variables import VARIABLES, Variables

_LAST_EARLY_STEP = 32


class RankDifferences:
    """Owns the names of those objects. Their state is saved by rank.

    The ranks compare checksums whenever the step count has doubled: at once in the first steps, so
    that an early recovery knows of it, and later at the end of a call. The ``variables`` may part
    at any step, so those are compared after each call.
    """

    def __init__(self, context: WorkerContext, inventory: Inventory, variables: Variables) -> None:
        self._comm, self._inventory = context.comm, inventory
        self.names: set[str] = set()
        self._candidates: dict[str, Any] = {}
        self._compares, self._is_in_step = False, context.settings.wrap_ddp
        self.variables = variables
        if self._comm.size == 1:
            return
        self.names = {
            name for name, item in inventory.optimizers.items() if is_zero_redundancy(item)
        }
        if context.settings.wrap_ddp:  # otherwise the ranks need not take the same steps
            # torch's optimizers depend only on the gradients, which are the same on all ranks.
            self._candidates = {
                name: item
                for name, item in (inventory.optimizers | inventory.held).items()
                if inventory.is_saved(name)
                and not (is_from_torch(item) and name not in inventory.held)
            }
            # All ranks must compare or none, though only one may hold a module, such as an EMA.
            self._compares = any(self._comm.all_gather_object(bool(self._candidates)))

    @property
    def optimizers(self) -> list[str]:
        """The classes of the trainer's optimizers of which no other rank has a copy."""
        items = self._inventory.optimizers.items()
        own = self.names - self._inventory.held.keys()
        return [type(item).__name__ for name, item in items if name in own]

    def adopt(self, names: set[str]) -> None:
        """Take over what was known when a state was saved."""
        self.names |= names

    @contextmanager
    def watching(
        self, step: Callable[[], int], on_progress: ProgressCallback | None
    ) -> Iterator[ProgressCallback | None]:
        """Wraps a call of ``train``, and yields the callback for it. Collective."""
        compared = first = step()

        def compare_if_due() -> None:
            nonlocal compared
            if self._compares and step().bit_length() > compared.bit_length():
                compared = step()
                self._compare()

        def report(progress: Progress) -> bool:
            if step() <= _LAST_EARLY_STEP:
                compare_if_due()
            return bool(on_progress and on_progress(progress))

        yield report if self._compares and compared < _LAST_EARLY_STEP else on_progress
        compare_if_due()
        if self._is_in_step and step().bit_length() > first.bit_length():
            self._look_for_carried_tensors()
        self._compare_variables()

    def _look_for_carried_tensors(self) -> None:
        if self._comm.size > 1:
            own = VARIABLES not in self.names and self.variables.carries_tensors
            if b"\1" in self._comm.all_gather_bytes(bytes([own])):
                self.names.add(VARIABLES)

    def _compare_variables(self) -> None:
        if self.variables.may_differ_by_rank and self._comm.size > 1:
            # Once they differ, the rank stands in for a checksum that may be costly.
            own = self._comm.rank if VARIABLES in self.names else self.variables.checksum()
            if len(set(self._comm.all_gather_bytes(own.to_bytes(4)))) > 1:
                self.names.add(VARIABLES)

    def _compare(self) -> None:
        names = self._inventory.names()
        own = {name: self._checksum(name, names) for name in self._candidates.keys() - self.names}
        by_rank = self._comm.all_gather_object(own)
        everyones = set(own).intersection(*by_rank)
        self.names |= {name for name in everyones if len({o[name] for o in by_rank}) > 1}

    def _checksum(self, name: str, names: dict[Tensor, str]) -> int:
        item = self._inventory.held.get(name, self._candidates[name])
        if isinstance(item, nn.Module):
            state: Any = self._inventory.own_state(item)
        elif isinstance(item, Tensor):
            state = item
        elif is_from_torch(item):
            state = item.state_dict()
        else:
            state = self._inventory.attributes[name].state_dict(names)
        return sum(tensor_digest(leaf) for leaf in leaves(state) if isinstance(leaf, Tensor))
