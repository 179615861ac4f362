"""Choose the launcher, and start a group of workers with it."""

import os
import sys
from dataclasses import replace

from distrain.errors import ArgumentError
from distrain.runtime.group import WorkerGroup, trial_resources
from distrain.runtime.launchers.in_process import InProcessGroup
from distrain.runtime.launchers.job import Job, current_job
from distrain.runtime.launchers.local.launcher import LocalLauncher
from distrain.runtime.launchers.spmd import SpmdGroup
from distrain.runtime.supervisor import Supervisor
from distrain.scaling import Placement
from distrain.settings import Settings


def create_group(settings: Settings) -> WorkerGroup:
    trial = trial_resources.get()
    if job := _launched_job():
        return SpmdGroup(settings, job)
    if settings.max_workers == 1 and (trial or settings.launcher == "auto"):
        return InProcessGroup(settings, trial)
    if trial is None and not _uses_ray(settings):
        return Supervisor(settings, LocalLauncher(settings))
    from distrain.runtime.launchers.ray.launcher import RayLauncher  # takes a second

    launcher = RayLauncher(settings, trial)
    return Supervisor(settings, launcher, launcher.new_agent(0) if trial else None)


def with_launched_size(settings: Settings) -> Settings:
    """Under torchrun, srun or Ray Train, the launcher decides how many workers there are."""
    if (job := _launched_job()) is None:
        return settings
    size = job.size
    if settings.launcher != "auto":
        raise ArgumentError(
            f"A launcher has already started {size} processes, and launcher={settings.launcher!r} "
            "would have each start workers of its own. Leave the keyword out."
        )
    if settings.max_workers == 1:
        return replace(settings, num_workers=size)
    if not settings.min_workers <= size <= settings.max_workers:
        raise ArgumentError(
            f"The launcher has started {size} processes, but num_workers is "
            f"{settings.num_workers}. Make them agree, or leave num_workers out."
        )
    return settings


def _uses_ray(settings: Settings) -> bool:
    if settings.launcher != "auto":
        return settings.launcher == "ray"
    is_asked_for = "ray" in sys.modules or bool(os.environ.get("RAY_ADDRESS"))
    # Elsewhere, system libraries that torch loads do not survive a fork.
    return is_asked_for or settings.placement != Placement() or sys.platform != "linux"


def _launched_job() -> Job | None:
    return None if trial_resources.get() else current_job()
