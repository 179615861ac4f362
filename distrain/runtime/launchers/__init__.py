"""Where replicas run: in the calling process, in Ray actors, or in a launcher's processes."""

from distrain.runtime.group import WorkerGroup, trial_slot
from distrain.runtime.launchers.in_process import InProcessGroup
from distrain.runtime.launchers.spmd import SpmdGroup, launched_size
from distrain.settings import Settings


def create_group(settings: Settings) -> WorkerGroup:
    slot = trial_slot.get()
    if settings.max_workers == 1:
        return InProcessGroup(settings, slot)
    if launched_size():
        return SpmdGroup(settings)
    from distrain.runtime.supervisor import Supervisor  # one worker must not pay for importing Ray

    return Supervisor(settings, slot)
