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


def seed_globals(seed: int, device: torch.device | None = None) -> None:
    """Seed torch, NumPy and ``random``. ``torch.manual_seed`` is too slow for every step."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def global_state() -> tuple[Any, ...]:
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


@contextmanager
def globals_preserved(device: torch.device) -> Iterator[None]:
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
