"""The default forward pass, and what its loss is a mean over."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from distrain.containers import Columns
from distrain.errors import ArgumentError
from distrain.metrics.meters import Deferred, to_plain

_MAX_LISTED = 256
_NOT_BY_SAMPLE = {"loss", "loss_count", "past_key_values", "cache", "cache_params"}
NO_LOSS = (
    "loss_creator is required, unless each batch is a mapping and the model returns its own "
    "`loss`, or a training_operator_cls computes the loss or registers a criterion."
)


@dataclass(slots=True)
class LossOutput:
    loss: torch.Tensor
    count: float  # the loss's denominator, which is the weight of this rank's gradient
    is_sum: bool = False
    output: Any = None
    target: Any = None
    is_own_loss: bool = False

    def reported_loss(self) -> Deferred:
        loss = self.loss.detach()  # on a GPU it may lie in the memory of a CUDA graph
        return Deferred(loss if loss.is_cpu else loss.clone(), None if self.is_sum else self.count)


def forward(
    model: nn.Module, criterion: Any, batch: Any, on_host: Any, num_samples: int
) -> LossOutput:
    """``on_host`` is the batch before its move, where counting needs no device synchronization."""
    if isinstance(batch, Columns) and criterion is not None:
        batch, on_host = batch.as_inputs_and_target(), on_host.as_inputs_and_target()
    if type(batch) not in (list, tuple) and isinstance(batch, Mapping):
        return _forward_mapping(model, batch, on_host, num_samples)
    if not isinstance(batch, (list, tuple)) or len(batch) < 2:
        raise ArgumentError(
            f"A batch must be (*inputs, target) or a mapping, but data_creator's loader gave a "
            f"{type(batch).__name__} with no target. For other batches, override train_batch and "
            "validate_batch in a training_operator_cls."
        )
    if criterion is None:
        raise ArgumentError(NO_LOSS)
    *inputs, target = batch
    output = as_returned = model(*inputs)
    is_on_gpu = isinstance(output, torch.Tensor) and output.is_cuda
    if is_on_gpu and isinstance(target, torch.Tensor) and target.is_cuda:
        output = output.to(target.device)  # from a model that ends on the worker's second GPU
    # A loss of the user's own has its own idea of where the two meet.
    is_moved = output is not as_returned and type(criterion).__module__ == nn.MSELoss.__module__
    loss = criterion(output if is_moved else as_returned, target)
    if isinstance(loss, tuple) and len(loss) == 2:
        return LossOutput(_checked(loss[0]), checked_count(loss[1]), False, output, target)
    loss = _checked(loss)
    is_sum = getattr(criterion, "reduction", None) == "sum"
    count = num_samples if is_sum else _denominator(criterion, on_host[-1], num_samples)
    return LossOutput(loss, count, is_sum, output, target)


def inputs_in(batch: Any, criterion: Any) -> int | list[str]:
    """How many leading items of a training batch are inputs, or which of its columns."""
    if isinstance(batch, Columns) and criterion is not None:
        return [name for name in batch if name != batch.target_name]
    return max(len(batch) - 1, 1) if isinstance(batch, list | tuple) else 1


def predict(model: nn.Module, batch: Any, inputs: int | list[str]) -> Any:
    """The model's output, without what is not for each sample, such as its own loss."""
    if isinstance(batch, Columns) and isinstance(inputs, list):
        return model(*(batch[name] for name in inputs))
    if isinstance(batch, list | tuple):
        return model(*batch[: inputs if isinstance(inputs, int) else len(inputs)])
    output = model(**batch) if isinstance(batch, Mapping) else model(batch)
    if not isinstance(output, Mapping) or not output.keys() & _NOT_BY_SAMPLE:
        return output
    kept = {name: value for name, value in output.items() if name not in _NOT_BY_SAMPLE}
    return type(output)(**kept) if dataclasses.is_dataclass(output) else kept


def accuracy(result: LossOutput, criterion: Any) -> Deferred | None:
    """The fraction of correct predictions, or None if the targets are not class indices."""
    output, target = result.output, result.target
    if not _holds_classes(target) or not isinstance(output, torch.Tensor):
        return None
    # In a model with its own loss, a sequence's classes are the last dimension, not the second.
    if output.ndim < 2 or output.shape[1] < 2 or (result.is_own_loss and output.ndim > 2):
        return None
    predicted = output.argmax(1)
    if predicted.shape != target.shape:
        return None
    counted = target != getattr(criterion, "ignore_index", -100)
    count = counted.sum()
    return Deferred(((predicted == target) & counted).sum().double() / count, count)


def checked_count(count: Any) -> float:
    number = to_plain(count)
    if not isinstance(number, int | float) or not 0 <= number < math.inf:
        raise ArgumentError(f"A loss's count must be one number of at least 0, not {count!r}.")
    return number


def _forward_mapping(
    model: Any, batch: Mapping[str, Any], on_host: Any, num_samples: int
) -> LossOutput:
    output = model(**batch)
    loss = _checked(output if isinstance(output, torch.Tensor) else _field(output, "loss"))
    logits, labels = _field(output, "logits"), batch.get("labels")
    count: float = num_samples
    # Hugging Face's losses are means over the labels other than -100, shifted if causal.
    if hasattr(model, "can_generate") and labels is not None and _holds_classes(labels):
        counted = on_host["labels"]
        if model.can_generate() and not getattr(model.config, "is_encoder_decoder", False):
            logits, labels = None if logits is None else logits[:, :-1], labels[:, 1:]
            counted = counted[:, 1:]
        count = float((counted != -100).sum())
    if (declared := _field(output, "loss_count")) is not None:
        count = checked_count(declared)
    return LossOutput(loss, count, False, logits, labels, is_own_loss=True)


def _denominator(criterion: Any, target: Any, num_samples: int) -> float:
    if isinstance(criterion, (nn.CrossEntropyLoss, nn.NLLLoss)) and _holds_classes(target):
        weight = criterion.weight
        if weight is None and target.ndim == 1 and target.numel() <= _MAX_LISTED:
            classes = target.tolist()  # quicker than any tensor operation
            return float(len(classes) - classes.count(criterion.ignore_index))
        counted = target != criterion.ignore_index
        if weight is None:
            return float(counted.sum())
        return float(weight.to(target.device)[target[counted].long()].sum())
    if _is_elementwise(criterion) and isinstance(target, torch.Tensor):
        return target.numel()  # not proportional to the samples if each rank pads on its own
    return num_samples


def _is_elementwise(criterion: Any) -> bool:
    kinds = nn.MSELoss | nn.L1Loss | nn.SmoothL1Loss | nn.HuberLoss | nn.BCELoss
    return isinstance(criterion, kinds | nn.BCEWithLogitsLoss)


def _holds_classes(target: Any) -> bool:
    return isinstance(target, torch.Tensor) and not target.is_floating_point()


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _checked(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(loss)
        raise ArgumentError(
            f"The loss must be a tensor with one number, but got {got}. It comes from "
            "loss_creator's loss, or for a batch that is a mapping from the model's `loss`."
        )
    return loss
