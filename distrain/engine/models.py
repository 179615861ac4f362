"""Make standalone copies of the user's models, for ``get_model``."""

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from distrain.config import Config
from distrain.distributed.rng import globals_preserved
from distrain.engine.creators import Creators
from distrain.engine.weights import load_weights
from distrain.fast_paths import hooks
from distrain.settings import Settings


def rebuild_models(settings: Settings, config: Config, weights: list[Any]) -> list[nn.Module]:
    with globals_preserved(torch.device("cpu")):
        models: list[nn.Module] = Creators(settings, config).models().items
    for model, saved in zip(models, weights, strict=True):
        load_weights(model, saved, lambda module, state: module.load_state_dict(state))
    return models


def copy_without_hooks(models: list[nn.Module], first_dropped_id: int) -> list[nn.Module]:
    """Deep copies without the later hooks, which would pull in the operator too."""
    memo: dict[int, Any] = {}
    hook_tables = []
    for module in nn.ModuleList(models).modules():
        for value in vars(module).values():
            # deepcopy refuses non-leaf tensors, such as an activation that a module keeps.
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
        hook_tables += hooks.tables_of(module)
    memo |= {id(table): OrderedDict() for table in hook_tables}
    copies = copy.deepcopy(models, memo)
    for table in hook_tables:
        earlier = {number: hook for number, hook in table.items() if number < first_dropped_id}
        memo[id(table)].update(copy.deepcopy(earlier, memo))
    return copies
