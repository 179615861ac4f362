"""Make standalone copies of the user's models, for ``get_model``."""

import copy
from collections import OrderedDict
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import nn

from distrain.config import Config
from distrain.distributed.rng import globals_preserved
from distrain.distributed.shards import is_sharded
from distrain.errors import ArgumentError
from distrain.fast_paths import hooks
from distrain.parallel import blocks, half_weights, meta_init
from distrain.session.creators import Created, Creators
from distrain.session.reuse import are_new, existing_parameters
from distrain.settings import Settings
from distrain.state.weights import load_weights, plain_name, with_plain_names


def recipe_of(
    model: nn.Module, weights: dict[str, Any], left_out: Collection[str] = ()
) -> dict[str, Any]:
    """The weights, and what else may differ from a model that comes fresh from its creator."""
    kept = copy.copy(weights)  # with the modules' versions
    for name in left_out:
        del kept[name]
    return {
        "weights": kept,
        "left_out": [plain_name(name) for name in left_out],  # they stay as the creator makes them
        "buffers": {plain_name(n): b for n, b in model.named_buffers() if n not in weights},
        "training": {plain_name(n): module.training for n, module in model.named_modules()},
        "requires_grad": {plain_name(n): p.requires_grad for n, p in model.named_parameters()},
    }


def rebuild_models(settings: Settings, config: Config, recipes: list[Any]) -> list[nn.Module]:
    cpu, earlier = torch.device("cpu"), existing_parameters()
    with globals_preserved(cpu):
        models: list[nn.Module] = models_on_host(Creators(settings, config), settings, cpu).items
    if any(map(is_sharded, nn.ModuleList(models).parameters())):
        raise ArgumentError("To copy a sharded model, model_creator must build a new one.")
    if not are_new(models, earlier):  # they are the caller's own
        models = copy.deepcopy(models)
    for model, recipe in zip(models, recipes, strict=True):
        for name, p in model.named_parameters():  # setup may have thawed a half-precision one
            saved = recipe["weights"].get(plain_name(name))
            if isinstance(saved, torch.Tensor) and saved.dtype == torch.float32 != p.dtype:
                p.data = p.data.float()
        own, weights = with_plain_names(model.state_dict()), copy.copy(recipe["weights"])
        weights.update((name, own.get(name)) for name in recipe.get("left_out", ()))
        load_weights(model, weights)
        for name, buffer in model.named_buffers():
            buffer.data = recipe["buffers"].get(plain_name(name), buffer.data).clone()
        for name, module in model.named_modules():
            module.training = recipe["training"].get(plain_name(name), module.training)
        for name, p in model.named_parameters():
            p.requires_grad = recipe["requires_grad"].get(plain_name(name), p.requires_grad)
    return models


def models_on_host(creators: Creators, settings: Settings, device: torch.device) -> Created:
    """Whole ones. Those on the meta device get the values that they would get on ``device``."""
    created = creators.models()
    half_weights.widen(created.items, settings)
    meta_init.initialize_on_host(created.items, settings.block_classes, device)
    return created


def copy_without_hooks(
    models: list[nn.Module],
    first_dropped_id: int,
    to_cpu: bool,
    left_out: Iterable[torch.Tensor] = (),
) -> list[nn.Module]:
    """Deep copies without the later hooks, which would pull in the operator too.

    The parameters and buffers that are ``left_out`` are empty in the copies.
    """
    memo: dict[int, Any] = {
        id(tensor): _like(tensor, torch.empty(0, dtype=tensor.dtype)) for tensor in left_out
    }
    if to_cpu:
        _copy_to_host(nn.ModuleList(models), memo)
    hook_tables = []
    for module in nn.ModuleList(models).modules():
        for value in vars(module).values():
            # deepcopy refuses non-leaf tensors, such as an activation that a module keeps.
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
        hook_tables += hooks.tables_of(module)
    memo |= {id(table): OrderedDict() for table in hook_tables}
    with blocks.unwrapped(models):
        copies = copy.deepcopy(models, memo)
    for table in hook_tables:
        earlier = {number: hook for number, hook in table.items() if number < first_dropped_id}
        memo[id(table)].update(copy.deepcopy(earlier, memo))
    return [model.cpu() for model in copies] if to_cpu else copies


def _copy_to_host(models: nn.Module, memo: dict[int, Any]) -> None:
    """Into a memo for ``deepcopy``, which would first copy each tensor on its device."""
    for tensor in (*models.parameters(), *models.buffers()):
        if (
            tensor.is_cuda
            and type(tensor) in (torch.Tensor, nn.Parameter)
            and id(tensor) not in memo
        ):
            memo[id(tensor)] = _like(tensor, tensor.detach().cpu())


def _like(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    is_parameter = isinstance(tensor, nn.Parameter)
    return nn.Parameter(values, tensor.requires_grad) if is_parameter else values
