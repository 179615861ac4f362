"""Train a few steps on one worker, and have two workers follow them with the same samples."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from distrain.check import causes, validation
from distrain.check.differences import Difference, Trace, first_difference
from distrain.check.job import Job, Run
from distrain.check.noise import HALF
from distrain.check.probe import Facts
from distrain.check.quiet import FollowedStep, Follower, Gap, Leader, Quiet, Source
from distrain.check.report import Broken, Cause, NotRun, Promise, headline
from distrain.check.scores import scores_in
from distrain.check.validation import Scored
from distrain.config import Config
from distrain.errors import DistrainError
from distrain.settings import Creator

WORKERS = Promise("workers", "Two workers give what one gives")

_NUM_UPDATES, _MAX_STEPS, _MIN_BATCH_SIZE = 3, 24, 4
_LARGE_STEP_BYTES = 2**27  # a model with more gradients and weights gets only two updates
_MAX_WIDENED = 2**30  # weights. Twice the memory of more could be more than the host has.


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
        self._led: Trace | None = None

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
            led, followed = self._both()
            if (difference := first_difference(led, followed)) is None:
                return self._summary(followed)
            if not is_repeatable:
                raise NotRun(f"{difference.text} But two runs with one seed do not agree either.")
            if not self._rules_out_more(difference, followed):
                break
        noise = []
        for sign in (1, -1):  # one of the two takes a ReLU or a router over each near tie
            if not difference.is_certain:
                noise.append(self._follow(Source.CUT, 1, jitter=sign * led.limits.jitter))
                if (difference := first_difference(led, followed, noise)) is None:
                    return self._summary(followed)
        raise Broken(difference.text, self._cause(difference, led, followed, noise))

    def _both(self) -> tuple[Trace, Trace]:
        """The one worker's run, which may still be to come, and the two workers'."""
        try:
            if self._led is None:
                with ExitStack() as stack:
                    self._lead_in(stack)
            assert self._led is not None
            return self._led, self._follow(self._source)
        except DistrainError as error:
            raise self._judged(error) from None

    def _rules_out_more(self, difference: Difference, followed: Trace) -> bool:
        """If something that is no fault may explain it, set up another try without that."""
        if self._facts.batch_size is None and self._facts.num_optimizers > 1:
            raise NotRun(
                "Its batches stay whole, so one worker must accumulate two. With several "
                "optimizers that changes the order of the updates."
            )
        if followed.has_drawn and difference.part not in causes.BY_PART:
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

    def _lead(self, run: Run) -> Trace:
        run.attach(Leader, self._is_in_eval)
        trace, num_updates = Trace(_sizes(run)), 0
        while num_updates < _NUM_UPDATES and len(trace.shown) < _MAX_STEPS:
            _step(run, trace)
            step, path = run.ask(Leader.end_step)[0], self._folder / f"{len(trace.shown)}.pt"
            try:
                torch.save(step, path)
            except (OSError, RuntimeError) as error:
                raise NotRun(f"A step cannot be written to {path}. Set TMPDIR. {error}") from None
            trace.shown.append((sum(size for _, size in step.batches), step.options))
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
    ) -> Trace:
        assert self._led is not None
        with self._start(num_workers) as run:
            run.attach(Follower, self._is_in_eval, source, jitter)
            if is_alone:
                run.trainer.apply_all_operators(_pretend_to_be_alone)
            trace = Trace(_sizes(run))
            for index in range(len(self._led.shown)):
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

    def _summary(self, followed: Trace) -> str:
        if not any(gap.size for ranks in followed.followed for gap in _compared(ranks[0])):
            raise NotRun("No step has had a finite gradient other than 0.")
        parts = "gradients, weights and scores" if followed.scored else "gradients and weights"
        notes = [" in half precision"] * followed.is_half + [", in eval mode"] * self._is_in_eval
        notes += [", on one worker's batches"] * (self._source is not Source.OWN)
        return f"{parts} of {len(followed.followed)} steps{''.join(notes)}"

    def _cause(
        self, difference: Difference, led: Trace, followed: Trace, noise: Sequence[Trace]
    ) -> Cause:
        def mends(source: Source, **changes: Any) -> bool:
            with suppress(DistrainError):
                found = first_difference(led, self._follow(source, **changes), noise)
                return found is None or found.step > difference.step
            return False

        has_operator = self._job.settings.training_operator_cls is not None
        return causes.cause_of(difference, led, followed, self._source, has_operator, mends)


def _in_fp32(creator: Creator, config: Config) -> Any:
    """Frozen weights too, which the trainer leaves in half precision."""
    created = creator(config)
    models = nn.ModuleList(created if isinstance(created, list | tuple) else [created])
    tensors = (*models.parameters(), *models.buffers())
    half = [t for t in tensors if t.dtype in HALF and type(t) in (torch.Tensor, nn.Parameter)]
    for tensor in half if sum(t.numel() for t in half) <= _MAX_WIDENED else ():
        tensor.data = tensor.data.float()
    return created


def _step(run: Run, trace: Trace) -> None:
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


def _compared(step: FollowedStep) -> list[Gap]:
    return [*step.gradients.values(), *([] if step.gradients else step.weights.values())]


def _pretend_to_be_alone(operator: Any) -> None:
    operator.world_size, operator.world_rank = 1, 0
