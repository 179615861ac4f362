"""Named timers that cost almost nothing unless a call is profiled."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

_UNTIMED = nullcontext()


class Timers:
    """Owns the total time and number of calls of each named block."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.reset(enabled=False)

    def reset(self, enabled: bool) -> None:
        self._enabled = enabled
        self._seconds: dict[str, float] = defaultdict(float)
        self._calls: Counter[str] = Counter()

    def record(self, name: str) -> AbstractContextManager[None]:
        """Time a block: ``with self.timers.record("augment"): ...``."""
        return self._timed(name) if self._enabled else _UNTIMED

    def summary(self) -> dict[str, float]:
        summary = {}
        for name, seconds in self._seconds.items():
            summary[f"mean_{name}_s"] = seconds / self._calls[name]
            summary[f"total_{name}_s"] = seconds
        return summary

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start = self._now()
        yield
        self._seconds[name] += self._now() - start
        self._calls[name] += 1

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()
