"""Name the cause of a difference between two workers and one."""

import math
from collections.abc import Callable, Sequence

from distrain.check import rows
from distrain.check.differences import Difference, Trace, total_gaps
from distrain.check.quiet import Gap, Source
from distrain.check.report import Cause
from distrain.check.scores import Scores, is_close
from distrain.check.variables import Variables, differing

BY_PART = {
    "samples": Cause(
        "the loader splits, repeats or drops samples by itself.",
        "Return an ordinary loader over all the data, with config[BATCH_SIZE] as its batch_size.",
    ),
    "options": Cause(
        "it is computed from the number of workers, or from one worker's batch or len(loader).",
        "Size a schedule from updates_per_epoch, and scale by the global batch size.",
    ),
    "scores": Cause(
        "validation adds up the workers' results by itself, or uses only one worker's.",
        "Return each batch's plain value, or use metrics_creator: distrain joins the workers.",
    ),
}


def cause_of(
    difference: Difference,
    led: Trace,
    followed: Trace,
    source: Source,
    has_operator: bool,
    mends: Callable[..., bool],
) -> Cause:
    """Each experiment takes one suspect away. The cause is the one whose absence mends it.

    ``mends(source, **changes)`` follows the leader again, and says if the difference is gone.
    """
    index = difference.step
    for name, size in led.sizes.items():
        if not math.isclose(size, followed.sizes.get(name, size), rel_tol=1e-5):
            return Cause(
                f"`{name}` starts with other values on two workers.",
                "Build the model without regard to the rank or the number of workers.",
            )
    if difference.part in BY_PART:
        return BY_PART[difference.part]
    ranks = followed.followed[index]
    shape = next((step.other_shape for step in ranks if step.other_shape), None)
    values = next((step.other_values for step in ranks if step.other_values), None)
    may_be_data = values if source is Source.OWN else shape
    if values and may_be_data and mends(Source.CUT):
        return rows.padding(shape) if shape else rows.collating(values)
    if has_operator and mends(source, is_alone=True):
        return Cause(
            "the operator's step uses self.world_size or self.world_rank. Told that it is "
            "alone, it agrees.",
            "Write the step as for one worker: distrain weighs and averages the gradients.",
        )
    if difference.part == "buffers":
        return Cause(
            f"`{difference.name}` follows each worker's own samples, and all then take worker 0's.",
            "Update it from all samples, with self.all_gather or torch.distributed.all_reduce.",
        )
    if difference.part == "weights":
        return Cause(
            "the gradients agree, so the optimizer or the code after it depends on each "
            "worker's own samples or shard.",
            "Compute what the update needs from all workers' samples, and from whole tensors.",
        )
    suspects = _by_rank(followed.variables[0], followed.variables[index])
    if suspects and mends(source, shared=suspects):
        alone = (name for name in suspects[:-1] if mends(source, shared=[name]))
        return Cause(
            f"`{next(alone, suspects[-1])}` follows each worker's own samples, and later steps "
            "use it. Given one worker's value, the two agree.",
            "Update it from all samples, with self.all_gather or torch.distributed.all_reduce.",
        )
    return _in_the_loss(index, led, followed)


def _in_the_loss(index: int, led: Trace, followed: Trace) -> Cause:
    is_half = followed.is_half
    whole = Gap.total(total_gaps(followed.followed[index], lambda step: step.gradients).values())
    if not (math.isfinite(whole.error) and whole.own and whole.size):
        return Cause(
            "the loss or a gradient is not finite in one of the two runs, as when a worker's "
            "share has no labels and a mean divides by 0.",
            "Divide by count.clamp(min=1), and give that count to the trainer.",
        )
    in_parts = rows.joined(own.rows for own in followed.seen[index])
    if place := rows.first_mixing(led.seen[index][0].rows, in_parts, is_half):
        return Cause(
            f"{place} mixes the samples of a batch, and a worker has only its own.",
            "Look there for a mean, a softmax, a reshape or attention over the batch's "
            "dimension. If it is meant, join the workers' rows with self.all_gather.",
        )
    factor = math.sqrt(whole.own / whole.size)
    if math.isclose(whole.error, (factor - 1) ** 2 * whole.size, rel_tol=1e-3):
        return Cause(
            f"all gradients are {factor:.3g} times one worker's, so the loss is scaled by the "
            "batch's size or by the number of workers.",
            "Make it a plain mean or sum over the batch, and give a count only for a mean.",
        )
    if not _is_beyond(led.losses[index][0], followed.losses[index], is_half):
        return Cause(
            "the model's outputs agree, so the loss is no mean over the count by which the "
            "workers are weighed, or a gradient is changed before it is averaged.",
            "Give the true count, such as the tokens that are not padding. If the loss "
            "compares samples with each other, compute it on self.all_gather(outputs).",
        )
    return Cause(
        "the loss compares the samples of a batch with each other, as in-batch negatives do. "
        "The model's outputs agree, but no mean of the workers' losses gives one worker's.",
        "Compute it on self.all_gather(outputs), in an operator's train_batch.",
    )


def _is_beyond(whole: Scores, by_rank: Sequence[Scores], is_half: bool) -> bool:
    """Whether a loss of all samples lies outside the range of the workers' losses."""
    for name, loss in whole.items():
        parts = [own[name] for own in by_rank if name in own]
        nearest = min(max(loss, min(parts, default=loss)), max(parts, default=loss))
        if not is_close(loss, nearest, is_half):
            return True
    return False


def _by_rank(at_start: Sequence[Variables], later: Sequence[Variables]) -> list[str]:
    """The variables that training has made differ between the workers."""
    before = differing(at_start[0], at_start[1])
    changed = [name for name in differing(later[0], later[1]) if name not in before]
    return [name for name in changed if later[0][name].owner != "data"]
