"""Look into the objects and containers in which the user's code keeps its variables."""

import sys
import sysconfig
from collections import deque
from functools import cache, cached_property
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from distrain.fast_paths.hooks import count_hooks
from distrain.redaction import is_secret

OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
MAX_DEPTH = 6
_MAX_SETTINGS = 64  # a larger dict is a table, and is one value


@cache
def is_library(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_installed = "-packages" in file or file.startswith(_STANDARD_LIBRARY)
    return module != "__main__" and (is_installed or module in sys.stdlib_module_names)


def has_state(value: Any) -> bool:
    """Modules are left to the inventory, and a loader's state is its position."""
    has_methods = hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")
    return has_methods and not isinstance(value, nn.Module | DataLoader | Dataset)


def contents_of(holder: Any) -> Any:
    return holder if isinstance(holder, dict | list | tuple | deque) else vars(holder)


def has_key(holder: Any, key: Any) -> bool:
    owner = contents_of(holder)
    return key in (owner if isinstance(owner, dict) else range(len(owner)))


def keys_of(holder: Any) -> Any:
    if isinstance(holder, list | tuple | deque):
        return range(len(holder))
    if isinstance(holder, dict):
        return [key for key in holder if type(key) in (str, int)]
    return [
        key
        for key in vars(holder)
        if key != "config"
        and not key.startswith("_distrain")
        and not (isinstance(holder, nn.Module) and key in OF_EVERY_MODULE)
        and not isinstance(getattr(type(holder), key, None), cached_property)
    ]


def is_dict_of_settings(value: Any) -> bool:
    is_small = type(value) is dict and 0 < len(value) <= _MAX_SETTINGS
    return is_small and set(map(type, value)) == {str}


def holds_secret(name: Any, value: Any, depth: int = MAX_DEPTH) -> bool:
    """Such a variable is left to the code that has made it, as a request's headers are."""
    if isinstance(value, str):
        return is_secret(name, value)
    if isinstance(value, dict):
        items: Any = islice(value.items(), 16 * _MAX_SETTINGS)
    else:
        items = (
            ((name, item) for item in value[:_MAX_SETTINGS]) if type(value) in (list, tuple) else ()
        )
    return depth > 0 and any(holds_secret(key, item, depth - 1) for key, item in items)


def has_arrays(holder: Any) -> bool:
    """Unlike a meter, which training may well make anew."""
    groups = (v if type(v) in (list, tuple, deque) else [v] for v in vars(holder).values())
    found = (item for group in groups for item in group)
    return any(isinstance(item, Tensor | np.ndarray) and item.ndim for item in found)


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """Its plain ones, which torch knows nothing of."""
    return {key: value for key, value in vars(module).items() if key not in OF_EVERY_MODULE}


def unsaved_buffers(module: nn.Module) -> list[Tensor]:
    buffers = dict(module.named_buffers(recurse=False))
    saved = module.state_dict(keep_vars=True) if buffers else {}
    return [buffer for name, buffer in buffers.items() if name not in saved]


def unsaved_tensors(module: nn.Module) -> list[Tensor]:
    own = list(attributes_of(module).values())
    own += [item for value in own if type(value) in (list, tuple) for item in value]
    own += [item for value in own if type(value) is dict for item in value.values()]
    return [value for value in (*own, *unsaved_buffers(module)) if type(value) is Tensor]


def equipment_of(module: nn.Module) -> int:
    """How many hooks, functions, objects and tensors it has outside its ``state_dict``."""
    own = attributes_of(module).values()
    others = sum(type(value) not in (type(None), bool, int, float, str) for value in own)
    return others + len(unsaved_tensors(module)) + count_hooks(module)


def overwritten(array: Any, value: Any) -> Any:
    if isinstance(array, Tensor):
        is_expanded = 0 in array.stride() and array.numel() > 1
        return value if is_expanded else array.copy_(value)
    if not array.flags.writeable:
        return value
    array[...] = value
    return array
