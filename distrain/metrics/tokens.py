"""What a loss over tokens adds to the results: the real tokens, and the perplexity."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from distrain.containers import target_in
from distrain.metrics.losses import (
    IGNORED_LABEL,
    LossOutput,
    field_of,
    generates,
    holds_classes,
    ignored_label,
)
from distrain.metrics.meters import Deferred
from distrain.metrics.reduction import Result

TOKENS_PER_SAMPLE = "tokens_per_sample"
LOG_PERPLEXITY = "val_log_perplexity"  # a mean, which the ranks can join as they do a loss


def is_over_tokens(result: LossOutput, model: Any) -> bool:
    target, scores = result.target, result.output
    if not (holds_classes(target) and target.ndim == 2):
        return False
    is_sequence = isinstance(scores, Tensor) and scores.ndim == 3
    return generates(model) or (
        is_sequence and target.shape in (scores.shape[:2], scores.shape[::2])
    )


def count(batch: Any, model: Any, criterion: Any) -> int:
    """A batch's tokens, without the padding."""
    is_mapping = isinstance(batch, Mapping)
    target = batch.get(target_in(batch)) if is_mapping else batch[-1]
    mask = batch.get("attention_mask") if is_mapping and "input_ids" in batch else None
    if mask is None and is_mapping and {"input_ids", "position_ids"} <= batch.keys():
        return int(batch["input_ids"].numel())  # packed rows, which have no padding
    has_mask = isinstance(mask, Tensor) and mask.ndim == 2
    total = int(mask.count_nonzero()) if mask is not None and has_mask else 0
    has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if isinstance(target, Tensor) and (has_decoder or not has_mask):
        total += int((target != ignored_label(criterion)).sum())
    return total


def log_perplexity(result: LossOutput, model: Any, criterion: Any) -> Deferred:
    """The plain cross-entropy of the tokens, or NaN if it cannot be told how they line up."""
    if type(criterion) in (nn.CrossEntropyLoss, nn.NLLLoss):
        is_changed = criterion.weight is not None or vars(criterion).get("label_smoothing")
        if not (is_changed or result.is_sum):
            return result.reported_loss()
        scores = result.output if result.has_classes_last else result.output.movedim(1, -1)
        return Deferred(*_cross_entropy(scores, result.target, criterion.ignore_index))
    scores, target = result.output, result.target
    is_own = criterion is None and generates(model)
    if scores is None or (is_own and field_of(result.returned, "aux_loss") is None):
        return result.reported_loss()
    has_classes_last = generates(model) or scores.shape[:2] == target.shape
    scores = scores if has_classes_last else scores.movedim(1, -1)
    plain = _cross_entropy(scores[:, -target.shape[1] :], target)
    if generates(model):  # whose logits have been lined up with the labels
        return Deferred(*plain)
    # Other code may shift the labels by itself. The loss shows whether it has.
    shifted = _cross_entropy(scores[:, :-1], target[:, 1:])
    loss = result.loss.detach().reshape(())
    tolerance = max(1e-4, 2 * torch.finfo(loss.dtype).eps)
    is_plain, is_shifted = (
        torch.isclose(loss.float(), mean * items if result.is_sum else mean, tolerance)
        for mean, items in (plain, shifted)
    )
    mean = plain[0].where(is_plain, shifted[0].where(is_shifted, math.nan))
    return Deferred(mean, plain[1].where(is_plain, shifted[1]))


def with_perplexity(result: Result) -> Result:
    """For a validation's result, once the ranks' parts have been joined."""
    if LOG_PERPLEXITY not in result:
        return result
    mean = result[LOG_PERPLEXITY]
    others = {k: v for k, v in result.items() if not str(k).endswith(LOG_PERPLEXITY)}
    if math.isnan(mean) and math.isfinite(result.get("val_loss", 0)):
        return others
    return {"val_perplexity": torch.tensor(mean, dtype=torch.float64).exp().item()} | others


def _cross_entropy(
    scores: Tensor, target: Tensor, ignored: int = IGNORED_LABEL
) -> tuple[Tensor, Tensor]:
    """The mean and its count. Any label outside the classes is taken for padding."""
    target, num_classes = target.to(scores.device).long(), scores.shape[-1]
    is_counted = (target != ignored) & (target >= 0) & (target < num_classes)
    chosen = scores.gather(-1, target.clamp(0, num_classes - 1)[..., None])[..., 0]
    totals = torch.stack([row.float().logsumexp(-1) for row in scores])  # which saves memory
    items = is_counted.sum()
    return (totals - chosen).where(is_counted, 0).sum() / items, items
