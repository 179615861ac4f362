"""Train a few steps on one worker, and have two workers follow them with the same samples."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from distrain.check import rows, validation
from distrain.check.job import Job, Run
from distrain.check.noise import HALF
from distrain.check.probe import Facts
from distrain.check.quiet import FollowedStep, Follower, Gap, Leader, Quiet, Seen, Source
from distrain.check.report import Broken, Cause, NotRun, Promise, headline
from distrain.check.scores import Scores, is_close, scores_in, unequal_scores
from distrain.check.validation import Scored
from distrain.check.variables import Variables, differing
from distrain.config import Config
from distrain.errors import DistrainError
from distrain.settings import Creator

WORKERS = Promise("workers", "Two workers give what one gives")

_NUM_UPDATES, _MAX_STEPS, _MIN_BATCH_SIZE = 3, 24, 4
_LARGE_STEP_BYTES = 2**27  # a model with more gradients and weights gets only two updates


class _Limits(NamedTuple):
    """For a gradient's error, relative to its size."""

    rounding: float  # up to here it is no finding
    certain: float  # from here it needs no control
    jitter: float  # of the weights in a control: far above rounding, and far below a fault
    weights: float  # a weight's own rounding, relative to its size


_FULL, _HALF = _Limits(1e-4, 0.1, 1e-5, 1e-6), _Limits(0.1, 0.5, 2**-7, 1e-2)
_SMALL = 0.03  # a gradient below this part of the model's typical one may be all rounding
_MAX_WIDENED = 2**30  # weights. Twice the memory of more could be more than the host has.
_UPDATE_ROUNDING = 0.05  # as of an optimizer that orthogonalises in bf16


@dataclass
class _Trace:
    """What a run has shown. The lists are by step, and then by rank."""

    sizes: dict[str, float]  # of the weights at the start
    seen: list[list[Seen]] = field(default_factory=list)
    losses: list[list[Scores]] = field(default_factory=list)
    followed: list[list[FollowedStep]] = field(default_factory=list)
    variables: list[list[Variables]] = field(default_factory=list)  # before each step
    scored: list[Scored] = field(default_factory=list)

    @property
    def is_half(self) -> bool:
        return any(own.is_half for ranks in self.seen for own in ranks)

    @property
    def has_drawn(self) -> bool:
        return any(own.has_drawn for ranks in self.seen for own in ranks)


class _Difference(NamedTuple):
    part: str  # "samples", "options", "gradients", "buffers", "weights" or "scores"
    step: int  # from 0
    name: str
    text: str
    is_certain: bool = True


class Comparison:
    """Owns one worker's steps, which lie in ``folder``, and the keywords of the runs."""

    def __init__(self, job: Job, facts: Sequence[Facts], folder: Path) -> None:
        self._job, self._facts, self._folder = job, facts[0], folder
        is_random = any(own.is_random for own in facts)
        self._source = Source.CROPPED if is_random else Source.OWN
        # Clipping would hide a gradient's scale, and mixed precision a few percent of error.
        self._keywords: dict[str, Any] = {"clip_grad_norm": None, "micro_batch_size": None}
        self._keywords |= {"fast_paths": False, "compile": False, "deterministic": False}
        self._precision: dict[str, Any] = {"precision": "fp32", "use_fp16": False}
        if not job.settings.is_registered:
            self._precision["model_creator"] = partial(_in_fp32, job.settings.model_creator)
        if sharding := job.settings.fsdp_args:
            self._precision["fsdp_args"] = {k: v for k, v in sharding.items() if k != "mp_policy"}
        self._is_in_eval = False
        self._led: _Trace | None = None
        self._shown: list[tuple[int, dict[str, Any]]] = []  # each step's samples and options

    @contextmanager
    def leading(self) -> Iterator[tuple[Run, list[Scored]]]:
        """Take one worker's steps. It stays for the block, which may add scores to compare."""
        with ExitStack() as stack:
            try:
                run = self._lead_in(stack)
            except DistrainError:  # the block can do without the steps
                run = stack.enter_context(self._job.start(1))
                run.attach(Quiet)
            yield run, self._led.scored if self._led else []

    def run(self, is_repeatable: bool) -> str:
        if self._facts.is_from_ray:
            raise NotRun("With Ray Data, the batches depend on the number of workers.")
        while True:
            followed = self._both()
            if (difference := self._difference(followed)) is None:
                return self._summary(followed)
            if not is_repeatable:
                raise NotRun(f"{difference.text} But two runs with one seed do not agree either.")
            if not self._rules_out_more(difference, followed):
                break
        noise = []
        for sign in (1, -1):  # one of the two takes a ReLU or a router over each near tie
            if not difference.is_certain:
                noise.append(self._follow(Source.CUT, 1, jitter=sign * self._limits.jitter))
                if (difference := self._difference(followed, noise)) is None:
                    return self._summary(followed)
        raise Broken(difference.text, self._cause(difference, followed, noise))

    def _both(self) -> _Trace:
        """The two workers' run, after the one worker's if that is still to come."""
        try:
            if self._led is None:
                with ExitStack() as stack:
                    self._lead_in(stack)
            return self._follow(self._source)
        except DistrainError as error:
            raise self._judged(error) from None

    def _rules_out_more(self, difference: _Difference, followed: _Trace) -> bool:
        """If something that is no fault may explain it, set up another try without that."""
        if self._facts.batch_size is None and self._facts.num_optimizers > 1:
            raise NotRun(
                "Its batches stay whole, so one worker must accumulate two. With several "
                "optimizers that changes the order of the updates."
            )
        if followed.has_drawn and difference.part not in _BY_PART:
            if self._is_in_eval:
                raise NotRun("The step draws random numbers that cannot be held constant.")
            self._is_in_eval, self._led = True, None
            return True
        if self._facts.is_presplit and self._source is Source.OWN:  # its samples may be others
            self._source = Source.CROPPED
            return True
        return False

    def _lead_in(self, stack: ExitStack) -> Run:
        """In fp32 if the job can run so. The worker lasts as long as ``stack``."""
        try:
            with ExitStack() as own:
                run = own.enter_context(self._start(1))
                self._led = self._lead(run)
                stack.push(own.pop_all())
                return run
        except DistrainError:
            if not self._precision:
                raise
        self._precision = {}
        return self._lead_in(stack)

    @property
    def _limits(self) -> _Limits:
        return _HALF if self._led is not None and self._led.is_half else _FULL

    @contextmanager
    def _start(self, num_workers: int) -> Iterator[Run]:
        """One worker gets no more samples than it was meant to hold, and two get half each."""
        job, given = self._job, self._facts.batch_size
        if given is not None:
            size = max(min(given, job.settings.micro_batch_size or given), _MIN_BATCH_SIZE)
            sizing = job.with_batch_size(-(-size // 2) * 2 // num_workers, num_workers, given)
        else:  # whole batches go to the workers in turn, which is what accumulation does on one
            sizing = job.with_whole_batches(num_workers)
        with job.start(num_workers, **self._keywords | self._precision | sizing) as run:
            yield run

    def _lead(self, run: Run) -> _Trace:
        run.attach(Leader, self._is_in_eval)
        trace, self._shown, num_updates = _Trace(_sizes(run)), [], 0
        while num_updates < _NUM_UPDATES and len(self._shown) < _MAX_STEPS:
            _step(run, trace)
            step, path = run.ask(Leader.end_step)[0], self._folder / f"{len(self._shown)}.pt"
            try:
                torch.save(step, path)
            except (OSError, RuntimeError) as error:
                raise NotRun(f"A step cannot be written to {path}. Set TMPDIR. {error}") from None
            self._shown.append((sum(size for _, size in step.batches), step.options))
            num_updates += bool(step.gradients or step.weights)
            if num_updates > 1 and path.stat().st_size > _LARGE_STEP_BYTES:
                break
        return trace

    def _follow(
        self,
        source: Source,
        num_workers: int = 2,
        *,
        jitter: float = 0,
        is_alone: bool = False,
        shared: Sequence[str] = (),  # variables that get one worker's values before each step
    ) -> _Trace:
        assert self._led is not None
        with self._start(num_workers) as run:
            run.attach(Follower, self._is_in_eval, source, jitter)
            if is_alone:
                run.trainer.apply_all_operators(_pretend_to_be_alone)
            trace = _Trace(_sizes(run))
            for index in range(len(self._shown)):
                led = torch.load(self._folder / f"{index}.pt", weights_only=False, mmap=True)
                run.ask(Follower.begin_step, led)
                given = {k: v for k, v in self._led.variables[index][0].items() if k in shared}
                if given:
                    run.ask(Follower.set_variables, [given] * num_workers)
                _step(run, trace)
                trace.followed.append(run.ask(Follower.end_step))
            if not (jitter or self._facts.is_presplit):
                trace.scored = [validation.score(run, s.data, s.info) for s in self._led.scored]
            return trace

    def _judged(self, error: DistrainError) -> Exception:
        """An error is the user's only if two workers also meet it with nothing changed."""
        if self._job.num_workers == 1 and not self._job.is_lack_of_hardware(error):
            try:
                with self._job.start(2, **self._job.with_even_batch()) as run:
                    for _ in range(_NUM_UPDATES):
                        run.step()
                    run.validate_briefly()
            except DistrainError as plain:
                return self._job.judged("On two workers", plain)
        return NotRun(f"The same samples cannot be given to one and to two. {headline(error)}")

    def _summary(self, followed: _Trace) -> str:
        if not any(gap.size for ranks in followed.followed for gap in _compared(ranks[0])):
            raise NotRun("No step has had a finite gradient other than 0.")
        parts = "gradients, weights and scores" if followed.scored else "gradients and weights"
        notes = [" in half precision"] * followed.is_half + [", in eval mode"] * self._is_in_eval
        notes += [", on one worker's batches"] * (self._source is not Source.OWN)
        return f"{parts} of {len(self._shown)} steps{''.join(notes)}"

    def _difference(self, followed: _Trace, noise: Sequence[_Trace] = ()) -> _Difference | None:
        assert self._led is not None
        for index, ranks in enumerate(followed.followed):
            (num_samples, options), start = self._shown[index], f"In step {index + 1},"
            if (own := sum(step.num_samples for step in ranks)) != num_samples:
                text = f"{start} one worker trains on {num_samples} samples, and two on {own}."
                return _Difference("samples", index, "", text)
            for name, value in options.items():
                if not math.isclose(
                    value, other := ranks[0].options.get(name, value), rel_tol=1e-4
                ):
                    text = f"{start} {name} is {value:.6g} on one worker, and {other:.6g} on two."
                    return _Difference("options", index, name, text)
            if found := self._in_gradients(index, followed, noise):
                return found
            for name, gap in _total(ranks, lambda step: step.weights).items():
                floor = self._limits.weights**2 * self._led.sizes.get(name, 0)
                if gap.error > _UPDATE_ROUNDING**2 * gap.size + floor:
                    part = "buffers" if name in ranks[0].buffers else "weights"
                    text = f"{start} the change to `{name}` differs by {_percent(gap)}."
                    return _Difference(part, index, name, text)
        for one, two in zip(self._led.scored, followed.scored, strict=False):
            for name in unequal_scores(one.scores, two.scores, followed.is_half):
                ours, theirs = one.scores[name], two.scores[name]
                text = f"`{name}` is {ours:.6g} on one worker, and {theirs:.6g} on two."
                return _Difference("scores", 0, name, text)
        return None

    def _in_gradients(
        self, index: int, followed: _Trace, noise: Sequence[_Trace]
    ) -> _Difference | None:
        gaps = _total(followed.followed[index], lambda step: step.gradients)
        controls = [_total(each.followed[index], lambda step: step.gradients) for each in noise]
        whole, limits = Gap.total(gaps.values()), self._limits
        for name, gap in gaps.items():
            size = gap.size + _SMALL**2 * whole.size * gap.numel / max(whole.numel, 1)
            moved = [_relative(control[name]) * gap.size for control in controls if name in control]
            if gap.error > max(limits.rounding**2 * size, 4 * max(moved, default=0)):
                text = f"In step {index + 1}, the gradient of `{name}` differs by {_percent(gap)}."
                is_certain = whole.error > limits.certain**2 * whole.size
                return _Difference("gradients", index, name, text, is_certain)
        return None

    def _cause(self, difference: _Difference, followed: _Trace, noise: Sequence[_Trace]) -> Cause:
        """Each experiment takes one suspect away. The cause is the one whose absence mends it."""
        assert self._led is not None
        led, index = self._led, difference.step

        def mends(source: Source, **changes: Any) -> bool:
            with suppress(DistrainError):
                found = self._difference(self._follow(source, **changes), noise)
                return found is None or found.step > index
            return False

        for name, size in led.sizes.items():
            if not math.isclose(size, followed.sizes.get(name, size), rel_tol=1e-5):
                return Cause(
                    f"`{name}` starts with other values on two workers.",
                    "Build the model without regard to the rank or the number of workers.",
                )
        if difference.part in _BY_PART:
            return _BY_PART[difference.part]
        ranks = followed.followed[index]
        shape = next((step.other_shape for step in ranks if step.other_shape), None)
        values = next((step.other_values for step in ranks if step.other_values), None)
        may_be_data = values if self._source is Source.OWN else shape
        if values and may_be_data and mends(Source.CUT):
            return rows.padding(shape) if shape else rows.collating(values)
        if self._job.settings.training_operator_cls and mends(self._source, is_alone=True):
            return Cause(
                "the operator's step uses self.world_size or self.world_rank. Told that it is "
                "alone, it agrees.",
                "Write the step as for one worker: distrain weighs and averages the gradients.",
            )
        if difference.part == "buffers":
            return Cause(
                f"`{difference.name}` follows each worker's own samples, and all then take worker "
                "0's.",
                "Update it from all samples, with self.all_gather or torch.distributed.all_reduce.",
            )
        if difference.part == "weights":
            return Cause(
                "the gradients agree, so the optimizer or the code after it depends on each "
                "worker's own samples or shard.",
                "Compute what the update needs from all workers' samples, and from whole tensors.",
            )
        suspects = _by_rank(followed.variables[0], followed.variables[index])
        if suspects and mends(self._source, shared=suspects):
            alone = (name for name in suspects[:-1] if mends(self._source, shared=[name]))
            return Cause(
                f"`{next(alone, suspects[-1])}` follows each worker's own samples, and later steps "
                "use it. Given one worker's value, the two agree.",
                "Update it from all samples, with self.all_gather or torch.distributed.all_reduce.",
            )
        return self._in_the_loss(index, followed)

    def _in_the_loss(self, index: int, followed: _Trace) -> Cause:
        assert self._led is not None
        led, is_half = self._led, followed.is_half
        whole = Gap.total(_total(followed.followed[index], lambda step: step.gradients).values())
        if not (math.isfinite(whole.error) and whole.own and whole.size):
            return Cause(
                "the loss or a gradient is not finite in one of the two runs, as when a worker's "
                "share has no labels and a mean divides by 0.",
                "Divide by count.clamp(min=1), and give that count to the trainer.",
            )
        in_parts = rows.joined(own.rows for own in followed.seen[index])
        if place := rows.first_mixing(led.seen[index][0].rows, in_parts, is_half):
            return Cause(
                f"{place} mixes the samples of a batch, and a worker has only its own.",
                "Look there for a mean, a softmax, a reshape or attention over the batch's "
                "dimension. If it is meant, join the workers' rows with self.all_gather.",
            )
        factor = math.sqrt(whole.own / whole.size)
        if math.isclose(whole.error, (factor - 1) ** 2 * whole.size, rel_tol=1e-3):
            return Cause(
                f"all gradients are {factor:.3g} times one worker's, so the loss is scaled by the "
                "batch's size or by the number of workers.",
                "Make it a plain mean or sum over the batch, and give a count only for a mean.",
            )
        if not _is_beyond(led.losses[index][0], followed.losses[index], is_half):
            return Cause(
                "the model's outputs agree, so the loss is no mean over the count by which the "
                "workers are weighed, or a gradient is changed before it is averaged.",
                "Give the true count, such as the tokens that are not padding. If the loss "
                "compares samples with each other, compute it on self.all_gather(outputs).",
            )
        return Cause(
            "the loss compares the samples of a batch with each other, as in-batch negatives do. "
            "The model's outputs agree, but no mean of the workers' losses gives one worker's.",
            "Compute it on self.all_gather(outputs), in an operator's train_batch.",
        )


_BY_PART = {
    "samples": Cause(
        "the loader splits, repeats or drops samples by itself.",
        "Return an ordinary loader over all the data, with config[BATCH_SIZE] as its batch_size.",
    ),
    "options": Cause(
        "it is computed from the number of workers, or from one worker's batch or len(loader).",
        "Size a schedule from updates_per_epoch, and scale by the global batch size.",
    ),
    "scores": Cause(
        "validation adds up the workers' results by itself, or uses only one worker's.",
        "Return each batch's plain value, or use metrics_creator: distrain joins the workers.",
    ),
}


def _in_fp32(creator: Creator, config: Config) -> Any:
    """Frozen weights too, which the trainer leaves in half precision."""
    created = creator(config)
    models = nn.ModuleList(created if isinstance(created, list | tuple) else [created])
    tensors = (*models.parameters(), *models.buffers())
    half = [t for t in tensors if t.dtype in HALF and type(t) in (torch.Tensor, nn.Parameter)]
    for tensor in half if sum(t.numel() for t in half) <= _MAX_WIDENED else ():
        tensor.data = tensor.data.float()
    return created


def _step(run: Run, trace: _Trace) -> None:
    trace.variables.append(run.ask(Quiet.variables))
    results = map(scores_in, run.step())
    trace.losses.append([{k: v for k, v in own.items() if "loss" in k} for own in results])
    trace.seen.append(run.ask(Quiet.seen))


def _sizes(run: Run) -> dict[str, float]:
    by_rank = run.ask(Quiet.sizes)
    return {
        name: sum(own[name][0] for own in by_rank) if is_sharded else size
        for name, (size, is_sharded) in by_rank[0].items()
    }


def _total(
    ranks: Sequence[FollowedStep], gaps_of: Callable[[FollowedStep], dict[str, Gap]]
) -> dict[str, Gap]:
    by_rank = list(map(gaps_of, ranks))
    names = dict.fromkeys(name for own in by_rank for name in own)
    return {name: Gap.total(own[name] for own in by_rank if name in own) for name in names}


def _compared(step: FollowedStep) -> list[Gap]:
    return [*step.gradients.values(), *([] if step.gradients else step.weights.values())]


def _relative(gap: Gap) -> float:
    return gap.error / gap.size if gap.size else 0.0


def _percent(gap: Gap) -> str:
    is_finite = gap.size and math.isfinite(gap.error)
    return f"{100 * math.sqrt(_relative(gap)):.3g}%" if is_finite else "all of it"


def _is_beyond(whole: Scores, by_rank: Sequence[Scores], is_half: bool) -> bool:
    """Whether a loss of all samples lies outside the range of the workers' losses."""
    for name, loss in whole.items():
        parts = [own[name] for own in by_rank if name in own]
        nearest = min(max(loss, min(parts, default=loss)), max(parts, default=loss))
        if not is_close(loss, nearest, is_half):
            return True
    return False


def _by_rank(at_start: Sequence[Variables], later: Sequence[Variables]) -> list[str]:
    """The variables that training has made differ between the workers."""
    before = differing(at_start[0], at_start[1])
    changed = [name for name in differing(later[0], later[1]) if name not in before]
    return [name for name in changed if later[0][name].owner != "data"]


def _pretend_to_be_alone(operator: Any) -> None:
    operator.world_size, operator.world_rank = 1, 0
