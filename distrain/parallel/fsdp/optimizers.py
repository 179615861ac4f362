"""Which optimizers can train shards, and a step on the local rows for those that allow it."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from distrain.distributed.communicator import Communicator, is_link_failure
from distrain.distributed.rng import globals_preserved, seed_globals
from distrain.distributed.shards import is_cut_by_rows, is_sharded, local, rows_of, sharded_like
from distrain.errors import ArgumentError
from distrain.fast_paths.hooks import has_users_step_hooks
from distrain.optimizers import is_zero_redundancy, needs_closure, parameters_of

# Exactly these, which update each element from that element's gradient and state alone.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.ASGD, optim.Rprop),
)
_NUM_TRIAL_STEPS, _TRIAL_SIZE = 2, 7


@contextmanager
def on_local_rows(optimizer: Optimizer) -> Iterator[None]:
    """In the block an elementwise optimizer holds plain tensors, in the memory of the shards.

    It then needs no DTensor rule for a fused kernel, and may mix shards with whole parameters.
    """
    if type(optimizer) not in _ELEMENTWISE or has_users_step_hooks(optimizer):
        yield
        return
    groups, state = optimizer.param_groups, optimizer.state
    lists = [group["params"] for group in groups]
    rows = {p: _rows_with_gradient(p) for found in lists for p in found if p.grad is not None}
    given = {p: {name: local(value) for name, value in state.get(p, {}).items()} for p in rows}
    optimizer.state = defaultdict(dict, {rows[p]: dict(given[p]) for p in rows})
    for group in groups:
        group["params"] = [rows[p] for p in group["params"] if p in rows]
    try:
        yield
    finally:
        for group, found in zip(groups, lists, strict=True):
            group["params"] = found
        stepped, optimizer.state = optimizer.state, state
        for parameter, own in rows.items():
            for name, value in stepped[own].items():
                if value is not given[parameter].get(name):
                    is_moment = isinstance(value, Tensor) and value.ndim and own is not parameter
                    state[parameter][name] = sharded_like(parameter, value) if is_moment else value


def check_optimizer(comm: Communicator, optimizer: Optimizer) -> None:
    """Try a copy on small parameters, both whole and sharded, and refuse it if they differ."""
    if type(optimizer) in _ELEMENTWISE:
        return
    if needs_closure(optimizer):
        raise _refusal(optimizer, "its step needs a closure")
    if is_zero_redundancy(optimizer):
        raise _refusal(optimizer, "it shards its state in its own way")
    try:
        expected = _trial(optimizer, is_whole=True)
    except Exception:  # it cannot be copied, or needs more than gradients: its real step will tell
        expected = None
    if any(comm.all_gather_object(expected is None)) or expected is None:
        return
    try:
        found = _trial(optimizer, is_whole=False)
    except Exception as error:
        if is_link_failure(error):
            raise
        raise _refusal(optimizer, str(error).partition("\n")[0].rstrip(".")) from error
    if not all(comm.all_gather_object(all(map(_is_close, found, expected)))):
        raise _refusal(optimizer, "it updates shards otherwise than whole weights")


def _trial(optimizer: Optimizer, is_whole: bool) -> list[Tensor]:
    """By how much a few steps move small weights that stand in for the optimizer's own."""
    generator, memo = torch.Generator().manual_seed(0), dict[int, Any]()

    def small(parameter: Any) -> Tensor:
        shape = torch.Size(min(size, _TRIAL_SIZE) for size in parameter.shape)
        values = torch.randn(shape, generator=generator, device="cpu").to(local(parameter))
        if is_whole or not is_sharded(parameter):
            return values
        outline = sharded_like(parameter, values[:0], shape)
        return sharded_like(parameter, _own_rows(outline, values).clone(), shape)

    originals = parameters_of([optimizer])
    memo |= {id(p): nn.Parameter(small(p)) for p in originals}
    memo[id(optimizer.state)] = defaultdict(dict)
    trial = object.__new__(type(optimizer))
    memo[id(optimizer)] = trial
    # A scheduler's wrapper of `step` would step the original, and hooks would count these steps.
    own = {name: value for name, value in vars(optimizer).items() if name != "step"}
    own |= {name: {} for name in own if name.endswith("_hooks")}
    vars(trial).update(copy.deepcopy(own, memo))
    starts = [memo[id(p)].detach().clone() for p in originals]
    with globals_preserved(local(originals[0]).device):
        seed_globals(0, local(originals[0]).device)
        for _ in range(_NUM_TRIAL_STEPS):
            for parameter in originals:
                memo[id(parameter)].grad = small(parameter)
            trial.step()
    for parameter, state in trial.state.items():
        for name, value in state.items() if isinstance(state, dict) else ():
            if is_sharded(value) and not _can_be_saved(value, parameter):
                raise ValueError(f"{name} is not laid out like its parameter, and cannot be saved")
    return [memo[id(p)].detach() - start for p, start in zip(originals, starts, strict=True)]


def _can_be_saved(value: Any, parameter: Tensor) -> bool:
    if not value.ndim:
        return bool(value.placements[0].is_replicate())
    return value.shape == parameter.shape and is_cut_by_rows(value)


def _is_close(found: Tensor, expected: Tensor) -> bool:
    """Loosely, since some optimizers, such as Muon, work in bfloat16."""
    allowed = 0.1 * expected.abs().max() + 8 * torch.finfo(expected.dtype).eps
    return not ((local(found) - _own_rows(found, expected)).abs() > allowed).any()


def _own_rows(sharded: Tensor, whole: Tensor) -> Tensor:
    if not is_sharded(sharded):
        return whole
    rows = rows_of(sharded)
    return whole[rows.start : rows.stop]


def _rows_with_gradient(parameter: Tensor) -> Tensor:
    if not is_sharded(parameter):
        return parameter
    rows = local(parameter).detach()
    rows.grad = local(parameter.grad)
    return rows


def _refusal(optimizer: Optimizer, reason: str) -> ArgumentError:
    return ArgumentError(
        f"{type(optimizer).__name__} cannot train a sharded model: {reason}. Take an optimizer "
        'such as AdamW or SGD, or strategy="replicated".'
    )
