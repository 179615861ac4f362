"""Probes for runs that can agree only up to rounding, since their batches are cut differently.

Adam makes a whole update out of a gradient that is only rounding, so two such runs would part at
once. The follower therefore measures its gradients against the leader's, and then takes those. Each
step thus starts from the same weights, and its update can be compared too.
"""

import math
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from distrain.check import noise
from distrain.check.batches import cropped, cut, first_indices, is_random, named_parts, shapes_of
from distrain.check.probe import Probe, attached, wrap
from distrain.check.report import NotRun
from distrain.check.variables import differing
from distrain.config import Config
from distrain.containers import leaves
from distrain.data.batches import clone_batch
from distrain.data.loader import batch_size_of, is_indexed
from distrain.data.reader import LocalBatch, Position, clone_loader, length_of
from distrain.distributed.rng import derive, seed_globals
from distrain.distributed.shards import is_sharded, local, rows_of
from distrain.state.digest import content_digest
from distrain.worker import Worker

# For each module's inputs and output, in the order of the forward pass: a number for each sample.
Rows = dict[tuple[str, str], list[tuple[tuple[int, ...], float]]]


class Seen(NamedTuple):
    """What one rank's forward passes have shown since the last look."""

    rows: Rows
    is_half: bool
    has_drawn: bool  # random numbers that could not be held constant
    has_dropped: bool
    batch_norm: str | None  # a layer that has used its batch's statistics


class ValidationSet(NamedTuple):
    """Its first batches."""

    name: str | None
    indices: list[list[Any]] | None  # None if the same samples cannot be collated anew
    is_random: bool
    batches: list[tuple[Any, int]]  # each with its number of samples
    num_dropped: int


class Quiet(Probe):
    """Holds random draws and BatchNorm's statistics constant, and follows each sample's values."""

    def __init__(self, worker: Worker, is_in_eval: bool = False) -> None:
        super().__init__(worker)
        self._draws, self._rows = noise.ConstantDraws(), Rows()
        self._in_batch: set[tuple[str, str]] = set()
        self._batch_norm: str | None = None
        self._generators, self._seeded = self._held_generators(), _host_generators()
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        wrap(self.session.step, "running", self._quietly)
        wrap(self.session.step, "reseed", self._reseed)
        wrap(worker.context.comm, "begin_batch", self._fetching)
        for name, module in self.modules():
            if noise.is_batch_norm(module):
                noise.hold_statistics(module, lambda: self._draws.stops_dropout)
            if is_in_eval and not isinstance(module, nn.RNNBase):  # cuDNN's has no backward then
                self.session.models.always_in_eval.append(module)
            with suppress(RuntimeError):  # a scripted module takes no hooks
                module.register_forward_pre_hook(partial(self._on_call, name))
                module.register_forward_hook(partial(self._on_return, name))

    def seen(self) -> Seen:
        draws, before, self._generators = self._draws, self._generators, self._held_generators()
        has_drawn = draws.has_drawn or bool(differing(self._generators, before))
        seen = Seen(self._rows, draws.has_half, has_drawn, draws.has_dropped, self._batch_norm)
        self._rows, self._batch_norm, draws.has_drawn, draws.has_dropped = {}, None, False, False
        return seen

    def sizes(self) -> dict[str, tuple[float, bool]]:
        """Each weight's sum of squares on this rank, and whether it is only a shard's."""
        weights = self.weights().items()
        return {name: (_squares(_dense(local(t))), is_sharded(t)) for name, t in weights}

    def batch_size(self) -> int | None:
        return batch_size_of(self.session.training.loader)

    def validation_sets(self, num_batches: int) -> list[ValidationSet]:
        found, seed = [], self.session.step.seed
        for name, distributed in self.session.validation.items():
            loader = distributed.loader
            read = islice(distributed.read(seed, Position()), num_batches)
            batches = [(clone_batch(batch.data), batch.num_samples) for batch in read]
            is_drawn, indices = is_random(loader, seed), first_indices(loader, seed, num_batches)
            found.append(ValidationSet(name, indices, is_drawn, batches, _num_dropped(loader)))
        return found

    def shapes_in(self, data: Callable[[Config], Any]) -> list[dict[str, tuple[int, ...]]]:
        return [shapes_of(batch) for batch in data({})]

    @contextmanager
    def _quietly(self, running: Callable[..., Any], operator: Any, *methods: str) -> Iterator[None]:
        """Dropout and BatchNorm's batches belong to training. In validation they are a fault."""
        self._draws.is_on, self._draws.stops_dropout = False, "train_batch" in methods
        with self._draws, running(operator, *methods):
            yield

    def _fetching(self, begin_batch: Callable[[], None]) -> None:
        """Shuffling, augmentation and masking stay as they are."""
        self._draws.is_on &= not self._draws.stops_dropout
        begin_batch()

    def _reseed(self, _: Any, label: str, *path: int, **options: Any) -> None:
        """A batch begins. All ranks draw alike, so that a choice for a whole batch is the same."""
        step = self.session.step
        self._draws.is_on = label == "step" or not self._draws.stops_dropout
        seed_globals(derive(step.seed, "check", step.position.global_step), step.context.device)
        self._in_batch, self._seeded, self._draws.num_draws = set(), _host_generators(), 0

    def _on_call(self, name: str, module: nn.Module, inputs: Any) -> None:
        self._note((name, "input"), inputs)
        if noise.is_batch_norm(module) and (module.training or module.running_mean is None):
            self._batch_norm = self._batch_norm or name

    def _on_return(self, name: str, module: nn.Module, _: Any, output: Any) -> None:
        self._note((name, "output"), output)
        if any(module is model for model in self.session.components.models):
            self.look_for_draws()

    def look_for_draws(self) -> None:
        self._draws.has_drawn |= _host_generators() != self._seeded

    def _note(self, key: tuple[str, str], values: Any) -> None:
        size = self.session.step.batch.num_samples
        if key in self._in_batch or not size:
            return
        self._in_batch.add(key)
        tensors = (each for each in leaves(values) if type(each) is Tensor and not each.is_nested)
        if (rows := next((t for t in tensors if t.shape[:1] == (size,)), None)) is None:
            return
        with suppress(RuntimeError), torch.no_grad():  # as inside vmap, which hides the values
            sums = rows.detach().reshape(size, -1).abs().sum(1, dtype=torch.float32).tolist()
            self._rows.setdefault(key, []).extend((tuple(rows.shape[1:]), each) for each in sums)

    def _held_generators(self) -> dict[str, Any]:
        held = self.variables().items()
        return {name: each for name, each in held if each.is_generator and each.owner != "data"}


def _num_dropped(loader: Any) -> int:
    size = batch_size_of(loader)
    if not (size and is_indexed(loader) and loader.batch_sampler.drop_last):
        return 0
    return (length_of(loader.batch_sampler.sampler) or 0) % size


def validation_loader(name: str | None, indices: list[list[Any]], config: Config) -> Any:
    """One of data_creator's, with just these batches. It is the ``data`` of ``validate``."""
    loader = attached().session.loaders.validation[name]
    flat = [index for batch in indices for index in batch]
    return clone_loader(loader, batch_sampler=indices, sampler=flat)


@dataclass
class LedStep:
    """One worker's step, in full."""

    batches: list[tuple[Any, int]] = field(default_factory=list)
    gradients: list[dict[str, Tensor]] = field(default_factory=list)  # for each update
    options: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)  # those that it has changed


class Leader(Quiet):
    def __init__(self, worker: Worker, is_in_eval: bool = False) -> None:
        super().__init__(worker, is_in_eval)
        self._step, self._checksums = LedStep(), self.checksums()

    def on_batch(self, batch: LocalBatch) -> LocalBatch:
        self._step.batches.append((clone_batch(batch.data), batch.num_samples))
        return batch

    def on_update(self, parameters: dict[str, Tensor], options: dict[str, Any]) -> None:
        self.look_for_draws()
        found = ((name, p.grad) for name, p in reversed(parameters.items()))
        self._step.gradients.append({name: _copy(g) for name, g in found if g is not None})
        self._step.options = options | self._step.options

    def end_step(self) -> LedStep:
        step, self._step = self._step, LedStep()
        before, self._checksums = self._checksums, self.checksums()
        # InstanceNorm's running statistics are each worker's own, as BatchNorm's are.
        own = {b for _, m in self.modules() if _has_own_statistics(m) for b in m.buffers()}
        for name, tensor in self.weights().items():
            if before.get(name) != self._checksums[name] and tensor not in own:
                step.weights[name] = _copy(tensor)
        return step


class Gap(NamedTuple):
    """Sums of squares over a tensor, which add up over the ranks."""

    error: float  # of the follower's minus the leader's
    size: float  # of the leader's gradient, or of its change to a weight
    own: float  # of the follower's
    numel: int

    @classmethod
    def total(cls, gaps: Iterable["Gap"]) -> "Gap":
        return cls(*map(sum, zip(cls(0, 0, 0, 0), *gaps, strict=True)))


@dataclass
class FollowedStep:
    """How one rank's step differs from the leader's."""

    gradients: dict[str, Gap] = field(default_factory=dict)
    weights: dict[str, Gap] = field(default_factory=dict)
    buffers: set[str] = field(default_factory=set)  # among those weights
    options: dict[str, Any] = field(default_factory=dict)
    num_samples: int = 0
    other_shape: str | None = None  # a part of a batch
    other_values: str | None = None


class Source(Enum):
    """What a follower trains on."""

    OWN = auto()
    CUT = auto()  # its rows of the leader's batches
    CROPPED = auto()  # the same, with only as much padding as its own have


class Follower(Quiet):
    """Measures each of its steps against the leader's."""

    def __init__(self, worker: Worker, is_in_eval: bool, source: Source, jitter: float) -> None:
        super().__init__(worker, is_in_eval)
        self._source, self._num_ranks = source, worker.context.comm.size
        self._led, self._step = LedStep(), FollowedStep()
        self._changes: dict[str, float] = {}
        self._num_batches = self._num_updates = 0
        for index, weight in enumerate(self.weights().values() if jitter else ()):
            if weight.is_floating_point() and type(weight) is nn.Parameter:
                signs = torch.randn(weight.shape, generator=torch.Generator().manual_seed(index))
                weight.detach().mul_(1 + jitter * signs.sign().to(weight.device))

    def begin_step(self, led: LedStep) -> None:
        self._led, self._step, self._num_batches, self._num_updates = led, FollowedStep(), 0, 0
        weights = self.weights()
        changed = (name for name in led.weights if name in weights)
        self._changes = {name: _gap(weights[name], led.weights[name]).error for name in changed}

    def on_batch(self, batch: LocalBatch) -> LocalBatch:
        number, self._num_batches = self._num_batches, self._num_batches + 1
        self._step.num_samples += (size := batch.num_samples)
        is_whole = self.batch_size() is None and self._num_ranks > 1
        number = number * self._num_ranks + self.rank if is_whole else number
        if not size or number >= len(self._led.batches):
            return batch
        data, total = self._led.batches[number]
        rows = slice(total - size, None) if self.rank else slice(size)
        if self._source is Source.OWN:
            with suppress(NotRun):  # which only leaves the cause less certain
                self._compare_batches(batch.data, cut(data, rows, total))
            return batch
        data = cut(data, rows, total) if size < total else data
        self._compare_batches(batch.data, data)
        if self._source is Source.CROPPED:
            data = cropped(data, shapes_of(batch.data))
        return batch._replace(data=clone_batch(data))

    def on_update(self, parameters: dict[str, Tensor], options: dict[str, Any]) -> None:
        self.look_for_draws()
        number, self._num_updates = self._num_updates, self._num_updates + 1
        led = self._led.gradients[number] if number < len(self._led.gradients) else {}
        self._step.options = options | self._step.options
        for name, parameter in reversed(parameters.items()):
            own, theirs = parameter.grad, led.get(name)
            if own is None and theirs is None:
                continue
            self._add(name, _gap(own, theirs, parameter))
            if own is not None and theirs is not None and own.is_sparse:
                parameter.grad = theirs.to(own.device, copy=True).to_sparse(own.sparse_dim())
            elif own is not None and theirs is not None:
                local(own).copy_(_rows_of(own, theirs))

    def end_step(self) -> FollowedStep:
        for missed in self._led.gradients[self._num_updates :]:
            for name, gradient in missed.items():
                self._add(name, _gap(torch.zeros(gradient.shape), gradient))
        weights, step = self.weights(), self._step
        for name, change in self._changes.items():
            step.weights[name] = _gap(weights[name], self._led.weights[name])._replace(size=change)
        step.buffers = {name for name in step.weights if type(weights[name]) is Tensor}
        self._led = LedStep()
        return step

    def _add(self, name: str, gap: Gap) -> None:
        gaps = self._step.gradients
        gaps[name] = Gap.total([gap, gaps[name]]) if name in gaps else gap

    def _compare_batches(self, own: Any, theirs: Any) -> None:
        step, shapes, parts = self._step, shapes_of(theirs), dict(named_parts(theirs))
        for name, shape in shapes_of(own).items():
            if shapes.get(name, shape) != shape:
                step.other_shape = step.other_shape or name
        for name, value in named_parts(own):
            if content_digest(value) != content_digest(parts.get(name)):
                step.other_values = step.other_values or name


def _gap(own: Tensor | None, theirs: Tensor | None, like: Any = None) -> Gap:
    """A gradient that is missing counts as 0."""
    like = own if own is not None else like
    if theirs is not None and theirs.shape != like.shape:
        return Gap(math.inf, _squares(_dense(theirs)), 0.0, theirs.numel())
    ours = _dense(local(like)) if own is not None else torch.zeros_like(_dense(local(like)))
    other = torch.zeros_like(ours) if theirs is None else _dense(_rows_of(like, theirs))
    gaps = []
    for mine, led in zip(_pieces(ours), _pieces(other.to(ours.device)), strict=True):
        gap = Gap(_squares(mine - led), _squares(led), _squares(mine), len(mine))
        gaps.append(gap if math.isfinite(gap.error) else _gap_of_non_finite(mine, led))
    return Gap.total(gaps)


def _gap_of_non_finite(mine: Tensor, led: Tensor) -> Gap:
    """Such values count for nothing if both have them in the same places, as a mask does."""
    is_alike = torch.equal(mine.isfinite(), led.isfinite())
    mine, led = (each.nan_to_num(0, 0, 0) for each in (mine, led))
    error = _squares(mine - led) if is_alike else math.inf
    return Gap(error, _squares(led), _squares(mine), len(mine))


def _rows_of(own: Tensor, whole: Tensor) -> Tensor:
    whole = whole.to_dense() if whole.is_sparse else whole
    if local(own).shape == whole.shape:
        return whole
    return whole[(rows := rows_of(own)).start : rows.stop]


def _dense(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().to_dense() if tensor.is_sparse else tensor.detach()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    """On the CPU they fit the cache, and need no fresh memory."""
    return tensor.reshape(-1).split(2**18 if tensor.is_cpu else 2**24)


def _squares(tensor: Tensor) -> float:
    """A gradient that has nearly vanished has no square in fp32."""
    parts = _pieces(tensor)
    if 1e-20 < (total := float(sum(part.square().sum() for part in parts))) < math.inf:
        return total
    return float(sum(part.double().square().sum() for part in parts if part.any()))


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _has_own_statistics(module: nn.Module) -> bool:
    is_tracked = getattr(module, "track_running_stats", False)
    return is_tracked and not isinstance(module, nn.SyncBatchNorm)


def _host_generators() -> int:
    return content_digest([np.random.get_state(), random.getstate()])
