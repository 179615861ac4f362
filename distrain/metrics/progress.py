"""The progress bar, which the driver draws wherever the workers run."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Self


class Progress(NamedTuple):
    epoch: int
    num_steps_done: int
    num_steps: int | None
    loss: float | None
    is_divisible: bool  # whether the call can be split into several without the operator noticing
    tokens_per_second: float | None = None  # of all ranks, going by the lengths on rank 0
    waiting: float = 0.0  # the share of the call's time that has gone to waiting for data


ProgressCallback = Callable[[Progress], bool | None]  # True asks for a stop at the next step


def is_interactive() -> bool:
    return sys.stderr.isatty() or "ipykernel" in sys.modules


class ProgressBar:
    def __init__(self, is_shown: bool) -> None:
        self.is_shown = is_shown
        self._bar: Any = None

    def show(self, progress: Progress) -> None:
        if self._bar is None:
            from tqdm.auto import tqdm  # slow to import in a notebook

            # Steps that were done before the bar appeared do not count towards its rate.
            done, total = progress.num_steps_done, progress.num_steps
            self._bar = tqdm(unit="step", initial=done, total=total, dynamic_ncols=True)
        bar = self._bar
        bar.total = progress.num_steps
        bar.set_description(f"epoch {progress.epoch}", refresh=False)
        shown = {} if progress.loss is None else {"loss": f"{progress.loss:.4g}"}
        if progress.tokens_per_second:
            shown["tokens/s"] = f"{progress.tokens_per_second:,.0f}"
        bar.set_postfix(shown | {"data wait": f"{progress.waiting:.0%}"}, refresh=False)
        bar.update(progress.num_steps_done - bar.n)

    def print(self, line: str) -> None:
        (print if self._bar is None else self._bar.write)(line)
        sys.stdout.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
