"""Cut the link to each rank's host in turn, on Ray and under torchrun. Needs root and iproute2.

python -m release_tests.cut_link [ray] [torchrun]

The hosts are network namespaces on a bridge of their own, with no route to anywhere else.
"""

import contextlib
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import psutil
import torch

from distrain import TorchTrainer, TrainingOperator, WorkerError
from release_tests.faults import PARTS

TIMEOUT_S, FATAL_STEP = 4, 5
_MODULE = [sys.executable, "-m", "release_tests.cut_link"]


class CutsItsLink(TrainingOperator):
    def train_batch(self, batch: Any, batch_info: dict[str, Any]) -> dict[str, Any]:
        is_due = (self.world_rank, self.global_step) == (self.config["victim"], FATAL_STEP)
        if is_due and self.world_size == 2:
            _ip("link set eth0 down")
        return super().train_batch(batch, batch_info)


def _keywords(victim: int) -> dict[str, Any]:
    config = PARTS["config"] | {"victim": victim}
    own = {"training_operator_cls": CutsItsLink, "config": config, "timeout_s": TIMEOUT_S}
    return PARTS | own | {"model_creator": lambda _: torch.nn.Linear(32, 4)}


class Hosts:
    """Owns the namespaces, and the processes that it has started in them."""

    def __init__(self, stack: contextlib.ExitStack, count: int) -> None:
        self._stack, self._names = stack, [f"distrain-{os.getpid()}-{i}" for i in range(count + 1)]
        for name in self._names:
            _ip(f"netns add {name}")
            stack.callback(_ip, f"netns delete {name}")
        switch = self._names[-1]
        _ip(f"-n {switch} link add name switch up type bridge")
        for index, name in enumerate(self._names[:-1]):
            _ip(f"-n {switch} link add port{index} type veth peer name eth0 netns {name}")
            _ip(f"-n {switch} link set port{index} master switch up")
            _ip(f"-n {name} address add {self.address(index)}/24 dev eth0")
            _ip(f"-n {name} link set eth0 up")
            _ip(f"-n {name} link set lo up")

    @staticmethod
    def address(index: int) -> str:
        return f"10.77.0.{index + 1}"

    def start(self, index: int, *command: str) -> psutil.Popen:
        unset = ("GLOO_SOCKET_IFNAME", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
        variables = {name: value for name, value in os.environ.items() if name not in unset}
        process = psutil.Popen(
            ["ip", "netns", "exec", self._names[index], *command],
            env=variables | {"RAY_USAGE_STATS_ENABLED": "0", "PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._stack.callback(_kill_tree, process)
        return process


@contextlib.contextmanager
def hosts(count: int) -> Iterator[Hosts]:
    with contextlib.ExitStack() as stack:
        yield Hosts(stack, count)


def under_torchrun(victim: int) -> list[float]:
    """The seconds until each rank has raised."""
    with hosts(2) as network:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
        torchrun += [f"--master-addr={network.address(0)}", "--no-python"]
        nodes = [
            network.start(rank, *torchrun, f"--node-rank={rank}", *_MODULE, "rank", str(victim))
            for rank in range(2)
        ]
        return [float(_await_line(node, r"raised after ([\d.]+) s")) for node in nodes]


def on_ray(victim: int) -> float:
    """The driver has a host of its own. Returns the largest gap to an unbroken run's weights."""
    with hosts(3) as network:
        head, ray = network.address(2), os.path.join(os.path.dirname(sys.executable), "ray")
        for index in (2, 0, 1):
            role = ["--head", "--num-cpus=0", "--include-dashboard=false"]
            role = role if index == 2 else [f"--address={head}:6379", "--num-cpus=1"]
            own = f"--node-ip-address={network.address(index)}"
            _await_line(network.start(index, ray, "start", "--block", own, *role), "(started)")
        driver = network.start(2, *_MODULE, "driver", str(victim), head)
        return float(_await_line(driver, r"went on with a gap of (\S+)"))


def _rank(victim: str) -> None:
    trainer, start = TorchTrainer(**_keywords(int(victim))), time.monotonic()
    try:
        trainer.train()
    except WorkerError:
        print(f"raised after {time.monotonic() - start:.1f} s")


def _driver(victim: str, head: str) -> None:
    import ray

    ray.init(f"{head}:6379")
    with TorchTrainer(**_keywords(int(victim)), num_workers=(1, 2)) as trainer:
        sizes = [trainer.num_workers, trainer.train()["num_samples"], trainer.num_workers]
        weights = trainer.get_model().state_dict()["weight"]
    with TorchTrainer(**_keywords(-1)) as unbroken:
        if sizes != [2, unbroken.train()["num_samples"], 1]:
            raise SystemExit(f"Workers before, samples, and workers after: {sizes}")
        gap = (weights - unbroken.get_model().state_dict()["weight"]).abs().max()
    print(f"went on with a gap of {gap:.1e}")


def _await_line(process: psutil.Popen, pattern: str) -> str:
    lines = []
    for line in process.stdout:
        if found := re.search(pattern, line):
            return found[1]
        lines.append(line)
    raise RuntimeError("".join(lines))


def _ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


def _kill_tree(process: psutil.Popen) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()
    process.stdout.close()


def main(launchers: list[str]) -> None:
    for victim in range(2):
        if "torchrun" in launchers:
            seconds = under_torchrun(victim)
            print(
                f"torchrun, rank {victim} cut off: the ranks raised after {seconds} s", flush=True
            )
        if "ray" in launchers:
            gap = on_ray(victim)
            print(f"Ray, rank {victim} cut off: the other went on, with a gap of {gap}", flush=True)
            if gap > 1e-5:
                raise SystemExit("The weights differ from an unbroken run's.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["rank", victim]:
            _rank(victim)
        case ["driver", victim, head]:
            _driver(victim, head)
        case launchers:
            main(launchers or ["torchrun", "ray"])
