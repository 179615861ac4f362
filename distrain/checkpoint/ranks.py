"""What each rank holds for itself, and how one state holds that of all."""

from collections.abc import Sequence

from distrain.checkpoint.format import State
from distrain.config import same


def own_entries(state: State, rank: int) -> State:
    """From a state that this rank has captured."""
    return {
        "operator": state["operator"],
        "operator_gpus": state["operator_gpus"],
        "objects": {name: entries[rank] for name, entries in state["by_rank"].items()},
        "stream": state["position"]["stream"],  # its bookmark in a stream that is already split
    }


def joined(state: State, by_rank: Sequence[State]) -> State:
    """Add each rank's ``own_entries``, where they differ."""
    operators = [own["operator"] for own in by_rank]
    operators = [None if same(own, state["operator"]) else own for own in operators]
    state = state | {"operators": operators if any(o is not None for o in operators) else None}
    if gpus := {k: gpu for own in by_rank for k, gpu in (own["operator_gpus"] or {}).items()}:
        state["operator_gpus"] = gpus
    state["by_rank"] = {
        name: [
            known or own["objects"].get(name) for known, own in zip(entries, by_rank, strict=True)
        ]
        for name, entries in state["by_rank"].items()
    }
    # After a load each rank has all bookmarks, until its first batch leaves only its own.
    if bookmarks := {k: mark for own in by_rank for k, mark in (own["stream"] or {}).items()}:
        state["position"] = state["position"] | {"stream": bookmarks}
    return state
