"""Find the keys that PBT must pass on unchanged, since the donor's weights fit no other value.

A trial tries other values in its own workers, which have its data and its devices, before it
trains. The driver only asks.
"""

import contextlib
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError

from distrain.config import Config, Key, name_keys, to_storable, value_at
from distrain.runtime.controller import Controller
from distrain.tuning import mutation
from distrain.tuning.searched_keys import may_be_switch, value_keys

if TYPE_CHECKING:
    from ray.tune.experiment import Trial

logger = logging.getLogger(__name__)


class ShapeKeys:
    """Owns what the trials have answered, and the questions that are under way.

    A rank may matter only where `use_lora` is set, so one trial is asked for each such choice.
    """

    def __init__(self, domains: Mapping[Key, Any]) -> None:
        self.found: set[Key] = set()
        self._domains = domains
        self._answered: set[str] = set()  # by the trials' choices
        self._pending: dict[str, Any] = {}
        self._asked: set[str] = set()  # the trials' ids

    def __getstate__(self) -> dict[str, Any]:
        """A restored experiment has other actors."""
        return vars(self) | {"_pending": {}, "_asked": set()}

    def ask(self, trial: "Trial", actor: Any) -> None:
        if trial.trial_id in self._asked or not hasattr(actor, "keys_that_change_shapes"):
            return
        choices = _choices_in(trial.config)
        if choices in self._pending:  # its turn comes if that trial fails
            return
        self._asked.add(trial.trial_id)
        if choices in self._answered:
            return
        others = {
            key: mutation.far_apart(value_at(trial.config, key), domain)
            for key, domain in self._domains.items()
            if key not in self.found
        }
        self._pending[choices] = actor.keys_that_change_shapes.remote(others)

    def collect(self, donor: "Trial | None" = None) -> None:
        """Take in the answers that have come, and wait for the one that holds for ``donor``."""
        awaited = _choices_in(donor.config) if donor and self._pending else None
        for choices, answer in list(self._pending.items()):
            if choices == awaited or ray.wait([answer], timeout=0)[0]:
                del self._pending[choices]
                with contextlib.suppress(RayError):  # the trial has failed, so another is asked
                    self._add(ray.get(answer))
                    self._answered.add(choices)

    def _add(self, keys: set[Key]) -> None:
        if keys - self.found:
            logger.warning(
                "Trained weights fit only one value of %s, so PBT passes that on from the donor.",
                name_keys(keys - self.found),
            )
        self.found |= keys


def found_by(controller: Controller, config: Config, others: Mapping[Key, list[Any]]) -> set[Key]:
    """In a trial: the keys under whose ``others`` its run could not go on."""
    return {
        key
        for key, values in others.items()
        if _changes_shapes(controller, key, values, value_at(config, key))
    }


def _changes_shapes(controller: Controller, key: Key, values: list[Any], own: Any) -> bool:
    seen = []
    for value in values:
        with contextlib.suppress(Exception):  # such as a width that the heads do not divide
            seen.append(controller.shapes_with(key, value))
        if len(set(seen)) > 1:
            return True
    if len(seen) == len(values):
        return False
    return not seen or controller.shapes_with(key, own) != seen[0]


def _choices_in(config: Config) -> str:
    values = {key: value_at(config, key) for key in sorted(value_keys(config), key=repr)}
    return repr([(key, to_storable(v)) for key, v in values.items() if may_be_switch(v)])
