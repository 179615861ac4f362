"""What the surviving workers report after a failure, and pass on to a new process group."""

import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from distrain.config import Config
from distrain.engine.loaders import LoaderInfo
from distrain.engine.operator_devices import GpuPlaces, gpu_places
from distrain.engine.session import TrainingSession
from distrain.engine.snapshot import device_view, host_view, snapshot
from distrain.engine.state import State, parts_of, restore, with_parts
from distrain.engine.weights import plain_name
from distrain.metrics.reduction import Result
from distrain.metrics.step_log import Records

# Step, epoch, and updates in an uncommitted batch. The rank with the greatest is the leader.
RankProgress = tuple[int, int, int]


class ShardStatus(NamedTuple):
    """What one rank has of a sharded model."""

    num_shards: int
    version: tuple[int, int]  # see `TrainLoop.weights_version`
    is_in_doubt: bool = False  # whether it can still make an update that others may have made
    can_go_back: bool = False  # whether it failed between two updates, and has an earlier state


class WorkerStatus(NamedTuple):
    """How far one rank got before a failure, and the metrics that it holds of the failed call."""

    progress: RankProgress
    records: Records
    common_result: Result
    sole_optimizers: tuple[str, ...] = ()  # the classes of those whose state no other rank has
    shard: ShardStatus | None = None


@dataclass(frozen=True)
class RecoveryState:
    config: Config
    state: dict[str, Any]
    loader_info: LoaderInfo
    progress: RankProgress | None  # None if the last step was half applied, so the state is older
    weights_version: tuple[int, int] | None = None  # if so, the state is an outline without shards


@dataclass(frozen=True)
class OwnState:
    """What a survivor keeps. It never reads those pages of the leader's state, which is mapped."""

    operator: Any
    operator_gpus: GpuPlaces | None
    parts: dict[str, Any] = field(default_factory=dict)  # its optimizers, and what is held
    parameters: list[dict[str, Any]] = field(default_factory=list)  # of each model
    ema: Any = None

    @classmethod
    def of(cls, session: TrainingSession, keeps_weights: bool = False) -> "OwnState":
        """For a rank that is level with the leader. Without the weights, all moves to the host."""
        inventory = session.inventory
        parts = parts_of(session, [*inventory.optimizers, *inventory.held])
        live = session.operator.state_dict()
        operator, gpus = snapshot(live), gpu_places(live, session.context.device)
        ema = session.loop.ema and session.loop.ema.state_dict()
        if not keeps_weights:
            return cls(operator, gpus, host_view(parts), ema=host_view(ema))
        # Buffers come from the leader, since the failure may have come before their broadcast.
        parameters = list(map(_parameters, session.components.models))
        return cls(operator, gpus, device_view(parts), parameters, ema)


def restore_with(own: OwnState | None, session: TrainingSession, state: State) -> None:
    """Load the leader's state, except for what this rank has kept."""
    if own is None:
        restore(session, state)
        return
    state = with_parts(state, own.parts) | {"operator": own.operator, "operators": None}
    state["operator_gpus"] = own.operator_gpus
    state["by_rank"] = {
        name: [own.parts[name]] * session.context.comm.size if name in own.parts else entries
        for name, entries in state["by_rank"].items()
    }
    if own.parts:
        state["ema"] = own.ema
    state["models"] = list(map(copy.copy, state["models"]))
    for weights, parameters in zip(state["models"], own.parameters, strict=False):
        weights.update(parameters)
    restore(session, state, device_view if own.parts else snapshot)


def _parameters(model: nn.Module) -> dict[str, Any]:
    entries = model.state_dict(keep_vars=True).items()
    return {plain_name(name): p for name, p in entries if isinstance(p, nn.Parameter)}
