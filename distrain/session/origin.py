"""Where a state's settings came from: the config, and digests of what it built."""

from typing import Any

from torch import Tensor, nn

from distrain.config import Config, Key, changed_keys, to_storable
from distrain.distributed.rng import seed_globals
from distrain.session.creators import Creators
from distrain.session.models import models_on_host
from distrain.session.session import Session
from distrain.state.digest import digest, tensor_digests
from distrain.state.objects import scheduler_state
from distrain.state.optimizers import options_of
from distrain.state.registry import class_names
from distrain.state.weights import plain_name

Origin = dict[str, Any]


def origin_of(session: Session, constants: dict[str, int] | None = None) -> Origin:
    """For a session that is as it was built. One that took over its models needs ``constants``."""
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
            "constants": tensor_digests(constants_of(inventory.modules()), session.context.comm)
            if constants is None
            else constants,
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
    return changed_keys(origin["config"], to_storable(config)) | hidden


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
