"""The optimizers, the schedulers and what an operator holds, as one part of the state."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distrain.checkpoint.format import State
from distrain.containers import leaves
from distrain.distributed.communicator import Communicator
from distrain.errors import CheckpointError
from distrain.optimizers import has_state
from distrain.parallel.resharding import Take
from distrain.state import optimizers
from distrain.state.by_rank import RankDifferences
from distrain.state.digest import tensor_digest
from distrain.state.inventory import Inventory
from distrain.state.part import Scope, StatePart, fitting
from distrain.state.variables import VARIABLES
from distrain.state.weights import load_weights, plain_name, with_plain_names

Saved = dict[str, dict[str, Any]]  # by an object's name, its `state` and its `attributes`


class Objects(StatePart):
    name, scope = "optimizer", Scope.SHARDED

    def __init__(
        self, comm: Communicator, inventory: Inventory, differing: RankDifferences
    ) -> None:
        self._comm, self._inventory, self._differing = comm, inventory, differing
        self._variables = differing.variables
        self._refresh()

    def _refresh(self) -> None:
        inventory = self._inventory
        inventory.refresh()
        items = inventory.optimizers | inventory.schedulers | inventory.held
        self._items = {name: item for name, item in items.items() if inventory.is_saved(name)}

    def state_dict(self) -> State:
        self._refresh()
        components, saved = self._inventory.components, self.saved(self._items)
        if (variables := self._variables.state_dict()) or VARIABLES in self._differing.names:
            saved[VARIABLES] = {"state": None, "attributes": variables}
        ranks = range(self._comm.size)
        state = {
            "optimizers": [None] * len(components.optimizers),
            "schedulers": [None] * len(components.schedulers),
            "held": {},
            "attributes": {},
            "parameter_names": self._inventory.layouts(),
            "by_rank": {
                name: [saved.get(name) if rank == self._comm.rank else None for rank in ranks]
                for name in sorted(self._differing.names)
            },
        }
        return with_objects(state, saved)

    def saved(self, names: Iterable[str]) -> Saved:
        inventory, found = self._inventory, {}
        parameter_names = inventory.names()
        for name in filter(self._items.__contains__, names):
            if isinstance(item := self._items[name], Optimizer):
                state: Any = optimizers.offered_state(item)
            elif isinstance(item, nn.Module):
                state = with_plain_names(inventory.own_state(item))
            else:
                state = item if isinstance(item, Tensor) else scheduler_state(item)
            attributes = inventory.attributes.get(name)
            found[name] = {
                "state": state,
                "attributes": attributes.state_dict(parameter_names) if attributes else {},
            }
        return found

    def for_this_rank(self, state: State) -> State:
        """With this rank's own entry in place of each object that differs by rank."""
        comm, own = self._comm, {}
        for name, entries in state["by_rank"].items():
            if len(entries) == comm.size and entries[comm.rank] is not None:
                own[name] = entries[comm.rank]
            elif name not in (*state["held"], VARIABLES):  # which are rank 0's then
                kind = type(self._inventory.optimizers[name]).__name__
                raise CheckpointError(
                    f"{kind} has another state on each of {len(entries)} workers, so it resumes "
                    "only on as many, and from a state that has all of them."
                )
        state = with_objects(state, own)
        self._refresh()
        self._variables.check(state["attributes"].get(VARIABLES, {}))
        if comm.size > 1:
            self._differing.adopt(state["by_rank"].keys() & {*self._items, VARIABLES})
        return state

    def owners(self, state: State) -> Iterator[tuple[Any, Any]]:
        """The saved moments and attributes, each with the parameter that it belongs to."""
        parameters, by_name = self._inventory.parameters(), _by_name(state)
        for name, layout in (self._inventory.layouts() | state["parameter_names"]).items():
            saved = by_name.get(name) or {}
            keys = (key for group in saved.get("param_groups", ()) for key in group["params"])
            for key, owner in zip(
                keys, (owner for group in layout for owner in group), strict=False
            ):
                found = leaves(saved.get("state", {}).get(key))
                yield from ((value, parameters.get(owner)) for value in found)
        for encoded in state["attributes"].values():
            yield from _owners_in_attribute(list(encoded.values()), parameters)

    def load_state_dict(self, state: State, take: Take) -> None:
        for name in set(self._inventory.made_later) - state["held"].keys():
            self._variables.reset(name.partition(".")[2])  # the state is from before it was made
        self._refresh()
        parameters = self._inventory.parameters()
        for name, saved in _by_name(state).items():
            if (item := self._items.get(name)) is None:  # saved by another kind of operator
                continue
            kind = name.partition(".")[0]
            with fitting(f"`{name}`" if kind == "operator" else kind.removesuffix("s")):
                if isinstance(item, Tensor):
                    item.detach().copy_(saved.view(item.shape))
                elif isinstance(item, nn.Module):
                    self._load_module(state, name, saved)
                else:
                    self._load_stepper(
                        state, name, take([saved, state["attributes"].get(name)]), parameters
                    )
        with fitting("attribute"):
            self._variables.load(state["attributes"].get(VARIABLES, {}))

    def _load_stepper(
        self, state: State, name: str, own: list[Any], parameters: dict[str, Tensor]
    ) -> None:
        """An optimizer or a scheduler."""
        item, attributes = self._items[name], self._inventory.attributes[name]
        saved, saved_attributes = own
        if saved_attributes is not None:
            attributes.reset(parameters)
        if not isinstance(item, Optimizer):
            load_scheduler(item, saved)
        else:
            if (layout := state["parameter_names"].get(name)) is None:
                optimizers.check_shapes(item, saved)
            else:
                self._check_parameters(state, name)
                optimizers.arrange(item, layout, parameters)
            optimizers.load_offered_state(item, saved, ("state",) in (saved_attributes or {}))
        attributes.load(saved_attributes or {}, parameters)

    def _check_parameters(self, state: State, name: str) -> None:
        """Groups may differ through training, but not because the creators build them so."""
        built = (state["origin"].get("built") or {}).get("parameters", {}).get(name)
        saved = optimizers.membership(state["parameter_names"][name])
        if built is not None and self._inventory.built_parameters[name] not in (built, saved):
            raise ValueError("it was built for other parameters, or other groups of them")

    @torch.no_grad()
    def _load_module(self, state: State, name: str, saved: Any) -> None:
        module = self._items[name]
        own = {plain_name(key): value for key, value in self._inventory.own_state(module).items()}
        shapes = [{k: getattr(v, "shape", None) for k, v in each.items()} for each in (own, saved)]
        built = (state["origin"].get("built") or {}).get("constants", {})
        # One of another shape that training has never changed, such as a teacher, is a setting.
        if shapes[0] != shapes[1] and all(
            built.get(f"{name}.{key}") == tensor_digest(value)
            for key, value in saved.items()
            if isinstance(value, Tensor)
        ):
            return
        if own.keys() != saved.keys():
            raise ValueError(f"`{min(own.keys() ^ saved.keys())}` is in only one of them")
        if saved:
            load_weights(module, saved, is_strict=False)


def with_objects(state: State, objects: Saved) -> State:
    copied = ("optimizers", "schedulers", "held", "attributes")
    state = state | {key: state[key].copy() for key in copied}
    for name, saved in objects.items():
        key, _, index = name.partition(".")
        if key == "operator":
            state["held"][name] = saved["state"]
        elif name != VARIABLES:
            state[key][int(index)] = saved["state"]
        state["attributes"][name] = saved["attributes"]
    return state


def scheduler_state(scheduler: Any) -> dict[str, Any]:
    if not has_state(scheduler):  # its attributes are all there is
        return {}
    # A warm-up wrapper's state often holds the scheduler that it wraps, optimizer and all.
    return {
        name: scheduler_state(value) if has_state(value) else value
        for name, value in scheduler.state_dict().items()
    }


def load_scheduler(scheduler: Any, saved: dict[str, Any]) -> None:
    if not has_state(scheduler):
        return
    for name, value in scheduler.state_dict().items():
        if has_state(value):
            load_scheduler(value, saved[name])
            saved[name] = value
    scheduler.load_state_dict(saved)


def _by_name(state: State) -> dict[str, Any]:
    kinds = ("optimizers", "schedulers")
    numbered = {f"{kind}.{i}": saved for kind in kinds for i, saved in enumerate(state[kind])}
    return numbered | dict(state["held"])


def _owners_in_attribute(encoded: Any, parameters: dict[str, Tensor]) -> Iterator[tuple[Any, Any]]:
    """The entries of each dict whose keys are parameters, as ``state.attributes`` has them."""
    match encoded:
        case [("parameter" | "id", str(name)), entry] if isinstance(encoded, list):
            yield from ((value, parameters.get(name)) for value in leaves(entry))
        case list() | tuple():
            for item in encoded:
                yield from _owners_in_attribute(item, parameters)
