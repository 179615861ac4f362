"""The interface between the training loop and a way of spreading models over the ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distrain.checkpoint.format import RANK_STATES, State
from distrain.checkpoint.outline import Path
from distrain.checkpoint.snapshot import device_view
from distrain.context import WorkerContext
from distrain.parallel import blocks, cross_rank, meta_init
from distrain.parallel.buffers import Buffers
from distrain.parallel.resharding import Owners, Take, for_this_worker


class StepInfo(NamedTuple):
    """What a strategy knows of a step before its forward pass."""

    step: int  # the ranks must agree on it
    num_samples: int = 1  # on this rank, and the default weight of its gradients
    expected_count: int = 1  # the samples of all ranks in the update, going by the position
    first_rank: int = 0  # whose buffers all ranks take
    is_batch: bool = False  # and not the time between two
    is_micro_batch: bool = False


class UpcomingReduction(NamedTuple):
    """The arguments of the ``all_reduce_gradients`` that will follow a local backward pass."""

    num_items: float
    is_sum: bool
    gradient_of: Callable[[Tensor], Tensor | None]  # what a parameter's ``.grad`` will then be


class ShardStatus(NamedTuple):
    """What one rank has of a sharded model, after a failure."""

    num_shards: int
    version: tuple[int, int]  # the steps done, and the updates made in an open one
    is_in_doubt: bool = False  # whether it can still make an update that others may have made
    can_go_back: bool = False  # whether it failed between two updates, and has an earlier state


class Strategy:
    """Owns all that differs between one device, replicas and shards.

    The defaults suit a rank that holds whole models and syncs nothing. The calls come in this
    order: ``setup_model``, the optimizer's creator, the operator's ``setup``, ``connect``.
    """

    name: str  # the profile's `gradient_sync`
    is_syncing = False  # whether gradients and buffers are being synced between ranks
    leaves_cycles = False  # whether only the garbage collector frees a model that it has set up
    is_default_step = False  # see `training`
    has_used_gradient_views = False
    has_overlapped = False  # whether, in the latest call, a reduction began during backward
    has_run_ahead = False  # whether an update was queued before its reduction had been read

    def __init__(self, context: WorkerContext) -> None:
        self._context = context

    @property
    def replica_ranks(self) -> Sequence[int]:
        """The ranks that hold the same model and optimizer state as this one, itself included."""
        return range(self._context.comm.size)

    def check_models(self, models: Sequence[nn.Module]) -> None:
        """Raise if what the creator has returned cannot be set up."""
        blocks.check_block_classes(models, self._context.settings.block_classes)

    def setup_model(self, model: nn.Module, broadcast: bool = True) -> Any:
        """Place, broadcast and compile a model. Return what the operator should call.

        Without ``broadcast`` it runs no collective, since in a recovery only some ranks call it.
        """
        settings = self._context.settings
        chosen = settings.block_classes
        found = (
            blocks.find_blocks(model, chosen) if settings.activation_checkpointing or chosen else {}
        )
        if meta_init.has_meta_tensors(model):
            meta_init.initialize(model, chosen, self._context.device)
        has_several_gpus = (settings.num_gpus_per_worker or 0) > 1
        if not (has_several_gpus and any(parameter.is_cuda for parameter in model.parameters())):
            model.to(self._context.device)
        if any(parameter.requires_grad for parameter in model.parameters()):
            model.train()  # pretrained models often arrive in eval mode
        broadcast &= bool((settings.ddp_args or {}).get("init_sync", True))
        # The common seed is not enough, since a creator may have a generator of its own.
        for tensor in (*model.parameters(), *model.buffers()) if broadcast else ():
            if not nn.parameter.is_lazy(tensor) and not tensor.is_sparse:
                self._context.comm.broadcast(tensor, source=self.replica_ranks[0])
        compiles_blocks = bool(settings.compile and chosen and found)
        blocks.wrap_blocks(model, found, settings.activation_checkpointing, compiles_blocks)
        return torch.compile(model) if settings.compile and not compiles_blocks else model

    def check_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        """Raise if one cannot train the models as they are spread. Collective."""

    def connect(
        self, models: Sequence[nn.Module], extra: Sequence[Tensor], buffers: Buffers
    ) -> "Strategy":
        """Start syncing the models and ``extra`` parameters. Return self, or a fallback."""
        return self

    def disconnect(self) -> None:
        """Stop syncing, and drop every reference to the process group."""

    @contextmanager
    def training(self, is_default_step: bool) -> Iterator[None]:
        """Wraps a call of ``train``. A default step runs forward and backward once a batch."""
        self.is_default_step = is_default_step
        try:
            yield
        finally:
            self.is_default_step = False

    def running_models(self, models: Sequence[nn.Module]) -> AbstractContextManager[None]:
        """Wraps the user's code outside ``train``, in which each rank may run forward at will."""
        return nullcontext()

    def end_batches(self, models: Sequence[nn.Module]) -> None:
        """In ``running_models``: this rank has run out of batches, and others may have more."""

    def set_step(self, info: StepInfo) -> None:
        """Called before each batch."""

    def weigh(self, count: float, is_sum: bool) -> None:
        """Say what the losses are over that an operator backpropagates by itself in this batch."""

    def balance(self, loss: Tensor, count: float, is_sum: bool) -> tuple[Tensor, float]:
        """If backward mixes the ranks, move their differences in weight from count to loss."""
        return loss, count

    def backward(self, loss: Tensor, count: float, is_sum: bool) -> None:
        """Leave in ``.grad`` the sum over the ranks, or their mean weighted by ``count``."""
        loss.backward()

    def backward_to_accumulate(
        self, loss: Tensor, count: float, is_sum: bool, upcoming: UpcomingReduction | None
    ) -> None:
        """For a step of several batches. The ``upcoming`` reduction of its last one may begin."""
        loss.backward()

    def may_accumulate_in_place(self) -> bool:
        """Whether a step's backward passes may add up in ``.grad``, each with its own weight."""
        return self.is_default_step

    def accumulation_count(self, count: float) -> float:
        """How many items the gradients of a batch to be accumulated are a mean over."""
        return count

    def no_sync(self) -> AbstractContextManager[None]:
        """Backward passes in this context leave their gradients local, as in DDP."""
        return nullcontext()

    def all_reduce_gradients(
        self, parameters: Sequence[Tensor], count: float, is_sum: bool
    ) -> None:
        """Sync gradients that have been accumulated."""

    def sync_changed_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Sync those gradients that no backward pass made, or that have changed since."""

    def global_closure(self, closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
        """One with the same loss and gradients on all ranks, so that all search alike."""
        return closure

    def all_gather(self, tensor: Tensor, is_dummy: bool) -> Tensor:
        """Join the ranks' rows, with gradients for a mean over the ranks."""
        comm = self._context.comm
        if comm.size == 1:
            return tensor
        return cross_rank.all_gather_rows(comm, tensor, is_dummy, lambda: 1.0)

    def gradient_views(self, only_reads: Callable[[], bool]) -> AbstractContextManager[None]:
        """In this context ``.grad`` may alias the memory in which the ranks have summed it."""
        return nullcontext()

    def failure_flag(self) -> Tensor | None:
        """If the host has not seen the reduction finish: a device tensor that is 1 if it fails."""
        return None

    def wait_for_reduction(self) -> None:
        """For an update that cannot take the ``failure_flag``: wait, and raise on a failure."""

    def confirm_reduction(self) -> None:
        """As ``wait_for_reduction``, but all ranks call it, and take in the step's metrics."""

    def any_shard(self, flag: bool | Tensor) -> bool:
        """Whether it holds for any part of the gradients, given that it does for this rank's."""
        return bool(flag)

    def local_parameters(self, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        """Plain tensors whose ``.grad`` is this rank's part of the gradients."""
        return parameters

    def agree_on_update(self, optimizers: Sequence[Optimizer] | None) -> None:
        """Return once all ranks have their gradients, if they cannot catch up from each other.

        A rank that loses contact here keeps those of ``optimizers``, in case others have gone on.
        """

    def take_doubtful_update(self) -> Sequence[Optimizer]:
        """Put those gradients back, and return the optimizers that are to step."""
        return ()

    def needing_agreement(self, held: Sequence[Optimizer]) -> Sequence[Optimizer]:
        """Those of an operator's own optimizers that need ``agree_on_update``. Collective."""
        return ()

    def updating(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        """Wraps an ``optimizer.step()`` of distrain's own."""
        return nullcontext()

    def gradient_norm(self, gradients: Sequence[Tensor]) -> Tensor:
        return torch.nn.utils.get_total_norm(gradients)

    def clip_grad_norm(self, parameters: Sequence[Tensor], max_norm: float) -> None:
        torch.nn.utils.clip_grad_norm_(parameters, max_norm)

    def broadcast_buffers(self, source: int) -> None:
        """Take the buffers of rank ``source``."""

    def end_step(self, next_step: int) -> bool:
        """Called after each commit. Return whether ``find_drift`` is due."""
        return False

    def end_call(self) -> None:
        """Raise unless all collectives of a call of ``train`` have finished."""

    def find_drift(self, step: int, ends_call: bool = False) -> str | None:
        """Check that the ranks are in step. If their weights differ, return a message on all."""
        return None

    def model_state(self, model: nn.Module) -> dict[str, Any]:
        return model.state_dict()

    def export_state(self, state: State) -> State:
        """Add what a load on other workers must know."""
        return state

    def import_state(self, state: State, take: Take, owners: Owners) -> tuple[State, Take]:
        """The part of a state that this rank loads, and how a load is to take from that."""
        if RANK_STATES not in state:
            return state, take
        return for_this_worker(state, take, None, ()), device_view  # a folder is read only now

    def unchanged_everywhere(self, names: list[str]) -> list[str]:
        """Those of this rank's unchanged weights of which no other rank has changed a part."""
        return names

    def shard_status(self, version: tuple[int, int], can_go_back: bool) -> ShardStatus | None:
        """None if any survivor has the whole model."""
        return None

    def restore_from_peers(
        self, outlines: list[State], rows: Mapping[Path, Tensor] | None, holders: set[int]
    ) -> list[State]:
        """Fill the gaps in these states from this rank's ``rows``, or a holder's. Collective."""
        return outlines


class SingleDeviceStrategy(Strategy):
    """For one worker, and for ``wrap_ddp=False``, where the operator does its own syncing."""

    name = "none"
