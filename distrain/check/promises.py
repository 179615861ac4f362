"""Run the experiments in turn."""

import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from distrain.check import repeat, validation
from distrain.check.job import Job
from distrain.check.repeat import FirstRun
from distrain.check.report import Findings, NotRun, Report
from distrain.check.workers import WORKERS, Comparison
from distrain.errors import DistrainError
from distrain.trainer import TorchTrainer


def check(kind: type[TorchTrainer], keywords: Mapping[str, Any]) -> Findings:
    report = Report()
    try_promises(Job(kind, keywords), report)
    return report.conclude()


def try_promises(job: Job, report: Report) -> bool:
    """Return whether a run repeats. Code that fails even on one worker raises, as in a trainer."""
    with tempfile.TemporaryDirectory(prefix="distrain-check-") as name:
        folder = Path(name)
        report.say(f"Checking with {job.describe()}.")
        report.announce(repeat.SEED.text)
        first, on_two = _first_run(job, folder)
        is_repeatable = report.attempt(repeat.SEED, partial(repeat.same_seed, job, first))
        report.attempt(repeat.RESUME, partial(repeat.resume, job, first, is_repeatable))
        comparison = Comparison(job, first.facts, folder)

        def scores() -> str:
            if not first.has_validation:
                raise NotRun("data_creator returns no validation loader.")
            with comparison.leading() as (run, scored):
                return validation.batch_sizes(run, scored)

        def workers() -> str:
            if on_two is None or first.facts[0].is_from_ray:
                return comparison.run(is_repeatable)
            raise job.judged("On two workers", on_two)

        report.attempt(validation.VALIDATION, scores)
        report.attempt(WORKERS, workers)
    return is_repeatable


def _first_run(job: Job, folder: Path) -> tuple[FirstRun, DistrainError | None]:
    """Fall back on less until it runs. Also return what has ruled out two workers."""
    on_two = None
    while True:
        try:
            return repeat.first_run(job, folder), on_two
        except DistrainError as error:
            is_imposed = job.is_deterministic and not job.settings.deterministic
            if is_imposed and "deterministic" in str(error):
                job.is_deterministic, job.lacks_kernel = False, error
            elif job.num_workers > 1:
                job.use_one_worker()
                on_two = error
            else:
                raise
