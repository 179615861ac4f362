"""The default forward pass, with the counts that a loss declares or that torch's own imply."""

import dataclasses
import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import nn

from distrain.containers import Columns, target_in
from distrain.errors import ArgumentError
from distrain.metrics.meters import Deferred, to_plain

IGNORED_LABEL = -100  # torch's default, and Hugging Face's convention
_MAX_LISTED = 256
_NOT_BY_SAMPLE = {"loss", "loss_count", "past_key_values", "cache", "cache_params"}
_BY_CLASS = (nn.CrossEntropyLoss, nn.NLLLoss)
_BY_ELEMENT = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)
_BY_TORCH = {*_BY_CLASS, *_BY_ELEMENT, nn.BCELoss, nn.BCEWithLogitsLoss}
NO_LOSS = (
    "loss_creator is required, unless each batch is a mapping and the model returns its own "
    "`loss`, or a training_operator_cls computes the loss or registers a criterion."
)


@dataclass(slots=True)
class LossOutput:
    loss: torch.Tensor
    count: Any  # the loss's denominator and the weight of its gradient; None until it is found
    is_sum: bool = False
    output: Any = None
    target: Any = None
    has_classes_last: bool = False  # as a sequence's logits in a mapping do, against torch's rule
    returned: Any = None  # by the model, of which `output` is the part that is scored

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
        if criterion is None:
            return _with_own_loss(model, batch)
        return _with_criterion(model, criterion, batch, on_host, num_samples)
    if not isinstance(batch, (list, tuple)) or len(batch) < 2:
        raise ArgumentError(
            f"A batch must be (*inputs, target) or a mapping, but data_creator's loader gave a "
            f"{type(batch).__name__} with no target. For other batches, override train_batch and "
            "validate_batch in a training_operator_cls."
        )
    if criterion is None:
        raise ArgumentError(NO_LOSS)
    *inputs, target = batch
    returned = model(*inputs)
    result = _scored(criterion, returned, target, on_host[-1], num_samples)
    result.returned = returned
    return result


def implies_count(criterion: Any) -> bool:
    """Whether it is one of torch's own, whose count follows from the target."""
    return type(criterion) in _BY_TORCH


def inputs_in(batch: Any, criterion: Any) -> int | list[str]:
    """How many leading items of a training batch are inputs, or which of its keys."""
    if isinstance(batch, Mapping) and criterion is not None:
        target = batch.target_name if isinstance(batch, Columns) else target_in(batch)
        return [name for name in batch if name != target]
    return max(len(batch) - 1, 1) if isinstance(batch, list | tuple) else 1


def predict(model: nn.Module, batch: Any, inputs: int | list[str]) -> Any:
    """The model's output, without what is not for each sample, such as its own loss."""
    if isinstance(batch, Columns) and isinstance(inputs, list):
        return model(*(batch[name] for name in inputs))
    if isinstance(batch, list | tuple):
        return model(*batch[: inputs if isinstance(inputs, int) else len(inputs)])
    if isinstance(batch, Mapping):
        output = model(**(_inputs_of(model, batch) if isinstance(inputs, list) else batch))
    else:
        output = model(batch)
    return by_sample(output)


def by_sample(output: Any) -> Any:
    if not isinstance(output, Mapping) or not output.keys() & _NOT_BY_SAMPLE:
        return output
    kept = {name: value for name, value in output.items() if name not in _NOT_BY_SAMPLE}
    return type(output)(**kept) if dataclasses.is_dataclass(output) else kept


def accuracy(result: LossOutput, criterion: Any) -> Deferred | None:
    """The fraction of correct predictions, or None if the targets are not class indices."""
    output, target = result.output, result.target
    if not holds_classes(target) or not isinstance(output, torch.Tensor):
        return None
    if output.ndim < 2 or output.shape[1] < 2 or (result.has_classes_last and output.ndim > 2):
        return None
    predicted = output.argmax(1)
    if predicted.shape != target.shape:
        return None
    counted = target != ignored_label(criterion)
    count = counted.sum()
    return Deferred(((predicted == target) & counted).sum().double() / count, count)


def checked_count(count: Any) -> float:
    number = to_plain(count)
    if not isinstance(number, int | float) or not 0 <= number < math.inf:
        raise ArgumentError(f"A loss's count must be one number of at least 0, not {count!r}.")
    return number


def count_by_convention(model: Any, batch: Any) -> float | None:
    """A Hugging Face language model's labels, for a fused loss that shows nothing of itself."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not (generates(model) and holds_classes(labels)):
        return None
    return float((_aligned(model, None, labels)[1] != IGNORED_LABEL).sum())


def _scored(criterion: Any, output: Any, target: Any, on_host: Any, num_samples: int) -> LossOutput:
    as_returned = output
    if type(criterion) in _BY_ELEMENT:
        _refuse_all_pairs(output, target)
    is_on_gpu = isinstance(output, torch.Tensor) and output.is_cuda
    if is_on_gpu and isinstance(target, torch.Tensor) and target.is_cuda:
        output = output.to(target.device)  # from a model that ends on the worker's second GPU
    # A loss of the user's own has its own idea of where the two meet.
    is_moved = output is not as_returned and type(criterion).__module__ == nn.MSELoss.__module__
    loss = criterion(output if is_moved else as_returned, target)
    if isinstance(loss, tuple) and len(loss) == 2:
        return LossOutput(_checked(loss[0]), checked_count(loss[1]), False, output, target)
    if not implies_count(criterion):
        return LossOutput(_checked(loss), None, False, output, target)
    is_sum = criterion.reduction == "sum"
    count = num_samples if is_sum else _denominator(criterion, on_host, num_samples)
    return LossOutput(_checked(loss), count, is_sum, output, target)


def _refuse_all_pairs(output: Any, target: Any) -> None:
    """torch only warns when it broadcasts a column against a row."""
    if not (isinstance(output, torch.Tensor) and isinstance(target, torch.Tensor)):
        return
    if output.shape == target.shape or output.numel() != target.numel():
        return
    if torch.broadcast_tensors(output, target)[0].numel() > target.numel():
        raise ArgumentError(
            f"The model's output has shape {tuple(output.shape)} and the target "
            f"{tuple(target.shape)}, so the loss would compare each sample's output with all "
            "targets. Give them one shape, as with `.squeeze(-1)` at the end of forward."
        )


def _with_own_loss(model: Any, batch: Mapping[str, Any]) -> LossOutput:
    output = model(**batch)
    loss = _checked(output if isinstance(output, torch.Tensor) else field_of(output, "loss"))
    declared = field_of(output, "loss_count")
    count = None if declared is None else checked_count(declared)
    logits, labels = _aligned(model, field_of(output, "logits"), batch.get("labels"))
    return LossOutput(loss, count, False, logits, labels, has_classes_last=True, returned=output)


def _with_criterion(
    model: Any, criterion: Any, batch: Mapping[str, Any], on_host: Any, num_samples: int
) -> LossOutput:
    name, output = target_in(batch), model(**_inputs_of(model, batch))
    logits = (
        output if isinstance(output, torch.Tensor) and output.ndim else field_of(output, "logits")
    )
    if name is None or logits is None:
        lacking = "the batch has no `labels`" if name is None else "the model returns no `logits`"
        raise ArgumentError(
            f"loss_creator's loss cannot be applied, since {lacking}. To train on the model's own "
            "loss, leave loss_creator out."
        )
    target, counted = batch[name], on_host[name]
    is_sequence = holds_classes(target) and target.ndim > 1 and logits.shape[:-1] == target.shape
    if is_sequence and isinstance(criterion, _BY_CLASS):
        if not hasattr(model, "can_generate") and any(map(_is_causal, model.modules())):
            raise ArgumentError(
                "The model holds a causal language model, so it cannot be told whether its logits "
                "are lined up with the labels. Have loss_creator return a function of the two."
            )
        counted = _aligned(model, None, counted)[1]
        logits, target = _aligned(model, logits, target)
        result = _scored(criterion, logits.movedim(-1, 1), target, counted, num_samples)
        result.output, result.has_classes_last, result.returned = logits, True, output
        return result
    result = _scored(criterion, logits, target, counted, num_samples)
    result.output, result.target = _aligned(model, result.output, target)
    result.has_classes_last, result.returned = is_sequence, output
    return result


def _inputs_of(model: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    """The batch without its target, unless the model needs that, as a decoder does."""
    target = target_in(batch)
    is_needed = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    is_needed |= target in _required_inputs(getattr(model, "_orig_mod", model).__class__)
    return {name: value for name, value in batch.items() if is_needed or name != target}


@cache
def _required_inputs(model_class: type[nn.Module]) -> set[str]:
    parameters = inspect.signature(model_class.forward).parameters.values()
    return {each.name for each in parameters if each.default is each.empty}


def _aligned(model: Any, logits: Any, labels: Any) -> tuple[Any, Any]:
    """A causal language model predicts each token from the position before it."""
    if not (_is_causal(model) and holds_classes(labels) and labels.ndim > 1):
        return logits, labels
    return None if logits is None else logits[:, :-1], labels[:, 1:]


def generates(model: Any) -> bool:
    return hasattr(model, "can_generate") and model.can_generate()


def _is_causal(model: Any) -> bool:
    return generates(model) and not getattr(model.config, "is_encoder_decoder", False)


def _denominator(criterion: Any, target: Any, num_samples: int) -> float:
    if not isinstance(target, torch.Tensor):
        return num_samples
    if not isinstance(criterion, _BY_CLASS):
        return target.numel()  # not proportional to the samples if each rank pads on its own
    if target.is_floating_point():  # probabilities
        return target.numel() // target.shape[1] if target.ndim > 1 else num_samples
    weight = criterion.weight
    if weight is None and target.ndim == 1 and target.numel() <= _MAX_LISTED:
        classes = target.tolist()  # quicker than any tensor operation
        return float(len(classes) - classes.count(criterion.ignore_index))
    counted = target != criterion.ignore_index
    if weight is None:
        return float(counted.sum())
    return float(weight.to(target.device)[target[counted].long()].sum())


def ignored_label(criterion: Any) -> Any:
    return getattr(criterion, "ignore_index", IGNORED_LABEL)


def holds_classes(target: Any) -> bool:
    return isinstance(target, torch.Tensor) and not target.is_floating_point()


def field_of(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _checked(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(loss)
        raise ArgumentError(
            f"The loss must be a tensor with one number, but got {got}. It comes from "
            "loss_creator's loss, or without one from the model's `loss`."
        )
    return loss
