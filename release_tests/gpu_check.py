"""Run every GPU test that this machine allows, then the benchmark, and write one table.

python -m release_tests.gpu_check [--device cpu]

It needs no Ray. With one GPU, two local workers share it over gloo.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import torch

from distrain import DistrainError
from release_tests import sharding
from release_tests.benchmark import pairs

Row = tuple[str, str, str]  # the check, its result, and its figures or reason

_TESTS = Path(__file__).parent.parent / "tests" / "test_gpu.py"
_MAX_RANKS = 8
_LOSS_TOLERANCE = 0.05  # between two runs in half precision


def test_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        subprocess.run([sys.executable, "-m", "pytest", "-q", _TESTS, f"--junitxml={report}"])
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    if not cases:
        yield "tests", "fail", "pytest has run none"
    for case in cases:
        results = {"failure": "fail", "error": "fail", "skipped": "skip"}
        outcome = next((child for child in case if child.tag in results), None)
        reason = "" if outcome is None else outcome.get("message", "").partition("\n")[0]
        yield case.get("name", ""), "pass" if outcome is None else results[outcome.tag], reason


def benchmark_rows(device: str, models: list[str], num_rounds: int) -> Iterator[Row]:
    size = min(torch.cuda.device_count(), _MAX_RANKS) if device == "cuda" else 2
    precisions = ("fp32", "fp16", "bf16") if device == "cuda" else ("fp32", "bf16")
    cases = [(model, precision) for model in models for precision in precisions]
    for place, num_ranks in ((pairs.ONE_WORKER, 1), (pairs.ONE_HOST, size)):
        if place == pairs.ONE_HOST and size < 2:
            yield place, "skip", "needs 2 GPU(s)"
            continue
        try:
            measured = pairs.measure(place, cases, device, num_ranks, num_rounds)
        except SystemExit as failure:
            yield place, "fail", str(failure)
            continue
        for pair in measured:
            theirs, ours = pair.losses
            yield (
                f"{place}: {pair.model} in {pair.precision}",
                "pass" if abs(theirs - ours) < _LOSS_TOLERANCE else "fail",
                f"{statistics.median(pair.ratios):.2f} of a plain AMP loop's speed; "
                f"{pair.distrain_ms:.2f} and {pair.expert_ms:.2f} ms a step; "
                f"losses {ours:.4f} and {theirs:.4f}",
            )


def sharding_rows(device: str, num_rounds: int) -> Iterator[Row]:
    size = min(torch.cuda.device_count(), _MAX_RANKS) if device == "cuda" else 2
    if size < 2 or torch.__version__ < "2.13":
        yield "FSDP", "skip", "needs 2 GPU(s), and torch 2.13"
        return
    config = sharding.LARGE if device == "cuda" else sharding.SMALL
    try:
        ratios, by_hand_ms = sharding.speed_ratios(config, size, 10, num_rounds, device == "cuda")
    except DistrainError as error:
        yield "FSDP", "fail", str(error).partition("\n")[0]
        return
    speed = f"{statistics.median(ratios):.2f} of a hand-written FSDP2 loop's speed"
    yield "FSDP", "pass", f"{speed}, which takes {by_hand_ms:.2f} ms a step"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--models", nargs="+", choices=pairs.MODELS, default=list(pairs.MODELS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.md"))
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.device_count():
        parser.error("torch sees no GPU. To check only the code, pass --device cpu.")

    start = time.monotonic()
    rows = [*test_rows(), *benchmark_rows(args.device, args.models, args.rounds)]
    rows += sharding_rows(args.device, args.rounds)
    machine = "the CPU"
    if args.device == "cuda":
        machine = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    lines = [f"On {machine} with torch {torch.__version__}, in {time.monotonic() - start:.0f} s.\n"]
    lines += ["| check | result | figures |", "|---|---|---|"]
    lines += [f"| {' | '.join(row)} |" for row in rows]
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text("\n".join(lines) + "\n")
    print("", *lines, f"\nAlso in {args.out}", sep="\n")
    raise SystemExit(any(result == "fail" for _, result, _ in rows))


if __name__ == "__main__":
    main()
