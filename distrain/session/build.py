"""Run the creators and ``setup``, and note on what the models depend."""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from distrain.compat.raysgd import REGISTERED_ROLES
from distrain.config import MISSING, Config, Key, changed_keys, merge, value_at, with_values
from distrain.config_reads import ConfigTracker, NeedsPlainConfig, needs_plain, untracked
from distrain.context import Components, WorkerContext
from distrain.data.loader import DistributedLoader
from distrain.data.reader import Position
from distrain.distributed.rng import derive, seed_globals
from distrain.distributed.shards import is_sharded, local
from distrain.errors import ArgumentError
from distrain.fast_paths.hooks import next_hook_id
from distrain.operator import TrainingOperator, overrides
from distrain.parallel import create_strategy, half_weights
from distrain.session import reuse
from distrain.session.creators import Created, Creators, is_metric
from distrain.session.frozen_parts import frozen_parts
from distrain.session.loaders import Loaders
from distrain.session.reuse import BuiltModels
from distrain.settings import Settings
from distrain.state.attributes import Attributes
from distrain.state.digest import digest, tensor_digest
from distrain.state.inventory import Inventory, set_requires_grad
from distrain.state.optimizers import arrange, options_of
from distrain.step.context import StepContext
from distrain.step.schedulers import frequency_of

_KEPT_WITH_MODELS = {"model", "models"}  # of an operator's attributes
_PLAIN = (torch.Tensor, nn.Parameter)


class Built(NamedTuple):
    models: BuiltModels
    step: StepContext
    operator: TrainingOperator
    inventory: Inventory
    trackers: dict[str, ConfigTracker]


class SessionBuilder:
    """Owns nothing that outlives ``build``. It fills in the ``BuiltModels`` that it returns."""

    def __init__(
        self,
        context: WorkerContext,
        config: Config,
        seed: int,
        loaders: Loaders,
        readers: tuple[DistributedLoader, DistributedLoader | None],
        is_recovery: bool,
    ) -> None:
        self._context, self._config, self._seed = context, merge(config, loaders.written), seed
        self._loaders, self._readers, self._is_recovery = loaders, readers, is_recovery
        batches = readers[0].reader.num_batches_left(Position())
        self._updates_per_epoch = batches and context.settings.steps_in(batches)
        self._replaced: dict[tuple[Any, ...], torch.Tensor] = {}  # see `_follow_broadcast`

    def build(self, kept: BuiltModels | None) -> Built:
        with suppress(NeedsPlainConfig):
            return self._build(kept, tracks_setup=True)
        return self._build(kept, tracks_setup=False)

    def _build(self, kept: BuiltModels | None, tracks_setup: bool) -> Built:
        context = self._context
        config = with_values(self._config, kept.written if kept else {})
        registration = self._loaders.registration
        creators = Creators(context.settings, config, registration)
        if registration is not None:  # whatever setup has read, each part may depend on
            roles = (*REGISTERED_ROLES, "operator")
            creators.trackers |= dict.fromkeys(roles, self._loaders.tracker)
        creators.trackers |= {"data": self._loaders.tracker} | (kept.trackers if kept else {})
        seed_globals(self._seed, context.device)
        models = kept or self._create_models(creators)
        set_requires_grad(models.requires_grad)
        for module, mode in models.modes.items():  # a validation leaves them in eval mode
            module.training = mode
        config_before = creators.config
        components = self._create_components(creators, models)
        context = replace(context, settings=self._settings_for(components))
        strategy = create_strategy(context)
        strategy.check_optimizers(components.optimizers)
        step = StepContext(context, components, strategy, self._seed, self._updates_per_epoch)
        for name, reader in zip(("train_loader", "validation_loader"), self._readers, strict=True):
            step.given[name] = reader and reader.for_operator(step.whereabouts)
        num_gathers = context.comm.num_gathers
        try:
            with strategy.running_models(components.models):
                if registration is not None:
                    operator = registration.finished_operator(step)
                    models.first_operator_hook_id = registration.first_operator_hook_id
                    models.always_in_eval = [m for m, mode in models.modes.items() if not mode]
                    models.must_rebuild = True
                elif kept is not None and kept.operator is not None:
                    operator = _take_over_operator(kept, step)
                else:
                    operator = self._create_operator(creators, models, step, tracks_setup)
        except BaseException:
            step.updater.close()
            raise
        models.ran_collectives |= context.comm.num_gathers != num_gathers
        inventory = Inventory(step.components, operator, context.device)
        inventory.refuse_replaced(models.requires_grad)
        self._take_in_setup(step, operator, inventory)
        # A second optimizer must not allocate beside the first, and setup must not have seen
        # what the later creators wrote.
        models.must_rebuild |= (
            any(name in inventory.held for name in inventory.attributes)
            or any(item.has_tensors for item in inventory.attributes.values())
            or any(getattr(item, "state", None) for item in inventory.optimizers.values())
            or bool(models.operator and changed_keys(config_before, creators.config))
        )
        return Built(models, step, operator, inventory, creators.trackers)

    def _take_in_setup(
        self, step: StepContext, operator: TrainingOperator, inventory: Inventory
    ) -> None:
        """Treat the modules, optimizers and schedulers that ``setup`` has made like the others."""
        settings = step.context.settings
        step.updater.schedulers.record(
            [s for name, s in inventory.schedulers.items() if name in inventory.held]
        )
        step.updater.schedulers.history = []  # the steps that setup takes, it takes each time
        self._agree_on_order(inventory)
        self._follow_broadcast(inventory)
        if settings.precision in ("bf16", "fp16"):  # setup may have thawed or added some
            half_weights.widen(list(inventory.modules().values()), settings)
        held = [item for name, item in inventory.optimizers.items() if name in inventory.held]
        step.updater.direct_steps.guard(held)
        step.updater.direct_steps.has_own_scaler = any(
            isinstance(value, torch.amp.GradScaler) for value in reuse.values_of(operator)
        )

    def _settings_for(self, components: Components) -> Settings:
        """With what was left out, and follows from the parts."""
        settings = self._with_registered_args()
        precision = half_weights.precision_for(components.models, settings)
        if settings.num_shards == 1 and (policy := (settings.fsdp_args or {}).get("mp_policy")):
            precision = _in_place_of(policy, precision)
        frequency = frequency_of(settings, components.schedulers)
        return replace(settings, precision=precision, scheduler_step_freq=frequency)

    def _with_registered_args(self) -> Settings:
        settings, registration = self._context.settings, self._loaders.registration
        if registration is None or not (registration.ddp_args and settings.wrap_ddp):
            return settings
        return replace(settings, ddp_args={**registration.ddp_args, **(settings.ddp_args or {})})

    def _create_models(self, creators: Creators) -> BuiltModels:
        comm, config, settings = self._context.comm, creators.config, self._with_registered_args()
        strategy = create_strategy(replace(self._context, settings=settings))
        num_collectives = reuse.count_collectives(comm)
        registration = creators.registration
        earlier = registration.earlier_parameters if registration else reuse.existing_parameters()
        created = creators.models()
        are_new = reuse.are_new(created.items, earlier)
        ran_collectives = reuse.count_collectives(comm) != num_collectives
        strategy.check_models(created.items)
        half_weights.widen(created.items, settings)
        unsynced = _by_values(created.items) if registration and comm.size > 1 else {}
        built = nn.ModuleList(created.items).modules() if creators.registration else ()
        left_in_eval = [module for module in built if not module.training]
        frozen = [part for model in created.items for part in frozen_parts(model)]
        wrapped = [strategy.setup_model(model, not self._is_recovery) for model in created.items]
        for module in left_in_eval:
            module.training = False
        self._replaced = {key: t for key, t in unsynced.items() if _values_of(t) != key}
        half_weights.guard_frozen(created.items, settings)
        modules = nn.ModuleList(created.items)
        return BuiltModels(
            created,
            wrapped,
            self._seed,
            place=(comm.rank, comm.size),
            trackers={"model": creators.trackers["model"]},
            written=_changes(config, creators.config),
            are_new=are_new,
            requires_grad=reuse.requires_grad_of(modules.parameters()),
            ran_collectives=ran_collectives,
            modes={module: module.training for module in modules.modules()},
            frozen_parts=[] if registration else frozen,  # RaySGD's setup sets modes by itself
            digests={} if self._context.settings.save_frozen else _digests(modules),
        )

    def _create_components(self, creators: Creators, models: BuiltModels) -> Components:
        context, config, device = self._context, creators.config, self._context.device

        def effects() -> tuple[Any, ...]:
            return (
                next_hook_id(),
                _sample(models.requires_grad),
                reuse.count_collectives(context.comm),
            )

        before = effects()
        optimizers = creators.optimizers(models.created)
        # A creator that hooks or rewrites the model must not do so again, to a trained one.
        models.must_rebuild |= effects() != before
        built = _description(optimizers, models.created)
        models.gives_same_optimizers = partial(
            _gives_again, context.settings, config, models.created, built
        )
        schedulers = creators.schedulers(optimizers, self._updates_per_epoch)
        criterion = creators.criterion()
        if isinstance(criterion, nn.Module):
            criterion.to(device)
        found = creators.metrics()
        metrics = {name: each.to(device) for name, each in found.items() if is_metric(each)}
        functions = {name: each for name, each in found.items() if name not in metrics}
        parts = (models.created.items, models.wrapped, optimizers.items, schedulers, criterion)
        return Components(*parts, metrics, functions)

    def _create_operator(
        self, creators: Creators, models: BuiltModels, step: StepContext, tracks_setup: bool
    ) -> TrainingOperator:
        context, view = self._context, creators.config
        if (kind := context.settings.training_operator_cls) is not None:
            tracker = creators.trackers["operator"]
            view = tracker.view(view) if tracks_setup else tracker.plain(view)
        models.first_operator_hook_id = next_hook_id()
        flags = reuse.requires_grad_of(models.requires_grad)
        num_collectives = reuse.count_collectives(context.comm)
        operator: TrainingOperator = (kind or TrainingOperator)(view, step)
        seed_globals(derive(step.seed, "setup"), context.device)
        try:
            operator.setup(view)
        except Exception as error:
            if tracks_setup and needs_plain(error):
                raise NeedsPlainConfig from error
            raise
        if "updates_per_epoch" in step.used:  # for a scheduler of its own
            creators.trackers["scheduler"].reads.update(self._loaders.tracker.reads)
        modules = nn.ModuleList(models.created.items).modules()
        models.always_in_eval = [module for module in modules if not module.training]
        models.num_hooks = reuse.count_hooks(models.created.items)
        if overrides(operator, "setup") or overrides(operator, "__init__"):
            models.operator, models.trackers["operator"] = operator, creators.trackers["operator"]
            models.operator_values = reuse.values_of(operator)
            models.requires_grad_by_setup = {
                p: p.requires_grad for p, flag in flags.items() if p.requires_grad != flag
            }
            models.ran_collectives |= reuse.count_collectives(context.comm) != num_collectives
            models.must_rebuild |= bool(step.used - _KEPT_WITH_MODELS)
            models.must_rebuild |= overrides(operator, "__init__")
            models.must_rebuild |= not context.settings.wrap_ddp  # its own DDP has the old group
        return operator

    def _agree_on_order(self, inventory: Inventory) -> None:
        """An optimizer that is built from a set lists its parameters differently on each rank."""
        own = inventory.layouts()
        for name, layout in self._context.comm.broadcast_object(own, 0).items():
            mine = own.get(name, [])
            if layout != mine and list(map(sorted, layout)) == list(map(sorted, mine)):
                arrange(inventory.optimizers[name], layout, inventory.parameters())

    def _follow_broadcast(self, inventory: Inventory) -> None:
        """RaySGD's ``register`` gave all ranks rank 0's weights, so a later copy had them too."""
        modules = inventory.modules() if self._replaced else {}
        for name in modules.keys() & inventory.held.keys():
            for tensor in _dense_tensors([modules[name]]):
                if (source := self._replaced.get(_values_of(tensor))) is not None:
                    tensor.detach().copy_(source.detach())


def refresh_configs(kept: BuiltModels, old: Config, new: Config) -> None:
    """Show the changed values to models and an operator that hold their config."""
    changes = _changes(old, new)
    for role, tracker in kept.trackers.items():
        if role == "operator" and kept.operator is not None:  # whose setup may have written into it
            tracker.refresh(with_values(untracked(kept.operator.config), changes))
        else:
            tracker.refresh(with_values(new, kept.written))


def _take_over_operator(kept: BuiltModels, step: StepContext) -> TrainingOperator:
    """The same object, since hooks may refer to it. It finds the new parts through its step."""
    assert kept.operator is not None
    step.given |= {name: kept.operator._distrain_step.given[name] for name in _KEPT_WITH_MODELS}
    kept.operator._distrain_step = step
    set_requires_grad(kept.requires_grad_by_setup)
    return kept.operator


def _gives_again(settings: Settings, config: Config, models: Created, built: Any) -> bool:
    """Whether optimizer_creator builds from the trained models what it built from the new ones."""
    try:
        return bool(_description(Creators(settings, config).optimizers(models), models) == built)
    except Exception:  # so it needs new ones
        return False


def _description(optimizers: Created, models: Created) -> list[Any]:
    names: dict[torch.Tensor, str] = {
        p: name for name, p in nn.ModuleList(models.items).named_parameters()
    }
    return [
        (
            [sorted(names.get(p, "") for p in group["params"]) for group in item.param_groups],
            options_of(item),
            # A class or a function that each call makes anew may hide weights in its closure.
            [type(item), *(v for v in vars(item).values() if inspect.isroutine(v))],
            digest(Attributes(item, names, torch.device("cpu")).settings),
        )
        for item in optimizers.items
    ]


def _changes(old: Config, new: Config) -> dict[Key, Any]:
    return {key: value_at(new, key, MISSING) for key in changed_keys(old, new)}


def _digests(models: nn.Module) -> dict[torch.Tensor, int]:
    plain = (p for p in models.parameters() if type(p) is nn.Parameter or is_sharded(p))
    return {
        p: tensor_digest(local(p)) for p in plain if p.layout == torch.strided and not p.is_meta
    }


def _sample(parameters: Iterable[torch.Tensor]) -> str:
    """A few values of each parameter, which is enough to notice a new initialisation."""
    plain = (p.detach() for p in parameters if type(p) is nn.Parameter)
    dense = (p for p in plain if p.layout == torch.strided and p.is_contiguous())
    return str([p.view(-1)[:4].tolist() for p in dense])


def _dense_tensors(modules: list[nn.Module]) -> list[torch.Tensor]:
    joined = nn.ModuleList(modules)
    plain = (t for t in (*joined.parameters(), *joined.buffers()) if type(t) in _PLAIN)
    return [t for t in plain if t.layout == torch.strided and not t.is_meta]


def _by_values(modules: list[nn.Module]) -> dict[tuple[Any, ...], torch.Tensor]:
    return {_values_of(tensor): tensor for tensor in _dense_tensors(modules)}


def _values_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Enough of them to know a copy."""
    return tensor.shape, repr(tensor.detach().flatten()[:: tensor.numel() // 8 + 1].tolist())


def _in_place_of(policy: Any, precision: str | None) -> str | None:
    """The precision that does the job of FSDP's ``mp_policy`` where nothing is sharded."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(policy.param_dtype)
    if name is not None and precision == "fp32":
        raise ArgumentError(
            f"The mp_policy in fsdp_args asks for {name}, which without shards is autocast's job. "
            'Leave out precision="fp32", or the policy.'
        )
    return precision or name
