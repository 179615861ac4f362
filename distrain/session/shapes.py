"""Find out which weights another value of a config key would give, and leave the run as it is."""

from typing import Any

from torch import Tensor, nn

from distrain.config import Key, changed_keys, overlapping, with_values
from distrain.session.live import LiveSession
from distrain.session.session import Session
from distrain.state.digest import digest


class _Built(Exception):
    """Ends a change of config once its session is built. It carries that session's shapes."""


def shapes_with(live: LiveSession, key: Key, value: Any) -> Any:
    """A number, which two values share if a run under one can go on under the other. Collective."""
    session, comm = live.session, live.context.comm
    is_float = isinstance(value, float)
    if not all(comm.all_gather_object(session.models.are_new)):
        # The creator would build over the live weights, so all that may be a size counts as one.
        is_size = not is_float and bool(overlapping([key], session.trackers["model"].reads))
        return digest(value) if is_size else None
    if not any(comm.all_gather_object(_may_shape(session, key, is_float))):
        return None

    def stop(built: Session) -> None:
        raise _Built(_shapes_of(built))

    try:
        live.patch(with_values(session.config, {key: value}), {key}, check=stop)
    except _Built as built:
        shapes = built.args[0]
    session.reconnect()
    return digest(repr(shapes))


def _may_shape(session: Session, key: Key, is_float: bool) -> bool:
    """Most searched keys are an optimizer's rates or a batch size, for which nothing is built."""
    roles = ["model", "operator"] + ["optimizer"] * (not is_float)
    reads = session.keys_read_by(*roles)
    loaders = session.loaders
    if loaders.registration or overlapping(changed_keys({}, loaders.written), reads):
        reads |= loaders.tracker.reads  # such as a vocabulary's size, which the model then reads
    return bool(overlapping([key], reads))


def _shapes_of(session: Session) -> list[Any]:
    """Those of the weights, and of the parameters for which each optimizer keeps its moments."""

    def shape(value: Any) -> Any:
        has_shape = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
        return tuple(value.shape) if has_shape else None

    weights = nn.ModuleList(session.components.models).state_dict()
    return [{name: shape(value) for name, value in weights.items()}] + [
        (type(item).__name__, [list(map(shape, group["params"])) for group in item.param_groups])
        for item in session.components.optimizers
    ]
