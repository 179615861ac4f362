"""Two experiments whose runs must agree bit for bit: the same seed twice, and a resume."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from distrain.check.job import Job, Run
from distrain.check.probe import Checksums, Facts, Step
from distrain.check.report import Broken, Cause, NotRun, Promise, headline
from distrain.check.scores import scores_in
from distrain.check.variables import GLOBAL, Variable, Variables, differing
from distrain.config import same
from distrain.errors import DistrainError

SEED = Promise("seed", "The same seed gives the same run")
RESUME = Promise("resume", "A resumed run equals an unbroken one")

_MAX_STEPS = 24  # to reach an update: fp16 skips the first ones, and an operator may accumulate
_MAX_SUSPECTS = 3  # that get a run of their own
_SEED_IT = "Give it a fixed seed, or draw from the global generators of torch, NumPy or `random`."
_KEEP_IT = (
    "Keep it in an attribute of the operator or in a buffer, or compute it from self.global_step."
)

Steps = dict[int, list[Step]]  # by number from 1, and then by rank


class Difference(NamedTuple):
    part: str  # "start", "scores", or a field of Step
    name: str
    text: str


@dataclass
class Trace:
    """What a run has shown. Its lists are by rank."""

    weights: list[dict[str, int]]
    variables: list[Variables]
    steps: Steps = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)


@dataclass
class FirstRun:
    """The run that the others are compared with. It is saved after ``trace``, and goes on."""

    trace: Trace
    saved: Trace
    checkpoint: Path | DistrainError
    facts: list[Facts]
    has_validation: bool


def first_run(job: Job, folder: Path) -> FirstRun:
    with job.start() as run:
        trace = up_to_save(run)
        checkpoint: Path | DistrainError
        try:
            checkpoint = run.trainer.save(folder / "checkpoint.pt")
        except DistrainError as error:
            checkpoint = error
        saved = _begin_trace(run)
        for _ in range(2):
            train_to_update(run, saved.steps, max(trace.steps | saved.steps))
        facts = run.ask(Checksums.facts)
        return FirstRun(trace, saved, checkpoint, facts, run.controller.has_validation)


def same_seed(job: Job, first: FirstRun) -> str:
    def again(hash_seed: int, variables: list[Variables] | None = None) -> Trace:
        with job.start(hash_seed=hash_seed) as run:
            return up_to_save(run, variables)

    _require_update(first.trace)
    try:
        second = again(2)
    except DistrainError as error:
        raise job.judged("The second time", error) from None
    if (difference := difference_between(first.trace, second)) is None:
        return f"{len(second.steps)} steps, bit for bit"
    if job.lacks_kernel and difference.part not in ("start", "batches"):
        raise NotRun(f"Equal bits need deterministic kernels. {headline(job.lacks_kernel)}")

    def agrees(variables: list[Variables] | None = None) -> bool:
        return difference_between(first.trace, again(1, variables)) is None

    if job.has_hash_seeds and agrees():
        cause = Cause(
            "the order of a set, or the hash of a string, which differs each time that Python "
            "starts. With the same PYTHONHASHSEED the runs agree.",
            "Write sorted(set(...)), and zlib.crc32 in place of hash.",
        )
    elif difference.part != "start" and (blamed := _blame(first.trace, second, agrees)):
        kind = (
            "has no seed" if any(v.is_generator for v in blamed.values()) else "is left to chance"
        )
        cause = Cause(
            f"{_listed(blamed)} {kind}. Given the first run's value, the second agrees.", _SEED_IT
        )
    else:
        cause = Cause(f"{_DRAWN_BY[difference.part]} depends on chance or on the time.", _SEED_IT)
    raise Broken(difference.text, cause)


def resume(job: Job, first: FirstRun, is_repeatable: bool) -> str:
    saved, path = first.saved, first.checkpoint
    if isinstance(path, DistrainError):
        raise job.judged("In save", path)

    def resumed(variables: list[Variables] | None = None) -> Trace:
        with job.start(hash_seed=2) as run:
            run.trainer.load(path)
            run.attach(Checksums)
            trace = _begin_trace(run, variables)
            for number in saved.steps:
                run.step()
                trace.steps[number] = run.ask(Checksums.end_step)
            return trace

    _require_update(saved)
    try:
        second = resumed()
    except DistrainError as error:
        raise job.judged("On resuming", error) from None
    if (difference := _first_in_steps(saved.steps, second.steps)) is None:
        return f"{len(saved.steps)} steps in new processes, bit for bit"
    if not is_repeatable:
        raise NotRun(f"{difference.text} But two unbroken runs do not agree either.")

    def agrees(variables: list[Variables]) -> bool:
        return _first_in_steps(saved.steps, resumed(variables).steps) is None

    if lost := _first_unequal(saved.weights, second.weights):
        cause = Cause(
            f"`{lost[1]}` has another value after the load than at the save.",
            "Have state_dict return it, and load_state_dict restore it.",
        )
    elif blamed := _blame(saved, second, agrees):
        cause = Cause(
            f"training has changed {_listed(blamed)}, which no checkpoint holds. Given its value "
            "at the save, the resumed run agrees.",
            _how_to_save(next(iter(blamed.values()))),
        )
    else:
        holder, remedy = _HELD_BY[difference.part]
        cause = Cause(f"{holder} has a state that no checkpoint holds.", remedy)
    raise Broken(f"After a load of step {min(saved.steps) - 1}: {difference.text}", cause)


def train_to_update(run: Run, steps: Steps, last: int) -> None:
    """A checkpoint holds no gradients, so one is only taken after an update."""
    for number in range(last + 1, last + 1 + _MAX_STEPS):
        results = run.step()
        steps[number] = run.ask(Checksums.end_step)
        if steps[number][0].num_updates and not results[0].get("skipped_steps"):
            return


def difference_between(first: Trace, second: Trace) -> Difference | None:
    if found := _first_unequal(first.weights, second.weights):
        return Difference("start", found[1], f"Before step 1, `{found[1]}` differs.")
    if difference := _first_in_steps(first.steps, second.steps):
        return difference
    for name, score in first.scores.items():
        if not same(score, other := second.scores.get(name)):
            return Difference("scores", name, f"`{name}` is {score!r} and then {other!r}.")
    return None


_DRAWN_BY = {
    "start": "what model_creator or setup builds",
    "batches": "the data's order, its split or its augmentation",
    "options": "the schedule",
    "gradients": "the forward pass or the loss",
    "weights": "the update",
    "scores": "the validation data or its scoring",
}
_HELD_BY = {
    "batches": (
        "the data set, its sampler or its collate_fn",
        "Make each sample depend only on its index, on set_epoch and on the global generators.",
    ),
    "options": ("the schedule", "Compute it from self.global_step, or use scheduler_creator."),
    "gradients": ("the model, the loss or the operator", _KEEP_IT),
    "weights": ("an optimizer", "Have a state_dict return it, and load_state_dict restore it."),
}


def up_to_save(
    run: Run, variables: list[Variables] | None = None, kind: type[Checksums] = Checksums
) -> Trace:
    """An update, a validation, and an update in the next epoch: all that a longer run has seen."""
    run.attach(kind)
    trace = _begin_trace(run, variables)
    train_to_update(run, trace.steps, 0)
    trace.scores = scores_in(run.validate_briefly())
    run.ask(Checksums.end_epoch)
    train_to_update(run, trace.steps, max(trace.steps))
    return trace


def _begin_trace(run: Run, variables: list[Variables] | None = None) -> Trace:
    if variables is not None:
        run.ask(Checksums.set_variables, variables)
    return Trace(run.ask(Checksums.checksums), run.ask(Checksums.variables))


def _require_update(trace: Trace) -> None:
    if all(ranks[0].weights == trace.weights[0] for ranks in trace.steps.values()) and not any(
        ranks[0].gradients for ranks in trace.steps.values()
    ):
        raise NotRun(f"No weight has changed in {len(trace.steps)} steps. Is the loss finite?")


def _first_in_steps(first: Steps, second: Steps) -> Difference | None:
    """A batch that differs counts only once training does: it may hold a time, or a path."""
    found = list(_differences(first, second))
    return found[0] if any(each.part != "batches" for each in found) else None


def _differences(first: Steps, second: Steps) -> Iterator[Difference]:
    for number in sorted(first.keys() & second.keys()):
        for part in ("batches", "options", "gradients", "weights"):
            ours, theirs = ([getattr(s, part) for s in steps[number]] for steps in (first, second))
            if found := _first_unequal(ours, theirs):
                rank, name = found
                subject = {"options": name, "gradients": f"the gradient of `{name}`"}
                text = f"In step {number}, {subject.get(part, f'`{name}`')} differs"
                if part == "options":
                    text += f": {ours[rank].get(name)!r} and {theirs[rank].get(name)!r}"
                yield Difference(part, name, f"{text}{f' on worker {rank}' * (rank > 0)}.")


def _first_unequal(
    first: Sequence[Mapping[str, Any]], second: Sequence[Mapping[str, Any]]
) -> tuple[int, str] | None:
    for rank, (ours, theirs) in enumerate(zip(first, second, strict=True)):
        for name in {**ours, **theirs}:
            if not same(ours.get(name), theirs.get(name)):
                return rank, name
    return None


def _blame(first: Trace, second: Trace, agrees: Callable[[list[Variables]], bool]) -> Variables:
    """The variables whose values in the first run make the second agree with it."""
    pairs = list(zip(first.variables, second.variables, strict=True))
    suspects = {name: ours[name] for ours, theirs in pairs for name in differing(ours, theirs)}

    def explains(names: Sequence[str]) -> bool:
        with suppress(DistrainError):
            return agrees([{k: own[k] for k in names if k in own} for own in first.variables])
        return False

    names = list(suspects)
    if not (names and explains(names)):
        return {}
    for _ in range(_MAX_SUSPECTS):  # by halves, for as long as one half is enough
        halves = (names[: len(names) // 2], names[len(names) // 2 :]) if len(names) > 1 else ()
        if (enough := next(filter(explains, halves), None)) is None:
            break
        names = enough
    return {name: suspects[name] for name in names}


def _listed(variables: Variables) -> str:
    names = [f"{'the variable ' * (v.owner == GLOBAL)}`{name}`" for name, v in variables.items()]
    return " or ".join(names[:4]) + " or another" * (len(names) > 4)


def _how_to_save(variable: Variable) -> str:
    if variable.owner == "data":
        return _HELD_BY["batches"][1]
    if variable.is_generator and variable.owner != "operator":
        return "Draw from the global generators of torch, NumPy or `random`, which are seeded."
    if variable.owner == "operator":
        return "Have the operator's state_dict return it, and its load_state_dict restore it."
    if variable.owner in ("model", "loss"):
        return "Keep it in a buffer, by register_buffer without persistent=False."
    return _KEEP_IT
