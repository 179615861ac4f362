"""One rank's part of ``export``, whose weights the driver asks for piece by piece."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from distrain.checkpoint import outline
from distrain.checkpoint.export import Key, saves_itself, tensors_of
from distrain.distributed.shards import is_sharded, local, rows_of
from distrain.errors import CheckpointError
from distrain.session.session import Session

_MIN_VIEW_BYTES = 2**20  # launchers pickle a small tensor, with all of its storage


class Layout(NamedTuple):
    tensors: dict[Key, tuple[torch.Size, torch.dtype]]  # those of the models' states
    registered: set[Key]  # those that are a parameter or a buffer, and not made by a hook
    num_models: int
    saves_itself: bool


class Span(NamedTuple):
    """Some rows of a tensor. A scalar has one."""

    key: Key
    rows: range


def layout_of(session: Session) -> Layout:
    models = session.components.models
    tensors = _live_tensors(models)
    if lazy := [name for (_, name), t in tensors.items() if torch.nn.parameter.is_lazy(t)]:
        raise CheckpointError(f"Cannot export `{lazy[0]}`, which has no shape until it has run.")
    registered = {
        (index, name)
        for index, model in enumerate(models)
        for named in (model.named_parameters, model.named_buffers)
        for name, tensor in named(remove_duplicate=False)
        if tensors.get((index, name)) is tensor and _is_plain(local(tensor))
    }
    shapes = {key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()}
    return Layout(shapes, registered, len(models), saves_itself(models))


def own_rows(
    session: Session, spans: list[Span], ema: bool, with_whole: bool
) -> list[Tensor | None]:
    """What this rank adds to each span. Unless ``with_whole``, only shards."""
    models, average = session.components.models, session.step.updater.ema
    averages = average.averages if ema and average else {}
    tensors = _live_tensors(models)
    own = {id(t) for model in models for t in (*model.parameters(), *model.buffers())}
    # What a hook makes from the weights needs all averages in their place.
    is_swapped = bool(averages) and any(id(tensors[key]) not in own for key, _ in spans)
    is_swapped |= not averages and session.swaps_weights(ema=False)
    # Under a launcher the ranks' rows are pickled, and a view would take all its tensor along.
    is_copied = is_swapped or session.context.settings.num_shards > 1
    found: list[Tensor | None] = []
    with session.averaged(ema) if is_swapped else nullcontext():
        if is_swapped:
            tensors, averages = _live_tensors(models), {}
        for key, rows in spans:
            live = tensors[key]
            tensor = outline.with_plain_replicas({key[1]: averages.get(live, live)})[key[1]]
            if not (with_whole or is_sharded(tensor)):
                found.append(None)
                continue
            first = rows_of(tensor).start if is_sharded(tensor) else 0
            values = torch.atleast_1d(local(tensor).detach().to_dense())
            values = values[max(rows.start - first, 0) : max(rows.stop - first, 0)]
            is_small = values.nbytes < _MIN_VIEW_BYTES
            found.append(values.to("cpu", live.dtype, copy=is_copied or is_small))
    return found


def _live_tensors(models: list[torch.nn.Module]) -> dict[Key, Tensor]:
    return tensors_of([model.state_dict(keep_vars=True) for model in models])


def _is_plain(tensor: Tensor) -> bool:
    is_stock = type(tensor) in (Tensor, torch.nn.Parameter)
    return is_stock and tensor.layout == torch.strided and not tensor.is_quantized
