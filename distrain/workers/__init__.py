"""Where replicas run: in the calling process, in Ray actors, or in a launcher's processes."""

from distrain.settings import Settings
from distrain.workers.group import Group, trial_slot
from distrain.workers.joined import JoinedGroup, launched_size
from distrain.workers.local import LocalGroup


def create_group(settings: Settings) -> Group:
    slot = trial_slot.get()
    if settings.max_workers == 1:
        return LocalGroup(settings, slot)
    if launched_size():
        return JoinedGroup(settings)
    from distrain.workers.actors import ActorGroup  # one worker must not pay for importing Ray

    return ActorGroup(settings, slot)
