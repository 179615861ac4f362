"""Where replicas run: in the calling process, or in Ray actors."""

from distrain.settings import Settings
from distrain.workers.group import Group, trial_slot
from distrain.workers.local import LocalGroup


def create_group(settings: Settings) -> Group:
    slot = trial_slot.get()
    if settings.max_workers == 1:
        return LocalGroup(settings, slot)
    from distrain.workers.actors import ActorGroup  # one worker must not pay for importing Ray

    return ActorGroup(settings, slot)
