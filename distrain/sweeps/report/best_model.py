"""The model that earned a checkpoint's score, without a trainer or its data."""

import copy
from typing import Any

import torch
from torch import nn

from distrain.checkpoint.format import State
from distrain.checkpoint.preprocessors import Files, held_by
from distrain.config import Config, from_storable, merge
from distrain.distributed.rng import globals_preserved, seed_globals
from distrain.errors import CheckpointError
from distrain.session.creators import Creators
from distrain.session.models import models_on_host
from distrain.state.digest import tensor_digest
from distrain.state.weights import load_weights, with_plain_names
from distrain.trainer import TorchTrainer, checked_settings

Weights = list[dict[str, Any]]  # a state dict for each model


def has_save_pretrained(trainer: TorchTrainer) -> bool:
    return trainer.apply_all_operators(_has_save_pretrained)[0]


def lacks_frozen(state: State) -> bool:
    """Whether it was saved with ``save_frozen=False``, so that only the creator has the rest."""
    return any(state.get("frozen") or ())


def scored_weights(state: State) -> Weights:
    """With ``ema_decay``, validation has scored the averages."""
    weights = list(map(copy.copy, state["models"]))
    for own, averages in zip(weights, state.get("ema") or (), strict=False):
        own.update({name: value.to(own.get(name, value).dtype) for name, value in averages.items()})
    return weights


def rebuilt(keywords: dict[str, Any], state: State) -> list[nn.Module]:
    """The creator's models on the host, with the scored weights."""
    config, host = _config(keywords, state), torch.device("cpu")
    with globals_preserved(host):
        seed_globals(state["seed"])
        settings = checked_settings(keywords)
        models: list[nn.Module] = models_on_host(Creators(settings, config), settings, host).items
    frozen = state.get("frozen") or [{}] * len(models)
    for model, weights, digests in zip(models, scored_weights(state), frozen, strict=True):
        made = with_plain_names(model.state_dict())
        for name, digest in digests.items():
            if name not in made or tensor_digest(made[name]) != digest:
                raise CheckpointError(f"model_creator no longer gives the frozen `{name}`.")
            weights[name] = made[name]
        load_weights(model, weights)
    return models


def preprocessors(keywords: dict[str, Any], state: State) -> Files:
    """Those that the creator's loaders hold."""
    with globals_preserved(torch.device("cpu")):
        try:
            loaders = Creators(checked_settings(keywords), _config(keywords, state)).data()
        except Exception:  # only the workers have the data, so the base model's must do
            return {}
    return held_by(loaders)


def _config(keywords: dict[str, Any], state: State) -> Config:
    stored = merge(state["origin"]["config"], state["origin"]["written"])
    config: Config = from_storable(stored, keywords.get("config"))
    return config


def _has_save_pretrained(operator: Any) -> bool:
    model, *others = operator.models
    return not others and hasattr(getattr(model, "module", model), "save_pretrained")
