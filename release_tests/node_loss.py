"""Take a node from the cluster: training shrinks, grows again if it can, and skips nothing."""

import os
import signal
import time
from typing import Any

import psutil
import ray
import torch
from torch.utils.data import DataLoader

from distrain import BATCH_SIZE, TorchTrainer, TrainingOperator
from release_tests.context import Context, Skip, expect

NUM_SAMPLES, GLOBAL_BATCH_SIZE = 3600, 12
FATAL_STEP, GROWTH_WAIT_S = 50, 90


class Tally(torch.nn.Module):
    """Under SGD at rate 1, each use of a sample takes the same amount from that sample's weight."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.weights = torch.nn.Parameter(torch.zeros(NUM_SAMPLES))


class Counts(TrainingOperator):
    def train_batch(self, batch: Any, batch_info: dict[str, Any]) -> dict[str, Any]:
        if self.global_step == FATAL_STEP and batch_info["victim"] == node_id():
            raylet = next(p for p in psutil.Process().parents() if p.name() == "raylet")
            raylet.kill()
            os.kill(os.getpid(), signal.SIGKILL)
        self.backward(self.model.weights[batch].mean())
        self.step(self.optimizer)
        return {}


def node_id() -> str:
    return ray.get_runtime_context().get_node_id()


def shrink_and_grow(context: Context) -> None:
    if not context.may_kill_nodes:
        raise Skip("it ends Ray on one node, which --kill-nodes allows")
    nodes = context.need_nodes(2)
    samples: Any = torch.arange(NUM_SAMPLES)
    with TorchTrainer(
        model_creator=Tally,
        data_creator=lambda config: DataLoader(samples, config[BATCH_SIZE], shuffle=True),
        optimizer_creator=torch.optim.SGD,
        training_operator_cls=Counts,
        config={BATCH_SIZE: GLOBAL_BATCH_SIZE, "lr": 1.0},
        num_workers=(len(nodes) - 1, len(nodes)),
        num_cpus_per_worker=min(node["Resources"]["CPU"] for node in nodes),  # a node each
        use_gpu=False,
        use_tqdm=False,
    ) as trainer:
        heads = {node["NodeID"] for node in nodes if "node:__internal_head__" in node["Resources"]}
        victims = set(trainer.apply_all_workers(node_id)) - heads - {node_id()}
        if not victims:
            raise Skip("no worker is on a node other than the head and the driver's")
        info, sizes = {"victim": min(victims)}, [trainer.num_workers]
        num_samples = trainer.train(FATAL_STEP + 10, info=info)["num_samples"]
        sizes.append(trainer.num_workers)
        if context.add_node is not None:
            context.add_node()
        deadline = time.monotonic() + GROWTH_WAIT_S
        while trainer.num_workers < sizes[0] and time.monotonic() < deadline:
            time.sleep(0.5)
            num_samples += trainer.train(1, info=info)["num_samples"]
        num_samples += trainer.train(info=info)["num_samples"]
        sizes.append(trainer.num_workers)
        uses = (
            (-GLOBAL_BATCH_SIZE * trainer.get_model().state_dict()["weights"])
            .round()
            .unique()
            .tolist()
        )
    context.figures |= {"workers": sizes, "samples": num_samples, "uses of each": uses}
    expect(sizes[1] < sizes[0], "the group has not shrunk")
    expect(sizes[2] == sizes[0] or context.add_node is None, "the group has not grown")
    expect(uses == [1] and num_samples == NUM_SAMPLES, "a sample was not used once")
