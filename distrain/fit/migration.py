"""Renumber a run folder from when a step was a batch. A kill on the way does no harm."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from distrain.checkpoint import folder
from distrain.checkpoint.atomic import opened
from distrain.checkpoint.migration import StepNumbers
from distrain.fit.log_files import METRICS_FILE, SCALARS_FILE

ORIGINALS = "by-batch"  # the subfolder that keeps the logs as they were


def keep_originals(location_of: Callable[[str], str], boards: Iterable[str]) -> None:
    """``boards`` are TensorBoard's files. The last copy shows that all is done."""
    if folder.exists(location_of(f"{ORIGINALS}/{METRICS_FILE}")):
        return
    for name in (*boards, SCALARS_FILE, METRICS_FILE):
        if folder.exists(location_of(name)):
            folder.copy(location_of(name), location_of(f"{ORIGINALS}/{name}"))
        if name not in (SCALARS_FILE, METRICS_FILE):
            folder.delete(location_of(name))


def renumbered_scalars(location_of: Callable[[str], str], numbers: StepNumbers) -> Iterator[bytes]:
    """Each line goes to the update that its batch belongs to."""
    if not folder.exists(original := location_of(f"{ORIGINALS}/{SCALARS_FILE}")):
        return
    with opened(original) as file:
        for line in file.read().splitlines():
            with suppress(ValueError, LookupError, TypeError):  # a kill may have cut it
                row = json.loads(line)
                row["global_step"] = numbers.step_of(row["global_step"])
                yield json.dumps(row).encode() + b"\n"
