"""A module's state under plain names, whatever ``torch.compile`` has wrapped inside it."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from distrain.fast_paths import hooks

_COMPILED = "_orig_mod"
_MAX_ENTRIES_FOR_TORCH = 500  # torch's load_state_dict takes quadratic time in a module's children


def plain_name(name: str) -> str:
    if _COMPILED not in name:
        return name
    return ".".join(part for part in name.split(".") if part != _COMPILED)


def with_plain_names(weights: Any) -> Any:
    return _renamed(weights, plain_name) if any(_COMPILED in name for name in weights) else weights


def parameters_by_name(model: nn.Module) -> dict[str, Tensor]:
    """As in its state, where a tied one has several names."""
    entries = model.state_dict(keep_vars=True).items()
    return {plain_name(name): p for name, p in entries if isinstance(p, nn.Parameter)}


def load_weights(model: nn.Module, saved: Any, is_strict: bool = True) -> None:
    """``saved`` may have plain names or not."""
    own, saved = model.state_dict(keep_vars=True), with_plain_names(saved)
    if any(_COMPILED in name for name in own):
        modules = (name for name, _ in model.named_modules(remove_duplicate=False))
        names = {plain_name(name): name for name in (*modules, *own)}
        saved = _renamed(saved, lambda name: names.get(name, name))
    if len(own) <= _MAX_ENTRIES_FOR_TORCH or not _only_copies(model, own, saved):
        model.load_state_dict(saved, *() if is_strict else (False,))
        return
    with torch.no_grad():
        for name, tensor in own.items():
            tensor.copy_(saved[name])


def _only_copies(model: nn.Module, own: dict[str, Any], saved: Any) -> bool:
    """Whether ``load_state_dict`` would copy each tensor, and do nothing else."""
    if own.keys() != saved.keys() or any(map(hooks.has_own_loading, model.modules())):
        return False
    live = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    return all(
        id(tensor) in live
        and type(tensor) in (Tensor, nn.Parameter)
        and isinstance(saved[name], Tensor)
        and saved[name].shape == tensor.shape
        for name, tensor in own.items()
    )


def _renamed(weights: Any, rename: Callable[[str], str]) -> Any:
    renamed = copy.copy(weights)
    renamed.clear()
    renamed.update((rename(name), value) for name, value in weights.items())
    if hasattr(weights, "_metadata"):  # each module's version, by its name
        renamed._metadata = OrderedDict((rename(k), v) for k, v in weights._metadata.items())
    return renamed
