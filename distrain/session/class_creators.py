"""Accept an optimizer, scheduler or loss class in place of a creator function."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from distrain.config import Config
from distrain.config_reads import untracked
from distrain.errors import ArgumentError
from distrain.settings import Settings

# How many leading arguments distrain supplies: the parameters, the optimizer, none.
_NUM_SUPPLIED = {"optimizer": 1, "scheduler": 1, "loss": 0}
ROLES = tuple(_NUM_SUPPLIED)
_STEPS = "steps_per_epoch"
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def is_class(creator: Any) -> bool:
    """Whether it is a class, or a partial of one, that does not take the config as a whole."""
    target = creator.func if isinstance(creator, functools.partial) else creator
    if not isinstance(target, type):
        return False
    return not {"config", "cfg"} & inspect.signature(creator).parameters.keys()


def keywords_for(
    role: str, settings: Settings, config: Config, steps_per_epoch: Callable[[bool], int | None]
) -> dict[str, Any]:
    """The config's values for the constructor of the class given for ``role``.

    ``steps_per_epoch`` gives a scheduler's default for that keyword, and is told if it needs one.
    """
    creator = _creator(role, settings)
    parameters = _parameters(role, settings)
    section = _section(role, config)
    signature = inspect.signature(creator).parameters.values()
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature)
    if not takes_any and (unknown := [name for name in section if name not in parameters]):
        raise ArgumentError(
            f'config["{role}"] has `{unknown[0]}`, which {_name(creator)} does not take. '
            f"It takes {', '.join(parameters)}."
        )
    keywords = dict(section)
    for name, parameter in parameters.items():
        if name in keywords:
            continue
        if name in config:
            _check_unambiguous(name, role, settings, config)
            keywords[name] = config[name]
        elif (role, name) == ("scheduler", _STEPS) and name not in getattr(creator, "keywords", ()):
            if (steps := steps_per_epoch(parameter.default is parameter.empty)) is not None:
                keywords[name] = steps
        elif parameter.default is parameter.empty:
            raise ArgumentError(
                f"{role}_creator is the class {_name(creator)}, which needs `{name}`. "
                "Add it to the config."
            )
        else:  # so that the config's tracker knows what takes the key's place
            config.get(name, parameter.default)
    return keywords


def _check_unambiguous(name: str, role: str, settings: Settings, config: Config) -> None:
    for other in _NUM_SUPPLIED.keys() - {role}:
        if name in _parameters(other, settings) and name not in _section(other, untracked(config)):
            first, second = _name(_creator(role, settings)), _name(_creator(other, settings))
            raise ArgumentError(
                f"Both {first} and {second} take `{name}`. Say whose it is: "
                f'config["{role}"]["{name}"] or config["{other}"]["{name}"].'
            )


def _parameters(role: str, settings: Settings) -> dict[str, inspect.Parameter]:
    creator = _creator(role, settings)
    if not is_class(creator):
        return {}
    parameters = list(inspect.signature(creator).parameters.values())[_NUM_SUPPLIED[role] :]
    return {p.name: p for p in parameters if p.kind not in _VARIADIC}


def _section(role: str, config: Config) -> Mapping[str, Any]:
    # config["optimizer"] may also be a plain name that another creator reads.
    return config[role] if isinstance(dict.get(config, role), Mapping) else {}


def _creator(role: str, settings: Settings) -> Any:
    return getattr(settings, f"{role}_creator")


def _name(creator: Any) -> str:
    return str(getattr(creator, "func", creator).__name__)
