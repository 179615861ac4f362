"""Let a model's own reentrant checkpoints train the weights that lie behind frozen layers.

Such a checkpoint records a backward pass only if an input needs a gradient. Otherwise the weights
inside it get none, while the rest of the model trains on. The other kind has no such condition.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction, checkpoint


@contextmanager
def reaching_checkpointed_weights() -> Iterator[None]:
    if "apply" in vars(CheckpointFunction):  # a trainer is at work around this one
        yield
        return
    apply = staticmethod(partial(_apply, CheckpointFunction.apply))
    setattr(CheckpointFunction, "apply", apply)  # noqa: B010
    try:
        yield
    finally:
        delattr(CheckpointFunction, "apply")


def _apply(reentrant: Callable[..., Any], function: Any, keeps_rng: bool, *inputs: Any) -> Any:
    is_connected = any(isinstance(each, Tensor) and each.requires_grad for each in inputs)
    if is_connected or not torch.is_grad_enabled():
        return reentrant(function, keeps_rng, *inputs)
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=keeps_rng)
