"""torch's global flags, which a script sets once and a worker's new process would not have."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch

Flags = dict[str, Any]

_Accessors = tuple[Callable[[], Any], Callable[[Any], object]]

# `allow_tf32` also sets the newer `fp32_precision`, and so must come before it.
_IN_BACKENDS = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.allow_tf32",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
)


def current_flags() -> Flags:
    flags = {}
    for name, (get, _) in _accessors().items():
        # An older torch lacks some, and a newer one refuses an old name once a new one was set.
        with suppress(AttributeError, RuntimeError):
            flags[name] = get()
    return flags


def set_flags(flags: Flags) -> None:
    """Only those that differ, since setting one may import much of torch."""
    for name, (_, put) in _accessors().items():
        if name in flags and current_flags().get(name) != flags[name]:
            put(flags[name])


def _accessors() -> dict[str, _Accessors]:
    return {
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        "deterministic": (_determinism, _set_determinism),
        **{path: _in_backends(path) for path in _IN_BACKENDS},
    }


def _in_backends(path: str) -> _Accessors:
    owner, _, name = path.rpartition(".")
    return (
        partial(attrgetter(path), torch.backends),
        lambda value: setattr(attrgetter(owner)(torch.backends), name, value),
    )


def _determinism() -> tuple[bool, bool]:
    is_on = torch.are_deterministic_algorithms_enabled()
    return is_on, torch.is_deterministic_algorithms_warn_only_enabled()


def _set_determinism(value: tuple[bool, bool]) -> None:
    torch.use_deterministic_algorithms(value[0], warn_only=value[1])
