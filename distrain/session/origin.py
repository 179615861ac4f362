"""Where a state's settings came from: the config, and digests of what it built."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distrain.config import Config, Key, changed_keys, to_storable
from distrain.distributed.rng import seed_globals
from distrain.optimizers import is_scheduler
from distrain.redaction import SECRET
from distrain.session.creators import Creators
from distrain.session.models import models_on_host
from distrain.session.session import Session
from distrain.state.digest import digest, tensor_digests
from distrain.state.objects import scheduler_state
from distrain.state.optimizers import options_of
from distrain.state.registry import class_names
from distrain.state.weights import plain_name

Origin = dict[str, Any]

SCHEDULE = "the schedule"


def origin_of(session: Session, earlier: dict[str, Any] | None = None) -> Origin:
    """For a session as it was built. One that took over its models needs the ``earlier`` built."""
    inventory = session.inventory
    return {
        "config": to_storable(session.config),
        "written": to_storable(session.loaders.written),
        "optimizers": class_names(session.components.optimizers),
        "schedulers": class_names(session.components.schedulers),
        "digests": session.config_digests,
        "built": {
            "parameters": inventory.built_parameters,
            "options": {name: options_of(item) for name, item in inventory.optimizers.items()},
            "attributes": {
                name: {path: digest(value) for path, value in item.settings.items()}
                for name, item in inventory.attributes.items()
            },
            "schedulers": _schedulers_digest(list(inventory.schedulers.values())),
            "formulas": digest(list(_formulas(list(inventory.schedulers.values()), depth=6))),
            "accumulate_batches": session.context.settings.accumulate_batches,
            "constants": tensor_digests(constants_of(inventory.modules()), session.context.comm)
            if earlier is None
            else earlier.get("constants", {}),
            "initial": initial_weights(session) if earlier is None else earlier.get("initial", {}),
        },
    }


def built_by_creators(session: Session, config: Config) -> dict[str, Any]:
    """An origin's ``built`` for a state of format 1, which has none. It runs on the host."""
    creators = Creators(session.context.settings, config)
    seed_globals(session.step.seed, session.context.device)
    models = models_on_host(creators, session.context.settings, session.context.device)
    optimizers = creators.optimizers(models)
    modules = {f"models.{i}": model for i, model in enumerate(models.items)}
    return {
        "schedulers": _schedulers_digest(
            creators.schedulers(optimizers, session.step.updates_per_epoch)
        ),
        "options": {f"optimizers.{i}": options_of(o) for i, o in enumerate(optimizers.items)},
        "constants": tensor_digests(constants_of(modules), session.context.comm),
    }


def keys_that_differ(origin: Origin, config: Config, digests: dict[Key, int]) -> set[Key]:
    """``digests`` are those of ``config``. They tell apart values with the same description."""
    known = origin.get("digests", {})
    hidden = {key for key in known.keys() & digests.keys() if known[key] != digests[key]}
    return keys_changed_since(origin["config"], config) | hidden


def keys_changed_since(stored: Config, config: Config) -> set[Key]:
    now = to_storable(config)
    return changed_keys(unmasked(stored, now), now)


def unmasked(stored: Any, live: Any) -> Any:
    """With the live value in place of each secret, which is thus neither a setting nor an edit."""
    if isinstance(stored, dict) and isinstance(live, dict):
        kept = (name for name in stored if name in live or stored[name] != SECRET)
        return {name: unmasked(stored[name], live.get(name)) for name in kept}
    if isinstance(stored, list | tuple) and isinstance(live, list | tuple):
        return type(stored)([*map(unmasked, stored, live), *stored[len(live) :]])
    return live if stored == SECRET else stored


def settings_that_differ(old: Origin, new: Origin) -> set[str]:
    """The optimizers' options and the schedule, where both record how they were built."""
    before, now = old.get("built") or {}, new.get("built") or {}
    pairs = [
        pair
        for name, groups in before.get("options", {}).items()
        for pair in zip(groups, now.get("options", {}).get(name, ()), strict=False)
    ]
    for name, attributes in before.get("attributes", {}).items():
        pairs.append((attributes, now.get("attributes", {}).get(name, {})))
    keys = {key for a, b in pairs for key in a.keys() & b.keys() if a[key] != b[key]}
    names = {f"`{key[-1] if isinstance(key, tuple) else key}`" for key in keys}
    parts = {"schedulers", "formulas"} & before.keys() & now.keys()
    if old["schedulers"] != new["schedulers"] or any(before[key] != now[key] for key in parts):
        names.add(SCHEDULE)
    return names - {"`initial_lr`", "`defaults`"} or names


def initial_weights(session: Session) -> dict[str, int]:
    """A digest of the first values of each trainable parameter, for models that are just made."""
    models = nn.ModuleList(session.components.models if session.models.are_new else ())
    return {
        plain_name(name): digest(p.detach().view(-1)[:4])
        for name, p in models.named_parameters()
        if type(p) is nn.Parameter and p.requires_grad and p.layout == torch.strided
        if p.is_contiguous()
    }


def constants_of(modules: dict[str, nn.Module]) -> dict[str, Tensor]:
    """The buffers, the frozen parameters and all that the operator holds, by name."""
    return {
        f"{prefix}.{plain_name(name)}": value
        for prefix, module in modules.items()
        for name, value in module.state_dict(keep_vars=True).items()
        if prefix != "criterion"
        and isinstance(value, Tensor)
        and not nn.parameter.is_lazy(value)
        and (prefix.startswith("operator.") or not value.requires_grad)
    }


def _schedulers_digest(schedulers: list[Any]) -> int:
    return digest([scheduler_state(scheduler) for scheduler in schedulers])


def _formulas(value: Any, depth: int) -> Iterator[Any]:
    """The functions that a scheduler's state leaves out, and the numbers that they refer to.

    Not the objects that they refer to, which may differ from one start to the next.
    """
    parts: list[Any] = []
    if isinstance(value, int | float):
        yield value
    elif isinstance(value, list | tuple):
        parts = list(value)
    elif isinstance(value, partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif inspect.isfunction(value):
        yield value.__code__
        parts = list(value.__defaults__ or ())
        with suppress(ValueError):  # a variable is not assigned yet
            found = inspect.getclosurevars(value)
            parts += [item for _, item in sorted({**found.globals, **found.nonlocals}.items())]
    elif is_scheduler(value):  # without the methods that distrain has wrapped
        parts = [item for name, item in vars(value).items() if not hasattr(type(value), name)]
    for part in parts if depth else ():
        yield from _formulas(part, depth - 1)
