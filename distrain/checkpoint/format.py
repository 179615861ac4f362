"""The entries that a state must have. See docs/formats.md."""

import json
from collections.abc import Mapping
from typing import Any

from distrain.checkpoint.raysgd import is_from_raysgd
from distrain.errors import CheckpointError

State = dict[str, Any]

FORMAT_VERSION = 3
RANK_STATES = "rank_states"  # in a state from a sharded folder: what each worker held for itself
_KINDS: dict[str, Any] = {
    "epoch": int,
    "models": list,
    "optimizers": list,
    "schedulers": list,
    "extras": dict,
    "operator": object,
    "amp": dict | None,
    "seed": int,
    "position": dict,
    "scheduler_history": list,
    "origin": dict,
    "keys_read": list,
}
ADDED_IN_2: dict[str, Any] = {
    "parameter_names": dict,
    "requires_grad": dict | None,
    "attributes": dict,
    "held": dict,
    "by_rank": dict,
}


def check_format(state: Any) -> None:
    if is_from_raysgd(state):
        return
    if not isinstance(state, Mapping) or not isinstance(state.get("format_version"), int):
        raise CheckpointError("It is not a state of a TorchTrainer: it has no format_version.")
    if state["format_version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"It has format {state['format_version']}, and this release reads formats up to "
            f"{FORMAT_VERSION}. Upgrade distrain."
        )
    for key, kind in (_KINDS | (ADDED_IN_2 if state["format_version"] > 1 else {})).items():
        if key not in state or not isinstance(state[key], kind):
            raise CheckpointError(f"Its entry `{key}` is missing or of the wrong type.")


def history_of(state: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The rows of the ``fit`` that has saved it."""
    own = state.get("fit", {})
    if "history_jsonl" not in own:
        return list(own.get("history", []))
    return [json.loads(line) for line in own["history_jsonl"].splitlines()]


def run_id_of(state: Mapping[str, Any]) -> str | None:
    """What tells a checkpoint's run from others, even from those with the same seed."""
    return state.get("fit", {}).get("run_id")
