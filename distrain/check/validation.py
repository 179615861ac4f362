"""Score the first validation samples twice: in their own batches, and in smaller, uneven ones."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from distrain.check import rows
from distrain.check.batches import cropped, cut, shapes_of
from distrain.check.job import Run
from distrain.check.quiet import Quiet, Seen, ValidationSet, validation_loader
from distrain.check.report import Broken, Cause, NotRun, Promise
from distrain.check.scores import Scores, scores_in, telling_scores, unequal_scores

VALIDATION = Promise("validation", "Scores do not depend on the batch size")

_NUM_BATCHES = 2


class Scored(NamedTuple):
    scores: Scores
    seen: Seen
    data: Any  # to have another run score the same batches
    info: dict[str, Any]


def score(run: Run, data: Any, info: dict[str, Any]) -> Scored:
    run.ask(Quiet.seen)
    result = run.trainer.validate(data=data, info=info)
    return Scored(scores_in(result), run.ask(Quiet.seen)[0], data, info)


def batch_sizes(run: Run, scored: list[Scored]) -> str:
    """``run`` has one worker. Each set's scores in small batches are added to ``scored``."""
    sets = run.ask(Quiet.validation_sets, _NUM_BATCHES)[0]
    compared = [name for each in sets for name in _compare(run, each, scored)]
    for each in sets:
        if each.num_dropped:
            raise Broken(
                f"The last {each.num_dropped} validation samples{_of(each)} are never scored.",
                Cause("the loader has drop_last=True.", "Leave that out of a validation loader."),
            )
    if not compared:
        raise NotRun("Validation returns no finite score that could show a difference.")
    return ", ".join(dict.fromkeys(compared))


def _compare(run: Run, own: ValidationSet, scored: list[Scored]) -> list[str]:
    info = {} if own.name is None else {"validation_set": own.name}
    is_collated = own.indices is not None and not own.is_random
    if own.indices is None:
        wholes, parts = [batch for batch, _ in own.batches], _cut_batches(own)
    elif own.is_random:  # the values must stay as they were drawn, but the padding need not
        wholes, shapes = [batch for batch, _ in own.batches], _narrow_shapes(run, own)
        parts = [cropped(*pair) for pair in zip(_cut_batches(own), shapes, strict=False)]
    elif max(map(len, wholes := own.indices)) == 1:
        parts = [[index for batch in wholes for index in batch]]
    else:
        parts = _cut_indices(wholes)
    if len(wholes) == len(parts):
        raise NotRun("The validation data cannot be put into other batches.")

    def scoring(batches: list[Any]) -> Scored:
        data = partial(validation_loader, own.name, batches) if is_collated else batches
        return score(run, data, info)

    first, second = scoring(wholes), scoring(parts)
    names = larger = _unequal(first, second)
    if any("loss" in name for name in names):
        # A loss that is a sum grows with the batch, as it is meant to. Its totals must agree.
        totals = [_total(map(scoring, ([each] for each in all_))) for all_ in (wholes, parts)]
        unequal = unequal_scores(totals[0], totals[1], first.seen.is_half)
        names = [name for name in names if "loss" not in name or name in unequal]
    if not names:
        means = {name: value for name, value in second.scores.items() if name not in larger}
        scored.append(second._replace(scores=means))
        return telling_scores(first.scores, first.seen.is_half)
    name, sizes = names[0], [size for _, size in own.batches]
    difference = (
        f"`{name}`{_of(own)} is {first.scores[name]:.6g} in batches of {sizes[0]}, and "
        f"{second.scores[name]:.6g} for the same {sum(sizes)} samples in other batches."
    )
    raise Broken(difference, _cause(run, own, first, second, name))


def _cause(run: Run, own: ValidationSet, first: Scored, second: Scored, name: str) -> Cause:
    is_half = first.seen.is_half
    if name in unequal_scores(first.scores, score(run, first.data, first.info).scores, is_half):
        return Cause(
            "validation keeps something from one call to the next, or draws without a seed: the "
            "same batches give another score each time.",
            "Reset your totals at the start of validate, and change no buffer in it.",
        )
    if first.seen.has_drawn:
        raise NotRun("Validation draws random numbers that cannot be held constant.")
    if first.seen.has_dropped:
        return Cause(
            "dropout stays on in validation.",
            "Pass training=self.training to F.dropout, and dropout_p=0 to attention in eval mode.",
        )
    if layer := first.seen.batch_norm:
        return Cause(
            f"`{layer}` normalises by each batch's own statistics in validation.",
            "Leave it in eval mode there, with track_running_stats=True.",
        )
    if own.indices is not None and (cause := _in_the_data(run, own, first, name)):
        return cause
    if place := rows.first_mixing(first.seen.rows, second.seen.rows, is_half):
        return Cause(
            f"{place} mixes the samples of a batch.",
            "Look there for a mean, a softmax, a reshape or attention over the batch's dimension.",
        )
    return Cause(
        "it is computed for each batch and then averaged, but is no mean over the samples. The "
        "model's outputs are the same.",
        "Have metrics_creator score the whole set, or weigh each batch's value by its count.",
    )


def _in_the_data(run: Run, own: ValidationSet, first: Scored, name: str) -> Cause | None:
    """Whether the scores agree once the small batches are cut from the large ones."""
    try:
        parts = _cut_batches(own)
    except NotRun:
        return None
    if name in _unequal(first, score(run, parts, first.info)):
        return None
    shapes = [shapes_of(batch) for batch in parts]
    for wide, narrow in zip(shapes, _narrow_shapes(run, own), strict=False):
        if part := next((key for key in wide if wide[key] != narrow.get(key)), None):
            return rows.padding(part)
    return rows.collating("batch")


def _unequal(first: Scored, second: Scored) -> list[str]:
    return unequal_scores(first.scores, second.scores, first.seen.is_half)


def _total(scored: Iterable[Scored]) -> Scores:
    total: Scores = {}
    for each in scored:
        total |= {name: total.get(name, 0) + value for name, value in each.scores.items()}
    return total


def _cut_batches(own: ValidationSet) -> list[Any]:
    return [cut(batch, part, size) for batch, size in own.batches for part in _uneven(size)]


def _cut_indices(batches: list[list[Any]]) -> list[list[Any]]:
    return [batch[part] for batch in batches for part in _uneven(len(batch))]


def _narrow_shapes(run: Run, own: ValidationSet) -> list[dict[str, tuple[int, ...]]]:
    """Those of the small batches, if each is collated by itself."""
    data = partial(validation_loader, own.name, _cut_indices(own.indices or []))
    return run.ask(Quiet.shapes_in, data)[0]


def _uneven(size: int) -> list[slice]:
    """Equal parts would hide a mean of means. One sample alone trips up `squeeze`, so avoid it."""
    first = max(size // 3, min(2, size // 2))
    return [slice(first), slice(first, size)] if first else [slice(size)]


def _of(own: ValidationSet) -> str:
    return "" if own.name is None else f" of `{own.name}`"
