"""Take a node from a cluster of three and add another: training shrinks, grows and skips nothing.

python -m release_tests.node_loss
"""

import itertools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ray
import torch
from ray.cluster_utils import Cluster
from torch.utils.data import DataLoader

from distrain import BATCH_SIZE, TorchTrainer, TrainingOperator

NUM_SAMPLES = 3600


class Tally(torch.nn.Module):
    """Under SGD at rate 1, each use of a sample takes the same amount from that sample's weight."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.weights = torch.nn.Parameter(torch.zeros(NUM_SAMPLES))


class Counts(TrainingOperator):
    def train_batch(self, batch: Any, batch_info: dict[str, Any]) -> dict[str, Any]:
        self.backward(self.model.weights[batch].mean())
        self.step(self.optimizer)
        if self.world_rank == 0:
            with self.config["log"].open("a") as log:
                log.write(str(self.world_size))
        if self.world_size < 3:
            time.sleep(0.2)  # so that the epoch outlasts the new node's start
        return {}


def main() -> None:
    head = {"num_cpus": 1, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, connect=True, head_node_args=head)
    nodes = [cluster.add_node(num_cpus=1) for _ in range(2)]
    samples: Any = torch.arange(NUM_SAMPLES)
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)

        def replace_a_node() -> None:
            while log.stat().st_size < 50:
                time.sleep(0.01)
            cluster.remove_node(nodes[0], allow_graceful=False)
            while "2" not in log.read_text():
                time.sleep(0.1)
            cluster.add_node(num_cpus=1, wait=False)

        with TorchTrainer(
            model_creator=Tally,
            data_creator=lambda c: DataLoader(samples, c[BATCH_SIZE], shuffle=True),
            optimizer_creator=torch.optim.SGD,
            training_operator_cls=Counts,
            config={BATCH_SIZE: 12, "lr": 1.0, "log": log},
            num_workers=(2, 3),
            use_tqdm=False,
        ) as trainer:
            with ThreadPoolExecutor() as threads:  # Ray starts nodes only from the main thread
                training = threads.submit(trainer.train)
                replace_a_node()
            result = training.result()
            uses = (-12 * trainer.get_model().weights).round()
        sizes = [(int(size), len(list(run))) for size, run in itertools.groupby(log.read_text())]
    ray.shutdown()
    cluster.shutdown()
    print(f"workers and steps: {sizes}")
    print(f"{result['num_samples']} samples, each used {uses.unique().tolist()} time(s)")
    if [size for size, _ in sizes] != [3, 2, 3] or uses.unique().tolist() != [1]:
        raise SystemExit("The group did not shrink and grow, or a sample was not used once.")


if __name__ == "__main__":
    main()
