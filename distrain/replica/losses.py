"""The default forward pass, and what its loss is a mean over."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from distrain.errors import ArgumentError
from distrain.meters import Ratio
from distrain.replica.data.batches import count_samples

NO_LOSS = (
    "loss_creator is required, unless each batch is a mapping and the model returns its own "
    "`loss`, or a training_operator_cls computes the loss."
)


@dataclass(frozen=True)
class Scored:
    loss: torch.Tensor
    count: float  # the loss's denominator, which is the weight of this worker's gradient
    is_sum: bool = False
    output: Any = None
    target: Any = None

    def reported_loss(self) -> Ratio:
        return Ratio.of(self.loss.item(), None if self.is_sum else self.count)


def forward(model: nn.Module, criterion: Any, batch: Any) -> Scored:
    if isinstance(batch, Mapping):
        return Scored(_checked(_own_loss(model(**batch))), count_samples(batch))
    if not isinstance(batch, list | tuple) or len(batch) < 2:
        raise ArgumentError(
            f"A batch must be (*inputs, target) or a mapping, but data_creator's loader gave a "
            f"{type(batch).__name__} with no target. For other batches, override train_batch and "
            "validate_batch in a training_operator_cls."
        )
    if criterion is None:
        raise ArgumentError(NO_LOSS)
    *inputs, target = batch
    output = model(*inputs)
    loss = _checked(criterion(output, target))
    is_sum = getattr(criterion, "reduction", None) == "sum"
    count = count_samples(batch) if is_sum else _denominator(criterion, batch)
    return Scored(loss, count, is_sum, output, target)


def accuracy(scored: Scored, criterion: Any) -> Ratio | None:
    """The share of right answers, or None if the targets are not class indices."""
    output, target = scored.output, scored.target
    if not _holds_classes(target) or not isinstance(output, torch.Tensor):
        return None
    if output.ndim < 2 or output.shape[1] < 2:
        return None
    predicted = output.argmax(1)
    if predicted.shape != target.shape:
        return None
    counted = target != getattr(criterion, "ignore_index", -100)
    return Ratio.of((predicted == target)[counted].double().mean().item(), counted.sum().item())


def _denominator(criterion: Any, batch: Any) -> float:
    target = batch[-1]
    if isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss) and _holds_classes(target):
        counted = target != criterion.ignore_index
        if criterion.weight is None:
            return float(counted.sum())
        return float(criterion.weight[target[counted].long()].sum())
    if _is_elementwise(criterion) and isinstance(target, torch.Tensor):
        return target.numel()  # not in step with the samples if each worker pads for itself
    return count_samples(batch)


def _is_elementwise(criterion: Any) -> bool:
    kinds = nn.MSELoss | nn.L1Loss | nn.SmoothL1Loss | nn.HuberLoss | nn.BCELoss
    return isinstance(criterion, kinds | nn.BCEWithLogitsLoss)


def _holds_classes(target: Any) -> bool:
    return isinstance(target, torch.Tensor) and not target.is_floating_point()


def _own_loss(output: Any) -> Any:
    if isinstance(output, torch.Tensor):
        return output
    return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)


def _checked(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(loss)
        raise ArgumentError(
            f"The loss must be a tensor with one number, but got {got}. It comes from "
            "loss_creator's loss, or for a batch that is a mapping from the model's `loss`."
        )
    return loss
