"""The progress bar, which is drawn by the calling process wherever the workers are."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Progress(NamedTuple):
    epoch: int
    num_batches_done: int
    num_batches: int | None
    loss: float | None


Watcher = Callable[[Progress], None]


def is_interactive() -> bool:
    return sys.stderr.isatty() or "ipykernel" in sys.modules


@contextmanager
def progress_bar(shown: bool) -> Iterator[Watcher | None]:
    if not shown:
        yield None
        return
    from tqdm.auto import tqdm  # slow to import in a notebook

    with tqdm(unit="batch") as bar:

        def draw(progress: Progress) -> None:
            bar.total = progress.num_batches
            bar.set_description(f"epoch {progress.epoch}", refresh=False)
            if progress.loss is not None:
                bar.set_postfix(loss=f"{progress.loss:.4g}", refresh=False)
            bar.update(progress.num_batches_done - bar.n)

        yield draw
