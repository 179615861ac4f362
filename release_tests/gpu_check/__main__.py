"""Test and time distrain on this machine's GPUs, and write each result as it comes.

python -m release_tests.gpu_check [--minutes 9]

It needs no Ray. Each check runs in a child process, so that a crash or a hang costs only itself.
"""

import argparse
import os
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import gpu_emulator
from release_tests.benchmark import pairs
from release_tests.gpu_check.checks import Row
from release_tests.gpu_check.child import Child, ChildError

_TESTS = Path(__file__).parents[2] / "tests" / "gpu"
_MAX_RANKS = 8
_CORES_PER_LANE = 4  # a test has up to four workers


class GpuCheck:
    """Owns the deadline, the table and the log."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._start = args, time.monotonic()
        self._deadline = self._start + args.minutes * 60
        self._log, self._lock = args.out.with_suffix(".log"), threading.Lock()
        self.results: Counter[str] = Counter()

    def run(self) -> None:
        """What tells the most comes first: one GPU's tests, the timings, and then the rest."""
        args = self._args
        args.out.parent.mkdir(parents=True, exist_ok=True)
        for path in (args.out, self._log):
            path.write_text("")
        self._write(f"{_machine(args.device)}\n\n| check | result | figures |\n|---|---|---|")
        tests = self._collect()
        self._run_side_by_side([name for name, num_gpus in tests if num_gpus < 2])
        for name, *arguments in _timings(args):  # one at a time, with nothing beside them
            self._run_timing(name, arguments)
        self._run_side_by_side([name for name, num_gpus in tests if num_gpus > 1])
        counts = ", ".join(f"{result}: {count}" for result, count in self.results.items())
        self._write(f"\n{counts}, in {time.monotonic() - self._start:.0f} s.")
        print(f"The table is in {args.out}, and all output in {self._log}.")

    def _collect(self) -> list[tuple[str, int]]:
        marks = "gpus and not emulated" if self._args.device == "cuda" else "not gpus"
        try:
            with self._child(
                "collect", "-m", marks, "-k", self._args.k, *self._args.tests
            ) as child:
                tests, broken_files = self._receive(child)
        except (ChildError, TimeoutError) as error:
            self._add(Row("collecting the tests", "fail", str(error)))
            return []
        for row in broken_files:
            self._add(row)
        return list(tests)

    def _run_side_by_side(self, tests: list[str]) -> None:
        num_lanes = max(1, len(os.sched_getaffinity(0)) // _CORES_PER_LANE)
        with ThreadPoolExecutor(num_lanes) as lanes:
            list(lanes.map(self._run_tests, [tests[lane::num_lanes] for lane in range(num_lanes)]))

    def _run_tests(self, tests: list[str]) -> None:
        """A new process follows each failure, which may have left CUDA unusable."""
        while tests:
            try:
                with self._child("test", *tests) as child:
                    while tests:
                        row = self._receive(child)
                        self._add(row._replace(check=Path(tests.pop(0)).name))
                        if row.result == "fail":
                            break
            except ChildError as error:
                self._add(Row(Path(tests.pop(0)).name, "fail", str(error)))
            except TimeoutError as error:
                while tests:
                    self._add(Row(Path(tests.pop(0)).name, "not run", str(error)))

    def _run_timing(self, name: str, arguments: list[str]) -> None:
        try:
            with self._child(*arguments) as child:
                self._add(self._receive(child)._replace(check=name))
        except ChildError as error:
            self._add(Row(name, "fail", str(error)))
        except TimeoutError as error:
            self._add(Row(name, "not run", str(error)))

    def _child(self, *arguments: str) -> Child:
        self._check_time()
        return Child(arguments, self._log)

    def _receive(self, child: Child) -> Any:
        try:
            return child.receive(min(self._args.patience, self._deadline - time.monotonic()))
        except ChildError:
            self._check_time()
            raise

    def _check_time(self) -> None:
        if time.monotonic() >= self._deadline:
            raise TimeoutError("time is up")

    def _add(self, row: Row) -> None:
        cells = (" ".join(cell.replace("|", r"\|").split()) for cell in row)
        with self._lock:
            self.results[row.result] += 1
            self._write(f"| {' | '.join(cells)} |")

    def _write(self, text: str) -> None:
        print(text, flush=True)
        with self._args.out.open("a") as file:
            print(text, file=file)


def _machine(device: str) -> str:
    if device == "cpu":
        return f"On the CPU with torch {torch.__version__}. These are not GPU results."
    gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    caveat = " These are not GPU results, and the times mean nothing." * gpu_emulator.is_active()
    return f"On {gpus} with torch {torch.__version__}.{caveat}"


def _timings(args: argparse.Namespace) -> list[list[str]]:
    """For each, its name and the child's arguments."""
    is_real = args.device == "cuda" and not gpu_emulator.is_active()
    models = args.models or (pairs.FOR_GPUS if is_real else pairs.FOR_GPUS_SHRUNK)
    size = min(torch.cuda.device_count(), _MAX_RANKS) if args.device == "cuda" else 2
    places = {pairs.ONE_WORKER: 1} | ({pairs.ONE_HOST: size} if size > 1 else {})
    common = [args.device, str(args.rounds)]
    timings = [
        [f"{place}: {model} in {precision}", "time", *common, str(ranks), place, model, precision]
        for place, ranks in places.items()
        for model in models
        for precision in ("bf16", "fp16")
    ]
    fsdp = ["FSDP", "time-fsdp", *common, str(size), "large" if is_real else "small"]
    return timings + [fsdp] * (size > 1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m release_tests.gpu_check", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--minutes", type=float, default=9, help="for everything")
    parser.add_argument("--patience", type=float, default=90, help="seconds, for each check")
    parser.add_argument("--tests", nargs="+", default=[str(_TESTS)], help="files or folders")
    parser.add_argument("-k", default="", help="chooses among the tests, as in pytest")
    parser.add_argument("--models", nargs="+", choices=pairs.ALL_MODELS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.md"))
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.device_count():
        parser.error("torch sees no GPU. To check only the code, run `make gpu-check-emulated`.")
    check = GpuCheck(args)
    check.run()
    raise SystemExit(bool(check.results.keys() - {"pass", "skip"}))


if __name__ == "__main__":
    main()
