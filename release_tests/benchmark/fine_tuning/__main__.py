"""Fine-tune a language model on docstrings, with distrain and with Hugging Face's Trainer.

python -m release_tests.benchmark.fine_tuning [--steps N] [--device cuda]

The contenders take turns step by step, so that a slow minute hits all alike. It needs about 20 GB.
lora_with_trainer.py and lora_with_distrain.py are one job, written for each.
"""

import argparse
import ast
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from release_tests.benchmark.__main__ import LOSS_TOLERANCE, print_table
from release_tests.benchmark.fine_tuning import texts

MICRO_BATCH_SIZE = 4
_SPLIT = {"accumulate": texts.BATCH_SIZE // MICRO_BATCH_SIZE}
_REBALANCE = {"sampling": "batch_rebalance"}  # sorts within a step, as distrain does
_MICRO = {"micro_batch_size": MICRO_BATCH_SIZE}


class Contender(NamedTuple):
    function: str
    order: str
    options: dict[str, Any]


DEFAULTS, OURS = "Trainer, defaults", "distrain, micro_batch_size"
ON_REAL_TEXT = {
    DEFAULTS: Contender("trainer", "shuffled", {}),
    "Trainer, accumulating": Contender("trainer", "shuffled", _SPLIT),
    "Trainer, batch_rebalance": Contender("trainer", "shuffled", _SPLIT | _REBALANCE),
    "Trainer, grouped by length": Contender("trainer", "grouped", {}),
    "Trainer, grouped and accumulating": Contender("trainer", "grouped", _SPLIT),
    OURS: Contender("distrain", "shuffled", _MICRO),
    "distrain, grouped by length": Contender("distrain", "grouped", {}),
}
EQUAL_SPLIT = "distrain, accumulating"
ON_ONE_LENGTH = {
    EQUAL_SPLIT: Contender("distrain", "one length", _SPLIT),
    OURS: Contender("distrain", "one length", _MICRO),
    "distrain, whole batches": Contender("distrain", "one length", {}),
}


class Result(NamedTuple):
    seconds: list[float]  # of each step
    num_real: int  # tokens
    num_seen: int
    peak_mb: float
    loss: float

    @property
    def speed(self) -> float:
        return self.num_real / sum(self.seconds)


class Process:
    def __init__(self, contender: Contender, folder: Path, args: argparse.Namespace) -> None:
        command = [sys.executable, "-m", f"{__package__}.contenders", contender.function]
        command += [json.dumps(contender.options), args.model, str(folder / contender.order)]
        one_gpu = {"CUDA_VISIBLE_DEVICES": os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as log:
            self.child: Any = subprocess.Popen(
                [*command, args.device],
                env=os.environ | one_gpu,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )
        self._log = Path(log.name)

    def report(self) -> dict[str, Any]:
        if not (line := self.child.stdout.readline()):
            raise SystemExit(f"A contender has failed:\n{self._log.read_text()}")
        return dict(json.loads(line))

    def go_on(self) -> dict[str, Any]:
        self.child.stdin.write(b"\n")
        return self.report()


def race(
    contenders: dict[str, Contender], orders: dict[str, Any], args: argparse.Namespace
) -> dict[str, Result]:
    """Prints their table, with speeds as ratios to the first."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for order, samples in orders.items():
            Path(folder, order).write_text(json.dumps(samples))
        processes = {name: Process(each, Path(folder), args) for name, each in contenders.items()}
        for process in processes.values():
            stack.enter_context(process.child)
            stack.callback(process.child.kill)
        for name, process in processes.items():  # the first step only warms up
            num_seen = process.report()["seen"]
            if contenders[name].options.get("sampling") and num_seen > texts.MAX_WARM_UP_TOKENS:
                raise SystemExit(f"{name} has not taken the samples in the order of the others.")
        steps: dict[str, list[dict[str, Any]]] = {name: [] for name in contenders}
        for step in range(args.steps):
            for name in reversed(contenders) if step % 2 else contenders:
                steps[name].append(processes[name].go_on())
        results = {
            name: Result(
                [step["seconds"] for step in steps[name]],
                sum(map(len, orders[contender.order][texts.BATCH_SIZE :])),
                sum(step["seen"] for step in steps[name]),
                **processes[name].go_on(),
            )
            for name, contender in contenders.items()
        }
    first = next(iter(results.values()))
    rows = [
        [
            name,
            f"{result.speed:,.0f}, **{result.speed / first.speed:.2f}**",
            f"{result.num_seen / result.num_real:.2f}",
            f"{result.peak_mb:,.0f}",
            f"{result.loss:.3f}",
        ]
        for name, result in results.items()
    ]
    print_table(["", "real tokens/s", "tokens seen for a real one", "peak, MB", "loss after"], rows)
    for name, result in results.items():
        if not abs(result.loss / first.loss - 1) <= LOSS_TOLERANCE:
            raise SystemExit(f"{name} ends at another loss, so it has not done the same work.")
    return results


def num_lines(program: str) -> tuple[int, int]:
    """Those of its code, with and without the imports. Both programs are formatted by ruff."""
    statements = ast.parse(Path(__file__).with_name(program).read_text()).body[1:]
    sizes = {each: (each.end_lineno or 0) - each.lineno + 1 for each in statements}
    imports = [each for each in statements if isinstance(each, ast.Import | ast.ImportFrom)]
    return sum(sizes.values()), sum(sizes.values()) - sum(sizes[each] for each in imports)


def targets(args: argparse.Namespace) -> Iterator[tuple[str, float, float]]:
    """What is compared, its ratio, and the least that this may be."""
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    docstrings = texts.docstrings(texts.GROUPED_BATCHES * texts.BATCH_SIZE)
    tokens = tokenizer(docstrings, truncation=True, max_length=texts.MAX_TOKENS)["input_ids"]
    orders = texts.orders(tokens, args.steps)
    if "real" in args.texts:
        print("Docstrings:\n")
        speeds = {name: each.speed for name, each in race(ON_REAL_TEXT, orders, args).items()}
        best = max((name for name in speeds if "Trainer" in name), key=speeds.__getitem__)
        yield "speed, to the Trainer's defaults", speeds[OURS] / speeds[DEFAULTS], 1.7
        yield f"speed, to the best ({best})", speeds[OURS] / speeds[best], 1.0
    if "even" in args.texts:
        print("Text of one length:\n")
        results = race(ON_ONE_LENGTH, orders, args)
        pairs = zip(results[EQUAL_SPLIT].seconds, results[OURS].seconds, strict=True)
        ratio = statistics.median(equal / ours for equal, ours in pairs)
        yield "speed on one length, to an equal split", ratio, 1 / 1.03
    theirs, ours = num_lines("lora_with_trainer.py"), num_lines("lora_with_distrain.py")
    print(f"A LoRA job without its imports: the Trainer {theirs[1]} lines, distrain {ours[1]}\n")
    yield f"a LoRA job's lines: the Trainer's {theirs[0]} to our {ours[0]}", theirs[0] / ours[0], 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=5, choices=range(1, 50), metavar="N")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--texts", nargs="*", choices=["real", "even"], default=["real", "even"])
    measured = list(targets(parser.parse_args()))
    rows = [[what, f"{ratio:.2f}", f"{least:.2f}"] for what, ratio, least in measured]
    print_table(["distrain", "ratio", "target"], rows)
    if missed := [what for what, ratio, least in measured if ratio < least]:
        raise SystemExit("\n".join(f"Below its target: {what}." for what in missed))


if __name__ == "__main__":
    main()
