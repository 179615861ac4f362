"""Ray Tune: schedulers for ``TorchTrainer.as_trainable``, and sweeps from one file."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distrain.sweeps.report.analysis import report
    from distrain.sweeps.report.result import SweepResult
    from distrain.sweeps.run.commands import sweep
    from distrain.tuning.pb2 import PB2
    from distrain.tuning.pbt import PBT
    from distrain.tuning.promotion import ASHA
    from distrain.tuning.schedule import Schedule

__all__ = ["ASHA", "PB2", "PBT", "Schedule", "SweepResult", "report", "sweep"]

_HOMES = {
    "ASHA": "tuning.promotion",
    "PB2": "tuning.pb2",
    "PBT": "tuning.pbt",
    "Schedule": "tuning.schedule",
    "SweepResult": "sweeps.report.result",
    "report": "sweeps.report.analysis",
    "sweep": "sweeps.run.commands",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, since each trial's actor imports this package and needs none of it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"distrain.{_HOMES[name]}"), name)
