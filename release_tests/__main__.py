"""Prove a release on a cluster. Writes pass, fail or skip, with figures, as JSON and as a table.

python -m release_tests [--address ADDRESS --storage FOLDER]
"""

import os
import sys

# Ray reads these on import. They keep a cluster that is built here on loopback, and silent.
if not any(argument.startswith("--address") for argument in sys.argv):
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

import argparse
import contextlib
import json
import logging
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ray
import torch
from ray.cluster_utils import Cluster

from release_tests import convergence, equality, exploits, node_loss, schedulers, speed
from release_tests.context import Context, Failed, Skip

NUM_LOCAL_NODES, CPUS_PER_LOCAL_NODE = 3, 2

# "best" is the GPU where the cluster has one. The loss of a node comes last, as it may be for good.
TESTS: dict[str, tuple[Callable[[Context], None], tuple[str, ...]]] = {
    "launchers": (equality.launchers, ("cpu",)),
    "ddp_equality": (equality.by_ddp, ("cpu", "cuda")),
    "sharding": (equality.by_fsdp, ("cpu", "cuda")),
    "recovery": (equality.recovery, ("cpu", "cuda")),
    "precision_speed": (speed.precisions, ("cpu", "cuda")),
    "fractions": (exploits.fractions, ("cpu", "cuda")),
    "scaling": (speed.scaling, ("best",)),
    "convergence": (convergence.accuracy, ("best",)),
    "fp16_accuracy": (convergence.fp16_accuracy, ("best",)),
    "schedulers": (schedulers.comparison, ("best",)),
    "soak": (exploits.soak, ("best",)),
    "node_loss": (node_loss.shrink_and_grow, ("cpu",)),
}


@contextlib.contextmanager
def cluster_at(address: str | None) -> Iterator[Callable[[], Any] | None]:
    """Yields what adds a node, if the cluster is built here."""
    cluster = None
    if address is None:
        head = {"num_cpus": CPUS_PER_LOCAL_NODE, "include_dashboard": False}
        cluster = Cluster(
            initialize_head=True, head_node_args=head | {"num_gpus": torch.cuda.device_count()}
        )
    try:
        for _ in range(NUM_LOCAL_NODES - 1 if cluster else 0):
            _add_node(cluster)
        ray.init(
            cluster.address if cluster else address,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
        yield (lambda: _add_node(cluster)) if cluster else None
    finally:
        ray.shutdown()
        if cluster is not None:
            cluster.shutdown()


def _add_node(cluster: Any) -> None:
    cluster.add_node(num_cpus=CPUS_PER_LOCAL_NODE, num_gpus=0, wait=not ray.is_initialized())


def outcome_of(test: Callable[[Context], None], context: Context) -> dict[str, Any]:
    start, status, reason = time.monotonic(), "pass", ""
    try:
        test(context)
    except Skip as skip:
        status, reason = "skip", str(skip)
    except Failed as failure:
        status, reason = "fail", str(failure)
    except Exception as error:
        traceback.print_exc()
        status, reason = "fail", f"{type(error).__name__}: {error}".splitlines()[0]
    seconds = round(time.monotonic() - start)
    return {"status": status, "seconds": seconds, "figures": context.figures, "reason": reason}


def as_table(rows: list[dict[str, Any]]) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, list):
            return " / ".join(map(shown, value))
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    lines = ["| test | device | result | seconds | figures |", "|---|---|---|---|---|"]
    for row in rows:
        notes = [f"{name}: {shown(value)}" for name, value in row["figures"].items()]
        cells = [row[key] for key in ("test", "device", "status", "seconds")]
        cells.append("; ".join(filter(None, [*notes, row["reason"]])))
        lines.append("| " + " | ".join(map(str, cells)) + " |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser("release_tests", description=__doc__, allow_abbrev=False)
    parser.add_argument("--address", help="of a Ray cluster; default: three nodes on this machine")
    parser.add_argument("--storage", help="for Tune: a folder or a URI that all nodes reach")
    parser.add_argument(
        "--kill-nodes", action="store_true", help="allow ending Ray on a node there"
    )
    parser.add_argument("--only", nargs="+", choices=TESTS, default=list(TESTS), metavar="TEST")
    parser.add_argument("--out", type=Path, default=Path("runs/release"), help="for the results")
    args = parser.parse_args()
    if args.address and not args.storage:
        parser.error("--address needs --storage")
    args.out.mkdir(parents=True, exist_ok=True)

    rows: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as scratch, cluster_at(args.address) as add_node:
        best = "cuda" if ray.cluster_resources().get("GPU") else "cpu"
        versions = {"torch": torch.__version__, "ray": ray.__version__}
        may_kill = args.kill_nodes or add_node is not None
        for name, (test, devices) in TESTS.items():
            for device in devices if name in args.only else ():
                context = Context(
                    device.replace("best", best), args.storage or scratch, add_node, may_kill
                )
                rows.append({"test": name, "device": context.device} | outcome_of(test, context))
                print(as_table(rows).splitlines()[-1], flush=True)
                # After each test, so that a run that is cut short leaves what it has.
                results = json.dumps(versions | {"tests": rows}, indent=2)
                (args.out / "results.json").write_text(results + "\n")
                (args.out / "results.md").write_text(as_table(rows))
    print(f"\n{as_table(rows)}\nAlso in {args.out}")
    raise SystemExit(any(row["status"] == "fail" for row in rows))


if __name__ == "__main__":
    main()
