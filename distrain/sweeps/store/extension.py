"""Whether a resumed sweep is the one in its folder, and what it adds to that."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distrain import checkpoint
from distrain.checkpoint.format import State
from distrain.config import changed_keys, name_keys
from distrain.constants import CHECKPOINT_FILE
from distrain.errors import ArgumentError, CheckpointError
from distrain.sweeps.spec.file import Spec
from distrain.sweeps.store.folder import SweepFolder

_FIXED_KEYS = ("command", "config", "space", "scheduler", "searcher", "metric", "mode", "seed")
_LENGTH_OPTIONS = ("T_max", "total_steps", "total_iters")  # of torch's schedulers
_SPENT = 0.01  # a rate that has fallen to this share of its start


def plan(folder: SweepFolder, spec: Spec, manifest: dict[str, Any]) -> dict[str, Any] | None:
    """The journal's ``extend`` event, or None if the budget is the same. Other changes raise."""
    history, length = folder.history, spec.length
    is_longer = length.total > history.length.total
    old, new = (
        {key: each[key] for key in _FIXED_KEYS} | {"validate_every": each["validate_every"]}
        for each in (folder.manifest, manifest)
    )
    changed = changed_keys(old, new) - ({("scheduler", "max_t")} if is_longer else set())
    if length.unit != history.length.unit:
        raise _refusal(folder, f"it counts {history.length.unit}s, not {length.unit}s")
    if changed:
        raise _refusal(
            folder,
            f"it began with another {name_keys(changed)}. Give the same file and flags as then; "
            "sweep.json lists the values",
        )
    for name, had, has in [
        ("samples", history.samples, spec.samples),
        (f"{length.unit}s", history.length.total, length.total),
    ]:
        if has < had:
            raise _refusal(folder, f"`{name}` can only grow, and is {had} there, not {has}")
    if not is_longer and spec.samples == history.samples:
        return None
    counts_validations = spec.scheduler.get("time_attr") in (None, "training_iteration")
    if is_longer and counts_validations:
        limit = spec.scheduler.get("max_t", length.num_validations)
        if limit <= history.length.num_validations:
            raise _refusal(
                folder, f"the scheduler's max_t ends each trial at {limit}. Raise it too"
            )
    notes = _schedule_notes(folder) if is_longer else []
    return {"samples": spec.samples, "length": length.total, "notes": notes}


def sized_schedules(state: State) -> list[tuple[str, str, int]]:
    """The schedulers that end about where this state is: each class, option and its value."""
    return [
        (kind, option, saved[option])
        for kind, outer in zip(state["origin"]["schedulers"], state["schedulers"], strict=True)
        for saved in _phases(outer)
        for option in _LENGTH_OPTIONS
        if isinstance(saved.get(option), int)
        and abs(saved.get("last_epoch", 0) - saved[option]) <= 0.1 * saved[option]
    ]


def _schedule_notes(folder: SweepFolder) -> list[str]:
    if (state := _final_state(folder)) is None or not state["schedulers"]:
        return []
    old = f"the old length of {folder.history.length.total:,} {folder.history.length.unit}s"
    advice = "For a schedule of the new length, start a new sweep."
    for kind, option, value in sized_schedules(state):
        sized = f"{kind} was sized to {old}, with {option} {value}"
        if option == "total_steps":
            raise _refusal(folder, f"its {sized}, and raises beyond that. {advice[:-1]}")
        return [f"{sized}, so the added training runs past its end. {advice}"]
    # A function of the step, as in LambdaLR, shows only in the rate that it has come to.
    for group in (g for saved in state["optimizers"] for g in saved.get("param_groups", ())):
        if (first := group.get("initial_lr")) and group["lr"] <= _SPENT * first:
            return [
                f"The schedule seems sized to {old}: it has brought the learning rate from "
                f"{float(first):.3g} down to {float(group['lr']):.3g}. {advice}"
            ]
    return []


def _final_state(folder: SweepFolder) -> State | None:
    finished = [trial for trial in folder.history.ranking() if trial.status == "finished"]
    places = [Path(trial.checkpoint, CHECKPOINT_FILE) for trial in finished if trial.checkpoint]
    for place in ["last.pt"] if folder.is_fit and finished else places:
        try:
            state: State = checkpoint.read(folder.path / place)
        except CheckpointError:  # resuming names it
            continue
        return state
    return None


def _phases(saved: Any) -> Iterator[dict[str, Any]]:
    """A scheduler's state, and those of the schedulers inside it."""
    if isinstance(saved, dict):
        yield saved
    for inner in saved.values() if isinstance(saved, dict) else saved:
        if isinstance(inner, dict | list):
            yield from _phases(inner)


def _refusal(folder: SweepFolder, reason: str) -> ArgumentError:
    return ArgumentError(f"Cannot resume {folder.path}: {reason}.")
