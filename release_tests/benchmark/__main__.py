"""Run the contenders in turn, print the tables, and hold the figures against the targets.

python -m release_tests.benchmark [--device cuda | --gpus N] [--short]
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from release_tests.benchmark import hosts, pairs
from release_tests.benchmark.workloads import WORKLOADS

MAIN, GROWTH = list(WORKLOADS)[:4], list(WORKLOADS)[4:]
LOSS_TOLERANCE = 0.1  # the contenders shuffle differently
DDP, RAY_TRAIN, PLAIN = "stock DDP", "Ray Train", "one plain process"
OURS, ALONE, LIMIT = "distrain", "distrain, one worker", "distrain with no sync (the limit)"


class Contender(NamedTuple):
    function: str
    needs: str = "torch"
    has_torchrun: bool = False
    is_alone: bool = False


CONTENDERS = {
    DDP: Contender("stock_ddp", has_torchrun=True),
    OURS: Contender("distrain"),
    LIMIT: Contender("no_sync"),
    PLAIN: Contender("plain", is_alone=True),
    ALONE: Contender("distrain", is_alone=True),
    RAY_TRAIN: Contender("ray_train", "ray"),
    "Lightning": Contender("lightning", "lightning", has_torchrun=True),
    "Accelerate": Contender("accelerate", "accelerate", has_torchrun=True),
}


class Figures:
    def __init__(self) -> None:
        self._values: dict[tuple[str, str, str], list[float]] = defaultdict(list)

    def add(self, contender: str, workload: str, **figures: float) -> None:
        for name, value in figures.items():
            self._values[contender, workload, name].append(value)

    def all(self, contender: str, workload: str, name: str = "speed") -> list[float]:
        return self._values[contender, workload, name] or [float("nan")]

    def median(self, contender: str, workload: str, name: str = "speed") -> float:
        return statistics.median(self.all(contender, workload, name))

    def ratio(self, contender: str, other: str, workload: str, name: str = "speed") -> float:
        return self.median(contender, workload, name) / self.median(other, workload, name)


def launch(name: str, workloads: list[str], args: argparse.Namespace, figures: Figures) -> None:
    contender = CONTENDERS[name]
    num_workers = 1 if contender.is_alone else args.gpus or 2
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={num_workers}"]
    command = [sys.executable, *torchrun * contender.has_torchrun]
    command += ["-m", "release_tests.benchmark.contenders", contender.function]
    private = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    environment = os.environ | private | ({"BENCHMARK_PROFILE": "1"} if args.profile else {})
    environment.pop("RAY_ADDRESS", None)
    with tempfile.TemporaryDirectory() as folder:
        common = {"num_workers": num_workers, "folder": folder, "share": args.share}
        jobs = [{"name": w, "device": "cuda" if args.gpus else "cpu", **common} for w in workloads]
        start = time.time()
        done = subprocess.run(
            [*command, json.dumps(jobs)], env=environment, capture_output=True, text=True
        )
        if done.returncode:
            raise SystemExit(f"{name} failed:\n{done.stderr}")
        readings = [
            json.loads(path.read_text()) for path in Path(folder).iterdir() if path.is_file()
        ]
    for workload in workloads:
        by_worker = [reading for reading in readings if reading["name"] == workload]
        if len(by_worker) != num_workers:
            raise SystemExit(f"{name} has not taken all the steps of {workload} on each worker.")
        column = {key: [reading[key] for reading in by_worker] for key in by_worker[0]}
        figures.add(
            name,
            workload,
            speed=sum(column["samples"]) / max(column["seconds"]),
            loss=statistics.mean(column["loss"]),
            first_step_s=max(column["first_step_at"]) - start,
            peak_mb=max(column["peak_mb"]),
            total_mb=max(column["total_mb"]),
        )
    speeds = ", ".join(f"{w} {figures.all(name, w)[-1]:,.0f}" for w in workloads)
    print(f"{name}: {speeds}\n{done.stdout * args.profile}", end="", file=sys.stderr, flush=True)


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    for cells in [headings, ["---"] * len(headings), *rows]:
        print("| " + " | ".join(cells) + " |")
    print()


def print_tables(names: list[str], workloads: list[str], figures: Figures) -> None:
    def speed(name: str, workload: str) -> str:
        speeds = figures.all(name, workload)
        spread = f" ({min(speeds):,.0f} to {max(speeds):,.0f})" * (len(speeds) > 1)
        ratio = figures.ratio(name, DDP, workload)
        return f"{figures.median(name, workload):,.0f}{spread}, **{ratio:.2f}**"

    def costs(name: str, workload: str) -> list[str]:
        formats = {"first_step_s": ".1f", "peak_mb": ",.0f", "total_mb": ",.0f"}
        return [format(figures.median(name, workload, key), f) for key, f in formats.items()]

    headings = ["first step, s", "a worker's peak, MB", "all processes, MB"]
    print_table(["samples/s", *workloads], [[n, *(speed(n, w) for w in workloads)] for n in names])
    losses = {
        n: " / ".join(f"{figures.median(n, w, 'loss'):.3f}" for w in workloads) for n in names
    }
    rows = [[name, *costs(name, workloads[0]), losses[name]] for name in names]
    print_table(["", *headings, "last epoch's losses"], rows)
    grown = [(w, n) for w in GROWTH for n in (DDP, OURS) if figures.median(n, w) > 0]
    if grown:
        print_table(
            ["", "", "samples/s", *headings], [[w, n, speed(n, w), *costs(n, w)] for w, n in grown]
        )


def targets(figures: Figures) -> Iterator[tuple[str, float, float]]:
    """What is compared, its ratio, and the least that this may be."""
    yield "MLP, to stock DDP", figures.ratio(OURS, DDP, "MLP"), 2.0
    yield "CNN, to stock DDP", figures.ratio(OURS, DDP, "CNN"), 1.6
    for peer in (DDP, RAY_TRAIN, "Lightning", "Accelerate"):
        yield f"transformer, to {peer}", figures.ratio(OURS, peer, "transformer"), 1.0
    for workload in MAIN:
        yield f"{workload}, to the limit", figures.ratio(OURS, LIMIT, workload), 0.85
        yield f"{workload}, to {PLAIN}", figures.ratio(OURS, PLAIN, workload), 1.0
        yield f"{workload}, one worker to {PLAIN}", figures.ratio(ALONE, PLAIN, workload), 1.0
    yield "Ray Train's first step to ours", figures.ratio(RAY_TRAIN, OURS, "MLP", "first_step_s"), 2


def compare_with_expert(args: argparse.Namespace) -> list[str]:
    """Print the table of ``pairs``, and return what is wrong or below its target."""
    device = "cuda" if args.gpus else "cpu"
    precisions = args.precisions or (["fp32", "fp16", "bf16"] if args.gpus else ["fp32"])
    cases = [(model, precision) for model in args.models for precision in precisions]
    sizes = {pairs.ONE_WORKER: 1, pairs.ONE_HOST: args.gpus or 2, pairs.TWO_HOSTS: 2}
    is_possible = {
        pairs.ONE_WORKER: True,
        pairs.ONE_HOST: args.gpus != 1,
        pairs.TWO_HOSTS: not (args.gpus or args.short) and hosts.can_make_hosts(),
    }
    rows, faults = [], []
    for place in filter(is_possible.get, args.places):
        for pair in pairs.measure(place, cases, device, sizes[place], 3 if args.short else 9):
            name, ratio = f"{place}, {pair.model}, {pair.precision}", statistics.median(pair.ratios)
            low, _, high = statistics.quantiles(pair.ratios, method="inclusive")
            times = [f"{pair.expert_ms:.2f}", f"{pair.distrain_ms:.2f}"]
            rows.append([name, *times, f"**{ratio:.2f}** ({low:.2f} to {high:.2f})"])
            if args.profile:
                print(name, json.dumps(pair.profile), file=sys.stderr)
            if not abs(pair.losses[1] / pair.losses[0] - 1) <= LOSS_TOLERANCE:
                faults.append(f"{name}: the losses {pair.losses} show that the work differs.")
            least = 1 / 1.15 if place == pairs.ONE_WORKER else 0.97
            if ratio < least and not (args.gpus or args.short):
                faults.append(f"Below its target of {least:.2f}: {name}.")
    print_table(["", "expert's step, ms", "distrain's step, ms", "speed ratio (quartiles)"], rows)
    if left_out := [place for place in args.places if not is_possible[place]]:
        print(f"Left out, for want of GPUs, root, iproute2 or time: {'; '.join(left_out)}\n")
    return faults


def compare_with_peers(args: argparse.Namespace) -> list[str]:
    names = [name for name in args.only if importlib.util.find_spec(CONTENDERS[name].needs)]
    names = [name for name in names if args.gpus != 1 or name not in (ALONE, LIMIT)]
    workloads, figures = [w for w in args.workloads if w in MAIN], Figures()
    for _ in range(args.rounds * bool(workloads)):  # in turn, so that a slow minute hits all alike
        for name in names:
            launch(name, workloads, args, figures)
    for workload in (w for w in args.workloads if w in GROWTH):
        for name in (DDP, OURS):
            launch(name, [workload], args, figures)
    print_tables(names, workloads or args.workloads, figures)
    if left_out := set(args.only) - set(names):
        print(f"Not installed, or the same as another on one GPU: {', '.join(sorted(left_out))}")

    faults = [
        f"{name} ends {workload} at another loss than {DDP}, so it has not done the same work."
        for name in set(names) - {LIMIT}
        for workload in workloads
        if abs(figures.ratio(name, DDP, workload, "loss") - 1) > LOSS_TOLERANCE
    ]
    if not args.gpus and args.share == 1:  # the targets are for whole runs on CPUs
        measured = [target for target in targets(figures) if target[1] > 0]
        rows = [[what, f"{ratio:.2f}", f"{least:.2f}"] for what, ratio, least in measured]
        print_table(["distrain", "ratio", "target"], rows)
        faults += [f"Below its target: {what}." for what, ratio, least in measured if ratio < least]
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=0, help="a worker on each; default: 2 on CPUs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="*", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--share", type=float, default=1.0, help="of the steps, for a quick look")
    parser.add_argument("--profile", action="store_true", help="show where distrain's time goes")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="cuda: a worker on every GPU")
    parser.add_argument("--short", action="store_true", help="only the expert's loop, briefly")
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "fp16", "bf16"])
    places = [pairs.ONE_WORKER, pairs.ONE_HOST, pairs.TWO_HOSTS]
    parser.add_argument("--places", nargs="*", choices=places, default=places)
    parser.add_argument("--models", nargs="+", choices=pairs.MODELS, default=list(pairs.MODELS))
    args = parser.parse_args()
    if args.device == "cuda" and not args.gpus:
        args.gpus = torch.cuda.device_count() or parser.error("--device cuda needs a GPU")
    faults = compare_with_expert(args) if args.places else []
    if args.only and not args.short:
        faults += compare_with_peers(args)
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
