"""Real text of very uneven lengths: the docstrings of Python's standard library."""

import ast
import random
import sysconfig
from pathlib import Path
from typing import Any

BATCH_SIZE, MAX_TOKENS = 16, 192
MAX_WARM_UP_TOKENS = 8 * BATCH_SIZE
GROUPED_BATCHES = 50  # the Trainer sorts so many at a time, when it groups by length


def docstrings(count: int) -> list[str]:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    texts = (ast.get_docstring(n) for n in nodes if isinstance(n, ast.FunctionDef | ast.ClassDef))
    return random.Random(0).sample([*filter(None, texts)], count)


def orders(tokens: list[list[int]], num_steps: int) -> dict[str, list[list[int]]]:
    """The samples of a short run that stands for a long one, after a batch to warm up with.

    The Trainer hardly groups a small set. So "grouped" has evenly spaced batches of what it makes
    of a large one, and "shuffled" has evenly spaced samples, and so the same spread of lengths.
    """
    by_length = sorted((ids[:MAX_TOKENS] for ids in tokens), key=len, reverse=True)
    batches = [by_length[i : i + BATCH_SIZE] for i in range(0, len(by_length), BATCH_SIZE)]
    samples = _evenly_spaced(by_length, num_steps * BATCH_SIZE)
    warm_up = [ids[: 4 + i % 4] for i, ids in enumerate(by_length[:BATCH_SIZE])]
    return {
        "grouped": warm_up + [ids for batch in _evenly_spaced(batches, num_steps) for ids in batch],
        "shuffled": warm_up + random.Random(0).sample(samples, len(samples)),
        "one length": [ids[:32] for ids in by_length[: BATCH_SIZE * (num_steps + 1)]],
    }


def _evenly_spaced(items: list[Any], count: int) -> list[Any]:
    return [items[int((i + 0.5) / count * len(items))] for i in range(count)]
