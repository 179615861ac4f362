"""Pay ahead of time for what torch imports when the first optimizer is built."""

import functools
import gc

import torch


@functools.cache
def preload_optimizers() -> None:
    """It takes seconds, and a sixth less while the garbage collector is off."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        torch.optim.SGD([torch.zeros(1)]).zero_grad()
    finally:
        if was_enabled:
            gc.enable()
