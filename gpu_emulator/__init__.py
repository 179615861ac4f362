"""Emulated GPUs for torch's CUDA build. See README.md in this folder.

These functions are for tests. Each acts on the process that calls it.
"""

import ctypes
import os
from pathlib import Path
from typing import Any, NamedTuple

ECC_ERROR, FAILED_ASSERTION = 214, 710  # two of CUDA's sticky errors
BUILD_VARIABLE = "GPU_EMULATOR_BUILD"

native = ctypes.CDLL(None)


class Counts(NamedTuple):
    """What this process has done so far."""

    stream_waits: int  # as in `.item()`, and in a copy to or from the host that blocks
    device_waits: int  # `torch.cuda.synchronize`
    event_waits: int  # for one point in a stream, while later work stays queued
    nccl_collectives: int
    host_collectives: int  # gloo's


def is_active() -> bool:
    return hasattr(native, "emulator_counts")


def counts() -> Counts:
    import torch

    world: Any = torch.distributed.distributed_c10d._world
    on_host = [group for group, (backend, _) in world.pg_map.items() if backend == "gloo"]
    num_on_host = sum(group._get_sequence_number_for_group() for group in on_host)
    return Counts._make([*(ctypes.c_long * 4).in_dll(native, "emulator_counts"), num_on_host])


def fail_device(code: int = ECC_ERROR) -> None:
    """From now on, each CUDA call of this process returns the error."""
    native.emulator_set_sticky_error(code)


def break_next_collective() -> None:
    """This rank gets half of its result, and then NCCL reports an error. The others get theirs."""
    native.emulator_break_next_collective()


def restarts_rnn_dropout() -> bool:
    """Whether a cuDNN RNN that ran now would restart its dropout. Asking counts as running one."""
    import torch

    library = ctypes.CDLL(str(Path(os.environ[BUILD_VARIABLE], "libgenerator.so")))
    library.emulator_take_rnn_restart.restype = ctypes.c_bool
    generator: Any = torch.cuda.default_generators[torch.cuda.current_device()]
    return bool(library.emulator_take_rnn_restart(ctypes.c_void_p(generator._cdata)))
