"""Restart a run's weights in place, as PBT does when its population stagnates."""

import copy
import json
import os
from typing import Any

import torch

from distrain.runtime.controller import Controller

# In a recipient's copy of a checkpoint. Tune has no other way from a scheduler to a restore.
REQUEST_FILE = "restart.json"

_WEIGHTS = ("models", "extras", "held")


def request(kept: float) -> bytes:
    return json.dumps({"kept": kept}).encode()


def requested_in(folder: str) -> float | None:
    path = os.path.join(folder, REQUEST_FILE)
    if not os.path.exists(path):
        return None
    with open(path, "rb") as file:
        return float(json.load(file)["kept"])


def shrink(controller: Controller, kept: float) -> None:
    """Move the weights back towards the initial ones, and forget the optimizers' moments.

    ``kept`` is the share of the way from there that stays. Towards the initial weights and not
    towards zero, so that a pretrained model is not ruined. The position and the schedulers go on.
    """
    learned, run_id = controller.state_dict(), controller.run_id
    controller.restart()
    initial = controller.state_dict()
    state = learned | {k: _between(initial[k], learned[k], kept) for k in _WEIGHTS if k in learned}
    state["ema"] = initial.get("ema")
    state["optimizers"] = [
        saved | {"state": fresh["state"]} if "state" in saved else fresh
        for fresh, saved in zip(initial["optimizers"], learned["optimizers"], strict=True)
    ]
    # An optimizer may keep moments or a copy of the weights in attributes of its own.
    own = {name: v for name, v in initial["attributes"].items() if name.startswith("optimizers.")}
    state["attributes"] = learned["attributes"] | own
    controller.load(state | {"by_rank": _fresh_by_rank(initial, learned)}, "the restarted state")
    if run_id is not None:  # a fit that follows a schedule is still the same run
        controller.begin_run(run_id)


def _fresh_by_rank(initial: dict[str, Any], learned: dict[str, Any]) -> dict[str, Any]:
    """What differs between the ranks stays, except for an optimizer's state."""
    kept = {k: v for k, v in learned["by_rank"].items() if not k.startswith("optimizers.")}
    return initial["by_rank"] | kept


def _between(start: Any, end: Any, share: float) -> Any:
    """For each floating-point tensor that both have. All else is that of ``end``."""
    if isinstance(start, dict) and isinstance(end, dict):
        mixed = copy.copy(end)  # with the versions on a module's state
        mixed.update({k: _between(start[k], end[k], share) for k in start.keys() & end.keys()})
        return mixed
    if isinstance(start, list) and isinstance(end, list) and len(start) == len(end):
        return [_between(*pair, share) for pair in zip(start, end, strict=True)]
    are_tensors = isinstance(start, torch.Tensor) and isinstance(end, torch.Tensor)
    if not are_tensors or torch.nn.parameter.is_lazy(start) or start.shape != end.shape:
        return end
    if not end.is_floating_point() or end.is_sparse:
        return end
    # A mask of infinities has not moved, and lerp would make it NaN.
    return torch.where(start == end, end, start.to(end.dtype).lerp(end, share))
