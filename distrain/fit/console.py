"""What ``fit`` prints: a progress bar, and a line for each result."""

from distrain.fit.costs import MEASURED
from distrain.fit.options import FitOptions
from distrain.metrics.progress import Progress, ProgressBar
from distrain.metrics.reduction import Result
from distrain.metrics.tokens import TOKENS_PER_SAMPLE
from distrain.worker import TrainingStatus

_UNSHOWN = (
    "epoch",
    "global_step",
    *MEASURED,
    TOKENS_PER_SAMPLE,
    "batch_count",
    "num_samples",
    "num_updates",
)


class Console:
    """Under torchrun, only rank 0's prints anything."""

    def __init__(self, bar: ProgressBar, options: FitOptions, is_leader: bool) -> None:
        self._bar, self._options, self._is_leader = bar, options, is_leader

    def print(self, line: str) -> None:
        if self._is_leader:
            self._bar.print(line)

    def show_progress(self, start: TrainingStatus, progress: Progress) -> None:
        """Show a call's progress as a part of the whole, so that the time left is the fit's."""
        if not self._bar.is_shown:
            return
        ends, epochs = [self._options.max_steps], self._options.epochs
        if epochs and (end := start.step_after(epochs)):
            ends.append(end)
        done = start.position.global_step + progress.num_steps_done
        total = min(filter(None, ends), default=None)
        self._bar.show(progress._replace(num_steps_done=done, num_steps=total))

    def show_result(self, result: Result) -> None:
        options, parts = self._options, []
        for name, value in result.items():
            is_count = name.removeprefix("val_").partition("/")[0] in _UNSHOWN
            is_count |= name == "skipped_steps" and not value
            is_shown = not is_count and not name.startswith(("last_", "val_last_"))
            if is_shown and isinstance(value, int | float):
                parts.append(f"{name} {value:.4g}")
        unit = "tokens" if "tokens_per_second" in result else "samples"
        parts.append(f"{result[f'{unit}_per_second']:,.0f} {unit}/s")
        parts += _large_costs(result)
        where = [f"epoch {result['epoch']}/{options.epochs}"] if options.epochs else []
        if options.max_steps or options.validate_every:
            total = f"/{options.max_steps}" if options.max_steps else ""
            where.append(f"step {result['global_step']}{total}")
        self.print(f"{', '.join(where)}: {', '.join(parts)}")


def _large_costs(result: Result) -> list[str]:
    """The peak memory, and what else has taken a tenth of the time and at least a second."""
    total = result["seconds"] + result["validation_seconds"] + result["save_seconds"]
    names = {"data": "waiting for data", "validation": "validating", "save": "saving"}
    parts = [
        f"{seconds / total:.0%} {activity}"
        for name, activity in names.items()
        if (seconds := result[f"{name}_seconds"]) >= max(1, total / 10)
    ]
    return parts + [f"peak {result[key]:.1f} GB" for key in ["peak_memory_gb"] if key in result]
