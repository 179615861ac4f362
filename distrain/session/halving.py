"""The size of micro-batches: as it is given, or halved each time that memory runs out."""

import gc
import math
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import nn

from distrain.data.micro_batches import BySize
from distrain.data.reader import Cut
from distrain.errors import ArgumentError, OutOfMemory
from distrain.operator import uses_defaults
from distrain.session.split_probe import BATCH_NORMS, splits

if TYPE_CHECKING:
    from distrain.session.session import Session

Purpose = Literal["train", "validate", "predict"]

# Only CUDA's allocator has an exception of its own. These are the CPU's, and the libraries'.
_ALLOCATION_FAILURE = re.compile(
    r"can't allocate memory|not enough memory|bad_alloc|ALLOC(ATION)?_FAILED|error: out of memory"
)
_LOOPS = {"train": "train_epoch", "validate": "validate"}
_SMALLER_MODEL = (
    'Try shorter samples, activation_checkpointing=True, precision="bf16", or several workers '
    'with strategy="fsdp".'
)
_IF_IT_CAN = "If it can, pass micro_batch_size; or else use smaller batches."
_WITH_KEYWORD = "If that is as you want it, pass micro_batch_size, or a smaller one."


class Halving(NamedTuple):
    size: int | None = None
    refusal: str | None = None  # if there is no size


class MicroBatching:
    """Owns the sizes that have been found by halving.

    Each purpose has its own, so that a validation never changes the bits of training.
    """

    def __init__(self, session: "Session") -> None:
        self._session, self._given = session, session.context.settings.micro_batch_size
        self._found: dict[str, int] = {}
        if self._given and (reason := self._why_never("train")):
            raise ArgumentError(f"micro_batch_size cannot be applied. {reason}")

    def cut(self, purpose: Purpose) -> Cut | None:
        size = self._given if self._why_not_halved(purpose) else self._size(purpose)
        if size is None or self._why_never(purpose):
            return None
        # An own validate_batch may collect its outputs, and count on their order.
        is_own = purpose == "validate" and self._overrides("validate_batch")
        return BySize(size=size, sorts=not is_own)

    def state_dict(self) -> dict[str, Any] | None:
        return {"given": self._given, "found": dict(self._found)} if self._found else None

    def load_state_dict(self, saved: dict[str, Any] | None) -> None:
        """A keyword that has been edited since takes effect."""
        self._found = dict(saved["found"]) if saved and saved["given"] == self._given else {}

    @contextmanager
    def watching(self, purpose: Purpose) -> Iterator[None]:
        """A failed allocation becomes ``OutOfMemory`` if halves may help, or else gets advice."""
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            session, rank = self._session, self._session.context.comm.rank
            if reason := self._why_not_halved(purpose) or self._why_too_late(purpose):
                error.add_note(reason)
                raise
            _free_activations(error)
            if purpose == "train":
                session.loop.keep_finished_metrics()
            headline = str(error).strip().partition("\n")[0]
            message = f"Worker {rank} has run out of memory. {headline}"
            raise OutOfMemory(message, rank, purpose) from error

    def halve(self, purpose: Purpose) -> Halving:
        """After ``OutOfMemory``. Collective."""
        session = self._session
        session.variables.undo_unfinished_step()
        session.loop.close_batches()
        gc.collect()
        if session.context.device.type == "cuda":
            torch.cuda.empty_cache()
        failed = self._failed_size(purpose)
        if failed == 1:
            self._found.pop(purpose, None)  # which has not helped
            return Halving(refusal=f"Not even one sample fits alone. {_SMALLER_MODEL}")
        if reason := self._why_result_would_change(purpose, failed):
            return Halving(refusal=reason)
        size = self._size(purpose) or failed
        while size >= failed:  # a micro-batch of long samples may have had far fewer
            size = math.ceil(size / 2)
        self._found[purpose] = size
        return Halving(size)

    def close(self) -> None:
        vars(self).pop("_session", None)  # a cycle, which would keep the model's memory

    def _size(self, purpose: Purpose) -> int | None:
        return self._found.get(purpose, self._given)

    def _overrides(self, method: str) -> bool:
        return not uses_defaults(self._session.operator, [method])

    def _failed_size(self, purpose: Purpose) -> int:
        session = self._session
        latest = max(session.context.comm.all_gather_object(session.step.batch.num_samples))
        # If the very first fetch has failed, the batch size is the best guess.
        size = latest or session.training.reader.global_batch_size or 1
        return min(size, self._size(purpose) or size)

    def _why_never(self, purpose: Purpose) -> str | None:
        if purpose in _LOOPS and self._overrides(_LOOPS[purpose]):
            return (
                f"The operator's own {_LOOPS[purpose]} counts on whole batches. For "
                f"micro_batch_size, override {purpose}_batch instead; or use smaller batches"
                f"{' with accumulate_batches' * (purpose == 'train')}."
            )
        if purpose == "train" and self._session.step.updater.direct_steps.needs_closure:
            return "An optimizer whose step needs a closure, such as LBFGS, takes whole batches."
        return None

    def _why_not_halved(self, purpose: Purpose) -> str | None:
        if reason := self._why_never(purpose):
            return reason
        if purpose == "train" and not self._session.context.settings.wrap_ddp:
            return "With wrap_ddp=False a step cannot run again. Pass a smaller micro_batch_size."
        if not self._overrides(method := f"{purpose}_batch"):
            return None
        if not self._given:
            return f"If the operator's {method} may get a batch in parts, pass micro_batch_size."
        # What it has collected would count twice, since only a training step is rolled back.
        return None if purpose == "train" else "Pass a smaller micro_batch_size."

    def _why_too_late(self, purpose: Purpose) -> str | None:
        reason = f"A smaller batch would not help the optimizer. {_SMALLER_MODEL}"
        return reason if purpose == "train" and not self._session.loop.can_resume else None

    def _why_result_would_change(self, purpose: Purpose, failed: int) -> str | None:
        session = self._session
        session.set_mode(training=purpose == "train")
        layers = nn.ModuleList(session.components.models).modules()
        norms = [layer for layer in layers if isinstance(layer, BATCH_NORMS)]
        if any(layer.training or layer.running_mean is None for layer in norms):
            return f"In smaller parts, BatchNorm would have each part's statistics. {_WITH_KEYWORD}"
        if purpose == "predict" or self._size(purpose):  # it is given, or has been probed
            return None
        own = splits(session, 4 if failed >= 8 else 2, for_training=purpose == "train")
        verdicts = session.context.comm.all_gather_object(own)
        if set(verdicts) == {None}:
            return f"The batches do not show whether the loss can be split. {_IF_IT_CAN}"
        if False in verdicts:
            return (
                "A few samples do not give the same result whole and in halves, as when the loss "
                "compares samples, counts padding or draws noise, or a buffer learns from each "
                f"pass. In smaller parts that would happen for each. {_WITH_KEYWORD}"
            )
        return None


def is_out_of_memory(error: BaseException) -> bool:
    is_named = isinstance(error, RuntimeError) and _ALLOCATION_FAILURE.search(str(error))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(is_named)


def _free_activations(error: BaseException | None) -> None:
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
