"""Read the states of RaySGD 0.8, which know only whole epochs."""

from collections.abc import Mapping
from typing import Any

_KINDS = {"epoch": int, "models": list, "optimizers": list}


def is_from_raysgd(state: Any) -> bool:
    if not isinstance(state, Mapping) or "format_version" in state or "operator" not in state:
        return False
    return all(isinstance(state.get(key), kind) for key, kind in _KINDS.items())


def completed(old: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
    """A state of format 1. What the old one lacks comes from the live trainer's."""
    schedulers = old.get("schedulers", [])
    num_steps = max((scheduler.get("last_epoch", 0) for scheduler in schedulers), default=0)
    plain_steps = [[i, [], {}] for i, saved in enumerate(schedulers) if "best" not in saved]
    global_step = old["epoch"] * (live["position"]["batches_per_epoch"] or 0)
    optimizers = [
        saved | {"param_groups": _over(saved["param_groups"], own["param_groups"])}
        for saved, own in zip(old["optimizers"], live["optimizers"], strict=False)
    ]
    return dict(live) | {
        "format_version": 1,
        "epoch": old["epoch"],
        "models": [_unwrapped(weights) for weights in old["models"]],
        "optimizers": optimizers + old["optimizers"][len(optimizers) :],
        "schedulers": _over(schedulers, live["schedulers"]),
        "operator": old["operator"],
        "amp": None,  # apex's loss scale has another form
        "position": live["position"] | {"batch": 0, "sample": 0, "global_step": global_step},
        "scheduler_history": [[plain_steps, num_steps]] if plain_steps and num_steps else [],
    }


def _over(saved: list[Any], own: list[Any]) -> list[Any]:
    """The saved entries, with the options that torch has gained since."""
    return [(own[index] if index < len(own) else {}) | entry for index, entry in enumerate(saved)]


def _unwrapped(weights: Mapping[str, Any]) -> Mapping[str, Any]:
    if not all(name.startswith("module.") for name in weights):
        return weights
    return {name.removeprefix("module."): value for name, value in weights.items()}
