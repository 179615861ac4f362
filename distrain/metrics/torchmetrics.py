"""torchmetrics metrics over the whole validation set. The package itself is optional."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from distrain.distributed.communicator import Communicator
from distrain.errors import ArgumentError
from distrain.metrics.losses import LossOutput


def update(metrics: Mapping[str, Any], result: LossOutput, criterion: Any) -> None:
    if metrics and (result.output is None or result.target is None):
        raise ArgumentError(
            "metrics_creator needs an output and a target. For a batch that is a mapping, they "
            "are the model's `logits` and the batch's `labels`. Otherwise update self.metrics "
            "in your own validate_batch."
        )
    output, target = result.output, result.target
    if metrics and isinstance(output, Tensor) and output.dtype in (torch.float16, torch.bfloat16):
        output = output.float()
    for metric in metrics.values():
        if type(metric).__module__.startswith("torchmetrics.classification"):
            scores = output
            # A model with its own loss has a sequence's classes last, and torchmetrics second.
            is_sequence = result.has_classes_last and output.ndim > 2
            if is_sequence and output.shape[:-1] == target.shape and hasattr(metric, "num_classes"):
                scores = output.movedim(-1, 1)
            metric.update(*_as_probabilities(scores, target, criterion))
        else:
            metric.update(output, target)


def compute(metrics: Mapping[str, Any], comm: Communicator, has_samples: bool) -> dict[str, Any]:
    """Compute each metric over the samples of all ranks. Collective."""
    results: dict[str, Any] = {}
    for name, metric in metrics.items():
        if not any(comm.all_gather_object(has_samples and metric.update_count > 0)):
            raise ArgumentError(
                f"The metric `{name}` has seen no data. Call self.metrics[{name!r}].update(output, "
                "target) in your own validate_batch."
            )
        value = _compute_synced(name, metric, comm, has_samples)
        parts = value if isinstance(value, Mapping) else {None: value}
        for part, tensor in parts.items():
            results[f"val_{name}" + (f"_{part}" if part else "")] = _as_lists(tensor)
    return results


def _compute_synced(name: str, metric: Any, comm: Communicator, has_samples: bool) -> Any:
    def check(is_in_step: bool) -> None:
        if not is_in_step:
            raise ArgumentError(
                f"The metric `{name}` keeps a list with an entry for each batch, which "
                "torchmetrics cannot join when the workers have different numbers of batches."
            )

    # torchmetrics' own all-gather fails on a rank without samples, and counts its dummy batch.
    def gather(tensor: Tensor, group: Any = None) -> list[Tensor]:
        found = comm.all_gather_object((tensor.cpu(), has_samples))
        check(all(found))
        return [theirs.to(tensor.device) for theirs, counts in found if counts]

    for module in metric.modules():
        module.dist_sync_fn = gather
        module.distributed_available_fn = lambda: comm.size > 1
    value = metric.compute()
    check(not any(comm.all_gather_object(None)))
    return value


def _as_probabilities(output: Any, target: Any, criterion: Any) -> tuple[Any, Any]:
    """torchmetrics guesses, batch by batch, whether it was given logits. The loss says for sure."""
    if isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss):
        return output.softmax(1), target
    if isinstance(criterion, nn.BCEWithLogitsLoss):
        return output.sigmoid(), target.round().long()
    return output, target.round().long() if isinstance(criterion, nn.BCELoss) else target


def _as_lists(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_lists(item) for item in value]
    return value.tolist() if isinstance(value, Tensor) else value
