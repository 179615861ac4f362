"""Trigger early the slow imports that torch makes when the first optimizer is built."""

import functools
import gc

import torch


@functools.cache
def preload_optimizers() -> None:
    """This takes seconds, and is a sixth faster with the garbage collector off."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        torch.optim.SGD([torch.zeros(1)]).zero_grad()
    finally:
        if was_enabled:
            gc.enable()
