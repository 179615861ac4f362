"""Apply ``fully_shard`` to a model, block by block."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard

from distrain.containers import leaves, map_leaves
from distrain.context import WorkerContext
from distrain.counting.nodes import SameValue
from distrain.distributed.shards import is_sharded, local, rows_of
from distrain.errors import ArgumentError
from distrain.fast_paths import hooks
from distrain.fast_paths.allocator import HeapLimit
from distrain.parallel import blocks, meta_init
from distrain.parallel.data_parallel import hook_even_if_frozen
from distrain.parallel.fsdp import collectives
from distrain.parallel.fsdp.lockstep import Lockstep
from distrain.parallel.fsdp.skipped_blocks import BlockOrder
from distrain.parallel.gradients import gradient_weights

_UNIT = "_distrain_unit"
_REPLACED = "_distrain_replaced"
_LARGE_BYTES = 2**20
_FIRST_COMPARED, _COMPARED_EVERY = (1, 2), 128  # in forward passes

_heap_limit = cache(HeapLimit)  # one for the process


class Unit:
    """One module under ``fully_shard``. Owns its collectives, and knows which weights were used."""

    def __init__(self, context: WorkerContext, name: str, module: Any, is_root: bool) -> None:
        self.module, self.is_root, self._comm = module, is_root, context.comm
        self.gather_action, self.name = f"runs {name}", name
        self.detach()
        self.used: set[int] = set()  # the ids of the parameters that backward has reached
        self.is_prepared = self._is_helping = self._is_dry_run = False
        earlier = {p for p in module.parameters() if is_sharded(p)}
        scalars = {p for p in module.parameters() if not p.ndim}  # which have no rows to share out
        module.register_forward_hook(_after_forward)
        fully_shard(
            module,
            mesh=collectives.current_mesh(context.comm, context.device),
            ignored_params=scalars,
            **{"reshard_after_forward": True, **(context.settings.fsdp_args or {})},
        )
        self._named = {
            name: p for name, p in module.named_parameters() if is_sharded(p) and p not in earlier
        }
        self.parameters = list(self._named.values())
        self.first_values = self.sample()
        module.set_custom_all_gather(collectives.Collective(self._all_gather))
        module.set_custom_reduce_scatter(collectives.Collective(self._reduce_scatter))
        module.set_gradient_divide_factor(1.0)  # the reduce-scatter weighs each rank itself
        module.set_force_sum_reduction_for_comms(True)
        module.set_reduce_scatter_unused_params(True, recurse=False)
        self._whole: list[Tensor] = []
        self._versions: list[tuple[int, int]] = []
        self._num_forwards = 0
        module.register_forward_pre_hook(self._note_versions)
        module.register_forward_pre_hook(_leave_unused_without_gradient, with_kwargs=True)
        module.register_forward_hook(self._refuse_writes, prepend=True)
        setattr(module, _UNIT, self)
        if context.device.type == "cpu":
            _heap_limit().enforce()

    def attach(self, lockstep: Lockstep, weigh: Callable[["Unit"], tuple[float, bool]]) -> None:
        """Before each reduction, ``weigh`` gives this rank's ``count`` and ``is_sum``."""
        self.lockstep, self._weigh = lockstep, weigh

    def detach(self) -> None:
        self.attach(Lockstep(self._comm), lambda _: (1, False))

    def prepare(self) -> None:
        """Have FSDP make the whole parameters that forward will see, with no collective.

        That shows them to the hooks, and keeps them from being made under ``inference_mode``.
        """
        if self.is_prepared:
            return
        if len(kinds := {str(p.dtype) for p in self.parameters if p.requires_grad}) > 1:
            raise ArgumentError(
                f"FSDP needs one dtype for the trained weights of a block, but {self.name} has "
                f"{' and '.join(sorted(kinds))}."
            )
        self._is_dry_run = True
        try:
            self.module.unshard()
            self._whole = [self.module.get_parameter(name) for name in self._named]
            self.module.reshard()
        finally:
            self._is_dry_run = False
        for parameter, whole in zip(self.parameters, self._whole, strict=True):
            if whole.is_floating_point() or whole.is_complex():
                # Not a method: the collector cannot free a cycle through such a hook.
                hook_even_if_frozen(whole, partial(_note_use, self.used, id(parameter)))
        self.is_prepared = True

    def sample(self) -> dict[str, list[float]]:
        """The first few values of each shard."""
        return {name: local(p).view(-1)[:8].tolist() for name, p in self._named.items()}

    def help_gather(self) -> None:
        """Join an all-gather that only other ranks need."""
        self._is_helping = True
        try:
            self.module.unshard()
            self.module.reshard()
        finally:
            self._is_helping = False

    def reset(self) -> None:
        """Forget a forward or backward pass that has failed."""
        # torch raises for a unit that has never run, and for one that its root has just reset.
        with suppress(AttributeError, RuntimeError):
            self.module.reset_iter_state()
        self.module.reshard()
        self.used.clear()
        for whole in self._whole:
            whole.grad = None

    def _note_versions(self, *_: Any) -> None:
        self._versions = [(whole._version, whole.data_ptr()) for whole in self._whole]

    def _refuse_writes(self, *_: Any) -> None:
        """A write to ``.data`` in place shows only in the values, which a GPU gives with a wait."""
        self._num_forwards += 1
        is_due = self._num_forwards in _FIRST_COMPARED or self._num_forwards % _COMPARED_EVERY == 0
        for (name, shard), whole, version in zip(
            self._named.items(), self._whole, self._versions, strict=False
        ):
            is_compared = is_due or (whole.is_cpu and whole.nbytes < _LARGE_BYTES)
            if (whole._version, whole.data_ptr()) != version or (
                is_compared and _differs(whole, shard)
            ):
                raise ArgumentError(
                    f"The forward pass of {self.name} writes to `{name}`. Under FSDP that is a "
                    "copy, so the change would be lost. Make it after the optimizer's step."
                )

    def _all_gather(self, output: Tensor, own: Tensor) -> None:
        _limit_heap(output)
        if self._is_dry_run:
            return
        if not self._is_helping:
            stand_in = self._stand_in(collectives.all_gather_scratch, output)
            self.lockstep.before_gather(self.gather_action, output.nbytes, stand_in)
        collectives.all_gather(self._comm, output, own)
        self.lockstep.after_collective()

    def _reduce_scatter(self, output: Tensor, own: Tensor) -> None:
        action = f"reduces the gradients of {self.name}"
        # Ranks may differ in which weights they have frozen.
        if frozen := [name for name, p in self._named.items() if not p.requires_grad]:
            action += f", except {', '.join(frozen)}"
        count, is_sum = self._weigh(self)
        stand_in = self._stand_in(collectives.reduce_scatter_scratch, own)
        counts = self.lockstep.before_reduce(action, own.nbytes, stand_in, count)
        collectives.reduce_scatter(self._comm, output, own, gradient_weights(counts, is_sum))
        self.lockstep.after_collective()
        _limit_heap(own)

    def _stand_in(self, collective: Callable[..., None], like: Tensor) -> Callable[[], None]:
        return partial(collective, self._comm, like.numel(), like.dtype, like.device)


def units_of(models: Any) -> list[Unit]:
    """Each root comes before its blocks."""
    return [vars(m)[_UNIT] for m in nn.ModuleList(models).modules() if _UNIT in vars(m)]


def shard(context: WorkerContext, model: nn.Module, number: int, broadcast: bool) -> None:
    """At no time does the device hold more than the shards and one whole block."""
    if units_of([model]):  # the creator has returned the same model as before
        return
    settings, owner = context.settings, f"model {number}" if number else "the model"
    # Not the parameters themselves, which would keep each whole block on the device.
    old_attributes = {name: vars(parameter) for name, parameter in model.named_parameters()}
    for prefix, root in blocks.roots(model):
        found = blocks.find_blocks(root, settings.block_classes)
        for name, part in meta_init.block_by_block(root, found, context.device):
            _place(context, part, broadcast)
            path = ".".join(filter(None, (prefix, name)))
            Unit(context, f"`{path}` of {owner}" if path else owner, part, is_root=part is root)
        whole, *parts = units_of([root])
        if parts:
            BlockOrder(whole, parts, context.device)
        blocks.wrap_blocks(root, found, settings.activation_checkpointing, settings.compile)
        if settings.compile and not found:
            blocks.wrap_blocks(root, {"": root}, recomputes=False, compiles=True)
    if not blocks.has_forward(model):  # what a container holds itself stays whole
        meta_init.initialize(model, None, context.device)
        _place(context, model, broadcast)
    for name, old in old_attributes.items():
        if (new := vars(model.get_parameter(name))) is not old:
            new.update(old | new)  # marks, such as one against weight decay
            old[_REPLACED] = name


def refuse_replaced(optimizer: torch.optim.Optimizer) -> None:
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        if (name := vars(parameter).get(_REPLACED)) is not None:
            raise ArgumentError(
                f"The optimizer holds `{name}` as it was before sharding, so it would not train. "
                "Take the parameters from the model's modules, and not from a list of its own."
            )


def check_shardable(models: Sequence[nn.Module]) -> None:
    if not hasattr(FSDPModule, "reset_iter_state"):  # without which no failure is survived
        raise ArgumentError(f'strategy="fsdp" needs torch 2.13 or later, not {torch.__version__}.')
    owners: dict[Tensor, nn.Module] = {}
    for model in models:
        is_known = _UNIT in vars(model) or (not blocks.has_forward(model) and units_of([model]))
        if not is_known:
            _refuse_unshardable(model)
        for prefix, root in blocks.roots(model):
            for name, parameter in root.named_parameters(prefix):
                if parameter in owners:
                    raise ArgumentError(
                        f"`{name}` belongs to two models, or to two members of a container, and "
                        "FSDP would untie it. Put both into one module that has a forward."
                    )
                owners[parameter] = root


def _differs(whole: Tensor, shard: Tensor) -> bool:
    """Whether this rank's rows of a gathered weight are no longer those that it has sent."""
    own, rows = local(shard), rows_of(shard)
    if is_sharded(whole) or type(own) not in (Tensor, nn.Parameter) or own.element_size() == 1:
        return False  # a quantised weight may be gathered in another form
    found, sent = whole.detach()[rows.start : rows.stop], own.detach().to(whole.device, whole.dtype)
    return not (torch.equal(found, sent) or torch.equal(found.nan_to_num(), sent.nan_to_num()))


def _note_use(used: set[int], key: int, whole: Tensor) -> None:
    if whole.grad is not None:  # the hook also fires where backward brings no gradient
        used.add(key)


def _limit_heap(buffer: Tensor) -> None:
    if buffer.is_cpu and buffer.nbytes >= _LARGE_BYTES:
        _heap_limit().enforce()


def _place(context: WorkerContext, part: nn.Module, broadcast: bool) -> None:
    """Move what is not yet sharded to the device, and give it the values of rank 0."""
    tensors = [t for t in (*part.parameters(), *part.buffers()) if not is_sharded(t)]
    for tensor in tensors:
        if isinstance(tensor, nn.Parameter):
            tensor.data = tensor.data.to(context.device).contiguous()
        else:
            tensor.data = tensor.data.to(context.device)
        if broadcast and not tensor.is_sparse:
            context.comm.broadcast(tensor, source=0)


def _refuse_unshardable(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if is_sharded(parameter):
            raise ArgumentError(
                f"`{name}` is sharded already. Do not call fully_shard in model_creator, and "
                "build a new model each time."
            )
        if parameter.ndim and hooks.has_gradient_hook(parameter):
            raise ArgumentError(
                f"`{name}` has a gradient hook, which sharding would drop. Change its gradient in "
                "an operator, between backward and the step."
            )
        if nn.parameter.is_lazy(parameter):
            raise ArgumentError(
                f"`{name}` is lazy, so it cannot be sharded. Run one forward pass in model_creator."
            )
    for name, module in model.named_modules():
        is_embedding = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        for option in ("sparse", "max_norm") if is_embedding else ():
            if getattr(module, option):
                raise ArgumentError(f"FSDP cannot shard `{name}`, an embedding with {option}.")


def _leave_unused_without_gradient(_: nn.Module, args: Any, keywords: Any) -> None:
    """FSDP's node on a block's inputs would give zeros to one that the block ignores.

    A weight behind that input would then decay, which it does not on one worker.
    """
    for leaf in leaves((args, keywords)):
        node: Any = leaf.grad_fn if isinstance(leaf, Tensor) else None
        if type(node).__name__.startswith("RegisterPostBackward"):
            node.set_materialize_grads(False)
            return


def _after_forward(_: nn.Module, __: Any, output: Any) -> Any:
    outputs = [leaf for leaf in leaves(output) if isinstance(leaf, Tensor) and leaf.grad_fn]
    for tensor in outputs:
        tensor.register_hook(_refuse_second_order)
    # An in-place operation on a view drops the hook from which FSDP gathers for backward.
    if views := {id(tensor) for tensor in outputs if tensor._base is not None}:
        return map_leaves(lambda leaf: SameValue.apply(leaf) if id(leaf) in views else leaf, output)
    return None


def _refuse_second_order(_: Tensor) -> None:
    if torch.is_grad_enabled():  # that graph would refer to weights that have been freed
        raise ArgumentError(
            'With strategy="fsdp", backward through a model cannot take create_graph=True, as '
            "a gradient penalty needs it."
        )
