"""The checkpoint of ``start_from``. The folder keeps a copy, so the original may change or go."""

import os
from dataclasses import replace

from distrain import checkpoint
from distrain.checkpoint import folder as folders
from distrain.checkpoint.format import State, check_format
from distrain.checkpoint.migration import migrated
from distrain.constants import CHECKPOINT_FILE
from distrain.errors import ArgumentError, CheckpointError
from distrain.sweeps.spec.file import Spec
from distrain.sweeps.store.folder import BEST, SweepFolder

PLACE = "trials/run-0"


def source_of(spec: Spec) -> str:
    assert spec.start_from is not None
    if "://" in spec.start_from:
        return spec.start_from
    path = spec.directory / os.path.expanduser(spec.start_from)
    if path.is_dir() and not folders.exists(str(path)):
        inside = (CHECKPOINT_FILE, "last.pt", "best.pt", f"{BEST}/{CHECKPOINT_FILE}")
        found = [os.path.join(spec.start_from, n) for n in inside if (path / n).exists()]
        hint = f" Did you mean {' or '.join(found)}?" if found else ""
        if not (path / CHECKPOINT_FILE).exists():
            raise ArgumentError(f"{path} is a folder, and no checkpoint.{hint}")
        path /= CHECKPOINT_FILE
    return str(path)


def read(spec: Spec, accumulate_batches: int) -> State:
    """As a new run starts from it: without the id and the results of the fit that has saved it."""
    try:
        state = checkpoint.read(source := source_of(spec))
    except (CheckpointError, OSError, ValueError) as error:
        raise ArgumentError(str(error)) from None
    try:
        check_format(state)
        if "position" not in state:
            raise CheckpointError("It does not say how far it has trained.")
    except CheckpointError as error:
        raise ArgumentError(
            f"{source}: {error} To begin from weights alone, load them in model_creator."
        ) from None
    return {k: v for k, v in migrated(state, accumulate_batches).items() if k != "fit"}


def measured(spec: Spec, accumulate_batches: int) -> Spec:
    """With the whole epochs, or the steps, that the checkpoint has trained for."""
    state, unit = read(spec, accumulate_batches), "steps" if spec.steps else "epochs"
    done: int = state["position"]["global_step"] if spec.steps else state["epoch"]
    if done >= spec.length.total:
        raise ArgumentError(
            f"it has trained for {done:,} {unit}, and `{unit}: {spec.length.total}` counts those "
            "too. Raise it."
        )
    return replace(spec, start=done, start_mark=_mark_of(state))


def keep_copy(folder: SweepFolder, spec: Spec, accumulate_batches: int) -> None:
    """A copy is whole or absent, so a kill on the way only has it made again."""
    if spec.start_from is None:
        return
    if not folders.exists(copy := str(folder.path / PLACE / CHECKPOINT_FILE)):
        with folder.writing(PLACE):
            folders.copy(source_of(spec), copy)
    if (
        _mark_of(migrated(checkpoint.read(copy), accumulate_batches))
        != folder.manifest["start_mark"]
    ):
        folders.delete(copy)
        raise ArgumentError(
            f"start_from: {spec.start_from} has changed since the sweep was checked. Put that "
            "checkpoint back, or start anew from one that no run writes to."
        )


def _mark_of(state: State) -> str:
    return f"seed {state['seed']}, step {state['position']['global_step']}"
