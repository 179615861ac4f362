"""A Tune trial that runs one trainer, with rank 0 in the trial's own process."""

import contextlib
import logging
import math
import os
import re
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import ray
from ray import tune
from ray.tune.result import AUTO_RESULT_KEYS, SHOULD_CHECKPOINT

from distrain.checkpoint.migration import migrated
from distrain.checkpoint.shard_file import read_if_stored
from distrain.compat.raysgd import refuse_old_tune_methods
from distrain.config import Config, Key, merge, name_keys, overlapping, to_storable
from distrain.config_reads import ConfigTracker
from distrain.constants import BATCH_COUNT, CHECKPOINT_FILE
from distrain.containers import map_leaves
from distrain.errors import ArgumentError, CheckpointError, ResourceError
from distrain.fit.interval import train_and_validate
from distrain.metrics.best import numbers_in
from distrain.metrics.meters import to_plain
from distrain.metrics.reduction import Result
from distrain.runtime.environment import DriverEnvironment
from distrain.runtime.failures import StateLost
from distrain.runtime.group import TrialResources, trial_resources
from distrain.runtime.launchers.ray import placement
from distrain.runtime.launchers.ray.launcher import SERIALIZER
from distrain.runtime.serialization import Packed, unpack
from distrain.runtime.stores import CheckpointStore
from distrain.session.creators import check_signature
from distrain.settings import Settings, check_count, config_as_dict
from distrain.trainer import TorchTrainer, checked_settings, controller_of
from distrain.tuning import restart, shape_keys
from distrain.tuning.checkpoint_retention import Records
from distrain.tuning.resources import request_of
from distrain.tuning.schedule import Stage
from distrain.tuning.searched_keys import idle_keys, value_keys
from distrain.tuning.to_driver import on_cpu, sendable_errors

TuneStep = Callable[[TorchTrainer, dict[str, Any]], Result]

WRITTEN_CONFIG, COPIED_FROM, RESTART = "written_config", "copied_from", "restart_kept"
_MAX_EMBEDDED_BYTES = 5 * 2**20  # Tune copies a trainable's class for every trial
_NO_SCORE = re.compile(
    rf"(val_)?(last_.*|epoch|progress|global_step|batch_count|num_samples|num_updates|skipped_steps"
    rf"|{COPIED_FROM}|{RESTART})(/.*)?"
)
_FACTS = {*AUTO_RESULT_KEYS, WRITTEN_CONFIG, "lr", "perf", "profile"}  # of a result, and no scores
_READ_IT = "read it in a creator or in TrainingOperator.setup"


@dataclass(frozen=True)
class _TrialSpec:
    trainer_cls: type[TorchTrainer]
    keywords: dict[str, Any]
    override_tune_step: TuneStep | None
    steps_per_iteration: int | None
    after_epoch: Callable[[TorchTrainer, Result], Any] | None


class TorchTrainable(tune.Trainable):
    """Owns one trial's trainer, and the schedule of configs that its weights have trained under.

    One iteration trains for an epoch or ``steps_per_iteration`` steps, then validates.
    """

    _trainer: TorchTrainer
    _stages: list[Stage]
    _unconfirmed: set[Key]  # mutated keys that no creator or operator is known to read yet
    _unchecked: set[Key]  # those of a new trial's config, of which some may be searched
    _own_reads: ConfigTracker  # of the user's own step
    _records: Records
    _origin: Result  # for the next result: whose checkpoint it has loaded, and if it has restarted
    _needs_files = False  # for its checkpoints, since its workers share no temporary folder
    _next_config: Config | None = None  # set by reset_config, and applied on the trainer's next use

    # Unpickled only in setup, once the actor has the driver's import paths.
    _packed_spec: ClassVar[bytes] = b""
    _environment: ClassVar[DriverEnvironment]
    _resource_settings: ClassVar[Settings]
    _experiment_id: ClassVar[str] = ""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        refuse_old_tune_methods(cls)

    @classmethod
    def default_resource_request(cls, config: Config) -> tune.PlacementGroupFactory:
        """One bundle for each worker and spare. Tune calls this in the driver, for each trial."""
        settings = cls._resource_settings
        if ray.is_initialized():
            request = request_of(cls._experiment_id, settings)
            request.check()
            bundle = request.bundle
        else:
            bundle = placement.bundle_for(settings, gpus_exist=False)
        bundles = [bundle] * settings.num_reserved
        return tune.PlacementGroupFactory(bundles, strategy=settings.placement.strategy)

    @property
    def trainer(self) -> TorchTrainer:
        if self._next_config is not None:
            controller_of(self._trainer).start_over(self._next_config)
            self._next_config = None
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: TorchTrainer) -> None:
        self._trainer, self._next_config = trainer, None

    @sendable_errors()
    def setup(self, config: Config, **stored: bytes) -> None:
        self._environment.enter()
        for logger in map(logging.getLogger, (tune.Trainable.__module__, "ray.train")):
            # Or each save and each restore prints a line.
            logger.setLevel(max(logger.getEffectiveLevel(), logging.WARNING))
        self._spec: _TrialSpec = unpack(Packed(next(iter(stored.values()), self._packed_spec)))
        self._begin(config)
        keywords = self._keywords(config)
        token = trial_resources.set(self._resources())
        try:
            self.trainer = self._spec.trainer_cls(**keywords)
        finally:
            trial_resources.reset(token)
        controller_of(self.trainer).count_as_given(self._spec.keywords.get("config"))
        controller_of(self.trainer).remember_initial_weights()

    @sendable_errors()
    def train(self) -> Result:
        """Tune's wrapper around ``step``, so it also covers the ``step`` of a subclass."""
        with self._tracking_own_reads():
            result = super().train()
        controller_of(self.trainer).step_plateaus(result, self._ranked_by())
        result["config"] = self.config
        self._confirm_keys()
        # Left to itself, tune.run saves nothing.
        result.setdefault(SHOULD_CHECKPOINT, self._records.update(_scores_in(result)))
        # The config has come from the driver, and may hold whole data sets.
        return {key: value if key == "config" else on_cpu(value) for key, value in result.items()}

    def step(self) -> Result:
        if (override := self._spec.override_tune_step) is None:
            result = self._train_and_validate()
        else:
            result = override(self.trainer, {"iteration": self.iteration})
            if not isinstance(result, Mapping):
                raise ArgumentError(
                    f"override_tune_step must return a dict, not {type(result).__name__}."
                )
            result = self._unless_diverged(to_plain(dict(result)))
        controller = controller_of(self.trainer)
        added: Result = {"progress": controller.status().progress, **self._origin}
        self._origin = {COPIED_FROM: None, RESTART: None}
        if written := controller.written_config():
            added[WRITTEN_CONFIG] = written
        plain: Result = to_plain(added | dict(result))
        return {name: plain[name] for name in sorted(plain, key=_place_in_table)}

    @sendable_errors()
    def save_checkpoint(self, checkpoint_dir: str) -> None:
        path = os.path.join(checkpoint_dir, CHECKPOINT_FILE)
        stages = [stage.as_dict() for stage in self._stages]
        metadata = {"stages": stages, "trial": self.trial_id}
        controller_of(self.trainer).save(path, self._store(), metadata)

    @sendable_errors()
    def load_checkpoint(self, folder: Any) -> None:
        path = os.path.join(folder, CHECKPOINT_FILE)
        controller = controller_of(self._trainer)
        state = controller.stores.read(path)
        if self._store() is controller.stores.files and os.path.isdir(path):
            state = map_leaves(read_if_stored, state)  # it may be a download to this node
        # Tune does not flag a PBT exploit. It shows as a checkpoint saved under another config.
        self._unconfirmed = controller.load_under_config(state, path, self._next_config)
        self._next_config, self._unchecked, self._records = None, set(), Records()
        if (kept := restart.requested_in(folder)) is not None:
            restart.shrink(controller, kept)
        author = state.get("trial", self.trial_id)
        self._origin = {COPIED_FROM: None if author == self.trial_id else author, RESTART: kept}
        status, own = controller.status(), self._stages[-1].config
        stored = migrated(state, status.accumulate_batches).get("stages", ())
        stages = [Stage(**stage) for stage in stored] or self._stages[:1]
        if self._unconfirmed or kept is not None:
            step = status.position.global_step
            if kept is None and stages[-1].global_step == step:
                kept = stages[-1].restart
            stages = [stage for stage in stages if stage.global_step < step]
            stages.append(Stage(step, status.progress, own, kept))
        self._stages = stages

    def reset_config(self, new_config: Config) -> bool:
        # Deferred, since after an exploit or a pause Tune calls load_checkpoint next. Restarting
        # the trainer now would draw a new seed and might rerun data_creator, for nothing.
        self._environment.enter()
        self._next_config = self._merged(new_config)
        self._begin(new_config)
        return True

    def keys_that_change_shapes(self, others: dict[Key, list[Any]]) -> set[Key]:
        """For PBT: the keys under whose other values this trial's weights would not fit."""
        return shape_keys.found_by(controller_of(self.trainer), self._merged(self.config), others)

    def cleanup(self) -> None:
        if hasattr(self, "_trainer"):
            self._trainer.shutdown()

    def _begin(self, config: Config) -> None:
        self._unconfirmed, self._origin = set(), {COPIED_FROM: None, RESTART: None}
        self._unchecked = value_keys(config) if self.trial_resources else set()  # under Tune
        self._own_reads, self._records = ConfigTracker(), Records()
        self._stages = [Stage(0, 0.0, to_storable(config))]

    def _store(self) -> CheckpointStore:
        """Asked anew each time, since a worker's replacement may be on another node."""
        stores = controller_of(self._trainer).stores
        self._needs_files = self._needs_files or not self._can_use_default_store()
        return stores.files if self._needs_files else stores.default

    def _can_use_default_store(self) -> bool:
        """Tune has a trial save into a temporary folder, which other nodes seldom see."""
        stores = controller_of(self._trainer).stores
        if stores.default is stores.files:
            return True
        try:
            with tempfile.TemporaryDirectory() as folder:
                stores.folders.check(folder)
        except StateLost:  # no worker can be asked until a load has rebuilt them
            pass
        except CheckpointError:
            warnings.warn(
                f"The trial's workers do not share {tempfile.gettempdir()}, so its checkpoints are "
                "gathered into one file. To keep them sharded, set TMPDIR to a shared folder.",
                stacklevel=1,
            )
            return False
        return True

    def _keywords(self, config: Config) -> dict[str, Any]:
        return {"use_tqdm": False, **self._spec.keywords, "config": self._merged(config)}

    def _merged(self, config: Config) -> Config:
        return merge(config_as_dict(self._spec.keywords.get("config")), config)

    def _resources(self) -> TrialResources | None:
        group = ray.util.get_current_placement_group() if self.trial_resources else None
        if group is None:  # instantiated directly, outside Tune
            return None
        bundles, num_workers = group.bundle_specs, self._resource_settings.num_reserved
        needed = placement.bundle_for(self._resource_settings, gpus_exist="GPU" in bundles[0])
        if len(bundles) < num_workers or any(
            not placement.num_that_fit(needed, [bundle]) and bundle != needed
            for bundle in bundles[1:num_workers]
        ):
            raise ResourceError(
                f"The trial was given {bundles}, but needs {num_workers} bundles of {needed}. "
                "Leave out tune.with_resources: the trainable declares its own."
            )
        return TrialResources(group, needed.get("GPU", 0))

    def _ranked_by(self) -> tuple[str, str] | None:
        """The result's metric and its mode, if the trial knows them."""
        return None

    def _num_steps(self) -> int | None:
        """Those of the next iteration, or None for an epoch."""
        return self._spec.steps_per_iteration

    def _train_and_validate(self) -> Result:
        trainer, controller = self.trainer, controller_of(self.trainer)
        num_steps, calls = self._num_steps(), list[Result]()
        start = controller.status().position.global_step if num_steps is not None else 0

        def num_done() -> int:
            """A loop over the operator's own loader takes no steps, so its batches count."""
            steps = controller.status().position.global_step - start
            return steps or sum(call[BATCH_COUNT] for call in calls)

        def train() -> bool:
            limit = num_steps and num_steps - num_done()
            if limit is None or _overrides(trainer, "train") or controller.shows_progress:
                calls.append(trainer.train(limit))
            else:  # to be joined by their counts
                calls.append(controller.train(limit).reduced(is_final=False))
            return True

        result = train_and_validate(
            train=train,
            is_trained=lambda: bool(calls) if num_steps is None else num_done() >= num_steps,
            validate=trainer.validate if controller.has_validation else None,
            calls=calls,
        )
        assert result is not None
        result = {"global_step": controller.status().position.global_step, **result}  # as in fit
        if self._spec.after_epoch is not None:
            own = self._spec.after_epoch(self.trainer, result)
            result |= own if isinstance(own, dict) else {}
        return self._unless_diverged(result)

    def _unless_diverged(self, result: Result) -> Result:
        """Its weights are then those from before the skipped steps, whose scores may look good."""
        if not controller_of(self.trainer).status().has_diverged:
            return result
        return result | {name: math.nan for name in _scores_in(result) if name in result}

    def _watched_keys(self) -> set[Key]:
        return self._unconfirmed | self._unchecked

    def _unread(self, keys: set[Key]) -> set[Key]:
        return controller_of(self.trainer).unread(keys - overlapping(keys, self._own_reads.reads))

    @contextlib.contextmanager
    def _tracking_own_reads(self) -> Iterator[None]:
        """The user's step gets plain dicts, unless it is the last that could read some key."""
        has_step, spec, config = _overrides(self, "step"), self._spec, self.config
        is_own = has_step or spec.override_tune_step or spec.after_epoch
        if not (is_own and self._unread(self._watched_keys())):
            yield
            return
        keys = controller_of(self.trainer).keys
        keys.tracker, self.config = self._own_reads, self._own_reads.view(config)
        try:
            yield
        finally:
            keys.tracker, self.config = None, config

    def _confirm_keys(self) -> None:
        """Fail if a whole iteration has gone by and nothing has read a mutated or searched key."""
        mutated, given = self._unconfirmed, self._unchecked
        self._unconfirmed, self._unchecked = set(), set()
        if _overrides(self, "setup") or _overrides(self, "reset_config"):
            return  # they get Tune's own dict, whose reads cannot be seen
        if unread := self._unread(mutated):
            raise ArgumentError(
                f"Tune has changed {name_keys(unread)}, but nothing reads it, so the change has no "
                f"effect. Remove it from the mutations, or {_READ_IT}."
            )
        unread = set() if _overrides(self.trainer, "__init__") else self._unread(given)
        if unread and (idle := idle_keys(self.config, unread, self.trial_id, Path(self.logdir))):
            raise ArgumentError(
                f"Tune searches {name_keys(idle)}, but nothing reads it, so the search has no "
                f"effect. Remove it from the space, or {_READ_IT}."
            )


def check_trial_settings(settings: Settings) -> None:
    if settings.launcher == "local":
        raise ArgumentError('A Tune trial runs on Ray, so its launcher cannot be "local".')
    if settings.min_workers < settings.max_workers:
        raise ArgumentError("A trial's resources are fixed, so num_workers must be one number.")


def make_trainable(
    trainer_cls: type[TorchTrainer],
    keywords: dict[str, Any],
    override_tune_step: TuneStep | None,
    steps_per_iteration: int | None,
    base: type[TorchTrainable] = TorchTrainable,
    after_epoch: Callable[[TorchTrainer, Result], Any] | None = None,
    experiment_id: str | None = None,
) -> Any:
    settings = checked_settings(keywords)
    check_trial_settings(settings)
    config_as_dict(keywords.get("config"))
    if override_tune_step is not None:
        if not callable(override_tune_step) or steps_per_iteration is not None:
            raise ArgumentError(
                "override_tune_step must be a function. It decides the length of an iteration "
                "by itself, so it cannot go with steps_per_iteration."
            )
        check_signature("override_tune_step", override_tune_step, ["trainer", "info"])
    if steps_per_iteration is not None:
        check_count("steps_per_iteration", steps_per_iteration, 1)
    spec = _TrialSpec(trainer_cls, keywords, override_tune_step, steps_per_iteration, after_epoch)
    packed = SERIALIZER.pack(spec, keywords | {"override_tune_step": override_tune_step}).data
    is_small = len(packed) <= _MAX_EMBEDDED_BYTES
    attributes = {
        "_packed_spec": packed if is_small else b"",
        "_environment": DriverEnvironment.here(),
        "_resource_settings": _without_user_code(settings),
        "_experiment_id": experiment_id or uuid.uuid4().hex,
    }
    trainable = type("TorchTrainable", (base,), attributes)
    # Tune's registry is keyed by the class's name and the keyword, so the keyword must be unique.
    return trainable if is_small else tune.with_parameters(trainable, **{uuid.uuid4().hex: packed})


def _place_in_table(name: Any) -> int:
    """Tune's table shows a result's first four numbers, beside a config that often has ``lr``."""
    if name == "lr":
        return 3
    return 2 if _NO_SCORE.fullmatch(str(name)) else int(not str(name).startswith("val_"))


def _without_user_code(settings: Settings) -> Settings:
    required = dict.fromkeys(("model_creator", "data_creator", "optimizer_creator"), object)
    others = {name: None for name, value in vars(settings).items() if callable(value)}
    changes: dict[str, Any] = others | required
    changes |= dict.fromkeys(("ddp_args", "fsdp_args", "block_classes"))
    return replace(settings, **changes)


def _overrides(instance: Any, method: str) -> bool:
    """Whether a class of the user's defines it."""
    found = (vars(kind).get(method) for kind in type(instance).__mro__[:-1])
    modules = {function.__module__.partition(".")[0] for function in found if function}
    return bool(modules - {"distrain", "ray"})


def _scores_in(result: Result) -> dict[str, float]:
    """The numbers by which trials may be ranked. The training loss counts only if it is alone."""
    scores = {
        name: value
        for name, value in numbers_in({k: v for k, v in result.items() if k not in _FACTS}).items()
        if not _NO_SCORE.fullmatch(name)
    }
    return {name: value for name, value in scores.items() if name != "train_loss"} or scores
