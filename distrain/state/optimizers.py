"""Load an optimizer's state so that it follows each parameter by name."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from distrain.optimizers import is_from_torch, is_zero_redundancy
from distrain.state.attributes import inner_optimizers
from distrain.state.digest import digest

Layout = list[list[str]]  # the names of the parameters in each group


def layout_of(optimizer: Optimizer, names: Mapping[Tensor, str]) -> Layout:
    return [[names[p] for p in group["params"]] for group in optimizer.param_groups]


def options_of(optimizer: Any) -> list[dict[str, int]]:
    return [
        {
            name: digest(value)
            for name, value in group.items()
            if name not in ("params", "param_names")
        }
        for group in optimizer.param_groups
    ]


def membership(layout: Layout) -> int:
    """A checksum of which parameters each group has, in any order."""
    return zlib.crc32(repr([sorted(names) for names in layout]).encode())


def arrange(optimizer: Optimizer, layout: Layout, parameters: Mapping[str, Tensor]) -> None:
    """Give the optimizer these groups, in this order.

    Its own ``load_state_dict`` then finds each parameter at its saved position, in whatever form
    it stores that.
    """
    if missing := [name for names in layout for name in names if name not in parameters]:
        raise ValueError(
            f"it has trained `{missing[0]}`, which does not exist here. Create every parameter in "
            "a creator or in setup"
        )
    del optimizer.param_groups[len(layout) :]
    for group, names in zip(optimizer.param_groups, layout, strict=False):
        group["params"][:] = [parameters[name] for name in names]
        if "param_names" in group:
            group["param_names"] = list(names)
    is_named = "param_names" in optimizer.param_groups[0]
    for names in layout[len(optimizer.param_groups) :]:
        added = [(name, parameters[name]) if is_named else parameters[name] for name in names]
        optimizer.add_param_group({"params": added})


def offered_state(optimizer: Optimizer) -> dict[str, Any]:
    if is_zero_redundancy(optimizer):  # its moments are saved with its attributes
        return Optimizer.state_dict(optimizer)
    return optimizer.state_dict()


def load_offered_state(optimizer: Optimizer, saved: dict[str, Any], has_attributes: bool) -> None:
    """``has_attributes`` says that the moments are loaded afterwards, from the attributes."""
    if type(optimizer).load_state_dict is Optimizer.load_state_dict:
        groups = [group | {"params": _Ids(group["params"])} for group in saved["param_groups"]]
        saved = saved | {"param_groups": groups} | ({"state": {}} if has_attributes else {})
    lists = {id(inner): inner.param_groups for inner in inner_optimizers(optimizer)}
    before = {key: list(groups) for key, groups in lists.items()}
    optimizer.load_state_dict(saved)
    if is_from_torch(optimizer):
        _restore_scalars(optimizer, saved)
    # torch makes new groups, while a wrapper or an operator may still refer to the old ones.
    for inner in inner_optimizers(optimizer):
        groups = before.get(id(inner), [])
        if len(groups) != len(inner.param_groups):
            continue
        for group, loaded in zip(groups, inner.param_groups, strict=True):
            if group is not loaded:
                group.clear()
                group.update(loaded)
        if "param_groups" in vars(inner):
            lists[id(inner)][:] = groups
            inner.param_groups = lists[id(inner)]


def _restore_scalars(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """torch's load rounds them to the weights' dtype, though a step keeps them in its own."""
    indices = (index for group in saved["param_groups"] for index in group["params"])
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    entries = {p: saved["state"].get(i, {}) for i, p in zip(indices, parameters, strict=True)}
    names = {
        name
        for parameter, entry in entries.items()
        for name, value in entry.items()
        if isinstance(value, Tensor) and parameter.ndim and not value.ndim and name != "step"
    }
    for parameter, entry in entries.items():
        for name in names & entry.keys():
            loaded = optimizer.state[parameter]
            loaded[name] = entry[name].to(loaded[name].device)


def check_shapes(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """For a state without names. Refuse one whose tensors fit the parameters in another order."""
    indices = [index for group in saved.get("param_groups", ()) for index in group["params"]]
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    pairs = defaultdict(list)
    for index, parameter in zip(indices, parameters, strict=False):
        for name, value in (saved.get("state", {}).get(index) or {}).items():
            if isinstance(value, Tensor) and value.ndim:
                pairs[name].append((value.shape, parameter.shape))
    for name, shapes in pairs.items():
        found, wanted = zip(*shapes, strict=True)
        if found != wanted and Counter(found) == Counter(wanted):
            raise ValueError(
                f"its `{name}` fits the parameters only in another order. This file has no "
                "parameter names, so list them in the order in which they were saved, which a set "
                "does not keep"
            )


class _Ids(list[int]):
    """torch searches this list once for each tensor, which would take quadratic time."""

    def __init__(self, ids: Any = ()) -> None:
        super().__init__(ids)
        self._members = frozenset(self)

    def __contains__(self, value: object) -> bool:
        return value in self._members
