"""Whether a resumed sweep is the one in its folder, and what it adds to that."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distrain import checkpoint
from distrain.checkpoint.format import State
from distrain.config import changed_keys, name_keys
from distrain.constants import CHECKPOINT_FILE
from distrain.errors import ArgumentError, CheckpointError
from distrain.sweeps.spec import schedulers
from distrain.sweeps.spec.file import Spec
from distrain.sweeps.store.folder import SweepFolder

_FIXED_KEYS = (
    "command",
    "config",
    "space",
    "scheduler",
    "searcher",
    "metric",
    "mode",
    "seed",
    "validate_every",
    "repeat",
    "finalists",
    "early_stopping",
    "start_from",
)
_LENGTH_OPTIONS = ("T_max", "total_steps")  # of torch's schedulers
_ENDLESS = ("gamma", "patience", "T_0", "decay_rate")  # options of those that have no end
_SLACK = 1.1  # for a warm-up or a short last batch
_SPENT = 1e-3  # a rate that has fallen to this share of its start


def plan(folder: SweepFolder, spec: Spec, manifest: dict[str, Any]) -> dict[str, Any] | None:
    """The journal's ``extend`` event, or None if the budget is the same. Other changes raise."""
    history, length = folder.history, spec.length
    is_longer = length.total > history.length.total
    old, new = ({key: each[key] for key in _FIXED_KEYS} for each in (folder.manifest, manifest))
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
    if is_longer and schedulers.clock_of(spec.scheduler) == schedulers.VALIDATIONS:
        limit = spec.scheduler.get("max_t", length.num_validations)
        if limit <= history.length.num_validations:
            raise _refusal(
                folder, f"the scheduler's max_t ends each trial at {limit}. Raise it too"
            )
    if is_longer and (reason := _outrun_schedule(folder, length.total)):
        raise _refusal(
            folder,
            f"{reason}, so more training would run past the schedule's end. Size the schedule to "
            f"{length.total:,} {length.unit}s, and start a new sweep",
        )
    return {"samples": spec.samples, "length": length.total, "notes": []}


def _outrun_schedule(folder: SweepFolder, total: int) -> str | None:
    """What shows that a learning-rate schedule ends before ``total`` epochs or steps."""
    if (found := _furthest_state(folder)) is None:
        return None
    state, done = found
    kinds, has_end = state["origin"]["schedulers"], False
    for kind, outer in zip(kinds, state["schedulers"], strict=True):
        for saved in _last_phases(outer):
            has_end |= not any(option in saved for option in (*_ENDLESS, "_schedulers"))
            for option in _LENGTH_OPTIONS:
                if isinstance(end := saved.get(option), int) and "last_epoch" in saved:
                    added = outer.get("last_epoch", saved["last_epoch"]) * (total / done - 1)
                    limit = end if option == "total_steps" else _SLACK * end  # OneCycleLR raises
                    # One that is far beyond its end already is meant to cycle.
                    if saved["last_epoch"] <= limit < round(saved["last_epoch"] + added):
                        return f"its {kind} has {option} {end}"
    # A function of the step, as in LambdaLR, shows its end only by the rate that it has come to.
    groups = [group for saved in state["optimizers"] for group in saved.get("param_groups", ())]
    rates = [(float(g["initial_lr"]), float(g["lr"])) for g in groups if g.get("initial_lr")]
    if has_end and rates and all(now <= _SPENT * first for first, now in rates):
        return "its learning rate has fallen from {:.3g} to {:.3g}".format(*rates[0])
    return None


def _furthest_state(folder: SweepFolder) -> tuple[State, int] | None:
    """With the epochs or steps that it has trained for."""
    length = folder.history.length
    for trial in sorted(folder.history.ranking(), key=lambda trial: -trial.num_epochs):
        if not (trial.checkpoint and trial.num_epochs):
            continue
        place = "last.pt" if folder.is_fit else Path(trial.checkpoint, CHECKPOINT_FILE)
        with contextlib.suppress(CheckpointError):  # resuming names it
            state: State = checkpoint.read(folder.path / place)
            return state, length.stops_as_given[trial.num_epochs - 1]
    return None


def _last_phases(saved: Any) -> Iterator[dict[str, Any]]:
    """A scheduler's state, and those inside it. Of a ``SequentialLR``, only the last one's."""
    if isinstance(saved, dict):
        yield saved
        inner = saved.get("_schedulers", ())
        for phase in inner[-1:] if "_milestones" in saved else inner:
            yield from _last_phases(phase)


def _refusal(folder: SweepFolder, reason: str) -> ArgumentError:
    return ArgumentError(f"Cannot resume {folder.path}: {reason}.")
