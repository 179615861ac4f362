"""distrain beside the loop that an expert would write, epoch by epoch in the same processes.

Both get the same weights, ready-made batches and fused Adam, so only the step itself differs.
This module is what each rank runs; ``measure`` starts the ranks.
"""

import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from distrain import TorchTrainer
from release_tests.benchmark import hosts, workloads

ONE_WORKER, ONE_HOST, TWO_HOSTS = "one worker", "DDP path", "DDP path, two hosts"
_DELAY_S = 0.0005


class Model(NamedTuple):
    make: Callable[[], nn.Module]
    input_shape: tuple[int, ...]  # of one worker's batch
    num_classes: int
    num_steps: int  # in an epoch
    has_tokens: bool = False
    lr: float = 1e-3

    def batch(self) -> tuple[torch.Tensor, torch.Tensor]:
        shape = self.input_shape
        inputs = (
            torch.randint(workloads.VOCABULARY, shape) if self.has_tokens else torch.randn(shape)
        )
        return inputs, torch.randint(self.num_classes, shape[:1])


MODELS = {
    "small": Model(workloads.small, (16, 8), 2, 100),
    "MLP": Model(workloads.mlp, (64, 784), 10, 60),
    "residual": Model(workloads.Residual, (64, 1, 28, 28), 10, 30),
}
# At the usual rate their losses on random labels jump about, and could not be compared.
FOR_GPUS = {
    "transformer": Model(
        partial(workloads.Transformer, 768, 12, 256, 12), (32, 256), 10, 20, True, 1e-5
    ),
    "ResNet-50": Model(workloads.resnet, (64, 3, 224, 224), 10, 15, lr=1e-5),
}
FOR_GPUS_SHRUNK = {
    "tiny transformer": Model(workloads.Transformer, (4, 16), 10, 4, True, 1e-5),
    "tiny ResNet": Model(partial(workloads.resnet, (1, 1), 4), (4, 3, 32, 32), 10, 4, lr=1e-5),
}
ALL_MODELS = MODELS | FOR_GPUS | FOR_GPUS_SHRUNK


class Pair(NamedTuple):
    """Medians over the rounds."""

    place: str
    model: str
    precision: str
    expert_ms: float  # for a step
    distrain_ms: float
    ratios: list[float]  # of distrain's speed to the expert's, in each round
    losses: list[float]  # of the first epoch's last step on rank 0: the expert's and distrain's
    profile: dict[str, Any]


class NotedLoss(nn.CrossEntropyLoss):
    def forward(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        loss = super().forward(output, target)
        vars(self)["latest"] = loss  # Module.__setattr__ would be a good part of a small step
        return loss


def fused_adam(model: nn.Module, lr: float) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), lr, fused=True)


def expert_loop(
    spec: Model, criterion: nn.Module, batches: list[Any], device: torch.device, precision: str
) -> Callable[[], None]:
    model = spec.make().to(device)
    optimizer = fused_adam(model, spec.lr)
    if dist.is_initialized():
        batches = batches[dist.get_rank() :: dist.get_world_size()]
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")

    def on_the_cpu() -> None:
        for inputs, target in batches:
            optimizer.zero_grad()
            criterion(model(inputs), target).backward()
            optimizer.step()

    def with_amp() -> None:
        dtype = torch.float16 if precision == "fp16" else torch.bfloat16
        for batch in batches:
            inputs, target = (tensor.to(device, non_blocking=True) for tensor in batch)
            optimizer.zero_grad()
            with torch.autocast(device.type, dtype, enabled=precision != "fp32"):
                loss = criterion(model(inputs), target)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    return on_the_cpu if (device.type, precision) == ("cpu", "fp32") else with_amp


def compare(place: str, name: str, precision: str, device: torch.device, num_rounds: int) -> Pair:
    spec, size = ALL_MODELS[name], dist.get_world_size() if dist.is_initialized() else 1
    torch.manual_seed(0)
    batches = [spec.batch() for _ in range(spec.num_steps * size)]
    if device.type == "cuda":
        batches = [(inputs.pin_memory(), target.pin_memory()) for inputs, target in batches]
    criteria = [NotedLoss(), NotedLoss()]
    torch.manual_seed(0)
    expert = expert_loop(spec, criteria[0], batches, device, precision)
    with TorchTrainer(
        model_creator=lambda config: spec.make(),
        data_creator=lambda config: (batches, None),
        optimizer_creator=lambda model, config: fused_adam(model, spec.lr),
        loss_creator=lambda config: criteria[1],
        use_gpu=device.type == "cuda",
        precision=precision,
        seed=0,
        use_tqdm=False,
        num_workers=size,
        ddp_args={} if size > 1 else None,
    ) as trainer:
        expert(), trainer.train()
        losses = [vars(criterion)["latest"].item() for criterion in criteria]
        loops: list[Callable[[], Any]] = [expert, trainer.train]
        times: list[list[float]] = [[], []]
        for number in range(num_rounds):
            for which in (number % 2, 1 - number % 2):
                times[which].append(_seconds(loops[which], device) / spec.num_steps * 1000)
        profile = trainer.train(profile=True)["profile"]
    ratios = [theirs / ours for theirs, ours in zip(*times, strict=True)]
    expert_ms, distrain_ms = map(statistics.median, times)
    return Pair(place, name, precision, expert_ms, distrain_ms, ratios, losses, profile)


def _seconds(loop: Callable[[], Any], device: torch.device) -> float:
    if dist.is_initialized():
        dist.barrier()
    start = time.perf_counter()
    loop()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def measure(
    place: str, cases: Sequence[tuple[str, str]], device: str, size: int, num_rounds: int
) -> list[Pair]:
    """Start ``size`` ranks as torchrun would, and compare on each model and precision."""
    with contextlib.ExitStack() as stack:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(size)}
        common = {"OMP_NUM_THREADS": "1"} | (common if size > 1 else {})
        prefixes: list[list[str]] = [[]] * size
        if place == TWO_HOSTS:
            prefixes = stack.enter_context(hosts.two_hosts(_DELAY_S))
            common |= {"MASTER_ADDR": hosts.ADDRESSES[0], "GLOO_SOCKET_IFNAME": hosts.INTERFACE}
        command = [sys.executable, "-m", __name__, json.dumps([place, cases, device, num_rounds])]
        ranks = []
        for rank, prefix in enumerate(prefixes):
            own = dict.fromkeys(("RANK", "LOCAL_RANK") if size > 1 else (), str(rank))
            environment = os.environ | common | own
            ranks.append(
                subprocess.Popen([*prefix, *command], env=environment, stdout=subprocess.PIPE)
            )
            stack.callback(ranks[-1].kill)
        outputs = [rank.communicate()[0] for rank in ranks]
    if any(rank.returncode for rank in ranks):
        raise SystemExit(f"The comparison for {place} has failed.")
    return [Pair(*fields) for fields in json.loads(outputs[0].splitlines()[-1])]


def main(place: str, cases: list[tuple[str, str]], device_type: str, num_rounds: int) -> None:
    device = torch.device(device_type)
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if place != ONE_WORKER:
        dist.init_process_group("nccl" if device_type == "cuda" else "gloo")
    pairs = [compare(place, name, precision, device, num_rounds) for name, precision in cases]
    print(json.dumps(pairs))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
