"""What each trial of an experiment asks of a cluster whose nodes may come and go."""

import logging

import ray

from distrain.runtime.launchers.ray import placement
from distrain.settings import Settings

logger = logging.getLogger(__name__)


class TrialRequest:
    """Owns the bundle that all trials of an experiment ask for, and whether they wait for it.

    ``use_gpu="auto"`` is decided here, once. Otherwise the trials that start while a GPU node is
    away would train on the CPU, and be ranked against the others.
    """

    def __init__(self, settings: Settings) -> None:
        self.bundle = placement.bundle_for(settings, placement.cluster_has_gpus())
        self._settings, self._is_waiting = settings, False
        if settings.gpus_per_worker(True) != settings.gpus_per_worker(False):
            choice = (
                "The cluster has GPUs, so each worker of every trial takes one."
                if "GPU" in self.bundle
                else "The cluster has no GPU now, so every trial runs on the CPU."
            )
            logger.warning('use_gpu="auto": %s', choice)

    def check(self) -> None:
        """Raise if no trial can ever start, and otherwise say when a wait begins and ends."""
        settings, was_waiting = self._settings, self._is_waiting
        is_short = not placement.has_room(settings, self.bundle)
        if is_short:
            may_grow = settings.timeout_s is not None or not placement.is_cluster_fixed()
            placement.check_capacity(settings, self.bundle, may_grow)
        self._is_waiting = is_short
        if is_short and not was_waiting:
            logger.warning(
                "%s Trials wait until a node joins or comes back. If none will, stop and ask for "
                "less.",
                placement.shortage(settings, self.bundle),
            )
        elif was_waiting and not is_short:
            logger.warning("The cluster has room for a trial now.")


# Not on the trainable's class, which Tune unpickles anew for each trial.
_requests: dict[tuple[str, str, str], TrialRequest] = {}


def request_of(experiment_id: str, settings: Settings) -> TrialRequest:
    """The experiment's request on the running Ray. The first call makes it."""
    context = ray.get_runtime_context()
    key = experiment_id, context.get_node_id(), context.get_job_id()
    if key not in _requests:
        _requests[key] = TrialRequest(settings)
    return _requests[key]
