"""The step of a sharded model. Buffers, metrics and whole parameters go as in data parallelism."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import register_fsdp_forward_method
from torch.optim import Optimizer

from distrain.checkpoint import outline
from distrain.checkpoint.format import State
from distrain.checkpoint.snapshot import device_view, snapshot
from distrain.context import WorkerContext
from distrain.distributed.communicator import PeerError
from distrain.distributed.shards import is_sharded, local, rows_of, sharded_like
from distrain.errors import ArgumentError, RunError
from distrain.optimizers import parameters_of
from distrain.parallel import replicas
from distrain.parallel.buffers import Buffers
from distrain.parallel.data_parallel import DataStrategy
from distrain.parallel.fsdp import collectives, optimizers, whole_values
from distrain.parallel.fsdp.lockstep import Lockstep
from distrain.parallel.fsdp.model import Unit, check_shardable, refuse_replaced, shard, units_of
from distrain.parallel.gradients import DENSE, UNUSED, agree_on_used, gradient_weights
from distrain.parallel.resharding import SHARDED, Owners, Take, for_this_worker, paths_of_shards
from distrain.parallel.status import AllGather, Phase
from distrain.parallel.strategy import ShardStatus, StepInfo, UpcomingReduction

_MIXED_TENSORS = "mixed torch.Tensor and DTensor"
_MIXED_TENSORS_ADVICE = (
    'With strategy="fsdp" a weight is whole only while its block, or else the model, is being '
    "called. Call the model itself and not a part of it, choose larger blocks with block_classes, "
    "or pass the method to torch.distributed.fsdp.register_fsdp_forward_method in setup. "
    "Of a term that is computed from the weights, such as a penalty, take full_tensor()."
)


class FSDPStrategy(DataStrategy):
    """Owns the weighting of each backward pass, and the agreement before each update."""

    name = "fsdp"
    leaves_cycles = True  # through FSDP's hooks
    _max_buffer_bytes = 0

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        self._units: list[Unit] = []
        self._lockstep = Lockstep(context.comm)
        self._doubtful: tuple[Sequence[Optimizer], dict[Tensor, Tensor | None]] | None = None
        self._num_models = 0
        self._total_count = 0.0  # of all ranks, in the latest backward pass
        self._awaited: set[int] = set()  # the ids of parameters whose gradients FSDP is reducing
        self._had_no_gradient: set[int] = set()
        self._used_directly: set[int] = set()  # as shards, in a term such as a weight penalty
        collectives.current_mesh(context.comm, context.device)

    @property
    def replica_ranks(self) -> Sequence[int]:
        comm = self._context.comm
        return range(comm.shards.rank, comm.size, comm.shards.size)

    def check_models(self, models: Sequence[nn.Module]) -> None:
        super().check_models(models)
        check_shardable(models)

    def setup_model(self, model: nn.Module, broadcast: bool = True) -> Any:
        shard(self._context, model, self._num_models, broadcast)
        self._num_models += 1
        if hasattr(model, "can_generate") and hasattr(model, "generate"):
            # Hugging Face's generate calls parts of the model, and would wait in an all-reduce of
            # its own for a rank that has no batch left.
            register_fsdp_forward_method(model, "generate")
            vars(model)["generate"] = partial(vars(model)["generate"], synced_gpus=False)
        if any(parameter.requires_grad for parameter in model.parameters()):
            model.train()  # pretrained models often arrive in eval mode
        return model

    def check_optimizers(self, found: Sequence[Optimizer]) -> None:
        for optimizer in found:
            refuse_replaced(optimizer)
            optimizers.check_optimizer(self._context.comm, optimizer)

    def connect(
        self, models: Sequence[nn.Module], extra: Sequence[Tensor], buffers: Buffers
    ) -> Self:
        self._units = units_of(models)
        self._refuse_equal_shards()
        for unit in self._units:
            unit.prepare()
            unit.attach(self._lockstep, self._weigh)
        self._attach(models, extra, buffers)
        self._whole = {name: p for name, p in self._named.items() if not is_sharded(p)}
        return self

    def disconnect(self) -> None:
        super().disconnect()
        self._reset()
        for unit in self._units:
            unit.detach()
        self._units = []

    @contextmanager
    def training(self, is_default_step: bool) -> Iterator[None]:
        # Where backward follows forward at once, the root need not be gathered a second time.
        is_free = "reshard_after_forward" not in (self._context.settings.fsdp_args or {})
        roots = [unit.module for unit in self._units if unit.is_root and is_free]
        for root in roots:
            root.set_reshard_after_forward(not is_default_step, recurse=False)
        try:
            with super().training(is_default_step), self._guarded(self._units):
                yield
        finally:
            self._lockstep.begin_batch(may_plan=False)
            for root in roots:
                root.set_reshard_after_forward(True, recurse=False)

    @contextmanager
    def running_models(self, models: Sequence[nn.Module]) -> Iterator[None]:
        units = units_of(models)
        with self._guarded(units):
            yield
            self._wait_for_others(units, ends_call=True)

    def end_batches(self, models: Sequence[nn.Module]) -> None:
        """Here already, since the user's code may go on to a collective of its own."""
        self._wait_for_others(units_of(models), ends_call=False)

    def end_call(self) -> None:
        self._wait_for_others(self._units, ends_call=True)

    def set_step(self, info: StepInfo) -> None:
        super().set_step(info)
        self._lockstep.begin_batch(info.is_batch and self.is_default_step)

    def backward_to_accumulate(
        self, loss: Tensor, count: float, is_sum: bool, upcoming: UpcomingReduction | None
    ) -> None:
        self.backward(loss, count, is_sum)  # since gradients that stayed local would be whole ones

    def global_closure(self, closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
        raise ArgumentError('With strategy="fsdp", optimizer.step() cannot take a closure.')

    def may_accumulate_in_place(self) -> bool:
        return False  # each pass is reduced to a mean over the ranks

    def accumulation_count(self, count: float) -> float:
        return self._total_count

    def all_reduce_gradients(
        self, parameters: Sequence[Tensor], count: float, is_sum: bool
    ) -> None:
        self._refuse_unknown(parameters)

    def sync_changed_gradients(self, parameters: Sequence[Tensor]) -> None:
        self._refuse_unknown(parameters)
        if whole := [p for p in parameters if not is_sharded(p)]:
            super().sync_changed_gradients(whole)

    def local_parameters(self, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        rows = [local(p.grad) for p in parameters if p.grad is not None]
        # With a zero, since the loss scaler refuses a rank that has no rows at all.
        rows = [*filter(Tensor.numel, rows), torch.zeros(1, device=self._context.device)]
        return list(map(_with_gradient, rows))

    def any_shard(self, flag: bool | Tensor) -> bool:
        comm, device = self._context.comm, self._context.device
        own = flag.to(device) if isinstance(flag, Tensor) else torch.full((), flag, device=device)
        vote = collectives.have_finished(comm, device) * (1 + own.reshape(()))
        votes = self._lockstep.all_gather_number("checks its gradients", vote)
        if not all(votes):  # a failure must not pass for an overflow
            raise PeerError("A collective was aborted.")
        return max(votes) > 1

    def gradient_norm(self, gradients: Sequence[Tensor]) -> Tensor:
        comm = self._context.comm
        counted = [local(g) for g in gradients if is_sharded(g) or comm.shards.rank == 0]
        counted = [g for g in counted if g.numel()] or [torch.zeros(1, device=self._context.device)]
        own = torch.nn.utils.get_total_norm(counted)
        norms = self._lockstep.all_gather_number("measures its gradients", own)
        squares = [norm * norm for norm in norms[: comm.shards.size]]
        return torch.tensor(sum(squares) ** 0.5, dtype=torch.float64, device="cpu")

    def clip_grad_norm(self, parameters: Sequence[Tensor], max_norm: float) -> None:
        gradients = [p.grad for p in parameters if p.grad is not None]
        factor = (max_norm / (self.gradient_norm(gradients) + 1e-6)).clamp(max=1).item()
        for gradient in gradients if factor != 1 else ():
            local(gradient).mul_(factor)

    def agree_on_update(self, optimizers: Sequence[Optimizer] | None) -> None:
        for unit in self._units:  # one that stayed whole would miss the update
            unit.module.reshard()
        try:
            vote = collectives.have_finished(self._context.comm, self._context.device)
            if not all(self._lockstep.all_gather_number("updates its weights", vote)):
                raise PeerError("A collective was aborted.")
        except RunError:
            if optimizers is not None:
                self._doubtful = optimizers, {p: p.grad for p in parameters_of(optimizers)}
            raise

    def take_doubtful_update(self) -> Sequence[Optimizer]:
        (optimizers, gradients), self._doubtful = self._doubtful or ((), {}), None
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        return optimizers

    def needing_agreement(self, held: Sequence[Optimizer]) -> Sequence[Optimizer]:
        held = [item for item in held if any(map(is_sharded, parameters_of([item])))]
        self.check_optimizers(held)
        return held

    def updating(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        return optimizers.on_local_rows(optimizer)

    def find_drift(self, step: int, ends_call: bool = False) -> str | None:
        if not self.is_syncing:
            return None
        comm, phase = self._context.comm, Phase.END_OF_CALL if ends_call else Phase.REPLICAS
        self._exchange.on_host(self._status(phase))
        found = None
        if self._whole:
            found = replicas.find_drift(comm, self._whole, step, range(comm.size))
        if comm.replicas.size > 1 and not found:
            shards = {name: local(p) for name, p in self._named.items() if is_sharded(p)}
            own = replicas.find_drift(comm.replicas, shards, step, self.replica_ranks)
            found = next(filter(None, comm.all_gather_object(own)), None)
        return found

    def model_state(self, model: nn.Module) -> dict[str, Any]:
        """With the parameters themselves, by which tied ones are known to be the same."""
        state = model.state_dict(keep_vars=True)
        for name, value in state.items():
            if isinstance(value, Tensor) and not is_sharded(value):
                state[name] = value.detach()
        return state

    def export_state(self, state: State) -> State:
        return state | {SHARDED: paths_of_shards(state)}

    def import_state(self, state: State, take: Take, owners: Owners) -> tuple[State, Take]:
        return for_this_worker(state, take, self._first_shard(), owners), device_view

    def unchanged_everywhere(self, names: list[str]) -> list[str]:
        common = set.intersection(*self._context.comm.all_gather_object(set(names)))
        return [name for name in names if name in common]

    def shard_status(self, version: tuple[int, int], can_go_back: bool) -> ShardStatus:
        num_shards = self._context.settings.num_shards
        return ShardStatus(num_shards, version, self._doubtful is not None, can_go_back)

    def restore_from_peers(
        self, outlines: list[State], rows: Mapping[outline.Path, Tensor] | None, holders: set[int]
    ) -> list[State]:
        peers, like = self._context.comm.replicas, self._first_shard()
        has_shard = [rank in holders for rank in self.replica_ranks]

        @cache
        def shard_for(gap: outline.Gap) -> Tensor:
            own = None if rows is None else rows[gap.path]
            if not all(has_shard):
                source, size = has_shard.index(True), len(rows_of(like, gap.shape))
                sent = torch.empty(size, *gap.shape[1:], dtype=gap.dtype, device="cpu")
                sent = own.cpu() if own is not None and source == peers.rank else sent
                peers.broadcast(sent, source)
                own = sent if own is None else own
            assert own is not None
            return sharded_like(like, own, gap.shape)

        return [outline.fill(snapshot(each), shard_for) for each in outlines]

    def _first_shard(self) -> Tensor | None:
        """A parameter, from which other shards take their mesh and device."""
        return next(filter(is_sharded, self._parameters), None)

    def _all_gather_bytes(self) -> AllGather:
        return self._lockstep.all_gather_status

    def _weigh(self, unit: Unit) -> tuple[float, bool]:
        trained = [p for p in unit.parameters if p.requires_grad]
        self._awaited.update(map(id, trained))
        self._had_no_gradient.update(id(p) for p in trained if p.grad is None)
        return self._count, self._is_sum

    def _on_gradient(self, index: int, parameter: Tensor) -> None:
        if id(parameter) not in self._awaited:
            self._used_directly.add(id(parameter))
        self._awaited.discard(id(parameter))
        super()._on_gradient(index, parameter)

    def _before_gathering_number(self) -> None:
        action = "reads a number from all shards, as only all workers together can"
        self._lockstep.all_gather_number(action, torch.zeros((), device="cpu"))

    def _reduce_whole(self, gradient: Tensor) -> Tensor:
        """That of a ``full_tensor``, which may depend on this rank's batch."""
        comm, count = self._context.comm, torch.tensor(float(self._count), device="cpu")
        counts = self._lockstep.all_gather_number("reduces a full_tensor's gradient", count)
        return collectives.weighted_sum(comm, gradient, gradient_weights(counts, self._is_sum))

    def _reduce(self, kinds: bytes, may_alias: bool) -> bytes:
        """FSDP has reduced the shards, with zeros for unused ones. Drop those that no rank used."""
        pairs = list(zip(self._parameters, kinds, strict=True))
        reduced = {id(p) for p, kind in pairs if kind}
        used = self._used_directly.union(*(unit.used for unit in self._units))
        own = bytes(kind if id(p) in used or not is_sharded(p) else UNUSED for p, kind in pairs)
        statuses = self._exchange_after_backward(self._status(Phase.BACKWARD)._replace(kinds=own))
        self._total_count = sum(status.num_items for status in statuses)
        weights = gradient_weights([status.num_items for status in statuses], self._is_sum)
        self._refuse_unbalanced(weights)
        counted = {s.kinds for s, weight in zip(statuses, weights, strict=True) if weight}
        for (parameter, kind), *theirs in zip(pairs, *counted, strict=True):
            if kind == DENSE and not any(theirs) and id(parameter) in self._had_no_gradient:
                parameter.grad = None
        for found in (self._used_directly, self._had_no_gradient, *(u.used for u in self._units)):
            found -= reduced
        if not self._whole:
            return bytes(len(kinds))
        of_whole = partial(_only_whole, self._parameters)
        by_rank = [of_whole(status.kinds) for status in statuses]
        agreed = agree_on_used(self._parameters, of_whole(own), by_rank, weights)
        self._reduce_others(agreed, weights)
        return agreed

    @contextmanager
    def _guarded(self, units: list[Unit]) -> Iterator[None]:
        collectives.current_mesh(self._context.comm, self._context.device)
        try:
            with whole_values.applied(self._before_gathering_number, self._reduce_whole):
                yield
        except BaseException as error:
            if _MIXED_TENSORS in str(error):
                error.add_note(_MIXED_TENSORS_ADVICE)
            self._reset(units)
            raise

    def _reset(self, units: list[Unit] | None = None) -> None:
        for unit in self._units if units is None else units:
            unit.reset()
        self._awaited, self._had_no_gradient, self._used_directly = set(), set(), set()

    def _wait_for_others(self, units: list[Unit], ends_call: bool) -> None:
        for unit in units:
            unit.module.reshard()
        comm = self._context.comm
        gathers = {unit.gather_action: unit.help_gather for unit in units}
        self._lockstep.wait_for_others(gathers, ends_call)
        collectives.wait_for_device(comm, self._context.device)

    def _refuse_equal_shards(self) -> None:
        """On the CPU, a random initialiser gives every rank the same rows."""
        own = {
            (unit.gather_action, name): values
            for unit in self._units
            if not unit.is_prepared
            for name, values in unit.sample().items()
            if values != unit.first_values[name] and len(set(values)) > 2
        }
        first, second, *_ = self._context.comm.all_gather_object(own)
        if equal := [key[1] for key, values in first.items() if values == second.get(key)]:
            raise ArgumentError(
                f"`{equal[0]}` was initialised after it had been sharded, which has given each "
                "worker the same rows. Initialise it in model_creator, or in reset_parameters."
            )


def _with_gradient(gradient: Tensor) -> Tensor:
    """A stand-in for a parameter, which takes no memory."""
    owner = gradient.detach()
    owner.grad = gradient
    return owner


def _only_whole(parameters: Sequence[Tensor], kinds: bytes) -> bytes:
    return bytes(
        UNUSED if is_sharded(p) else kind for p, kind in zip(parameters, kinds, strict=True)
    )
