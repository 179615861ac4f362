"""A Tune trial that runs one trainer, with rank 0 in the trial's own process."""

import os
import uuid
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import ray
from ray import tune

from distrain.config import Config, Key, merge, name_keys
from distrain.constants import BATCH_COUNT
from distrain.errors import ArgumentError, ResourceError
from distrain.meters import to_plain
from distrain.replica.creators import check_signature
from distrain.results import Result, join_calls, join_validation
from distrain.settings import Settings, check_count
from distrain.trainer import TorchTrainer, checked_settings
from distrain.workers import placement
from distrain.workers.group import TrialSlot, trial_slot
from distrain.workers.member import Surroundings
from distrain.workers.shipping import Packed, pack, unpack

TuneStep = Callable[[TorchTrainer, dict[str, Any]], Result]

CHECKPOINT_FILE = "checkpoint.pt"
_MAX_EMBEDDED_BYTES = 5 * 2**20  # Tune copies a trainable's class for every trial


@dataclass(frozen=True)
class _Recipe:
    trainer_cls: type[TorchTrainer]
    keywords: dict[str, Any]
    override_tune_step: TuneStep | None
    steps_per_iteration: int | None


class TorchTrainable(tune.Trainable):
    """One iteration trains for an epoch or ``steps_per_iteration`` batches, then validates."""

    trainer: TorchTrainer

    # The recipe stays pickled until the script's import paths are in place.
    _packed_recipe: ClassVar[bytes] = b""
    _surroundings: ClassVar[Surroundings]
    _demand: ClassVar[Settings]

    @classmethod
    def default_resource_request(cls, config: Config) -> tune.PlacementGroupFactory:
        is_running = ray.is_initialized()
        bundle = placement.bundle_for(cls._demand, is_running and placement.cluster_has_gpus())
        if is_running:  # or Tune would wait for ever
            placement.check_capacity(cls._demand, bundle, cls._demand.timeout_s is not None)
        return tune.PlacementGroupFactory([bundle] * cls._demand.num_reserved, strategy="PACK")

    def setup(self, config: Config, **stored: bytes) -> None:
        self._surroundings.enter()
        self._recipe: _Recipe = unpack(Packed(next(iter(stored.values()), self._packed_recipe)))
        self._unconfirmed: set[Key] = set()
        keywords = {"use_tqdm": False, **self._recipe.keywords, "config": self._merged(config)}
        token = trial_slot.set(self._slot())
        try:
            self.trainer = self._recipe.trainer_cls(**keywords)
        finally:
            trial_slot.reset(token)
        self.trainer._prepare_to_start_over()

    def step(self) -> Result:
        if (override := self._recipe.override_tune_step) is None:
            result = self._train_and_validate()
        else:
            result = override(self.trainer, {"iteration": self.iteration})
            if not isinstance(result, Mapping):
                raise ArgumentError(
                    f"override_tune_step must return a dict, not {type(result).__name__}."
                )
        self._confirm_mutations()
        plain: Result = to_plain(dict(result))
        return plain

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        self.trainer.save(os.path.join(checkpoint_dir, CHECKPOINT_FILE))

    def load_checkpoint(self, checkpoint: Any) -> None:
        # Tune does not say whether this is an exploit. The configs do.
        path = os.path.join(checkpoint, CHECKPOINT_FILE)
        self._unconfirmed = self.trainer._load_under_config(path)

    def reset_config(self, new_config: Config) -> bool:
        # The new trial may be unrelated to the last. If it is not, a restore follows.
        self._surroundings.enter()
        self.trainer._start_over(self._merged(new_config))
        self._unconfirmed = set()
        return True

    def cleanup(self) -> None:
        if hasattr(self, "trainer"):
            self.trainer.shutdown()

    def _merged(self, config: Config) -> Config:
        return merge(dict(self._recipe.keywords.get("config") or {}), config)

    def _slot(self) -> TrialSlot | None:
        group = ray.util.get_current_placement_group() if self.trial_resources else None
        if group is None:  # built by hand, outside Tune
            return None
        bundles, num_workers = group.bundle_specs, self._demand.num_reserved
        needed = placement.bundle_for(self._demand, gpus_exist="GPU" in bundles[0])
        if len(bundles) < num_workers or any(
            not placement.num_that_fit(needed, [bundle]) and bundle != needed
            for bundle in bundles[1:num_workers]
        ):
            raise ResourceError(
                f"The trial was given {bundles}, but needs {num_workers} bundles of {needed}. "
                "Leave out tune.with_resources: the trainable declares its own."
            )
        return TrialSlot(group, needed.get("GPU", 0))

    def _train_and_validate(self) -> Result:
        steps_left = self._recipe.steps_per_iteration
        results = [self.trainer.train(steps_left)]
        while steps_left and (steps_left := steps_left - results[-1][BATCH_COUNT]):
            results.append(self.trainer.train(steps_left))  # on into the next epoch
        result = join_calls(results)
        if self.trainer._has_validation:
            result = join_validation(result, self.trainer.validate())
        if self.iteration == 1:  # by now a subclass has had its chance
            self.trainer._warn_of_unstepped_scheduler("override_tune_step")
        return result

    def _confirm_mutations(self) -> None:
        """Fail if a whole iteration has gone by and nothing has read a mutated key."""
        unread, self._unconfirmed = self.trainer._unread(self._unconfirmed), set()
        if not unread:
            return
        message = (
            f"Tune has changed {name_keys(unread)}, but no creator or operator reads it, so the "
            "change has no effect. Remove it from the mutations, or read it in a creator or in "
            "TrainingOperator.setup."
        )
        has_own_step = any("step" in vars(kind) for kind in _subclasses_of(type(self)))
        if self._recipe.override_tune_step is None and not has_own_step:
            raise ArgumentError(message)
        warnings.warn(message, stacklevel=1)  # the user's own step may read it unseen


def make_trainable(
    trainer_cls: type[TorchTrainer],
    keywords: dict[str, Any],
    override_tune_step: TuneStep | None,
    steps_per_iteration: int | None,
) -> Any:
    settings = checked_settings(keywords)
    if settings.min_workers < settings.max_workers:
        raise ArgumentError("A trial's resources are fixed, so num_workers must be one number.")
    if not isinstance(keywords.get("config"), Mapping | None):
        raise ArgumentError(f"config must be a dict, not {type(keywords['config']).__name__}.")
    if override_tune_step is not None:
        if not callable(override_tune_step) or steps_per_iteration is not None:
            raise ArgumentError(
                "override_tune_step must be a function. It decides the length of an iteration "
                "by itself, so it cannot go with steps_per_iteration."
            )
        check_signature("override_tune_step", override_tune_step, ["trainer", "info"])
    if steps_per_iteration is not None:
        check_count("steps_per_iteration", steps_per_iteration, 1)
    recipe = _Recipe(trainer_cls, keywords, override_tune_step, steps_per_iteration)
    packed = pack(recipe, keywords | {"override_tune_step": override_tune_step}).data
    is_small = len(packed) <= _MAX_EMBEDDED_BYTES
    attributes = {
        "_packed_recipe": packed if is_small else b"",
        "_surroundings": Surroundings.here(),
        "_demand": _without_user_code(settings),
    }
    trainable = type("TorchTrainable", (TorchTrainable,), attributes)
    # Tune files these values under the class's name and the keyword, so that must be unique.
    return trainable if is_small else tune.with_parameters(trainable, **{uuid.uuid4().hex: packed})


def _without_user_code(settings: Settings) -> Settings:
    required = dict.fromkeys(("model_creator", "data_creator", "optimizer_creator"), object)
    others = {name: None for name, value in vars(settings).items() if callable(value)}
    changes: dict[str, Any] = others | required | {"ddp_args": None}
    return replace(settings, **changes)


def _subclasses_of(kind: type) -> list[type]:
    """The classes between ``kind`` and ``TorchTrainable``."""
    return list(kind.__mro__[: kind.__mro__.index(TorchTrainable)])
