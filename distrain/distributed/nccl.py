"""How distrain's NCCL groups are set up and aborted."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_DUMP_WAIT, _SHORT_DUMP_WAIT_MS = "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "1000"
# After an error, NCCL's watchdog is to give up the group and leave the process alive, which holds
# the state and can name the cause. torchrun and Ray Train choose otherwise for their own group.
_ERROR_HANDLING = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2", "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0"}


@contextmanager
def own_error_handling() -> Iterator[None]:
    """For the groups that are built in the block. torch has no keyword for these settings."""
    own = _ERROR_HANDLING | {_DUMP_WAIT: _dump_wait_ms()}
    before = {name: os.environ[name] for name in own if name in os.environ}
    os.environ.update(own)
    try:
        yield
    finally:
        for name in own:
            del os.environ[name]
        os.environ.update(before)


def teardown_s() -> float:
    """How long leaving may take after an NCCL error, while its watchdog waits for a debug dump."""
    return 4 * float(_dump_wait_ms()) / 1000


def abort(groups: Sequence[Any]) -> None:
    """All at once, since an abort may wait for another group's stuck kernel (pytorch#119797).

    ``ncclGroupStart`` would not do: it holds for one thread, and torch aborts in a new one.
    """
    threads = [threading.Thread(target=group.abort, daemon=True) for group in groups]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _dump_wait_ms() -> str:
    return os.environ.get(_DUMP_WAIT, _SHORT_DUMP_WAIT_MS)
