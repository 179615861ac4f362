"""``save_frozen=False``: a checksum in place of each weight that model_creator can make again."""

import contextlib
import copy
from collections.abc import Iterator, Sequence

from torch import nn

from distrain.checkpoint.format import State
from distrain.config import Config, from_storable, merge
from distrain.distributed.rng import seed_globals
from distrain.distributed.shards import is_sharded, local
from distrain.errors import CheckpointError
from distrain.parallel.half_weights import as_it_came
from distrain.session.creators import Creators
from distrain.session.models import models_on_host
from distrain.session.session import Session
from distrain.state.digest import tensor_digest, tensor_digests
from distrain.state.weights import parameters_by_name


def without_frozen(session: Session, state: State) -> State:
    """Each is read in full, since a change through ``.data`` leaves no other trace."""
    if not session.models.digests:
        return state
    frozen = [_unchanged(session, model) for model in session.components.models]
    models = list(map(copy.copy, state["models"]))
    for weights, left_out in zip(models, frozen, strict=True):
        for name in left_out:
            del weights[name]
    return state | {"models": models, "frozen": frozen}


def with_frozen(session: Session, state: State) -> State:
    """The whole state again. What the live models do not have, their creator makes on the host."""
    missing = list(map(dict, state.get("frozen") or ()))
    if not any(missing):
        return state
    models = list(map(copy.copy, state["models"]))
    for candidates in _sources(session, state):
        for model, weights, wanted in zip(candidates, models, missing, strict=False):
            found = {name: p for name, p in parameters_by_name(model).items() if name in wanted}
            # A checkpoint of format 2 has the digests from before any was widened.
            for values in (found, {name: as_it_came(p) for name, p in found.items()}):
                values = {name: value for name, value in values.items() if name in wanted}
                for name, digest in tensor_digests(values, session.context.comm).items():
                    if digest == wanted[name]:
                        weights[name] = found[name]
                        del wanted[name]
        if not any(missing):
            return state | {"models": models, "frozen": None}
    first, *others = (name for wanted in missing for name in wanted)
    raise CheckpointError(
        f"It was saved with save_frozen=False, and model_creator now gives another `{first}`"
        f"{f' and {len(others)} more frozen weights' if others else ''}. Have it load the "
        "pretrained weights that the run began with."
    )


def _sources(session: Session, state: State) -> Iterator[Sequence[nn.Module]]:
    """The live weights may have been trained since, or drawn from another seed or config."""
    yield session.components.models
    if not session.models.are_new:  # the creator would initialise the live ones again
        return
    configs: list[Config] = [merge(session.config, session.loaders.written)]
    with contextlib.suppress(LookupError):
        origin = state["origin"]
        saved = from_storable(merge(origin["config"], origin["written"]), configs[0])
        configs.insert(0, saved)
    for config in configs:
        settings, device = session.context.settings, session.context.device
        seed_globals(state["seed"], device)
        yield models_on_host(Creators(settings, config), settings, device).items


def _unchanged(session: Session, model: nn.Module) -> dict[str, int]:
    """The digests of the whole weights that are frozen, and as they were made."""
    made, parameters = session.models.digests, parameters_by_name(model)
    names = session.step.strategy.unchanged_everywhere(
        [
            name
            for name, p in parameters.items()
            if not p.requires_grad and p in made and tensor_digest(local(p)) == made[p]
        ]
    )
    cut = {name: parameters[name] for name in names if is_sharded(parameters[name])}
    return {name: made[parameters[name]] for name in names} | tensor_digests(
        cut, session.context.comm
    )
