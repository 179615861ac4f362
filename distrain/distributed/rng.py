"""Random streams that are derived from the run's seed, so that none needs saving."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def derive(*path: int | str) -> int:
    """A 64-bit seed for a path such as ``(seed, "step", 12, rank)``."""
    digest = hashlib.blake2b("/".join(map(str, path)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def seed_globals(
    seed: int, device: torch.device | None = None, restarts_rnn_dropout: bool = True
) -> None:
    """Seed torch, NumPy and ``random``. ``torch.manual_seed`` is too slow for every step.

    cuDNN's RNNs have a random state of their own. Restarting that waits for the device.
    """
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    if device is not None and device.type == "cuda":
        for index, generator in enumerate(torch.cuda.default_generators):  # a model may span GPUs
            # A second handle shares the state, but not the flag that cuDNN looks at.
            handle = generator if restarts_rnn_dropout else generator.graphsafe_get_state()
            handle.manual_seed((seed + index - device.index) % 2**64)


def restart_rnn_dropout(device: torch.device) -> None:
    """Have cuDNN's next RNN take its masks from the generator, as it does after a seeding."""
    generator = torch.cuda.default_generators[device.index]
    generator.set_offset(generator.get_offset())


def global_state() -> tuple[Any, ...]:
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


@contextmanager
def globals_preserved(device: torch.device) -> Iterator[None]:
    numpy_state, python_state = np.random.get_state(), random.getstate()
    gpus = range(torch.cuda.device_count()) if device.type == "cuda" else ()
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
