"""What a release test is given, and how it ends other than by passing."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import ray
import torch

T = TypeVar("T")


class Skip(Exception):
    """The cluster lacks what the test needs."""


class Failed(Exception):
    """A figure has missed its target."""


@dataclass
class Context:
    device: str
    storage: str  # for Tune and Ray Train: a folder or a URI that all nodes reach
    add_node: Callable[[], Any] | None  # only on the runner's own cluster
    may_kill_nodes: bool
    figures: dict[str, Any] = field(default_factory=dict)  # kept if the test fails

    @property
    def use_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def num_gpus(self) -> int:
        return int(ray.cluster_resources().get("GPU", 0))

    def need_gpus(self, count: int) -> None:
        if self.use_gpu and self.num_gpus < count:
            raise Skip(f"needs {count} GPU(s), and the cluster has {self.num_gpus}")

    def need_nodes(self, count: int) -> list[dict[str, Any]]:
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        if len(nodes) < count:
            raise Skip(f"needs {count} nodes, and the cluster has {len(nodes)}")
        return nodes

    def on_one_worker(self, function: Callable[[], T]) -> T:
        """Call it with one CPU and the device, which the driver may not have."""
        task: Any = ray.remote(num_cpus=1, num_gpus=int(self.use_gpu), max_calls=1)(
            lambda: function()
        )
        result: T = ray.get(task.remote())
        return result


def expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


def largest_gap(one: dict[str, torch.Tensor], other: dict[str, torch.Tensor]) -> float:
    return torch.stack([(one[name] - other[name]).abs().max() for name in one]).max().item()
