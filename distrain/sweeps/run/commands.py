"""What ``distrain tune``, ``train``, ``report`` and ``eval`` do.

Ray is imported only where it is used, since ``launcher="auto"`` takes it once it is imported.
"""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from distrain.checkpoint import PathLike
from distrain.errors import ArgumentError, DistrainError, RunError
from distrain.metrics.reduction import Result
from distrain.pipes import ignoring_closed_pipes
from distrain.settings import check_count
from distrain.sweeps.report import outputs, table
from distrain.sweeps.report.result import SweepResult
from distrain.sweeps.report.table import ProgressTable, TimeLeft
from distrain.sweeps.run import for_each, head_start, signals, single
from distrain.sweeps.run.for_each import Summary
from distrain.sweeps.run.job import Job
from distrain.sweeps.spec import file as specs
from distrain.sweeps.spec.file import Spec
from distrain.sweeps.store import replacement, salvage
from distrain.sweeps.store.folder import SweepFolder
from distrain.tuning.schedule import Schedule

OnError = Callable[[DistrainError], Any]


def sweep(
    file: PathLike | None = None,
    *,
    out: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    max_concurrent: int | None = None,
    address: str | None = None,
    **entries: Any,
) -> SweepResult | Any:
    """Run a sweep, as ``distrain tune`` does, and return its best epoch.

    With ``for_each`` it returns a dict that has each sweep's, under the name of its folder.

    Args:
        file: A sweep file, in YAML or JSON. It may be left out if ``entries`` say all.
        out: The sweep's folder. Left out: runs/ and the file's name.
        resume: Go on with the run in ``out``, if there is one. A larger budget extends it.
        overwrite: Replace the run in ``out``, if this one ends with a result.
        max_concurrent: How many trials run at a time. Left out: as many as fit.
        address: A Ray cluster. Left out: the running Ray, ``RAY_ADDRESS``, or a private one.
        **entries: Keys of a sweep file, which override the file's. docs/sweeps.md lists them.

    Example::

        best = sweep(creators=parts, space={"lr": tune.loguniform(1e-4, 1e-1)}, samples=8)
    """
    plan, errors = Plan(for_each.load(file, entries), "tune", out, resume, overwrite), list[Any]()
    with ignoring_closed_pipes():
        results = tune([plan], max_concurrent, address, errors.append)
    if errors:
        raise errors[0]
    return {r.folder.name: r for r in results} if plan.summary else results[0]


class Plan:
    """Owns the checked jobs of one file, and their summary if it has ``for_each``."""

    def __init__(
        self, parts: list[Spec], command: str, out: PathLike | None, resume: bool, overwrite: bool
    ) -> None:
        self.began = time.monotonic()
        self.path = SweepFolder(Path("runs", parts[0].name) if out is None else out).path
        self.summary = Summary(self.path) if parts[0].label else None
        earlier, self._replaced = {}, list[str]()
        if self.summary is not None:
            self.summary.check_free(resume or overwrite)
            earlier = self.summary.manifests([spec.label for spec in parts])
            ids = [manifest["run_id"] for manifest in earlier.values()]
            self._replaced = ids if overwrite else self.summary.replaced
        elif Summary(self.path).exists:
            raise ArgumentError(
                f"{self.path} holds the sweeps of a for_each. Choose another --out."
            )
        self.jobs: list[Job] = []
        stale = {label for label, own in earlier.items() if own["run_id"] in self._replaced}
        sibling = next((own for label, own in earlier.items() if label not in stale), None)
        seed = sibling["seed"] if sibling else None
        for spec in parts:  # with one seed, so that all try the same values
            path, flags = self.path / spec.label, (resume, overwrite)
            if spec.label in stale and not replacement.successor_of(SweepFolder(path)).holds_run:
                flags = (False, True)  # the overwrite that is resumed has not come to it
            self.jobs.append(Job(spec, command, path, *flags, seed, sibling))
            seed = self.jobs[0].spec.seed if seed is None else seed

    def run(self, run_job: Callable[[Job], SweepResult], on_error: OnError) -> list[SweepResult]:
        """A job's error goes to ``on_error``, and the others still run."""
        results = []
        self._write_index()
        try:
            for number, job in enumerate(self.jobs, 1):
                if self.summary is not None:
                    table.print_line(f"Sweep {number} of {len(self.jobs)}: {job.spec.title}")
                try:
                    results.append(run_job(job))
                except DistrainError as error:
                    on_error(error)
                finally:
                    self._write_index()
        finally:
            if self.summary is not None:
                self.summary.write()
        return results

    def _write_index(self) -> None:
        if self.summary is not None:
            labels = [job.spec.label for job in self.jobs]
            self.summary.write_index(self.jobs[0].spec.name, labels, self._replaced)


def tune(
    plans: Sequence[Plan], max_concurrent: int | None, address: str | None, on_error: OnError
) -> list[SweepResult]:
    """Run the sweeps in turn, on one Ray and with one time left."""
    if max_concurrent is not None:
        check_count("max_concurrent", max_concurrent, 1)
    waiting = [job for plan in plans for job in plan.jobs if job.has_work]
    time_left, starts = TimeLeft(), [plans[0].began]  # only the first sweep pays for Ray's start

    def run_job(job: Job) -> SweepResult:
        if job in waiting:
            waiting.remove(job)
        began = starts.pop() if starts else time.monotonic()
        ends_by = began + (job.spec.time_limit or math.inf)
        time_left.begin_sweep([other.num_epochs_left for other in waiting], ends_by)
        return job.tune(max_concurrent, time_left, began)

    cpus = [job.settings.num_reserved * job.settings.num_cpus_per_worker for job in waiting]
    ray = _ray(address, max(cpus)) if waiting else contextlib.nullcontext()
    with signals.ending_cleanly(), table.plain_logs(), ray:
        return [result for plan in plans for result in plan.run(run_job, on_error)]


def train(plan: Plan, schedule: Schedule | None, address: str | None, on_error: OnError) -> None:
    ray = contextlib.nullcontext() if address is None else _ray(address, 0)
    with signals.ending_cleanly(), ray:
        plan.run(lambda job: job.train(schedule), on_error)


def report(path: PathLike) -> None:
    """It only reads data, since the folder may be someone else's."""
    summary = Summary(path)
    folders = summary.sweeps().values() if summary.exists else [replacement.settled(path)]
    for folder in folders:
        if folder.holds_run or not summary.exists:
            folder.read()
            warnings = outputs.write_all(folder, keywords=None)
            ProgressTable(folder, TimeLeft()).show_results(warnings)
    if summary.exists:
        summary.write()


def evaluate(path: PathLike, changes: list[tuple[str, Any]]) -> Result:
    folder = replacement.settled(path)
    folder.read()
    if (folder.history.best or folder.history.lost_best) is None:
        metric = folder.manifest["metric"]
        raise RunError(f"No trial in {folder.path} has a finite {metric} so far.")
    spec = _spec_of(folder)
    if (saved := salvage.best_file(folder)) is None:
        raise salvage.no_weights(folder)
    if folder.history.lost_best is not None:
        print(f"warning: {table.warnings_of(folder)[-1]}", file=sys.stderr)
    with spec.keywords() as (keywords, _):
        return single.evaluate(keywords, saved, changes)


@contextlib.contextmanager
def _ray(address: str | None, min_cpus: float) -> Iterator[None]:
    from distrain.runtime.launchers.ray.cluster import RayLease

    head_start.drop_unless_it_fits(min_cpus)
    with signals.shielding_children():
        lease = RayLease(address, min_cpus)
    try:
        yield
    finally:
        lease.release()


def _spec_of(folder: SweepFolder) -> Spec:
    """The creators and the trainer's keywords of the sweep in a folder."""
    manifest = folder.manifest
    if manifest["creators"] is None:
        raise ArgumentError(
            f"The creators of {folder.path} were given from Python. Build a trainer from them, "
            "and load best/checkpoint.pt."
        )
    places = [folder.path / place for place in manifest["directories"]]
    directory = next((place for place in places if place.is_dir()), None)
    if directory is None:
        raise ArgumentError(f"{places[0]}, where the sweep's creators were, does not exist.")
    spec = specs.load(None, {"creators": manifest["creators"], "trainer": manifest["trainer"]})
    return replace(spec, directory=directory.resolve())
