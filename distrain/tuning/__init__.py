"""Ray Tune: schedulers for ``TorchTrainer.as_trainable``, and sweeps from one file."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distrain.tuning.pb2 import PB2
    from distrain.tuning.pbt import PBT
    from distrain.tuning.schedule import Schedule
    from distrain.tuning.sweeps.analysis import report
    from distrain.tuning.sweeps.commands import sweep
    from distrain.tuning.sweeps.job import SweepResult

__all__ = ["PB2", "PBT", "Schedule", "SweepResult", "report", "sweep"]

_HOMES = {
    "PB2": "pb2",
    "PBT": "pbt",
    "Schedule": "schedule",
    "SweepResult": "sweeps.job",
    "report": "sweeps.analysis",
    "sweep": "sweeps.commands",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, since each trial's actor imports this package and needs none of it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
