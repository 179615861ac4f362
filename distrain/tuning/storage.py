"""Check that all nodes share the folder through which trials exchange checkpoints."""

import os
import tempfile
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distrain.errors import ResourceError
from distrain.runtime.launchers.ray.placement import Bundle, num_that_fit

_PROBE_TIMEOUT_S = 60


def check_shared(folder: Path, bundle: Bundle) -> None:
    """Write a file, and look for it from every other node that a trial could run on."""
    here = ray.get_runtime_context().get_node_id()
    nodes = [
        node
        for node in ray.nodes()
        if node["Alive"] and node["NodeID"] != here and num_that_fit(bundle, [node["Resources"]])
    ]
    if not nodes:
        return
    folder.mkdir(parents=True, exist_ok=True)
    probe: Any = ray.remote(num_cpus=0)(lambda path: os.path.exists(path))
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".probe") as file:
        places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
        answers = [probe.options(scheduling_strategy=place).remote(file.name) for place in places]
        ready, _ = ray.wait(answers, num_returns=len(answers), timeout=_PROBE_TIMEOUT_S)
        for node, answer in zip(nodes, answers, strict=True):
            if answer in ready and not ray.get(answer):
                raise ResourceError(
                    f"The node {node['NodeManagerAddress']} does not see {folder}. Trials exchange "
                    "their checkpoints there, so it must be on a disk that all nodes have mounted "
                    "at that path."
                )
