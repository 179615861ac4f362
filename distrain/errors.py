"""The errors that distrain raises."""


class DistrainError(Exception):
    """The base of every error that distrain raises."""


class ArgumentError(DistrainError, ValueError):
    """An argument, a config value or what a creator returned cannot be used."""


class CheckpointError(DistrainError, ValueError):
    """A state cannot be written, cannot be read, or does not fit this trainer."""


class RunError(DistrainError, RuntimeError):
    """A run cannot go on."""


class ResourceError(RunError):
    """The CPUs or GPUs that were asked for are not to be had."""


class WorkerError(RunError):
    """The worker ``rank`` raised, stalled or died. What it raised is the ``__cause__``."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
