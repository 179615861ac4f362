"""Give each rank the batches of all, for a score that cannot be joined from parts."""

from collections.abc import Iterator

from distrain.data.reader import LocalBatch
from distrain.distributed.communicator import Communicator


def from_all_ranks(comm: Communicator, own: Iterator[LocalBatch]) -> Iterator[LocalBatch]:
    """In the data's order, and without dummy batches. It works however the loader is split."""
    while any(batches := comm.all_gather_object(next(own, None))):
        yield from (batch for batch in batches if batch is not None and batch.num_samples)
