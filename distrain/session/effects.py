"""Find changed keys that have no effect, though they count as read.

``Namespace(**config)`` reads every key, a misspelt one too. So the creators that take the config
as a whole run again with the key's old value, and what they build is compared.
"""

import contextlib
import hashlib
import io
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle
from torch import Tensor
from torch.optim import Optimizer

from distrain.config import (
    MISSING,
    Config,
    Key,
    from_storable,
    merge,
    name_keys,
    overlapping,
    same,
    to_storable,
    value_at,
    with_values,
)
from distrain.config_reads import TrackedConfig, untracked
from distrain.distributed.rng import seed_globals
from distrain.errors import ArgumentError
from distrain.session.creators import Creators
from distrain.session.loaders import create_own_loaders
from distrain.session.session import Session
from distrain.state.digest import tensor_digest


class KeyEffects:
    """Owns the verdicts on the keys that this worker has seen change."""

    def __init__(self) -> None:
        self._effective: set[Key] = set()  # which need no second look
        self._without_effect: set[Key] = set()

    def judge(
        self,
        session: Session,
        old_config: Config,
        changed: set[Key],
        is_in_use: Callable[[Any], bool],
    ) -> None:
        """``old_config`` is a stored one. ``is_in_use`` says if a new value is known to train."""
        old_values = {}
        # A creator that returns the same modules each time must not run beside the trained ones.
        for key in changed - self._effective if session.models.are_new else ():
            new = value_at(session.config, key, MISSING)
            old = value_at(old_config, key, MISSING)
            is_clear = is_in_use(new) and not any(
                other != key and same(value_at(session.config, other), new) for other in changed
            )
            if not is_clear and not same(old, to_storable(new)):
                with contextlib.suppress(LookupError):
                    old_values[key] = from_storable(old, new)
        found = _without_effect(session, old_values)
        self._effective |= old_values.keys() - found
        self._without_effect = (self._without_effect - changed) | found

    def unused(self, session: Session, keys: set[Key]) -> set[Key]:
        if session.loaders.may_read_unseen:
            return set()
        idle = {key for key in keys & self._without_effect if _wholesale_readers(session, key)}
        return idle | (keys - overlapping(keys, session.keys_read))

    def refuse_unread(self, session: Session, changed: set[Key]) -> None:
        """Raise if nothing has read a key, and nothing holds the config to read it later."""
        keys_read = set().union(*session.context.comm.all_gather_object(session.keys_read))
        unread = (changed - overlapping(changed, keys_read)) | (changed & self._without_effect)
        if unread and not session.holds_config:
            raise ArgumentError(
                f"Changing {name_keys(unread)} would have no effect: no creator reads it."
            )


def digest_of_built(session: Session) -> bytes | None:
    """Of all that the creators return for its config. None if that cannot be told."""
    if session.context.settings.is_registered:
        return None
    digests = [_digest(probe, session, session.config) for probe, _ in _PROBES]
    return None if None in digests else b"".join(filter(None, digests))


def _wholesale_readers(session: Session, key: Key) -> set[str] | None:
    """The creators that read the key along with all others. None if another has asked for it."""
    roles = set()
    for role, tracker in session.trackers.items():
        if any(key[:depth] in tracker.reads for depth in range(len(key))):
            roles.add(role)
        elif overlapping([key], tracker.reads):
            return None
    return None if "operator" in roles else roles


def _without_effect(session: Session, old_values: dict[Key, Any]) -> set[Key]:
    """Those keys whose old value gives what the new one gives. Collective."""
    comm = session.context.comm
    own = {key: roles for key in old_values if (roles := _wholesale_readers(session, key))}
    by_rank = comm.all_gather_object(own)
    suspects = {key: roles for key, roles in by_rank[0].items() if all(key in o for o in by_rank)}
    for probe, roles in _PROBES:
        keys = sorted((key for key in suspects if suspects[key] & roles), key=repr)
        new = _digest(probe, session, session.config) if keys else None
        for key in keys:
            old = _digest(probe, session, with_values(session.config, {key: old_values[key]}))
            if not all(comm.all_gather_object(old is not None and old == new)):
                del suspects[key]
    return set(suspects)


def _loss_and_metrics(session: Session, config: Config) -> Any:
    creators = Creators(session.context.settings, merge(config, session.loaders.written))
    return creators.criterion(), creators.metrics()


def _models_and_optimizers(session: Session, config: Config) -> Any:
    creators = Creators(session.context.settings, merge(config, session.loaders.written))
    models = creators.models()
    optimizers = creators.optimizers(models)
    return (
        models.items,
        optimizers.items,
        creators.schedulers(optimizers, session.step.updates_per_epoch),
    )


def _data(session: Session, config: Config) -> Any:
    loaders = create_own_loaders(session.context, config, session.step.seed)
    return loaders.train, loaders.validation, loaders.written


_PROBES = (  # the cheapest first
    (_loss_and_metrics, {"loss", "metrics"}),
    (_models_and_optimizers, {"model", "optimizer", "scheduler"}),
    (_data, {"data"}),
)


def _digest(
    probe: Callable[[Session, Config], Any], session: Session, config: Config
) -> bytes | None:
    """None if it cannot be told, which counts as an effect."""
    file = io.BytesIO()
    seed_globals(session.step.seed, session.context.device)
    try:
        _Describer(file).dump(probe(session, config))
    except Exception:  # the old value does not suit the other new ones, or pickling fails
        return None
    return hashlib.blake2b(file.getbuffer()).digest()


class _Describer(cloudpickle.Pickler):
    """Its output is only compared, and never loaded."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return tuple, ((tensor_digest(value), value.requires_grad),)
        if isinstance(value, TrackedConfig):
            return dict, (untracked(value),)
        if isinstance(value, weakref.ref):  # as in the `step` that a scheduler wraps
            return tuple, ((value(),),)
        if isinstance(value, Optimizer):  # whose own pickle leaves its attributes out
            return type(value), (), vars(value)
        return super().reducer_override(value)
