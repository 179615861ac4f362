"""How speed follows the number of workers and the precision."""

import os
import statistics
import time
from functools import partial
from typing import Any

import ray
import torch
from torch.utils.data import DataLoader

from distrain import TorchTrainer
from distrain.fast_paths.allocator import keep_freed_memory
from release_tests.benchmark import workloads
from release_tests.context import Context, expect

MIN_EFFICIENCY = 0.7


def samples_per_second(make_model: Any, batch_size: int, num_steps: int, **keywords: Any) -> float:
    """``batch_size`` is each worker's. The median of three epochs, after one to warm up."""
    size = batch_size * num_steps * keywords.get("num_workers", 1)
    with TorchTrainer(
        model_creator=lambda config: make_model(),
        data_creator=lambda config: DataLoader(workloads.images(size), batch_size, shuffle=True),
        optimizer_creator=torch.optim.Adam,
        loss_creator=torch.nn.CrossEntropyLoss,
        use_tqdm=False,
        **keywords,
    ) as trainer:
        speeds = []
        for _ in range(4):
            start = time.perf_counter()
            speeds.append(trainer.train()["num_samples"] / (time.perf_counter() - start))
    return statistics.median(speeds[1:])


def scaling(context: Context) -> None:
    """The batch grows with the workers."""
    context.need_gpus(2)
    # The runner's own nodes share this machine's cores.
    num_cpus = len(os.sched_getaffinity(0)) if context.add_node else 8
    num_cpus = min(num_cpus, int(ray.cluster_resources()["CPU"]))
    num_workers = context.num_gpus if context.use_gpu else max(2, num_cpus)
    sizes = (4096, 10) if context.use_gpu else (64, 100)
    measure = partial(samples_per_second, workloads.cnn, *sizes, use_gpu=context.use_gpu)

    def alone() -> float:
        keep_freed_memory()  # as each of several workers does
        return measure()

    one, several = context.on_one_worker(alone), measure(num_workers=num_workers)
    efficiency = several / one / num_workers
    context.figures |= {
        "samples/s, 1 worker": round(one),
        f"samples/s, {num_workers} workers": round(several),
        "efficiency": efficiency,
    }
    expect(efficiency >= MIN_EFFICIENCY, f"below {MIN_EFFICIENCY}")


def precisions(context: Context) -> None:
    """Half precision is expected to be quicker only on a GPU."""
    context.need_gpus(1)
    width, *sizes = (8192, 2048, 20) if context.use_gpu else (64, 64, 20)
    measure = partial(
        samples_per_second, partial(workloads.mlp, width), *sizes, use_gpu=context.use_gpu
    )
    speeds = context.on_one_worker(
        lambda: {p: measure(precision=p) for p in ("fp32", "fp16", "bf16")}
    )
    ratios = {f"{name} to fp32": speeds[name] / speeds["fp32"] for name in ("fp16", "bf16")}
    context.figures |= {"samples/s, fp32": round(speeds["fp32"]), **ratios}
    expect(min(ratios.values()) > 1 or not context.use_gpu, "half precision is no quicker")
