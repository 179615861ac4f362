"""Train a case through distrain, and judge it by a plain loop or by ``TorchTrainer.check``."""

import contextlib
import copy
import io
import math
from collections.abc import Callable, Iterator
from enum import StrEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from distrain import BATCH_SIZE, ArgumentError, RunError, TorchTrainer, WorkerError
from release_tests.models.case import GLOBAL_BATCH, SEED, Case

TOLERANCE = 1e-3  # of a tensor's update. A wrong count or weight gives 1e-2 and more.
LOSS_TOLERANCE = 1e-4
_TWO = {"num_workers": 2, "launcher": "local", "timeout_s": 120}
AGAINST_A_PLAIN_LOOP: dict[str, dict[str, Any]] = {
    "one worker": {},
    "accumulated": {"accumulate_batches": 3},
    "micro-batched": {"micro_batch_size": 2},
    "recomputed": {"activation_checkpointing": True},
    "replicated": _TWO,
    "fsdp": _TWO | {"strategy": "fsdp"},
}
THROUGH_CHECK: dict[str, dict[str, Any]] = {
    "check replicated": _TWO,
    "check fsdp": _TWO | {"strategy": "fsdp"},
}
EXPERIMENTS = [*AGAINST_A_PLAIN_LOOP, *THROUGH_CHECK]


class Verdict(StrEnum):
    """From the best to the worst."""

    EXACT = "exact"
    NOT_RUN = "not run"
    REFUSED = "refused"
    CRASHED = "crashed"
    WRONG = "wrong"


class Outcome(NamedTuple):
    verdict: Verdict
    detail: str = ""


class Run(NamedTuple):
    weights: dict[str, Tensor]
    momenta: dict[str, Tensor]  # which show gradients that are too small to show in the weights
    losses: list[float]  # of each step, and then of the validation


def outcomes(case: Case, experiments: list[str]) -> Iterator[tuple[str, Outcome]]:
    """An error of the plain loop is the case's own, and is raised."""
    initial, expected = plain_loop(case)
    for name in experiments:
        if name in THROUGH_CHECK:
            yield name, _judged(_checked, case, THROUGH_CHECK[name])
        else:
            yield name, _judged(_compared, case, AGAINST_A_PLAIN_LOOP[name], initial, expected)


def plain_loop(case: Case) -> tuple[dict[str, Tensor], Run]:
    """In torch alone, on whole batches. It also returns the initial weights."""
    config = {BATCH_SIZE: GLOBAL_BATCH, "as_it_comes": False}
    training, (validation,) = case.loaders(config)
    torch.manual_seed(SEED)
    model = case.model(config)
    initial, optimizer, losses = copy.deepcopy(model.state_dict()), case.optimizer(model), []
    for batch in training:
        optimizer.zero_grad()
        loss = case.plain_loss(model, batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    with torch.no_grad():
        losses.append(case.plain_loss(model.eval(), validation).item())
    return initial, Run(model.state_dict(), _momenta(model, optimizer.state_dict()), losses)


def through_distrain(case: Case, options: dict[str, Any], num_steps: int) -> Run:
    keywords = case.trainer_keywords(False, GLOBAL_BATCH // options.get("accumulate_batches", 1))
    with TorchTrainer(**keywords, **options) as trainer:
        rows = [trainer.train(num_steps=1) for _ in range(num_steps)] + [trainer.validate()]
        model, (optimizer,) = trainer.get_model(), trainer.state_dict()["optimizers"]
    losses = [row["train_loss" if "train_loss" in row else "val_loss"] for row in rows]
    if case.is_sum:  # which is reported as the mean of the batches' sums
        losses = [loss * row["batch_count"] for loss, row in zip(losses, rows, strict=True)]
    return Run(model.state_dict(), _momenta(model, optimizer), losses)


def _momenta(model: nn.Module, optimizer: dict[str, Any]) -> dict[str, Tensor]:
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    return {names[index]: each["momentum_buffer"] for index, each in optimizer["state"].items()}


def _gaps(
    initial: dict[str, Tensor], expected: dict[str, Tensor], found: dict[str, Tensor]
) -> dict[str, float]:
    """How far each tensor is off, as a share of how far the plain loop has moved it."""
    starts = {name: initial.get(name, torch.zeros(())).double() for name in expected}
    moves = {name: (value.double() - starts[name]).norm() for name, value in expected.items()}
    # Some gradients are zero but for rounding, and each update rounds the weight itself.
    largest, gaps = max(moves.values()), dict.fromkeys(expected.keys() ^ found.keys(), math.inf)
    for name in expected.keys() & found.keys():
        floor = 1e-3 * largest + 1e-3 * starts[name].norm()
        gap = (found[name].double() - expected[name].double()).norm() / (moves[name] + floor)
        gaps[name] = gap.nan_to_num(math.inf).item()
    return gaps


def _compared(
    case: Case, options: dict[str, Any], initial: dict[str, Tensor], expected: Run
) -> Outcome:
    found = through_distrain(case, options, len(expected.losses) - 1)
    gaps = _gaps(initial, expected.weights, found.weights)
    gaps |= {f"{k}'s momentum": v for k, v in _gaps({}, expected.momenta, found.momenta).items()}
    name, gap = max(gaps.items(), key=lambda item: item[1])
    if gap > TOLERANCE:
        return Outcome(Verdict.WRONG, f"{name} is off by {gap:.1e}")
    for step, (own, plain) in enumerate(zip(found.losses, expected.losses, strict=True), 1):
        if not math.isclose(own, plain, rel_tol=LOSS_TOLERANCE):
            place = "val_loss" if step == len(found.losses) else f"train_loss of step {step}"
            return Outcome(Verdict.WRONG, f"{place} is {own:.6g}, and not {plain:.6g}")
    return Outcome(Verdict.EXACT, f"{gap:.0e}")


def _checked(case: Case, options: dict[str, Any]) -> Outcome:
    with contextlib.redirect_stdout(io.StringIO()):
        findings = TorchTrainer.check(**case.trainer_keywords(True), **options)
    if findings:
        # After a refusal, check goes on with one worker. What it finds there is only listed.
        findings.sort(key=lambda finding: not finding.is_refusal)
        verdict = Verdict.REFUSED if findings[0].is_refusal else Verdict.WRONG
        return Outcome(verdict, " ".join(map(str, findings)))
    if findings.not_run:
        return Outcome(Verdict.NOT_RUN, str(findings.not_run))
    return Outcome(Verdict.EXACT)


def _judged(experiment: Callable[..., Outcome], *arguments: Any) -> Outcome:
    try:
        return experiment(*arguments)
    except Exception as error:
        cause = error.__cause__ if isinstance(error, WorkerError) and error.__cause__ else error
        if type(cause) in (ArgumentError, RunError):
            return Outcome(Verdict.REFUSED, str(cause))
        return Outcome(Verdict.CRASHED, f"{type(cause).__name__}: {cause}")
