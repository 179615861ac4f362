"""The errors that distrain raises."""

import importlib.util
from collections.abc import Iterable
from difflib import get_close_matches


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


class OutOfMemory(WorkerError):
    """The batch may fit in smaller parts. ``purpose`` is "train", "validate" or "predict"."""

    def __init__(self, message: str, rank: int | None = None, purpose: str = "train") -> None:
        super().__init__(message, rank)
        self.purpose = purpose


def did_you_mean(
    name: str, known: Iterable[str], question: str = "Did you mean", cutoff: float = 0.6
) -> str:
    """A sentence to append that names the nearest of ``known``, or nothing."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    longer = [candidate for candidate in by_lower if candidate.startswith(f"{name.lower()}_")]
    is_cut_short = len(longer) == 1 and cutoff <= 0.6
    close = longer if is_cut_short else get_close_matches(name.lower()[:200], by_lower, 1, cutoff)
    return f" {question} `{by_lower[close[0]]}`?" if close else ""


def require(module: str, feature: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ArgumentError(f"{feature} needs {module}. Run: pip install 'distrain[{extra}]'")
